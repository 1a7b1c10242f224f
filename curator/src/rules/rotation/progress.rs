//! A stage of a rotation as a rollout: whose turn it is, and who has yet to follow.

use std::ops::Bound;

use hearth_model::kubernetes::KubernetesState;
use hearth_model::{NodeId, NodeState};
use hearth_pki::succession::Succession;

use super::order::Step;
use crate::records::*;
use crate::rules::rollout::{Position, Rollout, Turn};
use crate::rules::{kubernetes, successions};
use crate::store::State;

pub(crate) const TOO_OLD: &str =
    "runs a release that cannot follow a rotation; update it, or decommission it";

pub(crate) fn participants(state: &State) -> impl Iterator<Item = NodeId> {
    state.all::<NodeRecord>().filter(|(_, node)| node.state == NodeState::Up).map(|(id, _)| *id)
}

/// A node that has never reported is not known to be.
pub(crate) fn is_too_old(state: &State, id: NodeId) -> bool {
    state
        .get::<StatusRecord>(&id)
        .is_some_and(|status| status.version.is_some() && status.trust.is_none())
}

pub(super) fn has_reached(state: &State, rotation: &RotationRecord, id: NodeId) -> bool {
    // A node's place changes if it stops being a member during its turn.
    rotation.reach == Reach::Everyone
        || rotation.place(state, id) <= rotation.reach
        || rotation.wave.contains(&id)
}

/// What a node has yet to do for the present stage.
pub(crate) fn remaining(
    state: &State,
    rotation: &RotationRecord,
    id: NodeId,
) -> Option<&'static str> {
    let node = state.get::<NodeRecord>(&id).filter(|node| node.state == NodeState::Up)?;
    let (status, step) = (state.get::<StatusRecord>(&id), Step::latest(rotation).id(state));
    let is_current = |trust: &&TrustReport| {
        Some(trust.version) == successions::last(state).map(Succession::version)
    };
    let Some(trust) = status.and_then(|status| status.trust.as_ref()).filter(is_current) else {
        return Some("has yet to save the cluster's CAs");
    };
    if rotation.stage != RotationStage::Trusting
        && node.unlock_key_version.rotation < rotation.number
    {
        return Some("has yet to replace its unlock key");
    }
    if trust.service_steps.iter().any(|own| *own != step) {
        return Some("has yet to give its services their new certificates");
    }
    let record = state
        .get::<KubernetesRecord>(&Only)
        .filter(|record| kubernetes::parts(state, record, id, node).next().is_some())?;
    let report = kubernetes::report(state, record, id)?;
    // A worker that fails holds nothing up. The next controller must not stop while this one is down.
    let is_back = report.state == KubernetesState::Ready
        || report.state != KubernetesState::Starting
            && !kubernetes::has_role(node, Part::Controller);
    (report.rotation_step != step || !is_back).then_some("has yet to restart Kubernetes' programs")
}

/// Members and Kubernetes' controllers go first, one at a time.
fn goes_first(state: &State, id: NodeId) -> bool {
    state.get::<MemberRecord>(&id).is_some()
        || state.get::<KubernetesRecord>(&Only).is_some()
            && state.get(&id).is_some_and(|node| kubernetes::has_role(node, Part::Controller))
}

impl Rollout for RotationRecord {
    const HALTED: &str = "ca.halt";
    const FINISHED: &str = "ca.stage";
    const HOW_TO_RESUME: &str = "wait half a minute";
    const WAITS_FOR_LOST: bool = false;

    fn label(&self) -> String {
        format!(
            "rotation {}: every connected node has finished the stage {}",
            self.number,
            self.stage.as_str()
        )
    }

    fn position(&self) -> Position {
        Position { reach: self.reach, wave: self.wave.clone(), halted: None }
    }

    fn set_position(&mut self, position: Position) {
        (self.reach, self.wave) = (position.reach, position.wave);
    }

    fn batch(&self) -> Option<u32> {
        Some(self.batch.max(1))
    }

    fn participants(&self, state: &State, _: &Only) -> impl Iterator<Item = NodeId> {
        participants(state)
    }

    fn is_pending(&self, state: &State, _: &Only, node: NodeId) -> bool {
        !(self.leaves_old_nodes() && is_too_old(state, node))
            && remaining(state, self, node).is_some()
    }

    fn queue(&self, state: &State, _: &Only) -> impl Iterator<Item = Turn> {
        let after = move |start: Bound<NodeId>, first: bool| {
            let nodes = state.table::<NodeRecord>().range((start, Bound::Unbounded));
            // One that has never connected runs no service, so no one need wait for it.
            let has_run =
                |id| state.get::<StatusRecord>(id).is_some_and(|status| status.version.is_some());
            nodes
                .filter(move |(id, (_, node))| {
                    node.state == NodeState::Up && has_run(id) && goes_first(state, **id) == first
                })
                .map(move |(id, _)| {
                    let hold =
                        (!self.leaves_old_nodes() && is_too_old(state, *id)).then_some(TOO_OLD);
                    Turn { id: *id, group: (!first).into(), goes_alone: first, hold }
                })
        };
        let (first, rest) = match self.reach {
            Reach::NoOne => (Some(Bound::Unbounded), Some(Bound::Unbounded)),
            Reach::Canaries(last) => (Some(Bound::Excluded(last)), Some(Bound::Unbounded)),
            Reach::UpTo(last) => (None, Some(Bound::Excluded(last))),
            Reach::Everyone => (None, None),
        };
        let first = first.into_iter().flat_map(move |start| after(start, true));
        first.chain(rest.into_iter().flat_map(move |start| after(start, false)))
    }

    /// A node that cannot follow is waited for, and says why. Going back would help no one.
    fn failure(&self, _: &State, _: &Only) -> Option<String> {
        None
    }

    fn place(&self, state: &State, node: NodeId) -> Reach {
        if goes_first(state, node) { Reach::Canaries(node) } else { Reach::UpTo(node) }
    }
}

impl RotationRecord {
    /// Once the old CA is refused, waiting saves no node.
    pub fn leaves_old_nodes(&self) -> bool {
        self.is_compromised()
            || !matches!(self.stage, RotationStage::Trusting | RotationStage::Signing)
    }
}
