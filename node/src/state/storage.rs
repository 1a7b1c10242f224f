//! A node's open storage: the vault, and the writes that finish an enrolment.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{bail, ensure};
use hearth_curator::StoreKeys;
use hearth_pki::{Bytes, Certificate, ClusterUnlockKey, PrivateKey, RecoveryKey, SecretKey};
use serde::{Deserialize, Serialize};

use super::disk_key::{KeyVersion, OpenKeys};
use super::frame::{self, Format};
use super::private::{self, Private};
use super::roster::first;
use super::{Configuration, Disk, Layout, LogFiles, Seal, Sealed, locked};

const BOUND_TO: &[u8] = b"hearth vault";

/// The vault or the volume is there, and the key is not its own.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct WrongKey(pub String);

/// The secrets that need both unlock keys.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Vault {
    pub node_key: PrivateKey,
    pub certificate: Option<Certificate>,
    /// Only on a member.
    pub store: Option<StoreAccess>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoreAccess {
    pub keys: StoreKeys,
    /// Set after etcd has first answered, and before it votes on any record. Until then its data
    /// holds nothing of its own and may be half made; from then on it is never made anew.
    pub created: bool,
    /// Which membership etcd's data is from: its epoch, and the roster generation that began it.
    #[serde(default = "first")]
    pub epoch: u64,
    #[serde(default = "first")]
    pub since: u64,
}

