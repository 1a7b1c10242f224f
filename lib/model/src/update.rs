//! Updates: the states that a node goes through, and the window in which it may restart.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::text::{named_enum, quoted};
use crate::{Invalid, serde_as_text};

pub const DEFAULT_HEALTHY_AFTER: Duration = Duration::from_mins(5);
pub const DEFAULT_FALL_BACK_AFTER: Duration = Duration::from_mins(10);

const DAYS: [&str; 7] =
    ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const DAY: u16 = 24 * 60;

named_enum! {
    /// Where one node is in an update.
    UpdateState, "a state of an update" {
        Waiting = "waiting",
        Downloading = "downloading",
        /// The new version is in the spare slot.
        Staged = "staged",
        /// The node runs the new version, and its next start would be of the old one.
        Trying = "trying",
        Committed = "committed",
        FellBack = "fell-back",
    }
}

/// Hours of the week, by the clock on the wall in one time zone: `Mon-Fri 02:00-04:00 Europe/Amsterdam`.
///
/// The days are those on which it opens, so it may close on the next. With no days, it opens daily.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    /// From Monday.
    days: [bool; 7],
    /// In minutes after midnight.
    opens: u16,
    closes: u16,
    zone: TimeZone,
}

impl Window {
    pub fn is_open(&self, now: Timestamp) -> bool {
        let local = self.zone.to_datetime(now);
        let minute =
            u16::from(local.hour().unsigned_abs()) * 60 + u16::from(local.minute().unsigned_abs());
        let today = usize::from(local.weekday().to_monday_zero_offset().unsigned_abs());
        if self.opens < self.closes {
            return self.days[today] && (self.opens..self.closes).contains(&minute);
        }
        self.days[today] && minute >= self.opens
            || self.days[(today + 6) % 7] && minute < self.closes
    }
}

impl FromStr for Window {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        // A word processor turns a hyphen into a dash, and people put spaces round both.
        let plain = text.replace(['–', '—'], "-").split_whitespace().collect::<Vec<_>>().join(" ");
        let plain = plain.replace(" -", "-").replace("- ", "-").replace(", ", ",");
        let invalid = |cause: String| {
            Invalid::new(format!(
                "{} is not a window: {cause}; write it as Mon-Fri 02:00-04:00 Europe/Amsterdam",
                quoted(text)
            ))
        };
        let (days, hours, zone) = match plain.split(' ').collect::<Vec<_>>()[..] {
            [days, hours, zone] => (days, hours, zone),
            [hours, zone] if !zone.contains(':') => ("Mon-Sun", hours, zone),
            _ => return Err(invalid("it needs hours and a time zone".into())),
        };
        let times = hours.split_once('-').and_then(|(from, to)| minutes(from).zip(minutes(to)));
        let (opens, closes) = (times.filter(|(opens, closes)| opens != closes && *opens < DAY))
            .ok_or_else(|| invalid(format!("{} is not two different times", quoted(hours))))?;
        let found = zone.parse::<crate::service::Zone>().ok().map(|zone| zone.0);
        Ok(Self {
            days: parse_days(days)
                .ok_or_else(|| invalid(format!("{} is not days", quoted(days))))?,
            zone: found.ok_or_else(|| invalid(format!("{} is not a time zone", quoted(zone))))?,
            opens,
            closes,
        })
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut ranges, mut first) = (Vec::new(), 0);
        for run in self.days.chunk_by(|one, other| one == other) {
            match run {
                [true] => ranges.push(format!("{:.3}", DAYS[first])),
                [true, ..] => {
                    ranges.push(format!("{:.3}-{:.3}", DAYS[first], DAYS[first + run.len() - 1]))
                }
                _ => {}
            }
            first += run.len();
        }
        let time = |minutes: u16| format!("{:02}:{:02}", minutes / 60, minutes % 60);
        let zone = self.zone.iana_name().unwrap_or("UTC");
        write!(f, "{} {}-{} {zone}", ranges.join(","), time(self.opens), time(self.closes))
    }
}

serde_as_text!(Window);

fn minutes(time: &str) -> Option<u16> {
    let (hour, minute) = time.split_once(':').filter(|(_, minute)| minute.len() == 2)?;
    let (hour, minute) = (hour.parse::<u8>().ok()?, minute.parse::<u8>().ok()?);
    Some(u16::from(hour) * 60 + u16::from(minute)).filter(|all| minute < 60 && *all <= DAY)
}

fn parse_days(list: &str) -> Option<[bool; 7]> {
    let index = |name: &str| {
        let is_it = |day: &&str| {
            day.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name))
        };
        DAYS.iter().position(is_it).filter(|_| name.len() >= 3)
    };
    let mut days = [false; 7];
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (index(first)?, index(last)?);
        (0..=(last + 7 - first) % 7).for_each(|step| days[(first + step) % 7] = true);
    }
    Some(days)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_read_as_people_write_it() {
        for (text, want) in [
            ("Mon-Fri 02:00-04:00 Europe/Amsterdam", "Mon-Fri 02:00-04:00 Europe/Amsterdam"),
            (
                " monday – FRIDAY  2:00 - 4:00 europe/amsterdam",
                "Mon-Fri 02:00-04:00 Europe/Amsterdam",
            ),
            ("Sat-Mon, Wed 22:00-24:00 UTC", "Mon,Wed,Sat-Sun 22:00-24:00 UTC"),
            ("23:30-01:00 Etc/GMT-3", "Mon-Sun 23:30-01:00 Etc/GMT-3"),
        ] {
            let window: Window = text.parse().unwrap();
            assert_eq!((window.to_string().as_str(), want.parse()), (want, Ok(window)));
        }
        for (text, cause) in [
            ("Mon-Fri 02:00-04:00", "a time zone"),
            ("", "needs hours"),
            ("Mo 02:00-04:00 UTC", "not days"),
            ("02:00-02:00 UTC", "two different"),
            ("02:00-24:01 UTC", "two different"),
            ("02:00-04:00 Europe/Atlantis", "not a time zone"),
        ] {
            assert!(text.parse::<Window>().unwrap_err().to_string().contains(cause), "{text}");
        }
    }

    #[test]
    fn a_window_follows_the_wall_clock_and_may_pass_midnight() {
        let is_open = |window: &str, time: &str| {
            window.parse::<Window>().unwrap().is_open(time.parse().unwrap())
        };
        let night = "Fri 23:00-01:00 Europe/Amsterdam";
        for (time, want) in [
            ("2027-01-01T21:59:59Z", false),
            ("2027-01-01T22:00:00Z", true),
            ("2027-01-01T23:59:59Z", true),
            ("2027-01-02T00:00:00Z", false),
            ("2026-12-31T23:30:00Z", false),
            ("2027-07-02T21:00:00Z", true),
        ] {
            assert_eq!(is_open(night, time), want, "{time}");
        }
        // Summer time skips this hour in March, and has it twice in October.
        let hour = "02:00-03:00 Europe/Amsterdam";
        assert!(!is_open(hour, "2027-03-28T00:59:00Z") && !is_open(hour, "2027-03-28T01:00:00Z"));
        assert!(is_open(hour, "2027-10-31T00:30:00Z") && is_open(hour, "2027-10-31T01:30:00Z"));
    }
}
