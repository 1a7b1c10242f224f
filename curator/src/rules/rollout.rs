//! The rollout: one state machine that takes a revision of anything through the nodes, a wave at a time.
//!
//! A kind of record implements [`Rollout`] to say which nodes a revision concerns and how they fare.
//! `controllers::rollouts` then calls [`advance`]. A wave costs one write, however many nodes it has. While it is
//! under way, no other node is looked at.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use hearth_model::service::MAX_BATCH;
use hearth_model::{NodeId, short_list};
use jiff::Timestamp;

use crate::audit::{AuditEvent, Target};
use crate::records::{Reach, Record};
use crate::store::{State, Txn};

const NODES_NAMED: usize = 5;

/// A record whose newest revision is rolled out.
pub(crate) trait Rollout: Record {
    /// The actions in the audit log.
    const HALTED: &str;
    const FINISHED: &str;
    /// How a user lets it go on without a node that is lost.
    const HOW_TO_RESUME: &str;
    /// Whether a finished rollout begins again for a node that was away, or is new. If not, such a node takes the
    /// revision at once.
    const REOPENS: bool = false;
    /// Whether a node that has gone during its turn is waited for. The revision may be what has stopped it.
    const WAITS_FOR_LOST: bool = true;

    /// What the audit log calls the revision.
    fn label(&self) -> String;

    fn position(&self) -> Position;

    fn set_position(&mut self, position: Position);

    /// How many nodes take the revision at once, if not a tenth of them.
    fn batch(&self) -> Option<u32>;

    /// The nodes that the revision concerns.
    fn participants(&self, state: &State, id: &Self::Id) -> impl Iterator<Item = NodeId>;

    /// Whether the revision concerns a node that is not healthy with it yet.
    fn is_pending(&self, state: &State, id: &Self::Id, node: NodeId) -> bool;

    /// The nodes that have yet to have their turns, in order. It is read only as far as the next wave goes.
    fn queue(&self, state: &State, id: &Self::Id) -> impl Iterator<Item = Turn>;

    /// Why the revision must go no further, if it fails on some node.
    fn failure(&self, state: &State, id: &Self::Id) -> Option<String>;

    /// How far the revision has got, once it has got to this node.
    fn place(&self, _: &State, node: NodeId) -> Reach {
        Reach::UpTo(node)
    }

    /// Why no wave may begin now.
    fn hold(&self, _: Timestamp) -> Option<String> {
        None
    }

    /// Reads the other records that a step depends on.
    fn guard(_: &mut Txn) {}
}

/// How far a rollout has got.
pub(crate) struct Position {
    pub reach: Reach,
    /// The nodes that are taking the revision now.
    pub wave: BTreeSet<NodeId>,
    /// Why it goes no further.
    pub halted: Option<String>,
}

#[derive(Clone, Copy)]
pub(crate) struct Turn {
    pub id: NodeId,
    /// A wave has nodes of one group only.
    pub group: u8,
    pub goes_alone: bool,
    /// Why it cannot have its turn now. Such a node is waited for, and never passed over.
    pub hold: Option<&'static str>,
}

/// What a rollout does next.
enum Step {
    /// For these nodes to be done.
    WaitFor(Vec<NodeId>),
    /// For these to come back. A curator's restart leaves every node absent for a moment, and passing
    /// them over would give the change to all at once.
    WaitForReturn(Vec<NodeId>),
    Hold(String),
    Halt(String),
    Wave(Vec<NodeId>),
    Finish,
}

impl Position {
    pub fn is_rolling(&self) -> bool {
        self.halted.is_none() && self.reach != Reach::Everyone
    }
}

/// Whether [`advance`] could have anything to do.
pub(crate) fn is_live<R: Rollout>(record: &R) -> bool {
    let position = record.position();
    position.is_rolling() || R::REOPENS && position.halted.is_none()
}

