//! Kubernetes' keys and certificates. All are P-256, since Kubernetes refuses Ed25519 for service accounts.

use std::net::IpAddr;
use std::sync::Arc;

use aws_lc_rs::agreement;
use hearth_model::{Domain, Invalid};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{DnType, SanType};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ClientConfig, RootCertStore};
use serde::{Deserialize, Serialize};

use crate::authority::{as_leaf, failed, named};
use crate::bytes::random;
use crate::{Certificate, P256Authority, P256Key, SecretKey, Validity};

/// The attribute `O`. rcgen keeps one value for each way to name an attribute, and this is a second way.
const ORGANIZATION: [u64; 4] = [2, 5, 4, 10];

/// The secrets of one Kubernetes cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Keys {
    pub authority: Authority,
    /// Its certificates may speak for any user to an aggregated API, so it signs for the API servers alone.
    pub front_proxy: Authority,
    pub service_accounts: P256Key,
    /// Encrypts Secrets in etcd.
    pub encryption: SecretKey,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Authority(P256Authority);

/// Whom a certificate names.
#[derive(Debug, PartialEq)]
pub enum Identity {
    Client { user: String, groups: [Option<String>; 2] },
    Server { name: String, dns_names: Vec<String>, addresses: Vec<IpAddr> },
}

impl Keys {
    pub fn generate(domain: &Domain) -> Result<Self, Invalid> {
        Ok(Self {
            authority: Authority(P256Authority::generate_for("Kubernetes", domain)?),
            front_proxy: Authority(P256Authority::generate_for("front proxy", domain)?),
            service_accounts: P256Key::generate()?,
            encryption: SecretKey::generate(),
        })
    }
}

impl Authority {
    pub fn certificate(&self) -> &Certificate {
        self.0.certificate()
    }

    /// `key` is as [`P256Key::public`] gives it.
    pub fn issue(
        &self,
        identity: &Identity,
        key: &[u8],
        validity: Validity,
    ) -> Result<Certificate, Invalid> {
        let (mut params, usage);
        match identity {
            Identity::Client { user, groups } => {
                (params, usage) = (named(DnType::CommonName, user), ClientAuth);
                let attributes =
                    [DnType::OrganizationName, DnType::CustomDnType(ORGANIZATION.into())];
                for (attribute, group) in attributes.into_iter().zip(groups.iter().flatten()) {
                    params.distinguished_name.push(attribute, group);
                }
            }
            Identity::Server { name, dns_names, addresses } => {
                (params, usage) = (named(DnType::CommonName, name), ServerAuth);
                for name in dns_names {
                    params
                        .subject_alt_names
                        .push(SanType::DnsName(name.as_str().try_into().map_err(failed)?));
                }
                params.subject_alt_names.extend(addresses.iter().copied().map(SanType::IpAddress));
            }
        }
        // A node has several certificates for one key, from which rcgen would make one number.
        params.serial_number = Some(random::<16>().to_vec().into());
        self.0.sign(as_leaf(params, vec![usage], validity)?, key)
    }
}

/// Any 32 random bytes are a private key of WireGuard's.
pub fn wireguard_public_key(private: &SecretKey) -> Result<Vec<u8>, Invalid> {
    let key = agreement::PrivateKey::from_private_key(&agreement::X25519, private.expose());
    Ok(key.map_err(failed)?.compute_public_key().map_err(failed)?.as_ref().into())
}

/// For calling an API server.
pub fn client_config(
    ca: &Certificate,
    certificate: &Certificate,
    key: &P256Key,
) -> Result<Arc<ClientConfig>, Invalid> {
    let mut roots = RootCertStore::empty();
    roots.add(ca.der().to_vec().into()).map_err(failed)?;
    let key = PrivatePkcs8KeyDer::from(key.pair()?.serialize_der());
    let config = ClientConfig::builder_with_provider(crate::tls::provider())
        .with_safe_default_protocol_versions()
        .and_then(|config| {
            config
                .with_root_certificates(roots)
                .with_client_auth_cert(vec![certificate.der().to_vec().into()], key.into())
        });
    Ok(Arc::new(config.map_err(failed)?))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use x509_parser::prelude::{FromDer, X509Certificate};

    use super::*;

    #[test]
    fn a_client_has_both_of_its_groups_and_cannot_serve() {
        let (keys, key) =
            (Keys::generate(&Domain::default()).unwrap(), P256Key::generate().unwrap());
        let identity = Identity::Client {
            user: "a".into(),
            groups: ["b", "c"].map(|group| Some(group.into())),
        };
        let validity = Validity::starting(jiff::Timestamp::now(), Duration::from_mins(1));
        let certificate =
            keys.authority.issue(&identity, &key.public().unwrap(), validity).unwrap();
        let parsed = X509Certificate::from_der(certificate.der()).unwrap().1;
        assert_eq!(parsed.subject().to_string(), "CN=a, O=b, O=c");
        assert!(!parsed.extended_key_usage().unwrap().unwrap().value.server_auth);
        client_config(keys.authority.certificate(), &certificate, &key).unwrap();
    }
}
