//! TLS 1.3 configuration for both ends.

mod proof;
mod provider;

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use hearth_model::{CaPin, Domain, Invalid, NodeId};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{aws_lc_rs, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme,
};

use self::proof::{AnyClient, AnyServer, verify_handshake_signatures};
use self::provider::PROVIDER;
pub use self::provider::provider;
use crate::succession::{Anchor, Succession};
use crate::{CaBundle, Certificate, PrivateKey, PublicKey, Subject, Validity, authority};

/// A certificate chain and its key, ready for a handshake.
#[derive(Clone)]
pub struct Credential(Arc<CertifiedKey>);

impl Credential {
    /// `chain` starts with the certificate for `key`.
    pub fn new<'a>(
        key: &PrivateKey,
        chain: impl IntoIterator<Item = &'a Certificate>,
    ) -> Result<Self, Invalid> {
        let chain =
            chain.into_iter().map(|certificate| certificate.der().to_vec().into()).collect();
        let key = PrivatePkcs8KeyDer::from(key.to_pkcs8().to_vec());
        // The provider would try the key as RSA and as ECDSA first.
        (aws_lc_rs::sign::any_eddsa_type(&key).map(|key| CertifiedKey::new(chain, key)))
            .and_then(|certified| certified.keys_match().map(|()| certified))
            .map(|certified| Self(Arc::new(certified)))
            .map_err(|error| {
                Invalid::new(format!("the certificate does not match its key: {error}"))
            })
    }

    /// Proves a key and claims nothing else.
    pub fn self_signed(key: &PrivateKey) -> Result<Self, Invalid> {
        Self::new(key, [&authority::self_signed(key)?])
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credential(…)")
    }
}

/// Which CAs a client accepts a curator from. The address that it dialled plays no part.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Trust {
    Bundle(CaBundle),
    /// A CA that the curator presents, if it has one of these pins.
    Pins(Vec<CaPin>),
    /// Whichever CA the curator presents. Nothing may be believed, and nothing secret sent, until a
    /// claim proof has vouched for that CA.
    Unproven,
    /// As `Bundle`, for a client that also knows whose word replaces those CAs.
    Anchor(Arc<Anchor>),
}

/// A server that a trusted CA calls a curator. The caller has yet to judge its dates and its epoch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VerifiedCurator {
    pub node: NodeId,
    pub epoch: u64,
    pub domain: Domain,
    pub ca: Certificate,
    pub validity: Validity,
    /// `None` if it runs an earlier release.
    pub roster: Option<hearth_model::RosterVersion>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Distrust {
    #[error(
        "it runs no curator: it is a worker, or a member that is starting, has no quorum, or needs `ctl node unlock`"
    )]
    NotCurator,
    #[error("it belongs to another cluster, whose CA has the pin {0}")]
    OtherCluster(CaPin),
    #[error("its certificate is not from the CA that it presents")]
    Forged,
    #[error(
        "its CA, {0}, has been replaced; if the cluster was restored from before that, see the runbook \"The nodes do not come back to a restored cluster\""
    )]
    Replaced(CaPin),
}

impl Trust {
    /// Where a chain of successions leads from these CAs. `None` if it has none of them.
    pub fn follow(&self, chain: &[Succession]) -> Option<Arc<Anchor>> {
        match self {
            Self::Bundle(cas) => Anchor::find(&cas.pins(), chain).map(Arc::new),
            Self::Pins(pins) => Anchor::find(pins, chain).map(Arc::new),
            Self::Unproven => None,
            Self::Anchor(anchor) => {
                let mut anchor = Anchor::clone(anchor);
                anchor.follow(chain);
                Some(anchor.into())
            }
        }
    }

    pub fn anchor(&self) -> Option<&Arc<Anchor>> {
        match self {
            Self::Anchor(anchor) => Some(anchor),
            _ => None,
        }
    }

