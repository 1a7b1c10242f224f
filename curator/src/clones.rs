//! Telling a clone from a node that has only started again, and keeping it from the node's record.
//!
//! The run of the daemon that last wrote the record is the incumbent. Another that is connected at the
//! same time has a rival, which is mostly its own earlier connection, not yet found dead.

use std::time::Duration;

use tokio::time::Instant;

/// Longer than a dead connection, or a dead curator's lease, can last.
const PATIENCE: Duration = Duration::from_secs(15);

/// One stream's standing.
#[derive(Default)]
pub(crate) struct Rivalry {
    pub is_clone: bool,
    /// Since when what is seen has been at odds with `is_clone`.
    doubt: Option<Instant>,
}

impl Rivalry {
    /// Takes in whether there is a rival now. Returns when to look again, if a verdict is pending.
    pub fn observe(&mut self, has_rival: bool, now: Instant) -> Option<Instant> {
        let due = (has_rival != self.is_clone).then(|| self.doubt.unwrap_or(now) + PATIENCE);
        if due.is_some_and(|due| due <= now) {
            self.is_clone = has_rival;
        }
        let due = due.filter(|due| *due > now);
        self.doubt = due.map(|due| due - PATIENCE);
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_lasts_changes_the_verdict() {
        let (mut rivalry, start) = (Rivalry::default(), Instant::now());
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
        let verdicts = seen.map(|(second, has_rival)| {
            rivalry.observe(has_rival, start + Duration::from_secs(second));
            u8::from(rivalry.is_clone)
        });
        assert_eq!(verdicts, [0, 0, 0, 0, 1, 1, 1, 1, 1, 0]);
    }
}
