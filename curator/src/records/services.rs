//! Services, their revisions, and what nodes report of them.

use std::collections::BTreeSet;

use hearth_model::service::{JobRun, Service, ServiceState};
use hearth_model::{NodeId, Selector};
use hearth_pki::P256Authority;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Reach, is_default};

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
    /// Whether the newest has halted, and has been taken back from every node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_rolled_back: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Revision {
    /// Random, since the numbers start again when a service is deleted or a backup restored.
    pub id: u64,
    pub number: u64,
    pub applied: Timestamp,
    pub reach: Reach,
    pub service: Service,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cause: Cause,
}

/// Why a revision was made.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Cause {
    #[default]
    Apply,
    /// It has the declaration of the revision with this number.
    RollBack(u64),
    /// It changes nothing. These nodes restart the service, or run the job.
    Restart(Selector),
}

/// It is apart from the service's record, which each wave writes again.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ServiceHistoryRecord {
    /// The revision that this leads up to.
    pub newest_id: u64,
    /// The last complete revision that has another declaration.
    pub former: Option<Revision>,
    /// The latest first.
    pub past: Vec<PastRevision>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PastRevision {
    pub number: u64,
    pub applied: Timestamp,
    pub change: String,
    pub is_complete: bool,
    pub halted: Option<String>,
    pub is_rolled_back: bool,
}

/// It is made for the first service that has a P-256 key.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ServiceAuthorityRecord {
    pub signer: P256Authority,
    /// In a rotation: the CA that is to sign next, and later the one that has signed until now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<P256Authority>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former: Option<hearth_pki::Certificate>,
}

/// What a node says of one of its services.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ServiceReport {
    pub revision_id: u64,
    pub state: ServiceState,
    pub last_error: Option<String>,
    /// Of a job; the latest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<JobRun>,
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

    /// The latest revision whose rollout has finished.
    pub fn last_complete(&self) -> Option<&Revision> {
        self.revisions().find(|revision| revision.reach == Reach::Everyone)
    }

    /// Takes the newest revision back from every node. It must have halted.
    pub fn take_back(&mut self) {
        (self.newest.reach, self.is_rolled_back) = (Reach::NoOne, true);
        self.wave.clear();
    }

    /// Of the newest revision.
    pub fn summary(&self) -> PastRevision {
        let Revision { number, applied, reach, service, cause, .. } = &self.newest;
        let change = match cause {
            Cause::Apply => {
                service.artifacts().fold("apply".into(), |words, name| format!("{words} {name}"))
            }
            Cause::RollBack(number) => format!("rollback to revision {number}"),
            Cause::Restart(selector) => {
                format!("{} {selector}", if service.job.is_some() { "run" } else { "restart" })
            }
        };
        PastRevision {
            number: *number,
            applied: *applied,
            change: hearth_model::one_line(change.trim_end()),
            is_complete: *reach == Reach::Everyone,
            halted: self.halted.clone(),
            is_rolled_back: self.is_rolled_back,
        }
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
