//! Waiting for a node that is about to connect, so that a command can follow the one that let the node in.

use std::time::Duration;

use hearth_model::{Health, NodeId, NodeState};

use super::Handlers;
use crate::records::{NodeRecord, StatusRecord};
use crate::store::{Record, State};

/// Half of the time that `ctl` gives a call, so that a node which never comes gets the usual refusal.
const ARRIVAL_WAIT: Duration = Duration::from_secs(15);

impl Handlers {
    /// Waits while any of these nodes is about to connect and is not yet `ready`, but not for long.
    pub(super) async fn await_arrival(
        &self,
        ids: &[NodeId],
        ready: impl Fn(&State, NodeId) -> bool,
    ) {
        let is_awaited = |id| {
            let state = self.store().cached();
            is_arriving(&state, id) && !ready(&state, id)
        };
        let wait = async {
            for id in ids {
                let mut subscription = self.store().changes().subscribe(Some(*id));
                while is_awaited(*id) {
                    subscription.changed().await;
                }
            }
        };
        let _ = tokio::time::timeout(ARRIVAL_WAIT, wait).await;
    }

    /// Waits likewise until a node can be asked a question.
    pub(super) async fn await_connection(&self, id: NodeId) {
        self.await_arrival(&[id], |_, _| false).await;
    }
}

/// Whether a node has no connection, and there is a reason to expect one.
fn is_arriving(state: &State, id: NodeId) -> bool {
    let Some((changed, node)) = NodeRecord::table(state).get(&id) else { return false };
    let reported = StatusRecord::table(state).get(&id).map_or(0, |(revision, _)| *revision);
    let may_run = matches!(node.state, NodeState::Standby | NodeState::Up)
        && !node.suspended
        && state.health(id, node) != Health::Locked;
    // It was made, approved or resumed since it last came or went; or it is a member whose curator has started.
    let is_expected = *changed >= reported || state.is_present(id);
    may_run && is_expected && state.curators_of(id).is_empty()
}
