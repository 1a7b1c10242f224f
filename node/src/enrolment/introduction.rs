//! `hearthd join-key`: gives this machine's identity, and makes the identity first on a blank machine.

use std::path::Path;

use hearth_model::CaPin;
use hearth_pki::PublicKey;

use crate::state::{JoinKeyFile, Layout, SealedFile};
use crate::tpm::TpmSource;

/// The public side of a machine's identity.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Introduction {
    pub join_key: PublicKey,
    /// Whether the key has just been made.
    pub is_new: bool,
    /// Whether it has begun to get into a cluster, and whether it has finished.
    pub is_bound: bool,
    pub is_enrolled: bool,
    /// Of that cluster. A first node has none until it has made the CA.
    pub ca_pins: Vec<CaPin>,
}

/// Gives the join key that a machine has. A blank one makes a key, which its first boot then uses.
/// The daemon may be running.
pub async fn introduce(state_dir: &Path, tpm: &TpmSource) -> anyhow::Result<Introduction> {
    let layout = Layout::new(state_dir);
    if let Some(file) = SealedFile::find(&layout)? {
        let configuration = file.open(&layout, tpm).await?.configuration;
        return Ok(Introduction {
            join_key: configuration.join_key.public(),
            is_new: false,
            is_bound: true,
            is_enrolled: configuration.intent.is_none(),
            ca_pins: configuration.identity.ca_bundle.pins(),
        });
    }
    let mut is_new = false;
    loop {
        if let Some(key) = JoinKeyFile::open(&layout, tpm).await? {
            return Ok(Introduction {
                join_key: key.public(),
                is_new,
                is_bound: false,
                is_enrolled: false,
                ca_pins: Vec::new(),
            });
        }
        JoinKeyFile::create(&layout, tpm).await?;
        is_new = true;
    }
}
