//! Making a connection: TCP, then TLS, then the checks of the curator, then HTTP/2.
//!
//! Every connection to a curator, from a node or from `ctl`, is made here.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hearth_model::{Address, NodeId, Reason, Refusal, format_duration, format_time};
use hearth_pki::ChannelBinding;
use hearth_pki::succession::Anchor;
use hearth_pki::tls::{
    Credential, CuratorCheck, Distrust, Trust, VerifiedCurator, neighbour_client_config,
    unverified_client_config,
};
use hearth_proto::convert::{successions_from_wire, time_from_wire};
use hearth_proto::to_refusal;
use hearth_proto::v1::authority_service_client::AuthorityServiceClient;
use hearth_proto::v1::neighbour_service_client::NeighbourServiceClient;
use hearth_proto::v1::rescue_service_client::RescueServiceClient;
use hearth_proto::v1::{self, GetInfoRequest};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::ClientConfig;
use tonic::transport::{Channel, Endpoint};

use crate::proxy::proxy_for;
use crate::queue::{self, Timers, Waited};
use crate::route::{Route, by_any, race, unavailable};
use crate::silence::{Silence, Watched};
use crate::target::Target;

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A neighbour is near, and there is another source.
const NEIGHBOUR_DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 64 << 20;
const INTERCEPTS: &str = "the proxy intercepts TLS. No certificate of the proxy's can be trusted; have it pass this address through";

/// One TLS connection to one verified curator. It is never made again, so its binding stays true.
#[derive(Clone)]
#[non_exhaustive]
pub struct Connection {
    pub address: Address,
    pub curator: VerifiedCurator,
    pub binding: ChannelBinding,
    pub channel: Channel,
    /// There if the curator was trusted only after following its successions.
    pub(crate) followed: Option<Arc<Anchor>>,
    /// There unless it sends pings.
    silence: Option<Silence>,
}

impl Connection {
    /// Takes in how often the curator pings it. Returns whether that is more often than before, which the curator
    /// begins only after its next ping. The connection may be given up before then.
    pub fn set_heartbeat(&self, heartbeat: Duration) -> bool {
        self.silence.as_ref().is_some_and(|silence| silence.set_heartbeat(heartbeat) > heartbeat)
    }

    /// Must follow each message that gets no answer. A curator does not ping a caller that it hears from, so this makes
    /// it speak when it has been silent for long.
    pub async fn keep_alive(&self) -> Result<(), Refusal> {
        if self.silence.as_ref().is_some_and(Silence::is_long) {
            self.probe().await
        } else {
            Ok(())
        }
    }

    /// Fails unless the curator answers soon.
    pub async fn probe(&self) -> Result<(), Refusal> {
        let answer = tokio::time::timeout(PING_TIMEOUT, time_at(self)).await;
        answer.map_err(|_| unavailable("the curator does not answer"))?.map(drop)
    }
}

macro_rules! clients {
    ($($method:ident: $module:ident::$client:ident, $_server:path;)+) => {
        impl Connection {$(
            pub fn $method(&self) -> v1::$module::$client<Channel> {
                v1::$module::$client::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
            }
        )+}
    };
}
hearth_proto::curator_services!(clients);

/// A connection to whatever is at an address, to rescue a locked node. Nothing about it is verified.
pub async fn dial_locked(
    address: &Address,
) -> Result<(ChannelBinding, RescueServiceClient<Channel>), Refusal> {
    let (binding, channel) = dial_unverified(address).await?;
    Ok((binding, RescueServiceClient::new(channel)))
}

/// A connection to whatever is at an address. It is never made again, so a proof on it stays true.
pub async fn dial_unverified(address: &Address) -> Result<(ChannelBinding, Channel), Refusal> {
    dial_node(address, unverified_client_config(), DIAL_TIMEOUT).await
}

/// A connection to whatever is at an address, to read artifacts. The caller verifies every byte.
pub async fn dial_neighbour(
    address: &Address,
    credential: Option<&Credential>,
) -> Result<NeighbourServiceClient<Channel>, Refusal> {
    let config = neighbour_client_config(credential);
    Ok(NeighbourServiceClient::new(dial_node(address, config, NEIGHBOUR_DIAL_TIMEOUT).await?.1))
}

