//! The certificate by which callers know a curator.

use std::sync::Mutex;
use std::time::Duration;

use hearth_model::{Refusal, RosterVersion};
use hearth_pki::tls::Credential;
use hearth_pki::{CaBundle, PrivateKey, Validity};
use jiff::Timestamp;

use super::Authorizer;
use crate::records::{AuthorityRecord, ClusterRecord};
use crate::store::lock;

/// The life of the certificate that a curator serves with while its clock is wrong. Clients then find
/// it out of date even if the clock is behind, and go to another curator.
const SHORTEST_CERTIFICATE: Duration = Duration::from_secs(10);

pub(crate) struct ServingCredential {
    key: PrivateKey,
    latest: Mutex<Option<(Validity, RosterVersion, CaBundle, Credential)>>,
}

impl ServingCredential {
    pub fn new(key: PrivateKey) -> Self {
        Self { key, latest: Mutex::default() }
    }

    pub fn current(&self, auth: &Authorizer) -> Result<Credential, Refusal> {
        let (now, mut held) = (Timestamp::now(), lock(&self.latest));
        let state = auth.store.cached();
        let (cluster, authority) =
            (state.single::<ClusterRecord>()?, state.single::<AuthorityRecord>()?);
        let lifetime = match auth.clock.fault() {
            Some(_) => SHORTEST_CERTIFICATE,
            None => cluster.config.certificate_lifetime,
        };
        if let Some((validity, roster, cas, credential)) = &*held
            && *cas == authority.bundle
            && *roster == cluster.roster_version()
            && validity.lifetime() == lifetime
            && (0.0..0.5).contains(&validity.spent(now))
        {
            return Ok(credential.clone());
        }
        let validity = Validity::starting(now, lifetime);
        let certificate = authority.signer.issue_to_curator(
            &cluster.config.domain,
            auth.node_id,
            cluster.roster_version(),
            &self.key.public(),
            validity,
        )?;
        // The CAs go along, for clients that have only a pin.
        let credential =
            Credential::new(&self.key, [&certificate].into_iter().chain(authority.bundle.iter()))?;
        *held = Some((
            validity,
            cluster.roster_version(),
            authority.bundle.clone(),
            credential.clone(),
        ));
        Ok(credential)
    }
}
