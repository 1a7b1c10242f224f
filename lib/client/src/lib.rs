//! A client for a cluster's curators, which fails over between their endpoints.
//!
//! It sends nothing until the server has shown a curator's certificate from a trusted CA, current by
//! this machine's clock, and of an epoch and a roster no earlier than the latest that the client has seen.
//! If the CA has been replaced, the client first follows the signed successions from the CA that it has.

mod dial;
mod proxy;
#[doc(hidden)]
pub mod queue;
mod route;
mod silence;
mod target;

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use dial::{
    Connection, ask_time, describe_clocks, dial_as, dial_locked, dial_neighbour, dial_unverified,
};
use hearth_model::{Reason, Refusal, RosterVersion, format_duration};
use hearth_pki::succession::Anchor;
use hearth_pki::tls::Trust;
use hearth_pki::{CaBundle, ClaimSecret};
use hearth_proto::convert::{bundle_from_wire, successions_from_wire};
use hearth_proto::to_refusal;
use hearth_proto::v1::ProveClaimRequest;
pub use proxy::{proxy_for, set_proxy};
use queue::Timers;
pub use route::resolve;
pub use target::{DEFAULT_CLOCK_LEEWAY, Target};
use tokio::sync::watch;
use tonic::{Response, Status, Streaming};

/// Keeps one connection, and makes another when that breaks. Clones share it.
#[derive(Clone)]
pub struct Client(Arc<Mutex<State>>);

struct State {
    target: Target,
    connection: Option<Connection>,
    dials: watch::Sender<()>,
}

impl Client {
    pub fn new(target: Target) -> Self {
        Self(Arc::new(Mutex::new(State { target, connection: None, dials: Default::default() })))
    }

    /// Changes how later connections are made. The one that is open stays in use, unless its epoch is over.
    pub fn retarget(&self, change: impl FnOnce(&mut Target)) {
        change(&mut self.state().target);
    }

    /// Has the next call make a new connection. Open streams keep the old one.
    pub fn disconnect(&self) {
        self.state().connection = None;
    }

    /// Changes each time that it has made a connection.
    pub fn dials(&self) -> watch::Receiver<()> {
        self.state().dials.subscribe()
    }

    /// Whom it calls now, and as whom.
    pub fn target(&self) -> Target {
        self.state().target.clone()
    }

    /// The highest epoch seen so far.
    pub fn epoch(&self) -> u64 {
        self.state().target.epoch
    }

    /// The latest roster seen so far.
    pub fn roster(&self) -> RosterVersion {
        self.state().target.roster
    }

    /// Makes a call, which must be safe to repeat: if it fails on a connection that had been lying
    /// open, it is made once more on a new one. `name` is for messages.
    pub async fn call<T, Call>(
        &self,
        name: &str,
        call: impl Fn(Connection) -> Call,
    ) -> Result<T, Refusal>
    where
        Call: Future<Output = Result<Response<T>, Status>>,
    {
        let (open, timeout) = {
            let state = self.state();
            let is_current = |open: &Connection| open.curator.epoch >= state.target.epoch;
            (state.connection.clone().filter(is_current), state.target.timeout)
        };
        let timers = Timers::default();
        let attempts = async {
            if let Some(connection) = open {
                match self.attempt(name, call(connection)).await {
                    Err(refusal) if refusal.reason == Reason::Unavailable => {}
                    outcome => return outcome,
                }
            }
            self.attempt(name, call(self.connect(&timers).await?)).await
        };
        timers.timeout(timeout, pin!(attempts)).await.unwrap_or_else(|| {
            self.disconnect();
            let message = format!("no curator answered {name} within {}", format_duration(timeout));
            Err(Refusal::new(Reason::TimedOut, message))
        })
    }

    /// Has the cluster prove that it knows the claim secret, which is never sent, and returns the CAs
    /// that the proof vouches for. The client must call with the owner key.
    pub async fn verify_claim(&self, secret: &ClaimSecret) -> Result<CaBundle, Refusal> {
        let prove = self.call("ProveClaim", async |connection| {
            let reply = connection.ownership().prove_claim(ProveClaimRequest {}).await?;
            Ok(reply.map(|reply| (reply, connection)))
        });
        let (reply, connection) = prove.await?;
        let proven = bundle_from_wire(&reply.ca_bundle).ok().filter(|cas| {
            secret.verify(&connection.binding, cas, &reply.proof)
                && cas.pins().contains(&connection.curator.ca.pin())
        });
        proven.ok_or_else(|| {
            let message = format!(
                "the cluster at {} does not know this claim secret: the cluster was not made from this owner's node \
                 file, or something is intercepting the connection",
                connection.address
            );
            Refusal::new(Reason::Untrusted, message)
        })
    }

    /// How far it has followed the cluster's successions. A caller that keeps its CAs should keep this.
    pub fn anchor(&self) -> Option<Arc<Anchor>> {
        self.state().target.trust.anchor().cloned()
    }

    /// Follows the successions as far as they go now. `None` if they have no CA that it trusts.
    pub async fn follow_successions(&self) -> Result<Option<Arc<Anchor>>, Refusal> {
        let request = dial::successions_request(&self.state().target.trust);
        let fetch = self.call("GetSuccessions", async |curator| {
            curator.authority().get_successions(request).await
        });
        let chain = successions_from_wire(&fetch.await?.successions);
        let trust = &mut self.state().target.trust;
        Ok(trust.follow(&chain).inspect(|anchor| *trust = Trust::Anchor(anchor.clone())))
    }

    /// The next message of a stream that is not meant to end.
    pub async fn next<T>(&self, stream: &mut Streaming<T>) -> Result<T, Refusal> {
        let ended = || Refusal::new(Reason::Unavailable, "the curator ended the stream");
        let message = stream
            .message()
            .await
            .map_err(to_refusal)
            .and_then(|message| message.ok_or_else(ended));
        message.inspect_err(|refusal| self.note(refusal))
    }

    async fn attempt<T>(
        &self,
        name: &str,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Refusal> {
        hearth_faults::point(format_args!("call {name}"));
        let mut reply = call.await.map(Response::into_inner).map_err(to_refusal);
        if hearth_faults::lose_reply(format_args!("reply {name}")) {
            reply = Err(Refusal::new(Reason::Unavailable, "the reply was lost"));
        }
        reply.inspect_err(|refusal| self.note(refusal))
    }

    async fn connect(&self, timers: &Timers) -> Result<Connection, Refusal> {
        let target = self.state().target.clone();
        // Boxed, or every call would have room for it.
        let connection = Box::pin(dial::any(&target, timers)).await?;
        let mut state = self.state();
        if !matches!(target.trust, Trust::Unproven) {
            state.target.epoch = state.target.epoch.max(connection.curator.epoch);
            state.target.roster =
                state.target.roster.max(connection.curator.roster.unwrap_or_default());
        }
        // Another call may have followed further meanwhile.
        if let Some(anchor) = connection
            .followed
            .clone()
            .filter(|_| state.target.trust.anchor() == target.trust.anchor())
        {
            state.target.trust = Trust::Anchor(anchor);
        }
        state.connection = Some(connection.clone());
        state.dials.send_replace(());
        Ok(connection)
    }

    /// Gives up a connection that can be of no more use.
    fn note(&self, refusal: &Refusal) {
        let mut state = self.state();
        if matches!(refusal.reason, Reason::Unavailable | Reason::CertificateExpired)
            && let Some(connection) = state.connection.take()
        {
            // A curator that cannot serve may still answer handshakes, so it goes to the back.
            state.target.endpoints.sort_by_key(|endpoint| *endpoint == connection.address);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
