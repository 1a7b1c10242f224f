//! `/metrics`, `/healthz` and `/readyz`, in plain HTTP and to anyone.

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
use crate::workers::ServiceStatuses;

const MAX_CONNECTIONS: usize = 64;
/// For a connection, which serves one request.
const DEADLINE: Duration = Duration::from_secs(10);

/// Where the metrics are served, and what they are read from.
pub(crate) struct Metrics {
    pub address: SocketAddr,
    pub status: StatusBoard,
    pub tree: Tree,
    pub calls: Option<Calls>,
    pub cluster: KnownCluster,
    pub peers: Arc<Peers>,
    pub curator: Latest<Curator>,
    pub storage: Latest<Storage>,
    pub connected: Latest<()>,
    pub services: ServiceStatuses,
}

pub(crate) async fn serve(metrics: Arc<Metrics>, context: Context) -> anyhow::Result<()> {
    let address = metrics.address;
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
            let (status, body) = respond(metrics, request).await;
            let mut response = Response::new(body);
            *response.status_mut() = status;
            let kind = header::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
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
    match request.uri().path() {
        "/healthz" => (StatusCode::OK, "ok\n".into()),
        // A reason may name paths and addresses, so only the phase is told.
        "/readyz" => match (metrics.status.current().phase, metrics.connected.get().is_some()) {
            (Phase::Running, true) => (StatusCode::OK, "ok\n".into()),
            (Phase::Running, false) => (StatusCode::SERVICE_UNAVAILABLE, "no curator\n".into()),
            (phase, _) => (StatusCode::SERVICE_UNAVAILABLE, format!("{phase}\n")),
        },
        "/metrics" => match tokio::task::spawn_blocking(move || readings::all(&metrics)).await {
            Ok(Ok(text)) => (StatusCode::OK, text),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "the metrics cannot be read\n".into()),
        },
        _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
    }
}
