//! P-256 keys for services, and the CA that signs them. Some programs refuse a chain that has Ed25519 anywhere in it.

use std::fmt;

use hearth_model::{Domain, Invalid, ServiceName};
use rcgen::{
    BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair, PKCS_ECDSA_P256_SHA256,
    PublicKeyData, SignatureAlgorithm,
};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::authority::{ca_params, failed, leaf_params};
use crate::keys::encode_pem;
use crate::{Certificate, Subject, Validity, sha256_hex};

/// Stored as PKCS #8 in PEM.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct P256Key(Zeroizing<String>);

/// It signs the certificates of services or of Kubernetes. Hearth's own API does not trust it.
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

    /// SubjectPublicKeyInfo in PEM.
    pub fn public_pem(&self) -> Result<String, Invalid> {
        Ok(encode_pem("PUBLIC KEY", &self.pair()?.subject_public_key_info()))
    }

    pub fn from_pem(text: &[u8]) -> Result<Self, Invalid> {
        let key = Self(String::from_utf8_lossy(text).into_owned().into());
        key.pair().map(|_| key)
    }

    fn ca_name(&self, purpose: &str) -> Result<String, Invalid> {
        Ok(format!("Hearth {purpose} CA {}", &sha256_hex(&self.public()?)[..16]))
    }

    pub(crate) fn pair(&self) -> Result<KeyPair, Invalid> {
        // The library's error may quote a line of the key.
        let block = pem::parse(self.0.as_bytes()).map_err(|_| Invalid::new("not a key in PEM"))?;
        KeyPair::try_from(block.contents()).map_err(failed)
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
        let params = ca_params(&key.ca_name("service")?, domain)?;
        Self::self_signed(params, key)
    }

    /// One that can vouch for its successors. `predecessor` gives the certificate in which that CA vouches for this.
    pub(crate) fn generate_for(
        purpose: &str,
        domain: &Domain,
        predecessor: Option<&Self>,
    ) -> Result<(Self, Option<Certificate>), Invalid> {
        let key = P256Key::generate()?;
        let mut params = ca_params(&key.ca_name(purpose)?, domain)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let vouched = predecessor.map(|ca| ca.sign(params.clone(), &key.public()?)).transpose()?;
        Ok((Self::self_signed(params, key)?, vouched))
    }

    fn self_signed(params: CertificateParams, key: P256Key) -> Result<Self, Invalid> {
        let signed = params.self_signed(&key.pair()?).map_err(failed)?;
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
        let subject = Subject::Service(service.clone());
        self.sign(leaf_params(domain, &subject, None, &sha256_hex(key), validity)?, key)
    }

    pub(crate) fn sign(
        &self,
        params: CertificateParams,
        key: &[u8],
    ) -> Result<Certificate, Invalid> {
        if key.len() != 65 || key[0] != 4 {
            return Err(Invalid::new("not a P-256 public key"));
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_for_a_damaged_key_quotes_none_of_the_key() {
        let pem = P256Key::generate().unwrap().to_pem();
        let first = pem.lines().nth(1).unwrap();
        let damaged = pem.replace(first, &format!("{first}\n"));
        assert_eq!(
            P256Key::from_pem(damaged.as_bytes()).unwrap_err().to_string(),
            "not a key in PEM"
        );
    }
}
