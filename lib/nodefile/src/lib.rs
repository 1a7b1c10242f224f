//! The node file: the TOML that tells a blank machine to bootstrap a cluster or to register with one.
//!
//! Also the other files that people carry about: [`Host`] records, an [`Invitation`], a [`ServiceFile`], a
//! [`Document`] and the recovery key.
//!
//! Each is read as people save it. An error gives the line, the cause and what to do, and never repeats
//! a secret.

mod declared;
mod document;
mod error;
mod hosts;
mod install;
mod invitation;
mod keys;
mod network;
mod read;
mod recovery_key;
mod service;
mod service_text;
mod sources;
mod value;
mod write;

use std::collections::BTreeSet;

pub use declared::{Document, Located, NodeSpec, SCHEMA, Settings, Shown, Spec};
pub use error::Error;
use hearth_model::{Address, CaPin, ClusterConfig, Labels, Role, Ticket, TokenTerms};
use hearth_pki::{ClaimSecret, PublicKey, RecoveryPublicKey};
pub use hosts::Host;
pub use install::Install;
pub use invitation::Invitation;
pub use network::{Addressing, BondMode, Device, Interface, Network, Route};
pub use recovery_key::load_recovery_key;
pub use service::ServiceFile;
pub use sources::{Sources, load_age_keys, load_text};

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeFile {
    pub labels: Labels,
    pub way: Way,
    /// A daemon uses only its proxy.
    pub network: Option<Network>,
    /// Only an installer uses it.
    pub install: Option<Install>,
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
    /// The first node's, besides `consensus`.
    pub roles: BTreeSet<Role>,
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
        Self { labels, way, network: None, install: None }
    }
}

impl Bootstrap {
    pub fn new(
        owner_key: PublicKey,
        recovery_key: RecoveryPublicKey,
        claim_secret: ClaimSecret,
        cluster: ClusterConfig,
    ) -> Self {
        Self { owner_key, recovery_key, claim_secret, cluster, roles: BTreeSet::new() }
    }
}

impl Register {
    pub fn new(endpoints: Vec<Address>, ca_pins: Vec<CaPin>, token: Option<Ticket>) -> Self {
        Self { endpoints, ca_pins, token, policy: None }
    }
}
