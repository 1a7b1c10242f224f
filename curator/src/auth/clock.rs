//! Whether this member's clock is good enough to check callers' certificates.
//!
//! `controllers::clock` polls the other voters. If a majority of them contradicts this clock, the curator serves no
//! other machine. So no single clock decides anything.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use hearth_model::{Reason, Refusal, format_time};
use jiff::Timestamp;
use tokio::sync::{Notify, watch};

use super::{Authorizer, Peer};
use crate::store::lock;

/// Clocks this close agree. It is more than a client allows a certificate's dates, so that clients
/// pass over a curator that would refuse them.
const TOLERANCE: Duration = Duration::from_mins(20);

#[derive(Default)]
pub(crate) struct Clock {
    verdict: Mutex<Verdict>,
    /// Ends open streams. It follows [`Self::fault`], whenever that is called.
    is_wrong: watch::Sender<bool>,
    /// Wakes the poller.
    pub poll_now: Notify,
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
pub(crate) struct Reading {
    time: Timestamp,
    taken: Instant,
}

impl Reading {
    pub fn of(time: Timestamp) -> Self {
        Self { time, taken: Instant::now() }
    }

    pub fn now(self) -> Timestamp {
        self.time.checked_add(self.taken.elapsed()).unwrap_or(Timestamp::MAX)
    }

    pub fn agrees_with(self, time: Timestamp) -> bool {
        self.now().duration_since(time).unsigned_abs() <= TOLERANCE
    }
}

impl Clock {
    /// Takes in a poll. The last time that a majority agreed on stands until there is another.
    pub fn note_poll(&self, agreed: Option<Reading>, dissent: Option<(String, Reading)>) {
        let mut verdict = lock(&self.verdict);
        *verdict = Verdict { agreed: agreed.or(verdict.agreed), dissent };
    }

    /// A sole voter has no majority to go by.
    pub fn forget_polls(&self) {
        *lock(&self.verdict) = Verdict::default();
        self.fault();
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
            "this member's clock is wrong: it says {}, and most members' clocks say {}; correct this member's clock. \
             Until then, its curator serves no other machine",
            format_time(now),
            format_time(contrary?.now())
        ))
    }

    /// What is wrong with this member's clock, or with another's if no majority can tell which.
    pub fn problem(&self) -> Option<String> {
        self.fault().or_else(|| {
            let (name, theirs) = lock(&self.verdict).dissent.clone()?;
            let now = Timestamp::now();
            (!theirs.agrees_with(now)).then(|| {
                format!(
                    "a member's clock is wrong: this machine's says {}, and the clock of {name} says {}; correct the wrong clock",
                    format_time(now),
                    format_time(theirs.now())
                )
            })
        })
    }
}

impl Authorizer {
    /// Sends a caller to another curator while this one's clock is wrong. The member's own node is
    /// served: it has the same clock, so no other curator would do, and it has the fault to report.
    pub(crate) fn check_clock(&self, peer: &Peer) -> Result<(), Refusal> {
        let is_own = || peer.actor(&self.store.cached()) == format!("node:{}", self.node_id);
        match self.clock.fault() {
            Some(fault) if !is_own() => Err(Refusal::new(Reason::Unavailable, fault)),
            _ => Ok(()),
        }
    }

    /// Resolves once [`Self::check_clock`] refuses the peer.
    pub(crate) async fn clock_refusal(&self, peer: &Peer) -> Refusal {
        let mut changes = self.clock.is_wrong.subscribe();
        loop {
            if let Err(refusal) = self.check_clock(peer) {
                return refusal;
            }
            // The sender is in `self`, so the channel is open.
            let _ = changes.changed().await;
        }
    }
}
