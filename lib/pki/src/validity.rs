//! A certificate's dates. Issuing and checking both use them.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// How long before its issue a certificate is valid, for verifiers whose clock is behind.
pub(crate) const BACKDATING: Duration = Duration::from_mins(5);

/// A certificate's life, in whole seconds of the issuer's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Validity {
    pub issued: Timestamp,
    pub expires: Timestamp,
}

impl Validity {
    pub fn starting(now: Timestamp, lifetime: Duration) -> Self {
        let issued = Timestamp::from_second(now.as_second()).unwrap_or(now);
        Self { issued, expires: issued.checked_add(lifetime).unwrap_or(Timestamp::MAX) }
    }

    pub fn lifetime(&self) -> Duration {
        self.expires.duration_since(self.issued).try_into().unwrap_or_default()
    }

    /// The part of its life that has passed: 0 when issued, 1 when it expires.
    pub fn spent(&self, now: Timestamp) -> f64 {
        now.duration_since(self.issued).as_secs_f64() / self.lifetime().as_secs_f64()
    }

    /// Whether `now` is within the certificate's dates, or at most `leeway` outside them.
    pub fn covers(&self, now: Timestamp, leeway: Duration) -> bool {
        let beyond = |from: Timestamp, to: Timestamp| {
            Duration::try_from(to.duration_since(from)).unwrap_or_default()
        };
        beyond(now, self.issued) <= BACKDATING.saturating_add(leeway)
            && beyond(self.expires, now) <= leeway
    }
}
