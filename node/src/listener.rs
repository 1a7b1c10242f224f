//! The node's one port, open in every phase.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use hearth_curator::{Api, Curator};
use hearth_pki::tls::{Credential, PEER_PROTOCOL, server_config};
use hearth_pki::{ChannelBinding, PrivateKey};
use hearth_proto::v1::rescue_service_server::RescueServiceServer;
use hearth_supervisor::Context;
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tower::ServiceExt;

use crate::{Daemon, rescue};

const BACKLOG: i32 = 4096;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const HTTP1_TIMEOUT: Duration = Duration::from_secs(30);
/// Together, the longest that a silent node counts as present.
const PING_INTERVAL: Duration = Duration::from_secs(4);
const PING_TIMEOUT: Duration = Duration::from_secs(8);
/// A pause for when `accept` fails, which it does at once while there are no file descriptors.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Reads `curator` and `credential`; writes `bound`.
pub(crate) async fn run(daemon: Daemon, context: Context) -> anyhow::Result<()> {
    let address = daemon.options.listen;
    let listener = bind(address).map_err(|error| {
        let advice = match error.kind() {
            io::ErrorKind::AddrInUse => {
                "stop whatever has the port, or choose another with --listen"
            }
            _ => "choose another address with --listen",
        };
        anyhow!("cannot listen on {address}: {error}; {advice}")
    })?;
    let _bound = daemon.bound.publish(listener.local_addr()?);
    tracing::info!("listening on {}", listener.local_addr()?);
    context.healthy();

    let placeholder = Credential::self_signed(&PrivateKey::generate())?;
    let (mut curators, mut credentials) =
        (daemon.curator.subscribe(), daemon.credential.subscribe());
    loop {
        let curator = curators.borrow_and_update().clone();
        let (is_member, is_running) = (curator.is_some(), credentials.borrow().is_some());
        let api = Api::new(curator.clone(), is_member || is_running).await?;
        let acceptor = acceptor(&daemon, curator, &placeholder);
        // What the node serves has changed, so its connections end: their callers must look again.
        tokio::select! {
            never = accept(&listener, &acceptor, &api, &context) => match never {},
            _ = curators.changed() => {}
            _ = credentials.wait_for(|credential| credential.is_some() != is_running), if !is_member => {}
        }
    }
}

pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        // A kernel without IPv6.
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return bind((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

#[derive(Clone)]
struct Acceptor {
    daemon: Daemon,
    config: Arc<ServerConfig>,
}

fn acceptor(daemon: &Daemon, curator: Option<Curator>, placeholder: &Credential) -> Acceptor {
    let (own, placeholder) = (daemon.credential.clone(), placeholder.clone());
    let config = server_config(move || match &curator {
        Some(curator) => {
            curator.credential().inspect_err(|refusal| tracing::error!("{refusal}")).ok()
        }
        None => own.get().or_else(|| Some(placeholder.clone())),
    });
    Acceptor { daemon: daemon.clone(), config }
}

async fn accept(
    listener: &TcpListener,
    acceptor: &Acceptor,
    api: &Api,
    context: &Context,
) -> Infallible {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((tcp, peer)) => {
                    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
                    let served = serve(tcp, peer, acceptor.clone(), api.clone(), Executor(context.clone()));
                    connections.spawn(context.attribute(async move {
                        if let Err(error) = served.await {
                            tracing::debug!("the connection from {peer} ended: {error:#}");
                        }
                    }));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            },
            Some(_) = connections.join_next() => {}
        }
    }
}

async fn serve(
    tcp: TcpStream,
    address: SocketAddr,
    acceptor: Acceptor,
    api: Api,
    executor: Executor,
) -> anyhow::Result<()> {
    tcp.set_nodelay(true)?;
    let start =
        timeout(HANDSHAKE_TIMEOUT, LazyConfigAcceptor::new(Default::default(), tcp)).await??;
    if start.client_hello().alpn().is_some_and(|mut names| names.any(|name| name == PEER_PROTOCOL))
    {
        return acceptor.daemon.peers.hand_over(start);
    }
    let tls = timeout(HANDSHAKE_TIMEOUT, start.into_stream(acceptor.config)).await??;
    let session = tls.get_ref().1;
    let is_http2 = session.alpn_protocol() == Some(b"h2");
    let certificate = session.peer_certificates().and_then(|chain| chain.first());
    let binding = ChannelBinding::of(session)?;
    let peer = api.peer(address, binding, certificate.map(|der| der.as_ref()));
    let rescue = RescueServiceServer::new(rescue::Service(acceptor.daemon.clone(), binding));
    let service = hyper::service::service_fn(move |request: http::Request<_>| {
        let (api, peer, rescue) = (api.clone(), peer.clone(), rescue.clone());
        let timer = acceptor.daemon.calls.as_ref().map(|calls| calls.start(request.uri().path()));
        async move {
            let request = request.map(tonic::body::Body::new);
            let response = match request.uri().path().starts_with(rescue::PATH) {
                true => rescue.oneshot(request).await?,
                false => api.handle(peer, request).await,
            };
            timer.into_iter().for_each(|timer| timer.finish(&response));
            Ok::<_, Infallible>(response)
        }
    });
    if !is_http2 {
        // This is for fetching a registration. With no pings to find a silent client, there is one request.
        let connection = hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(tls), service);
        return Ok(timeout(HTTP1_TIMEOUT, connection).await??);
    }
    hyper::server::conn::http2::Builder::new(executor)
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .serve_connection(TokioIo::new(tls), service)
        .await?;
    Ok(())
}

/// Runs each call as a task whose log lines are the listener's. It ends when its connection does.
#[derive(Clone)]
struct Executor(Context);

impl<F: Future<Output: Send + 'static> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, call: F) {
        tokio::spawn(self.0.attribute(call));
    }
}
