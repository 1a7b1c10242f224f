//! A certificate as the node holds it. Enrolment gets the first; `session` and the workers get the rest.

use hearth_client::Client;
use hearth_model::{Invalid, Refusal};
use hearth_pki::tls::Credential;
use hearth_pki::{Certificate, PrivateKey};
use hearth_proto::convert::duration_from_wire;
use hearth_proto::v1::{NodeCertificate, RenewCertificateRequest};
use std::time::Duration;
use tokio::time::Instant;

/// The node's certificate, and when to renew it.
#[derive(Clone)]
pub(crate) struct HeldCertificate {
    pub certificate: Certificate,
    pub credential: Credential,
    pub lifetime: Duration,
    /// On the monotonic clock, counted from receipt, so that a wrong wall clock does not matter.
    pub renew_at: Instant,
}

impl HeldCertificate {
    /// Checks that a certificate is for this node's key, before anything is replaced by it.
    pub fn receive(wire: Option<NodeCertificate>, node_key: &PrivateKey) -> Result<Self, Invalid> {
        let wire = wire.unwrap_or_default();
        let certificate = Certificate::try_from(wire.der.as_slice())?;
        let lifetime = certificate
            .claims()
            .ok_or_else(|| Invalid::new("not a node's certificate"))?
            .validity
            .lifetime();
        let wait = renewal_delay(duration_from_wire(wire.renew_after)?, lifetime);
        Ok(Self {
            credential: Credential::new(node_key, [&certificate])?,
            certificate,
            lifetime,
            renew_at: Instant::now() + wait,
        })
    }

    /// Asks for a certificate, as whoever `client` calls as: the node, or its join key.
    pub async fn request(client: &Client, node_key: &PrivateKey) -> Result<Self, Refusal> {
        let renewed = client.call("RenewCertificate", async |curator| {
            curator.enrolment().renew_certificate(RenewCertificateRequest {}).await
        });
        Ok(Self::receive(renewed.await?.certificate, node_key)?)
    }
}

/// Up to a tenth of a certificate's life earlier than the curator says, so that nodes that came up together drift apart.
pub(crate) fn renewal_delay(given: Duration, lifetime: Duration) -> Duration {
    given.min(lifetime).saturating_sub(lifetime.mul_f64(fastrand::f64() / 10.0))
}
