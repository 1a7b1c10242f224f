//! Declaring services, and which node is to run which.

use std::collections::BTreeMap;

use hearth_model::service::Service;
use hearth_model::{Invalid, NodeId, NodeState, Reason, Refusal, ServiceName};
use jiff::Timestamp;

use super::attestation::Standard;
use super::rollout;
use crate::records::{
    NodeRecord, Reach, Revision, ServiceRecord, ServiceReport, StatusRecord, Taken,
};
use crate::store::{State, Txn};

/// With so many, a batch of nodes' reports still fits one transaction.
pub(crate) const MAX_SERVICES: usize = 64;
/// With so many of the largest, a record still fits one.
const MAX_EARLIER: usize = 3;

pub(crate) struct Applied {
    pub is_change: bool,
    /// The newest revision after it.
    pub revision: Revision,
}

/// The same declaration again lets a rollout that is held up go on.
pub(crate) fn apply(
    txn: &mut Txn,
    name: &ServiceName,
    service: &Service,
    now: Timestamp,
) -> Result<Applied, Refusal> {
    let (state, old) = (txn.unguarded(), txn.get::<ServiceRecord>(name));
    if let Some(mut same) = old.filter(|old| old.newest.service == *service).cloned() {
        // While it still fails, even a moment of rolling would give it to the nodes that have come since.
        same.halted = same.halted.take().and_then(|_| rollout::failure(state, name, &same));
        same.wave.retain(|id| state.is_present(*id));
        let outcome = if same.halted.is_some() { "stays halted" } else { "goes on" };
        txn.describe(format_args!("revision {} {outcome}", same.newest.number));
        return Ok(Applied { is_change: txn.put(name, &same), revision: same.newest });
    }
    if old.is_none() && state.all::<ServiceRecord>().len() >= MAX_SERVICES {
        let message = format!("a cluster has at most {MAX_SERVICES} services; delete one");
        return Err(Invalid::new(message).into());
    }
    let revisions = old.into_iter().flat_map(ServiceRecord::revisions);
    let mut earlier: Vec<_> = revisions.filter(|one| one.reach != Reach::NoOne).cloned().collect();
    // The nodes of the one that must go have halted a rollout, so they lose little by going at once.
    let reach = if earlier.len() > MAX_EARLIER { earlier.remove(0).reach } else { Reach::NoOne };
    let newest = Revision {
        id: fastrand::u64(1..),
        number: old.map_or(0, |old| old.newest.number) + 1,
        applied: now,
        reach,
        service: service.clone(),
    };
    let user = service.user.as_ref().map(|user| format!(", as {user}")).unwrap_or_default();
    txn.describe(format_args!("revision {}: {}{user}", newest.number, service.command[0]));
    let record = ServiceRecord { newest, earlier, wave: Default::default(), halted: None };
    Ok(Applied { is_change: txn.put(name, &record), revision: record.newest })
}

pub(crate) fn delete(txn: &mut Txn, name: &ServiceName) -> bool {
    txn.delete::<ServiceRecord>(name);
    txn.has_writes()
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
    (record.revisions().filter(|revision| revision.reach >= Reach::UpTo(id)))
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
    state.all::<ServiceRecord>().filter_map(one).collect()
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
) -> Result<&'a Revision, Refusal> {
    let (state, both) = (txn.unguarded(), txn.get(name).zip(txn.get::<NodeRecord>(&id)));
    let found =
        both.and_then(|(record, node)| Some((assigned(state, name, record, id, node)?, node)));
    let (revision, node) = found.ok_or_else(|| {
        Refusal::new(Reason::NotFound, format!("this node is to run no service {name}"))
    })?;
    match Standard::of(state)?.lockout(state, &id, node) {
        Some(fault) => Err(Refusal::new(
            Reason::AttestationFailed,
            format!("this node gets no service's secrets: {fault}"),
        )),
        None => Ok(revision),
    }
}
