//! Waiting for the cluster: the deadline, the pauses between tries, and the note that says why.

use std::time::Duration;

use hearth_model::{Reason, Refusal, format_duration};
use hearth_terminal::note;
use tokio::time::Instant;

use super::globals::Globals;

/// A wait that is longer than this is explained.
const QUIET: Duration = Duration::from_secs(2);
/// A pause is at least this many times as long as a look at the fleet.
const PAUSE_PER_LOOK: u32 = 4;
/// Looks that keep meeting outages must not hide the end for minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Tries again for as long as the cluster is only unavailable, and there is time.
pub async fn retry<T>(
    timeout: Duration,
    attempt: impl AsyncFn() -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let mut wait = Wait::new(timeout);
    let mut cause = "no curator answers".to_owned();
    while let Some(outcome) = wait.within(attempt()).await {
        match outcome {
            Err(refusal) if refusal.reason == Reason::Unavailable => cause = refusal.message,
            Err(refusal) if refusal.reason == Reason::TimedOut => break,
            outcome => return outcome,
        }
        wait.pause(&cause).await;
    }
    Err(wait.timed_out(&cause))
}

fn usual_pause(waited: Duration) -> Duration {
    (waited / 20).clamp(Duration::from_millis(5), Duration::from_millis(500))
}

/// The pauses between looks at a whole fleet. Both a look and the work that is waited for grow with the fleet, so
/// looks at a fixed rate would cost the curator quadratic time.
pub struct Pace {
    look_began: Instant,
    last_look: Duration,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { look_began: now, last_look: Duration::ZERO }
    }

    /// The pause after a look that has ended now. It leaves room for another look within the time that is `left`.
    pub fn next_pause(&mut self, waited: Duration, left: Duration, now: Instant) -> Duration {
        let look = now - self.look_began;
        // One slow look is more likely a curator's loss than a large fleet.
        let cost = look.min(std::mem::replace(&mut self.last_look, look));
        let longest = LONGEST_PAUSE.min(left.saturating_sub(cost) / 2);
        let pause = usual_pause(waited).max(longest.min(cost * PAUSE_PER_LOOK));
        self.look_began = now + pause;
        pause
    }
}

/// A wait that looks again and again: quickly at first, and less often as it goes on.
pub struct Wait {
    start: Instant,
    timeout: Duration,
    is_explained: bool,
    /// The least that has been left to wait for, if progress earns more time.
    least_left: Option<usize>,
    pace: Option<Pace>,
}

impl Wait {
    pub fn new(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout, is_explained: false, least_left: None, pace: None }
    }

    /// For work that grows with the cluster. Unless `--timeout` was given, the time starts again at each
    /// step of [progress](Self::note_left).
    pub fn for_progress(timeout: Duration, globals: &Globals) -> Self {
        let least_left = globals.given_timeout().is_none().then_some(usize::MAX);
        Self { least_left, ..Self::new(timeout) }.paced()
    }

    /// For looks at a whole fleet.
    pub fn paced(self) -> Self {
        Self { pace: Some(Pace::new(Instant::now())), ..self }
    }

    /// For a caller that shows the progress itself.
    pub fn quietly(self) -> Self {
        Self { is_explained: true, ..self }
    }

    /// Takes in how many nodes or steps are still to be waited for.
    pub fn note_left(&mut self, left: usize) {
        if self.least_left.is_some_and(|least| left < least) {
            (self.least_left, self.start) = (Some(left), Instant::now());
        }
    }

    /// `None` once the time is up.
    pub async fn within<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let left = self.timeout.checked_sub(self.start.elapsed())?;
        tokio::time::timeout(left, work).await.ok()
    }

    pub async fn pause(&mut self, cause: &str) {
        let waited = self.start.elapsed();
        if waited > QUIET && !std::mem::replace(&mut self.is_explained, true) {
            note(format_args!("Waiting up to {}: {cause}", format_duration(self.timeout)));
        }
        let pause = match &mut self.pace {
            Some(pace) => {
                pace.next_pause(waited, self.timeout.saturating_sub(waited), Instant::now())
            }
            None => usual_pause(waited),
        };
        self.within(tokio::time::sleep(pause)).await;
    }

    /// Pauses, and fails if the time is then up.
    pub async fn pause_or_time_out(&mut self, cause: &str) -> Result<(), Refusal> {
        self.pause(cause).await;
        if self.is_over() { Err(self.timed_out(cause)) } else { Ok(()) }
    }

    pub fn is_over(&self) -> bool {
        self.start.elapsed() > self.timeout
    }

    pub fn timed_out(&self, cause: &str) -> Refusal {
        let message = format!("gave up after {}: {cause}", format_duration(self.timeout));
        Refusal::new(Reason::TimedOut, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn looks_that_stay_slow_lengthen_the_pause_and_a_single_one_does_not() {
        let pauses = |left| {
            let mut now = Instant::now();
            let mut pace = Pace::new(now);
            [10, 9000, 10, 1000, 1000, 5000, 5000].map(|look| {
                now += Duration::from_millis(look);
                let pause = pace.next_pause(Duration::from_mins(1), left, now);
                now += pause;
                pause.as_millis()
            })
        };
        assert_eq!(pauses(Duration::MAX), [500, 500, 500, 500, 4000, 4000, 10_000]);
        assert_eq!(pauses(Duration::from_secs(5)), [500, 500, 500, 500, 2000, 2000, 500]);
    }

    #[test]
    fn only_a_new_low_earns_a_wait_more_time() {
        let restarts = |least_left| {
            let mut wait = Wait { least_left, ..Wait::new(Duration::ZERO) };
            let mark = Instant::now() + Duration::from_hours(1);
            [3, 3, 2, 3, 2, 0].map(|left| {
                wait.start = mark;
                wait.note_left(left);
                wait.start != mark
            })
        };
        assert_eq!(restarts(Some(usize::MAX)), [true, false, true, false, false, true]);
        assert_eq!(restarts(None), [false; 6]);
    }
}
