//! The JWTs of registrations. They are EdDSA, whatever their header says.

use hearth_model::{Invalid, Jwt, RegistrationName};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{PrivateKey, PublicKey};

/// Times are seconds since 1970.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claims {
    pub iss: String,
    pub sub: String,
    pub aud: String,
    pub iat: i64,
    pub nbf: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exp: Option<i64>,
    #[serde(default)]
    pub jti: String,
}

/// The same arguments give the same JWT, so it need not be stored.
pub fn sign(name: &RegistrationName, key: &PrivateKey, claims: &Claims) -> Result<Jwt, Invalid> {
    let header = Header { kid: Some(name.to_string()), ..Header::new(Algorithm::EdDSA) };
    let signed = jsonwebtoken::encode(&header, claims, &EncodingKey::from_ed_der(&key.to_pkcs8()));
    Zeroizing::new(signed.map_err(|error| Invalid::new(format!("cannot sign a JWT: {error}")))?)
        .parse()
}

/// The registration that a JWT says it is from. This verifies nothing.
pub fn registration(jwt: &Jwt) -> Option<RegistrationName> {
    jsonwebtoken::decode_header(jwt.expose()).ok()?.kid?.parse().ok()
}

/// The claims, if `key` signed them. The caller judges them, by its own clock.
pub fn verify(jwt: &Jwt, key: &PublicKey) -> Option<Claims> {
    let mut checks = Validation::new(Algorithm::EdDSA);
    (checks.validate_exp, checks.validate_nbf, checks.validate_aud) = (false, false, false);
    checks.required_spec_claims.clear();
    let key = DecodingKey::from_ed_der(key.as_bytes());
    Some(jsonwebtoken::decode(jwt.expose(), &key, &checks).ok()?.claims)
}
