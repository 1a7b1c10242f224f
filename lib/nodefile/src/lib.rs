//! The node file: the TOML that tells a blank machine to bootstrap a cluster or to register with one.
//!
//! Also the other files that people carry about: [`Host`] records, an [`Invitation`] and a [`ServiceFile`].
//!
//! Each is read as people save it. An error gives the line, the cause and what to do, and never repeats
//! a secret.

mod document;
mod hosts;
mod invitation;
mod network;
mod read;
mod service;
mod write;

use std::fmt;
use std::path::{Path, PathBuf};

use hearth_model::{Address, CaPin, ClusterConfig, Labels, Ticket, Token, TokenTerms};
use hearth_pki::{ClaimSecret, PublicKey, RecoveryPublicKey};
pub use hosts::Host;
pub use invitation::Invitation;
pub use network::Network;
pub use service::ServiceFile;

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeFile {
    pub labels: Labels,
    pub way: Way,
    /// Only an image uses it.
    pub network: Option<Network>,
}

/// How the machine gets into a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Way {
    Bootstrap(Bootstrap),
    Register(Register),
}

/// The `[bootstrap]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bootstrap {
    pub owner_key: PublicKey,
    pub recovery_key: RecoveryPublicKey,
    pub claim_secret: ClaimSecret,
    pub cluster: ClusterConfig,
}

/// The `[register]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Register {
    pub endpoints: Vec<Address>,
    pub ca_pins: Vec<CaPin>,
    /// A machine that has a Host needs none.
    pub token: Option<Ticket>,
    /// What the token was made with, for `ctl token refresh`. It grants nothing, and a node ignores it.
    pub policy: Option<TokenTerms>,
}

impl NodeFile {
    pub fn new(labels: Labels, way: Way) -> Self {
        Self { labels, way, network: None }
    }

    /// Reads a file of at most 1 MiB.
    pub fn load(path: &Path) -> Result<Self, Error> {
        load(path, "node file", Self::parse)
    }
}

fn load<T>(path: &Path, what: &str, parse: impl Fn(&[u8]) -> Result<T, Error>) -> Result<T, Error> {
    let unreadable = |message| Error { path: None, line: None, message };
    let contents = hearth_files::read(path)
        .map_err(|error| unreadable(error.to_string()))?
        .ok_or_else(|| unreadable(format!("there is no {what} at {}", path.display())))?;
    parse(&contents).map_err(|error| Error { path: Some(path.into()), ..error })
}

impl Bootstrap {
    pub fn new(
        owner_key: PublicKey,
        recovery_key: RecoveryPublicKey,
        claim_secret: ClaimSecret,
        cluster: ClusterConfig,
    ) -> Self {
        Self { owner_key, recovery_key, claim_secret, cluster }
    }
}

impl Register {
    pub fn new(endpoints: Vec<Address>, ca_pins: Vec<CaPin>, token: Option<Ticket>) -> Self {
        Self { endpoints, ca_pins, token, policy: None }
    }
}

/// In bytes. A message that repeats a huge value loses its middle, since the cause can be at either end.
const SHOWN_AT_EACH_END: usize = 1024;

/// Shown as `FILE:LINE: cause; suggestion`.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    path: Option<PathBuf>,
    line: Option<usize>,
    message: String,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.path, self.line) {
            (Some(path), Some(line)) => write!(f, "{}:{line}: ", path.display())?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (Some(path), None) => write!(f, "{}: ", path.display())?,
            (None, None) => {}
        }
        // A token that was pasted in the wrong place is quoted as a key or an address would be.
        let mut message = hearth_model::printable(&self.message);
        for start in 0..message.len() {
            if message.get(start..start + 23).is_some_and(|part| part.parse::<Token>().is_ok()) {
                message.replace_range(start + 7..start + 23, &"*".repeat(16));
            }
        }
        // Only now, or the cut could leave most of a token that no longer looks like one.
        if message.len() > 2 * SHOWN_AT_EACH_END {
            let head = message.floor_char_boundary(SHOWN_AT_EACH_END);
            let tail = message.ceil_char_boundary(message.len() - SHOWN_AT_EACH_END);
            message.replace_range(head..tail, "…");
        }
        f.write_str(&message)
    }
}
