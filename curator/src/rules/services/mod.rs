//! The rollout of a service, and which node is to run which revision. [`revisions`] makes the revisions.

mod revisions;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use hearth_model::service::{OnFailure, ServiceState};
use hearth_model::{NodeId, NodeState, Reason, Refusal, ServiceName};
pub(crate) use revisions::{delete, history, restart, roll_back};

use super::attestation::Requirements;
use super::offline;
use super::rollout::{Position, Rollout, Turn};
use crate::records::*;
use crate::store::{State, Txn};

pub(crate) const MAX_SERVICES: usize = 1000;

impl Rollout for ServiceRecord {
    const HALTED: &str = "service.halt";
    const FINISHED: &str = "service.rolled-out";
    const HOW_TO_RESUME: &str = "apply the same file again";

    fn label(&self) -> String {
        format!("revision {}", self.newest.number)
    }

    fn position(&self) -> Position {
        Position { reach: self.newest.reach, wave: self.wave.clone(), halted: self.halted.clone() }
    }

    /// An earlier revision is dropped once the newest has got as far.
    fn set_position(&mut self, Position { reach, wave, halted }: Position) {
        (self.newest.reach, self.wave, self.halted) = (reach, wave, halted);
        self.earlier.retain(|revision| revision.reach > reach);
        self.is_rolled_back = false;
        if self.halted.is_some() && self.former_on_failure().is_some() {
            self.take_back();
        }
    }

    fn place(&self, state: &State, id: NodeId) -> Reach {
        state.get(&id).map_or(Reach::UpTo(id), |node| place(&self.newest, id, node))
    }

    fn batch(&self) -> Option<u32> {
        self.newest.service.batch
    }

    fn participants(&self, state: &State, name: &ServiceName) -> impl Iterator<Item = NodeId> {
        self.places(state, name, Bound::Unbounded).map(|(id, _)| id)
    }

    fn is_pending(&self, state: &State, name: &ServiceName, id: NodeId) -> bool {
        state.get(&id).is_some_and(|node| self.concerns(state, name, id, node))
            && !self.is_done(state, name, id)
    }

    fn queue(&self, state: &State, name: &ServiceName) -> impl Iterator<Item = Turn> {
        let after = move |start: Option<Bound<NodeId>>, are_canaries: bool| {
            let places = start.into_iter().flat_map(move |start| self.places(state, name, start));
            places
                .filter(move |(_, place)| matches!(place, Reach::Canaries(_)) == are_canaries)
                .map(|(id, _)| id)
        };
        let (canaries, others) = match self.newest.reach {
            Reach::NoOne => (Some(Bound::Unbounded), Some(Bound::Unbounded)),
            Reach::Canaries(last) => (Some(Bound::Excluded(last)), Some(Bound::Unbounded)),
            Reach::UpTo(last) => (None, Some(Bound::Excluded(last))),
            Reach::Everyone => (None, None),
        };
        let canaries = canaries.filter(|_| canary(&self.newest).is_some());
        // No other node follows until a canary has run the revision, however long the canaries are away.
        let is_untried = canaries.is_some()
            && !after(Some(Bound::Unbounded), true).any(|id| self.is_done(state, name, id));
        let are_away = is_untried && !after(canaries, true).any(|id| state.is_present(id));
        let turn = |group, hold| move |id| Turn { id, group, goes_alone: false, hold };
        let first = turn(0, are_away.then_some("is a canary, and is not connected"));
        let later =
            turn(1, is_untried.then_some("must follow a canary, and no canary runs the revision"));
        after(canaries, true).map(first).chain(after(others, false).map(later))
    }

    fn failure(&self, state: &State, name: &ServiceName) -> Option<String> {
        let newest = &self.newest;
        state.failing(newest.id).find_map(|id| {
            let report = reported(state, id, name).filter(|report| {
                report.revision_id == newest.id && report.state == ServiceState::Failing
            })?;
            assigned(state, name, self, id, state.get(&id)?)
                .filter(|revision| revision.id == newest.id)?;
            let error = report.last_error.as_deref().unwrap_or_default();
            let back = self
                .former_on_failure()
                .map(|former| format!("; the nodes go back to revision {}", former.number));
            Some(format!(
                "revision {} fails on {}: {error}{}",
                newest.number,
                state.name(&id),
                back.unwrap_or_default()
            ))
        })
    }
}

