//! `/metrics`, `/healthz` and `/readyz`, in plain HTTP and to anyone.

mod fleet;
mod readings;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use hearth_curator::Curator;
use hearth_model::Phase;
use hearth_supervisor::{Context, Latest, Tree};
use http::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::net::{Calls, Peers, listener};
use crate::state::{KnownCluster, Storage};
use crate::status::StatusBoard;
use crate::workers::{LineQueue, ServiceStatuses};

/// A scrape of another node holds one for a round trip to that node.
const MAX_CONNECTIONS: usize = 256;
const MAX_HOST_BYTES: usize = 261;
/// For a connection, which serves one request.
const DEADLINE: Duration = Duration::from_secs(10);

/// What the metrics are read from.
pub(crate) struct Metrics {
    pub serves_fleet: bool,
    pub status: StatusBoard,
    pub tree: Tree,
    pub calls: Option<Calls>,
    pub cluster: KnownCluster,
    pub peers: Arc<Peers>,
    pub curator: Latest<Curator>,
    pub storage: Latest<Storage>,
    pub connected: Latest<()>,
    pub services: ServiceStatuses,
    pub unwritten_lines: Arc<LineQueue>,
    pub unsent_lines: Arc<LineQueue>,
}

impl Metrics {
    /// In Prometheus's text format. This reads the disk.
    pub fn read(&self) -> anyhow::Result<String> {
        Ok(readings::all(self)?)
    }
}

pub(crate) async fn serve(
    (metrics, address): (Arc<Metrics>, SocketAddr),
    context: Context,
) -> anyhow::Result<()> {
    let listener = listener::bind(address).map_err(|error| {
        anyhow!("cannot listen on {address}: {error}; choose another address with --metrics-listen")
    })?;
    tracing::info!("serving metrics on {}", listener.local_addr()?);
    context.healthy();
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((tcp, _)) => drop(connections.spawn(tokio::time::timeout(DEADLINE, attend(metrics.clone(), tcp)))),
                Err(_) => tokio::time::sleep(listener::ACCEPT_PAUSE).await,
            },
            Some(_) = connections.join_next() => {}
        }
    }
}

async fn attend(metrics: Arc<Metrics>, tcp: TcpStream) -> hyper::Result<()> {
    let service = hyper::service::service_fn(|request: Request<_>| {
        let (metrics, request) = (metrics.clone(), request.map(drop));
        async move {
            let is_list = request.uri().path() == fleet::PREFIX;
            let (status, body) = respond(metrics, request).await;
            let mut response = Response::new(body);
            *response.status_mut() = status;
            let kind = header::HeaderValue::from_static(if is_list && status.is_success() {
                "application/json"
            } else {
                "text/plain; version=0.0.4; charset=utf-8"
            });
            response.headers_mut().insert(header::CONTENT_TYPE, kind);
            Ok::<_, Infallible>(response)
        }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    server.keep_alive(false).serve_connection(TokioIo::new(tcp), service).await
}

async fn respond(metrics: Arc<Metrics>, request: Request<()>) -> (StatusCode, String) {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        return (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into());
    }
    if let Some(rest) =
        request.uri().path().strip_prefix(fleet::PREFIX).filter(|_| metrics.serves_fleet)
    {
        let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
        // It is repeated for each node.
        let host = host.filter(|host| host.len() <= MAX_HOST_BYTES).unwrap_or_default();
        return fleet::respond(metrics.curator.get(), rest, host).await;
    }
    match request.uri().path() {
        "/healthz" => (StatusCode::OK, "ok\n".into()),
        // A reason may name paths and addresses, so only the phase is told.
        "/readyz" => match (metrics.status.current().phase, metrics.connected.get().is_some()) {
            (Phase::Running, true) => (StatusCode::OK, "ok\n".into()),
            (Phase::Running, false) => (StatusCode::SERVICE_UNAVAILABLE, "no curator\n".into()),
            (phase, _) => (StatusCode::SERVICE_UNAVAILABLE, format!("{phase}\n")),
        },
        "/metrics" => match tokio::task::spawn_blocking(move || metrics.read()).await {
            Ok(Ok(text)) => (StatusCode::OK, text),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "the metrics cannot be read\n".into()),
        },
        _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
    }
}
