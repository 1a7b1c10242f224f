//! Where the curators are, and so how the node dials one.

use std::path::PathBuf;
use std::sync::Arc;

use hearth_client::Target;
use hearth_model::{Address, RosterVersion};
use hearth_pki::tls::Trust;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use super::frame::{self, Format};
use super::{Disk, FileError, Layout};
use crate::config::Options;
use crate::status::{StatusBoard, Topic};

/// Where the curators were last known to be, and the highest epoch seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Directory {
    pub epoch: u64,
    /// The latest seen. A curator that has an earlier one is refused.
    #[serde(default)]
    pub roster: RosterVersion,
    /// As the cluster last listed them.
    pub curators: Vec<Address>,
    /// Given with `--endpoint`, the latest first.
    pub added: Vec<Address>,
}

impl Format for Directory {
    const KIND: &str = "directory";
    const VERSION: u32 = 1;
}

impl Directory {
    /// A damaged one is moved aside: the node still has the addresses that it was first given.
    pub fn read(layout: &Layout) -> Result<Self, FileError> {
        match frame::read(layout, &layout.directory()) {
            Err(FileError::Damaged { path, why }) => {
                let aside = layout.damaged_directory();
                std::fs::rename(&path, &aside)
                    .map_err(hearth_files::Error::at("move aside", &path))?;
                tracing::warn!(
                    "{} is damaged ({why}), and is now {}",
                    path.display(),
                    aside.display()
                );
                Ok(Self::default())
            }
            read => Ok(read?.unwrap_or_default()),
        }
    }

    /// For a locked node, which changes nothing.
    pub fn peek(layout: &Layout) -> Self {
        frame::read(layout, &layout.directory()).ok().flatten().unwrap_or_default()
    }

    pub fn write(&self, layout: &Layout) -> Result<(), hearth_files::Error> {
        layout.files.create_dir(&layout.boot())?;
        frame::write(layout, &layout.directory(), self)
    }

    /// Every address worth trying, the likeliest first.
    pub fn endpoints(&self, first: &[Address], last: &[Address]) -> Vec<Address> {
        [first, &self.curators, &self.added, last].concat()
    }

    /// How this node calls a curator. It tries the addresses in the options, the other `members`, the
    /// directory's, and `last`. It calls anonymously until it is given a credential.
    pub fn target(
        &self,
        options: &Options,
        trust: Trust,
        members: &[Address],
        last: &[Address],
    ) -> Target {
        let mut target =
            Target::new(self.endpoints(&[&options.endpoints, members].concat(), last), trust);
        (target.epoch, target.roster) = (self.epoch, self.roster);
        target.direct = members.into();
        target.clock_leeway = options.clock_leeway;
        target.sends_pings = false;
        target
    }

    pub fn see_roster(&mut self, version: RosterVersion) {
        self.roster = self.roster.max(version);
    }

    pub fn add(&mut self, addresses: &[Address]) {
        prepend(&mut self.added, addresses);
    }

    /// Takes in word of curators that comes from outside an assignment, unless its epoch is over.
    pub fn learn(&mut self, epoch: u64, curators: &[Address]) {
        if epoch >= self.epoch {
            self.epoch = epoch;
            prepend(&mut self.curators, curators);
        }
    }
}

fn prepend(list: &mut Vec<Address>, addresses: &[Address]) {
    list.retain(|address| !addresses.contains(address));
    *list = addresses.iter().chain(&*list).take(Address::MAX_LISTED).cloned().collect();
}

/// The directory as a running node has it, which may be ahead of its file.
#[derive(Clone)]
pub(crate) struct SharedDirectory {
    disk: Disk,
    status: StatusBoard,
    current: watch::Sender<Directory>,
    saved: Arc<Mutex<Directory>>,
}

impl SharedDirectory {
    pub fn new(disk: Disk, status: StatusBoard) -> Self {
        Self { disk, status, current: Default::default(), saved: Arc::default() }
    }

    pub async fn load(&self) -> Result<(), FileError> {
        let mut saved = self.saved.lock().await;
        *saved = self.disk.with(Directory::read).await?;
        self.current.send_replace(saved.clone());
        Ok(())
    }

    pub fn get(&self) -> Directory {
        self.current.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Directory> {
        self.current.subscribe()
    }

    /// Resolves once a later roster has been seen than this one.
    pub async fn roster_after(&self, seen: RosterVersion) {
        // The sender is in `self`, so the channel is open.
        drop(self.subscribe().wait_for(|directory| directory.roster > seen).await);
    }

    pub fn change(&self, change: impl FnOnce(&mut Directory)) {
        self.current.send_if_modified(|directory| {
            let before = directory.clone();
            change(directory);
            *directory != before
        });
    }

    /// Writes the file again unless it has what was last saved, and then returns its path.
    pub async fn repair(&self) -> Result<Option<PathBuf>, hearth_files::Error> {
        let turn = self.saved.lock().await;
        let saved = turn.clone();
        let repair = move |layout: &Layout| match Directory::peek(layout) == saved {
            true => Ok(None),
            false => saved.write(layout).map(|()| Some(layout.directory())),
        };
        self.disk.with(repair).await
    }

    /// A directory that cannot be written stops nothing.
    pub async fn save(&self) {
        let (mut saved, current) = (self.saved.lock().await, self.get());
        let mut outcome = Ok(());
        if *saved != current {
            let write = move |layout: &Layout| current.write(layout).map(|()| current);
            outcome = self.disk.with(write).await.map(|written| *saved = written);
        }
        self.status.note(Topic::Directory, outcome.err().map(|error| error.to_string()));
    }
}
