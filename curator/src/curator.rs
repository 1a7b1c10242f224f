//! The wiring: makes each part of a curator from the handles that it needs, and runs the parts as runnables.
//!
//! Whatever is public and takes a [`Curator`] is here, so that no folder has to know that type.

use std::path::PathBuf;
use std::sync::Arc;

use hearth_model::{Address, ClusterConfig, ClusterId, InspectionTopic, NodeId, Reason, Refusal};
use hearth_pki::PrivateKey;
use hearth_pki::succession::{Position, Succession};
use hearth_pki::tls::Credential;
use hearth_proto::v1::Question;
use hearth_supervisor::{Context, Group, Latest, runnable};

use crate::api::{Api, ClusterMetrics, Handlers, ScrapeTarget};
use crate::auth::{Authorizer, ServingCredential};
use crate::backup::{self, Summary};
use crate::controllers::clock::ClockMonitor;
use crate::controllers::log_forwarding::LogForwarder;
use crate::controllers::membership::{self, Members};
use crate::controllers::{expiry, kubernetes, retention, rollouts, rotation, upkeep};
use crate::records::ClusterRecord;
use crate::rules::successions;
use crate::sessions::presence::Publisher;
use crate::sessions::{AbsentNode, NodeSessions, peers};
use crate::store::{Etcd, EtcdStatus, Store, StoreKeys};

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
    /// The member's artifacts. With none, the curator refuses to take or give their bytes.
    pub artifacts: Option<hearth_artifact::Store>,
}

impl Settings {
    pub fn new(
        node_id: NodeId,
        node_key: PrivateKey,
        store_keys: StoreKeys,
        etcd_socket: PathBuf,
    ) -> Self {
        Self {
            node_id,
            node_key,
            store_keys,
            etcd_socket,
            is_linked: Arc::new(|_| false),
            artifacts: None,
        }
    }
}

/// A curator that is ready to serve.
#[derive(Clone)]
pub struct Curator(Arc<Parts>);

struct Parts {
    handlers: Handlers,
    clocks: ClockMonitor,
    credential: ServingCredential,
}

/// What the curator's runnables share.
#[derive(Clone)]
struct Wiring {
    settings: Settings,
    store: Latest<Store>,
    curator: Latest<Curator>,
}

impl Curator {
    /// The runnables of a curator. It is in `curator` while they are all healthy.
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
            .with("remote", runnable(&wiring, send_out))
    }

    /// The certificate to serve with. It is made afresh at half its life by the wall clock, so that
    /// it is good at once after any time off and any step of the clock.
    pub fn credential(&self) -> Result<Credential, Refusal> {
        self.0.credential.current(&self.0.handlers.auth)
    }

    /// The cluster's id and settings.
    pub fn cluster(&self) -> Result<(ClusterId, ClusterConfig), Refusal> {
        let state = self.store().cached();
        state.single::<ClusterRecord>().map(|cluster| (cluster.id, cluster.config.clone()))
    }

    /// Resolves when those settings or the members may have changed since this call.
    pub fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut subscription = self.store().changes().subscribe(None);
        async move { subscription.changed().await }
    }

    /// A backup's summary and its file.
    pub async fn back_up(&self) -> Result<(Summary, Vec<u8>), Refusal> {
        backup::finish(backup::begin(self.store()).await?, &self.0.handlers.sessions).await
    }

    /// The directory, and the nodes that may not have it. There are none unless this member leads.
    pub async fn absent_nodes(&self) -> Result<(Vec<Address>, Vec<AbsentNode>), Refusal> {
        let leads = self.store().etcd().status().await?.is_leader;
        let state = self.store().cached();
        Ok((state.directory(), AbsentNode::among(&state, |id| leads && !state.is_present(id))))
    }

    /// The successions after a position, for a node that may have missed them.
    #[doc(hidden)]
    pub fn successions_after(&self, position: Position) -> Vec<Vec<u8>> {
        let state = self.store().cached();
        let later =
            successions::from(&state, position).filter(|one| one.statement().position != position);
        later.map(Succession::to_json).collect()
    }

    /// They change when the CA is rotated.
    #[doc(hidden)]
    pub fn store_keys(&self) -> StoreKeys {
        StoreKeys::clone(&self.store().keys())
    }

    /// The paths of the records that it cannot read.
    pub fn damaged_records(&self) -> Vec<String> {
        self.store().cached().damaged_paths()
    }

    /// Whether any curator has the node connected.
    pub fn is_present(&self, node: NodeId) -> bool {
        self.store().cached().is_present(node)
    }

    /// What is wrong with this member's clock, or with another's if no majority can tell which.
    pub fn clock_problem(&self) -> Option<String> {
        self.0.handlers.auth.clock.problem()
    }

    pub fn metrics(&self) -> ClusterMetrics {
        ClusterMetrics::of(self.store(), &self.0.handlers.logs)
    }

    /// How many lines the receiver at `log_url` has refused for good.
    pub fn rejected_lines(&self) -> u64 {
        self.0.handlers.logs.rejected()
    }

    pub fn scrape_targets(&self) -> Vec<ScrapeTarget> {
        ScrapeTarget::all(&self.store().cached())
    }

    /// A node's metrics, in Prometheus's text format, through the node's own connection.
    pub async fn scrape(&self, node: NodeId) -> Result<String, Refusal> {
        let question =
            Question { inspect: InspectionTopic::Metrics.to_string(), ..Default::default() };
        let answer = self.0.handlers.sessions.ask(node, question).await?;
        answer
            .inspection
            .ok_or_else(|| Refusal::new(Reason::Conflict, "the node's release cannot do this"))
    }

    #[deprecated(note = "use `metrics`")]
    pub fn census(&self) -> ClusterMetrics {
        self.metrics()
    }

    #[deprecated(note = "use `absent_nodes`")]
    pub async fn absentees(&self) -> Result<(Vec<Address>, Vec<AbsentNode>), Refusal> {
        self.absent_nodes().await
    }

    fn new(settings: Settings, store: Store, publisher: &Publisher) -> Self {
        let Settings { node_id, node_key, is_linked, artifacts, .. } = settings;
        let sessions = Arc::new(NodeSessions::new(publisher, node_key.clone()));
        let clocks = ClockMonitor::new(store.clone(), node_id, sessions.clone());
        let auth = Arc::new(Authorizer::new(store.clone(), node_id));
        let members = Arc::new(Members { store: store.clone(), node_id, is_linked });
        let logs = Arc::new(LogForwarder::new(store.clone()));
        let handlers = Handlers { store, auth, sessions, members, artifacts, logs };
        Self(Arc::new(Parts { handlers, clocks, credential: ServingCredential::new(node_key) }))
    }

    fn store(&self) -> &Store {
        &self.0.handlers.store
    }
}