/// A connection to whatever is at an address, on which the caller shows a key. It is never made again, so a proof on
/// it stays true.
pub async fn dial_as(
    address: &Address,
    credential: &Credential,
) -> Result<(ChannelBinding, Channel), Refusal> {
    dial_node(address, neighbour_client_config(Some(credential)), NEIGHBOUR_DIAL_TIMEOUT).await
}

async fn dial_node(
    address: &Address,
    config: Arc<ClientConfig>,
    timeout: Duration,
) -> Result<(ChannelBinding, Channel), Refusal> {
    let timers = Timers::default();
    let dial = by_any(address, None, &timers, |route| open_unverified(route, config.clone()));
    tokio::time::timeout(timeout, dial).await.map_err(|_| unavailable("it does not answer"))?
}

async fn open_unverified(
    route: Route,
    config: Arc<ClientConfig>,
) -> Result<(ChannelBinding, Channel), Refusal> {
    let tls = start_tls(&route, config, None).await?;
    let tls = tls.map_err(|error| unavailable(format_args!("TLS failed: {error}")))?;
    open_channel(tls, "node", None).await
}

/// The first endpoint that proves to be a curator. The error says what was wrong with each.
pub(crate) async fn any(target: &Target, timers: &Timers) -> Result<Connection, Refusal> {
    let mut waiting: Vec<&Address> = Vec::new();
    for address in &target.endpoints {
        if !waiting.contains(&address) {
            waiting.push(address);
        }
    }
    let dial = |address| async move {
        let dial = pin!(by_route(target, address, timers, |route| dated(target, route, timers)));
        timers.timeout(DIAL_TIMEOUT, dial).await.unwrap_or_else(|| Err(silence(target, address)))
    };
    race(waiting, timers, dial).await.map_err(summarise)
}

async fn by_route<Attempt: Future<Output = Result<Connection, Refusal>>>(
    target: &Target,
    address: &Address,
    timers: &Timers,
    attempt: impl Fn(Route) -> Attempt,
) -> Result<Connection, Refusal> {
    let proxy = if target.direct.contains(address) { None } else { proxy_for(address)? };
    by_any(address, proxy, timers, attempt).await
}

fn silence(target: &Target, address: &Address) -> Refusal {
    match proxy_for(address).ok().flatten().filter(|_| !target.direct.contains(address)) {
        Some(proxy) => unavailable(format_args!("it does not answer through the proxy {proxy}")),
        None => unavailable("it does not answer"),
    }
}

fn summarise(mut failures: Vec<(&Address, Refusal)>) -> Refusal {
    failures.sort_by_key(|(address, _)| *address);
    let Some((_, first)) = failures.first() else {
        return unavailable("no curator's address is known; give one with --endpoint");
    };
    let agree = failures.iter().all(|(_, refusal)| refusal.reason == first.reason);
    let each: Vec<_> =
        failures.iter().map(|(address, refusal)| format!("{address}: {refusal}")).collect();
    // One curator may have the wrong time itself. Two show that waiting for another will not help.
    if failures.iter().filter(|(_, refusal)| refusal.reason == Reason::ClockSkew).count() > 1 {
        let message =
            format!("this machine's clock seems wrong: no curator at {}", each.join("; nor at "));
        return Refusal::new(Reason::ClockSkew, message);
    }
    let reason = if agree { first.reason } else { Reason::Unavailable };
    let advice = if reason == Reason::Unavailable {
        "; start a member, or give its address with --endpoint"
    } else {
        ""
    };
    Refusal::new(reason, format!("no curator at {}{advice}", each.join("; nor at ")))
}

/// The time by the clock of the curator at an address. Its certificate's chain, name and epoch are
/// checked, and its dates are not, so the target's credential is not shown.
pub async fn ask_time(target: &Target, address: &Address) -> Result<(NodeId, Timestamp), Refusal> {
    let ask = async {
        let target = &Target { credential: None, may_be_queued: false, ..target.clone() };
        let timers = &Timers::default();
        let connection =
            by_route(target, address, timers, |route| undated(target, route, timers)).await?;
        Ok((connection.curator.node, time_at(&connection).await?))
    };
    tokio::time::timeout(DIAL_TIMEOUT, ask).await.map_err(|_| silence(target, address))?
}

