//! Decides when to replace a service's certificate.
//!
//! The usual time is half of the certificate's life, on the monotonic clock. But the certificate's dates come from a
//! curator's wall clock, and the service's peers check the dates by their own clocks. So while the dates do not fit
//! this node's wall clock, the node keeps asking. The node cannot tell whose clock is wrong. Each answer shows
//! whether the curator's clock has been corrected.

use std::time::Duration;

use hearth_model::Invalid;
use hearth_pki::{Certificate, Validity};
use hearth_supervisor::Backoff;
use jiff::Timestamp;
use tokio::time::{Instant, sleep_until};

use crate::enrolment::renewal_delay;

/// How often the wall clock is read. No timer follows it when it is set.
const CLOCK_CHECK: Duration = Duration::from_secs(5);
/// While the dates do not fit, the pause between requests doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
/// With good clocks, a certificate has been replaced well before this much of its life is spent.
const LATE: f64 = 0.75;
/// More than a call takes, and than members' clocks differ when they are kept right.
const CLOCK_STEP: Duration = Duration::from_mins(1);

/// Both of the node's clocks at one moment.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    wall: Timestamp,
    monotonic: Instant,
}

impl Reading {
    pub fn now() -> Self {
        Self { wall: Timestamp::now(), monotonic: Instant::now() }
    }
}

#[derive(Clone)]
pub(super) struct Renewal {
    validity: Validity,
    received: Reading,
    half_life: Instant,
    /// Dates that do not fit cause no request before this.
    next_early: Instant,
    pauses: Backoff,
}

impl Renewal {
    /// `wait` is the time to half of its life, by the curator's word.
    pub fn new(certificate: &Certificate, wait: Duration, now: Reading) -> Result<Self, Invalid> {
        let validity =
            certificate.validity().ok_or_else(|| Invalid::new("not a service's certificate"))?;
        Ok(Self::with_dates(
            validity,
            now.monotonic + renewal_delay(wait, validity.lifetime()),
            now,
        ))
    }

    pub fn make_due(&mut self) {
        self.half_life = Instant::now();
    }

    pub fn is_past_half_life(&self) -> bool {
        self.half_life <= Instant::now()
    }

    fn with_dates(validity: Validity, half_life: Instant, now: Reading) -> Self {
        let mut pauses = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        let next_early = now.monotonic + pauses.next_delay();
        Self { validity, received: now, half_life, next_early, pauses }
    }

    /// Resolves when it is time to ask for a certificate.
    pub async fn due(&self) {
        while let Some(next_look) = self.next_look(Reading::now()) {
            sleep_until(next_look).await;
        }
    }

    /// `Some` if the certificate is to stay, since the `offered` one is no better. Each replacement reloads the
    /// service, which a clock that stays wrong must not do again and again.
    pub fn in_place_of(&self, offered: &Self) -> Option<Self> {
        let now = offered.received;
        let by_issuer = offered.validity.issued.duration_since(self.validity.issued).as_secs_f64();
        let elapsed = now.monotonic.duration_since(self.received.monotonic).as_secs_f64();
        let has_issuer_stepped = (by_issuer - elapsed).abs() > CLOCK_STEP.as_secs_f64();
        if now.monotonic >= self.half_life || offered.fits(now.wall) || has_issuer_stepped {
            return None;
        }
        let mut kept = self.clone();
        kept.next_early = now.monotonic + kept.pauses.next_delay();
        Some(kept)
    }

    /// Goes on with the pauses of the certificate that this one replaces, unless the trouble is over.
    pub fn follow(&mut self, earlier: &Self) {
        if !self.fits(self.received.wall) {
            self.pauses = earlier.pauses.clone();
            self.next_early = self.received.monotonic + self.pauses.next_delay();
        }
    }

    /// `None` if it is time to ask.
    fn next_look(&self, now: Reading) -> Option<Instant> {
        let look = if self.fits(now.wall) { now.monotonic + CLOCK_CHECK } else { self.next_early };
        Some(look.min(self.half_life)).filter(|look| *look > now.monotonic)
    }

    fn fits(&self, now: Timestamp) -> bool {
        self.validity.covers(now, Duration::ZERO) && self.validity.spent(now) < LATE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3600;
    const LIFE: Duration = Duration::from_hours(24);
    /// When the clocks change, and when the run ends, in seconds.
    const CHANGE: u64 = 1800;
    const END: u64 = 3600;

    /// Each offset is a clock's error in seconds, before and after the change. Returns how many requests were
    /// made, and when the certificate was replaced.
    fn simulate(node: [i64; 2], curator: [i64; 2]) -> (usize, Vec<u64>) {
        let start = Instant::now();
        let wall = |offsets: [i64; 2], second: u64| {
            let offset = offsets[usize::from(second >= CHANGE)];
            Timestamp::from_second(1_800_000_000 + second.cast_signed() + offset).unwrap()
        };
        let read = |second| Reading {
            wall: wall(node, second),
            monotonic: start + Duration::from_secs(second),
        };
        let issue = |second| {
            let validity = Validity::starting(wall(curator, second), LIFE);
            Renewal::with_dates(validity, read(second).monotonic + LIFE / 2, read(second))
        };
        let (mut held, mut look, mut requests, mut replaced) = (issue(0), start, 0, Vec::new());
        for second in 0..END {
            if read(second).monotonic < look {
                continue;
            }
            if let Some(next) = held.next_look(read(second)) {
                look = next;
                continue;
            }
            requests += 1;
            let mut offered = issue(second);
            held = held.in_place_of(&offered).unwrap_or_else(|| {
                replaced.push(second);
                offered.follow(&held);
                offered
            });
        }
        (requests, replaced)
    }

    #[test]
    fn a_corrected_clock_brings_one_new_certificate_soon() {
        for error in [HOUR, -20 * HOUR, 9000 * HOUR, -9000 * HOUR] {
            for node in [[0, 0], [error, 0]] {
                let (_, replaced) = simulate(node, [error, 0]);
                assert!(
                    matches!(replaced[..], [second] if (CHANGE..CHANGE + 22).contains(&second)),
                    "{replaced:?}"
                );
            }
        }
    }

    #[test]
    fn a_clock_that_stays_wrong_causes_few_requests_and_no_reload() {
        for (node, curator) in [(-2 * HOUR, 0), (30 * HOUR, 0), (0, 2 * HOUR), (0, -30 * HOUR)] {
            let (requests, replaced) = simulate([node; 2], [curator; 2]);
            assert!(
                (170..370).contains(&requests) && replaced.is_empty(),
                "{requests} {replaced:?}"
            );
        }
    }

    #[test]
    fn clocks_that_agree_cause_no_request() {
        assert_eq!(simulate([0, 200], [240, 0]), (0, Vec::new()));
    }
}
