//! Compares this member's clock with other machines'. Nothing here writes to the store.
//!
//! The outcome goes to `auth::clock`, and to whatever deletes a record for its age. That needs an [`Ages`], which
//! only [`ClockMonitor::ages_if`] gives.

mod poll;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hearth_model::NodeId;
use hearth_supervisor::Backoff;
use jiff::Timestamp;

use crate::auth::clock::{Clock, Reading};
use crate::rules::ages::{Ages, Arrivals};
use crate::rules::members;
use crate::sessions::NodeSessions;
use crate::store::{State, Store, lock};

/// Between two polls: while the majority agrees with this clock, and at most while it does not.
const SETTLED_PAUSE: Duration = Duration::from_mins(1);
const UNSETTLED_PAUSE: Duration = Duration::from_secs(8);
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct ClockMonitor {
    store: Store,
    node_id: NodeId,
    sessions: Arc<NodeSessions>,
    /// This machine's clock, and the store's revision, when the curator started.
    started: (Reading, i64),
    arrivals: Mutex<Arrivals>,
}

impl ClockMonitor {
    pub fn new(store: Store, node_id: NodeId, sessions: Arc<NodeSessions>) -> Self {
        let started = (Reading::of(Timestamp::now()), store.cached().revision);
        Self { store, node_id, sessions, started, arrivals: Mutex::default() }
    }

    /// The ages by which records may be deleted now, if any may. The other clocks are asked only if
    /// `has_work` finds something to delete by this machine's.
    pub async fn ages_if(&self, has_work: impl Fn(&State, &Ages) -> bool) -> Option<Ages> {
        let ages = |now: Timestamp, is_confirmed: bool| {
            let (start, revision) = self.started;
            lock(&self.arrivals).ages(now, is_confirmed.then(|| (revision, now.min(start.now()))))
        };
        let is_sole = {
            let state = self.store.cached();
            lock(&self.arrivals).note(state.revision, Instant::now());
            if !has_work(&state, &ages(Timestamp::now(), true)) {
                return None;
            }
            members::voters(&state).eq([self.node_id])
        };
        if is_sole {
            let confirmed = self.poll_workers().await.earliest_of_majority();
            return Some(ages(confirmed.unwrap_or_else(Timestamp::now), confirmed.is_some()));
        }
        Some(ages(self.poll_voters().await.earliest_of_majority()?, true))
    }

    /// Keeps the clock's verdict current.
    pub async fn run(&self, clock: &Clock) -> anyhow::Result<()> {
        let voters = || members::voters(&self.store.cached()).collect::<Vec<_>>();
        let mut subscription = self.store.changes().subscribe(None);
        let mut backoff = Backoff::new(SHORTEST_PAUSE, UNSETTLED_PAUSE);
        loop {
            let polled = voters();
            let pause = if polled == [self.node_id] {
                clock.forget_polls();
                Duration::MAX
            } else {
                let poll = self.poll_voters().await;
                let agreed = poll.agreed();
                let dissent = poll.dissent().filter(|_| agreed.is_none());
                let dissent = dissent.map(|(id, reading)| (self.store.cached().name(&id), reading));
                clock.note_poll(agreed, dissent);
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
}
