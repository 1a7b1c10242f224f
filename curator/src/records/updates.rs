//! Updates of the nodes' own software, and what nodes report of them.

use std::collections::BTreeSet;
use std::time::Duration;

use hearth_model::artifact::{Digest, SystemHashes};
use hearth_model::update::{UpdateState, Window};
use hearth_model::{NodeId, Selector};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// An update to the artifact whose name it has. It stays when it is complete, for nodes that were away or are new.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct UpdateRecord {
    /// A later update has a higher one, also after a restore.
    pub id: u64,
    /// Rises when a halted update is resumed. A node tries each attempt once.
    pub attempt: u32,
    pub started: Timestamp,
    pub digest: Digest,
    /// There if it is for images, and not for daemons.
    pub system: Option<SystemHashes>,
    pub spec: UpdateSpec,
    /// The nodes whose turn it is. No other node tries the update.
    pub wave: BTreeSet<NodeId>,
    pub is_paused: bool,
    pub is_complete: bool,
    /// Why it goes no further.
    pub halted: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct UpdateSpec {
    pub selector: Selector,
    pub canary: Option<Selector>,
    pub batch: Option<u32>,
    pub window: Option<Window>,
    pub healthy_after: Duration,
    pub fall_back_after: Duration,
}

/// What a node says of its own software. A release that cannot update itself says nothing.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SoftwareReport {
    /// Of the system or the program that is running.
    pub digest: Digest,
    /// The id of the last update that it has committed, or 0.
    pub committed: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub update: Option<UpdateReport>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct UpdateReport {
    pub id: u64,
    pub attempt: u32,
    pub state: UpdateState,
    pub reason: Option<String>,
    pub log: Vec<String>,
}
