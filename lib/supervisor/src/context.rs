//! What a runnable is, and what it can do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::driver::{self, Running};
use crate::tree::Entry;
use crate::{State, Timing, Tree, lock};

/// Something that the tree can start again and again. Closures that return a future are runnables.
pub trait Runnable: Send + Sync + 'static {
    fn run(&self, context: Context) -> BoxFuture<'static, anyhow::Result<()>>;
}

impl<F, Run> Runnable for F
where
    F: Fn(Context) -> Run + Send + Sync + 'static,
    Run: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    fn run(&self, context: Context) -> BoxFuture<'static, anyhow::Result<()>> {
        Box::pin(self(context))
    }
}

/// Makes a runnable of an `async fn`, which gets a clone of `state` each time that it starts.
pub fn runnable<State, F, Run>(state: &State, run: F) -> impl Runnable + use<State, F, Run>
where
    State: Clone + Send + Sync + 'static,
    F: Fn(State, Context) -> Run + Send + Sync + 'static,
    Run: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    let state = state.clone();
    move |context| run(state.clone(), context)
}

/// Runnables that fail together. They stop in the reverse of the order in which they were added.
#[derive(Default)]
pub struct Group(pub(crate) Vec<(String, Arc<dyn Runnable>)>);

impl Group {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn with(mut self, name: &str, runnable: impl Runnable) -> Self {
        self.0.push((name.into(), Arc::new(runnable)));
        self
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SpawnError {
    #[error("{0:?} cannot name a runnable: use letters, digits, '-' and '_'")]
    BadName(String),
    #[error("there is already a child named {0}")]
    NameTaken(String),
    #[error("the parent is stopping")]
    Stopping,
}

/// One run of one runnable.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    tree: Tree,
    timing: Timing,
    entry: Arc<Entry>,
    stop: CancellationToken,
    /// There if it stops itself: how long that may take.
    stop_deadline: Mutex<Option<Duration>>,
    stops_together: AtomicBool,
    healthy_since: Mutex<Option<Instant>>,
    /// Oldest first; `None` once the run is over.
    children: Mutex<Option<Vec<Running>>>,
}

impl Context {
    /// The dotted name.
    pub fn path(&self) -> &str {
        &self.0.entry.path
    }

    /// Starts a child that fails alone.
    pub fn spawn(&self, name: &str, runnable: impl Runnable) -> Result<(), SpawnError> {
        self.spawn_group(Group::new().with(name, runnable))
    }

    /// Starts children that fail together.
    pub fn spawn_group(&self, group: Group) -> Result<(), SpawnError> {
        let mut children = lock(&self.0.children);
        let children = children.as_mut().ok_or(SpawnError::Stopping)?;
        for (index, (name, _)) in group.0.iter().enumerate() {
            if name.is_empty()
                || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
            {
                return Err(SpawnError::BadName(name.clone()));
            }
            let in_group = group.0[..index].iter().any(|(earlier, _)| earlier == name);
            if in_group || children.iter().any(|child| child.has(name)) {
                return Err(SpawnError::NameTaken(name.clone()));
            }
        }
        children.push(driver::start(
            self.0.tree.clone(),
            self.0.timing.clone(),
            self.path(),
            group,
        ));
        Ok(())
    }

    /// Stops a child and the rest of its group, and waits for them. This is no failure, and the name
    /// is free afterwards.
    pub async fn stop_child(&self, name: &str) {
        let child = lock(&self.0.children)
            .iter()
            .flatten()
            .find(|child| child.has(name))
            .map(Running::stop);
        if let Some(stopped) = child {
            // It stays listed meanwhile: if this future is dropped, the parent still waits for it.
            stopped.await;
            if let Some(children) = &mut *lock(&self.0.children) {
                children.retain(|child| !child.has(name));
            }
            self.0.tree.forget(&format!("{}.{name}", self.path()));
        }
    }

    /// Says that its children do not depend on each other, so that they need not stop one after another.
    pub fn stop_children_together(&self) {
        self.0.stops_together.store(true, Ordering::SeqCst);
    }

    /// Says that the runnable is doing its job.
    pub fn healthy(&self) {
        if lock(&self.0.children).is_some() {
            lock(&self.0.healthy_since).get_or_insert_with(Instant::now);
            self.0.tree.update(&self.0.entry, |snapshot| {
                if snapshot.state == State::Starting {
                    snapshot.state = State::Healthy;
                    snapshot.failing = false;
                }
            });
        }
    }

    /// Asks to be told when to stop, in place of being dropped.
    pub fn stop_signal(&self) -> StopSignal {
        self.stop_signal_with(Duration::ZERO)
    }

    /// Likewise, for a runnable that needs this much more time to stop than others do.
    pub fn stop_signal_with(&self, more: Duration) -> StopSignal {
        *lock(&self.0.stop_deadline) = Some(self.0.timing.stop_deadline.saturating_add(more));
        StopSignal(self.0.stop.clone())
    }

    pub(crate) fn new(tree: Tree, timing: Timing, entry: Arc<Entry>) -> Self {
        Self(Arc::new(Shared {
            tree,
            timing,
            entry,
            stop: CancellationToken::new(),
            stop_deadline: Mutex::new(None),
            stops_together: AtomicBool::new(false),
            healthy_since: Mutex::new(None),
            children: Mutex::new(Some(Vec::new())),
        }))
    }

    pub(crate) fn entry(&self) -> Arc<Entry> {
        self.0.entry.clone()
    }

    pub(crate) fn was_healthy_for_a_stretch(&self) -> bool {
        lock(&self.0.healthy_since)
            .is_some_and(|since| since.elapsed() >= self.0.timing.healthy_stretch)
    }

    pub(crate) async fn stop_children(&self) {
        let children = lock(&self.0.children).take().unwrap_or_default();
        if self.0.stops_together.load(Ordering::SeqCst) {
            children.iter().for_each(|child| drop(child.stop()));
        }
        for child in children.iter().rev() {
            child.stop().await;
        }
    }

    /// Raises the stop signal, and returns how long to wait if anyone listens for it.
    pub(crate) fn signal_stop(&self) -> Option<Duration> {
        self.0.stop.cancel();
        *lock(&self.0.stop_deadline)
    }
}

/// Raised when a runnable's children have stopped and it is its own turn.
#[derive(Clone)]
pub struct StopSignal(CancellationToken);

impl StopSignal {
    pub async fn raised(&self) {
        self.0.cancelled().await;
    }

    pub fn is_raised(&self) -> bool {
        self.0.is_cancelled()
    }
}
