//! Drops the audit log's oldest entries. Each deletion compares revisions, so all curators can share the job.
//!
//! An entry's id has the time by one clock, which may have been wrong. So "oldest" goes by the order in
//! which entries were written, and that order also shows which times are false.

use std::time::Duration;

use hearth_model::Refusal;
use hearth_supervisor::Backoff;
use jiff::Timestamp;
use tokio::time::sleep;

use super::clock::ClockMonitor;
use crate::records::{AuditId, AuditRecord, ClusterRecord, Record, RefusalRecord};
use crate::rules::ages::Ages;
use crate::store::{State, Store, Txn};

/// etcd allows a transaction 128 comparisons.
const BATCH: usize = 120;
/// So that a busy log is trimmed in batches. A round reads the whole log, so a long one waits longer.
const PAUSE: Duration = Duration::from_secs(1);
const ENTRIES_PER_PAUSE: u32 = 100_000;
const LONGEST_WAIT: Duration = Duration::from_hours(1);
/// Entries are a little out of order even with good clocks.
const DISORDER: Duration = Duration::from_mins(1);

/// An entry of either kind. They sort in the order in which they were written.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    revision: i64,
    id: AuditId,
    is_refusal: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Limits {
    count: usize,
    retention: Duration,
}

impl Limits {
    fn of(state: &State) -> Result<Self, Refusal> {
        let config = &state.single::<ClusterRecord>()?.config;
        Ok(Self { count: config.audit_count as usize, retention: config.audit_retention })
    }
}

pub(crate) async fn run(store: &Store, clocks: &ClockMonitor) -> anyhow::Result<()> {
    let (mut settings, mut written) =
        (store.changes().subscribe(None), store.changes().audit_feed());
    // Short at first, while the machines that can confirm the time are coming up.
    let mut backoff = Backoff::new(PAUSE, LONGEST_WAIT);
    let mut delay = backoff.next_delay();
    loop {
        let limits = Limits::of(&store.cached())?;
        let excess = in_excess(&store.cached(), limits.count);
        delete(store, &excess, limits).await;
        let has_work = |state: &State, ages: &Ages| !expired(state, limits, ages).is_empty();
        if let Some(ages) = clocks.ages_if(has_work).await {
            let expired = expired(&store.cached(), limits, &ages);
            delete(store, &expired, limits).await;
        }
        tokio::select! {
            () = sleep(delay.min(limits.retention / 100)) => delay = backoff.next_delay(),
            () = settings.changed() => {}
            _ = written.recv() => {}
        }
        let length = u32::try_from(store.cached().all::<AuditRecord>().len())?;
        sleep(PAUSE * (1 + length / ENTRIES_PER_PAUSE)).await;
        written = written.resubscribe();
    }
}

/// It stops if the limits change.
async fn delete(store: &Store, entries: &[Entry], limits: Limits) {
    for batch in entries.chunks(BATCH) {
        let delete = |txn: &mut Txn| {
            if Limits::of(txn.unguarded())? != limits {
                return Ok(false);
            }
            for entry in batch {
                match entry.is_refusal {
                    true => txn.delete::<RefusalRecord>(&entry.id),
                    false => txn.delete::<AuditRecord>(&entry.id),
                }
            }
            Ok(true)
        };
        // A failure here must not take the curator down; the next round tries again.
        if store.transact(delete).await != Ok(true) {
            return;
        }
    }
}

fn entries<T: Record<Id = AuditId>>(state: &State) -> impl ExactSizeIterator<Item = Entry> {
    let is_refusal = T::KIND == RefusalRecord::KIND;
    let table = state.table::<T>().iter();
    table.map(move |(id, (revision, _))| Entry { revision: *revision, id: *id, is_refusal })
}

fn in_excess(state: &State, count: usize) -> Vec<Entry> {
    let changes = all_but_latest(entries::<AuditRecord>(state), count);
    [changes, all_but_latest(entries::<RefusalRecord>(state), count / 10)].concat()
}

fn all_but_latest(entries: impl ExactSizeIterator<Item = Entry>, keep: usize) -> Vec<Entry> {
    let excess = entries.len().saturating_sub(keep);
    if excess == 0 {
        return Vec::new();
    }
    let mut entries: Vec<_> = entries.collect();
    entries.select_nth_unstable(excess - 1);
    entries.truncate(excess);
    entries.sort();
    entries
}

