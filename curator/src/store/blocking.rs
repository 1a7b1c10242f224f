//! The two ways in which the curator's tasks block: briefly on a lock, and for long on another thread.

use std::sync::{Mutex, MutexGuard, PoisonError};

use hearth_model::{Invalid, Reason, Refusal};

/// For work on the whole store, which would hold up other calls. What it refuses is the store's fault.
pub(crate) async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Invalid> + Send + 'static,
) -> Result<T, Refusal> {
    let failed = |cause: &dyn std::fmt::Display| Refusal::new(Reason::Failed, cause.to_string());
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| failed(&error))?
        .map_err(|cause| failed(&cause))
}

/// No invariant here spans a panic, so a poisoned lock is still good.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
