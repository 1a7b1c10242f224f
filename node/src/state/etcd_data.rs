//! etcd's data directory.
//!
//! `data/etcd` may be an operator's own disk, as a mount or a link. Then it stays where it is, only
//! Hearth's own names in it are touched, and data that is staged or moved aside stays on that disk.

use std::path::PathBuf;

use hearth_files::Error;
use serde::{Deserialize, Serialize};

use super::frame::{self, Format};
use super::{FileError, Layout};

const ASIDE: &str = "etcd.damaged";
const STAGED: &str = "etcd.staged";

/// What Hearth knows of etcd's data. It lies among that data, so it goes wherever the data goes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct EtcdNote {
    /// The etcd that has last served from it.
    pub etcd_version: Option<String>,
    pub fault: Option<StoreFault>,
}

/// Why a member's copy of the store must never be served again.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StoreFault {
    /// It is from before a change of members, and has made a quorum of its own.
    Stale,
    /// Its records are not the others'. Its log is sound, so it still votes.
    Diverged,
}

impl Format for EtcdNote {
    const KIND: &str = "etcd-note";
    const VERSION: u32 = 1;
}

impl EtcdNote {
    /// A damaged one counts as none: the checks that wrote it are made again at each start.
    pub fn read(layout: &Layout) -> Result<Self, FileError> {
        match frame::read(layout, &layout.etcd_note()) {
            Err(FileError::Damaged { .. }) => Ok(Self::default()),
            read => Ok(read?.unwrap_or_default()),
        }
    }

    pub fn change(layout: &Layout, change: impl FnOnce(&mut Self)) -> Result<(), FileError> {
        let before = Self::read(layout)?;
        let mut note = before.clone();
        change(&mut note);
        if note != before {
            frame::write(layout, &layout.etcd_note(), &note)?;
        }
        Ok(())
    }
}

impl Layout {
    pub fn etcd(&self) -> PathBuf {
        self.data().join("etcd")
    }

    /// All that etcd writes is in here.
    pub fn etcd_member(&self) -> PathBuf {
        self.etcd().join("member")
    }

    fn etcd_note(&self) -> PathBuf {
        self.etcd_member().join("hearth")
    }

    /// Where data goes that a member has had to replace.
    pub fn damaged_etcd(&self) -> PathBuf {
        self.beside_etcd().join(ASIDE)
    }

    /// Where `hearthd recover` prepares etcd's data.
    pub fn staged_etcd(&self) -> PathBuf {
        self.beside_etcd().join(STAGED)
    }

    pub fn etcd_has_own_disk(&self) -> bool {
        self.etcd().is_symlink() || hearth_files::is_mount_point(&self.etcd())
    }

    /// A disk that is away is not data that is lost.
    pub fn check_etcd_disk(&self) -> anyhow::Result<()> {
        match self.etcd().read_link() {
            Ok(target) if !self.etcd().is_dir() => anyhow::bail!(
                "{} is a link to {}, which does not exist; mount that disk",
                self.etcd().display(),
                target.display()
            ),
            _ => Ok(()),
        }
    }

    /// Whether etcd has a log to start from. Without one it would quietly make a new, empty store.
    pub fn has_etcd_log(&self) -> Result<bool, Error> {
        let files = hearth_files::list(&self.etcd_member().join("wal"))?;
        Ok(files.iter().any(|file| file.extension().is_some_and(|extension| extension == "wal")))
    }

    /// Whether there is any of etcd's data, in use or not.
    pub fn has_etcd_data(&self) -> bool {
        self.etcd_paths().iter().any(|path| path.symlink_metadata().is_ok())
    }

    /// Makes way for new data. What etcd has ever served from replaces what was moved aside before; the
    /// rest is from a first start that was interrupted.
    pub fn move_etcd_aside(&self, has_served: bool) -> Result<(), Error> {
        hearth_files::remove(&self.staged_etcd())?;
        self.make_way_for_staged_etcd(has_served)
    }

    /// As [`Self::move_etcd_aside`], but staged data stays.
    pub fn make_way_for_staged_etcd(&self, has_served: bool) -> Result<(), Error> {
        if self.etcd_member().exists() && (has_served || self.etcd_note().exists()) {
            let aside = self.damaged_etcd();
            hearth_files::remove(&aside)?;
            hearth_files::create_dir(&aside)?;
            hearth_files::rename(&self.etcd_member(), &aside.join("member"))?;
            tracing::warn!("etcd's former data is kept in {}", aside.display());
        }
        self.remove_etcd()
    }

    /// Removes all of etcd's data, also what was moved aside.
    pub fn erase_etcd(&self) -> Result<(), Error> {
        let mut unused = self.etcd_paths();
        unused.retain(|path| *path != self.etcd_member());
        unused.iter().try_for_each(|path| hearth_files::remove(path).map(drop))?;
        self.remove_etcd()
    }

    /// Removes the data that is in use.
    pub fn remove_etcd(&self) -> Result<(), Error> {
        let path = if self.etcd_has_own_disk() { self.etcd_member() } else { self.etcd() };
        hearth_files::remove(&path).map(drop)
    }

    /// Puts the staged data in place, where there is none.
    pub fn install_staged_etcd(&self) -> Result<(), Error> {
        hearth_files::create_dir(&self.etcd())?;
        hearth_files::rename(&self.staged_etcd().join("member"), &self.etcd_member())?;
        hearth_files::remove(&self.staged_etcd()).map(drop)
    }

    /// On the same file system as etcd's data, so that a rename reaches it.
    fn beside_etcd(&self) -> PathBuf {
        if self.etcd_has_own_disk() { self.etcd() } else { self.data() }
    }

    /// In both places, since a disk can be added to a member at any time.
    fn etcd_paths(&self) -> Vec<PathBuf> {
        let places = [self.data(), self.etcd()];
        let others = places.iter().flat_map(|dir| [dir.join(ASIDE), dir.join(STAGED)]);
        others.chain([self.etcd_member()]).collect()
    }
}
