//! One connection: its handshake, and its calls.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use hearth_client::queue;
use hearth_curator::{Api, Peer};
use hearth_pki::ChannelBinding;
use hearth_pki::tls::PEER_PROTOCOL;
use hearth_supervisor::Context;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::server::TlsStream;
use tonic::body::Body;

use super::acceptor::{Acceptor, Admission};
use super::quota::{MAX_CALLS, hold_through};
use super::turns::Turn;
use super::{Caller, ConnectionSlot, Listener, lock, pings};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const HTTP1_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a connection that is refused has to ask, and to be told why.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

/// For the head of an HTTP/1 request, and for what each stream has yet to send.
const BUFFER_BYTES: usize = 64 << 10;

/// What the node serves, for as long as that stays the same.
pub(super) struct Server {
    pub node: Listener,
    pub context: Context,
    pub acceptor: Arc<Acceptor>,
    pub config: Arc<ServerConfig>,
    pub api: Api,
}

struct Connection {
    server: Arc<Server>,
    peer: Arc<Peer>,
    caller: Caller,
    admission: Mutex<Admission>,
    /// A worker's, until its first call has been answered.
    turn: Mutex<Option<Turn>>,
}

pub(super) async fn serve(
    server: Arc<Server>,
    tcp: TcpStream,
    address: SocketAddr,
    slot: ConnectionSlot,
) -> anyhow::Result<()> {
    // Each stage is boxed, or a connection would keep room for all of them for as long as it lives.
    let handshaking = Box::pin(handshake(&server, tcp, address, slot));
    let Some((tls, slot, turn)) = handshaking.await? else { return Ok(()) };
    let session = tls.get_ref().1;
    let is_http2 = session.alpn_protocol() == Some(b"h2");
    let certificate = session.peer_certificates().and_then(|chain| chain.first());
    let binding = ChannelBinding::of(session)?;
    let peer = server.api.peer(address, binding, certificate.map(|der| der.as_ref()));
    let caller = Caller { binding, certificate: certificate.map(|der| der.as_ref().into()) };
    let admission = server.acceptor.admit(slot, address.ip(), server.api.known_as(&peer).as_ref());
    let admission = admission.context("there is no room for the connection")?;
    let time_limit = match admission {
        Admission::Refused { .. } => REFUSAL_TIMEOUT,
        _ if is_http2 => Duration::MAX,
        _ => HTTP1_TIMEOUT,
    };
    let mut http2 = hyper::server::conn::http2::Builder::new(Executor(server.context.clone()));
    pings::configure(&mut http2, peer.clone());
    let (admission, turn) = (Mutex::new(admission), Mutex::new(turn));
    let connection = Arc::new(Connection { server, peer, caller, admission, turn });
    // A stream outlasts the work of its first answer, so that too is boxed.
    let service =
        hyper::service::service_fn(move |request| Box::pin(connection.clone().answer(request)));
    let io = TokioIo::new(tls);
    if !is_http2 {
        // This is for fetching a registration. With no pings to find a silent client, there is one request.
        let served = hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(io, service);
        return Ok(timeout(time_limit, Box::pin(served)).await??);
    }
    let served = http2
        // Above the quota, so that a call too many is refused, and not left waiting in its client.
        .max_concurrent_streams(2 * MAX_CALLS as u32)
        .max_send_buf_size(BUFFER_BYTES)
        .serve_connection(io, service);
    Ok(timeout(time_limit, Box::pin(served)).await??)
}

/// `None` if it is a peer's, and has gone to the peers' thread.
async fn handshake(
    server: &Server,
    tcp: TcpStream,
    address: SocketAddr,
    slot: ConnectionSlot,
) -> anyhow::Result<Option<(Box<TlsStream<TcpStream>>, ConnectionSlot, Option<Turn>)>> {
    let (Acceptor { handshakes, turns, .. }, from) = (&*server.acceptor, address.ip());
    let (mut deadline, mut turn) = (Instant::now() + HANDSHAKE_TIMEOUT, None);
    let hello = async {
        tcp.set_nodelay(true)?;
        // One that has given up in the kernel's queue must cost nothing, or a long queue would never clear.
        ensure!(
            !tcp.ready(Interest::READABLE).await?.is_read_closed(),
            "the caller closed the connection"
        );
        let slot = handshakes.take_over(slot, from).await;
        Ok((LazyConfigAcceptor::new(Default::default(), tcp).await?, slot))
    };
    let (mut start, mut slot) = timeout_at(deadline, hello).await??;
    let offers = |protocol| {
        start.client_hello().alpn().is_some_and(|mut names| names.any(|name| name == protocol))
    };
    if offers(PEER_PROTOCOL) {
        return timeout_at(deadline, server.node.peers.hand_over(start, slot))
            .await?
            .map(|()| None);
    }
    if offers(queue::PROTOCOL) {
        let eviction = slot.eviction.clone();
        drop(slot);
        let room = || server.acceptor.free_caller_slots();
        turn = turns.wait(&mut start.io, from, room, || server.api.backlog()).await?;
        deadline = Instant::now() + HANDSHAKE_TIMEOUT;
        slot = timeout_at(deadline, handshakes.wait_to_enter(from, &eviction)).await?;
    }
    let tls = timeout_at(deadline, start.into_stream(server.config.clone())).await??;
    Ok(Some((Box::new(tls), slot, turn)))
}

impl Connection {
    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Infallible> {
        let Server { node, api, acceptor, .. } = &*self.server;
        let timer = node.calls.as_ref().map(|calls| calls.start(request.uri().path()));
        let call = lock(&self.admission).quota().and_then(|quota| quota.open());
        let read = acceptor.reads.open(request.uri().path(), self.caller.certificate.as_deref());
        let response = match call.and_then(|call| Ok((call, read?))) {
            Err(refusal) => Api::refuse(request.headers(), refusal),
            Ok((call, read)) => {
                let request = request.map(|body| call.meter(Body::new(body)));
                let path = request.uri().path();
                let own = node.services.iter().find(|service| path.starts_with(service.prefix));
                let response = if let Some(service) = own {
                    (service.answer)(self.caller.clone(), request).await?
                } else {
                    api.clone().handle(self.peer.clone(), request).await
                };
                self.promote_if_known();
                response.map(|body| hold_through(body, (call, read)))
            }
        };
        lock(&self.turn).take();
        timer.into_iter().for_each(|timer| timer.finish(&response));
        Ok(response)
    }

    /// A stranger may have registered, or shown that it is a locked node; an applicant may have been approved.
    fn promote_if_known(&self) {
        let mut admission = lock(&self.admission);
        if admission.may_become_known()
            && let Some(caller) = self.server.api.known_as(&self.peer)
            && let Some(caller_slot) = self.server.acceptor.caller_slot(&caller)
        {
            *admission = Admission::Known(caller_slot);
        }
    }
}

/// Runs each call as a task whose log lines are the listener's. It ends when its connection does.
#[derive(Clone)]
struct Executor(Context);

impl<F: Future<Output: Send + 'static> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, call: F) {
        tokio::spawn(self.0.attribute(call));
    }
}
