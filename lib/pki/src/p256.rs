//! P-256 keys for services, and the CA that signs them. Some programs refuse a chain that has Ed25519 anywhere in it.

use std::fmt;

use hearth_model::{Domain, Invalid, ServiceName};
use rcgen::{Issuer, KeyPair, PKCS_ECDSA_P256_SHA256, PublicKeyData, SignatureAlgorithm};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::authority::{ca_params, failed, leaf_params};
use crate::keys::encode_pem;
use crate::{Certificate, Subject, Validity, sha256_hex};

/// Stored as PKCS #8 in PEM.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct P256Key(Zeroizing<String>);

/// It signs only services' certificates, and no part of Hearth trusts it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct P256Authority {
    key: P256Key,
    certificate: Certificate,
}

/// An uncompressed point.
struct Point<'a>(&'a [u8]);

impl P256Key {
    pub fn generate() -> Result<Self, Invalid> {
        let pair = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).map_err(failed)?;
        Ok(Self(encode_pem("PRIVATE KEY", pair.serialized_der()).into()))
    }

    /// As an uncompressed point.
    pub fn public(&self) -> Result<Vec<u8>, Invalid> {
        Ok(self.pair()?.public_key_raw().into())
    }

    pub fn to_pem(&self) -> Zeroizing<String> {
        self.0.clone()
    }

    fn pair(&self) -> Result<KeyPair, Invalid> {
        KeyPair::try_from(pem::parse(self.0.as_bytes()).map_err(failed)?.contents()).map_err(failed)
    }
}

impl fmt::Debug for P256Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("P256Key(…)")
    }
}

impl P256Authority {
    pub fn generate(domain: &Domain) -> Result<Self, Invalid> {
        let key = P256Key::generate()?;
        let name = format!("Hearth service CA {}", &sha256_hex(&key.public()?)[..16]);
        let signed = ca_params(&name, domain)?.self_signed(&key.pair()?).map_err(failed)?;
        Ok(Self { certificate: signed.der().as_ref().try_into()?, key })
    }

    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    /// `key` is as [`P256Key::public`] gives it.
    pub fn issue(
        &self,
        domain: &Domain,
        service: &ServiceName,
        key: &[u8],
        validity: Validity,
    ) -> Result<Certificate, Invalid> {
        if key.len() != 65 || key[0] != 4 {
            return Err(Invalid::new("not a P-256 public key"));
        }
        let subject = Subject::Service(service.clone());
        let params = leaf_params(domain, &subject, None, &sha256_hex(key), validity)?;
        let issuer = Issuer::from_ca_cert_der(&self.certificate.der().into(), self.key.pair()?);
        params
            .signed_by(&Point(key), &issuer.map_err(failed)?)
            .map_err(failed)?
            .der()
            .as_ref()
            .try_into()
    }
}

impl PublicKeyData for Point<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &PKCS_ECDSA_P256_SHA256
    }
}
