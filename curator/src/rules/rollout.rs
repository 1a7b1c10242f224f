//! Taking a service's newest revision through the nodes, a wave at a time.

use hearth_model::service::{MAX_BATCH, ServiceState};
use hearth_model::{NodeId, NodeState, ServiceName};

use super::services::{assigned, reported, selects};
use crate::audit::{Deed, Target};
use crate::records::{NodeRecord, Reach, ServiceRecord};
use crate::store::{State, Txn};

const NODES_NAMED: usize = 5;

/// What a rollout does next.
#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// For these nodes to run the revision.
    WaitFor(Vec<NodeId>),
    /// For these to come back. A curator's restart leaves every node absent for a moment, and passing
    /// them over would give the change to all at once.
    WaitForReturn(Vec<NodeId>),
    Halt(String),
    Wave(Vec<NodeId>),
    Finish,
}

/// `is_gone` says whether a node has been absent for long enough to be passed over.
pub(crate) fn next(
    state: &State,
    name: &ServiceName,
    record: &ServiceRecord,
    is_gone: impl Fn(NodeId) -> bool,
) -> Step {
    if let Some(why) = failure(state, name, record) {
        return Step::Halt(why);
    }
    let (newest, report) = (&record.newest, |id| reported(state, id, name));
    let concerned: Vec<_> = (state.all::<NodeRecord>())
        .filter(|(_, node)| node.state == NodeState::Up && !node.suspended)
        .filter(|(id, node)| selects(newest, node) || report(**id).is_some())
        .map(|(id, _)| *id)
        .collect();
    let runs = |id| {
        report(id).is_some_and(|report| {
            report.revision_id == newest.id && report.state == ServiceState::Running
        })
    };
    let unsettled: Vec<_> =
        concerned.iter().copied().filter(|id| record.wave.contains(id) && !runs(*id)).collect();
    if !unsettled.is_empty() {
        return Step::WaitFor(unsettled);
    }

    let tenth = (concerned.len() / 10).clamp(1, MAX_BATCH as usize);
    let batch = newest.service.batch.map_or(tenth, |batch| batch as usize);
    let is_anyone_here = concerned.iter().any(|id| state.is_present(*id));
    let ahead = concerned.iter().copied().filter(|id| Reach::UpTo(*id) > newest.reach);
    let (wave, absent): (Vec<_>, Vec<_>) = ahead
        .filter(|id| state.is_present(*id) || !is_gone(*id) || !is_anyone_here)
        .take(batch)
        .partition(|id| state.is_present(*id));
    match (wave.is_empty(), absent.is_empty()) {
        (_, false) => Step::WaitForReturn(absent),
        (false, true) => Step::Wave(wave),
        (true, true) => Step::Finish,
    }
}

/// Why the newest revision must go no further, if it fails on a node that is to run it.
pub(crate) fn failure(state: &State, name: &ServiceName, record: &ServiceRecord) -> Option<String> {
    let newest = &record.newest;
    state.all::<NodeRecord>().find_map(|(id, node)| {
        let report = reported(state, *id, name).filter(|report| {
            report.revision_id == newest.id && report.state == ServiceState::Failing
        })?;
        assigned(state, name, record, *id, node).filter(|revision| revision.id == newest.id)?;
        let error = report.last_error.as_deref().unwrap_or_default();
        Some(format!("revision {} fails on {}: {error}", newest.number, state.name(id)))
    })
}

/// Takes the next step, unless that is to wait.
pub(crate) fn advance(txn: &mut Txn, name: &ServiceName, is_gone: impl Fn(NodeId) -> bool) {
    let Some(old) = txn.get::<ServiceRecord>(name).filter(|record| record.is_rolling()) else {
        return;
    };
    let (reach, wave, halted) = match next(txn.unguarded(), name, old, is_gone) {
        Step::WaitFor(_) | Step::WaitForReturn(_) => return,
        Step::Halt(why) => {
            txn.describe(&why);
            Deed::by_cluster("service.halt").record_failure(txn, &Target::new(name));
            (old.newest.reach, old.wave.clone(), Some(why))
        }
        Step::Wave(nodes) => {
            let reach = nodes.last().map_or(old.newest.reach, |last| Reach::UpTo(*last));
            (reach, nodes.into_iter().collect(), None)
        }
        Step::Finish => {
            txn.describe(format_args!("revision {}", old.newest.number));
            Deed::by_cluster("service.rolled-out").record(txn, &Target::new(name));
            (Reach::Everyone, Default::default(), None)
        }
    };
    let mut record = ServiceRecord { wave, halted, ..old.clone() };
    record.newest.reach = reach;
    record.earlier.retain(|revision| revision.reach > reach);
    txn.put(name, &record);
}

/// What a rollout that is under way is waiting for.
pub(crate) fn describe(state: &State, name: &ServiceName, record: &ServiceRecord) -> String {
    let names = |ids: &[NodeId]| {
        let named: Vec<_> = ids.iter().take(NODES_NAMED).map(|id| state.name(id)).collect();
        let more = ids.len().checked_sub(NODES_NAMED).filter(|more| *more > 0);
        named.join(", ") + &more.map(|more| format!(" and {more} more")).unwrap_or_default()
    };
    match next(state, name, record, |_| false) {
        Step::WaitFor(ids) if ids.iter().all(|id| !state.is_present(*id)) => format!(
            "waiting for {}, lost while taking the change; to go on without, apply the same file again",
            names(&ids)
        ),
        Step::WaitFor(ids) | Step::Wave(ids) => format!("waiting for {}", names(&ids)),
        Step::WaitForReturn(ids) => format!("waiting for {} to connect", names(&ids)),
        Step::Halt(_) | Step::Finish => String::new(),
    }
}

#[cfg(test)]
mod tests;
