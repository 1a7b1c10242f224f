//! Where a node keeps two versions of its own software, and what it remembers of its updates.
//!
//! The committed slot is the one that starts by default. The spare slot starts only when it is armed, and only once.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use hearth_model::ServiceName;
use hearth_model::artifact::Digest;
use serde::{Deserialize, Serialize};

use super::frame::{self, Format};
use super::{FileError, Layout};

/// An image's two partitions, or a daemon's programs. Everything blocks.
pub(crate) trait Slots: Send + Sync {
    /// The system or the program that is running.
    fn open_running(&self) -> io::Result<Box<dyn Read + Send>>;

    fn running_digest(&self) -> io::Result<Digest> {
        hearth_artifact::digest_of_stream(self.open_running()?)
    }

    /// Whether what is running is not what would start next.
    fn is_trial(&self) -> anyhow::Result<bool>;

    /// Puts a file in the spare slot. An [`Invalid`](hearth_model::Invalid) error says that it can never run here.
    fn stage(&self, file: &Path, digest: Digest) -> anyhow::Result<()>;

    /// Has the next start be of the spare slot. Unless that is committed within `limit`, it is ended from outside.
    fn arm(&self, digest: Digest, limit: Duration) -> anyhow::Result<()>;

    /// Makes the running trial the default, in one atomic step. It can be repeated.
    fn commit(&self) -> anyhow::Result<()>;

    /// Clears up after a trial that has failed, and says what was seen of it from outside.
    fn discard(&self) -> anyhow::Result<Option<Account>>;

    /// Stops the node, and starts whichever slot is due. It does not block.
    fn restart(&self, because: &str);
}

/// What went wrong, and the last lines of the log.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Account {
    pub reason: String,
    pub log: Vec<String>,
}

/// `boot/update`. A trial writes it, and the committed version must be able to read that, so it only ever gains
/// fields that have a default.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct UpdateFile {
    /// The id of the last update that was committed.
    pub committed: u64,
    /// Written before the spare slot is armed.
    pub trial: Option<Trial>,
    /// The last attempt that has failed. It is never made again.
    pub failed: Option<(Attempt, Account)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub id: u64,
    pub number: u32,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Trial {
    pub attempt: Attempt,
    pub digest: Digest,
    pub healthy_after: Duration,
    pub fall_back_after: Duration,
    /// What was wrong before the trial is not the new version's fault.
    pub failing_services: BTreeSet<ServiceName>,
    pub problems: BTreeSet<String>,
    /// What to say if it ends now. The new version keeps this current, once it has got as far as this file.
    pub account: Option<Account>,
}

impl Format for UpdateFile {
    const KIND: &str = "update";
    const VERSION: u32 = 1;
}

impl UpdateFile {
    pub fn read(layout: &Layout) -> Result<Self, FileError> {
        Ok(frame::read(layout, &layout.update())?.unwrap_or_default())
    }

    pub fn write(&self, layout: &Layout) -> Result<(), hearth_files::Error> {
        frame::write(layout, &layout.update(), self)
    }
}
