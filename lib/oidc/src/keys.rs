//! A provider's signing keys.

use hearth_model::Refusal;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{DecodingKey, Validation};
use serde::Deserialize;
use serde_json::Value;

use crate::token::IdToken;
use crate::{Discovery, HttpClient};

/// A token with no key id is tried against each.
const MAX_KEYS: usize = 64;

#[derive(Default)]
pub(crate) struct KeySet(Vec<Key>);

struct Key {
    id: Option<String>,
    /// If the provider has named one, the key is good for no other.
    algorithm: Option<Value>,
    public: DecodingKey,
}

impl KeySet {
    pub async fn fetch(client: &HttpClient) -> Result<Self, Refusal> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<Value>,
        }
        let url = Discovery::fetch(client).await?.jwks_uri;
        let keys = client.get_json::<Document>(&url).await?.keys;
        // One key of an unknown kind must not spoil the others.
        Ok(Self(keys.iter().filter_map(Key::parse).take(MAX_KEYS).collect()))
    }

    pub fn has_signed(&self, token: &IdToken) -> bool {
        // `IdToken::check` judges the claims, by the caller's clock and with a message for each.
        let mut only_signature = Validation::new(token.algorithm);
        (only_signature.validate_exp, only_signature.validate_aud) = (false, false);
        only_signature.required_spec_claims.clear();
        let mut candidates = self.0.iter().filter(|key| {
            (token.key_id.is_none() || key.id == token.key_id)
                && key.public.family() == token.algorithm.family()
                && key.algorithm.as_ref().is_none_or(|own| *own == token.algorithm_name)
        });
        candidates.any(|key| {
            jsonwebtoken::decode::<Value>(token.text, &key.public, &only_signature).is_ok()
        })
    }
}

impl Key {
    fn parse(json: &Value) -> Option<Self> {
        let jwk = Jwk::deserialize(json).ok()?;
        let public = DecodingKey::from_jwk(&jwk).ok()?;
        let is_for_signing = json.get("use").is_none_or(|purpose| purpose == "sig");
        is_for_signing.then(|| Self {
            id: jwk.common.key_id,
            algorithm: json.get("alg").cloned(),
            public,
        })
    }
}
