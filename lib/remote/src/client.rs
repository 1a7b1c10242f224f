//! TLS connections, and HTTP with one request for each connection.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use hearth_model::oidc::is_loopback_host;
use hearth_model::{Invalid, format_duration};
use hearth_pki::Certificate;
use http::header::{HOST, HeaderValue, USER_AGENT};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

pub type Error = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone)]
pub struct Client {
    tls: TlsConnector,
    /// Where the CAs were given, for messages.
    setting: &'static str,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub deadline: Duration,
    pub reply_bytes: usize,
}

impl Client {
    /// With an empty `ca` it trusts Mozilla's CAs. They are built in, since an image has no file of them.
    pub fn new(setting: &'static str, ca: &str) -> Result<Self, Invalid> {
        let invalid =
            |cause: &dyn Display| Invalid::new(format!("{setting} cannot be used: {cause}"));
        let mut roots = RootCertStore::empty();
        if ca.is_empty() {
            roots.roots = webpki_roots::TLS_SERVER_ROOTS.into();
        } else {
            for one in Certificate::all_from_pem(ca.as_bytes()).map_err(|cause| invalid(&cause))? {
                roots.add(one.der().into()).map_err(|cause| invalid(&cause))?;
            }
        }
        let mut config = ClientConfig::builder_with_provider(hearth_pki::tls::provider())
            .with_safe_default_protocol_versions()
            .map_err(|cause| invalid(&cause))?
            .with_root_certificates(roots)
            .with_no_client_auth();
        // A client may be kept for months, and a resumed session would not check the server's certificate again.
        config.resumption = Resumption::disabled();
        Ok(Self { tls: Arc::new(config).into(), setting })
    }

    /// The caller decides whether a URL may be plain HTTP, and judges the answer's status.
    pub async fn send(
        &self,
        request: Request<Vec<u8>>,
        limits: Limits,
    ) -> Result<Response<Vec<u8>>, Error> {
        // Boxed, or every caller's future would have room for a TLS connection.
        within(limits.deadline, Box::pin(self.connect_and_send(request, limits.reply_bytes))).await
    }

    pub(crate) async fn connect(
        &self,
        host: &str,
        port: u16,
    ) -> Result<TlsStream<TcpStream>, Error> {
        let name = ServerName::try_from(host.to_owned())?;
        let connect = async {
            let tcp = TcpStream::connect((host, port)).await?;
            Ok(self.tls.connect(name, tcp).await.map_err(|error| self.explain_tls(&error))?)
        };
        within(CONNECT_DEADLINE, connect).await
    }

    async fn connect_and_send(
        &self,
        request: Request<Vec<u8>>,
        reply_bytes: usize,
    ) -> Result<Response<Vec<u8>>, Error> {
        let url = request.uri().clone();
        let host = url.host().ok_or("the URL has no host")?.trim_matches(['[', ']']);
        if url.scheme_str() != Some("http") {
            let tls = self.connect(host, url.port_u16().unwrap_or(443)).await?;
            return exchange(tls, request, reply_bytes).await;
        }
        let connect = async { Ok(TcpStream::connect((host, url.port_u16().unwrap_or(80))).await?) };
        let tcp = within(CONNECT_DEADLINE, connect).await?;
        if is_loopback_host(host) && !tcp.peer_addr()?.ip().is_loopback() {
            return Err("the name is not that of a loopback address here".into());
        }
        exchange(tcp, request, reply_bytes).await
    }

    fn explain_tls(&self, error: &std::io::Error) -> String {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => {
                format!("its certificate is from an unknown CA; see the setting {}", self.setting)
            }
            _ => format!("TLS failed: {error}"),
        }
    }
}

pub(crate) async fn within<T>(
    deadline: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let late = |_| format!("no answer within {}", format_duration(deadline)).into();
    tokio::time::timeout(deadline, work).await.map_err(late).flatten()
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Vec<u8>>,
    reply_bytes: usize,
) -> Result<Response<Vec<u8>>, Error> {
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
        match Limited::new(body, reply_bytes).collect().await {
            Ok(body) => Ok(Response::from_parts(head, body.to_bytes().into())),
            Err(error) if error.is::<LengthLimitError>() => {
                Err(format!("its answer is over {} KiB", reply_bytes >> 10).into())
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
