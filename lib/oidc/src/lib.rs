//! OpenID Connect, as far as a curator and `ctl` share it: reaching a provider, and verifying its ID tokens.
//!
//! The flows that get a token are in `ctl`, so a node does not carry them. No error here quotes a token.

mod discovery;
mod https;
mod keys;
mod token;
mod verifier;

pub use discovery::Discovery;
pub use https::{HttpClient, check_ca};
pub use token::{Identity, MAX_TOKEN_BYTES};
pub use verifier::Verifier;
