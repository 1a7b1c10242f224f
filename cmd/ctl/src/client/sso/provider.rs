//! Getting an ID token from the provider: by the device flow, or with a refresh token. The curator verifies it.

use std::sync::Once;
use std::time::Duration;

use hearth_model::{Reason, Refusal, one_line};
use hearth_oidc::{Discovery, HttpClient};
use hearth_proto::v1::GetSsoProviderResponse;
use hearth_terminal::{Failure, note, warn};
use oauth2::basic::{
    BasicErrorResponse, BasicErrorResponseType, BasicRevocationErrorResponse,
    BasicTokenIntrospectionResponse, BasicTokenType,
};
use oauth2::{
    ClientId, DeviceAuthorizationUrl, DeviceCodeErrorResponseType, EndpointNotSet, EndpointSet,
    ErrorResponse, ExtraTokenFields, RefreshToken, RequestTokenError, Scope,
    StandardDeviceAuthorizationResponse, StandardRevocableToken, StandardTokenResponse,
    TokenResponse, TokenUrl,
};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

/// Those that most providers know. Some refuse a request with any other.
const STANDARD_SCOPES: [&str; 3] = ["profile", "email", "offline_access"];
/// Bounds the time that a provider may name for a device code.
const LONGEST_WAIT: Duration = Duration::from_hours(1);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Provider {
    http: HttpClient,
    client: Client,
    device_url: Option<String>,
    scopes: Vec<String>,
}

pub struct Tokens {
    pub id_token: Option<Zeroizing<String>>,
    pub refresh_token: Option<Zeroizing<String>>,
}

type Reply = StandardTokenResponse<IdTokenField, BasicTokenType>;
type Client = oauth2::Client<
    BasicErrorResponse,
    Reply,
    BasicTokenIntrospectionResponse,
    StandardRevocableToken,
    BasicRevocationErrorResponse,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointSet,
>;

#[derive(Clone, Serialize, Deserialize)]
struct IdTokenField {
    id_token: Option<Zeroizing<String>>,
}

impl Provider {
    pub async fn find(settings: &GetSsoProviderResponse) -> Result<Self, Failure> {
        let http = HttpClient::new(&settings.issuer, &settings.ca)?;
        let found = Discovery::fetch(&http).await?;
        let token_url = found.token_endpoint.and_then(|url| TokenUrl::new(url).ok());
        let client = oauth2::Client::new(ClientId::new(settings.client_id.clone()))
            .set_token_uri(token_url.ok_or_else(no_device_flow)?);
        let scopes = scopes(&settings.scopes, found.scopes_supported.as_deref());
        Ok(Self { http, client, device_url: found.device_authorization_endpoint, scopes })
    }

    /// Shows a code, and waits until the person has confirmed it in a browser, or the code has expired.
    pub async fn ask_person(&self) -> Result<Tokens, Failure> {
        let url = self.device_url.clone().and_then(|url| DeviceAuthorizationUrl::new(url).ok());
        let client =
            self.client.clone().set_device_authorization_url(url.ok_or_else(no_device_flow)?);
        let send = |request| self.http.send(request);
        let start =
            client.exchange_device_code().add_scopes(self.scopes.iter().cloned().map(Scope::new));
        let code: StandardDeviceAuthorizationResponse =
            start.request_async(&send).await.map_err(explain)?;
        let page = code.verification_uri_complete().map(|url| url.secret().as_str());
        note(format_args!(
            "Open this page in a browser, on any computer:  {}\nConfirm the code:  {}",
            one_line(page.unwrap_or(code.verification_uri().as_str())),
            one_line(code.user_code().secret())
        ));

        // `oauth2` tries again after a failed request, and would say nothing of it.
        let warned = Once::new();
        let poll = |request| async {
            let warn_once =
                |cause: &Refusal| warned.call_once(|| warn(format!("{cause}; still trying")));
            self.http.send(request).await.inspect_err(warn_once)
        };
        let pause = |asked: Duration| tokio::time::sleep(asked.clamp(SHORTEST_PAUSE, LONGEST_WAIT));
        let limit = Some(code.expires_in().min(LONGEST_WAIT));
        match client.exchange_device_access_token(&code).request_async(&poll, pause, limit).await {
            Err(RequestTokenError::ServerResponse(error))
                if *error.error() == DeviceCodeErrorResponseType::ExpiredToken =>
            {
                Err(Failure::new(Reason::TimedOut, "the code expired before it was confirmed"))
            }
            reply => reply.map(Tokens::from).map_err(explain),
        }
    }

    pub async fn refresh(&self, refresh_token: &str) -> Result<Tokens, Failure> {
        let (token, send) =
            (RefreshToken::new(refresh_token.into()), |request| self.http.send(request));
        match self.client.exchange_refresh_token(&token).request_async(&send).await {
            Err(RequestTokenError::ServerResponse(error))
                if *error.error() == BasicErrorResponseType::InvalidGrant =>
            {
                Err(Failure::new(
                    Reason::Revoked,
                    "the identity provider has ended this login; run `ctl login --sso` again in this context",
                ))
            }
            reply => reply.map(Tokens::from).map_err(explain),
        }
    }
}

impl From<Reply> for Tokens {
    fn from(reply: Reply) -> Self {
        Self {
            id_token: reply.extra_fields().id_token.clone(),
            refresh_token: reply.refresh_token().map(|token| token.secret().clone().into()),
        }
    }
}

impl ExtraTokenFields for IdTokenField {}

impl std::fmt::Debug for IdTokenField {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("IdTokenField(…)")
    }
}

fn scopes(configured: &[String], offered: Option<&[String]>) -> Vec<String> {
    let mut scopes = match (configured, offered) {
        ([], None) => STANDARD_SCOPES.map(String::from).into(),
        ([], Some(offered)) => {
            let is_wanted =
                |scope: &&String| STANDARD_SCOPES.contains(&scope.as_str()) || *scope == "groups";
            offered.iter().filter(is_wanted).cloned().collect()
        }
        _ => configured.to_vec(),
    };
    scopes.retain(|scope| scope != "openid");
    scopes.insert(0, "openid".into());
    scopes
}

/// A reply that does not parse is not quoted, since it may have tokens.
fn explain(error: RequestTokenError<Refusal, impl ErrorResponse + 'static>) -> Failure {
    match error {
        RequestTokenError::Request(refusal) => refusal.into(),
        RequestTokenError::ServerResponse(answer) => Failure::new(
            Reason::NotAllowed,
            one_line(&format!("the identity provider refuses: {answer}")),
        ),
        _ => Failure::failed("the identity provider's answer is not that of OAuth 2.0"),
    }
}

fn no_device_flow() -> Failure {
    Failure::failed(
        "the identity provider offers no device flow; turn it on there, or use --id-token FILE",
    )
}
