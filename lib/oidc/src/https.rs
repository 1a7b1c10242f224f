//! Requests to a provider: one for each connection, with a deadline and a size limit. No redirect is followed.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use hearth_model::oidc::is_loopback_host;
use hearth_model::{Invalid, Reason, Refusal, format_duration, one_line};
use hearth_pki::Certificate;
use http::header::{ACCEPT, HOST, HeaderValue, USER_AGENT};
use http::{Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 512 << 10;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// A client for one provider.
pub struct HttpClient {
    issuer: String,
    tls: TlsConnector,
}

/// Refuses a value of `oidc_ca` that TLS could not use.
pub fn check_ca(pem: &str) -> Result<(), Invalid> {
    roots(pem).map(drop)
}

impl HttpClient {
    /// With an empty `ca` it trusts Mozilla's CAs. They are built in, since an image has no file of them.
    pub fn new(issuer: &str, ca: &str) -> Result<Self, Invalid> {
        let config = ClientConfig::builder_with_provider(hearth_pki::tls::provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| Invalid::new(format!("cannot set up TLS: {error}")))?
            .with_root_certificates(roots(ca)?)
            .with_no_client_auth();
        Ok(Self { issuer: issuer.into(), tls: Arc::new(config).into() })
    }

    pub fn issuer(&self) -> &str {
        &self.issuer
    }

    /// A server's own failure is an error here. Any other status is the caller's to judge.
    pub async fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Refusal> {
        let url = request.uri().clone();
        let late = |_| format!("no answer within {}", format_duration(DEADLINE)).into();
        // Boxed, or every caller's future would have room for a TLS connection.
        let exchange = tokio::time::timeout(DEADLINE, Box::pin(self.connect_and_send(request)));
        match exchange.await.map_err(late).flatten() {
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

    async fn connect_and_send(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Vec<u8>>, Cause> {
        let url = request.uri().clone();
        let host = url.host().ok_or("the URL has no host")?.trim_matches(['[', ']']);
        if self.needs_tls(&url)? {
            let name = ServerName::try_from(host.to_owned())?;
            let tcp = TcpStream::connect((host, url.port_u16().unwrap_or(443))).await?;
            return exchange(self.tls.connect(name, tcp).await.map_err(explain_tls)?, request)
                .await;
        }
        let tcp = TcpStream::connect((host, url.port_u16().unwrap_or(80))).await?;
        if !tcp.peer_addr()?.ip().is_loopback() {
            return Err("the name is not that of a loopback address here".into());
        }
        exchange(tcp, request).await
    }

    /// A provider elsewhere must not be able to point a plain request at this machine's own services.
    fn needs_tls(&self, url: &Uri) -> Result<bool, Cause> {
        let is_local =
            self.issuer.starts_with("http://") && url.host().is_some_and(is_loopback_host);
        match url.scheme_str() {
            Some("https") => Ok(true),
            Some("http") if is_local => Ok(false),
            _ => Err("the URL is not https".into()),
        }
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Vec<u8>>,
) -> Result<Response<Vec<u8>>, Cause> {
    let (mut head, body) = request.into_parts();
    let authority = head.uri.authority().ok_or("the URL has no host")?;
    head.headers.insert(HOST, authority.as_str().parse()?);
    head.headers.insert(USER_AGENT, HeaderValue::from_static("hearth"));
    head.uri = head.uri.path_and_query().map_or("/", |path| path.as_str()).parse()?;
    let request = Request::from_parts(head, Full::new(Bytes::from(body)));

    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let read = async {
        let (head, body) = sender.send_request(request).await?.into_parts();
        match Limited::new(body, MAX_REPLY_BYTES).collect().await {
            Ok(body) => Ok(Response::from_parts(head, body.to_bytes().into())),
            Err(error) if error.is::<LengthLimitError>() => {
                Err(format!("its answer is over {} KiB", MAX_REPLY_BYTES >> 10).into())
            }
            Err(error) => Err(error),
        }
    };
    // The connection is driven here, so that no task outlasts the deadline. Its errors reach `read` too.
    let drive = async {
        let _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        reply = read => reply,
        never = drive => never,
    }
}

fn roots(pem: &str) -> Result<RootCertStore, Invalid> {
    if pem.is_empty() {
        return Ok(RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.into() });
    }
    let invalid = |cause: &dyn Display| Invalid::new(format!("oidc_ca cannot be used: {cause}"));
    let mut roots = RootCertStore::empty();
    for certificate in Certificate::all_from_pem(pem.as_bytes()).map_err(|cause| invalid(&cause))? {
        roots.add(certificate.der().into()).map_err(|cause| invalid(&cause))?;
    }
    Ok(roots)
}

fn explain_tls(error: std::io::Error) -> String {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    match cause {
        Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => {
            "its certificate is from an unknown CA; see the setting oidc_ca".into()
        }
        _ => format!("TLS failed: {error}"),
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
        let long = format!("HTTP/1.1 200 OK\r\n\r\n{}", " ".repeat(MAX_REPLY_BYTES + 1));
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
