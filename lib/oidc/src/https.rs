//! Requests to a provider, and the errors that they give.

use std::fmt::Display;
use std::time::Duration;

use hearth_model::oidc::is_loopback_host;
use hearth_model::{Invalid, Reason, Refusal, one_line};
use hearth_remote::{Client, Error, Limits};
use http::header::ACCEPT;
use http::{Request, Response, StatusCode, Uri};
use serde::de::DeserializeOwned;

const LIMITS: Limits = Limits { deadline: Duration::from_secs(10), reply_bytes: 512 << 10 };

/// A client for one provider.
pub struct HttpClient {
    issuer: String,
    client: Client,
}

/// Refuses a value of `oidc_ca` that TLS could not use.
pub fn check_ca(pem: &str) -> Result<(), Invalid> {
    Client::new("oidc_ca", pem).map(drop)
}

impl HttpClient {
    pub fn new(issuer: &str, ca: &str) -> Result<Self, Invalid> {
        Ok(Self { issuer: issuer.into(), client: Client::new("oidc_ca", ca)? })
    }

    pub fn issuer(&self) -> &str {
        &self.issuer
    }

    /// A server's own failure is an error here. Any other status is the caller's to judge.
    pub async fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Refusal> {
        let url = request.uri().clone();
        self.needs_tls(&url).map_err(|cause| unavailable(&url, cause))?;
        match self.client.send(request, LIMITS).await {
            Ok(reply) if reply.status().is_server_error() => Err(wrong_status(url, reply.status())),
            Ok(reply) => Ok(reply),
            Err(cause) => Err(unavailable(url, cause)),
        }
    }

    pub(crate) async fn get_json<T: DeserializeOwned>(&self, url: &str) -> Result<T, Refusal> {
        let request = Request::get(url).header(ACCEPT, "application/json").body(Vec::new());
        let reply = self.send(request.map_err(|error| unavailable(url, error))?).await?;
        if reply.status() != StatusCode::OK {
            return Err(wrong_status(url, reply.status()));
        }
        // Serde's message may quote the answer, and a curator passes this error on to strangers.
        serde_json::from_slice(reply.body())
            .map_err(|_| unavailable(url, "its answer is not the JSON of OpenID Connect"))
    }

    /// A provider elsewhere must not be able to point a plain request at this machine's own services.
    fn needs_tls(&self, url: &Uri) -> Result<bool, Error> {
        let is_local =
            self.issuer.starts_with("http://") && url.host().is_some_and(is_loopback_host);
        match url.scheme_str() {
            Some("https") => Ok(true),
            Some("http") if is_local => Ok(false),
            _ => Err("the URL is not https".into()),
        }
    }
}

fn wrong_status(url: impl Display, status: StatusCode) -> Refusal {
    unavailable(url, format_args!("it answers {status}"))
}

pub(crate) fn unavailable(url: impl Display, cause: impl Display) -> Refusal {
    let message = format!("cannot use the identity provider at {url}: {cause}");
    Refusal::new(Reason::Unavailable, one_line(&message))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// The error of a request to a server that gives this answer.
    async fn error_for(answer: String) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            let _ = stream.read(&mut [0; 1024]).await;
            let _ = stream.write_all(answer.as_bytes()).await;
        });
        let client = HttpClient::new(&url, "").unwrap();
        client.get_json::<Vec<u8>>(&url).await.unwrap_err().message
    }

    #[tokio::test]
    async fn an_answer_that_is_too_long_or_a_redirect_is_an_error() {
        let long = format!("HTTP/1.1 200 OK\r\n\r\n{}", " ".repeat(LIMITS.reply_bytes + 1));
        assert!(error_for(long).await.contains("over 512 KiB"));
        let redirect = "HTTP/1.1 302 Found\r\nlocation: /other\r\n\r\n";
        assert!(error_for(redirect.into()).await.contains("302 Found"));
    }

    #[test]
    fn only_a_local_provider_may_name_a_plain_url() {
        let check = |issuer, url: &str| {
            HttpClient::new(issuer, "").unwrap().needs_tls(&url.parse().unwrap()).ok()
        };
        assert_eq!(check("http://[::1]", "http://[::1]:1/keys"), Some(false));
        assert_eq!(check("http://[::1]", "http://id.example/keys"), None);
        assert_eq!(check("https://id.example", "http://127.0.0.1/keys"), None);
    }
}
