//! An artifact's bytes. It knows nothing of clusters or connections.
//!
//! An artifact is one stream of bytes. Its [`Manifest`] cuts the stream into chunks by their contents, so two
//! artifacts that are alike share most chunks. A [`Store`] keeps whole artifacts on disk, and fills a [`Partial`] one
//! from any source, trusted or not. [`Pace`] keeps a transfer from filling a link's queue. [`archive`] packs and
//! unpacks directories, and [`container`] does that for OCI images.
//!
//! Whatever uses the disk blocks. Long work is done in steps, so that its caller can answer or stop in between.

pub mod archive;
pub mod container;
mod hashing;
mod manifest;
mod pace;
mod partial;
mod push;
mod space;
mod store;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use hashing::{Hashing, digest_of, digest_of_stream};
use hearth_model::{Reason, Refusal};
pub use manifest::{Chunker, Manifest};
pub use pace::{MAX_PIECE_BYTES, Pace};
pub use partial::Partial;
pub use push::PushStep;
pub use space::Reserve;
pub use store::{Opened, Part, Store};

/// How long one step of long work takes.
const STEP: Duration = Duration::from_millis(100);

/// Runs work that uses the disk, on a thread where it may block.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|error| Refusal::new(Reason::Failed, error.to_string()))?
}

/// For `map_err`. A full disk has a reason of its own.
fn failed(operation: &'static str, path: &Path) -> impl FnOnce(std::io::Error) -> Refusal {
    move |cause| from_files(hearth_files::Error::at(operation, path)(cause))
}

fn from_files(error: hearth_files::Error) -> Refusal {
    use std::io::ErrorKind::{QuotaExceeded, StorageFull};
    let is_full = matches!(error.kind(), StorageFull | QuotaExceeded);
    Refusal::new(if is_full { Reason::LimitReached } else { Reason::Failed }, error.to_string())
}

/// No invariant here spans a panic, so a poisoned lock is still good.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
