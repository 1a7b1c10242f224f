//! Services, their revisions, and what nodes report of them.

use std::collections::BTreeSet;

use hearth_model::NodeId;
use hearth_model::service::{Service, ServiceState};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Reach;

/// A service, and how far its changes have got. They go through the nodes in the order of their ids,
/// so one id says how far a revision has got. A node that was away or did not match when a revision went past
/// does not have it: its status says which have.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ServiceRecord {
    pub newest: Revision,
    /// Those that some nodes still have, the latest first.
    pub earlier: Vec<Revision>,
    /// The nodes that are taking the newest now.
    pub wave: BTreeSet<NodeId>,
    /// Why it goes no further.
    pub halted: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Revision {
    /// Random, since the numbers start again when a service is deleted or a backup restored.
    pub id: u64,
    pub number: u64,
    pub applied: Timestamp,
    pub reach: Reach,
    pub service: Service,
}

/// What a node says of one of its services.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ServiceReport {
    pub revision_id: u64,
    pub state: ServiceState,
    pub last_error: Option<String>,
}

/// What a node has done for a revision whose rollout has not finished. Each holds the revision's id.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Taken {
    Started(u64),
    /// The revision does not select the node, so the node has stopped the service.
    Stopped(u64),
}

impl Taken {
    pub fn revision_id(self) -> u64 {
        let (Self::Started(id) | Self::Stopped(id)) = self;
        id
    }
}

impl ServiceRecord {
    pub fn revisions(&self) -> impl Iterator<Item = &Revision> {
        std::iter::once(&self.newest).chain(&self.earlier)
    }

    pub fn is_rolling(&self) -> bool {
        self.halted.is_none() && self.newest.reach != Reach::Everyone
    }

    /// Whether a revision may go to nodes that do not have it. It may not if its rollout has halted, or was
    /// cut short by a later revision.
    pub fn may_spread(&self, revision: &Revision) -> bool {
        revision.reach == Reach::Everyone || revision.id == self.newest.id && self.is_rolling()
    }
}
