//! Ed25519 key pairs.

use std::fmt;
use std::str::FromStr;

use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use hearth_model::{Invalid, NodeId};
use serde::{Deserialize, Serialize};
use ssh_key::public::{Ed25519PublicKey, KeyData};
use zeroize::Zeroizing;

use crate::SecretKey;
use crate::bytes::{self, random, sha256};

/// PKCS#8 v1 of RFC 8410, up to the seed. The crates write v2, which OpenSSL 3.0 cannot read.
const PKCS8_PREFIX: [u8; 16] = *b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// SubjectPublicKeyInfo of the same RFC, up to the key.
const SPKI_PREFIX: [u8; 12] = *b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

#[derive(Clone, PartialEq, Eq)]
pub struct PrivateKey(SigningKey);

impl PrivateKey {
    pub fn generate() -> Self {
        Self::from_seed(&Zeroizing::new(random()))
    }

    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(SigningKey::from_bytes(seed))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.verifying_key().to_bytes())
    }

    /// PKCS#8 in PEM, as OpenSSL reads it.
    pub fn to_pem(&self) -> Zeroizing<String> {
        Zeroizing::new(encode_pem("PRIVATE KEY", &self.to_pkcs8()))
    }

    /// Reads what OpenSSL or `ssh-keygen` writes for an Ed25519 key with no passphrase.
    pub fn from_pem(text: &[u8]) -> Result<Self, Invalid> {
        let key = match pem::parse(text) {
            Ok(block) if block.tag() == "OPENSSH PRIVATE KEY" => {
                ssh_key::PrivateKey::from_bytes(block.contents()).ok().and_then(|key| {
                    key.key_data().ed25519().map(|pair| Self::from_seed(&pair.private.to_bytes()))
                })
            }
            Ok(block) => (block.contents().strip_prefix(&PKCS8_PREFIX))
                .and_then(|seed| Self::try_from(seed).ok()),
            Err(_) => None,
        };
        key.ok_or_else(|| Invalid::new("not an Ed25519 private key in PEM, without a passphrase"))
    }

    pub(crate) fn to_pkcs8(&self) -> Zeroizing<Vec<u8>> {
        Zeroizing::new([&PKCS8_PREFIX[..], self.0.as_bytes()].concat())
    }

    /// The same key for X25519, converted as age and libsodium convert an SSH key.
    pub(crate) fn x25519_secret(&self) -> SecretKey {
        self.0.to_scalar_bytes().into()
    }

    pub(crate) fn signature(&self, message: &[u8]) -> Vec<u8> {
        self.0.sign(message).to_bytes().into()
    }
}

impl TryFrom<&[u8]> for PrivateKey {
    type Error = std::array::TryFromSliceError;

    fn try_from(seed: &[u8]) -> Result<Self, Self::Error> {
        seed.try_into().map(Self::from_seed)
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PrivateKey(for {})", self.public())
    }
}

impl Serialize for PrivateKey {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        bytes::serialize(self.0.as_bytes(), to)
    }
}

impl<'de> Deserialize<'de> for PrivateKey {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        bytes::deserialize(from)
    }
}

impl rcgen::PublicKeyData for PrivateKey {
    fn der_bytes(&self) -> &[u8] {
        AsRef::<VerifyingKey>::as_ref(&self.0).as_bytes()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}

impl rcgen::SigningKey for PrivateKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(self.signature(message))
    }
}

/// Shown and parsed as OpenSSH does it, `ssh-ed25519 AAAA…`; stored as base64 of its 32 bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PublicKey(#[serde(with = "bytes")] [u8; 32]);

impl PublicKey {
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// SubjectPublicKeyInfo in PEM, as OpenSSL and JWT libraries read it.
    pub fn to_pem(&self) -> String {
        encode_pem("PUBLIC KEY", &[&SPKI_PREFIX[..], &self.0].concat())
    }

    /// The id of the node that first registers with this as its join key.
    pub fn node_id(&self) -> NodeId {
        let digest = sha256(&[b"hearth node id\0", &self.0[..]].concat());
        NodeId::from_bytes(std::array::from_fn(|index| digest[index]))
    }

    /// As [`PrivateKey::x25519_secret`].
    pub(crate) fn x25519_point(&self) -> Result<[u8; 32], Invalid> {
        let key = VerifyingKey::from_bytes(&self.0);
        Ok(key.map_err(|_| Invalid::new("not an Ed25519 public key"))?.to_montgomery().to_bytes())
    }

    pub(crate) fn verifies(&self, message: &[u8], signature: &[u8]) -> bool {
        let key = VerifyingKey::from_bytes(&self.0);
        key.and_then(|key| key.verify_strict(message, &Signature::from_slice(signature)?)).is_ok()
    }
}

impl TryFrom<&[u8]> for PublicKey {
    type Error = Invalid;

    /// Refuses the weak keys for which anyone can sign.
    fn try_from(bytes: &[u8]) -> Result<Self, Invalid> {
        match VerifyingKey::try_from(bytes) {
            Ok(key) if !key.is_weak() => Ok(Self(key.to_bytes())),
            _ => Err(Invalid::new("not an Ed25519 public key")),
        }
    }
}

impl FromStr for PublicKey {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let key = ssh_key::PublicKey::from_openssh(text.trim()).ok();
        match key.as_ref().and_then(|key| key.key_data().ed25519()) {
            Some(key) => Self::try_from(&key.0[..]),
            None => {
                Err(Invalid::new("not an Ed25519 public key; write it as \"ssh-ed25519 AAAA…\""))
            }
        }
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = ssh_key::PublicKey::new(KeyData::Ed25519(Ed25519PublicKey(self.0)), "");
        f.write_str(&key.to_openssh().map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl rcgen::PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}

pub(crate) fn encode_pem(tag: &str, der: &[u8]) -> String {
    pem::encode_config(
        &pem::Pem::new(tag, der),
        pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_survive_their_text_forms() {
        let key = PrivateKey::generate();
        assert_eq!(PrivateKey::from_pem(key.to_pem().as_bytes()), Ok(key.clone()));
        assert_eq!(format!(" {} me@laptop\n", key.public()).parse(), Ok(key.public()));
    }

    #[test]
    fn the_key_for_which_anyone_can_sign_is_refused() {
        let mut identity = [0; 32];
        identity[0] = 1;
        assert!(PublicKey::try_from(&identity[..]).is_err());
    }
}
