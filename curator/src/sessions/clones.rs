//! Tells a clone from a node that has only restarted, and keeps the clone from writing the node's record.
//!
//! The *incumbent* is the run of the daemon that last wrote the record. Another run that is connected at the same
//! time is a duplicate. Usually the incumbent is only the node's earlier connection, which has not timed out yet.

use std::time::Duration;

use hearth_model::{NodeId, Reason, Refusal};
use tokio::time::Instant;

use super::questions::ChannelGuard;
use crate::rules::links;
use crate::store::Store;

/// Longer than a dead connection, or a dead curator's lease, can last.
const GRACE: Duration = Duration::from_secs(15);

/// For a node with a slow heartbeat, which leaves the rest of the grace for the store.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns once another run of the node's daemon is connected, and this stream does not answer. With a slow heartbeat,
/// pings would find that too late: the node would count as a clone, and its reports would be held back.
pub(crate) async fn superseded(store: &Store, id: NodeId, channel: &ChannelGuard) -> Refusal {
    let (mut subscription, mut was_slow) = (store.changes().subscribe(Some(id)), false);
    loop {
        let has_rival = {
            let state = store.cached();
            // A ping that is due stays as late as it was, if the policy is removed.
            was_slow |= links::limits(&state, id).heartbeat.is_some();
            let mut runs = state.instances(id).map(|(instance, _)| instance);
            was_slow && runs.next().is_some_and(|first| runs.any(|other| other != first))
        };
        if !has_rival {
            subscription.changed().await;
        } else if Box::pin(channel.is_answering(PROBE_TIMEOUT)).await {
            tokio::time::sleep(GRACE).await;
        } else {
            return Refusal::new(
                Reason::Unavailable,
                "another run of this node has connected, and this one does not answer",
            );
        }
    }
}

/// Whether one stream is a clone's.
#[derive(Default)]
pub(crate) struct CloneDetector {
    pub is_clone: bool,
    /// Since when what is seen has been at odds with `is_clone`.
    doubt: Option<Instant>,
}

impl CloneDetector {
    /// Takes in whether the incumbent is connected too. Returns when to look again, if a verdict is pending.
    pub fn observe(&mut self, is_duplicate: bool, now: Instant) -> Option<Instant> {
        let due = (is_duplicate != self.is_clone).then(|| self.doubt.unwrap_or(now) + GRACE);
        if due.is_some_and(|due| due <= now) {
            self.is_clone = is_duplicate;
        }
        let due = due.filter(|due| *due > now);
        self.doubt = due.map(|due| due - GRACE);
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_lasts_changes_the_verdict() {
        let (mut detector, start) = (CloneDetector::default(), Instant::now());
        // A reboot, then a clone, then the incumbent's failover, then its end.
        let seen = [
            (0, true),
            (12, false),
            (20, true),
            (34, true),
            (35, true),
            (40, false),
            (45, true),
            (56, true),
            (60, false),
            (75, false),
        ];
        let verdicts = seen.map(|(second, is_duplicate)| {
            detector.observe(is_duplicate, start + Duration::from_secs(second));
            u8::from(detector.is_clone)
        });
        assert_eq!(verdicts, [0, 0, 0, 0, 1, 1, 1, 1, 1, 0]);
    }
}
