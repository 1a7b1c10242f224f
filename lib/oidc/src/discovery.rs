//! What a provider says of itself, at the well-known URL under its issuer.

use hearth_model::Refusal;
use serde::Deserialize;

use crate::https::{HttpClient, unavailable};

/// The parts of a provider's metadata that Hearth uses.
#[derive(Deserialize)]
#[non_exhaustive]
pub struct Discovery {
    issuer: String,
    pub(crate) jwks_uri: String,
    /// A provider that only gives tokens to CI jobs has neither endpoint.
    pub token_endpoint: Option<String>,
    pub device_authorization_endpoint: Option<String>,
    pub scopes_supported: Option<Vec<String>>,
}

impl Discovery {
    pub async fn fetch(client: &HttpClient) -> Result<Self, Refusal> {
        let issuer = client.issuer();
        let url = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
        let found: Self = client.get_json(&url).await?;
        if found.issuer != issuer {
            let cause =
                format!("it calls itself {}, and oidc_issuer must be just that", found.issuer);
            return Err(unavailable(issuer, cause));
        }
        Ok(found)
    }
}
