//! Declaring services, and which node is to run which.

use hearth_model::service::Service;
use hearth_model::{Invalid, NodeId, NodeState, Reason, Refusal, ServiceName};
use jiff::Timestamp;

use super::attestation::Standard;
use crate::records::{NodeRecord, Reach, Revision, ServiceRecord, ServiceReport, StatusRecord};
use crate::store::{State, Txn};

/// With so many, a batch of nodes' reports still fits one transaction.
pub(crate) const MAX_SERVICES: usize = 64;
/// With so many of the largest, a record still fits one.
const MAX_EARLIER: usize = 3;

/// Returns whether that is a change. The same declaration again lets a rollout that is held up go on.
pub(crate) fn apply(
    txn: &mut Txn,
    name: &ServiceName,
    service: &Service,
    now: Timestamp,
) -> Result<bool, Refusal> {
    let (state, old) = (txn.unguarded(), txn.get::<ServiceRecord>(name));
    if let Some(mut same) = old.filter(|old| old.newest.service == *service).cloned() {
        same.halted = None;
        same.wave.retain(|id| state.is_present(*id));
        txn.describe(format_args!("revision {} goes on", same.newest.number));
        return Ok(txn.put(name, &same));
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
    Ok(txn.put(name, &ServiceRecord { newest, earlier, wave: Default::default(), halted: None }))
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
    record: &'a ServiceRecord,
    id: NodeId,
    node: &NodeRecord,
) -> Option<&'a Revision> {
    let latest = record.revisions().find(|revision| revision.reach >= Reach::UpTo(id));
    latest.filter(|revision| selects(revision, node))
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
    let found = both.and_then(|(record, node)| Some((assigned(record, id, node)?, node)));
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
