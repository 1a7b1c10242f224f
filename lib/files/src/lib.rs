//! Small files that must survive a crash: bounded reads, atomic writes, private directories.
//!
//! Everything blocks.

mod disk;
mod removal;
#[cfg(feature = "stand-in")]
mod stand_in;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

pub use disk::*;
pub use removal::*;
#[cfg(feature = "stand-in")]
#[allow(deprecated)]
pub use stand_in::{Memory, create_dir, list, read, remove, replace};

/// No file that Hearth reads whole is larger.
pub const MAX_SIZE: u64 = 1 << 20;

/// A failed operation, with its path.
#[derive(Debug, thiserror::Error)]
#[error("cannot {operation} {}: {cause}", path.display())]
pub struct Error {
    operation: &'static str,
    path: PathBuf,
    cause: io::Error,
}

impl Error {
    /// For `map_err`: `.map_err(Error::at("read", path))`.
    pub fn at(operation: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self { operation, path: path.into(), cause }
    }

    pub fn kind(&self) -> ErrorKind {
        self.cause.kind()
    }
}