impl ServiceRecord {
    /// The nodes that the newest revision concerns, in the order of their ids.
    fn places(
        &self,
        state: &State,
        name: &ServiceName,
        start: Bound<NodeId>,
    ) -> impl Iterator<Item = (NodeId, Reach)> {
        (state.table::<NodeRecord>().range((start, Bound::Unbounded)))
            .filter(move |(id, (_, node))| self.concerns(state, name, **id, node))
            .map(|(id, (_, node))| (*id, place(&self.newest, *id, node)))
    }

    /// A node that runs the service, and is no longer selected, has to stop it.
    fn concerns(&self, state: &State, name: &ServiceName, id: NodeId, node: &NodeRecord) -> bool {
        match self.newest.cause {
            Cause::Restart(_) => is_ordered(&self.newest, node),
            _ => {
                selects(&self.newest, node)
                    || reported(state, id, name).is_some()
                        && node.state == NodeState::Up
                        && !node.suspended
            }
        }
    }

    fn is_done(&self, state: &State, name: &ServiceName, id: NodeId) -> bool {
        reported(state, id, name)
            .is_some_and(|report| report.revision_id == self.newest.id && report.state.is_good())
    }

    /// The revision that the nodes go back to if the newest fails.
    fn former_on_failure(&self) -> Option<&Revision> {
        self.last_complete().filter(|_| self.newest.service.on_failure == OnFailure::RollBack)
    }
}

/// An order to restart only some nodes has no canaries. Nor has a rollback, which must not wait for one that is away.
fn canary(revision: &Revision) -> Option<&hearth_model::Selector> {
    revision.service.canary.as_ref().filter(|_| match &revision.cause {
        Cause::Apply => true,
        Cause::Restart(selector) => *selector == Default::default(),
        Cause::RollBack(_) => false,
    })
}

/// Where a node stands in a revision's order. A canary that the revision does not select shows nothing.
fn place(revision: &Revision, id: NodeId, node: &NodeRecord) -> Reach {
    let is_canary = canary(revision).is_some_and(|canary| canary.matches(&node.granted_labels()));
    if is_canary && selects(revision, node) { Reach::Canaries(id) } else { Reach::UpTo(id) }
}

/// Whether a revision is an order for this node to restart.
pub(crate) fn is_ordered(revision: &Revision, node: &NodeRecord) -> bool {
    matches!(&revision.cause, Cause::Restart(selector) if selector.matches(&node.granted_labels()))
        && selects(revision, node)
}

/// Tells apart the forms that one revision can have on a node. It is 0 for the plain form.
pub(crate) fn variant(state: &State, revision: &Revision, node: &NodeRecord) -> u64 {
    let labels = node.granted_labels();
    let (overrides, policy) =
        (revision.service.overrides_for(&labels), offline::policy_for(state, &labels));
    if overrides.is_empty() && policy.is_none() {
        return 0;
    }
    version_of(&(overrides, policy.map(|(_, policy)| policy.limit)))
}

/// A number other than 0 that changes with a value, and is the same on every curator.
pub(crate) fn version_of(value: &impl serde::Serialize) -> u64 {
    let hash = hearth_pki::sha256(&serde_json::to_vec(value).unwrap_or_default());
    u64::from_be_bytes(std::array::from_fn(|at| hash[at])) | 1
}

/// Refuses while a member runs a release below this level. Its curator would drop what it does not know.
pub(crate) fn require_level(state: &State, level: u32) -> Result<(), Refusal> {
    match state.all::<MemberRecord>().find(|(id, _)| level_of(state, **id) < level) {
        Some((old, _)) => Err(Refusal::new(
            Reason::Conflict,
            format!(
                "the member {} runs a release that cannot do this; update every member first",
                state.name(old)
            ),
        )),
        None => Ok(()),
    }
}

/// Whether the node's release could keep the services, the users and Kubernetes whole, as a member.
pub(crate) fn can_keep(state: &State, id: NodeId) -> bool {
    let is_released = |record: &ServiceRecord| {
        !record.is_rolled_back
            && record
                .revisions()
                .all(|one| one.service.level() == 0 && !matches!(one.cause, Cause::Restart(_)))
    };
    level_of(state, id) > 0
        || state.all::<OfflineRecord>().len() == 0
            && state.all::<LinkRecord>().len() == 0
            && super::sso::is_unused(state)
            && state
                .get::<ClusterRecord>(&Only)
                .is_none_or(|cluster| cluster.config.remote.is_default())
            && state.get::<KubernetesRecord>(&Only).is_none()
            && state.all::<UserRecord>().all(|(_, user)| {
                user.revoked.is_some() || user.rights.is_plain() && user.other_keys.is_empty()
            })
            && state.all::<ServiceRecord>().all(|(_, record)| is_released(record))
}

