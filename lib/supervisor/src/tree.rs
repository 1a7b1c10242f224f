//! The tree as an observer sees it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use crate::log::{Log, RUNNING};
use crate::{LogLine, lock};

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
pub struct Tree(watch::Sender<BTreeMap<String, Arc<Entry>>>);

/// A place in the tree. It outlasts restarts, its parent's too, and so do its log and its counts.
pub(crate) struct Entry {
    pub(crate) path: String,
    pub(crate) log: Log,
    snapshot: Mutex<Snapshot>,
}

impl Tree {
    /// Every runnable, sorted by path.
    pub fn snapshot(&self) -> Vec<Snapshot> {
        self.0.borrow().values().map(|entry| lock(&entry.snapshot).clone()).collect()
    }

    /// Waits until the tree's snapshot meets a condition.
    pub async fn wait_for(&self, mut condition: impl FnMut(&[Snapshot]) -> bool) {
        let mut changes = self.0.subscribe();
        while !condition(&self.snapshot()) {
            // `self` is a sender, so the channel is open.
            let _ = changes.changed().await;
        }
    }

    /// The latest lines of the runnable at `path` and of all below it, oldest first.
    pub fn logs(&self, path: &str) -> Vec<LogLine> {
        let entries: Vec<_> = self
            .0
            .borrow()
            .values()
            .filter(|entry| is_within(&entry.path, path))
            .cloned()
            .collect();
        let mut lines: Vec<_> = entries.iter().flat_map(|entry| entry.log.lines()).collect();
        lines.sort_by_key(|line| line.sequence);
        lines
    }

    pub(crate) fn new() -> Self {
        Self(watch::Sender::default())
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
            snapshot: Mutex::new(snapshot),
        });
        self.0.send_modify(|entries| entry = entries.entry(path).or_insert(entry.clone()).clone());
        entry
    }

    pub(crate) fn update(&self, entry: &Entry, change: impl FnOnce(&mut Snapshot)) {
        self.0.send_modify(|_| change(&mut lock(&entry.snapshot)));
    }

    /// Drops a subtree that was stopped on purpose, so that passing children do not pile up.
    pub(crate) fn forget(&self, path: &str) {
        self.0.send_modify(|entries| entries.retain(|own, _| !is_within(own, path)));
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
