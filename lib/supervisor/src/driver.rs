//! The task that runs one group: start, wait for a failure, stop, back off, and again.

use std::any::Any;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::log::RUNNING;
use crate::tree::Entry;
use crate::{Context, Group, Runnable, State, Timing, Tree};

/// A started group. Dropping it stops the group without waiting.
pub(crate) struct Running {
    names: Vec<String>,
    stop: CancellationToken,
    stopped: CancellationToken,
}

impl Running {
    pub(crate) fn has(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    pub(crate) fn stop(&self) -> impl Future<Output = ()> + use<> {
        self.stop.cancel();
        self.stopped.clone().cancelled_owned()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

pub(crate) fn start(tree: Tree, timing: Timing, parent: &str, group: Group) -> Running {
    let running = Running {
        names: group.0.iter().map(|(name, _)| name.clone()).collect(),
        stop: CancellationToken::new(),
        stopped: CancellationToken::new(),
    };
    let members = group.0.into_iter().map(|(name, runnable)| {
        let path = if parent.is_empty() { name } else { format!("{parent}.{name}") };
        (tree.enter(path), runnable)
    });
    let driver = Driver { members: members.collect(), tree, timing, stop: running.stop.clone() };
    let stopped = running.stopped.clone().drop_guard();
    tokio::spawn(async move {
        driver.run().await;
        drop(stopped);
    });
    running
}

struct Driver {
    tree: Tree,
    timing: Timing,
    members: Vec<(Arc<Entry>, Arc<dyn Runnable>)>,
    stop: CancellationToken,
}

/// One run of one member. The set holds its task until that ends, and aborts it when dropped.
struct Attempt {
    entry: Arc<Entry>,
    context: Context,
    task: JoinSet<anyhow::Result<()>>,
}

impl Driver {
    async fn run(self) {
        let mut backoff = self.timing.backoff.clone();
        while !self.stop.is_cancelled() {
            let mut attempts: Vec<_> =
                self.members.iter().map(|(entry, runnable)| self.begin(entry, runnable)).collect();
            let failure = self.stop.run_until_cancelled(self.first_failure(&mut attempts)).await;
            if failure.is_some_and(|index| attempts[index].context.was_healthy_for_a_stretch()) {
                backoff.reset();
            }
            for attempt in attempts.into_iter().rev() {
                self.end(attempt).await;
            }
            if failure.is_some() {
                self.set_all(State::BackingOff);
                let delay = tokio::time::sleep(backoff.next_delay());
                if self.stop.run_until_cancelled(delay).await.is_some() {
                    for (entry, _) in &self.members {
                        self.tree.update(entry, |snapshot| snapshot.restarts += 1);
                    }
                }
            }
        }
        self.set_all(State::Stopped);
    }

    fn begin(&self, entry: &Arc<Entry>, runnable: &Arc<dyn Runnable>) -> Attempt {
        self.set(entry, State::Starting);
        let context = Context::new(self.tree.clone(), self.timing.clone(), entry.clone());
        let (runnable, own_context) = (runnable.clone(), context.clone());
        // Called inside the task, so that a panic before the first await is caught as well.
        let run = async move { runnable.run(own_context).await };
        let mut task = JoinSet::new();
        task.spawn(RUNNING.scope(entry.clone(), run.instrument(entry.span())));
        Attempt { entry: entry.clone(), context, task }
    }

    /// The index of the first member to fail. Never resolves if all are done.
    async fn first_failure(&self, attempts: &mut [Attempt]) -> usize {
        let mut endings: FuturesUnordered<_> = (attempts.iter_mut().enumerate())
            .map(|(index, attempt)| async move { (index, attempt.task.join_next().await) })
            .collect();
        while let Some((index, ending)) = endings.next().await {
            let entry = &self.members[index].0;
            let Some(error) = ending.and_then(error_of) else {
                self.tree.update(entry, |snapshot| {
                    snapshot.state = State::Done;
                    snapshot.failing = false;
                });
                continue;
            };
            entry.in_scope(|| tracing::error!("{error}"));
            self.tree.update(entry, |snapshot| {
                snapshot.last_error = Some(error);
                snapshot.failing = true;
            });
            return index;
        }
        std::future::pending().await
    }

    async fn end(&self, Attempt { entry, context, mut task }: Attempt) {
        self.set(&entry, State::Stopping);
        context.stop_children().await;
        if let Some(deadline) = context.signal_stop() {
            match tokio::time::timeout(deadline, task.join_next()).await {
                Ok(ending) => {
                    if let Some(error) = ending.and_then(error_of) {
                        entry.in_scope(|| tracing::warn!("while stopping: {error}"));
                    }
                }
                Err(_) => entry.in_scope(|| tracing::warn!("did not stop in time, and is dropped")),
            }
        }
        task.shutdown().await;
    }

    fn set(&self, entry: &Entry, state: State) {
        self.tree.update(entry, |snapshot| snapshot.state = state);
    }

    fn set_all(&self, state: State) {
        self.members.iter().for_each(|(entry, _)| self.set(entry, state));
    }
}

fn error_of(ending: Result<anyhow::Result<()>, JoinError>) -> Option<String> {
    match ending.map_err(JoinError::try_into_panic) {
        Ok(Ok(())) => None,
        Ok(Err(error)) => Some(format!("{error:#}")),
        Err(Ok(panic)) => Some(format!("panicked: {}", panic_message(&*panic))),
        Err(Err(cancelled)) => Some(cancelled.to_string()),
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let literal = panic.downcast_ref::<&str>().copied();
    literal.or(panic.downcast_ref::<String>().map(String::as_str)).unwrap_or("no message")
}
