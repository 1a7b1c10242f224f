//! A service that runs to its end: once, or by a schedule.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::{TimeZone, TimeZoneDatabase};
use serde::{Deserialize, Serialize};

use crate::config::duration_as_text;
use crate::text::quoted;
use crate::{Invalid, serde_as_text};

const LONGEST_DEADLINE: Duration = Duration::from_hours(30 * 24);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Job {
    pub schedule: Schedule,
    pub time_zone: Zone,
    /// The longest that a run may take. Zero means no limit.
    #[serde(with = "duration_as_text")]
    pub deadline: Duration,
}

/// `once`, or cron's five fields.
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule(Option<(String, Box<Cron>)>);

/// A time zone of Hearth's own copy: every node must agree, and an image has no zone files.
#[derive(Clone, Debug, PartialEq)]
pub struct Zone(pub(crate) TimeZone);

/// How one run has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRun {
    pub started: Timestamp,
    pub seconds: u64,
    /// `None` for a success.
    pub error: Option<String>,
}

impl JobRun {
    /// How many of a node's last runs are kept.
    pub const KEPT: usize = 3;
}

impl Job {
    pub fn new(schedule: Schedule) -> Self {
        Self { schedule, time_zone: Zone(TimeZone::UTC), deadline: Duration::ZERO }
    }

    pub fn is_once(&self) -> bool {
        self.schedule.0.is_none()
    }

    /// The first time in the schedule that is later than this one.
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let (_, cron) = self.schedule.0.as_ref()?;
        let local = time.to_zoned_datetime(self.time_zone.0.clone());
        Some(cron.find_next_occurrence(&local, false).ok()?.timestamp())
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        if self.deadline > LONGEST_DEADLINE {
            return Err(Invalid::new("deadline is at most 30d"));
        }
        Ok(())
    }
}

impl FromStr for Schedule {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        if text.eq_ignore_ascii_case("once") {
            return Ok(Self(None));
        }
        let invalid = |why: &dyn fmt::Display| {
            Invalid::new(format!(
                "{} is not a schedule ({}); write \"once\", or minute, hour, day, month and weekday, as in \"30 3 * * *\"",
                quoted(&text),
                crate::one_line(&why.to_string()).trim_end_matches('.'),
            ))
        };
        if text.len() > 256 {
            return Err(invalid(&"it is too long"));
        }
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed);
        let parser = parser.sloppy_ranges(true).fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = parser.parse(&text).map_err(|error| invalid(&error))?;
        let start = Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC);
        cron.find_next_occurrence(&start, false).map_err(|_| invalid(&"no day has that date"))?;
        Ok(Self(Some((text, cron.into()))))
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.as_ref().map_or("once", |(text, _)| text))
    }
}

serde_as_text!(Schedule);

impl FromStr for Zone {
    type Err = Invalid;

    fn from_str(name: &str) -> Result<Self, Invalid> {
        let found = TimeZoneDatabase::bundled().get(name).ok().filter(|zone| !zone.is_unknown());
        found.map(Self).ok_or_else(|| {
            Invalid::new(format!("{} is not a time zone, such as Europe/Amsterdam", quoted(name)))
        })
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.iana_name().unwrap_or("UTC"))
    }
}

serde_as_text!(Zone);

#[cfg(test)]
mod tests {
    use super::*;

    /// The next runs in Amsterdam, in UTC and without the year.
    fn runs(schedule: &str, after: &str) -> [String; 3] {
        let time_zone = "Europe/Amsterdam".parse().unwrap();
        let job = Job { time_zone, ..Job::new(schedule.parse().unwrap()) };
        let mut time = after.parse().unwrap();
        [(); 3].map(|()| {
            time = job.next_after(time).unwrap();
            time.strftime("%m-%d %H:%M").to_string()
        })
    }

    #[test]
    fn a_time_of_day_runs_once_on_the_days_that_skip_it_or_repeat_it() {
        // 02:30 does not exist on 28 March, and the job runs at 03:00.
        assert_eq!(
            runs("30 2 * * *", "2027-03-27T00:00Z"),
            ["03-27 01:30", "03-28 01:00", "03-29 00:30"]
        );
        assert_eq!(
            runs("30 2 * * *", "2027-10-30T00:00Z"),
            ["10-30 00:30", "10-31 00:30", "11-01 01:30"]
        );
    }

    #[test]
    fn a_job_for_every_hour_follows_real_time() {
        assert_eq!(
            runs("30 * * * *", "2027-03-28T00:00Z"),
            ["03-28 00:30", "03-28 01:30", "03-28 02:30"]
        );
        assert_eq!(
            runs("30 * * * *", "2027-10-31T00:00Z"),
            ["10-31 00:30", "10-31 01:30", "10-31 02:30"]
        );
    }

    #[test]
    fn a_schedule_has_five_fields_and_a_day_that_exists() {
        for good in ["once", "@daily", "*/5  9-17 * * mon-fri", "0 0 29 2 *"] {
            let schedule: Schedule = good.parse().unwrap();
            assert_eq!(schedule.to_string().parse::<Schedule>().unwrap(), schedule);
        }
        for bad in ["", "daily", "30 3 * *", "0 30 3 * * *", "61 * * * *", "0 0 30 2 *"] {
            assert!(bad.parse::<Schedule>().is_err(), "{bad}");
        }
    }
}
