//! Issuing certificates.

use std::time::Duration;

use hearth_model::{Domain, Invalid, NodeId, RosterVersion};
use jiff::Timestamp;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyUsagePurpose, SanType, date_time_ymd,
};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use crate::certificate::{DESCRIPTION, SUCCESSOR};
use crate::validity::BACKDATING;
use crate::{Certificate, PrivateKey, PublicKey, Subject, Validity, sha256};

/// The attribute `UID`, of RFC 4519.
const USER_ID: [u64; 7] = [0, 9, 2342, 19_200_300, 100, 1, 1];

/// A CA's key and certificate.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Authority {
    key: PrivateKey,
    certificate: Certificate,
}

impl Authority {
    pub fn generate(domain: &Domain) -> Result<Self, Invalid> {
        Self::named("Hearth CA", domain)
    }

    /// One that replaces another. Its name tells a client that there are successions to ask for.
    pub fn generate_successor(domain: &Domain) -> Result<Self, Invalid> {
        Self::named(SUCCESSOR, domain)
    }

    fn named(name: &str, domain: &Domain) -> Result<Self, Invalid> {
        let key = PrivateKey::generate();
        let params = ca_params(&format!("{name} {}", key.public().node_id()), domain)?;
        let certificate = params.self_signed(&key).map_err(failed)?.der().as_ref().try_into()?;
        Ok(Self { key, certificate })
    }

    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    /// Signs something that is no certificate. The message must begin with words that give its purpose.
    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.key.signature(message)
    }

    /// The same arguments give the same bytes, so a repeated call can give the same answer.
    ///
    /// Only a service has a common name. Many programs check nothing else of a peer, and a user could
    /// otherwise pass for the service of the same name.
    pub fn issue(
        &self,
        domain: &Domain,
        subject: &Subject,
        key: &PublicKey,
        validity: Validity,
    ) -> Result<Certificate, Invalid> {
        self.issue_described(domain, subject, None, key, validity)
    }

    /// As [`Self::issue`] for a curator, with the roster's generation as well as the epoch.
    pub fn issue_to_curator(
        &self,
        domain: &Domain,
        node: NodeId,
        roster: RosterVersion,
        key: &PublicKey,
        validity: Validity,
    ) -> Result<Certificate, Invalid> {
        let subject = Subject::Curator { node, epoch: roster.epoch };
        let description = Some(format!("roster {}", roster.generation));
        self.issue_described(domain, &subject, description, key, validity)
    }

    fn issue_described(
        &self,
        domain: &Domain,
        subject: &Subject,
        description: Option<String>,
        key: &PublicKey,
        validity: Validity,
    ) -> Result<Certificate, Invalid> {
        let params = leaf_params(domain, subject, description, &key.to_string(), validity)?;
        let issuer =
            Issuer::from_ca_cert_der(&self.certificate.der().into(), &self.key).map_err(failed)?;
        params.signed_by(key, &issuer).map_err(failed)?.der().as_ref().try_into()
    }
}

