//! Judges one process of a service, by its age and by its probe's answers.

use std::time::Duration;

use hearth_model::format_duration;
use hearth_model::service::Probe;
use tokio::time::Instant;

pub(super) struct Health {
    probe: Option<Probe>,
    /// When the process was started, or last given a new revision. `None` until the shim has confirmed that.
    since: Option<Instant>,
    has_passed: bool,
    failures: u32,
}

impl Health {
    pub fn new(probe: Option<Probe>, since: Option<Instant>) -> Self {
        Self { has_passed: probe.is_none(), probe, since, failures: 0 }
    }

    /// When it counts as running, if nothing goes wrong.
    pub fn settles(&self, healthy_after: Duration) -> Option<Instant> {
        self.since
            .filter(|_| self.has_passed && self.failures == 0)
            .map(|since| since + healthy_after)
    }

    /// An error means that the process is to be restarted, and says why.
    pub fn note(&mut self, answer: &Result<(), String>, now: Instant) -> Result<(), String> {
        let (Some(probe), Some(since)) = (&self.probe, self.since) else { return Ok(()) };
        let Err(why) = answer else {
            (self.has_passed, self.failures) = (true, 0);
            return Ok(());
        };
        self.failures = self.failures.saturating_add(1);
        match self.has_passed {
            true if self.failures >= probe.failures => Err(format!("its probe fails: {why}")),
            false if now - since >= probe.start_limit() => Err(format!(
                "its probe has not passed within {}: {why}",
                format_duration(probe.start_limit())
            )),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use hearth_model::service::Check;

    use super::*;

    /// After these answers, each five seconds after the last: `S` settled, `.` not, or `R` to be restarted.
    fn verdicts(grace: u64, answers: &str) -> String {
        let (mut probe, start) = (Probe::new(Check::Tcp("80".into())), Instant::now());
        probe.grace = Duration::from_secs(grace);
        let mut health = Health::new(Some(probe), Some(start));
        let judge = |(count, answer)| {
            let answer = if answer == '+' { Ok(()) } else { Err("refused".into()) };
            match health.note(&answer, start + Duration::from_secs(5) * count) {
                Err(_) => 'R',
                Ok(()) => health.settles(Duration::ZERO).map_or('.', |_| 'S'),
            }
        };
        (0..).zip(answers.chars()).map(judge).collect()
    }

    #[test]
    fn a_start_has_a_time_and_later_failures_are_counted_in_a_row() {
        assert_eq!(verdicts(0, "----"), "...R");
        assert_eq!(verdicts(10, "-----+"), ".....S");
        assert_eq!(verdicts(600, "+--+---"), "S..S..R");
    }
}
