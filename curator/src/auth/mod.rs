//! Who is calling, and whether they may: for gRPC and plain HTTP alike.
//!
//! A handshake makes a [`Peer`]. For each call, [`authorize`] checks the peer against its record and against the
//! one table of [`access`], and makes the [`Authorized`] that every handler needs.

pub(crate) mod access;
mod attempt;
pub(crate) mod clock;
mod credential;
mod failures;
mod peer;

use std::sync::{Arc, Mutex};

pub(crate) use attempt::{Attempt, Authorized};
pub(crate) use credential::ServingCredential;
pub use failures::network_of;
use hearth_model::{NodeId, Reason, Refusal};
use hearth_proto::{Access, v1};
use jiff::Timestamp;
pub(crate) use peer::Caller;
pub use peer::{CallerKind, Peer};

use crate::audit::RefusalLog;
use crate::store::{Store, lock};

/// What a curator judges its callers by, and what it remembers of those that it has refused.
pub(crate) struct Authorizer {
    pub clock: clock::Clock,
    pub id_tokens: hearth_oidc::Verifier,
    store: Store,
    /// This member's node.
    node_id: NodeId,
    failures: Mutex<failures::Failures>,
    refusals: RefusalLog,
}

/// Decides whether a peer may make a call. A node that runs no curator has no `authorizer`.
pub(crate) async fn authorize(
    authorizer: Option<&Authorizer>,
    peer: Arc<Peer>,
    access: &'static Access,
) -> (Attempt, Result<Authorized, Refusal>) {
    let is_public = access.callers.contains(&v1::Caller::Anyone);
    let caller = match authorizer {
        Some(authorizer) if !is_public => authorizer.identify(&peer, access).await,
        Some(_) => Ok(Caller::Anonymous),
        // Health and reflection have no action, and need no curator.
        None if is_public && access.action.is_empty() => Ok(Caller::Anonymous),
        None => Err(no_curator()),
    };
    let actor = authorizer.map(|authorizer| peer.actor(&authorizer.store.cached()));
    let attempt = Attempt::new(peer, actor.unwrap_or_default(), &access.action);
    let who = caller.map(|caller| Authorized::new(attempt.clone(), caller));
    (attempt, who)
}

pub(crate) fn no_curator() -> Refusal {
    Refusal::new(Reason::Unavailable, "this node runs no curator")
}

impl Authorizer {
    pub fn new(store: Store, node_id: NodeId) -> Self {
        let (clock, id_tokens, failures, refusals) = Default::default();
        Self { clock, id_tokens, store, node_id, failures, refusals }
    }

    /// Counts and records a refusal, unless it is only a mistake or a passing trouble.
    pub async fn record_refusal(&self, attempt: &Attempt, refusal: &Refusal) {
        use Reason::*;
        let is_harmless = matches!(refusal.reason, InvalidInput | NotFound | Ambiguous);
        if is_harmless
            || matches!(refusal.reason, CertificateExpired | Unavailable | TimedOut | Failed)
        {
            return;
        }
        lock(&self.failures).count(attempt.peer.address.ip(), std::time::Instant::now());
        let target = lock(&attempt.target).clone();
        self.refusals.record(&self.store, &attempt.event, &target, refusal).await;
    }

    async fn identify(&self, peer: &Peer, access: &Access) -> Result<Caller, Refusal> {
        self.check_clock(peer)?;
        let check = || {
            let state = self.store.cached();
            access::check(&state, peer.identify(&state, Timestamp::now())?, access)
        };
        // A node acts on being told "no", so a refusal must not come from a stale cache. Nor must a
        // "yes" to a user, who may just have been revoked through another curator.
        let first = check();
        self.screen(peer, |_| first.as_ref().map_err(Refusal::clone))?;
        match first {
            Ok(Caller::User { .. }) | Err(_) => self.store.sync().await.and_then(|()| check()),
            admitted => admitted,
        }
    }
}
