//! The open configuration of a running node, and the recovery envelope that follows it.

use std::path::PathBuf;

use anyhow::Context as _;
use hearth_model::{Pcrs, StorageMode};
use hearth_pki::{ClusterUnlockKey, RecoveryKey, sha256_hex};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::disk_key::OpenKeys;
use super::frame::{self, Format};
use super::volume::Volume;
use super::{Configuration, Disk, Layout, Sealed};

/// What is in memory changes only after the same change is on disk.
#[derive(Clone)]
pub(crate) struct Seal {
    pub disk: Disk,
    sealed: watch::Sender<Sealed>,
}

/// What the recovery key opens.
#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope {
    pub configuration: Configuration,
    /// A member's own. A worker's is with the cluster only.
    pub cluster_unlock_key: Option<ClusterUnlockKey>,
    /// Those that the node is sealed to.
    pub pcrs: Option<Pcrs>,
}

impl Format for Envelope {
    const KIND: &str = "recovery";
    const VERSION: u32 = 2;

    fn version(&self) -> u32 {
        if self.configuration.wrapped_key.is_some() { 2 } else { 1 }
    }
}

impl Seal {
    pub fn new(disk: &Disk, sealed: Sealed) -> Self {
        Self { disk: disk.clone(), sealed: watch::Sender::new(sealed) }
    }

    pub fn configuration(&self) -> Configuration {
        self.sealed.borrow().configuration.clone()
    }

    pub fn sealed(&self) -> Sealed {
        self.sealed.borrow().clone()
    }

    /// `None` if `data/` is a plain directory.
    pub fn volume(&self) -> anyhow::Result<Option<Volume>> {
        self.disk.volume(&self.sealed.borrow().configuration)
    }

    /// Closes the volume, if there is one and it is open.
    pub async fn close_volume(&self) -> anyhow::Result<()> {
        match self.volume() {
            Ok(Some(volume)) => volume.close().await,
            _ => Ok(()),
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<Sealed> {
        self.sealed.subscribe()
    }

    /// Writes the envelope, and then the sealed file. A node that stays a member gives its `open` keys.
    pub(super) async fn change(
        &self,
        open: Option<OpenKeys>,
        change: impl FnOnce(&mut Sealed) + Send + 'static,
    ) -> anyhow::Result<()> {
        let current = self.sealed.clone();
        let write = move |layout: &Layout| {
            let mut sealed = current.borrow().clone();
            let recovery_key = sealed.configuration.recovery_key.clone();
            change(&mut sealed);
            sealed.provisional = None;
            if let Some(open) =
                open.as_ref().filter(|_| sealed.configuration.recovery_key != recovery_key)
            {
                sealed.configuration.wrap_for_restore(open);
            }
            write_envelope(layout, &mut sealed, open.as_ref())?;
            sealed.write(layout)?;
            current.send_replace(sealed);
            Ok(())
        };
        self.disk.with(write).await
    }

    /// Writes the envelope and the sealed file again unless they are as in memory. Returns those that
    /// were wrong. It must be called in the disk's turn.
    pub(super) fn repair(&self, layout: &Layout, open: &OpenKeys) -> anyhow::Result<Vec<PathBuf>> {
        let mut sealed = self.sealed();
        let mut wrong = Vec::from_iter((!sealed.is_on_disk(layout)).then(|| layout.sealed()));
        let found = layout.files.read(&layout.envelope()).ok().flatten();
        let found = found.map(|contents| sha256_hex(&contents));
        // An enrolment writes its first envelope as its last step.
        let is_due = sealed.configuration.intent.is_none()
            && (found.is_none() || found != sealed.envelope_sha256);
        if is_due {
            // An earlier release has noted no hash, and its envelope may well be good.
            if found.is_none() || sealed.envelope_sha256.is_some() {
                wrong.push(layout.envelope());
            }
            write_envelope(layout, &mut sealed, Some(open))?;
        }
        if is_due || !wrong.is_empty() {
            sealed.write(layout)?;
            self.sealed.send_replace(sealed);
        }
        Ok(wrong)
    }
}

impl Disk {
    /// The volume of the node that has this configuration, unless its `data/` is a plain directory.
    pub fn volume(&self, configuration: &Configuration) -> anyhow::Result<Option<Volume>> {
        let (node, mode) = (configuration.identity.node_id, configuration.storage);
        if mode == StorageMode::Secrets {
            return Ok(None);
        }
        let device = self.device.clone().with_context(|| {
            format!(
                "this node's storage is {mode}; name the device of its volume with --data-device"
            )
        })?;
        Ok(Some(Volume { device, node, mode, mount_point: self.layout().data() }))
    }
}

impl Envelope {
    pub fn read(layout: &Layout, key: &RecoveryKey) -> anyhow::Result<Self> {
        let path = layout.envelope();
        let file = layout.files.read(&path)?.with_context(|| {
            format!("there is no recovery envelope at {}; check --state-dir, or restore a backup with --from", path.display())
        })?;
        let plain =
            key.decrypt(&file).with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self::parse(layout, &plain)?)
    }

    /// Reads what is inside the file.
    pub fn parse(layout: &Layout, plain: &[u8]) -> Result<Self, super::FileError> {
        frame::decode(&layout.envelope(), plain)
    }
}

/// Notes its hash in `sealed`, which is to be written next.
fn write_envelope(
    layout: &Layout,
    sealed: &mut Sealed,
    open: Option<&OpenKeys>,
) -> anyhow::Result<()> {
    let configuration = sealed.configuration.clone();
    let recipient = configuration.recovery_key.clone().context("the node has no recovery key")?;
    let cluster_unlock_key = open
        .filter(|_| configuration.roster.is_some())
        .map(|open| configuration.latest_unlock_key(open));
    let envelope =
        frame::encode(&Envelope { configuration, cluster_unlock_key, pcrs: sealed.pcrs() });
    let file = recipient.encrypt(&envelope)?;
    sealed.envelope_sha256 = Some(sha256_hex(&file));
    layout.files.create_dir(&layout.boot())?;
    Ok(layout.files.replace(&layout.envelope(), &file)?)
}
