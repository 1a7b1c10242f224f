//! Tells a clone from a node that has only restarted, and keeps the clone from writing the node's record.
//!
//! The *incumbent* is the run of the daemon that last wrote the record. Another run that is connected at the same
//! time is a duplicate. Usually the incumbent is only the node's earlier connection, which has not timed out yet.

use std::time::Duration;

use tokio::time::Instant;

/// Longer than a dead connection, or a dead curator's lease, can last.
const GRACE: Duration = Duration::from_secs(15);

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
