//! Replaces a node's store with a backup.
//!
//! A restore changes several files. While those files may disagree, the backup stays in `data/` as a marker. `hearthd
//! run` then refuses to start, and `hearthd recover` starts again from that backup.

use std::path::PathBuf;

use hearth_curator::{Backup, Etcd, SoleMember, StoreKeys};
use hearth_pki::ClusterUnlockKey;

use super::{Recovered, Recovery, Restored};
use crate::etcd::{Start, offline};
use crate::state::{Directory, Roster, Storage, StoreAccess};

pub(super) struct Restore<'a> {
    pub recovery: &'a Recovery,

    pub marker: PathBuf,
    pub backup: Backup,
    pub epoch: u64,
    pub member: SoleMember,
    pub storage: Storage,
    pub own_key: ClusterUnlockKey,
}

impl Restore<'_> {
    pub async fn run(self) -> anyhow::Result<Recovered> {
        let (layout, epoch, summary) =
            (self.recovery.disk.layout(), self.epoch, self.backup.summary());
        let (configuration, keys) = (self.storage.configuration(), StoreKeys::generate());
        let (node_id, since) = (configuration.identity.node_id, self.backup.next_generation()?);
        let (is_resumed, file) = (self.marker.exists(), self.backup.to_file()?);
        hearth_files::create_dir(&layout.data())?;
        if layout.image_mark().exists() {
            let for_both = self.backup.to_file_also_for(&self.storage.marker_key().public())?;
            hearth_files::replace(&self.marker, &for_both)?;
        } else {
            hearth_files::replace(&self.marker, &file)?;
        }

        hearth_files::remove(&layout.staged_etcd())?;
        let start = Start::New(format!("{}-{epoch}", summary.cluster_id));
        let write = async |etcd: Etcd| {
            self.backup.restore(&etcd, &keys, epoch, &self.member, self.recovery.key().ok()).await
        };
        let staged = async {
            offline::with_etcd(&self.recovery.options, &self.storage, start, write).await?;
            hearth_files::create_dir(&layout.backups(summary.cluster_id))?;
            anyhow::Ok(hearth_files::replace(&layout.backup(summary), &file)?)
        };
        if let Err(error) = staged.await {
            hearth_files::remove(&layout.staged_etcd())?;
            if !is_resumed {
                hearth_files::remove(&self.marker)?;
            }
            return Err(error);
        }

        // A record that is damaged there is not in the backup. On a second try, the data in place may be
        // the first try's, and must not replace the original.
        if is_resumed && layout.damaged_etcd().exists() {
            layout.remove_etcd()?;
        } else {
            layout.make_way_for_staged_etcd(true)?;
        }
        hearth_faults::point(format_args!("restore: old store removed"));
        layout.install_staged_etcd()?;
        self.storage
            .change_vault(move |vault| {
                vault.store = Some(StoreAccess { keys, created: true, epoch, since })
            })
            .await?;
        Directory { epoch, ..Default::default() }.write(layout)?;
        let roster = Roster {
            epoch,
            generation: since,
            ..Roster::sole(configuration.join_key.public(), self.own_key)
        };
        self.storage.reseal(|configuration| configuration.roster = Some(roster)).await?;
        hearth_files::remove(&self.marker)?;
        Ok(Recovered { node_id, restored: Some(Restored { epoch, from: summary.clone() }) })
    }
}
