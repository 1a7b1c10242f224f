//! Checks this member's clock against the other voters', so that no one clock decides anything.
//!
//! A curator whose clock the majority contradicts serves no other machine. Whatever deletes a record for
//! its age needs an [`Ages`], which only [`Curator::ages_if`] gives. Nothing here writes to the store.

mod ages;
mod poll;

use std::sync::Mutex;
use std::time::{Duration, Instant};

pub(crate) use ages::Ages;
use ages::Arrivals;
use hearth_model::{Reason, Refusal, format_time};
use hearth_supervisor::Backoff;
use jiff::Timestamp;
use tokio::sync::{Notify, watch};

use crate::rules::members;
use crate::store::State;
use crate::{Curator, Peer, lock};

/// Clocks this close agree. It is more than a client allows a certificate's dates, so that clients
/// pass over a curator that would refuse them.
const TOLERANCE: Duration = Duration::from_mins(20);
/// Between two polls: while the majority agrees with this clock, and at most while it does not.
const SETTLED_PAUSE: Duration = Duration::from_mins(1);
const UNSETTLED_PAUSE: Duration = Duration::from_secs(8);
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Clock {
    /// This machine's clock, and the store's revision, when the curator started.
    started: (Reading, i64),
    arrivals: Mutex<Arrivals>,
    verdict: Mutex<Verdict>,
    /// Ends open streams. It follows [`Self::fault`], whenever that is called.
    is_wrong: watch::Sender<bool>,
    poll_now: Notify,
}

/// What the polls have shown.
#[derive(Default)]
struct Verdict {
    /// The last time that a majority has agreed on. A sole member has none.
    agreed: Option<Reading>,
    /// If the last poll found no majority: a voter that disagrees with this one, by name.
    dissent: Option<(String, Reading)>,
}

/// What a wall clock has said, carried forward by the monotonic clock.
#[derive(Clone, Copy)]
struct Reading {
    time: Timestamp,
    taken: Instant,
}

impl Reading {
    fn of(time: Timestamp) -> Self {
        Self { time, taken: Instant::now() }
    }

    fn now(self) -> Timestamp {
        self.time.checked_add(self.taken.elapsed()).unwrap_or(Timestamp::MAX)
    }

    fn agrees_with(self, time: Timestamp) -> bool {
        self.now().duration_since(time).unsigned_abs() <= TOLERANCE
    }
}

impl Clock {
    pub fn new(revision: i64) -> Self {
        Self {
            started: (Reading::of(Timestamp::now()), revision),
            arrivals: Mutex::default(),
            verdict: Mutex::default(),
            is_wrong: watch::Sender::new(false),
            poll_now: Notify::new(),
        }
    }

    /// Says so if this machine's clock is not the majority's. A step shows at once, with no poll.
    pub fn fault(&self) -> Option<String> {
        let (verdict, now) = (lock(&self.verdict), Timestamp::now());
        let contrary = verdict.agreed.filter(|agreed| !agreed.agrees_with(now));
        let is_wrong = contrary.is_some();
        if self.is_wrong.send_if_modified(|was| std::mem::replace(was, is_wrong) != is_wrong) {
            // The others may have been stepped too.
            self.poll_now.notify_one();
        }
        Some(format!(
            "this member's clock is wrong: it says {}, and most members' clocks say {}; correct it. \
             Until then its curator serves no other machine",
            format_time(now),
            format_time(contrary?.now())
        ))
    }
}

impl Curator {
    /// What is wrong with this member's clock, or with another's if no majority can tell which.
    pub fn clock_problem(&self) -> Option<String> {
        self.0.clock.fault().or_else(|| {
            let (name, theirs) = lock(&self.0.clock.verdict).dissent.clone()?;
            let now = Timestamp::now();
            (!theirs.agrees_with(now)).then(|| {
                format!(
                    "a member's clock is wrong: this machine's says {}, and that of {name} says {}; \
                     correct the one that is wrong",
                    format_time(now),
                    format_time(theirs.now())
                )
            })
        })
    }

    /// Sends a caller to another curator while this one's clock is wrong. The member's own node is
    /// served: it has the same clock, so no other curator would do, and it has the fault to report.
    pub(crate) fn check_clock(&self, peer: &Peer) -> Result<(), Refusal> {
        let is_own =
            || peer.actor(&self.store().cached()) == format!("node:{}", self.0.settings.node_id);
        match self.0.clock.fault() {
            Some(fault) if !is_own() => Err(Refusal::new(Reason::Unavailable, fault)),
            _ => Ok(()),
        }
    }

    /// Resolves once [`Self::check_clock`] refuses the peer.
    pub(crate) async fn clock_refusal(&self, peer: &Peer) -> Refusal {
        let mut changes = self.0.clock.is_wrong.subscribe();
        loop {
            if let Err(refusal) = self.check_clock(peer) {
                return refusal;
            }
            // The sender is in `self`, so the channel is open.
            let _ = changes.changed().await;
        }
    }

    /// The ages by which records may be deleted now, if any may. The other clocks are asked only if
    /// `has_work` finds something to delete by this machine's.
    pub(crate) async fn ages_if(&self, has_work: impl Fn(&State, &Ages) -> bool) -> Option<Ages> {
        let clock = &self.0.clock;
        let ages = |now: Timestamp, is_witnessed: bool| {
            let (start, revision) = clock.started;
            let witnessed = is_witnessed.then(|| (revision, now.min(start.now())));
            lock(&clock.arrivals).ages(now, witnessed)
        };
        let is_sole = {
            let state = self.store().cached();
            lock(&clock.arrivals).note(state.revision, Instant::now());
            if !has_work(&state, &ages(Timestamp::now(), true)) {
                return None;
            }
            members::voters(&state).eq([self.0.settings.node_id])
        };
        if is_sole {
            let witnessed = self.poll_workers().await.earliest_of_majority();
            return Some(ages(witnessed.unwrap_or_else(Timestamp::now), witnessed.is_some()));
        }
        Some(ages(self.poll_voters().await.earliest_of_majority()?, true))
    }
}

/// Keeps the verdict current.
pub(crate) async fn watch(curator: Curator) -> anyhow::Result<()> {
    let (clock, store) = (&curator.0.clock, curator.store());
    let voters = || members::voters(&store.cached()).collect::<Vec<_>>();
    let mut subscription = store.changes().subscribe(None);
    let mut backoff = Backoff::new(SHORTEST_PAUSE, UNSETTLED_PAUSE);
    loop {
        let polled = voters();
        let pause = if polled == [curator.0.settings.node_id] {
            *lock(&clock.verdict) = Verdict::default();
            clock.fault();
            Duration::MAX
        } else {
            let poll = curator.poll_voters().await;
            let agreed = poll.agreed();
            let dissent = poll.dissent().filter(|_| agreed.is_none());
            let dissent = dissent.map(|(id, reading)| (store.cached().name(&id), reading));
            {
                let mut verdict = lock(&clock.verdict);
                *verdict = Verdict { agreed: agreed.or(verdict.agreed), dissent };
            }
            if clock.fault().is_none() && agreed.is_some() {
                backoff.reset();
                SETTLED_PAUSE
            } else {
                backoff.next_delay()
            }
        };
        let voters_changed = async {
            while voters() == polled {
                subscription.changed().await;
            }
        };
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = clock.poll_now.notified() => {}
            () = voters_changed => {}
        }
    }
}
