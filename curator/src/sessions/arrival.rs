//! Waiting for a node that is about to connect, so that a command can follow the one that let the node in.

use std::time::Duration;

use hearth_model::{Health, NodeId, NodeState};
use jiff::Timestamp;

use super::NodeSessions;
use crate::records::{AuditRecord, NodeRecord, StatusRecord};
use crate::store::State;

/// Half of the time that `ctl` gives a call, so that a node which never comes gets the usual refusal.
const ARRIVAL_WAIT: Duration = Duration::from_secs(15);

impl NodeSessions {
    /// Waits while any of these nodes is about to connect and is not yet `ready`, but not for long.
    pub async fn await_arrival(&self, ids: &[NodeId], ready: impl Fn(&State, NodeId) -> bool) {
        let is_awaited = |id| {
            let state = self.store.cached();
            is_arriving(&state, id) && !ready(&state, id)
        };
        let wait = async {
            for id in ids {
                let mut subscription = self.store.changes().subscribe(Some(*id));
                while is_awaited(*id) {
                    subscription.changed().await;
                }
            }
        };
        let _ = tokio::time::timeout(ARRIVAL_WAIT, wait).await;
    }

    /// Waits likewise until a node can be asked a question.
    pub async fn await_connection(&self, id: NodeId) {
        self.await_arrival(&[id], |_, _| false).await;
    }
}

/// Whether a node has no connection, and there is a reason to expect one.
fn is_arriving(state: &State, id: NodeId) -> bool {
    let Some(node) = state.get::<NodeRecord>(&id) else { return false };
    let may_run = matches!(node.state, NodeState::Standby | NodeState::Up)
        && !node.suspended
        && state.health(id, node) != Health::Locked;
    let status = state.table::<StatusRecord>().get(&id);
    let is_new = status.is_none_or(|(_, status)| status.version.is_none());
    // Just now, and since it last came or went.
    let is_resumed = || {
        let (since, reported) = (Timestamp::now() - ARRIVAL_WAIT, status.map_or(0, |(at, _)| *at));
        let entries = state.table::<AuditRecord>().iter().rev();
        entries.take_while(|(entry, _)| entry.time > since).any(|(_, (revision, entry))| {
            *revision > reported && entry.action == "node.resume" && entry.target == id.as_str()
        })
    };
    // A member is present as soon as its curator has started.
    may_run && state.curators_of(id).is_empty() && (is_new || state.is_present(id) || is_resumed())
}
