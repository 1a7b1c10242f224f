//! Counts the cluster's records, for a member's metrics.

use std::collections::BTreeMap;

use hearth_model::{Health, Labels, NodeId, NodeName, NodeState, ServiceName, Stage};
use jiff::Timestamp;

use crate::controllers::log_forwarding::LogForwarder;
use crate::records::*;
use crate::store::{State, Store};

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
    /// When the last backup at `backup_url` was taken.
    pub remote_backup: Option<Timestamp>,
    pub halted_updates: usize,
    /// Whether this curator's last attempt to reach `log_url` has failed.
    pub is_log_url_failing: bool,
}

/// A node whose metrics a curator can fetch.
#[non_exhaustive]
pub struct ScrapeTarget {
    pub id: NodeId,
    pub name: NodeName,
    pub is_member: bool,
    /// The granted ones.
    pub labels: Labels,
}

impl ScrapeTarget {
    /// Also those that are not connected, so that Prometheus shows them as down.
    pub(crate) fn all(state: &State) -> Vec<Self> {
        let up = state
            .all::<NodeRecord>()
            .filter(|(_, node)| node.state == NodeState::Up && !node.suspended);
        up.map(|(id, node)| Self {
            id: *id,
            name: node.name.clone(),
            is_member: state.get::<MemberRecord>(id).is_some(),
            labels: node.granted_labels().into_owned(),
        })
        .collect()
    }
}

impl ClusterMetrics {
    pub(crate) fn of(store: &Store, logs: &LogForwarder) -> Self {
        let is_log_url_failing = logs.problem().is_some();
        let state = &*store.cached();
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
            remote_backup: RemoteBackupRecord::current(state).and_then(|last| last.taken),
            halted_updates: state
                .all::<UpdateRecord>()
                .filter(|(_, update)| update.halted.is_some())
                .count(),
            is_log_url_failing,
        }
    }
}
