//! The delays between retries. The tree uses them to restart runnables, and other crates to repeat calls.

use std::time::Duration;

/// Delays that double up to a limit, each drawn from the upper half of its range so that a fleet that
/// failed together does not retry together.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    limit: Duration,
    next: Duration,
}

impl Backoff {
    pub fn new(first: Duration, limit: Duration) -> Self {
        Self { first, limit, next: first }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next.min(self.limit);
        self.next = delay.saturating_mul(2);
        delay.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