    fn judge(
        &self,
        leaf: &[u8],
        presented: &[CertificateDer<'_>],
    ) -> Result<VerifiedCurator, Distrust> {
        let leaf = Certificate::try_from(leaf).map_err(|_| Distrust::NotCurator)?;
        let claims = leaf.claims().ok_or(Distrust::NotCurator)?;
        let Subject::Curator { node, epoch } = claims.subject else {
            return Err(Distrust::NotCurator);
        };
        let presented: CaBundle =
            presented.iter().filter_map(|der| der.as_ref().try_into().ok()).collect();
        let issuer = |cas: &CaBundle| {
            cas.issuer_of(&leaf, &claims, webpki::KeyUsage::server_auth()).cloned()
        };
        let ca = match self {
            Self::Bundle(cas) => issuer(cas),
            Self::Pins(pins) => issuer(&presented).filter(|ca| pins.contains(&ca.pin())),
            Self::Unproven => issuer(&presented),
            Self::Anchor(anchor) => issuer(&anchor.cas()),
        };
        let was_trusted =
            |pin| self.anchor().is_some_and(|anchor| anchor.known_pins().contains(&pin));
        let ca = ca.ok_or_else(|| match issuer(&presented).map(|ca| ca.pin()) {
            Some(pin) if was_trusted(pin) => Distrust::Replaced(pin),
            Some(pin) => Distrust::OtherCluster(pin),
            None => Distrust::Forged,
        })?;
        let roster = (claims.roster_generation)
            .map(|generation| hearth_model::RosterVersion { epoch, generation });
        let (domain, validity) = (claims.domain, claims.validity);
        Ok(VerifiedCurator { node, epoch, domain, ca, validity, roster })
    }
}

/// Verifies the server of one connection, and keeps what it found.
#[derive(Debug)]
pub struct CuratorCheck {
    trust: Trust,
    verdict: OnceLock<Result<VerifiedCurator, Distrust>>,
    may_be_successor: AtomicBool,
}

impl CuratorCheck {
    /// A configuration for one connection, and the check that it will run.
    pub fn client_config(
        trust: Trust,
        credential: Option<&Credential>,
    ) -> (Arc<ClientConfig>, Arc<Self>) {
        let check =
            Arc::new(Self { trust, verdict: OnceLock::new(), may_be_successor: false.into() });
        (client_config(check.clone(), credential, b"h2"), check)
    }

    /// `None` if no certificate came. A good verdict counts only if the handshake then finished.
    pub fn verdict(&self) -> Option<Result<VerifiedCurator, Distrust>> {
        self.verdict.get().cloned()
    }

    /// Whether a server with a CA that is not trusted says that it has been through a rotation or a restore. Any
    /// other is another cluster's, and is not asked for successions.
    pub fn may_be_successor(&self) -> bool {
        self.may_be_successor.load(Ordering::Relaxed)
    }
}

/// The ALPN name of the protocol in `peer.proto`.
pub const PEER_PROTOCOL: &[u8] = b"hearth-peer/1";

/// For calling a node by the peer protocol. Any server gets through, as any client does in
/// [`server_config`]; [`proven_key`] then says which it is.
pub fn peer_client_config(credential: &Credential) -> Arc<ClientConfig> {
    client_config(Arc::new(AnyServer), Some(credential), PEER_PROTOCOL)
}

/// For gRPC to a node that has no certificate, such as a locked one. Any server gets through.
pub fn unverified_client_config() -> Arc<ClientConfig> {
    client_config(Arc::new(AnyServer), None, b"h2")
}

/// For gRPC to a node whose answers the caller verifies by other means. Any server gets through.
pub fn neighbour_client_config(credential: Option<&Credential>) -> Arc<ClientConfig> {
    client_config(Arc::new(AnyServer), credential, b"h2")
}

/// The key that the other end of a finished handshake has proved with a self-signed certificate.
pub fn proven_key(session: &rustls::CommonState) -> Option<PublicKey> {
    Certificate::try_from(session.peer_certificates()?.first()?.as_ref()).ok()?.self_issued_key()
}

/// The other end of a finished handshake, if it has a curator's certificate from one of these CAs.
pub fn proven_curator(session: &rustls::CommonState, cas: &CaBundle) -> Option<VerifiedCurator> {
    Trust::Bundle(cas.clone()).judge(session.peer_certificates()?.first()?, &[]).ok()
}

fn client_config(
    verifier: Arc<dyn ServerCertVerifier>,
    credential: Option<&Credential>,
    protocol: &[u8],
) -> Arc<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&TLS13])
        .expect("the provider has TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    let mut config = match credential {
        Some(credential) => builder
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(credential.0.clone()))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![protocol.into()];
    config.resumption = rustls::client::Resumption::disabled();
    Arc::new(config)
}

