//! The configuration, sealed to the TPM.

mod updates;

use anyhow::{Context as _, anyhow, ensure};
use hearth_attest::{PcrValue, PcrValues};
use hearth_model::{NodeId, Pcrs, TpmUsage, format_time};
use hearth_pki::{Bytes, SecretKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use updates::UpdateSeals;

use super::frame::{self, Format};
use super::{Configuration, FileError, Identity, Layout, Permit};
use crate::tpm::TpmSource;
use crate::tpm::{SealedKey, SealedTo, Tpm, TpmError};

const BOUND_TO: &[u8] = b"hearth sealed configuration";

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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    envelope_sha256: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_wrapped_key: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Body {
    Plain(Box<Configuration>),
    Sealed {
        key: SealedKey,
        ciphertext: Bytes,
        /// The same key for any boot state, while there is a permit.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        spare: Option<SealedKey>,
        #[serde(default, skip_serializing_if = "UpdateSeals::is_empty")]
        updates: UpdateSeals,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        wider: Option<Box<WiderSeal>>,
    },
}

impl Format for SealedFile {
    const KIND: &str = "sealed";
    const VERSION: u32 = 2;

    fn version(&self) -> u32 {
        if self.header.has_wrapped_key { 2 } else { 1 }
    }
}

/// An open configuration, which remembers how it was protected and is always written back that way.
///
/// The TPM's key is kept for that. Sealing afresh would bind the node to the PCRs as they are at that
/// moment, which need not be what they are at boot.
#[derive(Clone)]
pub(crate) struct Sealed {
    pub configuration: Configuration,
    binding: Option<Binding>,
    /// If it has been sealed to a new boot state in memory only. That is written once storage has opened.
    pub provisional: Option<Provisional>,
    /// Of the envelope that was written with it. The node cannot open that, and can check only this.
    pub(super) envelope_sha256: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Binding {
    key: SecretKey,
    to: SealedTo,
    sealed_key: SealedKey,
    spare: Option<SealedKey>,
    updates: UpdateSeals,
    wider: Option<Box<WiderSeal>>,
}

/// The same key, for several values of PCR 4. It is beside the node's own seal, so that a release that drops it loses nothing.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WiderSeal {
    to: SealedTo,
    key: SealedKey,
}

impl Binding {
    /// It goes when the node's own seal is for another state.
    fn wider(&self) -> Option<&WiderSeal> {
        self.wider.as_deref().filter(|wider| wider.to.in_state(wider.to.pcrs.clone()) == self.to)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Provisional {
    OnPermit,
    Rescued,
}

impl SealedFile {
    pub fn read(layout: &Layout) -> Result<Option<Self>, FileError> {
        frame::read(layout, &layout.sealed())
    }

    /// `None` only on a blank machine.
    pub fn find(layout: &Layout) -> anyhow::Result<Option<Self>> {
        layout.check_no_restore()?;
        match Self::read(layout)? {
            None if let Some(sign) = layout.sign_of_life()? => anyhow::bail!(
                "the sealed configuration {} is missing, but {} exists, so this is not a first boot; restore the \
                 missing file, or make it again with `hearthd recover`, or wipe the node with `hearthd reset`. If \
                 what exists is not Hearth's, move it away",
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

    /// What a locked node has to go by.
    pub fn header(&self) -> (&Identity, Option<&SealedTo>) {
        (&self.header.identity, self.header.tpm.as_ref())
    }

    pub async fn open(&self, layout: &Layout, source: &TpmSource) -> anyhow::Result<Sealed> {
        let damaged = |why| FileError::Damaged { path: layout.sealed(), why };
        let envelope_sha256 = self.header.envelope_sha256.clone();
        let (sealed_key, ciphertext, spare, mut updates, wider) = match &self.body {
            Body::Plain(configuration) => {
                return Ok(Sealed { envelope_sha256, ..Sealed::plain(*configuration.clone()) });
            }
            Body::Sealed { key, ciphertext, spare, updates, wider } => {
                (key.clone(), ciphertext, spare.clone(), updates.clone(), wider.clone())
            }
        };
        let to = self.header.tpm.clone().ok_or_else(|| damaged("its header names no TPM"))?;
        let tpm = source.find().ok_or_else(|| {
        anyhow!("this node is sealed to a TPM, and its TPM is missing (--tpm is {source}); make the same TPM available again")
    })?;
        let mut unsealed = tpm.unseal(&to, &sealed_key).await;
        if matches!(unsealed, Err(TpmError::PcrsChanged(_)))
            && let Some(key) = updates.unseal(tpm).await?
        {
            unsealed = Ok(key);
        }
        if let (Err(TpmError::PcrsChanged(_)), Some(wider)) = (&unsealed, &wider) {
            unsealed = tpm.unseal(&wider.to, &wider.key).await.or(unsealed);
        }
        let (key, change) = match (unsealed, &spare) {
            (Err(change @ TpmError::PcrsChanged(_)), Some(spare)) => {
                match tpm.unseal(&to.in_any_state(), spare).await {
                    Ok(key) => (key, Some(change)),
                    // The owner can unlock a node only for the change.
                    Err(error) => {
                        return Err(anyhow::Error::from(change)
                            .context(format!("its permit to reseal fails ({error})")));
                    }
                }
            }
            (key, _) => (key?, None),
        };
        let json =
            key.decrypt(&ciphertext.0, BOUND_TO).map_err(|_| damaged("it does not decrypt"))?;
        let configuration: Configuration = frame::from_json(&layout.sealed(), &json)?;
        match (change, configuration.permit) {
            (None, _) => Ok(Sealed {
                configuration,
                binding: Some(Binding { key, to, sealed_key, spare, updates, wider }),
                provisional: None,
                envelope_sha256,
            }),
            (Some(_), Some(permit)) if permit.expires > Timestamp::now() => {
                let pcrs = to.pcrs().ok_or_else(|| damaged("its header names no PCRs"))?;
                let sealed = Sealed::to_tpm(configuration, tpm, &pcrs).await?;
                let provisional = match permit.id {
                    Permit::RECOVERY => Provisional::Rescued,
                    _ => Provisional::OnPermit,
                };
                Ok(Sealed { provisional: Some(provisional), ..sealed })
            }
            (Some(change), permit) => {
                let time = permit
                    .map(|permit| format!(" at {}", format_time(permit.expires)))
                    .unwrap_or_default();
                Err(anyhow::Error::from(change)
                    .context(format!("its permit to reseal expired{time}")))
            }
        }
    }
}

impl Sealed {
    pub fn plain(configuration: Configuration) -> Self {
        Self { configuration, binding: None, provisional: None, envelope_sha256: None }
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
                // Without it, the node could never be unlocked remotely.
                configuration.endorsement_key = Some(tpm.endorsement_key().await?);
                Self::to_tpm(configuration, tpm, pcrs).await
            }
        }
    }

    pub fn pcrs(&self) -> Option<Pcrs> {
        self.binding.as_ref()?.to.pcrs()
    }

    pub fn pcr_values(&self) -> PcrValues {
        self.binding.as_ref().map(|binding| binding.to.pcrs.clone()).unwrap_or_default()
    }

    /// Its binding as it would be to these PCRs, and with or without a spare. Nothing is written.
    pub async fn rebind(&self, tpm: &Tpm, pcrs: &Pcrs, has_spare: bool) -> anyhow::Result<Binding> {
        let mut binding = self.binding.clone().context("this node is not sealed to a TPM")?;
        if binding.to.pcrs().as_ref() != Some(pcrs) {
            // A PCR that it is sealed to already keeps its value from boot, whatever has extended it since.
            let now = tpm.read(pcrs).await?;
            let widen = |old: &SealedTo| {
                PcrValues(
                    now.0
                        .iter()
                        .map(|(index, now)| (*index, *old.pcrs.0.get(index).unwrap_or(now)))
                        .collect(),
                )
            };
            let values = widen(&binding.to);
            (binding.to, binding.sealed_key) =
                seal(tpm, &binding.key, binding.to.in_state(values.clone()), values == now).await?;
            for other in &mut binding.updates.others {
                (other.to, other.key) =
                    seal(tpm, &binding.key, binding.to.in_state(widen(&other.to)), false).await?;
            }
        }
        binding.spare = match binding.spare.filter(|_| has_spare) {
            None if has_spare => {
                Some(seal(tpm, &binding.key, binding.to.in_any_state(), true).await?.1)
            }
            spare => spare,
        };
        Ok(binding)
    }

    pub fn bind(&mut self, binding: Binding) {
        self.binding = Some(binding);
    }

    /// A seal for its own boot state, with any of these values of PCR 4. `None` if it has that already.
    pub async fn for_any_of(
        &self,
        tpm: &Tpm,
        loader_values: Vec<PcrValue>,
    ) -> anyhow::Result<Option<WiderSeal>> {
        let is_missing = |binding: &&Binding| {
            binding.wider().is_none_or(|wider| wider.to.loader_values != loader_values)
        };
        let Some(binding) = self.binding.as_ref().filter(is_missing) else { return Ok(None) };
        let mut to = binding.to.clone();
        to.loader_values = loader_values;
        let (to, key) = seal(tpm, &binding.key, to, false).await?;
        Ok(Some(WiderSeal { to, key }))
    }

    pub fn widen(&mut self, wider: WiderSeal) {
        if let Some(binding) = &mut self.binding {
            binding.wider = Some(wider.into());
        }
    }

    /// This uses up a permit.
    async fn to_tpm(
        mut configuration: Configuration,
        tpm: &Tpm,
        pcrs: &Pcrs,
    ) -> anyhow::Result<Self> {
        let key = SecretKey::generate();
        let (to, sealed_key) = tpm.seal(&key, &tpm.read(pcrs).await?).await?;
        check(tpm, &key, &to, &sealed_key).await?;
        configuration.spent_permit =
            configuration.permit.take().map_or(configuration.spent_permit, |permit| permit.id);
        Ok(Self {
            configuration,
            binding: Some(Binding {
                key,
                to,
                sealed_key,
                spare: None,
                updates: Default::default(),
                wider: None,
            }),
            provisional: None,
            envelope_sha256: None,
        })
    }

    pub fn write(&self, layout: &Layout) -> Result<(), hearth_files::Error> {
        layout.files.create_dir(&layout.boot())?;
        frame::write(layout, &layout.sealed(), &self.to_file())
    }

    /// Whether the next boot would read just this.
    pub(super) fn is_on_disk(&self, layout: &Layout) -> bool {
        let Ok(Some(found)) = SealedFile::read(layout) else { return false };
        let mut wanted = self.to_file();
        // No two encryptions are alike, so the one on disk is compared by what it opens to.
        if let (Body::Sealed { ciphertext: theirs, .. }, Body::Sealed { ciphertext, .. }) =
            (&found.body, &mut wanted.body)
            && let Some(binding) = &self.binding
            && let Ok(json) = binding.key.decrypt(&theirs.0, BOUND_TO)
            && let Ok(configuration) = frame::from_json::<Configuration>(&layout.sealed(), &json)
            && frame::to_json(&configuration) == frame::to_json(&self.configuration)
        {
            ciphertext.clone_from(theirs);
        }
        frame::to_json(&found) == frame::to_json(&wanted)
    }

    fn to_file(&self) -> SealedFile {
        let body = match &self.binding {
            None => Body::Plain(Box::new(self.configuration.clone())),
            Some(binding @ Binding { key, sealed_key, spare, updates, .. }) => Body::Sealed {
                wider: binding.wider().cloned().map(Box::new),
                key: sealed_key.clone(),
                ciphertext: Bytes(key.encrypt(&frame::to_json(&self.configuration), BOUND_TO)),
                spare: spare.clone(),
                updates: updates.clone(),
            },
        };
        let header = Header {
            identity: self.configuration.identity.clone(),
            tpm: self.binding.as_ref().map(|binding| binding.to.clone()),
            envelope_sha256: self.envelope_sha256.clone(),
            has_wrapped_key: self.configuration.wrapped_key.is_some(),
        };
        SealedFile { header, body }
    }
}

/// Seals a key that is sealed already once more.
async fn seal(
    tpm: &Tpm,
    key: &SecretKey,
    to: SealedTo,
    can_check: bool,
) -> anyhow::Result<(SealedTo, SealedKey)> {
    let sealed_key = tpm.seal_again(key, &to).await?;
    if can_check {
        check(tpm, key, &to, &sealed_key).await?;
    }
    Ok((to, sealed_key))
}

/// Found out now, a fault costs nothing; found out at the next boot, it costs the node.
async fn check(
    tpm: &Tpm,
    key: &SecretKey,
    to: &SealedTo,
    sealed_key: &SealedKey,
) -> anyhow::Result<()> {
    let unsealed = tpm.unseal(to, sealed_key).await;
    let unsealed = unsealed.map_err(|error| {
        anyhow!("the TPM cannot unseal the key that it has just sealed: {error}")
    })?;
    ensure!(unsealed == *key, "the TPM unsealed a different key from the key that it sealed");
    Ok(())
}
