//! Counts the cluster's records, for a member's metrics.

use std::collections::BTreeMap;

use hearth_model::{Health, NodeId, NodeState, ServiceName, Stage};
use jiff::Timestamp;

use crate::records::{LastBackupRecord, MemberRecord, NodeRecord, Only, ServiceRecord};
use crate::store::State;

/// From one curator's cache.
#[non_exhaustive]
pub struct ClusterMetrics {
    pub voters: Vec<NodeId>,
    /// How many nodes that are up, and not suspended, have each health.
    pub nodes: BTreeMap<Health, usize>,
    /// Whether each service's rollout has halted.
    pub halted: Vec<(ServiceName, bool)>,
    /// When a user last took a backup off the cluster.
    pub last_backup: Option<Timestamp>,
}

impl ClusterMetrics {
    pub(crate) fn of(state: &State) -> Self {
        let mut nodes = BTreeMap::from(
            [Health::Healthy, Health::Unreachable, Health::Locked].map(|one| (one, 0)),
        );
        for (id, node) in state.all::<NodeRecord>() {
            if node.state == NodeState::Up && !node.suspended {
                *nodes.entry(state.health(*id, node)).or_default() += 1;
            }
        }
        let voters = state.all::<MemberRecord>().filter(|(_, member)| member.stage == Stage::Voter);
        let services = state.all::<ServiceRecord>();
        Self {
            voters: voters.map(|(id, _)| *id).collect(),
            nodes,
            halted: services
                .map(|(name, record)| (name.clone(), record.halted.is_some()))
                .collect(),
            last_backup: state.get::<LastBackupRecord>(&Only).map(|last| last.taken),
        }
    }
}
