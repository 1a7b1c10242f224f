//! The sealed configuration: what a node needs before its storage is open.

use anyhow::{Context as _, anyhow, ensure};
use hearth_model::{
    Address, ClusterId, Domain, Labels, NodeId, Pcrs, StorageMode, Ticket, TpmUsage,
};
use hearth_pki::{
    Bytes, CaBundle, ClusterUnlockKey, NodeUnlockKey, PrivateKey, RecoveryPublicKey, SecretKey,
};
use serde::{Deserialize, Serialize};

use super::frame::{self, Format};
use super::{FileError, Layout, Roster};
use crate::tpm::{SealedKey, SealedTo, Tpm};
use crate::{BootstrapCluster, TpmSource};

const BOUND_TO: &[u8] = b"hearth sealed configuration";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Configuration {
    #[serde(flatten)]
    pub identity: Identity,
    pub join_key: PrivateKey,
    pub node_unlock_key: NodeUnlockKey,
    pub storage: StorageMode,
    pub tpm_usage: TpmUsage,
    /// The TPM's P-256 endorsement key, as a `TPMT_PUBLIC`.
    pub endorsement_key: Option<Bytes>,
    /// Whom the recovery envelope is for. A node that registers learns it when it commits.
    pub recovery_key: Option<RecoveryPublicKey>,
    /// The addresses that the node was first given.
    pub endpoints: Vec<Address>,
    /// Only on a member.
    pub roster: Option<Roster>,
    /// Only until enrolment is finished.
    pub intent: Option<Intent>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub node_id: NodeId,
    pub cluster_id: ClusterId,
    pub domain: Domain,
    /// Empty on a first node until it has made the CA.
    pub ca_bundle: CaBundle,
}

/// An enrolment that has begun, with all that is needed to finish it after a crash.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Intent {
    pub node_key: PrivateKey,
    pub cluster_unlock_key: ClusterUnlockKey,
    pub labels: Labels,
    pub way: Way,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Way {
    Bootstrap(Box<BootstrapCluster>),
    Register { token: Option<Ticket> },
}

/// The file as it lies on disk.
#[derive(Serialize, Deserialize)]
pub(crate) struct SealedFile {
    header: Header,
    body: Body,
}

/// In the clear, and not to be trusted: it serves to say why unsealing failed.
#[derive(Serialize, Deserialize)]
struct Header {
    #[serde(flatten)]
    identity: Identity,
    tpm: Option<SealedTo>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Body {
    Plain(Box<Configuration>),
    Sealed { key: SealedKey, ciphertext: Bytes },
}

impl Format for SealedFile {
    const KIND: &str = "sealed";
    const VERSION: u32 = 1;
}

/// An open configuration, which remembers how it was protected and is always written back that way.
///
/// The TPM's key is kept for that. Sealing afresh would bind the node to the PCRs as they are at that
/// moment, which need not be what they are at boot.
#[derive(Clone)]
pub(crate) struct Sealed {
    pub configuration: Configuration,
    seal: Option<(SealedTo, SealedKey, SecretKey)>,
}

impl SealedFile {
    pub fn read(layout: &Layout) -> Result<Option<Self>, FileError> {
        frame::read(&layout.sealed())
    }

    /// `None` only on a blank machine.
    pub fn find(layout: &Layout) -> anyhow::Result<Option<Self>> {
        layout.check_no_restore()?;
        match Self::read(layout)? {
            None if let Some(sign) = layout.sign_of_life()? => anyhow::bail!(
                "the sealed configuration {} is missing, yet {} is there, so this is no first boot; put the \
             file back, or make it again with `hearthd recover`, or wipe the node with `hearthd reset`; \
             if that is not Hearth's, move it away",
                layout.sealed().display(),
                sign.display()
            ),
            file => Ok(file),
        }
    }

    pub fn node_id(&self) -> NodeId {
        self.header.identity.node_id
    }

    pub fn pcrs(&self) -> Option<Pcrs> {
        self.header.tpm.as_ref()?.pcrs()
    }

    pub async fn open(self, layout: &Layout, source: &TpmSource) -> anyhow::Result<Sealed> {
        let damaged = |why| FileError::Damaged { path: layout.sealed(), why };
        let (sealed_key, ciphertext) = match self.body {
            Body::Plain(configuration) => return Ok(Sealed::plain(*configuration)),
            Body::Sealed { key, ciphertext } => (key, ciphertext),
        };
        let to = self.header.tpm.ok_or_else(|| damaged("its header names no TPM"))?;
        let tpm = source.find().ok_or_else(|| {
            anyhow!("this node is sealed to a TPM, and its TPM is missing (--tpm is {source}); give it its TPM back")
        })?;
        let key = tpm.unseal(&to, &sealed_key).await?;
        let json =
            key.decrypt(&ciphertext.0, BOUND_TO).map_err(|_| damaged("it does not decrypt"))?;
        Ok(Sealed {
            configuration: frame::from_json(&layout.sealed(), &json)?,
            seal: Some((to, sealed_key, key)),
        })
    }
}

impl Sealed {
    pub fn plain(configuration: Configuration) -> Self {
        Self { configuration, seal: None }
    }

    /// Protects a configuration as its `tpm_usage` says. Nothing is written.
    pub async fn protect(
        mut configuration: Configuration,
        source: &TpmSource,
        pcrs: &Pcrs,
    ) -> anyhow::Result<Self> {
        match (configuration.tpm_usage, source.find()) {
            (TpmUsage::NotPresent, _) | (TpmUsage::PresentButUnused, None) => {
                Ok(Self::plain(configuration))
            }
            (TpmUsage::PresentButUnused, Some(tpm)) => {
                Ok(tpm.probe().await.map(|()| Self::plain(configuration))?)
            }
            (_, None) => {
                Err(anyhow!("this node must be sealed to a TPM, and has none (--tpm is {source})"))
            }
            (_, Some(tpm)) => {
                // An endorsement hierarchy with a password does not stop sealing.
                let endorsement_key = tpm.endorsement_key().await;
                configuration.endorsement_key =
                    endorsement_key.inspect_err(|error| tracing::debug!("{error}")).ok();
                Self::to_tpm(configuration, tpm, pcrs).await
            }
        }
    }

    pub fn pcrs(&self) -> Option<Pcrs> {
        self.seal.as_ref()?.0.pcrs()
    }

    async fn to_tpm(configuration: Configuration, tpm: &Tpm, pcrs: &Pcrs) -> anyhow::Result<Self> {
        let key = SecretKey::generate();
        let (to, sealed_key) = tpm.seal(&key, pcrs).await?;
        // Found out now, this costs nothing; found out at the next boot, it costs the node.
        let unsealed = tpm
            .unseal(&to, &sealed_key)
            .await
            .context("the TPM does not give back what it has just sealed")?;
        ensure!(unsealed == key, "the TPM gave back another key than the one that it sealed");
        Ok(Self { configuration, seal: Some((to, sealed_key, key)) })
    }

    pub fn write(&self, layout: &Layout) -> Result<(), hearth_files::Error> {
        let body = match &self.seal {
            None => Body::Plain(Box::new(self.configuration.clone())),
            Some((_, sealed_key, key)) => Body::Sealed {
                key: sealed_key.clone(),
                ciphertext: Bytes(key.encrypt(&frame::to_json(&self.configuration), BOUND_TO)),
            },
        };
        let header = Header {
            identity: self.configuration.identity.clone(),
            tpm: self.seal.as_ref().map(|(to, ..)| to.clone()),
        };
        hearth_files::create_dir(&layout.boot())?;
        frame::write(&layout.sealed(), &SealedFile { header, body })
    }
}
