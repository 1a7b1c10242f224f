//! The verifier's side of TPM 2.0 attestation. It needs no TPM and no libtss2.
//!
//! Everything here reads what a stranger may have sent. No parser recurses, or allocates by a length
//! that it has read. Only the SHA-256 bank of PCRs is known.

pub mod boot;
mod certificate;
mod changes;
mod credential;
mod der;
pub mod event_log;
mod key;
mod pcrs;
mod quote;
mod reader;

pub use certificate::VendorCertificate;
pub use changes::{Boot, BootChanges};
pub use credential::{Credential, Parcel, activation_answer};
pub use event_log::EventLog;
pub use key::{AttestationKey, EkHash, EndorsementKey};
pub use pcrs::{PcrValue, PcrValues};
pub use quote::{Nonce, Quote};

/// What the trust list calls a CA, by its certificate in DER.
pub fn ca_trust_id(der: &[u8]) -> String {
    format!("ca-{:.16}", hearth_pki::sha256_hex(der))
}