async fn dated(target: &Target, route: Route, timers: &Timers) -> Result<Connection, Refusal> {
    let connection = undated(target, route, timers).await?;
    if !connection.curator.validity.covers(Timestamp::now(), target.clock_leeway) {
        // Only the public call is made on a connection whose dates are wrong.
        let clocks = describe_clocks(Timestamp::now(), time_at(&connection).await?);
        let message = format!("its certificate is out of date here, because {clocks}");
        return Err(Refusal::new(Reason::ClockSkew, message));
    }
    Ok(connection)
}

/// Says how two clocks differ, and what to do about it.
pub fn describe_clocks(here: Timestamp, curator: Timestamp) -> String {
    let apart =
        Duration::from_secs(here.duration_since(curator).abs().as_secs_f64().round() as u64);
    format!(
        "the clocks are {} apart: this machine's says {}, and the curator's says {}; correct the wrong clock",
        format_duration(apart),
        format_time(here),
        format_time(curator),
    )
}

async fn time_at(connection: &Connection) -> Result<Timestamp, Refusal> {
    let info = connection.cluster().get_info(GetInfoRequest {}).await.map_err(to_refusal)?;
    time_from_wire(info.into_inner().time).ok_or_else(|| unavailable("it gave no time"))
}

/// A connection to a curator whose certificate may be out of date.
async fn undated(target: &Target, route: Route, timers: &Timers) -> Result<Connection, Refusal> {
    let (mut outcome, mut followed) =
        (handshake(target, target.trust.clone(), &route, timers).await?, None);
    if let Err((distrust, true)) = &outcome {
        let asked = Box::pin(follow_at(&target.trust, &route)).await;
        followed = asked.map_err(|why| {
            unavailable(format_args!("{distrust}, and it gives no successions ({why})"))
        })?;
    }
    if let Some(anchor) = &followed {
        outcome = handshake(target, Trust::Anchor(anchor.clone()), &route, timers).await?;
    }
    let (tls, curator) = outcome.map_err(|(distrust, _)| match distrust {
        Distrust::NotCurator if route.proxy.is_some() => {
            unavailable(format_args!("{distrust}; or else {INTERCEPTS}"))
        }
        // A curator may be a moment behind the others in a rotation.
        Distrust::NotCurator | Distrust::Replaced(_) => unavailable(distrust),
        _ => Refusal::new(Reason::Untrusted, distrust.to_string()),
    })?;
    if curator.epoch < target.epoch {
        return Err(Refusal::new(
            Reason::Untrusted,
            format!(
                "it is from epoch {}, and the cluster has moved on to epoch {}",
                curator.epoch, target.epoch
            ),
        ));
    }
    // Not `Untrusted`: a curator that is only a moment behind the others is worth another try.
    if let Some(roster) = curator.roster.filter(|roster| *roster < target.roster) {
        return Err(unavailable(format_args!(
            "its list of members is out of date (generation {}, and the cluster has reached {}); its disk may be an old copy",
            roster.generation, target.roster.generation
        )));
    }
    let silence = (!target.sends_pings).then(Silence::new);
    let (binding, channel) = open_channel(tls, curator.domain.as_str(), silence.clone()).await?;
    Ok(Connection { address: route.to, curator, binding, channel, followed, silence })
}

