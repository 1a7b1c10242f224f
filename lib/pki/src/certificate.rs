//! Reading and checking certificates.

use std::time::Duration;

use hearth_model::{CaPin, Domain, Invalid, NodeId, ServiceName, UserName};
use jiff::Timestamp;
use rustls::pki_types::{CertificateDer, UnixTime};
use serde::{Deserialize, Serialize};
use webpki::{EndEntityCert, KeyUsage};
use x509_parser::nom::Parser;
use x509_parser::oid_registry::OID_SIG_ED25519;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate, X509CertificateParser};

use crate::bytes::{self, sha256, short_id};
use crate::keys::encode_pem;
use crate::validity::BACKDATING;
use crate::{PublicKey, Validity};

/// X.520's attribute of a subject. Earlier releases pass over it.
pub(crate) const DESCRIPTION: &[u64] = &[2, 5, 4, 13];

/// How the name of every CA but a cluster's first begins.
pub(crate) const SUCCESSOR: &str = "Hearth successor CA";

/// A well-formed X.509 certificate. Nothing about it has been verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate(Vec<u8>);

/// Whom a certificate of the cluster names.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subject {
    Node(NodeId),
    /// Has a node's URI, and the domain itself as a DNS name, which no other certificate has.
    Curator {
        node: NodeId,
        epoch: u64,
    },
    /// Raising a user's generation ends all of their earlier certificates.
    User {
        name: UserName,
        generation: u64,
    },
    /// Has its own DNS name too. The cluster's API serves no such caller.
    Service(ServiceName),
}

/// What a certificate of the cluster says.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claims {
    pub domain: Domain,
    pub subject: Subject,
    pub key: PublicKey,
    pub validity: Validity,
    /// In a curator's, unless it runs an earlier release.
    pub roster_generation: Option<u64>,
}

impl Certificate {
    pub fn der(&self) -> &[u8] {
        &self.0
    }

    pub fn to_pem(&self) -> String {
        encode_pem("CERTIFICATE", &self.0)
    }

    /// Every certificate in a PEM file; at least one.
    pub fn all_from_pem(text: &[u8]) -> Result<Vec<Self>, Invalid> {
        let blocks = pem::parse_many(text).ok().filter(|blocks| !blocks.is_empty());
        let blocks = blocks.ok_or_else(|| Invalid::new("not a certificate in PEM"))?;
        blocks.iter().map(|block| block.contents().try_into()).collect()
    }

    pub fn pin(&self) -> CaPin {
        CaPin::from_digest(sha256(self.parsed().public_key().raw))
    }

    /// What the certificate says, if it has the shape of one of Hearth's. This verifies nothing.
    pub fn claims(&self) -> Option<Claims> {
        let certificate = X509Certificate::from_der(&self.0).ok()?.1;
        let names = &certificate.subject_alternative_name().ok()??.value.general_names;
        let (uri, dns_name) = match names.as_slice() {
            [GeneralName::URI(uri)] => (uri, None),
            [GeneralName::URI(uri), GeneralName::DNSName(name)] => (uri, Some(*name)),
            _ => return None,
        };
        let (domain, path) = uri.strip_prefix("spiffe://")?.split_once('/')?;
        let number = |prefix: &str| {
            let unit = certificate.subject().iter_organizational_unit().next()?;
            unit.as_str().ok()?.strip_prefix(prefix)?.parse().ok()
        };
        let subject = match (path.split_once('/')?, dns_name) {
            (("node", id), None) => Subject::Node(id.parse().ok()?),
            (("node", id), Some(name)) if name == domain => {
                Subject::Curator { node: id.parse().ok()?, epoch: number("epoch ")? }
            }
            (("user", name), None) => {
                Subject::User { name: name.parse().ok()?, generation: number("generation ")? }
            }
            (("service", name), Some(_)) => Subject::Service(name.parse().ok()?),
            _ => return None,
        };
        let validity = validity_of(&certificate)?;
        let description = x509_parser::oid_registry::Oid::from(DESCRIPTION).ok()?;
        let roster_generation = (certificate.subject().iter_by_oid(&description).next())
            .and_then(|words| words.as_str().ok()?.strip_prefix("roster ")?.parse().ok());
        let (domain, key) = (domain.parse().ok()?, key_of(&certificate)?);
        Some(Claims { domain, subject, key, validity, roster_generation })
    }

    /// Its dates, whatever its key.
    pub fn validity(&self) -> Option<Validity> {
        validity_of(&self.parsed())
    }

