//! Showing that one holds a secret, without sending or storing it.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::{constant_time, hmac};
use data_encoding::HEXLOWER;
use hearth_model::{Invalid, Token};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::bytes::{self, random, sha256};
use crate::{CaBundle, PrivateKey, PublicKey};

/// The `tls-exporter` value of RFC 9266: the same at both ends of one TLS connection, and at no other.
/// A proof bound to it is of no use to someone in the middle.
#[derive(Clone, Copy)]
pub struct ChannelBinding(pub(crate) [u8; 32]);

impl ChannelBinding {
    pub fn of<Data>(connection: &rustls::ConnectionCommon<Data>) -> Result<Self, rustls::Error> {
        connection.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", Some(&[])).map(Self)
    }

    /// Shows that this connection's client holds `key` as well as the key of its certificate.
    pub fn prove_key(&self, key: &PrivateKey) -> Vec<u8> {
        key.signature(&self.key_statement())
    }

    pub fn verify_key(&self, key: &PublicKey, proof: &[u8]) -> bool {
        key.verifies(&self.key_statement(), proof)
    }

    /// Shows that this connection's server holds `key`. The caller cannot pass it off as a proof of its own.
    pub fn prove_server_key(&self, key: &PrivateKey) -> Vec<u8> {
        key.signature(&self.server_key_statement())
    }

    pub fn verify_server_key(&self, key: &PublicKey, proof: &[u8]) -> bool {
        key.verifies(&self.server_key_statement(), proof)
    }

    /// SHA-256 of the purpose, a zero byte, this value and the data.
    pub fn digest(&self, purpose: &str, data: &[u8]) -> [u8; 32] {
        sha256(&Zeroizing::new([purpose.as_bytes(), &[0], &self.0, data].concat()))
    }

    fn key_statement(&self) -> Vec<u8> {
        [b"hearth key proof\0", &self.0[..]].concat()
    }

    fn server_key_statement(&self) -> Vec<u8> {
        [b"hearth server key proof\0", &self.0[..]].concat()
    }
}

/// A name for a public key that a person can read from a screen: the first half of its SHA-256, in hex.
pub fn fingerprint(public_key: &[u8]) -> String {
    HEXLOWER.encode(&sha256(public_key)[..16])
}

/// Known only to the owner and to the cluster made from the owner's node file.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ClaimSecret(Zeroizing<String>);

impl ClaimSecret {
    pub fn generate() -> Self {
        Self(Zeroizing::new(HEXLOWER.encode(&random::<32>())))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Says: "the server on this connection knows the secret, and these are its CAs".
    pub fn prove(&self, binding: &ChannelBinding, cas: &CaBundle) -> Vec<u8> {
        let mut mac =
            hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, self.0.as_bytes()));
        mac.update(b"hearth claim proof\0");
        mac.update(&binding.0);
        cas.iter().for_each(|ca| mac.update(&sha256(ca.der())));
        mac.sign().as_ref().to_vec()
    }

    pub fn verify(&self, binding: &ChannelBinding, cas: &CaBundle, proof: &[u8]) -> bool {
        constant_time::verify_slices_are_equal(&self.prove(binding, cas), proof).is_ok()
    }
}

impl FromStr for ClaimSecret {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut text = Zeroizing::new(text.trim().to_owned());
        if !(16..=256).contains(&text.len()) || !text.bytes().all(|c| c.is_ascii_graphic()) {
            return Err(Invalid::new(
                "a claim secret is 16 to 256 ASCII characters with no spaces; use the one that `ctl init` made",
            ));
        }
        if text.bytes().all(|c| c.is_ascii_hexdigit()) {
            text.make_ascii_lowercase();
        }
        Ok(Self(text))
    }
}

impl fmt::Debug for ClaimSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClaimSecret(…)")
    }
}

/// All that the cluster keeps of a token. Its secret has 82 random bits, so a plain hash is enough.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TokenHash(#[serde(with = "bytes")] [u8; 32]);

impl TokenHash {
    pub fn of(token: &Token) -> Self {
        Self(sha256(token.expose().as_bytes()))
    }

    pub fn matches(&self, token: &Token) -> bool {
        constant_time::verify_slices_are_equal(&self.0, &Self::of(token).0).is_ok()
    }
}

pub fn generate_token() -> Token {
    // Drawing bytes until they are letters or digits favours none of them.
    let mut symbols = std::iter::repeat_with(random::<64>)
        .flatten()
        .filter(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
        .map(char::from);
    let mut text: Zeroizing<String> = Zeroizing::new(symbols.by_ref().take(6).collect());
    text.push('.');
    text.extend(symbols.take(16));
    text.parse().expect("the token is well formed")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Authority;

    #[test]
    fn a_claim_proof_holds_for_one_secret_connection_and_ca() {
        let bundle = || {
            CaBundle::from(Authority::generate(&Default::default()).unwrap().certificate().clone())
        };
        let (secret, here, cas) = (ClaimSecret::generate(), ChannelBinding([1; 32]), bundle());
        let proof = secret.prove(&here, &cas);
        assert!(secret.verify(&here, &cas, &proof));
        assert!(!secret.verify(&ChannelBinding([2; 32]), &cas, &proof));
        assert!(!secret.verify(&here, &bundle(), &proof));
        assert!(!ClaimSecret::generate().verify(&here, &cas, &proof));
        assert!(!secret.verify(&here, &cas, &[]));
    }

    #[test]
    fn a_servers_proof_holds_for_one_connection_and_is_not_a_clients() {
        let (key, here) = (PrivateKey::generate(), ChannelBinding([1; 32]));
        let proof = here.prove_server_key(&key);
        assert!(here.verify_server_key(&key.public(), &proof));
        assert!(!ChannelBinding([2; 32]).verify_server_key(&key.public(), &proof));
        assert!(!here.verify_key(&key.public(), &proof));
    }

    #[test]
    fn a_key_proof_holds_for_one_key_and_connection() {
        let (key, here) = (PrivateKey::generate(), ChannelBinding([1; 32]));
        let proof = here.prove_key(&key);
        assert!(here.verify_key(&key.public(), &proof));
        assert!(!ChannelBinding([2; 32]).verify_key(&key.public(), &proof));
        assert!(!here.verify_key(&PrivateKey::generate().public(), &proof));
    }
}
