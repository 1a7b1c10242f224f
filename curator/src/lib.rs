//! The control plane: API, authorization, rules and store.
//!
//! A call passes the gate ([`Api`]), which refuses whoever its method does not name. Its handler parses
//! the request and runs a rule: a plain function of the records and the time, whose reads and writes
//! become one etcd transaction. One watch feeds the cache that rules read and streams follow.

mod api;
mod audit;
mod backup;
mod caller;
mod census;
mod challenge;
mod clock;
mod clones;
mod failures;
mod founding;
mod gate;
mod presence;
mod reconciler;
mod records;
mod restore;
mod rollouts;
mod rules;
mod store;
mod switchboard;
mod upkeep;
mod web;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use backup::{Backup, Summary};
pub use caller::{Acquaintance, Peer};
pub use census::Census;
pub use failures::network_of;
pub use founding::{FirstNode, Founded, Founding};
pub use gate::Api;
use hearth_model::{
    Address, ClusterConfig, ClusterId, Invalid, NodeId, Reason, Refusal, RosterVersion,
};
use hearth_pki::tls::Credential;
use hearth_pki::{PrivateKey, PublicKey, Validity};
use hearth_supervisor::{Backoff, Context, Group, Latest, runnable};
use jiff::Timestamp;
pub use records::FORMAT_LEVEL;
pub use restore::SoleMember;
pub use store::{Digest, Etcd, EtcdStatus, StoreKeys, check_etcd_version, peer_url};
pub use upkeep::tend;

use crate::presence::Roll;
use crate::records::{AuthorityRecord, ClusterRecord, NodeRecord, StatusRecord};
use crate::store::{State, Store, Txn};

/// The life of the certificate that a curator serves with while its clock is wrong. Clients then find
/// it out of date even if the clock is behind, and go to another curator.
const SHORTEST_CERTIFICATE: Duration = Duration::from_secs(10);

const MAX_DAMAGED_LISTED: usize = 1000;

/// What a member gives its curator.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    pub node_id: NodeId,
    pub node_key: PrivateKey,
    pub store_keys: StoreKeys,
    /// The local etcd's client socket.
    pub etcd_socket: PathBuf,
    /// Whether the local etcd is hearing from another member's.
    pub is_linked: Arc<dyn Fn(NodeId) -> bool + Send + Sync>,
}

impl Settings {
    pub fn new(
        node_id: NodeId,
        node_key: PrivateKey,
        store_keys: StoreKeys,
        etcd_socket: PathBuf,
    ) -> Self {
        Self { node_id, node_key, store_keys, etcd_socket, is_linked: Arc::new(|_| false) }
    }
}

/// A curator that is ready to serve.
#[derive(Clone)]
pub struct Curator(Arc<Parts>);

/// A node that has a record, and is connected to no curator.
#[non_exhaustive]
pub struct Absentee {
    pub join_key: PublicKey,
    /// Where it last was.
    pub address: Address,
}

impl Absentee {
    fn among(state: &State, is_absent: impl Fn(NodeId) -> bool) -> Vec<Self> {
        let absent = state.all::<NodeRecord>().filter(|(id, _)| is_absent(**id));
        let locate = |(id, node): (&NodeId, &NodeRecord)| {
            Some(Self {
                join_key: node.join_key,
                address: state.get::<StatusRecord>(id)?.address.clone(),
            })
        };
        absent.filter_map(locate).collect()
    }
}

struct Parts {
    settings: Settings,
    store: Store,
    roll: Roll,
    clock: clock::Clock,
    switchboard: switchboard::Switchboard,
    /// What is written under it goes when this curator does.
    lease: i64,
    limiter: Mutex<audit::Limiter>,
    failures: Mutex<failures::Failures>,
    credential: Mutex<Option<(Validity, RosterVersion, Credential)>>,
}

/// What the curator's runnables share.
#[derive(Clone)]
struct Wiring {
    settings: Settings,
    store: Latest<Store>,
    curator: Latest<Curator>,
}

impl Curator {
    /// The runnables of a curator. It is in `curator` while they are all well.
    pub fn group(settings: Settings, curator: Latest<Self>) -> Group {
        let wiring = Wiring { settings, store: Latest::default(), curator };
        Group::new()
            .with("store", runnable(&wiring, follow_store))
            .with("presence", runnable(&wiring, serve))
            .with("members", runnable(&wiring, reconcile))
            .with("clock", runnable(&wiring, watch_clock))
            .with("expiry", runnable(&wiring, sweep))
            .with("audit", runnable(&wiring, trim_audit))
            .with("rollouts", runnable(&wiring, roll_out))
    }

    /// The certificate to serve with. It is made afresh at half its life by the wall clock, so that
    /// it is good at once after any time off and any step of the clock.
    pub fn credential(&self) -> Result<Credential, Refusal> {
        let (now, mut held) = (Timestamp::now(), lock(&self.0.credential));
        let state = self.store().cached();
        let (cluster, authority) =
            (state.single::<ClusterRecord>()?, state.single::<AuthorityRecord>()?);
        let lifetime = match self.0.clock.fault() {
            Some(_) => SHORTEST_CERTIFICATE,
            None => cluster.config.certificate_lifetime,
        };
        if let Some((validity, roster, credential)) = &*held
            && *roster == cluster.roster_version()
            && validity.lifetime() == lifetime
            && (0.0..0.5).contains(&validity.spent(now))
        {
            return Ok(credential.clone());
        }
        let validity = Validity::starting(now, lifetime);
        let certificate = authority.signer.issue_to_curator(
            &cluster.config.domain,
            self.0.settings.node_id,
            cluster.roster_version(),
            &self.0.settings.node_key.public(),
            validity,
        )?;
        // The CA goes along, for clients that have only its pin.
        let credential = Credential::new(
            &self.0.settings.node_key,
            [&certificate, authority.signer.certificate()],
        )?;
        *held = Some((validity, cluster.roster_version(), credential.clone()));
        Ok(credential)
    }

