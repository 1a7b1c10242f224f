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

/// A pod or a kubeconfig that has missed more rotations than this must be made again.
const MAX_CROSS_CERTIFICATES: usize = 8;

/// The secrets of one Kubernetes cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Keys {
    pub authority: Authority,
    /// Its certificates may speak for any user to an aggregated API, so it signs for the API servers alone.
    pub front_proxy: Authority,
    pub service_accounts: P256Key,
    /// Encrypts Secrets in etcd.
    ///
    /// A rotation leaves it as it is. Hearth's records may be restored from before the rotation while Kubernetes'
    /// data stays, and a newer key would then be lost.
    pub encryption: SecretKey,
    /// In a rotation, the keys that are to sign next, or else those that have signed until now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    other: Option<Box<OtherKeys>>,
    /// The newest first: each CA's certificate from the CA before it. An API server shows these, since a pod reads
    /// its CAs only when it starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cross_certificates: Vec<Certificate>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct OtherKeys {
    authority: Authority,
    front_proxy: Authority,
    service_accounts: P256Key,
    /// There until these keys sign.
    cross_certificate: Option<Certificate>,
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
            authority: Authority(P256Authority::generate_for("Kubernetes", domain, None)?.0),
            front_proxy: Authority(P256Authority::generate_for("front proxy", domain, None)?.0),
            service_accounts: P256Key::generate()?,
            encryption: SecretKey::generate(),
            other: None,
            cross_certificates: Vec::new(),
        })
    }

    /// Makes the next keys. They are trusted, and sign nothing yet.
    pub fn add_next(&mut self, domain: &Domain) -> Result<(), Invalid> {
        let (authority, cross_certificate) =
            P256Authority::generate_for("Kubernetes", domain, Some(&self.authority.0))?;
        let Self { front_proxy, service_accounts, .. } = Self::generate(domain)?;
        let authority = Authority(authority);
        self.other =
            Some(OtherKeys { authority, front_proxy, service_accounts, cross_certificate }.into());
        Ok(())
    }

    /// Has the next keys sign, if there are any. The old ones are still trusted.
    pub fn sign_with_next(&mut self) {
        if let Some(other) = &mut self.other
            && let Some(certificate) = other.cross_certificate.take()
        {
            std::mem::swap(&mut self.authority, &mut other.authority);
            std::mem::swap(&mut self.front_proxy, &mut other.front_proxy);
            std::mem::swap(&mut self.service_accounts, &mut other.service_accounts);
            self.cross_certificates.insert(0, certificate);
            self.cross_certificates.truncate(MAX_CROSS_CERTIFICATES);
        }
    }

    /// Trusts only the keys that sign.
    pub fn retire_others(&mut self) {
        self.other = None;
    }

    /// What is trusted beside the keys that sign: a CA, a front proxy's CA, and a key for service accounts.
    pub fn others(&self) -> Option<(&Certificate, &Certificate, &P256Key)> {
        let other = self.other.as_ref()?;
        Some((
            other.authority.certificate(),
            other.front_proxy.certificate(),
            &other.service_accounts,
        ))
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
    cas: &[Certificate],
    certificate: &Certificate,
    key: &P256Key,
) -> Result<Arc<ClientConfig>, Invalid> {
    let mut roots = RootCertStore::empty();
    cas.iter().try_for_each(|ca| roots.add(ca.der().to_vec().into())).map_err(failed)?;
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
        client_config(&[keys.authority.certificate().clone()], &certificate, &key).unwrap();
    }
}