impl StoreAccess {
    /// For a cluster that is yet to be made.
    pub fn generate() -> Self {
        Self { keys: StoreKeys::generate(), created: false, epoch: first(), since: first() }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct VaultFile {
    ciphertext: Bytes,
}

impl Format for VaultFile {
    const KIND: &str = "vault";
    const VERSION: u32 = 1;
}

/// What is in memory changes only after the same change is on disk.
#[derive(Clone)]
pub(crate) struct Storage(Arc<Open>);

struct Open {
    seal: Seal,
    keys: OpenKeys,
    vault_key: SecretKey,

    vault: Mutex<Vault>,
}

impl Storage {
    /// Checks, without the keys, that there is a vault to open.
    pub async fn check(disk: &Disk, configuration: &Configuration) -> anyhow::Result<()> {
        let plain = |layout: &Layout| read_vault(layout)?.map(drop).ok_or(missing_vault(layout));
        match disk.volume(configuration)? {
            Some(volume) => volume.check().await,
            None => disk.with(plain).await,
        }
    }

    /// Opens the volume, if the node has one. With `may_make`, a blank device becomes it.
    pub async fn mount(seal: &Seal, key: &ClusterUnlockKey, may_make: bool) -> anyhow::Result<()> {
        let Some(volume) = seal.volume()? else { return Ok(()) };
        let key = volume_key(&seal.configuration(), key)?;
        if may_make {
            volume.make(&key).await?;
        }
        volume.open(&key).await
    }

    /// Opens the volume and the vault. If there is none, and no other data either, `first` becomes it.
    pub async fn open(
        seal: &Seal,
        key: &ClusterUnlockKey,
        first: Option<Vault>,
    ) -> anyhow::Result<Self> {
        Self::mount(seal, key, first.is_some()).await?;
        let own_key = vault_key(&disk_key(&seal.configuration(), key)?);
        let open = move |layout: &Layout| match (read_vault(layout)?, first) {
            (Some(file), _) => {
                let Ok(json) = own_key.decrypt(&file.ciphertext.0, BOUND_TO) else {
                    bail!(WrongKey(format!(
                        "{} does not open with this node's keys; it may belong to another node",
                        layout.vault().display()
                    )));
                };
                Ok(frame::from_json(&layout.vault(), &json)?)
            }
            (None, Some(vault)) if layout.data_entries()?.is_empty() => {
                layout.files.create_dir(&layout.data())?;
                write_vault(layout, &own_key, &vault)?;
                Ok(vault)
            }
            (None, _) => Err(missing_vault(layout)),
        };
        Self::assume(seal, key, seal.disk.with(open).await?)
    }

    /// As [`Self::open`], with the first of these keys that works. The error is that of the first key.
    pub async fn open_with_any(seal: &Seal, keys: &[ClusterUnlockKey]) -> anyhow::Result<Self> {
        let (configuration, mut first_error) = (seal.configuration(), None);
        for key in keys.iter().filter(|key| configuration.disk_key(key).is_some()) {
            match Self::open(seal, key, None).await {
                Ok(storage) => return Ok(storage),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        let error = match first_error {
            None => replaced_key(&configuration),
            // Before its first rotation, only the storage can show that a key is not the node's.
            Some(error) if configuration.wrapped_key.is_none() && error.is::<WrongKey>() => error,
            Some(error) => return Err(error),
        };
        const KEPT: usize = ClusterUnlockKey::MAX_EARLIER;
        // With a full list, the key that opens this disk may have made way for later ones.
        ensure!(
            keys.len() <= KEPT,
            "{error:#}. Or else this disk is an old copy, from before the {KEPT} earlier unlock keys that the cluster keeps"
        );
        Err(error)
    }

    /// Storage with this vault, whatever is on disk. The first change writes it.
    pub fn assume(seal: &Seal, key: &ClusterUnlockKey, vault: Vault) -> anyhow::Result<Self> {
        let disk_key = disk_key(&seal.configuration(), key)?;
        let vault_key = vault_key(&disk_key);
        let keys =
            OpenKeys { disk_key, opened_with: key.clone(), node_key: vault.node_key.clone() };
        Ok(Self(Arc::new(Open { seal: seal.clone(), keys, vault_key, vault: Mutex::new(vault) })))
    }

    /// The latest cluster unlock key, which the cluster may not have yet.
    pub fn unlock_key(&self) -> ClusterUnlockKey {
        self.configuration().latest_unlock_key(&self.0.keys)
    }

    /// Makes a new one. Every key that opens the node now still does.
    pub async fn add_unlock_key(&self, version: KeyVersion) -> anyhow::Result<()> {
        let keys = self.0.keys.clone();
        self.reseal(move |configuration| configuration.add_unlock_key(&keys, version)).await
    }

    /// On a member. Its keys also open the later ones that are in etcd.
    pub fn store(&self) -> Option<StoreAccess> {
        let Vault { node_key, store, .. } = self.vault();
        store.map(|store| StoreAccess { keys: store.keys.with_node_key(node_key), ..store })
    }

    pub fn seal(&self) -> &Seal {
        &self.0.seal
    }

    pub fn disk(&self) -> &Disk {
        &self.0.seal.disk
    }

    pub fn configuration(&self) -> Configuration {
        self.0.seal.configuration()
    }

    /// On an image, this opens a restore's marker too. So the recovery key need not come to the machine.
    pub fn marker_key(&self) -> RecoveryKey {
        RecoveryKey::from_secret(&self.0.vault_key.derive("hearth restore marker"))
    }

    pub fn vault(&self) -> Vault {
        locked(&self.0.vault).clone()
    }

    pub async fn change_vault(
        &self,
        change: impl FnOnce(&mut Vault) + Send + 'static,
    ) -> Result<(), hearth_files::Error> {
        let this = self.clone();
        let write = move |layout: &Layout| {
            let mut vault = this.vault();
            change(&mut vault);
            write_vault(layout, &this.0.vault_key, &vault)?;
            *locked(&this.0.vault) = vault;
            Ok(())
        };
        self.0.seal.disk.with(write).await
    }

    /// Reads a file that opens as the vault does.
    pub async fn read_private<T: Private>(&self, path: PathBuf) -> anyhow::Result<Option<T>> {
        let key = self.private_key();
        Ok(self.disk().with(move |layout| private::read(layout, &path, &key)).await?)
    }

    pub async fn write_private<T: Private>(&self, path: PathBuf, value: T) -> anyhow::Result<()> {
        let key = self.private_key();
        Ok(self.disk().with(move |layout| private::write(layout, &path, &key, &value)).await?)
    }

    pub fn log_files(&self) -> LogFiles {
        let layout = self.disk().layout();
        LogFiles {
            dir: layout.logs(),
            vault: layout.vault(),
            key: self.0.vault_key.derive("hearth log"),
        }
    }

    fn private_key(&self) -> SecretKey {
        self.0.vault_key.derive("hearth private file")
    }

    pub async fn save_certificate(
        &self,
        certificate: Certificate,
    ) -> Result<(), hearth_files::Error> {
        if self.vault().certificate.as_ref() == Some(&certificate) {
            return Ok(());
        }
        self.change_vault(|vault| vault.certificate = Some(certificate)).await
    }

    pub async fn reseal(
        &self,
        change: impl FnOnce(&mut Configuration) + Send + 'static,
    ) -> anyhow::Result<()> {
        self.change_seal(|sealed| change(&mut sealed.configuration)).await
    }

    pub async fn change_seal(
        &self,
        change: impl FnOnce(&mut Sealed) + Send + 'static,
    ) -> anyhow::Result<()> {
        self.0.seal.change(Some(self.0.keys.clone()), change).await
    }

    /// Replaces the intent by the lasting configuration.
    pub async fn finish_enrolment(
        &self,
        complete: impl FnOnce(&mut Configuration) + Send + 'static,
    ) -> anyhow::Result<()> {
        self.reseal(|configuration| {
            configuration.intent = None;
            complete(configuration);
        })
        .await
    }

    /// As [`Seal::repair`], and for the vault too.
    pub fn repair(&self, layout: &Layout) -> anyhow::Result<Vec<PathBuf>> {
        let mut wrong = self.0.seal.repair(layout, &self.0.keys)?;
        let (vault, key) = (self.vault(), &self.0.vault_key);
        let found = read_vault(layout).ok().flatten().and_then(|file| {
            let json = key.decrypt(&file.ciphertext.0, BOUND_TO).ok()?;
            frame::from_json::<Vault>(&layout.vault(), &json).ok()
        });
        if found.is_none_or(|found| frame::to_json(&found) != frame::to_json(&vault)) {
            write_vault(layout, key, &vault)?;
            wrong.push(layout.vault());
        }
        Ok(wrong)
    }
}

fn disk_key(configuration: &Configuration, key: &ClusterUnlockKey) -> anyhow::Result<SecretKey> {
    configuration.disk_key(key).ok_or_else(|| replaced_key(configuration))
}

fn replaced_key(configuration: &Configuration) -> anyhow::Error {
    let epoch = configuration.wrapped_key.as_ref().map_or(1, |wrapped| wrapped.version.epoch);
    anyhow::anyhow!(
        "the cluster has only an unlock key that this node has replaced in epoch {epoch}, so its records are older than \
         the node; see the runbook \"The nodes do not come back to a restored cluster\""
    )
}

fn vault_key(disk_key: &SecretKey) -> SecretKey {
    disk_key.derive("hearth vault")
}

pub(super) fn volume_key(
    configuration: &Configuration,
    key: &ClusterUnlockKey,
) -> anyhow::Result<SecretKey> {
    Ok(disk_key(configuration, key)?.derive("hearth volume"))
}

fn read_vault(layout: &Layout) -> Result<Option<VaultFile>, super::FileError> {
    frame::read(layout, &layout.vault())
}

fn write_vault(layout: &Layout, key: &SecretKey, vault: &Vault) -> Result<(), hearth_files::Error> {
    frame::write(
        layout,
        &layout.vault(),
        &VaultFile { ciphertext: Bytes(key.encrypt(&frame::to_json(vault), BOUND_TO)) },
    )
}

fn missing_vault(layout: &Layout) -> anyhow::Error {
    anyhow::anyhow!(
        "{} is missing; mount the data disk, or restore the file",
        layout.vault().display()
    )
}