    /// The cluster's id and settings.
    pub fn cluster(&self) -> Result<(ClusterId, ClusterConfig), Refusal> {
        self.store()
            .cached()
            .single::<ClusterRecord>()
            .map(|cluster| (cluster.id, cluster.config.clone()))
    }

    /// Resolves when those settings or the members may have changed since this call.
    pub fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut subscription = self.store().changes().subscribe(None);
        async move { subscription.changed().await }
    }

    /// A backup's summary and its file.
    pub async fn back_up(&self) -> Result<(Summary, Vec<u8>), Refusal> {
        if self.store().cached().all::<records::MemberRecord>().len() == 1 {
            self.store().mend_from_cache().await?;
        }
        let backup =
            Backup::take(self.store().etcd(), self.store().keys(), Some(Timestamp::now())).await?;
        in_background(move || Ok((backup.summary().clone(), backup.to_file()?))).await
    }

    /// The directory, and the nodes that may not have it. There are none unless this member leads.
    pub async fn absentees(&self) -> Result<(Vec<Address>, Vec<Absentee>), Refusal> {
        let leads = self.store().etcd().status().await?.is_leader;
        let state = self.store().cached();
        Ok((state.directory(), Absentee::among(&state, |id| leads && !state.is_present(id))))
    }

    /// The paths of the records that it cannot read.
    pub fn damaged_records(&self) -> Vec<String> {
        self.store().cached().damaged.keys().take(MAX_DAMAGED_LISTED).cloned().collect()
    }

    /// Whether any curator has the node connected.
    pub fn is_present(&self, node: NodeId) -> bool {
        self.store().cached().is_present(node)
    }

    fn store(&self) -> &Store {
        &self.0.store
    }
}

/// Writes `store`.
async fn follow_store(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let etcd = Etcd::at(&wiring.settings.etcd_socket).await?;
    etcd.serving().await;
    let (store, follower) = Store::open(etcd, wiring.settings.store_keys).await?;
    let _published = wiring.store.publish(store);
    context.healthy();
    follower.run().await
}

/// Reads `store`; writes `curator`.
async fn serve(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let (settings, store) = (wiring.settings, wiring.store.wait().await);
    let publisher = presence::Publisher::start(store.clone(), settings.node_id).await?;
    let clock = clock::Clock::new(store.cached().revision);
    let parts = Parts {
        clock,
        settings,
        store,
        roll: publisher.roll(),
        switchboard: Default::default(),
        lease: publisher.lease(),
        limiter: Mutex::default(),
        failures: Mutex::default(),
        credential: Mutex::default(),
    };
    let published = wiring.curator.publish(Curator(Arc::new(parts)));
    tracing::info!("the curator is serving");
    context.healthy();
    let stop = context.stop_signal();
    // Withdrawn before the farewell, so that its nodes are already moving.
    let withdraw = async {
        stop.raised().await;
        drop(published);
        std::future::pending().await
    };
    tokio::select! {
        biased;
        never = withdraw => never,
        ended = publisher.run(stop.clone()) => ended,
    }
}

/// Reads `curator`.
async fn reconcile(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let curator = wiring.curator.wait().await;
    context.healthy();
    reconciler::run(curator).await
}

/// Reads `curator`.
async fn watch_clock(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let curator = wiring.curator.wait().await;
    context.healthy();
    clock::watch(curator).await
}

/// Reads `curator`. Each deletion compares revisions, so curators need no leader to share this job.
async fn sweep(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let curator = wiring.curator.wait().await;
    context.healthy();
    // Short at first, while the machines that can confirm the time are coming up.
    let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_hours(24));
    loop {
        let has_work = |state: &State, ages: &clock::Ages| {
            rules::tokens::sweep(&mut Txn::new(state), ages) > 0
        };
        if let Some(ages) = curator.ages_if(has_work).await {
            let sweep = |txn: &mut Txn| Ok(rules::tokens::sweep(txn, &ages));
            // A failure here must not take the curator down; the next round tries again.
            while curator.store().transact(sweep).await.is_ok_and(|count| count > 0) {}
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
}

/// Reads `curator`.
async fn trim_audit(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let curator = wiring.curator.wait().await;
    context.healthy();
    audit::keep_bounded(curator).await
}

/// Reads `store`.
async fn roll_out(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let store = wiring.store.wait().await;
    context.healthy();
    rollouts::run(store).await
}

/// For work on the whole store, which would hold up other calls. What it refuses is the store's fault.
async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Invalid> + Send + 'static,
) -> Result<T, Refusal> {
    let failed = |cause: &dyn std::fmt::Display| Refusal::new(Reason::Failed, cause.to_string());
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| failed(&error))?
        .map_err(|cause| failed(&cause))
}

/// No invariant here spans a panic, so a poisoned lock is still good.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
