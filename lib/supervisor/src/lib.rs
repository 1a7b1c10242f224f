//! A supervision tree for Tokio.
//!
//! A *runnable* is a function from a [`Context`] to a future, with a dotted name such as
//! `root.roles.etcd`. It may start children, alone or as a [`Group`] that fails together.
//!
//! - Returning `Ok` means *done*. Its children go on.
//! - An error or a panic stops its children and its group, waits for them, and starts the group again
//!   after a jittered [`Backoff`], which resets only after a stretch of [health](Context::healthy).
//! - Stopping goes from the leaves up, the youngest child first. A runnable is stopped by dropping its
//!   future, unless it took a [`StopSignal`]; then it has a deadline in which to return.
//!
//! A [`Process`] runs a child process as a runnable. With [`LogLayer`] installed, each runnable keeps
//! its latest `tracing` events. Runnables share values through [`Latest`]. An idle tree sets no timer.
//!
//! ```
//! use hearth_supervisor::{Context, Supervisor};
//!
//! # tokio::runtime::Runtime::new().unwrap().block_on(async {
//! let supervisor = Supervisor::new();
//! let tree = supervisor.tree();
//! let root = |context: Context| async move {
//!     context.spawn("worker", |context: Context| async move {
//!         context.healthy();
//!         std::future::pending().await
//!     })?;
//!     Ok(())
//! };
//! let worker_is_up = tree.wait_for(|tree| tree.iter().any(|runnable| runnable.is_healthy("root.worker")));
//! supervisor.run(root, worker_is_up).await;
//! # });
//! ```
//!
//! A runnable that blocks its thread without ever awaiting cannot be stopped.

mod backoff;
mod context;
mod driver;
mod inherit;
mod latest;
mod log;
mod output;
mod process;
mod tree;

use std::time::Duration;

pub use backoff::Backoff;
pub use context::{Context, Group, Runnable, SpawnError, StopSignal, runnable};
pub use inherit::{inherit_only_stdio, raise_file_limit, use_usual_umask};
pub use latest::{Latest, Published};
pub use log::{Excerpt, LogLayer, LogLine, QUIET};
pub use process::{Process, die_with_parent};
pub use tree::{Snapshot, State, Tap, Tree};

/// Runs one tree.
pub struct Supervisor {
    tree: Tree,
    timing: Timing,
}

/// When to restart and how long to wait.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timing {
    pub backoff: Backoff,
    /// A runnable that fails after being healthy this long starts its backoff afresh.
    pub healthy_stretch: Duration,
    /// How long a runnable with a [`StopSignal`] has to return.
    pub stop_deadline: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            backoff: Backoff::new(Duration::from_millis(50), Duration::from_secs(5)),
            healthy_stretch: Duration::from_secs(30),
            stop_deadline: Duration::from_secs(10),
        }
    }
}

impl Default for Supervisor {
    fn default() -> Self {
        Self::new()
    }
}

impl Supervisor {
    pub fn new() -> Self {
        Self::with_timing(Timing::default())
    }

    pub fn with_timing(timing: Timing) -> Self {
        Self { tree: Tree::new(), timing }
    }

    /// A handle for watching the tree and reading its logs.
    pub fn tree(&self) -> Tree {
        self.tree.clone()
    }

    /// Runs `root` until `shutdown` resolves, then stops the tree and returns its value.
    pub async fn run<T>(self, root: impl Runnable, shutdown: impl Future<Output = T>) -> T {
        let running = driver::start(self.tree, self.timing, "", Group::new().with("root", root));
        let value = shutdown.await;
        running.stop().await;
        value
    }
}

/// No invariant here spans a panic, so a poisoned lock is still good.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
