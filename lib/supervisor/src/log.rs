//! A bounded log for each runnable, fed by `tracing`.

use std::collections::VecDeque;
use std::fmt::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use crate::lock;
use crate::tree::Entry;

const LINES_KEPT: usize = 256;
pub(crate) const MAX_LINE_BYTES: usize = 4096;

tokio::task_local! {
    /// The runnable whose task this is.
    pub(crate) static RUNNING: Arc<Entry>;
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogLine {
    /// Orders lines across runnables, whatever the clock does.
    pub sequence: u64,
    pub time: SystemTime,
    pub level: Level,
    /// The runnable that logged it; empty outside any.
    pub path: String,
    /// The message and its fields, cut to 4 KiB.
    pub message: String,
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
        static SEQUENCE: AtomicU64 = AtomicU64::new(0);
        let mut message = Message(String::new());
        event.record(&mut message);
        let mut message = message.0;
        message.truncate(message.floor_char_boundary(MAX_LINE_BYTES));
        let entry = RUNNING.try_with(Arc::clone).ok();
        let line = LogLine {
            sequence: SEQUENCE.fetch_add(1, Ordering::Relaxed),
            time: SystemTime::now(),
            level: *event.metadata().level(),
            path: entry.as_ref().map(|entry| entry.path.clone()).unwrap_or_default(),
            message,
        };
        if let Some(echo) = &self.echo {
            echo(&line);
        }
        if let Some(entry) = entry {
            entry.log.push(line);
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
pub(crate) struct Log(Mutex<VecDeque<LogLine>>);

impl Log {
    pub(crate) fn lines(&self) -> Vec<LogLine> {
        lock(&self.0).iter().cloned().collect()
    }

    fn push(&self, line: LogLine) {
        let mut lines = lock(&self.0);
        if lines.len() == LINES_KEPT {
            lines.pop_front();
        }
        lines.push_back(line);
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
