//! A client for the few calls that Hearth makes to Kubernetes' API. It keeps one connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use hearth_model::kubernetes::API_SERVER_NAME;
use hearth_model::one_line;
use hearth_pki::kubernetes::client_config;
use http::{Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::Shared;

const DEADLINE: Duration = Duration::from_secs(30);
const READY_DEADLINE: Duration = Duration::from_secs(5);
/// The metadata of the most nodes takes a fraction of this.
const MAX_REPLY_BYTES: usize = 64 << 20;
const JSON: &str = "application/json";

/// The task ends with the set.
type Connection = (SendRequest<String>, JoinSet<hyper::Result<()>>);

#[derive(Clone)]
pub(super) struct Api {
    shared: Shared,
    /// The use of the certificate that it calls with.
    usage: &'static str,
    pub address: SocketAddr,
    connection: Arc<Mutex<Option<Connection>>>,
}

pub(super) struct Reply {
    pub status: StatusCode,
    /// Null unless it is JSON.
    pub body: Value,
}

impl Reply {
    /// The body, if the call has succeeded.
    pub fn success(self) -> anyhow::Result<Value> {
        let message = self.body["message"].as_str().unwrap_or_default();
        ensure!(
            self.status.is_success(),
            "the API server answers {}: {}",
            self.status,
            one_line(message)
        );
        Ok(self.body)
    }

    /// As [`Self::success`], for a call of which this other status is as good.
    pub fn success_or(self, other: StatusCode) -> anyhow::Result<()> {
        if self.status == other { Ok(()) } else { self.success().map(drop) }
    }
}

impl Api {
    pub fn new(shared: &Shared, usage: &'static str, address: impl Into<SocketAddr>) -> Self {
        Self { shared: shared.clone(), usage, address: address.into(), connection: Arc::default() }
    }

    pub async fn is_ready(&self) -> bool {
        matches!(timeout(READY_DEADLINE, self.get("/readyz")).await, Ok(Ok(reply)) if reply.status.is_success())
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Reply> {
        self.call(Method::GET, path, (header::ACCEPT, "application/json, */*"), String::new()).await
    }

    /// Lists only the objects' metadata.
    pub async fn list_metadata(&self, path: &str) -> anyhow::Result<Value> {
        let accept = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
        self.call(Method::GET, path, (header::ACCEPT, accept), String::new()).await?.success()
    }

    pub async fn create(&self, path: &str, object: &Value) -> anyhow::Result<Reply> {
        self.call(Method::POST, path, (header::CONTENT_TYPE, JSON), object.to_string()).await
    }

    /// Makes these the fields that Hearth has set. Those that others have set stay.
    pub async fn apply(&self, path: &str, object: &Value) -> anyhow::Result<Reply> {
        let (path, kind) =
            (format!("{path}?fieldManager=hearth&force=true"), "application/apply-patch+yaml");
        self.call(Method::PATCH, &path, (header::CONTENT_TYPE, kind), object.to_string()).await
    }

    pub async fn merge(&self, path: &str, change: &Value) -> anyhow::Result<Reply> {
        self.call(
            Method::PATCH,
            path,
            (header::CONTENT_TYPE, "application/merge-patch+json"),
            change.to_string(),
        )
        .await
    }

    pub async fn delete(&self, path: &str) -> anyhow::Result<Reply> {
        self.call(Method::DELETE, path, (header::ACCEPT, JSON), String::new()).await
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        (name, value): (header::HeaderName, &str),
        body: String,
    ) -> anyhow::Result<Reply> {
        let request =
            Request::builder().method(method).uri(path).header(header::HOST, API_SERVER_NAME);
        let request =
            request.header(header::USER_AGENT, "hearthd").header(name, value).body(body)?;
        let exchange = async {
            let mut kept = self.connection.lock().await;
            // It is put back only after a whole exchange.
            let mut connection = match kept.take().filter(|(sender, _)| !sender.is_closed()) {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            connection.0.ready().await?;
            let (head, body) = connection.0.send_request(request).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES)
                .collect()
                .await
                .map_err(anyhow::Error::from_boxed)?
                .to_bytes();
            // The connection's certificate may have expired, and the node has a later one.
            *kept = Some(connection).filter(|_| head.status != StatusCode::UNAUTHORIZED);
            anyhow::Ok(Reply {
                status: head.status,
                body: serde_json::from_slice(&body).unwrap_or_default(),
            })
        };
        timeout(DEADLINE, exchange)
            .await
            .context("the API server does not answer")?
            .context("cannot reach the API server")
    }

    async fn connect(&self) -> anyhow::Result<Connection> {
        let credentials = self.shared.certified(self.usage).await;
        let own = credentials.certificates.get(self.usage).context("a certificate is missing")?;
        let connector = TlsConnector::from(client_config(&credentials.cas, own, &credentials.key)?);
        let tcp = TcpStream::connect(self.address).await?;
        tcp.set_nodelay(true)?;
        let (sender, connection) =
            handshake(TokioIo::new(connector.connect(API_SERVER_NAME.try_into()?, tcp).await?))
                .await?;
        let mut task = JoinSet::new();
        task.spawn(connection);
        Ok((sender, task))
    }
}
