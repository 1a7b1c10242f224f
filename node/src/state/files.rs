//! Where a node's own small files are: on the machine's disk or, for a simulated node, in memory.

use std::path::{Path, PathBuf};

use hearth_files::Error;
use zeroize::Zeroizing;

/// Each method is the function of `hearth_files` that has its name.
pub(crate) trait Files: Send + Sync {
    fn read(&self, path: &Path) -> Result<Option<Zeroizing<Vec<u8>>>, Error>;
    fn replace(&self, path: &Path, contents: &[u8]) -> Result<(), Error>;
    fn remove(&self, path: &Path) -> Result<bool, Error>;
    fn list(&self, dir: &Path) -> Result<Vec<PathBuf>, Error>;
    fn create_dir(&self, path: &Path) -> Result<(), Error>;

    /// Starts work that calls the methods above, on a thread where they may block.
    fn spawn(&self, work: Box<dyn FnOnce() + Send>);
}

pub(super) struct LocalFiles;

impl Files for LocalFiles {
    fn read(&self, path: &Path) -> Result<Option<Zeroizing<Vec<u8>>>, Error> {
        hearth_files::read(path)
    }

    fn replace(&self, path: &Path, contents: &[u8]) -> Result<(), Error> {
        hearth_files::replace(path, contents)
    }

    fn remove(&self, path: &Path) -> Result<bool, Error> {
        hearth_files::remove(path)
    }

    fn list(&self, dir: &Path) -> Result<Vec<PathBuf>, Error> {
        hearth_files::list(dir)
    }

    fn create_dir(&self, path: &Path) -> Result<(), Error> {
        hearth_files::create_dir(path)
    }

    fn spawn(&self, work: Box<dyn FnOnce() + Send>) {
        tokio::task::spawn_blocking(work);
    }
}
