//! The node's one port, open in every phase.

mod acceptor;
mod connection;
mod pings;
mod pool;
mod quota;
mod reads;
mod turns;

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::anyhow;
use futures_util::future::BoxFuture;
use hearth_curator::{Api, Curator};
use hearth_pki::tls::{Credential, server_config};
use hearth_pki::{ChannelBinding, PrivateKey};
use hearth_supervisor::{Context, Latest};
use http::{Request, Response};
pub(crate) use pool::ConnectionSlot;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::rustls::ServerConfig;
use tonic::body::Body;

use self::acceptor::Acceptor;
use self::connection::Server;
use super::{Calls, Peers, Port};

const BACKLOG: i32 = 4096;
/// A pause for when `accept` fails, which it does at once while there are no file descriptors.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Listener {
    pub address: SocketAddr,
    /// Written here.
    pub port: Port,
    pub curator: Latest<Curator>,
    /// The node's certificate, while it is running.
    pub credential: Latest<Credential>,
    pub peers: Arc<Peers>,
    pub services: Vec<NodeService>,
    /// There if anyone can ask for metrics.
    pub calls: Option<Calls>,
}

/// A gRPC service that the node answers itself, with or without a curator.
#[derive(Clone)]
pub(crate) struct NodeService {
    /// How the paths of its methods start.
    pub prefix: &'static str,
    pub answer: Arc<dyn Fn(Caller, Request<Body>) -> Answering + Send + Sync>,
}

/// What a handshake has shown of a [`NodeService`]'s caller.
#[derive(Clone)]
pub(crate) struct Caller {
    pub binding: ChannelBinding,
    /// In DER. The caller holds its key; nothing else about it has been checked.
    pub certificate: Option<Arc<[u8]>>,
}

type Answering = BoxFuture<'static, Result<Response<Body>, Infallible>>;

pub(crate) async fn run(node: Listener, context: Context) -> anyhow::Result<()> {
    let address = node.address;
    let listener = bind(address).map_err(|error| {
        let advice = match error.kind() {
            io::ErrorKind::AddrInUse => {
                "stop the program that uses the port, or choose another port with --listen"
            }
            _ => "choose another address with --listen",
        };
        anyhow!("cannot listen on {address}: {error}; {advice}")
    })?;
    let _bound = node.port.bound.publish(listener.local_addr()?);
    tracing::info!("listening on {}", listener.local_addr()?);
    context.healthy();

    let (placeholder, acceptor) =
        (Credential::self_signed(&PrivateKey::generate())?, Acceptor::new());
    let (mut curators, mut credentials) = (node.curator.subscribe(), node.credential.subscribe());
    loop {
        let curator = curators.borrow_and_update().clone();
        let (is_member, is_running) = (curator.is_some(), credentials.borrow().is_some());
        let api = Api::new(curator.clone(), is_member || is_running).await?;
        let config = tls_config(&node, curator, &placeholder);
        let (node, context, acceptor) = (node.clone(), context.clone(), acceptor.clone());
        let server = Arc::new(Server { node, context, acceptor, config, api });
        // What the node serves has changed, so its connections end: their callers must look again.
        tokio::select! {
            // A caller that has come since the change must not be accepted only to be cut off.
            biased;
            _ = curators.changed() => {}
            _ = credentials.wait_for(|credential| credential.is_some() != is_running), if !is_member => {}
            never = accept(&listener, server) => match never {},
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

fn tls_config(
    node: &Listener,
    curator: Option<Curator>,
    placeholder: &Credential,
) -> Arc<ServerConfig> {
    let (own, placeholder) = (node.credential.clone(), placeholder.clone());
    server_config(move || match &curator {
        Some(curator) => {
            curator.credential().inspect_err(|refusal| tracing::error!("{refusal}")).ok()
        }
        None => own.get().or_else(|| Some(placeholder.clone())),
    })
}

async fn accept(listener: &TcpListener, server: Arc<Server>) -> Infallible {
    let (mut connections, acceptor) = (JoinSet::new(), &server.acceptor);
    loop {
        let accepted = tokio::select! {
            biased;
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let (tcp, peer) = match accepted {
            Ok((tcp, peer)) => (tcp, SocketAddr::new(peer.ip().to_canonical(), peer.port())),
            Err(error) => {
                acceptor.warn("accept", format_args!("cannot accept a connection: {error}"));
                acceptor.clear_out();
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        // Everyone behind it waits too, so this must be the pool whose grace is short.
        let (slot, own) =
            (acceptor.queue.wait_to_enter(peer.ip(), &Default::default()).await, server.clone());
        connections.spawn(server.context.attribute(async move {
            let eviction = slot.eviction.clone();
            let served = std::pin::pin!(connection::serve(own, tcp, peer, slot));
            match eviction.cuts_short(served).await {
                Some(Ok(())) => {}
                Some(Err(error)) => tracing::debug!("the connection from {peer} ended: {error:#}"),
                None => tracing::debug!(
                    "the connection from {peer} was closed to make room for another"
                ),
            }
        }));
    }
}

/// No invariant here spans a panic, so a poisoned lock is still good.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
