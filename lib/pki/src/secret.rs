//! Symmetric keys.

use std::fmt;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::{constant_time, hkdf};
use hearth_model::{ClusterId, Invalid};
use serde::{Deserialize, Serialize};
use zeroize::{ZeroizeOnDrop, Zeroizing};

use crate::bytes::{self, random, sha256};

/// 32 random bytes.
#[derive(Clone, Serialize, Deserialize, ZeroizeOnDrop)]
#[serde(transparent)]
pub struct SecretKey(#[serde(with = "bytes")] [u8; 32]);

/// The ciphertext was damaged, or is for another key or another place.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it does not decrypt with this key")]
pub struct Undecryptable;

impl SecretKey {
    pub fn generate() -> Self {
        Self(random())
    }

    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }

    /// A public name for the key.
    pub fn id(&self) -> [u8; 8] {
        let digest = sha256(self.derive("hearth key id").expose());
        std::array::from_fn(|index| digest[index])
    }

    /// A key for one purpose, by HKDF-SHA-256 with no salt.
    pub fn derive(&self, purpose: &str) -> Self {
        hkdf(&self.0, purpose)
    }

    /// A random nonce, then the AES-256-GCM ciphertext and tag. `bound_to` is needed to decrypt.
    pub fn encrypt(&self, plaintext: &[u8], bound_to: &[u8]) -> Vec<u8> {
        let nonce: [u8; NONCE_LEN] = random();
        let mut message = [&nonce, plaintext].concat();
        let tag = (self.cipher())
            .seal_in_place_separate_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::from(bound_to),
                &mut message[NONCE_LEN..],
            )
            .expect("GCM takes any message that fits in memory");
        message.extend_from_slice(tag.as_ref());
        message
    }

    pub fn decrypt(
        &self,
        message: &[u8],
        bound_to: &[u8],
    ) -> Result<Zeroizing<Vec<u8>>, Undecryptable> {
        let (nonce, ciphertext) = message.split_first_chunk().ok_or(Undecryptable)?;
        let mut plaintext = Zeroizing::new(ciphertext.to_vec());
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let opened = self.cipher().open_in_place(nonce, Aad::from(bound_to), &mut plaintext);
        let length = opened.map_err(|_| Undecryptable)?.len();
        plaintext.truncate(length);
        Ok(plaintext)
    }

    fn cipher(&self) -> LessSafeKey {
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &self.0).expect("the key has 32 bytes"))
    }
}

impl TryFrom<&[u8]> for SecretKey {
    type Error = Invalid;

    fn try_from(bytes: &[u8]) -> Result<Self, Invalid> {
        bytes.try_into().map(Self).map_err(|_| Invalid::new("a key has 32 bytes"))
    }
}

impl From<[u8; 32]> for SecretKey {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl PartialEq for SecretKey {
    fn eq(&self, other: &Self) -> bool {
        constant_time::verify_slices_are_equal(&self.0, &other.0).is_ok()
    }
}

impl Eq for SecretKey {}

impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretKey(…)")
    }
}

/// The half of a node's disk key that the node keeps, sealed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeUnlockKey(pub SecretKey);

/// The half of a node's disk key that the cluster keeps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ClusterUnlockKey(pub SecretKey);

impl ClusterUnlockKey {
    /// How many of a node's earlier keys the cluster keeps. A disk that is put back by more rotations stays shut.
    #[doc(hidden)]
    pub const MAX_EARLIER: usize = 12;
}

impl NodeUnlockKey {
    pub fn disk_key(&self, other_half: &ClusterUnlockKey) -> SecretKey {
        hkdf(&Zeroizing::new([self.0.0, other_half.0.0].concat()), "hearth disk key")
    }
}

/// The key of whoever keeps only an invitation. The hash that the cluster has of that does not give it.
pub fn invitation_key(secret: &hearth_model::Token) -> crate::PrivateKey {
    crate::PrivateKey::from_seed(hkdf(secret.expose().as_bytes(), "hearth invitation key").expose())
}

pub fn generate_cluster_id() -> ClusterId {
    ClusterId::from_bytes(random())
}

fn hkdf(material: &[u8], purpose: &str) -> SecretKey {
    let mut key = SecretKey([0; 32]);
    hkdf::Salt::new(hkdf::HKDF_SHA256, &[])
        .extract(material)
        .expand(&[purpose.as_bytes()], hkdf::HKDF_SHA256)
        .and_then(|output| output.fill(&mut key.0))
        .expect("HKDF gives one hash's length");
    key
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_opens_only_whole_with_its_key_in_its_place() {
        let key = SecretKey::generate();
        let message = key.encrypt(b"text", b"here");
        assert_eq!(**key.decrypt(&message, b"here").unwrap(), *b"text");
        assert!(key.decrypt(&message, b"there").is_err());
        assert!(SecretKey::generate().decrypt(&message, b"here").is_err());
        for cut in 0..message.len() {
            assert!(key.decrypt(&message[..cut], b"here").is_err());
        }
    }

    #[test]
    fn the_disk_key_needs_both_halves() {
        let disk_key = |node, cluster| {
            NodeUnlockKey(SecretKey([node; 32]))
                .disk_key(&ClusterUnlockKey(SecretKey([cluster; 32])))
        };
        assert_eq!(disk_key(1, 2), disk_key(1, 2));
        for other in [disk_key(1, 3), disk_key(3, 2), disk_key(2, 1)] {
            assert_ne!(disk_key(1, 2), other);
        }
    }
}
