//! `hearthd recover`: bringing a stopped node, or a whole cluster, back with the recovery key.
//!
//! All that can be checked is checked before the first write.

pub(crate) mod remote;
mod restore;
mod survey;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use hearth_client::Client;
use hearth_curator::{Backup, SoleMember, Summary};
use hearth_model::{CaPin, ClusterConfig, NodeId, Pcrs, StorageMode};
use hearth_pki::tls::Credential;
use hearth_pki::{ClusterUnlockKey, RecoveryKey};
use jiff::Timestamp;
use restore::Restore;
use zeroize::Zeroizing;

use crate::config::{BootstrapNode, Options};
use crate::enrolment::evidence::{self, Attester};
use crate::etcd::offline;
use crate::net::Port;
use crate::state::{
    Configuration, Directory, Disk, Envelope, Error, EtcdNote, Identity, Permit, Roster, Seal,
    Sealed, SealedFile, Storage, Vault, Way,
};

/// How long an image has to boot after its recovery.
const NEXT_BOOT: Duration = Duration::from_hours(24);

/// A stopped node's state directory, locked, and the key to recover it with.
pub struct Recovery {
    options: Options,
    disk: Disk,
    secrets: Secrets,
    ca_pin: Option<CaPin>,
}

enum Secrets {
    RecoveryKey(RecoveryKey),
    /// What is inside the envelope, which `ctl` has opened.
    Envelope(Zeroizing<Vec<u8>>),
    /// For a backup that is already open.
    None,
}

