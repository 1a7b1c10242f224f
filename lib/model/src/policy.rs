//! What a cluster asks of a node's hardware.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::text::named_enum;
use crate::{Reason, Refusal};

/// How long an offline policy may allow.
pub const OFFLINE_LIMITS: RangeInclusive<Duration> =
    Duration::from_secs(10)..=Duration::from_hours(365 * 24);

named_enum! {
    /// The cluster's wish about TPMs.
    TpmMode, "a TPM mode" {
        Required = "required",
        BestEffort = "best-effort",
        Disabled = "disabled",
    }
}

named_enum! {
    /// What a node does with its TPM.
    TpmUsage, "a TPM usage" {
        NotPresent = "not-present",
        PresentButUnused = "present-but-unused",
        PresentAndUsed = "present-and-used",
    }
}

named_enum! {
    /// How a node protects its data directory, weakest first.
    StorageMode, "a storage mode" {
        /// A plain directory in which the vault and the store are encrypted.
        Secrets = "secrets",
        /// A LUKS2 volume as well.
        Encrypted = "encrypted",
        /// With dm-integrity as well.
        Authenticated = "authenticated",
    }
}

named_enum! {
    /// What the cluster makes of a node's quote.
    AttestationMode, "an attestation mode" {
        Off = "off",
        /// A failure is shown and recorded.
        Report = "report",
        /// A node that fails gets no unlock key.
        Enforce = "enforce",
    }
}

impl TpmMode {
    /// The usage that this mode gives a machine.
    pub fn usage(self, tpm_present: bool) -> Result<TpmUsage, Refusal> {
        let usage = match (self, tpm_present) {
            (_, false) => TpmUsage::NotPresent,
            (Self::Disabled, true) => TpmUsage::PresentButUnused,
            (_, true) => TpmUsage::PresentAndUsed,
        };
        self.admits(usage).map(|()| usage)
    }

    /// Whether a new node with this usage may register.
    pub fn admits(self, usage: TpmUsage) -> Result<(), Refusal> {
        if self == Self::Required && usage != TpmUsage::PresentAndUsed {
            return Err(Refusal::new(
                Reason::PolicyForbids,
                "the cluster has tpm = \"required\", and this node uses no TPM; \
                 name one with --tpm, or set tpm to \"best-effort\"",
            ));
        }
        Ok(())
    }
}

impl StorageMode {
    /// The mode that this minimum gives a new node.
    pub fn usage(self, has_data_device: bool) -> Result<Self, Refusal> {
        let mode = if has_data_device { self.max(Self::Encrypted) } else { Self::Secrets };
        self.admits(mode).map(|()| mode)
    }

    /// Whether a new node with the mode `offered` meets this minimum.
    pub fn admits(self, offered: Self) -> Result<(), Refusal> {
        if offered < self {
            return Err(Refusal::new(
                Reason::PolicyForbids,
                format!(
                    "the cluster has storage = \"{self}\", and this node can give only \"{offered}\"; \
                     give the node a blank --data-device, or set storage to \"{offered}\" to admit the node"
                ),
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mode_and_hardware_give_the_usage() {
        assert_eq!(TpmMode::Required.usage(true), Ok(TpmUsage::PresentAndUsed));
        assert!(TpmMode::Required.usage(false).is_err());
        assert_eq!(TpmMode::BestEffort.usage(true), Ok(TpmUsage::PresentAndUsed));
        assert_eq!(TpmMode::BestEffort.usage(false), Ok(TpmUsage::NotPresent));
        assert_eq!(TpmMode::Disabled.usage(true), Ok(TpmUsage::PresentButUnused));
        assert_eq!(TpmMode::Disabled.usage(false), Ok(TpmUsage::NotPresent));
    }

    #[test]
    fn storage_is_a_minimum() {
        assert_eq!(StorageMode::Secrets.usage(false), Ok(StorageMode::Secrets));
        assert_eq!(StorageMode::Secrets.usage(true), Ok(StorageMode::Encrypted));
        assert_eq!(StorageMode::Authenticated.usage(true), Ok(StorageMode::Authenticated));
        assert!(StorageMode::Authenticated.usage(false).is_err());
        assert!(StorageMode::Encrypted.admits(StorageMode::Secrets).is_err());
        assert!(StorageMode::Encrypted.admits(StorageMode::Encrypted).is_ok());
        assert!(StorageMode::Encrypted.admits(StorageMode::Authenticated).is_ok());
    }
}