    /// The key of a certificate that names itself as its issuer. TLS shows that the sender holds it.
    pub fn self_issued_key(&self) -> Option<PublicKey> {
        let certificate = self.parsed();
        key_of(&certificate)
            .filter(|_| certificate.subject().as_raw() == certificate.issuer().as_raw())
    }

    /// Whether this CA has made a signature with [`Authority::sign`](crate::Authority::sign).
    pub fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        key_of(&self.parsed()).is_some_and(|key| key.verifies(message, signature))
    }

    /// A number for a CA's name, which has a hash of its key in it.
    pub fn subject_id(&self) -> u64 {
        short_id(self.parsed().subject().as_raw())
    }

    /// The [`Self::subject_id`] of the CA that it says it is from.
    pub fn issuer_id(&self) -> u64 {
        short_id(self.parsed().issuer().as_raw())
    }

    pub(crate) fn is_successor(&self) -> bool {
        let parsed = self.parsed();
        parsed
            .subject()
            .iter_common_name()
            .any(|name| name.as_str().is_ok_and(|name| name.starts_with(SUCCESSOR)))
    }

    fn parsed(&self) -> X509Certificate<'_> {
        skim(&self.0).expect("it was parsed when it was made")
    }
}

/// Leaves the extensions unread, which are half of the work.
fn skim(der: &[u8]) -> Option<X509Certificate<'_>> {
    let (rest, certificate) =
        X509CertificateParser::new().with_deep_parse_extensions(false).parse(der).ok()?;
    rest.is_empty().then_some(certificate)
}

fn validity_of(certificate: &X509Certificate<'_>) -> Option<Validity> {
    let time = |time: x509_parser::time::ASN1Time| Timestamp::from_second(time.timestamp()).ok();
    Some(Validity {
        issued: time(certificate.validity().not_before)?.checked_add(BACKDATING).ok()?,
        expires: time(certificate.validity().not_after)?,
    })
}

fn key_of(certificate: &X509Certificate<'_>) -> Option<PublicKey> {
    let info = Some(certificate.public_key())
        .filter(|info| info.algorithm.algorithm == OID_SIG_ED25519)?;
    PublicKey::try_from(&*info.subject_public_key.data).ok()
}

impl TryFrom<&[u8]> for Certificate {
    type Error = Invalid;

    fn try_from(der: &[u8]) -> Result<Self, Invalid> {
        skim(der).map(|_| Self(der.into())).ok_or_else(|| Invalid::new("not an X.509 certificate"))
    }
}

impl Serialize for Certificate {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        bytes::serialize(&self.0, to)
    }
}

impl<'de> Deserialize<'de> for Certificate {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        bytes::deserialize(from)
    }
}

/// The CAs that a cluster trusts. It is a list so that a CA can be replaced without a new format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct CaBundle(Vec<Certificate>);

impl CaBundle {
    pub fn iter(&self) -> impl Iterator<Item = &Certificate> {
        self.0.iter()
    }

    pub fn pins(&self) -> Vec<CaPin> {
        self.iter().map(Certificate::pin).collect()
    }

    pub fn to_pem(&self) -> String {
        self.iter().map(Certificate::to_pem).collect()
    }

    /// The claims of a client's certificate, if one of these CAs issued it. The caller judges the dates.
    pub fn verify_client(&self, certificate: &Certificate) -> Option<Claims> {
        let claims = certificate.claims()?;
        self.issuer_of(certificate, &claims, KeyUsage::client_auth()).map(|_| claims)
    }

    pub(crate) fn issuer_of(
        &self,
        certificate: &Certificate,
        claims: &Claims,
        usage: KeyUsage,
    ) -> Option<&Certificate> {
        let der = CertificateDer::from(certificate.der());
        let leaf = EndEntityCert::try_from(&der).ok()?;
        // Checked as of a moment when it was valid, so that a wrong clock gets an error of its own.
        let then = UnixTime::since_unix_epoch(Duration::from_secs(
            claims.validity.expires.as_second().try_into().ok()?,
        ));
        self.iter().find(|ca| {
            webpki::anchor_from_trusted_cert(&ca.der().into()).is_ok_and(|anchor| {
                leaf.verify_for_usage(
                    &[webpki::aws_lc_rs::ED25519],
                    &[anchor],
                    &[],
                    then,
                    usage,
                    None,
                    None,
                )
                .is_ok()
            })
        })
    }
}

impl From<Certificate> for CaBundle {
    fn from(ca: Certificate) -> Self {
        Self(vec![ca])
    }
}

impl FromIterator<Certificate> for CaBundle {
    fn from_iter<I: IntoIterator<Item = Certificate>>(cas: I) -> Self {
        Self(cas.into_iter().collect())
    }
}
