//! A bounded log for each runnable, fed by `tracing`.

use std::collections::VecDeque;
use std::fmt::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use crate::lock;
use crate::tree::Entry;

const LINES_KEPT: usize = 256;
pub(crate) const MAX_LINE_BYTES: usize = 4096;
/// The `tracing` target of a [quiet](crate::Process::quiet) process's output.
pub const QUIET: &str = "hearth_supervisor::quiet";

tokio::task_local! {
    /// The runnable whose task this is.
    pub(crate) static RUNNING: Arc<Entry>;
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogLine {
    /// Orders a tree's lines, whatever the clock does; 0 outside any runnable.
    pub sequence: u64,
    pub time: SystemTime,
    pub level: Level,
    /// The runnable that logged it; empty outside any.
    pub path: String,
    /// The message and its fields, cut to 4 KiB.
    pub message: String,
    /// Whether it is the output of a [quiet](crate::Process::quiet) process.
    pub is_quiet: bool,
}

/// What [`Tree::logs_from`](crate::Tree::logs_from) finds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Excerpt {
    pub lines: Vec<LogLine>,
    /// Where to go on from.
    pub next: u64,
    /// Whether some that were asked for are no longer kept.
    pub has_gap: bool,
}

/// Keeps the last 256 events of each runnable for [`Tree::logs`](crate::Tree::logs).
#[derive(Default)]
pub struct LogLayer {
    echo: Option<Box<Echo>>,
}

type Echo = dyn Fn(&LogLine) + Send + Sync;

impl LogLayer {
    pub fn new() -> Self {
        Self::default()
    }

    /// Also hands every line to `echo`, such as to print it.
    pub fn with_echo(echo: impl Fn(&LogLine) + Send + Sync + 'static) -> Self {
        Self { echo: Some(Box::new(echo)) }
    }
}

impl<S: Subscriber> Layer<S> for LogLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = Message(String::new());
        event.record(&mut message);
        let mut message = message.0;
        message.truncate(message.floor_char_boundary(MAX_LINE_BYTES));
        let entry = RUNNING.try_with(Arc::clone).ok();
        let mut line = LogLine {
            sequence: 0,
            time: SystemTime::now(),
            level: *event.metadata().level(),
            path: entry.as_ref().map(|entry| entry.path.clone()).unwrap_or_default(),
            message,
            is_quiet: event.metadata().target() == QUIET,
        };
        if let Some(entry) = entry {
            // In one step, so that a reader never sees a number before the line that has it.
            entry.next_line.send_modify(|next| {
                line.sequence = std::mem::replace(next, *next + 1);
                entry.log.push(line.clone());
                lock(&entry.taps).iter().for_each(|take| take(&line));
            });
        }
        if let Some(echo) = &self.echo {
            echo(&line);
        }
    }
}

impl crate::Context {
    /// Makes what `task` logs count as this runnable's, wherever the task is spawned.
    pub fn attribute<F: Future>(&self, task: F) -> impl Future<Output = F::Output> + use<F> {
        RUNNING.scope(self.entry(), task)
    }
}

#[derive(Default)]
pub(crate) struct Log(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    lines: VecDeque<LogLine>,
    last_dropped: Option<u64>,
}

impl Log {
    /// Adds the lines from `start` up to the excerpt's end.
    pub(crate) fn copy_into(&self, excerpt: &mut Excerpt, start: u64) {
        let (kept, wanted) = (lock(&self.0), start..excerpt.next);
        excerpt
            .lines
            .extend(kept.lines.iter().filter(|line| wanted.contains(&line.sequence)).cloned());
        excerpt.has_gap |= kept.last_dropped >= Some(start);
    }

    fn push(&self, line: LogLine) {
        let mut kept = lock(&self.0);
        if kept.lines.len() == LINES_KEPT {
            kept.last_dropped = kept.lines.pop_front().map(|line| line.sequence);
        }
        kept.lines.push_back(line);
    }
}

struct Message(String);

impl Visit for Message {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let space = if self.0.is_empty() { "" } else { " " };
        let _ = match field.name() {
            "message" => write!(self.0, "{space}{value:?}"),
            name => write!(self.0, "{space}{name}={value:?}"),
        };
    }
}