pub(crate) fn ca_params(name: &str, domain: &Domain) -> Result<CertificateParams, Invalid> {
    let mut params = timeless(name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params.subject_alt_names =
        vec![SanType::URI(format!("spiffe://{domain}").try_into().map_err(failed)?)];
    Ok(params)
}

/// `key` is any text that tells the subject's key from others.
pub(crate) fn leaf_params(
    domain: &Domain,
    subject: &Subject,
    description: Option<String>,
    key: &str,
    validity: Validity,
) -> Result<CertificateParams, Invalid> {
    let (kind, name, unit, usages) = match subject {
        // A worker shows it on its own port too, but no one is to trust a worker as a server.
        Subject::Node(id) => ("node", id.as_str(), "node".into(), vec![ClientAuth]),
        // A node that a curator calls checks this as a server's certificate too.
        Subject::Curator { node, epoch } => {
            ("node", node.as_str(), format!("epoch {epoch}"), vec![ServerAuth])
        }
        Subject::User { name, generation } => {
            ("user", name.as_str(), format!("generation {generation}"), vec![ClientAuth])
        }
        Subject::Service(name) => {
            ("service", name.as_str(), "service".into(), vec![ClientAuth, ServerAuth])
        }
    };
    let uri = format!("spiffe://{domain}/{kind}/{name}");
    let attribute = match subject {
        Subject::Service(_) => DnType::CommonName,
        _ => DnType::CustomDnType(USER_ID.into()),
    };
    let mut params = named(attribute, name);
    // An earlier release makes another certificate from the same arguments, and hashes other text.
    let mut unique = format!("2 {uri} {unit} {key} {} {}", validity.issued, validity.expires);
    if let Some(description) = description {
        unique += &description;
        params.distinguished_name.push(DnType::CustomDnType(DESCRIPTION.into()), description);
    }
    params.serial_number = Some(sha256(unique.as_bytes())[..16].to_vec().into());
    params.distinguished_name.push(DnType::OrganizationalUnitName, unit);
    params.subject_alt_names = vec![SanType::URI(uri.try_into().map_err(failed)?)];
    let dns_name = match subject {
        Subject::Curator { .. } => Some(domain.to_string()),
        Subject::Service(name) => Some(name.dns_name(domain)),
        _ => None,
    };
    if let Some(name) = dns_name {
        params.subject_alt_names.push(SanType::DnsName(name.try_into().map_err(failed)?));
    }
    as_leaf(params, usages, validity)
}

pub(crate) fn as_leaf(
    mut params: CertificateParams,
    usages: Vec<ExtendedKeyUsagePurpose>,
    validity: Validity,
) -> Result<CertificateParams, Invalid> {
    params.not_before = date(validity.issued)? - BACKDATING;
    params.not_after = date(validity.expires)?;
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = usages;
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

/// A certificate that only carries a key into a TLS handshake.
pub(crate) fn self_signed(key: &PrivateKey) -> Result<Certificate, Invalid> {
    timeless("Hearth key").self_signed(key).map_err(failed)?.der().as_ref().try_into()
}

/// Valid whatever the clock said when it was made. RFC 5280 gives the end date for "no expiry".
fn timeless(name: &str) -> CertificateParams {
    let mut params = named(DnType::CommonName, name);
    params.not_before = OffsetDateTime::UNIX_EPOCH;
    params.not_after = date_time_ymd(9999, 12, 31) + Duration::from_secs(86_399);
    params
}

pub(crate) fn named(attribute: DnType, name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(attribute, name);
    params
}

fn date(time: Timestamp) -> Result<OffsetDateTime, Invalid> {
    OffsetDateTime::from_unix_timestamp(time.as_second()).map_err(failed)
}

pub(crate) fn failed(error: impl std::fmt::Display) -> Invalid {
    Invalid::new(format!("cannot make a certificate: {error}"))
}

#[cfg(test)]
mod tests {
    use hearth_model::UserName;
    use x509_parser::prelude::{FromDer, X509Certificate};

    use super::*;
    use crate::CaBundle;

    fn an_hour() -> Validity {
        Validity::starting("2026-01-01T00:00:00.5Z".parse().unwrap(), Duration::from_hours(1))
    }

    #[test]
    fn a_certificate_says_what_it_was_issued_with_and_only_its_own_ca_vouches_for_it() {
        let domain = Domain::default();
        let (ca, other) =
            (Authority::generate(&domain).unwrap(), Authority::generate(&domain).unwrap());
        let key = PrivateKey::generate().public();
        for (subject, is_client) in [
            (Subject::Node(key.node_id()), true),
            (Subject::User { name: UserName::owner(), generation: 3 }, true),
            (Subject::Curator { node: key.node_id(), epoch: 2 }, false),
            (Subject::Service("web".parse().unwrap()), true),
        ] {
            let certificate = ca.issue(&domain, &subject, &key, an_hour()).unwrap();
            assert_eq!(certificate, ca.issue(&domain, &subject, &key, an_hour()).unwrap());
            let claims = certificate.claims().unwrap();
            assert_eq!((claims.subject, claims.key, claims.validity), (subject, key, an_hour()));
            assert_eq!(certificate.self_issued_key(), None);
            let both: CaBundle =
                [other.certificate().clone(), ca.certificate().clone()].into_iter().collect();
            assert_eq!(both.verify_client(&certificate).is_some(), is_client);
            assert!(
                CaBundle::from(other.certificate().clone()).verify_client(&certificate).is_none()
            );
        }
    }

    #[test]
    fn only_a_service_has_a_common_name_and_each_has_only_its_own_usages() {
        let (domain, key) = (Domain::default(), PrivateKey::generate().public());
        let (ca, node) = (Authority::generate(&domain).unwrap(), key.node_id());
        let user = Subject::User { name: "probe".parse().unwrap(), generation: 3 };
        for (subject, common_name, client_and_server) in [
            (Subject::Service("probe".parse().unwrap()), Some("probe"), (true, true)),
            (user, None, (true, false)),
            (Subject::Node(node), None, (true, false)),
            (Subject::Curator { node, epoch: 2 }, None, (false, true)),
        ] {
            let certificate = ca.issue(&domain, &subject, &key, an_hour()).unwrap();
            let parsed = X509Certificate::from_der(certificate.der()).unwrap().1;
            let name = parsed.subject().iter_common_name().next();
            assert_eq!(name.map(|name| name.as_str().unwrap()), common_name);
            let usages = parsed.extended_key_usage().unwrap().unwrap().value;
            assert_eq!((usages.client_auth, usages.server_auth), client_and_server, "{subject:?}");
            assert_eq!(parsed.key_usage().unwrap().unwrap().value.to_string(), "Digital Signature");
        }
        let parsed = X509Certificate::from_der(ca.certificate().der()).unwrap().1;
        assert_eq!(parsed.key_usage().unwrap().unwrap().value.to_string(), "Key Cert Sign");
    }

    #[test]
    fn a_users_certificate_with_a_common_name_is_still_accepted() {
        let read = |pem: &[u8]| Certificate::all_from_pem(pem).unwrap().remove(0);
        let ca = read(include_bytes!("../../../cmd/ctl/golden/context-1/ca.pem"));
        let user = read(include_bytes!("../../../cmd/ctl/golden/context-1/client.pem"));
        let subject = CaBundle::from(ca).verify_client(&user).unwrap().subject;
        assert_eq!(subject, Subject::User { name: UserName::owner(), generation: 1 });
    }

    #[test]
    fn leeway_widens_both_ends() {
        let covers = |time: &str| an_hour().covers(time.parse().unwrap(), Duration::from_mins(10));
        assert!(covers("2025-12-31T23:45:00Z") && covers("2026-01-01T01:10:00Z"));
        assert!(!covers("2025-12-31T23:44:59Z") && !covers("2026-01-01T01:10:01Z"));
    }
}
