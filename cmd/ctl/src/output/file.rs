//! The file that `--out` names.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use hearth_model::Reason;
use hearth_terminal::Failure;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::client::context::Contexts;

/// A place that was found fit for writing before anything else was changed.
pub struct OutFile {
    path: PathBuf,
    force: bool,
}

impl OutFile {
    pub fn check(path: &Path, force: bool) -> Result<Self, Failure> {
        let mut path = path.to_owned();
        if path == Path::new("-") {
            return Err(Failure::invalid("--out takes a file, because the output is secret"));
        }
        // A job may have no home, and so no contexts.
        if let Ok(contexts) = Contexts::find()
            && contexts.owns(&path)?
        {
            return Err(refuse(&path, "belongs to a context, and is never replaced"));
        }
        if path.symlink_metadata().is_ok() {
            // A link is followed, and a device or a pipe is never replaced by a file.
            let file = path.canonicalize().ok().filter(|file| file.is_file());
            let file = file.ok_or_else(|| refuse(&path, "is not a regular file"))?;
            if !force {
                return Err(exists(&path));
            }

            path = file;
        }
        hearth_files::check_writable(&path)?;
        Ok(Self { path, force })
    }

    /// Writes it whole or not at all, mode 0600.
    pub fn write(&self, contents: &[u8]) -> Result<(), Failure> {
        self.write_with(|mut file| file.write_all(contents))
    }

    /// Likewise, for contents that are not in memory.
    pub fn write_with(&self, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<(), Failure> {
        if self.force {
            return Ok(hearth_files::replace_with(&self.path, fill)?);
        }
        hearth_files::create_with(&self.path, fill)?.then_some(()).ok_or_else(|| exists(&self.path))
    }
}

/// A name that a node or a provider has chosen, as one visible part of a path on any file system.
pub fn file_stem(name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    let stem = utf8_percent_encode(name, ESCAPED).to_string();
    format!("{:.100}", stem.strip_prefix('.').map_or(stem.clone(), |rest| format!("%2E{rest}")))
}

fn exists(path: &Path) -> Failure {
    refuse(path, "exists; add --force to replace it")
}

fn refuse(path: &Path, why: &str) -> Failure {
    Failure::new(Reason::Conflict, format!("{} {why}", path.display()))
}
