//! Writes the log to the disk, and reads pages of it back.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use hearth_proto::convert::time_from_wire;
use hearth_proto::v1::{LogLine, StoredLogFilter, StoredLogPage, StoredLogPosition};
use hearth_supervisor::{Context, Tree};
use tracing::Level;

use super::queue::{LineQueue, is_output, size};
use super::wear::Allowance;
use crate::state::{LogClass, LogFiles, LogPlace, OpenSegment, Storage, locked};

/// A power cut loses the lines of this long, and of the write itself.
const WRITE_INTERVAL: Duration = Duration::from_secs(2);
const PAGE_BYTES: usize = 256 << 10;
/// So that a filter that matches little still gets its answer in time.
const LINES_SCANNED: usize = 50_000;

/// It lasts as long as the daemon, also while the storage is closed.
#[derive(Default)]
pub(crate) struct StoredLog {
    pub queue: Arc<LineQueue>,
    writer: Mutex<Writer>,
    reading: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Writer {
    run: Option<u64>,
    /// Why lines of this run were last lost.
    problem: Option<String>,
    classes: [(Allowance, Option<OpenSegment>); 3],
}

pub(in crate::workers) async fn run(
    (log, storage, tree): (Arc<StoredLog>, Storage, Tree),
    context: Context,
) -> anyhow::Result<()> {
    let (_tap, stop) = (log.queue.fill_from(&tree), context.stop_signal());
    context.healthy();
    let mut has_failed = false;
    loop {
        let due = async {
            log.queue.filled().await;
            tokio::time::sleep(WRITE_INTERVAL).await;
        };
        let is_last = tokio::select! {
            () = due => false,
            () = stop.raised() => true,
        };
        let error = log.write(&storage).await.err();
        // Once, since the warning is itself a line to write.
        if let Some(error) = error.as_ref().filter(|_| !has_failed) {
            tracing::warn!("the log is not kept on disk: {error}");
        }
        has_failed = error.is_some();
        if is_last {
            return Ok(());
        }
    }
}

impl StoredLog {
    /// On the last page, also gives the sequence from which the lines in memory go on.
    pub(super) async fn read(
        self: &Arc<Self>,
        storage: &Storage,
        filter: StoredLogFilter,
    ) -> anyhow::Result<(StoredLogPage, u64)> {
        let (_turn, mut end) = (self.reading.lock().await, self.queue.next());
        // What is already there can be read from a disk that takes no more.
        let problem = self.write(storage).await.err().map(|error| error.to_string());
        let problem = problem.or_else(|| locked(&self.writer).problem.clone()).unwrap_or_default();
        let (files, this) = (storage.log_files(), self.clone());
        let read = move || {
            let own = locked(&this.writer).run(&files)?;
            let (page, last) = page(&files, own, &filter)?;
            end = end.max(last.filter(|last| last.run == own).map_or(0, |last| last.sequence + 1));
            Ok((StoredLogPage { problem, ..page }, end))
        };
        tokio::task::spawn_blocking(read).await?
    }

    async fn write(self: &Arc<Self>, storage: &Storage) -> Result<(), hearth_files::Error> {
        let (this, files) = (self.clone(), storage.log_files());
        let write = move |_: &_| {
            let (mut writer, taken, mut outcome) =
                (locked(&this.writer), this.queue.take_all(), Ok(()));
            for (class, mut lines) in LogClass::ALL.into_iter().zip(taken) {
                let run = writer.run(&files)?;
                let (allowance, open) = &mut writer.classes[class as usize];
                this.queue.count_dropped(allowance.admit(&mut lines, Instant::now()));
                let count = lines.len();
                outcome = files
                    .append(class, run, open, lines)
                    .inspect_err(|_| this.queue.count_dropped(count))
                    .and(outcome);
            }
            outcome.inspect_err(|error| writer.problem = Some(error.to_string()))
        };
        storage.disk().with(write).await
    }
}

impl Writer {
    fn run(&mut self, files: &LogFiles) -> Result<u64, hearth_files::Error> {
        let next = || Ok(files.runs()?.last().map_or(1, |last| last.saturating_add(1)));
        Ok(*self.run.insert(self.run.map_or_else(next, Ok)?))
    }
}

/// Also gives the place of the last line that it has looked at.
fn page(
    files: &LogFiles,
    own_run: u64,
    filter: &StoredLogFilter,
) -> anyhow::Result<(StoredLogPage, Option<LogPlace>)> {
    let run = match filter.runs_ago {
        Some(ago @ 1..) => {
            let earlier =
                files.runs()?.into_iter().rev().filter(|run| *run < own_run).nth(ago as usize - 1);
            Some(earlier.context("has no log of such an earlier boot")?)
        }
        this => this.map(|_| own_run),
    };
    let from = |start| {
        let lines = files.read(start)?;
        anyhow::Ok(lines.take_while(move |(place, _)| run.is_none_or(|run| place.run == run)))
    };
    let (is_wanted, first) = (matcher(filter), LogPlace { run: run.unwrap_or(0), sequence: 0 });
    let start = match (filter.start, filter.tail) {
        (Some(StoredLogPosition { run, sequence }), _) => LogPlace { run, sequence },
        (None, None) => first,
        (None, Some(count)) => {
            let mut last = VecDeque::new();
            for (place, _) in from(first)?.filter(|(_, line)| is_wanted(line)) {
                last.push_back(place);
                last.drain(..last.len().saturating_sub(count as usize));
            }
            let Some(start) = last.pop_front() else { return Ok(Default::default()) };
            start
        }
    };
    let (mut page, mut bytes, mut last) = (StoredLogPage::default(), 0, None);
    for (count, (place, line)) in from(start)?.enumerate() {
        if bytes >= PAGE_BYTES || count >= LINES_SCANNED {
            page.next = Some(StoredLogPosition { run: place.run, sequence: place.sequence });
            break;
        }
        last = Some(place);
        if is_wanted(&line) {
            bytes += size(&line);
            page.lines.push(line);
        }
    }
    Ok((page, last))
}

fn matcher(filter: &StoredLogFilter) -> impl Fn(&LogLine) -> bool {
    let (least, since) =
        (filter.level.parse().unwrap_or(Level::TRACE), time_from_wire(filter.since));
    move |line| {
        let below = line.path.strip_prefix(&filter.path);
        (filter.path.is_empty()
            || below.is_some_and(|rest| rest.is_empty() || rest.starts_with('.')))
            && !(filter.without_services && is_output(&line.path))
            && line.level.parse::<Level>().is_ok_and(|level| level <= least)
            && time_from_wire(line.time) >= since
            && line.message.contains(&filter.contains)
    }
}
