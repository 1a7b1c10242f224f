//! A service's private key, of either type.

use hearth_model::Invalid;
use hearth_model::service::KeyType;
use hearth_pki::{P256Key, PrivateKey};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ServiceKey {
    Ed25519(PrivateKey),
    P256(P256Key),
}

impl ServiceKey {
    /// The `former` key if it has this type, so that a renewal replaces one file.
    pub fn of_type(key_type: KeyType, former: Option<&Self>) -> Result<Self, Invalid> {
        Ok(match (key_type == KeyType::P256, former) {
            (true, Some(same @ Self::P256(_))) | (false, Some(same @ Self::Ed25519(_))) => {
                same.clone()
            }
            (true, _) => Self::P256(P256Key::generate()?),
            (false, _) => Self::Ed25519(PrivateKey::generate()),
        })
    }

    pub fn public(&self) -> Result<Vec<u8>, Invalid> {
        match self {
            Self::Ed25519(key) => Ok(key.public().as_bytes().into()),
            Self::P256(key) => key.public(),
        }
    }

    pub fn to_pem(&self) -> Zeroizing<String> {
        match self {
            Self::Ed25519(key) => key.to_pem(),
            Self::P256(key) => key.to_pem(),
        }
    }
}