impl Api {
    /// `running` is what the health service says of the node as a whole.
    pub async fn new(curator: Option<Curator>, running: bool) -> anyhow::Result<Self> {
        Self::with_handlers(curator.map(|curator| curator.0.handlers.clone()), running).await
    }
}

/// Compacts and defragments the local etcd, if its size calls for that. A full database needs no
/// curator, since none can start on it.
pub async fn maintain_etcd(
    etcd: &Etcd,
    status: &EtcdStatus,
    quota: u64,
    curator: Option<Curator>,
) -> Result<(), Refusal> {
    let members = curator.as_ref().map(|curator| &*curator.0.handlers.members);
    upkeep::run(etcd, status, quota, members).await
}

impl Wiring {
    /// Waits for the curator, and reports the runnable as healthy.
    async fn parts(&self, context: &Context) -> Arc<Parts> {
        let curator = self.curator.wait().await;
        context.healthy();
        curator.0
    }
}

/// Writes `store`.
async fn follow_store(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let etcd = Etcd::at(&wiring.settings.etcd_socket).await?;
    etcd.serving().await;
    let (store, follower) =
        Store::open(etcd, wiring.settings.store_keys.with_node_key(wiring.settings.node_key))
            .await?;
    let _published = wiring.store.publish(store);
    context.healthy();
    follower.run().await
}

/// Reads `store`; writes `curator`.
async fn serve(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let (settings, store) = (wiring.settings, wiring.store.wait().await);
    let publisher = Publisher::start(store.clone(), settings.node_id).await?;
    let published = wiring.curator.publish(Curator::new(settings, store, &publisher));
    tracing::info!("the curator is serving");
    context.healthy();
    let stop = context.stop_signal();
    // Withdrawn before the lease is revoked, so that its nodes are already moving.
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

async fn reconcile(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    membership::run(&wiring.parts(&context).await.handlers.members).await
}

async fn watch_clock(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let parts = wiring.parts(&context).await;
    parts.clocks.run(&parts.handlers.auth.clock).await
}

async fn sweep(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let parts = wiring.parts(&context).await;
    expiry::run(&parts.handlers.store, &parts.clocks).await
}

async fn trim_audit(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let parts = wiring.parts(&context).await;
    retention::run(&parts.handlers.store, &parts.clocks).await
}

/// The lists of peers, the places in Kubernetes and the stages of a rotation follow the rollouts, and share their runnable.
async fn roll_out(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let Handlers { store, sessions, .. } = &wiring.parts(&context).await.handlers;
    tokio::select! {
        ended = rollouts::run(store.clone()) => ended,
        never = kubernetes::run(store) => match never {},
        never = rotation::run(store) => match never {},
        never = peers::run(store, &sessions.peer_lists) => match never {},
    }
}

async fn send_out(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let Handlers { store, sessions, logs, .. } = &wiring.parts(&context).await.handlers;
    tokio::select! {
        never = backup::remote::run(store, sessions) => match never {},
        never = logs.run() => match never {},
    }
}
