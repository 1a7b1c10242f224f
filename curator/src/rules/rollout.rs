//! The rollout: one state machine that takes a revision of anything through the nodes, a wave at a time.
//!
//! A kind of record implements [`Rollout`] to say which nodes a revision concerns and how they fare.
//! `controllers::rollouts` then calls [`advance`]. A wave costs one write, however many nodes it has.

use std::collections::BTreeSet;

use hearth_model::{NodeId, short_list};

use crate::audit::{AuditEvent, Target};
use crate::records::{Reach, Record};
use crate::store::{State, Txn};

const NODES_NAMED: usize = 5;

/// A record whose newest revision is rolled out.
pub(crate) trait Rollout: Record {
    /// The actions in the audit log.
    const HALTED: &str;
    const FINISHED: &str;

    fn revision_number(&self) -> u64;

    fn position(&self) -> Position;

    fn set_position(&mut self, position: Position);

    /// How many of these nodes take the revision at once.
    fn wave_size(&self, nodes: usize) -> usize;

    /// The nodes that the revision concerns, in the order of their ids.
    fn participants(&self, state: &State, id: &Self::Id) -> Vec<Participant>;

    /// Why the revision must go no further, if it fails on some node.
    fn failure(&self, state: &State, id: &Self::Id) -> Option<String>;
}

/// How far a rollout has got.
pub(crate) struct Position {
    pub reach: Reach,
    /// The nodes that are taking the revision now.
    pub wave: BTreeSet<NodeId>,
    /// Why it goes no further.
    pub halted: Option<String>,
}

pub(crate) struct Participant {
    pub id: NodeId,
    /// Whether the node has the revision, and is healthy with it.
    pub is_done: bool,
}

/// What a rollout does next.
enum Step {
    /// For these nodes to be done.
    WaitFor(Vec<NodeId>),
    /// For these to come back. A curator's restart leaves every node absent for a moment, and passing
    /// them over would give the change to all at once.
    WaitForReturn(Vec<NodeId>),
    Halt(String),
    Wave(Vec<NodeId>),
    Finish,
}

impl Position {
    pub fn is_rolling(&self) -> bool {
        self.halted.is_none() && self.reach != Reach::Everyone
    }
}

/// Takes the next step, unless that is to wait. Returns whether that is a change.
///
/// `is_gone` says whether a node has been absent for long enough to be passed over.
pub(crate) fn advance<R: Rollout>(
    txn: &mut Txn,
    id: &R::Id,
    is_gone: impl Fn(NodeId) -> bool,
) -> bool {
    let Some(old) = txn.get::<R>(id).filter(|record| record.position().is_rolling()) else {
        return false;
    };
    let mut position = old.position();
    match next(txn.unguarded(), id, old, is_gone) {
        Step::WaitFor(_) | Step::WaitForReturn(_) => return false,
        Step::Halt(why) => {
            txn.describe(&why);
            AuditEvent::by_cluster(R::HALTED).record_failure(txn, &Target::new(id));
            position.halted = Some(why);
        }
        Step::Wave(nodes) => {
            position.reach = nodes.last().map_or(position.reach, |last| Reach::UpTo(*last));
            position.wave = nodes.into_iter().collect();
        }
        Step::Finish => {
            txn.describe(format_args!("revision {}", old.revision_number()));
            AuditEvent::by_cluster(R::FINISHED).record(txn, &Target::new(id));
            (position.reach, position.wave) = (Reach::Everyone, BTreeSet::new());
        }
    }
    let mut record = old.clone();
    record.set_position(position);
    txn.put(id, &record)
}

/// Lets a rollout that is held up go on, without the nodes of its wave that are lost.
pub(crate) fn resume<R: Rollout>(state: &State, id: &R::Id, old: &R) -> R {
    let (mut record, mut position) = (old.clone(), old.position());
    let was_halted = position.halted.take().is_some();
    position.wave.retain(|id| state.is_present(*id));
    record.set_position(position);
    // While it still fails, even a moment of rolling would give it to the nodes that have come since.
    let halted = was_halted.then(|| record.failure(state, id)).flatten();
    record.set_position(Position { halted, ..record.position() });
    record
}

/// What a rollout that is under way is waiting for.
pub(crate) fn describe<R: Rollout>(state: &State, id: &R::Id, record: &R) -> String {
    let names = |ids: &[NodeId]| short_list(ids.iter().map(|id| state.name(id)), NODES_NAMED);
    match next(state, id, record, |_| false) {
        Step::WaitFor(ids) if ids.iter().all(|id| !state.is_present(*id)) => format!(
            "waiting for {}, lost while taking the change; to continue without waiting, apply the same file again",
            names(&ids)
        ),
        Step::WaitFor(ids) | Step::Wave(ids) => format!("waiting for {}", names(&ids)),
        Step::WaitForReturn(ids) => format!("waiting for {} to connect", names(&ids)),
        Step::Halt(_) | Step::Finish => String::new(),
    }
}

fn next<R: Rollout>(
    state: &State,
    id: &R::Id,
    record: &R,
    is_gone: impl Fn(NodeId) -> bool,
) -> Step {
    if let Some(why) = record.failure(state, id) {
        return Step::Halt(why);
    }
    let (position, nodes) = (record.position(), record.participants(state, id));
    let unsettled = nodes.iter().filter(|node| position.wave.contains(&node.id) && !node.is_done);
    let unsettled: Vec<_> = unsettled.map(|node| node.id).collect();
    if !unsettled.is_empty() {
        return Step::WaitFor(unsettled);
    }
    let is_anyone_here = nodes.iter().any(|node| state.is_present(node.id));
    let ahead = nodes.iter().map(|node| node.id).filter(|id| Reach::UpTo(*id) > position.reach);
    let (wave, absent): (Vec<_>, Vec<_>) = ahead
        .filter(|id| state.is_present(*id) || !is_gone(*id) || !is_anyone_here)
        .take(record.wave_size(nodes.len()))
        .partition(|id| state.is_present(*id));
    match (wave.is_empty(), absent.is_empty()) {
        (_, false) => Step::WaitForReturn(absent),
        (false, true) => Step::Wave(wave),
        (true, true) => Step::Finish,
    }
}
