//! A worker's offline grant: the keys that open it or its neighbours with no curator, and how much time they have left.
//!
//! The file opens with the sealed configuration, and so only on this machine in its sealed boot state.

use std::sync::Arc;
use std::time::Duration;

use hearth_model::Address;
use hearth_pki::{ClusterUnlockKey, PublicKey, SecretKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::private::{self, Private};
use super::{Configuration, Disk, FileError};

/// Of the events that wait for a curator, and of the nodes that are known to have lost their grants.
const MAX_ENTRIES: usize = 32;

/// `boot/offline`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct OfflineFile {
    pub grant: Option<Grant>,
    /// The epoch and the revision at which a curator gave the grant and the next field.
    pub position: (u64, i64),
    /// Former neighbours that have no grant now.
    pub withdrawn: Vec<PublicKey>,
    /// For the audit log, the oldest first.
    pub events: Vec<Event>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub version: u64,
    pub limit: Duration,
    /// There if the node may open alone.
    pub own_key: Option<ClusterUnlockKey>,
    pub neighbours: Vec<Neighbour>,
    /// When the node last heard a curator, by its own clock.
    pub heard: Timestamp,
    /// How much of the limit has gone since. It only grows, whatever the clock does.
    pub spent: Duration,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Neighbour {
    pub join_key: PublicKey,
    pub name: String,
    pub address: Address,
    /// `None` if it has its own.
    pub unlock_key: Option<ClusterUnlockKey>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Event {
    pub time: Timestamp,
    pub kind: String,
    pub detail: String,
}

impl Private for OfflineFile {
    const KIND: &str = "offline";
}

impl Grant {
    /// How often the time is written down.
    pub fn interval(&self) -> Duration {
        (self.limit / 20).min(Duration::from_mins(10))
    }

    pub fn has_run_out(&self, now: Timestamp) -> bool {
        self.spent_at(now) >= self.limit
    }

    /// Counts time with no curator: this much `more`, or all that the wall clock shows if that is more still.
    pub fn spend(&mut self, more: Duration, now: Timestamp) {
        self.spent = self.spent_at(now).max(self.spent.saturating_add(more)).min(self.limit);
        if self.spent == self.limit {
            // No change of the clock can bring these back. The version has a curator give them again.
            (self.version, self.own_key) = (0, None);
            self.neighbours.iter_mut().for_each(|neighbour| neighbour.unlock_key = None);
        }
    }

    fn spent_at(&self, now: Timestamp) -> Duration {
        self.spent.max(now.duration_since(self.heard).try_into().unwrap_or_default())
    }
}

impl OfflineFile {
    /// A repetition of the last event is left out. If there are too many, the oldest gift of a key goes first: the
    /// neighbour that got it has an event of its own.
    pub fn note(&mut self, kind: &str, detail: String) {
        if self
            .events
            .last()
            .is_none_or(|last| kind == "opened" || (&*last.kind, &last.detail) != (kind, &detail))
        {
            self.events.push(Event { time: Timestamp::now(), kind: kind.into(), detail });
            if self.events.len() > MAX_ENTRIES {
                self.events.remove(
                    self.events.iter().position(|event| event.kind == "gave-key").unwrap_or(0),
                );
            }
        }
    }

    /// The join keys of the nodes that it has to know about.
    pub fn known(&self) -> Vec<PublicKey> {
        let neighbours =
            self.grant.iter().flat_map(|grant| &grant.neighbours).map(|one| one.join_key);
        neighbours.chain(self.withdrawn.iter().copied()).take(MAX_ENTRIES).collect()
    }
}

/// The file as it is on disk. It is empty until the configuration is unsealed.
#[derive(Clone)]
pub(crate) struct Offline {
    disk: Disk,
    key: Arc<std::sync::OnceLock<SecretKey>>,
    file: watch::Sender<OfflineFile>,
}

impl Offline {
    pub fn new(disk: Disk) -> Self {
        Self { disk, key: Arc::default(), file: Default::default() }
    }

    /// A file that cannot be read only makes the node wait for a curator, which gives it another.
    pub async fn load(&self, configuration: &Configuration) {
        let key = self.key.get_or_init(|| configuration.offline_key()).clone();
        match self.disk.with(move |layout| private::read(layout, &layout.offline(), &key)).await {
            Ok(file) => drop(self.file.send_replace(file.unwrap_or_default())),
            Err(error) => tracing::warn!("this node needs a curator to open: {error}"),
        }
    }

    pub fn get(&self) -> OfflineFile {
        self.file.borrow().clone()
    }

    pub fn has_grant(&self) -> bool {
        self.file.borrow().grant.is_some()
    }

    pub fn subscribe(&self) -> watch::Receiver<OfflineFile> {
        self.file.subscribe()
    }

    /// What is in memory changes only after the same change is on disk.
    pub async fn change(
        &self,
        change: impl FnOnce(&mut OfflineFile) + Send + 'static,
    ) -> Result<(), FileError> {
        let this = self.clone();
        let write = move |layout: &super::Layout| {
            let mut file = this.get();
            change(&mut file);
            if let Some(key) = this.key.get().filter(|_| file != *this.file.borrow()) {
                private::write(layout, &layout.offline(), key, &file)?;
                this.file.send_replace(file);
            }
            Ok(())
        };
        self.disk.with(write).await
    }

    /// For a change that takes keys away. If that cannot be written, as on a full disk, the whole file goes.
    pub async fn take_back(&self, change: impl FnOnce(&mut OfflineFile) + Send + 'static) {
        let Err(error) = self.change(change).await else { return };
        tracing::warn!("this node gives up its offline grant, which it cannot change: {error}");
        self.file.send_replace(OfflineFile::default());
        if let Err(error) = self.disk.with(|layout| layout.files.remove(&layout.offline())).await {
            tracing::warn!("{error}");
        }
    }

    /// For a node that a curator has turned away.
    pub async fn withdraw(&self) {
        self.take_back(|file| file.grant = None).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_hours(1);

    fn grant() -> Grant {
        let (own_key, heard) =
            (Some(ClusterUnlockKey(SecretKey::generate())), "2027-01-01T00:00Z".parse().unwrap());
        Grant {
            version: 1,
            limit: 10 * HOUR,
            own_key,
            neighbours: Vec::new(),
            heard,
            spent: Duration::ZERO,
        }
    }

    #[test]
    fn a_clock_that_is_turned_back_does_not_stretch_the_time_for_ever() {
        let (mut grant, mut hours) = (grant(), 0);
        while !grant.has_run_out(grant.heard - HOUR) {
            grant.spend(HOUR, grant.heard - HOUR);
            hours += 1;
        }
        assert!(hours == 10 && grant.own_key.is_none());
    }

    #[test]
    fn the_time_that_a_node_was_off_counts_and_is_not_given_back() {
        let mut grant = grant();
        grant.spend(Duration::ZERO, grant.heard + 9 * HOUR);
        assert!(!grant.has_run_out(grant.heard) && grant.has_run_out(grant.heard + 10 * HOUR));
        grant.spend(HOUR, grant.heard);
        assert!(grant.has_run_out(grant.heard));
    }
}
