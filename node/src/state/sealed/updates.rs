//! The further seals that an image has around an update: for the system that is to be tried, and the one before.
//!
//! Each has the same key as the node's own seal, under a policy for one boot state.

use anyhow::Context as _;
use hearth_attest::PcrValues;
use hearth_model::artifact::Digest;
use hearth_pki::SecretKey;
use serde::{Deserialize, Serialize};

use super::{Sealed, seal};
use crate::tpm::{SealedKey, SealedTo, Tpm, TpmError};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct UpdateSeals {
    /// The system that the node's own seal is for, if an update has brought that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    system: Option<Digest>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<OtherSeal>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OtherSeal {
    /// `None` for the former system, which is in the spare slot.
    system: Option<Digest>,
    pub(super) to: SealedTo,
    pub(super) key: SealedKey,
    #[serde(skip)]
    has_opened: bool,
}

impl UpdateSeals {
    pub fn is_empty(&self) -> bool {
        self.system.is_none() && self.others.is_empty()
    }

    /// `None` if none is for the present boot state.
    pub async fn unseal(&mut self, tpm: &Tpm) -> Result<Option<SecretKey>, TpmError> {
        for other in &mut self.others {
            match tpm.unseal(&other.to, &other.key).await {
                Err(TpmError::PcrsChanged(_)) => {}
                key => {
                    other.has_opened = key.is_ok();
                    return key.map(Some);
                }
            }
        }
        Ok(None)
    }
}

impl Sealed {
    /// Seals for a system in each of these boot states, the usual one first. Nothing is written.
    pub async fn seal_for(
        &self,
        tpm: &Tpm,
        system: Digest,
        states: &[PcrValues],
    ) -> anyhow::Result<Vec<OtherSeal>> {
        let (binding, mut seals) =
            (self.binding.as_ref().context("this node is not sealed to a TPM")?, Vec::new());
        for state in states {
            let (to, key) =
                seal(tpm, &binding.key, binding.to.in_state(state.clone()), false).await?;
            seals.push(OtherSeal { system: Some(system), to, key, has_opened: false });
        }
        Ok(seals)
    }

    pub fn add_seals(&mut self, seals: Vec<OtherSeal>) {
        if let Some(binding) = &mut self.binding {
            binding.updates.others.extend(seals);
        }
    }

    /// Makes a seal for the `running` system the node's own, and drops those for any other but the former system.
    /// That one goes when its slot is to be `overwritten`. Returns whether this is a change.
    pub fn prune_seals(&mut self, running: Digest, overwritten: bool) -> bool {
        let Some(binding) = &mut self.binding else { return false };
        let UpdateSeals { system, others } = &mut binding.updates;
        let before = (*system, others.len());
        // The former system is running again, as after the disk was written by hand.
        others
            .iter_mut()
            .filter(|other| other.has_opened)
            .for_each(|other| other.system = Some(running));
        if *system != Some(running)
            && let Some(new) = others.iter_mut().find(|other| other.system == Some(running))
        {
            std::mem::swap(&mut binding.to, &mut new.to);
            std::mem::swap(&mut binding.sealed_key, &mut new.key);
            (*system, new.system, new.has_opened) = (Some(running), None, false);
        }
        others.retain(|other| other.system.map_or(!overwritten, |system| system == running));
        (*system, others.len()) != before
    }
}