pub(crate) fn level_of(state: &State, id: NodeId) -> u32 {
    state.get::<StatusRecord>(&id).map_or(0, |status| status.service_level)
}

pub(crate) fn selects(revision: &Revision, node: &NodeRecord) -> bool {
    node.state == NodeState::Up
        && !node.suspended
        && revision.service.selects(&node.roles, &node.granted_labels())
}

/// The revision that a node is to run, if any.
pub(crate) fn assigned<'a>(
    state: &State,
    name: &ServiceName,
    record: &'a ServiceRecord,
    id: NodeId,
    node: &NodeRecord,
) -> Option<&'a Revision> {
    in_force(state, name, record, id, node).filter(|revision| selects(revision, node))
}

/// The revision that decides whether a node runs the service: the latest that has got as far as the node, and
/// that may spread or that the node has already.
fn in_force<'a>(
    state: &State,
    name: &ServiceName,
    record: &'a ServiceRecord,
    id: NodeId,
    node: &NodeRecord,
) -> Option<&'a Revision> {
    let has = |revision: &Revision| {
        // A curator of an earlier release keeps only the report.
        reported(state, id, name).is_some_and(|report| report.revision_id == revision.id)
            || match state.get::<StatusRecord>(&id).and_then(|status| status.taken.get(name)) {
                Some(Taken::Started(taken)) => *taken == revision.id,
                Some(Taken::Stopped(taken)) => *taken == revision.id && !selects(revision, node),
                None => false,
            }
    };
    (record.revisions().filter(|revision| revision.reach >= place(revision, id, node)))
        .find(|revision| record.may_spread(revision) || has(revision))
}

/// What a node has taken of unfinished rollouts, by its status on record and the `new` one that it reports.
pub(crate) fn taken(state: &State, id: NodeId, new: &StatusRecord) -> BTreeMap<ServiceName, Taken> {
    let Some((old, node)) = state.get::<StatusRecord>(&id).zip(state.get::<NodeRecord>(&id)) else {
        return BTreeMap::new();
    };
    let one = |(name, record): (&ServiceName, &ServiceRecord)| {
        let started = |status: &StatusRecord| {
            status.services.get(name).map(|report| Taken::Started(report.revision_id))
        };
        let has_stopped =
            old.instance == new.instance && started(old).is_some() && started(new).is_none();
        let stopped = in_force(state, name, record, id, node)
            .filter(|revision| has_stopped && !selects(revision, node))
            .map(|revision| Taken::Stopped(revision.id));
        let known = [started(new), stopped, started(old), old.taken.get(name).copied()];
        // The latest revision wins, so that a report that crosses a halt cannot move a node to and fro.
        let mut unfinished =
            record.revisions().filter(|revision| revision.reach != Reach::Everyone);
        let latest = unfinished.find_map(|revision| {
            known.into_iter().flatten().find(|taken| taken.revision_id() == revision.id)
        });
        Some((name.clone(), latest?))
    };
    let names: BTreeSet<_> =
        new.services.keys().chain(old.services.keys()).chain(old.taken.keys()).collect();
    names.into_iter().filter_map(|name| one((name, state.get(name)?))).collect()
}

pub(crate) fn reported<'a>(
    state: &'a State,
    id: NodeId,
    name: &ServiceName,
) -> Option<&'a ServiceReport> {
    state.get::<StatusRecord>(&id)?.services.get(name)
}

/// The revision whose secrets and identity a node may have.
pub(crate) fn entitlement<'a>(
    txn: &mut Txn<'a>,
    id: NodeId,
    name: &ServiceName,
) -> Result<(&'a Revision, &'a NodeRecord), Refusal> {
    let (state, both) = (txn.unguarded(), txn.get(name).zip(txn.get::<NodeRecord>(&id)));
    let found =
        both.and_then(|(record, node)| Some((assigned(state, name, record, id, node)?, node)));
    let (revision, node) = found.ok_or_else(|| {
        Refusal::new(Reason::NotFound, format!("this node is not assigned the service {name}"))
    })?;
    match Requirements::of(state)?.lockout(state, &id, node) {
        Some(fault) => Err(Refusal::new(
            Reason::AttestationFailed,
            format!("this node gets no service's secrets: {fault}"),
        )),
        None => Ok((revision, node)),
    }
}

#[cfg(test)]
mod tests;
