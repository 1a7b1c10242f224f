//! The port on which a worker's programs reach an API server that is ready. It stands in for a load balancer.
//!
//! It only carries bytes, so TLS is between each program and the API server.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Context as _;
use futures_util::future::select_ok;
use hearth_model::kubernetes::API_PORT;
use hearth_supervisor::{Context, Latest};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::Shared;
use super::api::Api;
use super::programs::pause;

pub(super) const PORT: u16 = 7837;
const CHECK_INTERVAL: Duration = Duration::from_secs(3);
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// Any user of the machine can connect.
const MAX_CONNECTIONS: usize = 1024;

/// Writes `chosen`.
pub(super) async fn run(
    (shared, chosen): (Shared, Latest<SocketAddr>),
    context: Context,
) -> anyhow::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT))
        .await
        .with_context(|| format!("cannot listen on port {PORT}"))?;
    let serve = async {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    Ok((client, _)) => drop(connections.spawn(carry(client, chosen.clone()))),
                    // There are no file descriptors left.
                    Err(_) => sleep(CHECK_INTERVAL).await,
                },
                Some(_) = connections.join_next() => {}
            }
        }
    };
    tokio::select! {
        never = choose(&shared, &chosen, &context) => match never {},
        never = serve => never,
    }
}

/// Stays with one API server for as long as that is ready, or no other is.
async fn choose(shared: &Shared, chosen: &Latest<SocketAddr>, context: &Context) -> Infallible {
    let (mut published, mut since) = (None, Instant::now());
    loop {
        let nodes = shared.nodes.wait().await;
        let controllers =
            nodes.all.values().filter(|node| node.is_controller && !node.is_suspended);
        let mut servers: Vec<_> = controllers
            .filter_map(|node| Some(Api::new(shared, "kubelet", (node.address?, API_PORT))))
            .collect();
        fastrand::shuffle(&mut servers);
        // The first to answer is the nearest, or the least busy.
        let ask = |api: Api| {
            Box::pin(async move { if api.is_ready().await { Ok(api) } else { Err(()) } })
        };
        let found = if servers.is_empty() {
            Err(())
        } else {
            select_ok(servers.into_iter().map(ask)).await.map(|(api, _)| api)
        };
        let Ok(api) = found else {
            pause(since).await;
            continue;
        };
        if chosen.get() != Some(api.address) {
            tracing::info!("the node now calls the API server at {}", api.address);
            chosen.publish_in(&mut published, api.address);
        }
        context.healthy();
        loop {
            sleep(CHECK_INTERVAL).await;
            if !api.is_ready().await {
                break;
            }
        }
        since = Instant::now();
    }
}

/// A connection ends when another server is chosen. A client would take most of a minute to give up a dead one.
async fn carry(mut client: TcpStream, chosen: Latest<SocketAddr>) -> anyhow::Result<()> {
    let (mut changes, address) =
        (chosen.subscribe(), chosen.get().context("no API server is ready")?);
    let mut server = timeout(CONNECT_DEADLINE, TcpStream::connect(address)).await??;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    tokio::select! {
        copied = tokio::io::copy_bidirectional(&mut client, &mut server) => Ok(copied.map(drop)?),
        _ = changes.wait_for(|now| *now != Some(address)) => Ok(()),
    }
}