/// Takes the next step, unless that is to wait. Returns whether that is a change.
///
/// `is_gone` says whether a node has been absent for long enough to be passed over.
pub(crate) fn advance<R: Rollout>(
    txn: &mut Txn,
    id: &R::Id,
    now: Timestamp,
    is_gone: impl Fn(NodeId) -> bool,
) -> bool {
    let Some(old) = txn.get::<R>(id).filter(|record| is_live(*record)) else {
        return false;
    };
    let mut position = old.position();
    match next(txn.unguarded(), id, old, now, is_gone) {
        Step::WaitFor(_) | Step::WaitForReturn(_) | Step::Hold(_) => return false,
        Step::Finish if !position.is_rolling() => return false,
        Step::Halt(why) => {
            txn.describe(&why);
            AuditEvent::by_cluster(R::HALTED).record_failure(txn, &Target::new(id));
            position.halted = Some(why);
        }
        Step::Wave(nodes) => {
            position.reach =
                nodes.last().map_or(position.reach, |last| old.place(txn.unguarded(), *last));
            position.wave = nodes.into_iter().collect();
        }
        Step::Finish => {
            txn.describe(old.label());
            AuditEvent::by_cluster(R::FINISHED).record(txn, &Target::new(id));
            (position.reach, position.wave) = (Reach::Everyone, BTreeSet::new());
        }
    }
    R::guard(txn);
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
pub(crate) fn describe<R: Rollout>(
    state: &State,
    id: &R::Id,
    record: &R,
    now: Timestamp,
) -> String {
    let names = |ids: &[NodeId]| short_list(ids.iter().map(|id| state.name(id)), NODES_NAMED);
    match next(state, id, record, now, |_| false) {
        Step::WaitFor(ids) if ids.iter().all(|id| !state.is_present(*id)) => format!(
            "waiting for {} to come back with the change; to give up a node that is lost, {}",
            names(&ids),
            R::HOW_TO_RESUME
        ),
        Step::WaitFor(ids) | Step::Wave(ids) => format!("waiting for {}", names(&ids)),
        Step::WaitForReturn(ids) => format!("waiting for {} to connect", names(&ids)),
        Step::Hold(why) => why,
        Step::Halt(_) | Step::Finish => String::new(),
    }
}

fn next<R: Rollout>(
    state: &State,
    id: &R::Id,
    record: &R,
    now: Timestamp,
    is_gone: impl Fn(NodeId) -> bool,
) -> Step {
    if let Some(why) = record.failure(state, id) {
        return Step::Halt(why);
    }
    let wave =
        record.position().wave.into_iter().filter(|node| R::WAITS_FOR_LOST || !is_gone(*node));
    let pending: Vec<_> = wave.filter(|node| record.is_pending(state, id, *node)).collect();
    if !pending.is_empty() {
        return Step::WaitFor(pending);
    }
    let is_anyone_here =
        LazyCell::new(|| record.participants(state, id).any(|node| state.is_present(node)));
    let is_awaited = |node: &Turn| {
        node.hold.is_some() || state.is_present(node.id) || !is_gone(node.id) || !*is_anyone_here
    };
    let mut due = record.queue(state, id).filter(is_awaited).peekable();
    let Some(&first) = due.peek() else { return Step::Finish };
    let own_hold =
        || first.hold.map(|why| format!("waiting for {}, which {why}", state.name(&first.id)));
    if let Some(why) = record.hold(now).or_else(own_hold) {
        return Step::Hold(why);
    }
    let tenth =
        || (record.participants(state, id).take(10 * MAX_BATCH as usize).count() / 10).max(1);
    let size = if first.goes_alone {
        1
    } else {
        record.batch().map_or_else(tenth, |batch| batch as usize)
    };
    let (wave, absent): (Vec<_>, Vec<_>) = due
        .take_while(|node| node.group == first.group && node.hold.is_none())
        .take(size)
        .map(|node| node.id)
        .partition(|id| state.is_present(*id));
    if absent.is_empty() { Step::Wave(wave) } else { Step::WaitForReturn(absent) }
}
