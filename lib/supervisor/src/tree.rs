//! The tree as an observer sees it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use crate::log::{Log, RUNNING};
use crate::{Excerpt, LogLine, lock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// Running, and yet to say that it is healthy.
    Starting,
    Healthy,
    /// It returned `Ok`. Its children go on.
    Done,
    Stopping,
    /// It, or another in its group, failed, and it will be started again.
    BackingOff,
    Stopped,
}

impl State {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Healthy => "healthy",
            Self::Done => "done",
            Self::Stopping => "stopping",
            Self::BackingOff => "backing-off",
            Self::Stopped => "stopped",
        }
    }
}

/// One runnable at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    pub path: String,
    pub state: State,
    /// How often its own failure, or its group's, has had it started again.
    pub restarts: u64,
    pub last_error: Option<String>,
    /// Whether it has failed, and been neither healthy nor done since.
    pub failing: bool,
}

impl Snapshot {
    /// Whether this is the runnable at `path`, and it is healthy.
    pub fn is_healthy(&self, path: &str) -> bool {
        self.path == path && self.state == State::Healthy
    }
}

/// A handle on a supervisor's runnables and their logs.
#[derive(Clone)]
pub struct Tree {
    entries: watch::Sender<BTreeMap<String, Arc<Entry>>>,
    /// The `sequence` that the next line gets.
    next_line: watch::Sender<u64>,
    taps: Taps,
}

type Take = Arc<dyn Fn(&LogLine) + Send + Sync>;
type Taps = Arc<Mutex<Vec<Take>>>;

/// Ends a [`Tree::tap`] when it is dropped.
pub struct Tap {
    taps: Taps,
    take: Take,
}

impl Drop for Tap {
    fn drop(&mut self) {
        lock(&self.taps).retain(|other| !Arc::ptr_eq(other, &self.take));
    }
}

/// A place in the tree. It outlasts restarts, its parent's too, and so do its log and its counts.
pub(crate) struct Entry {
    pub(crate) path: String,
    pub(crate) log: Log,
    pub(crate) next_line: watch::Sender<u64>,
    pub(crate) taps: Taps,
    snapshot: Mutex<Snapshot>,
}

impl Tree {
    /// Every runnable, sorted by path.
    pub fn snapshot(&self) -> Vec<Snapshot> {
        self.entries.borrow().values().map(|entry| lock(&entry.snapshot).clone()).collect()
    }

    /// Waits until the tree's snapshot meets a condition.
    pub async fn wait_for(&self, mut condition: impl FnMut(&[Snapshot]) -> bool) {
        let mut changes = self.entries.subscribe();
        while !condition(&self.snapshot()) {
            // `self` is a sender, so the channel is open.
            let _ = changes.changed().await;
        }
    }

    /// The latest lines of the runnable at `path` and of all below it, oldest first.
    pub fn logs(&self, path: &str) -> Vec<LogLine> {
        self.logs_from(path, 0).lines
    }

    /// Those of them whose `sequence` is at least `start`.
    pub fn logs_from(&self, path: &str, start: u64) -> Excerpt {
        let next = *self.next_line.borrow();
        let mut excerpt = Excerpt { lines: Vec::new(), next, has_gap: false };
        for entry in self.within(path) {
            entry.log.copy_into(&mut excerpt, start);
        }
        excerpt.lines.sort_by_key(|line| line.sequence);
        excerpt
    }

    /// Gives `take` the kept lines from `start` on, and then each new line, all in order. It must not block or log.
    pub fn tap(&self, start: u64, take: impl Fn(&LogLine) + Send + Sync + 'static) -> Tap {
        let (take, entries): (Take, _) = (Arc::new(take), self.within("root"));
        // No line is logged meanwhile, so none is missed or given twice.
        self.next_line.send_if_modified(|next| {
            let mut kept = Excerpt { lines: Vec::new(), next: *next, has_gap: false };
            entries.iter().for_each(|entry| entry.log.copy_into(&mut kept, start));
            kept.lines.sort_by_key(|line| line.sequence);
            kept.lines.iter().for_each(&*take);
            lock(&self.taps).push(take.clone());
            false
        });
        Tap { taps: self.taps.clone(), take }
    }

    /// Resolves once any runnable has logged the line with this `sequence`.
    pub async fn logged(&self, sequence: u64) {
        // `self` is a sender, so the channel is open.
        let _ = self.next_line.subscribe().wait_for(|next| *next > sequence).await;
    }

    pub fn has(&self, path: &str) -> bool {
        self.entries.borrow().contains_key(path)
    }

    pub(crate) fn new() -> Self {
        Self {
            entries: watch::Sender::default(),
            next_line: watch::Sender::default(),
            taps: Taps::default(),
        }
    }

    fn within(&self, path: &str) -> Vec<Arc<Entry>> {
        self.entries
            .borrow()
            .values()
            .filter(|entry| is_within(&entry.path, path))
            .cloned()
            .collect()
    }

    pub(crate) fn enter(&self, path: String) -> Arc<Entry> {
        let snapshot = Snapshot {
            path: path.clone(),
            state: State::Starting,
            restarts: 0,
            last_error: None,
            failing: false,
        };
        let mut entry = Arc::new(Entry {
            path: path.clone(),
            log: Log::default(),
            next_line: self.next_line.clone(),
            taps: self.taps.clone(),
            snapshot: Mutex::new(snapshot),
        });
        self.entries
            .send_modify(|entries| entry = entries.entry(path).or_insert(entry.clone()).clone());
        entry
    }

    pub(crate) fn update(&self, entry: &Entry, change: impl FnOnce(&mut Snapshot)) {
        self.entries.send_modify(|_| change(&mut lock(&entry.snapshot)));
    }

    /// Drops a subtree that was stopped on purpose, so that passing children do not pile up.
    pub(crate) fn forget(&self, path: &str) {
        self.entries.send_modify(|entries| entries.retain(|own, _| !is_within(own, path)));
    }
}

impl Entry {
    pub(crate) fn span(&self) -> tracing::Span {
        tracing::error_span!(parent: None, "runnable", path = self.path)
    }

    /// Runs `log` as if inside this runnable.
    pub(crate) fn in_scope(self: &Arc<Self>, log: impl FnOnce()) {
        RUNNING.sync_scope(self.clone(), || self.span().in_scope(log));
    }
}

fn is_within(path: &str, ancestor: &str) -> bool {
    path.strip_prefix(ancestor).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