fn expired(state: &State, Limits { retention, .. }: Limits, ages: &Ages) -> Vec<Entry> {
    let (changes, refusals) =
        (|| entries::<AuditRecord>(state), || entries::<RefusalRecord>(state));
    let seems_old =
        |entry: Entry| entry.id.time.checked_add(retention).is_ok_and(|end| end <= ages.now());
    if !changes().take(1).chain(refusals().take(1)).any(seems_old) {
        return Vec::new();
    }
    let mut log: Vec<_> = changes().chain(refusals()).collect();
    log.sort();
    let stamps: Vec<_> = log.iter().map(|entry| entry.id.time).collect();
    let dated = log.into_iter().zip(credible_times(&stamps, ages.now()));
    dated
        .filter(|(entry, time)| ages.has_reached(retention, entry.revision, *time))
        .map(|(entry, _)| entry)
        .collect()
}

/// For stamps in the order of writing, a time by which each had been written.
///
/// A stamp is false if it is in the future, or before one that was written earlier. It then takes the
/// next good stamp, if there is one. So does the stamp before it, which is all that shows it to be false.
fn credible_times(stamps: &[Timestamp], now: Timestamp) -> Vec<Option<Timestamp>> {
    let is_after = |one: Timestamp, other: Timestamp| {
        other.checked_add(DISORDER).is_ok_and(|limit| one > limit)
    };
    let (mut times, mut latest_good) = (Vec::with_capacity(stamps.len()), None::<usize>);
    let mut is_evidence = vec![false; stamps.len()];
    for (index, stamp) in stamps.iter().copied().enumerate() {
        let contrary = latest_good.filter(|good| is_after(stamps[*good], stamp));
        let is_good = contrary.is_none() && !is_after(stamp, now);
        if let Some(good) = contrary {
            is_evidence[good] = true;
        }
        if is_good && latest_good.is_none_or(|good| stamps[good] <= stamp) {
            latest_good = Some(index);
        }
        times.push(is_good.then_some(stamp));
    }
    let mut next_good = None;
    for (time, is_evidence) in times.iter_mut().zip(is_evidence).rev() {
        match *time {
            Some(_) if !is_evidence => next_good = *time,
            _ => *time = next_good,
        }
    }
    times
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_hours(24);

    fn day(number: u32) -> Timestamp {
        Timestamp::UNIX_EPOCH + DAY * number
    }

    /// A log whose entries were written in this order, and stamped with these days.
    fn log(days: &[u32]) -> State {
        let mut state = State::default();
        let json = br#"{"actor":"a","action":"b","target":"","detail":""}"#;
        for (revision, number) in (1..).zip(days) {
            let path = AuditRecord::path(&AuditId { time: day(*number), salt: 0 });
            state.apply(&path, revision, Some(json)).unwrap();
        }
        state
    }

    fn days(entries: Vec<Entry>) -> Vec<i64> {
        entries.iter().map(|entry| entry.id.time.as_second() / 86_400).collect()
    }

    #[test]
    fn an_entry_with_a_false_time_lasts_as_long_as_the_next_good_one() {
        let limits = Limits { count: 100, retention: DAY * 90 };
        let due =
            |stamps: &[u32], now| days(expired(&log(stamps), limits, &Ages::agreed(day(now))));
        assert_eq!(due(&[400, 410, 420], 505), [400, 410]);

        let behind = [400, 410, 50, 51, 420];
        assert_eq!(due(&behind, 430), [0; 0]);
        assert_eq!(due(&behind, 505), [400]);
        assert_eq!(due(&behind, 510), [400, 410, 50, 51, 420]);
        assert_eq!(due(&[400, 410, 50], 9000), [400]);

        let ahead = [400, 775, 420, 430];
        assert_eq!(due(&ahead, 505), [400]);
        assert_eq!(due(&ahead, 510), [400, 775, 420]);
    }

    #[test]
    fn the_count_drops_what_was_written_first_whatever_its_time() {
        assert_eq!(days(in_excess(&log(&[775, 400, 50, 410]), 2)), [775, 400]);
    }
}
