//! A node's open storage: the vault, and the writes that finish an enrolment.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context as _, bail};
use hearth_curator::StoreKeys;
use hearth_pki::{Bytes, Certificate, ClusterUnlockKey, PrivateKey, SecretKey};
use serde::{Deserialize, Serialize};

use super::frame::{self, Format};
use super::{Configuration, Disk, Layout, Sealed};

const BOUND_TO: &[u8] = b"hearth vault";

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
    /// Set after etcd has first elected itself, and before any record is written. Until then its data
    /// holds nothing and may be half made; from then on it is never made anew.
    pub created: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct VaultFile {
    ciphertext: Bytes,
}

impl Format for VaultFile {
    const KIND: &str = "vault";
    const VERSION: u32 = 1;
}

/// What the recovery key opens.
#[derive(Serialize, Deserialize)]
pub(super) struct Envelope {
    pub configuration: Configuration,
    /// A member's own. A worker's is with the cluster only.
    pub cluster_unlock_key: Option<ClusterUnlockKey>,
}

impl Format for Envelope {
    const KIND: &str = "recovery";
    const VERSION: u32 = 1;
}

/// What is in memory changes only after the same change is on disk.
#[derive(Clone)]
pub(crate) struct Storage(Arc<Open>);

struct Open {
    disk: Disk,
    cluster_unlock_key: ClusterUnlockKey,
    vault_key: SecretKey,
    sealed: Mutex<Sealed>,
    vault: Mutex<Vault>,
}

impl Storage {
    /// Checks, without the keys, that there is a vault to open.
    pub fn check(layout: &Layout) -> anyhow::Result<()> {
        read_vault(layout)?.map(drop).ok_or_else(|| missing_vault(layout))
    }

    /// Opens the vault. If there is none, and no other data either, `first` becomes it.
    pub async fn open(
        disk: &Disk,
        sealed: &Sealed,
        key: &ClusterUnlockKey,
        first: Option<Vault>,
    ) -> anyhow::Result<Self> {
        let vault_key = sealed.configuration.node_unlock_key.disk_key(key).derive("hearth vault");
        let own_key = vault_key.clone();
        let open = move |layout: &Layout| match (read_vault(layout)?, first) {
            (Some(file), _) => {
                let Ok(json) = own_key.decrypt(&file.ciphertext.0, BOUND_TO) else {
                    bail!(
                        "{} does not open with this node's keys; is it another node's?",
                        layout.vault().display()
                    );
                };
                Ok(frame::from_json(&layout.vault(), &json)?)
            }
            (None, Some(vault)) if layout.data_entries()?.is_empty() => {
                hearth_files::create_dir(&layout.data())?;
                write_vault(layout, &own_key, &vault)?;
                Ok(vault)
            }
            (None, _) => Err(missing_vault(layout)),
        };
        let vault = Mutex::new(disk.with(open).await?);
        let sealed = Mutex::new(sealed.clone());
        Ok(Self(Arc::new(Open {
            disk: disk.clone(),
            cluster_unlock_key: key.clone(),
            vault_key,
            sealed,
            vault,
        })))
    }

    pub fn sealed(&self) -> Sealed {
        lock(&self.0.sealed).clone()
    }

    pub fn configuration(&self) -> Configuration {
        self.sealed().configuration
    }

    pub fn vault(&self) -> Vault {
        lock(&self.0.vault).clone()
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
            *lock(&this.0.vault) = vault;
            Ok(())
        };
        self.0.disk.with(write).await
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

    /// Replaces the intent by the lasting configuration: first in the envelope, then in the sealed file.
    pub async fn finish_enrolment(
        &self,
        complete: impl FnOnce(&mut Configuration) + Send + 'static,
    ) -> anyhow::Result<()> {
        let this = self.clone();
        let write = move |layout: &Layout| {
            let mut sealed = this.sealed();
            sealed.configuration.intent = None;
            complete(&mut sealed.configuration);
            this.write_envelope(layout, &sealed.configuration)?;
            sealed.write(layout)?;
            *lock(&this.0.sealed) = sealed;
            Ok(())
        };
        self.0.disk.with(write).await
    }

    /// Writes the envelope again if it has gone.
    pub fn restore_envelope(&self, layout: &Layout) -> anyhow::Result<()> {
        if hearth_files::read(&layout.envelope())?.is_none() {
            self.write_envelope(layout, &self.configuration())?;
        }
        Ok(())
    }

    fn write_envelope(&self, layout: &Layout, configuration: &Configuration) -> anyhow::Result<()> {
        let recipient =
            configuration.recovery_key.as_ref().context("the node has no recovery key")?;
        let cluster_unlock_key =
            configuration.roster.is_some().then(|| self.0.cluster_unlock_key.clone());
        let envelope =
            frame::encode(&Envelope { configuration: configuration.clone(), cluster_unlock_key });
        Ok(hearth_files::replace(&layout.envelope(), &recipient.encrypt(&envelope)?)?)
    }
}

fn read_vault(layout: &Layout) -> Result<Option<VaultFile>, super::FileError> {
    frame::read(&layout.vault())
}

fn write_vault(layout: &Layout, key: &SecretKey, vault: &Vault) -> Result<(), hearth_files::Error> {
    frame::write(
        &layout.vault(),
        &VaultFile { ciphertext: Bytes(key.encrypt(&frame::to_json(vault), BOUND_TO)) },
    )
}

fn missing_vault(layout: &Layout) -> anyhow::Error {
    anyhow::anyhow!(
        "{} is missing; mount the data disk, or put the file back",
        layout.vault().display()
    )
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
