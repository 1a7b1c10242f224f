//! What a link policy says of a slow or metered uplink.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text::quoted;
use crate::{Invalid, format_duration, serde_as_text};

/// How often a curator pings a node that has no link policy.
pub const DEFAULT_HEARTBEAT: Duration = Duration::from_secs(4);
const LONGEST_HEARTBEAT: Duration = Duration::from_mins(10);
/// With less, a chunk of an artifact could outlast the deadline of its call.
const LEAST_DOWNLOAD: BitRate = BitRate(128_000);
/// The largest first.
const UNITS: [(&str, u64); 3] = [("Gbit", 1_000_000_000), ("Mbit", 1_000_000), ("kbit", 1_000)];

/// The longest that a node counts as present after its last word. A ping has two heartbeats for its answer.
pub fn time_to_notice_loss(heartbeat: Duration) -> Duration {
    3 * heartbeat
}

/// What is `None` is not limited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkLimits {
    pub heartbeat: Option<Duration>,
    /// Of the artifacts that a site fetches from the members.
    pub download: Option<BitRate>,
    /// Of the logs that a site sends.
    pub upload: Option<BitRate>,
}

impl LinkLimits {
    pub fn new(
        heartbeat: Option<Duration>,
        download: Option<BitRate>,
        upload: Option<BitRate>,
    ) -> Result<Self, Invalid> {
        heartbeat.map(Self::check_heartbeat).transpose()?;
        download.map(Self::check_download).transpose()?;
        Some(Self { heartbeat, download, upload })
            .filter(|limits| *limits != Self::default())
            .ok_or_else(|| Invalid::new("a link policy needs heartbeat, download or upload"))
    }

    pub fn check_heartbeat(heartbeat: Duration) -> Result<Duration, Invalid> {
        if (DEFAULT_HEARTBEAT..=LONGEST_HEARTBEAT).contains(&heartbeat) {
            return Ok(heartbeat);
        }
        let [least, most, given] =
            [DEFAULT_HEARTBEAT, LONGEST_HEARTBEAT, heartbeat].map(format_duration);
        Err(Invalid::new(format!("a heartbeat is from {least} to {most}, not {given}")))
    }

    pub fn check_download(rate: BitRate) -> Result<BitRate, Invalid> {
        Some(rate).filter(|rate| *rate >= LEAST_DOWNLOAD).ok_or_else(|| {
            Invalid::new(format!("a download cap is at least {LEAST_DOWNLOAD}, not {rate}"))
        })
    }

    /// Of each limit, the one that sends less.
    pub fn and(self, other: Self) -> Self {
        let lower = |one: Option<BitRate>, other| one.into_iter().chain(other).min();
        Self {
            heartbeat: self.heartbeat.max(other.heartbeat),
            download: lower(self.download, other.download),
            upload: lower(self.upload, other.upload),
        }
    }

    pub fn heartbeat_or_default(&self) -> Duration {
        self.heartbeat.unwrap_or(DEFAULT_HEARTBEAT)
    }

    pub fn has_cap(&self) -> bool {
        self.download.or(self.upload).is_some()
    }

    /// Each limit that is set, with its value as people write it.
    pub fn entries(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let text = |rate: Option<BitRate>| rate.as_ref().map(ToString::to_string);
        let all = [
            ("heartbeat", self.heartbeat.map(format_duration)),
            ("download", text(self.download)),
            ("upload", text(self.upload)),
        ];
        all.into_iter().filter_map(|(key, value)| Some((key, value?)))
    }
}

/// Bits a second, in whole thousands, as links are sold: `500kbit` or `1.5Mbit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BitRate(u64);

serde_as_text!(BitRate);

impl BitRate {
    pub fn time_for(self, bytes: usize) -> Duration {
        Duration::from_secs_f64(bytes as f64 * 8.0 / self.0 as f64)
    }
}

impl FromStr for BitRate {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let lower = text.trim().to_ascii_lowercase();
        let bits = UNITS.iter().find_map(|(unit, bits)| {
            let number = lower.trim_end_matches("/s").strip_suffix(&unit.to_ascii_lowercase())?;
            Some(number.trim_end().parse::<f64>().ok()? * *bits as f64)
        });
        let bits = bits.filter(|bits| (1e3..=1e12).contains(bits)).ok_or_else(|| {
            Invalid::new(format!(
                "{} is not a rate; give bits a second, from 1kbit to 1000Gbit, such as 500kbit or 1.5Mbit",
                quoted(text)
            ))
        })?;
        Ok(Self((bits / 1e3).round() as u64 * 1000))
    }
}

impl fmt::Display for BitRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, bits) =
            UNITS.into_iter().find(|(_, bits)| self.0.is_multiple_of(*bits)).unwrap_or(UNITS[2]);
        write!(f, "{}{unit}", self.0 / bits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_in_bits_and_has_one_text() {
        let read = |text: &str| text.parse::<BitRate>().map(|rate| rate.to_string()).ok();
        for (text, expected) in
            [("500kbit", "500kbit"), (" 1.5 mbit/s", "1500kbit"), ("2000Mbit", "2Gbit")]
        {
            assert_eq!(read(text).unwrap(), expected);
        }
        // People mean bits by some of these, and bytes by others.
        for text in [
            "", "500", "1MB", "1Mb", "1M", "0kbit", "-1Mbit", "1,5Mbit", "nankbit", "infGbit",
            "1001Gbit",
        ] {
            assert_eq!(read(text), None, "{text}");
        }
        assert_eq!(BitRate(1_000_000).time_for(250_000), Duration::from_secs(2));
    }

    #[test]
    fn two_policies_give_the_limits_that_send_less() {
        let limits = |seconds: Option<u64>, download: &str, upload: &str| {
            LinkLimits::new(
                seconds.map(Duration::from_secs),
                download.parse().ok(),
                upload.parse().ok(),
            )
        };
        let both =
            limits(Some(60), "2Mbit", "").unwrap().and(limits(None, "1Mbit", "8kbit").unwrap());
        assert_eq!(both, limits(Some(60), "1Mbit", "8kbit").unwrap());
        for (seconds, download) in [(None, ""), (Some(3), ""), (Some(601), ""), (None, "127kbit")] {
            assert!(limits(seconds, download, "").is_err());
        }
    }
}
