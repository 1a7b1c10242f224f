//! Durations and times as people write them.
//!
//! They are parsed here because `jiff` and `humantime` take more forms than the manual allows, and print others.

use std::fmt::Write;
use std::time::Duration;

use jiff::Timestamp;

use crate::Invalid;
use crate::text::quoted;

/// Only units of fixed length, in lower case: `15M` must not quietly mean fifteen months.
const UNITS: [(&str, u64); 5] =
    [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1_000), ("ms", 1)];

/// A century. Any time plus a parsed duration stays far inside the range of a timestamp.
const MAX_MILLIS: u64 = 36_500 * 86_400_000;

/// Parses `90s`, `15m`, `1h30m`, `30d`, `250ms` or `0`.
pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    let text = text.trim();
    let malformed = || {
        Invalid::new(format!("{} is not a duration; write 90s, 15m, 1h30m or 30d", quoted(text)))
    };
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let (mut rest, mut millis) = (text, 0u64);
    loop {
        let (number, tail) =
            rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).ok_or_else(malformed)?);
        let (unit, tail) =
            tail.split_at(tail.find(|c: char| c.is_ascii_digit()).unwrap_or(tail.len()));
        let number: u64 = number.parse().map_err(|_| malformed())?;
        let (_, scale) =
            UNITS.iter().find(|(name, _)| *name == unit.trim()).ok_or_else(malformed)?;
        millis = millis.saturating_add(number.saturating_mul(*scale));
        rest = tail;
        if rest.is_empty() {
            break;
        }
    }
    if millis > MAX_MILLIS {
        return Err(Invalid::new(format!("{} is longer than 100 years", quoted(text))));
    }
    Ok(Duration::from_millis(millis))
}

/// The inverse of [`parse_duration`]. Anything under two days is given in hours: `24h`.
pub fn format_duration(duration: Duration) -> String {
    let mut rest = duration.as_millis();
    if rest == 0 {
        return "0s".into();
    }
    let skip_days = usize::from(duration < Duration::from_hours(48));
    let mut text = String::new();
    for (unit, scale) in &UNITS[skip_days..] {
        let scale = u128::from(*scale);
        if rest >= scale {
            let _ = write!(text, "{}{unit}", rest / scale);
            rest %= scale;
        }
    }
    text
}

/// RFC 3339, UTC, to the second.
pub fn format_time(time: Timestamp) -> String {
    format!("{time:.0}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_round_trip() {
        for (text, seconds) in [("1m30s", 90), ("1h30m", 5400), ("24h", 86_400), ("30d", 2_592_000)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)));
            assert_eq!(format_duration(Duration::from_secs(seconds)), text);
        }
        assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
        assert_eq!(parse_duration("250ms"), Ok(Duration::from_millis(250)));
    }

    #[test]
    fn ambiguous_and_huge_durations_are_refused() {
        for text in ["", "5", "15M", "1.5h", "-1s", "h", "1h30", "99999999999999999999s", "36501d"]
        {
            assert!(parse_duration(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn times_lose_their_fraction() {
        assert_eq!(
            format_time(Timestamp::from_millisecond(1_999).unwrap()),
            "1970-01-01T00:00:01Z"
        );
    }
}
