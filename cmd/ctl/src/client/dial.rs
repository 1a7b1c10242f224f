//! The one place where `ctl` sets up a connection to a curator. `hearth_client` does the dialling.
//!
//! A [`Session`](super::Session) starts here. So do the commands that have no certificate yet, and prove a key.

use std::time::Duration;

use hearth_client::{Client, Connection, Target};
use hearth_model::{Address, Invalid, Refusal};
use hearth_pki::PrivateKey;
use hearth_pki::tls::{Credential, Trust};
use tonic::{Response, Status};

use super::context::Notes;
use super::globals::Globals;
use super::wait::retry;

/// A client for a cluster's curators. It connects at its first call.
pub struct Curators {
    pub client: Client,
    pub(super) timeout: Duration,
}

impl Curators {
    /// With a key, the client proves that key, and shows no certificate of the cluster.
    pub fn new(target: &Target, key: Option<&PrivateKey>) -> Result<Self, Invalid> {
        let mut target = target.clone();
        target.credential = key.map(Credential::self_signed).transpose()?;
        Ok(Self { timeout: target.timeout, client: Client::new(target) })
    }

    /// Makes a call that is safe to repeat, until a curator answers it or the timeout has passed.
    pub async fn call<T, Call>(
        &self,
        name: &str,
        call: impl Fn(Connection) -> Call,
    ) -> Result<T, Refusal>
    where
        Call: Future<Output = Result<Response<T>, Status>>,
    {
        retry(self.timeout, async || self.client.call(name, &call).await).await
    }
}

/// Whom to call: the addresses on the command line, or else those that the context knows.
pub fn target(globals: &Globals, notes: &Notes, trust: Trust) -> Target {
    let endpoints: Vec<Address> = match globals.endpoint.as_slice() {
        // An owner often reaches the cluster by another address than its nodes do.
        [] => [notes.endpoints.as_slice(), &notes.curators].concat(),
        given => given.into(),
    };
    let trust = match trust {
        Trust::Bundle(cas) => notes.anchor_for(&cas).map_or(Trust::Bundle(cas), Trust::Anchor),
        other => other,
    };
    let mut target = Target::new(endpoints, trust);
    // With no CA to go by, the answer may come from another cluster, which has numbers of its own.
    if !matches!(target.trust, Trust::Unproven) {
        (target.epoch, target.roster) = (notes.epoch, notes.roster);
    }
    target.timeout = globals.timeout;
    target.clock_leeway = globals.clock_leeway;
    target
}