/// How to begin a restored cluster.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct NewEpoch {
    /// `None` means the one after the highest that the data, or any node that answers, has seen.
    pub number: Option<u64>,
    /// Go on although the cluster still answers, or this member's data was found wrong.
    pub force: bool,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recovered {
    pub node_id: NodeId,
    /// There if the node is now a restored cluster's sole member.
    pub restored: Option<Restored>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Restored {
    pub epoch: u64,
    /// The records that it began with.
    pub from: Summary,
}

impl Recovery {
    /// Of the options, those for the state directory, the data device, the TPM, etcd, the name and the endpoints count.
    pub fn new(options: Options, key: RecoveryKey) -> Result<Self, Error> {
        Ok(Self {
            disk: Disk::open(&options)?,
            options,
            secrets: Secrets::RecoveryKey(key),
            ca_pin: None,
        })
    }

    /// Has [`Self::from_backup`] refuse a backup unless its CA is this one, or has replaced it.
    pub fn with_ca_pin(self, ca_pin: Option<CaPin>) -> Self {
        Self { ca_pin, ..self }
    }

    /// Seals the envelope's secrets to this machine's TPM as it is now. A worker needs a curator for
    /// this, since the secrets count only once they have opened the vault.
    pub async fn reseal(&self) -> anyhow::Result<Recovered> {
        self.disk.layout().check_no_restore()?;
        self.with_storage(async |storage, _| {
            self.disk.layout().check_no_restore()?;
            storage.reseal(|_| {}).await?;
            Ok(Recovered { node_id: storage.configuration().identity.node_id, restored: None })
        })
        .await
    }

    /// Reseals this member, and makes it the whole consensus, with the records that it has.
    pub async fn sole_member(&self, epoch: NewEpoch) -> anyhow::Result<Recovered> {
        let layout = self.disk.layout();
        let [_, (marker, _)] = layout.restore_markers();
        if !marker.exists() {
            layout.check_no_restore()?;
        }
        let not_a_member = "this node is no consensus member; run this command on a member, or restore a backup with --from";
        let roster = self.envelope()?.configuration.roster.context(not_a_member)?;
        self.with_storage(async |storage, own_key| {
            Box::pin(self.become_sole_member(storage, own_key, &roster, epoch)).await
        })
        .await
    }

    async fn become_sole_member(
        &self,
        storage: Storage,
        own_key: ClusterUnlockKey,
        roster: &Roster,
        epoch: NewEpoch,
    ) -> anyhow::Result<Recovered> {
        let layout = self.disk.layout();
        let [_, (marker, _)] = layout.restore_markers();
        // On a volume, a marker shows only now that it is open.
        let is_resumed = marker.exists();
        if !is_resumed {
            layout.check_no_restore()?;
        }
        let seen = Directory::read(layout)?.epoch.max(roster.epoch);
        ensure!(
            is_resumed || seen == roster.epoch || epoch.number.is_some(),
            "this member's data is from epoch {}, and the cluster has since been restored to epoch {seen}; \
             start the member normally, or give a higher --epoch to go back to this data",
            roster.epoch
        );
        ensure!(
            is_resumed || epoch.force || EtcdNote::read(layout)?.fault.is_none(),
            "this member's copy of the store was found to be stale, or to differ from the other members' copies; recover \
             another member, or a backup with --from. If this copy is the best that is left, add --force"
        );
        let backup = if is_resumed {
            Backup::load(&marker, self.key().unwrap_or(&storage.marker_key()))?
        } else {
            let dumped = offline::dump(&self.options, &storage).await;
            dumped.context(
                "cannot read this member's records; recover another member, or a backup with --from",
            )?
        };
        if let Some(path) = backup.summary().damaged_records.first().filter(|_| !is_resumed) {
            ensure!(
                epoch.force,
                "the record {} is damaged in this member's data, and would be lost; recover another member, \
                 or a backup with --from. To continue without the damaged records, add --force",
                hearth_model::printable(path)
            );
        }
        let member = SoleMember::Survivor(storage.configuration().identity.node_id);
        // A try that was interrupted may have written its own epoch, which no one else has seen.
        let seen = if is_resumed { seen.saturating_sub(1) } else { seen };
        let epoch = survey::choose_epoch(&backup, seen, epoch).await?;
        Restore { recovery: self, marker, backup, epoch, member, storage, own_key }.run().await
    }

    /// Makes this blank machine a new node, and the sole member of the cluster in a backup.
    pub async fn from_backup(&self, file: &Path, epoch: NewEpoch) -> anyhow::Result<Recovered> {
        self.check_blank()?;
        self.restore_if_signed(Backup::load(file, self.key()?)?, &file.display().to_string(), epoch)
            .await
    }

    /// Likewise, for a file that has been downloaded. `name` is for messages.
    pub async fn from_backup_bytes(
        &self,
        name: &str,
        file: &[u8],
        epoch: NewEpoch,
    ) -> anyhow::Result<Recovered> {
        self.check_blank()?;
        let backup = Backup::open(file, self.key()?)
            .with_context(|| format!("cannot use the backup {name}"))?;
        self.restore_if_signed(backup, name, epoch).await
    }

    fn check_blank(&self) -> anyhow::Result<()> {
        let layout = self.disk.layout();
        let [(marker, _), _] = layout.restore_markers();
        ensure!(
            self.disk.device.is_some() || !layout.image_mark().exists(),
            "this is an image's state partition; name its data partition with --data-device"
        );
        if !marker.exists()
            && let Some(sign) =
                layout.sign_of_life()?.or(Some(layout.sealed()).filter(|path| path.exists()))
        {
            anyhow::bail!(
                "a backup is restored only into an empty state directory, and {} exists; choose another --state-dir, \
                 or wipe this directory with `hearthd reset`",
                sign.display()
            );
        }
        Ok(())
    }

    async fn restore_if_signed(
        &self,
        backup: Backup,
        name: &str,
        epoch: NewEpoch,
    ) -> anyhow::Result<Recovered> {
        let checked = self.ca_pin.map(|pin| backup.summary().signer.require(pin)).transpose();
        checked.with_context(|| format!("cannot use the backup {name}"))?;
        self.restore(backup, epoch).await
    }

    /// The machine must be blank.
    async fn restore(&self, backup: Backup, epoch: NewEpoch) -> anyhow::Result<Recovered> {
        let layout = self.disk.layout();
        let [(marker, _), _] = layout.restore_markers();
        if let Some(device) = &self.disk.device {
            device.check_fit().await?;
        }
        let (summary, epoch) = (backup.summary(), survey::choose_epoch(&backup, 0, epoch).await?);
        // The cluster's minimum for storage is not applied: it must not stand between an owner and a restore.
        let node = BootstrapNode::generate(
            summary.config.tpm.usage(self.options.tpm.find().is_some())?,
            Default::default(),
        );
        let identity = Identity {
            node_id: node.join_key.public().node_id(),
            cluster_id: summary.cluster_id,
            domain: summary.config.domain.clone(),
            ca_bundle: summary.ca_bundle.clone(),
            anchor: None,
        };
        let mode = summary.config.storage.usage(self.disk.device.is_some());
        let (mode, way) = (mode.unwrap_or(StorageMode::Secrets), Way::Register { token: None });
        let configuration = Configuration {
            recovery_key: Some(summary.recovery_key.clone()),
            intent: None,
            ..Configuration::with_intent(identity, node.clone(), mode, way)
        };
        let address = Port::new(&self.options, None).advertised(self.options.listen);
        let first = node.to_first_node(self.options.name_to_enrol(), address, mode);
        let member = SoleMember::New(Box::new(first));
        let seal = self.seal(configuration, &summary.config.pcrs).await?;
        let (own_key, vault) = (
            node.cluster_unlock_key,
            Vault { node_key: node.private_key, certificate: None, store: None },
        );
        let storage = Storage::assume(&seal, &own_key, vault)?;
        let outcome = Box::pin(async {
            Storage::mount(&seal, &own_key, true).await?;
            Restore { recovery: self, marker, backup, epoch, member, storage, own_key }.run().await
        })
        .await;
        // Until there is an envelope, this process alone has the volume's key.
        if let Some(volume) = seal.volume()?.filter(|_| !layout.envelope().exists()) {
            let wiped = volume.device.wipe(Some(volume.node), &volume.mount_point).await;
            return outcome.and_then(|recovered| wiped.map(|_| recovered));
        }
        closing(&seal, outcome).await
    }

    fn key(&self) -> anyhow::Result<&RecoveryKey> {
        match &self.secrets {
            Secrets::RecoveryKey(key) => Ok(key),
            _ => anyhow::bail!("the recovery key is not on this machine"),
        }
    }

    fn envelope(&self) -> anyhow::Result<Envelope> {
        match &self.secrets {
            Secrets::Envelope(plain) => Ok(Envelope::parse(self.disk.layout(), plain)?),
            _ => Envelope::read(self.disk.layout(), self.key()?),
        }
    }

    /// Seals to the TPM as it is now. A rescue system's boot state is not the image's, so an image that is
    /// recovered from there may come up once under another.
    async fn seal(&self, configuration: Configuration, pcrs: &Pcrs) -> anyhow::Result<Seal> {
        let pcrs = self.options.pcrs(pcrs);
        let mut sealed = Sealed::protect(configuration, &self.options.tpm, &pcrs).await?;
        if let Some((tpm, pcrs)) = self.options.tpm.find().zip(sealed.pcrs())
            && self.disk.layout().image_mark().exists()
            && !self.options.is_image
        {
            sealed.bind(sealed.rebind(tpm, &pcrs, true).await?);
            let expires = Timestamp::now().checked_add(NEXT_BOOT)?;
            sealed.configuration.permit = Some(Permit { id: Permit::RECOVERY, expires });
            tracing::info!("boot the image within 24h; the node seals itself to that boot state");
        }
        Ok(Seal::new(&self.disk, sealed))
    }

    /// Opens storage with the envelope's secrets, which are sealed afresh but not yet written.
    async fn with_storage(
        &self,
        work: impl AsyncFnOnce(Storage, ClusterUnlockKey) -> anyhow::Result<Recovered>,
    ) -> anyhow::Result<Recovered> {
        let layout = self.disk.layout();
        let Envelope { configuration, cluster_unlock_key, pcrs } = self.envelope()?;
        Storage::check(&self.disk, &configuration).await?;
        let keys = match cluster_unlock_key {
            Some(key) => vec![key],
            None => self
                .join(&configuration)
                .await
                .context("a worker's unlock key is with the cluster")?,
        };
        let pcrs = pcrs
            .or_else(|| SealedFile::read(layout).ok()??.pcrs())
            .unwrap_or(ClusterConfig::default().pcrs);
        let seal = self.seal(configuration, &pcrs).await?;
        let outcome = async {
            let storage = Storage::open_with_any(&seal, &keys).await?;
            work(storage.clone(), storage.unlock_key()).await
        };
        closing(&seal, outcome.await).await
    }

    async fn join(&self, configuration: &Configuration) -> anyhow::Result<Vec<ClusterUnlockKey>> {
        crate::state::use_proxy(&self.disk.layout().load_network());
        let directory = Directory::read(self.disk.layout())?;
        let trust = configuration.identity.trust();
        let mut target = directory.target(&self.options, trust, &[], &configuration.endpoints);
        target.credential = Some(Credential::self_signed(&configuration.join_key)?);
        target.timeout = evidence::CALL_TIMEOUT;
        Ok(Attester::of(configuration, &self.options).join(&Client::new(target), false).await?.0)
    }
}

async fn closing<T>(seal: &Seal, outcome: anyhow::Result<T>) -> anyhow::Result<T> {
    let closed = seal.close_volume().await;
    outcome.and_then(|value| closed.map(|()| value))
}