/// With a distrust comes whether the server may have successions that end it.
async fn handshake(
    target: &Target,
    trust: Trust,
    route: &Route,
    timers: &Timers,
) -> Result<Result<(TlsStream<TcpStream>, VerifiedCurator), (Distrust, bool)>, Refusal> {
    let (config, check) = CuratorCheck::client_config(trust, target.credential.as_ref());
    let queue = target.may_be_queued.then_some(timers);
    match (start_tls(route, config, queue).await?, check.verdict()) {
        (Ok(tls), Some(Ok(curator))) => Ok(Ok((tls, curator))),
        (_, Some(Err(distrust))) => Ok(Err((distrust, check.may_be_successor()))),
        // A curator's certificate is Ed25519, and this client takes no other. So a proxy's own fails before it is shown.
        (Err(error), None)
            if route.proxy.is_some() && error.kind() == io::ErrorKind::InvalidData =>
        {
            Err(unavailable(format_args!("something else answers ({error}), so {INTERCEPTS}")))
        }
        (Err(error), _) => Err(unavailable(format_args!("TLS failed: {error}"))),
        (Ok(_), None) => Err(unavailable("it showed no certificate")),
    }
}

/// Where the successions of whatever is at an address lead, if that is further. No key is shown to it.
async fn follow_at(trust: &Trust, route: &Route) -> Result<Option<Arc<Anchor>>, Refusal> {
    let mut server = AuthorityServiceClient::new(
        open_unverified(route.clone(), unverified_client_config()).await?.1,
    );
    let chain = match server.get_successions(successions_request(trust)).await.map_err(to_refusal) {
        Ok(reply) => successions_from_wire(&reply.into_inner().successions),
        Err(refusal) if refusal.reason == Reason::Unavailable => return Err(refusal),
        // Such as another cluster of an earlier release.
        Err(_) => Vec::new(),
    };
    Ok(trust.follow(&chain).filter(|anchor| Some(anchor) != trust.anchor()))
}

pub(crate) fn successions_request(trust: &Trust) -> v1::GetSuccessionsRequest {
    v1::GetSuccessionsRequest {
        from: trust.anchor().map(|anchor| anchor.statement().position.into()),
    }
}

/// The outer error is from before TLS. With timers, the server may put the caller in its queue.
async fn start_tls(
    route: &Route,
    config: Arc<ClientConfig>,
    queue: Option<&Timers>,
) -> Result<io::Result<TlsStream<TcpStream>>, Refusal> {
    // An IP address as the name sends no SNI; the check goes by the certificate alone.
    let (name, tcp) = (route.first_hop.ip().into(), route.connect().await?);
    let connector = TlsConnector::from(config);
    let Some(timers) = queue else { return Ok(connector.connect(name, tcp).await) };
    let (protocols, mut hello) = (vec![b"h2".into(), queue::PROTOCOL.into()], Vec::new());
    // rustls takes no notice before the server's hello, so it gets the socket only then.
    let mut connecting = (connector.with_alpn(protocols))
        .connect_with(name, tcp, |session| drop(session.write_tls(&mut hello)));
    let wait = async {
        let Some(tcp) = connecting.get_mut() else { return Ok(Waited::ItsTurn) };
        tcp.write_all(&std::mem::take(&mut hello)).await?;
        timers.wait_in_queue(tcp).await
    };
    match wait.await {
        Ok(Waited::ItsTurn) => Ok(connecting.await),
        // Until the dial's time is up, since a failure would have the next curator dialled at once.
        Ok(Waited::Elsewhere) => {
            drop(connecting);
            std::future::pending().await
        }
        Err(error) => Ok(Err(error)),
    }
}

/// It sends pings, unless it is given a `silence` to watch.
async fn open_channel(
    tls: TlsStream<TcpStream>,
    authority: &str,
    silence: Option<Silence>,
) -> Result<(ChannelBinding, Channel), Refusal> {
    let binding = ChannelBinding::of(tls.get_ref().1).map_err(unavailable)?;
    let endpoint = Endpoint::from_static("http://curator")
        .origin(format!("https://{authority}").parse().map_err(unavailable)?);
    let channel = match silence {
        Some(silence) => connect_over(endpoint, Watched::new(tls, silence)).await,
        None => {
            let pinging =
                endpoint.http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_TIMEOUT);
            connect_over(pinging, tls).await
        }
    };
    Ok((binding, channel?))
}

async fn connect_over(
    endpoint: Endpoint,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<Channel, Refusal> {
    let mut stream = Some(TokioIo::new(stream));
    let only_once = tower::service_fn(move |_| {
        std::future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
    });
    endpoint.connect_with_connector(only_once).await.map_err(unavailable)
}
