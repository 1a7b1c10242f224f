//! Keys, certificates, TLS configuration and envelopes.
//!
//! Every key pair of Hearth's own is Ed25519, every cipher AES-256-GCM, and every hash SHA-256; envelopes are age.
//! No type that holds a secret shows it in `Debug` or has a `Display`.

#[doc(hidden)]
pub mod age_header;
mod authority;
mod bytes;
mod certificate;
pub mod jwt;
mod keys;
pub mod kubernetes;
mod p256;
mod proof;
mod recovery;
mod restore_key;
mod secret;
pub mod succession;
pub mod tls;
mod validity;

pub use authority::Authority;
pub use bytes::{Bytes, sha256, sha256_hex};
pub use certificate::{CaBundle, Certificate, Claims, Subject};
pub use keys::{PrivateKey, PublicKey};
pub use p256::{P256Authority, P256Key};
pub use proof::{ChannelBinding, ClaimSecret, TokenHash, fingerprint, generate_token};
pub use recovery::{AgeKeys, RecoveryChallenge, RecoveryKey, RecoveryPublicKey};
pub use restore_key::RestoreScope;
pub use secret::{
    ClusterUnlockKey, NodeUnlockKey, SecretKey, Undecryptable, generate_cluster_id, invitation_key,
};
pub use validity::Validity;