/// A server's configuration, which asks `credential` at each handshake.
///
/// Any client certificate, or none, gets through: the handshake shows only that the client holds the
/// key. What that is worth is decided for each call, where a refusal can say why.
pub fn server_config(
    credential: impl Fn() -> Option<Credential> + Send + Sync + 'static,
) -> Arc<ServerConfig> {
    let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&TLS13])
        .expect("the provider has TLS 1.3")
        .with_client_cert_verifier(Arc::new(AnyClient))
        .with_cert_resolver(Arc::new(Resolver(Box::new(credential))));
    config.alpn_protocols = vec![PEER_PROTOCOL.into(), b"h2".into(), b"http/1.1".into()];
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Arc::new(config)
}

impl ServerCertVerifier for CuratorCheck {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        presented: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verdict = self.trust.judge(leaf, presented);
        let trusted = verdict.is_ok();
        if matches!(verdict, Err(Distrust::OtherCluster(_) | Distrust::Replaced(_))) {
            let parse = |der: &CertificateDer<'_>| Certificate::try_from(der.as_ref()).ok();
            let subject = parse(leaf).and_then(|leaf| Some(leaf.claims()?.subject));
            let is_restored = matches!(subject, Some(Subject::Curator { epoch: 2.., .. }));
            let has_rotated = presented.iter().filter_map(parse).any(|ca| ca.is_successor());
            self.may_be_successor.store(is_restored || has_rotated, Ordering::Relaxed);
        }
        // A second use of the configuration would leave the first server's verdict standing.
        match self.verdict.set(verdict) {
            Ok(()) if trusted => Ok(ServerCertVerified::assertion()),
            _ => Err(CertificateError::UnknownIssuer.into()),
        }
    }

    verify_handshake_signatures!();
}

struct Resolver(Box<dyn Fn() -> Option<Credential> + Send + Sync>);

impl ResolvesServerCert for Resolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0().map(|credential| credential.0)
    }
}

impl fmt::Debug for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Resolver")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Authority;

    #[test]
    fn only_a_curator_of_a_trusted_ca_is_trusted() {
        let domain = Domain::default();
        let (ours, theirs) =
            (Authority::generate(&domain).unwrap(), Authority::generate(&domain).unwrap());
        let key = PrivateKey::generate().public();
        let validity = Validity::starting(jiff::Timestamp::now(), Duration::from_secs(5));
        let curator = Subject::Curator { node: key.node_id(), epoch: 4 };
        for trust in [
            Trust::Bundle(ours.certificate().clone().into()),
            Trust::Pins(vec![ours.certificate().pin()]),
        ] {
            let judge = |issuer: &Authority, subject: &Subject, shown: &Authority| {
                let leaf = issuer.issue(&domain, subject, &key, validity).unwrap();
                trust
                    .judge(leaf.der(), &[shown.certificate().der().into()])
                    .map(|curator| curator.epoch)
            };
            assert_eq!(judge(&ours, &curator, &ours), Ok(4));
            assert_eq!(
                judge(&ours, &Subject::Node(key.node_id()), &ours),
                Err(Distrust::NotCurator)
            );
            assert_eq!(
                judge(&theirs, &curator, &theirs),
                Err(Distrust::OtherCluster(theirs.certificate().pin()))
            );
            assert_eq!(judge(&theirs, &curator, &ours), Err(Distrust::Forged));
        }
    }
}
