//! Moving the session to another connection while the old one still works: back to the node's first curator, or to
//! have another heartbeat.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hearth_client::Client;
use hearth_model::Address;
use hearth_proto::v1::GetInfoRequest;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::Current;

/// How long the old stream stays beside the new one. The new curator records the node's presence meanwhile.
pub(super) const OVERLAP: Duration = Duration::from_secs(8);
/// While calls keep failing, each makes a connection. The session must not follow them all.
const LEAST_STAY: Duration = Duration::from_secs(30);
/// The wait between tries doubles so many times.
const DOUBLINGS: u32 = 3;

pub(super) struct Move {
    /// It has the connection to use. With none, a new one is made.
    pub client: Option<Client>,
    pub current: Current,
    /// Keeps the node present, until it is dropped.
    pub old_stream: Box<dyn Send>,
}

/// Resolves when a call has failed and made another connection, which the curator pings at the usual rate.
pub(super) async fn second_connection(dials: &mut watch::Receiver<()>, opened: Instant) {
    sleep_until(opened + LEAST_STAY).await;
    // The session has the client, and so the sender.
    _ = dials.changed().await;
}

/// The tries to reach the first curator of the node's list, while the node is at another.
#[derive(Default)]
pub(super) struct Return {
    /// Since the node was last there. A curator that answers and does not serve is tried ever more seldom too.
    moves: u32,
    pending: Option<(Address, BoxFuture<'static, Client>)>,
}

impl Return {
    /// Takes in where the node should be, and the time within which it is to go there.
    pub fn aim(
        &mut self,
        client: &Client,
        here: &Address,
        first: Option<(Address, Duration)>,
        at_once: bool,
    ) {
        let Some((first, within)) = first.filter(|(first, _)| first != here) else {
            return *self = Self::default();
        };
        if self.pending.as_ref().is_none_or(|(pending, _)| *pending != first) {
            let tries = reach(client.clone(), first.clone(), within, self.moves, at_once);
            self.pending = Some((first, tries.boxed()));
        }
    }

    /// The tries use the session's client, so they end with its stream.
    pub fn pause(&mut self) {
        self.pending = None;
    }

    /// A client that is connected to the first curator.
    pub async fn arrived(&mut self) -> Client {
        let Some((_, tries)) = &mut self.pending else { return std::future::pending().await };
        let client = tries.await;
        (self.moves, self.pending) = (self.moves.saturating_add(1), None);
        client
    }
}

async fn reach(
    client: Client,
    first: Address,
    within: Duration,
    mut tries: u32,
    mut at_once: bool,
) -> Client {
    loop {
        if !std::mem::take(&mut at_once) {
            // At random, or a curator that returns would meet its whole share at once.
            sleep(within.mul_f64(fastrand::f64() * f64::from(1 << tries.min(DOUBLINGS)))).await;
        }
        let mut target = client.target();
        target.endpoints = vec![first.clone()];
        let there = Client::new(target);
        let ask = there
            .call("GetInfo", async |curator| curator.cluster().get_info(GetInfoRequest {}).await);
        if ask.await.is_ok() {
            return there;
        }
        tries = tries.saturating_add(1);
    }
}
