//! What an image keeps outside its seal, so that its owner can recover it while it is locked or blank.

use hearth_pki::{PrivateKey, RecoveryPublicKey};
use serde::{Deserialize, Serialize};

use super::frame::{self, Format};
use super::{FileError, Layout};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RecoveryAccess {
    /// The key that a caller must prove. It follows the sealed configuration's.
    pub recovery_key: RecoveryPublicKey,
    /// Tells this machine from an impostor, if it has no TPM.
    pub machine_key: PrivateKey,
    /// A restore has begun on the blank machine, and the node has not run since. So the next restore may wipe it.
    pub is_restoring: bool,
}

impl Format for RecoveryAccess {
    const KIND: &str = "recovery-access";
    const VERSION: u32 = 1;
}

impl RecoveryAccess {
    pub fn read(layout: &Layout) -> Result<Option<Self>, FileError> {
        frame::read(layout, &layout.recovery_access())
    }

    /// Makes the file name this key. `None` leaves `is_restoring` as it is. A damaged file is replaced.
    pub fn save(
        layout: &Layout,
        recovery_key: RecoveryPublicKey,
        is_restoring: Option<bool>,
    ) -> Result<(), FileError> {
        let old = match Self::read(layout) {
            Err(FileError::Damaged { .. }) => None,
            old => old?,
        };
        let new = Self {
            recovery_key,
            machine_key: (old.as_ref())
                .map_or_else(PrivateKey::generate, |old| old.machine_key.clone()),
            is_restoring: is_restoring.unwrap_or(old.as_ref().is_some_and(|old| old.is_restoring)),
        };
        if old.as_ref() != Some(&new) {
            layout.files.create_dir(&layout.boot())?;
            frame::write(layout, &layout.recovery_access(), &new)?;
        }
        Ok(())
    }
}
