//! Services, as a resource and as a rollout, and which node is to run which revision.

use std::collections::BTreeMap;

use hearth_model::service::{Service, ServiceState};
use hearth_model::{Invalid, NodeId, NodeState, Reason, Refusal, ServiceName};

use super::attestation::Requirements;
use super::resource::{Change, Diff, Request, Resource};
use super::rollout::{self, Participant, Position, Rollout};
use crate::records::{
    NodeRecord, Reach, Revision, ServiceRecord, ServiceReport, StatusRecord, Taken,
};
use crate::store::{State, Txn};

/// With so many, a batch of nodes' reports still fits one transaction.
pub(crate) const MAX_SERVICES: usize = 64;
/// With so many of the largest, a record still fits one.
const MAX_EARLIER: usize = 3;

impl Resource for ServiceRecord {
    type Name = ServiceName;
    type Spec = Service;
    const NOUN: &str = "service";
    const COMMAND: &str = "ctl service";
    const MAY_DELETE_ABSENT: bool = true;

    fn id(name: &ServiceName, _: &Self::Spec) -> ServiceName {
        name.clone()
    }

    fn id_by_name(_: &State, name: &ServiceName) -> Option<ServiceName> {
        Some(name.clone())
    }

    fn matches(&self, service: &Service) -> bool {
        self.newest.service == *service
    }

    /// The same declaration again lets a rollout that is held up go on.
    fn change(
        txn: &mut Txn,
        name: &ServiceName,
        service: &Service,
        diff: Diff<Self>,
        request: Request,
    ) -> Result<Change<Self>, Refusal> {
        let (state, old) = (txn.unguarded(), diff.stored());
        if let Diff::Same(old) = diff {
            let same = rollout::resume(state, name, old);
            let outcome = if same.halted.is_some() { "stays halted" } else { "goes on" };
            return Ok(Change::Write(same, format!("revision {} {outcome}", old.newest.number)));
        }
        if old.is_none() && state.all::<Self>().len() >= MAX_SERVICES {
            let message = format!("a cluster has at most {MAX_SERVICES} services; delete one");
            return Err(Invalid::new(message).into());
        }
        let revisions = old.into_iter().flat_map(Self::revisions);
        let mut earlier: Vec<_> =
            revisions.filter(|one| one.reach != Reach::NoOne).cloned().collect();
        // The nodes of the one that must go have halted a rollout, so they lose little by going at once.
        let reach =
            if earlier.len() > MAX_EARLIER { earlier.remove(0).reach } else { Reach::NoOne };
        let newest = Revision {
            id: fastrand::u64(1..),
            number: old.map_or(0, |old| old.newest.number) + 1,
            applied: request.now,
            reach,
            service: service.clone(),
        };
        let user = service.user.as_ref().map(|user| format!(", as {user}")).unwrap_or_default();
        let description = format!("revision {}: {}{user}", newest.number, service.command[0]);
        let record = Self { newest, earlier, wave: Default::default(), halted: None };
        Ok(Change::Write(record, description))
    }
}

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
    }

    fn batch(&self) -> Option<u32> {
        self.newest.service.batch
    }

    /// A node that runs the service, and is no longer selected, has to stop it.
    fn participants(&self, state: &State, name: &ServiceName) -> Vec<Participant> {
        let participant = |(id, node): (&NodeId, &NodeRecord)| {
            let report = reported(state, *id, name);
            let is_done = report.is_some_and(|report| {
                report.revision_id == self.newest.id && report.state == ServiceState::Running
            });
            let is_due = Reach::UpTo(*id) > self.newest.reach;
            let may_run = node.state == NodeState::Up && !node.suspended;
            (may_run && (selects(&self.newest, node) || report.is_some())).then_some(Participant {
                id: *id,
                is_done,
                is_due,
                group: 0,
                goes_alone: false,
                hold: None,
            })
        };
        state.all::<NodeRecord>().filter_map(participant).collect()
    }

    fn failure(&self, state: &State, name: &ServiceName) -> Option<String> {
        let newest = &self.newest;
        state.all::<NodeRecord>().find_map(|(id, node)| {
            let report = reported(state, *id, name).filter(|report| {
                report.revision_id == newest.id && report.state == ServiceState::Failing
            })?;
            assigned(state, name, self, *id, node).filter(|revision| revision.id == newest.id)?;
            let error = report.last_error.as_deref().unwrap_or_default();
            Some(format!("revision {} fails on {}: {error}", newest.number, state.name(id)))
        })
    }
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
        Refusal::new(Reason::NotFound, format!("this node is not assigned the service {name}"))
    })?;
    match Requirements::of(state)?.lockout(state, &id, node) {
        Some(fault) => Err(Refusal::new(
            Reason::AttestationFailed,
            format!("this node gets no service's secrets: {fault}"),
        )),
        None => Ok(revision),
    }
}

#[cfg(test)]
mod tests;
