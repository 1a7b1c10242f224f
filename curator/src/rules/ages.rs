//! The minimum age of a record, which holds even if one clock has been wrong.
//!
//! A rule that deletes a record for its age needs an [`Ages`], which comes from `controllers::clock`.

use std::time::{Duration, Instant};

use jiff::Timestamp;

/// With this many, a curator that has run for a year keeps a record about a day too long.
const MAX_MARKS: usize = 1024;

/// The right to delete records for their age.
pub(crate) struct Ages {
    now: Timestamp,
    /// If other clocks have confirmed `now`: the revision at which this curator started, and the
    /// time, less any step forward since then. All clocks may follow one bad server.
    confirmed: Option<(i64, Timestamp)>,
    /// Revisions in order, each with how long ago the store had reached it, by the monotonic clock.
    held: Vec<(i64, Duration)>,
}

impl Ages {
    /// The majority's time, or a sole member's own.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Whether a record that was written at `revision` has reached an age. Its `stamp` is `None` if
    /// that is known to be false.
    ///
    /// The stamp must say so, and something else too: this curator has held the record that long, or
    /// the record is from before it started, and other machines confirm the time.
    pub fn has_reached(&self, age: Duration, revision: i64, stamp: Option<Timestamp>) -> bool {
        let is_old_at = |now, stamp: Timestamp| stamp.checked_add(age).is_ok_and(|end| end <= now);
        let first_seen = self.held.get(self.held.partition_point(|(mark, _)| *mark < revision));
        if first_seen.is_some_and(|(_, held)| *held >= age) {
            return stamp.is_none_or(|stamp| is_old_at(self.now, stamp));
        }
        let confirmed = self.confirmed.filter(|(started, _)| revision <= *started);
        confirmed.zip(stamp).is_some_and(|((_, now), stamp)| is_old_at(now, stamp))
    }

    /// As for a curator that has just started, and whose clock the others confirm.
    #[cfg(test)]
    pub fn agreed(now: Timestamp) -> Self {
        Self { now, confirmed: Some((i64::MAX, now)), held: Vec::new() }
    }
}

/// When this curator first saw some of the store's revisions.
#[derive(Default)]
pub(crate) struct Arrivals(Vec<(i64, Instant)>);

impl Arrivals {
    pub fn note(&mut self, revision: i64, now: Instant) {
        let marks = &mut self.0;
        if marks.last().is_none_or(|(last, _)| *last < revision) {
            marks.push((revision, now));
        }
        if marks.len() > MAX_MARKS {
            // Without a mark, its records count from the next one, and so seem younger.
            let span = |index: &usize| marks[index + 1].1.duration_since(marks[index - 1].1);
            if let Some(closest) = (1..marks.len() - 1).min_by_key(span) {
                marks.remove(closest);
            }
        }
    }

    pub fn ages(&self, now: Timestamp, confirmed: Option<(i64, Timestamp)>) -> Ages {
        let held = self.0.iter().map(|(revision, seen)| (*revision, seen.elapsed())).collect();
        Ages { now, confirmed, held }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_hours(1);
    const DAY: Duration = Duration::from_hours(24);

    #[test]
    fn a_stamp_alone_makes_nothing_old() {
        let (stamp, year_on) = (Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH + DAY * 365);
        let ages = |now, confirmed| Ages { now, confirmed, held: vec![(10, DAY * 2), (20, HOUR)] };
        let alone = ages(year_on, None);
        assert!(alone.has_reached(DAY, 10, Some(stamp)) && alone.has_reached(DAY, 10, None));
        assert!(!alone.has_reached(DAY, 11, Some(stamp)));
        assert!(!alone.has_reached(DAY * 3, 10, Some(stamp)));
        assert!(!ages(stamp, None).has_reached(DAY, 10, Some(stamp)), "nor does uptime alone");

        let after_a_year_off = ages(year_on, Some((10, year_on)));
        assert!(after_a_year_off.has_reached(DAY * 90, 10, Some(stamp)));
        assert!(!after_a_year_off.has_reached(DAY * 90, 10, None));
        assert!(!after_a_year_off.has_reached(DAY * 90, 11, Some(stamp)), "it was seen to arrive");
        let all_stepped = ages(year_on, Some((10, stamp + DAY * 2)));
        assert!(!all_stepped.has_reached(DAY * 90, 10, Some(stamp)));
    }

    #[test]
    fn marks_are_bounded_and_stay_spread_out() {
        let (mut arrivals, start) = (Arrivals::default(), Instant::now());
        for revision in 0..4 * MAX_MARKS as u32 {
            arrivals.note(revision.into(), start + HOUR * revision);
        }
        assert_eq!((arrivals.0.len(), arrivals.0[0].0), (MAX_MARKS, 0));
        assert!(arrivals.0.windows(2).all(|pair| pair[1].0 - pair[0].0 <= 8));
    }
}
