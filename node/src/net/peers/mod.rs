//! What nodes say to each other with no curator between them: see `peer.proto`.
//!
//! Members find each other, open each other after a power cut, and carry etcd's traffic. It all runs on
//! a thread of its own, so that a busy API cannot hold up a heartbeat.

mod answer;
mod discovery;
mod questions;
mod tunnel;
pub(crate) mod wire;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, anyhow};
use hearth_curator::Curator;
use hearth_model::{Address, NodeId, Reason, Refusal, RosterVersion};
use hearth_pki::tls::Credential;
use hearth_pki::{CaBundle, ClusterUnlockKey, PublicKey};
use hearth_supervisor::{Context, Latest};
pub(crate) use questions::{DigestJob, ask_for_curators};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, watch};
use tokio_rustls::StartHandshake;
use tokio_rustls::rustls::server::Accepted;

use self::tunnel::Store;
use crate::net::Port;
use crate::net::listener::ConnectionSlot;
use crate::state::{KnownCluster, Layout, Roster, RosterEntry, SharedDirectory, Storage};

/// Connections that wait for the thread to take them.
const BACKLOG: usize = 64;

/// A connection whose `ClientHello` has been read. It counts as a handshake until it is answered.
type Arrival = (Accepted, std::net::TcpStream, ConnectionSlot);

/// What the rest of the daemon asks of the peers' thread, and learns from it.
pub(crate) struct Peers {
    cluster: KnownCluster,
    port: Port,
    arrivals: Latest<mpsc::Sender<Arrival>>,
    book: watch::Sender<AddressBook>,
    links: tunnel::Links,
    /// There while this node runs Kubernetes' etcd.
    pub kubernetes: Latest<Arc<KubernetesPeers>>,
    /// There while enrolment waits for the unlock key.
    key_wanted: Latest<mpsc::Sender<ClusterUnlockKey>>,
    /// Whether this node's last try at a curator has met silence. Until then there may be a quorum, whose
    /// policies are not to be got round, so it neither asks for a key nor gives one.
    is_alone: watch::Sender<bool>,
    /// There while the local etcd runs.
    pub digest_jobs: Latest<mpsc::Sender<DigestJob>>,
    /// The etcd that has last run on this member's data.
    pub etcd_version: watch::Sender<Option<String>>,
}

/// The nodes that run the etcd of a Kubernetes cluster, as a curator has last listed them.
#[derive(PartialEq)]
pub(crate) struct KubernetesPeers {
    pub cluster_id: u64,
    /// The directory of that etcd's sockets.
    pub sockets: PathBuf,
    /// Each with its join key.
    pub members: BTreeMap<NodeId, (PublicKey, Address)>,
}

/// Where the members are. Only an answer proves an address; the rest are tried.
#[derive(Default)]
struct AddressBook {
    found: BTreeMap<NodeId, Address>,
    /// What each member has said of itself.
    claimed: BTreeMap<NodeId, Address>,
    /// What other members have said of each.
    second_hand: BTreeMap<NodeId, Address>,
}

impl Peers {
    pub fn new(cluster: KnownCluster, port: Port) -> Arc<Self> {
        Arc::new(Self {
            cluster,
            port,
            arrivals: Latest::default(),
            book: Default::default(),
            links: Default::default(),
            kubernetes: Latest::default(),
            key_wanted: Latest::default(),
            is_alone: Default::default(),
            digest_jobs: Latest::default(),
            etcd_version: Default::default(),
        })
    }

    pub async fn hand_over(
        &self,
        start: StartHandshake<TcpStream>,
        slot: ConnectionSlot,
    ) -> anyhow::Result<()> {
        let arrivals =
            self.arrivals.get().context("this node has no identity to answer a peer with")?;
        let sent = arrivals.send((start.accepted, start.io.into_std()?, slot)).await;
        sent.map_err(|_| anyhow!("the peers' thread has stopped"))
    }

    /// Takes note of how a call to the curators has ended.
    pub fn note_call(&self, refusal: Option<&Refusal>) {
        // The last two are of something that cannot be this node's curator, and must not hold it up.
        let is_silence = refusal.is_some_and(|refusal| {
            matches!(
                refusal.reason,
                Reason::Unavailable | Reason::TimedOut | Reason::Untrusted | Reason::ClockSkew
            )
        });
        self.is_alone.send_replace(is_silence);
    }

    /// Whether the last call to the curators got no answer.
    pub fn has_no_curator(&self) -> bool {
        *self.is_alone.borrow()
    }

    /// For a node that cannot even try.
    pub fn note_cannot_call(&self) {
        self.is_alone.send_replace(true);
    }

    /// Once no curator answers, asks the other members until one gives this node its key. On a worker it
    /// never resolves.
    pub async fn unlock_key(
        &self,
        configuration: &crate::state::Configuration,
    ) -> ClusterUnlockKey {
        // The sender is in `self`, so the channel is open.
        drop(self.is_alone.subscribe().wait_for(|is_alone| *is_alone).await);
        let (sender, mut keys) = mpsc::channel(1);
        let _wanted = self.key_wanted.publish(sender.clone());
        loop {
            let key = keys.recv().await.expect("this function keeps a sender");
            // A member whose disk has been put back gives one that has been replaced.
            if configuration.disk_key(&key).is_some() {
                return key;
            }
        }
    }

    /// Whether the local etcd is hearing from this member's.
    pub fn is_linked(&self, id: NodeId) -> bool {
        self.links.is_live((Store::Hearth, id))
    }

    /// Likewise, for Kubernetes' etcd.
    pub fn is_linked_for_kubernetes(&self, id: NodeId) -> bool {
        self.links.is_live((Store::Kubernetes, id))
    }

    /// Where other members have answered.
    pub fn addresses(&self) -> Vec<Address> {
        self.book.borrow().found.values().cloned().collect()
    }
}

/// What a node's answers to its peers depend on.
#[derive(Clone)]
pub(crate) struct PeerServer {
    pub peers: Arc<Peers>,
    pub layout: Layout,
    pub curator: Latest<Curator>,
    /// There while it is open.
    pub storage: Latest<Storage>,
    /// There while the node has a session with a curator.
    pub connected: Latest<()>,
}

/// This node, as its peers meet it.
#[derive(Clone)]
struct LocalPeer {
    server: PeerServer,
    peers: Arc<Peers>,
    directory: SharedDirectory,
    context: Context,
    id: NodeId,
    /// Proves the join key.
    credential: Credential,
    /// Follows [`KnownCluster::roster`].
    roster: watch::Receiver<Option<Arc<Roster>>>,
}

impl LocalPeer {
    fn roster(&self) -> Option<Arc<Roster>> {
        self.roster.borrow().clone()
    }

    /// Those that it would trust after these successions.
    fn cas(&self, successions: &[Vec<u8>]) -> CaBundle {
        let Some(seal) = self.peers.cluster.seal.get() else { return CaBundle::default() };
        let (identity, chain) = (
            seal.configuration().identity,
            hearth_proto::convert::successions_from_wire(successions),
        );
        identity.trust().follow(&chain).map_or(identity.ca_bundle, |anchor| anchor.cas())
    }

    /// The highest seen.
    fn epoch(&self) -> u64 {
        self.directory.get().epoch.max(self.roster().map_or(0, |roster| roster.epoch))
    }

    /// The highest generation seen in an epoch, or 0.
    fn generation_in(&self, epoch: u64) -> u64 {
        Some(self.directory.get().roster)
            .filter(|seen| seen.epoch == epoch)
            .unwrap_or_default()
            .generation
    }

    /// Whether that is a later epoch or roster than any that this node has seen.
    fn is_news(&self, roster: RosterVersion) -> bool {
        roster > RosterVersion { epoch: self.epoch(), generation: self.generation_in(self.epoch()) }
    }

    /// Takes in the roster that a member or a curator has seen, and where its curators are.
    async fn hear_of(&self, roster: RosterVersion, curators: &[Address]) {
        // A node that has seen no epoch yet is only new.
        if (1..roster.epoch).contains(&self.epoch()) {
            tracing::warn!("the cluster has been restored, and is now in epoch {}", roster.epoch);
        }
        self.directory.change(|directory| {
            directory.learn(roster.epoch, curators);
            directory.see_roster(roster);
        });
        self.directory.save().await;
    }

    /// There while storage is open on a member.
    fn store_keys(&self) -> Option<hearth_curator::StoreKeys> {
        Some(self.server.storage.get()?.vault().store?.keys)
    }

    /// This node's own address, and those that it has for the others.
    fn addresses_to_tell(&self) -> BTreeMap<String, String> {
        let own = self.peers.port.address_now().map(|address| (self.id, address));
        let book = self.peers.book.borrow();
        let all = book
            .claimed
            .iter()
            .chain(&book.found)
            .chain(own.iter().map(|(id, address)| (id, address)));
        all.map(|(id, address)| (id.to_string(), address.to_string())).collect()
    }

    fn note_addresses(
        &self,
        reporter: &RosterEntry,
        roster: &Roster,
        told: &BTreeMap<String, String>,
    ) {
        self.peers.book.send_if_modified(|book| {
            let mut is_news = false;
            for id in roster.others(self.id).map(|member| member.node_id) {
                if let Some(address) =
                    told.get(id.as_str()).and_then(|address| address.parse::<Address>().ok())
                {
                    let list = if id == reporter.node_id {
                        &mut book.claimed
                    } else {
                        &mut book.second_hand
                    };
                    is_news |= list.insert(id, address.clone()) != Some(address);
                }
            }
            is_news
        });
    }
}

/// What a `member_proof` is of. The handshake proves the node's id, so no one else can use it.
fn member_statement(id: NodeId, RosterVersion { epoch, generation }: RosterVersion) -> String {
    format!("{id} has seen roster {generation} of epoch {epoch}")
}

pub(crate) async fn run(server: PeerServer, context: Context) -> anyhow::Result<()> {
    let (peers, cluster) = (&server.peers, &server.peers.cluster);
    context.healthy();
    let mut seals = cluster.seal.subscribe();
    loop {
        let seal = cluster.seal.wait().await;
        seals.mark_unchanged();
        let configuration = seal.configuration();
        let (mut sealed, mut directory) = (seal.subscribe(), cluster.directory.subscribe());
        let (roster, (sender, arrivals)) =
            (watch::Sender::new(cluster.roster().map(Arc::new)), mpsc::channel(BACKLOG));
        let local = LocalPeer {
            server: server.clone(),
            peers: peers.clone(),
            directory: cluster.directory.clone(),
            context: context.clone(),
            id: configuration.identity.node_id,
            credential: Credential::self_signed(&configuration.join_key)?,
            roster: roster.subscribe(),
        };
        let thread = Thread(Some(
            tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .thread_name("peers")
                .enable_all()
                .build()?,
        ));
        let mut work = thread.spawn(context.attribute(async move {
            tokio::select! {
                ended = answer::run(&local, arrivals) => ended,
                ended = discovery::run(&local) => ended,
                ended = tunnel::run(&local, Store::Hearth) => ended,
                ended = tunnel::run(&local, Store::Kubernetes) => ended,
            }
        }));
        let _published = peers.arrivals.publish(sender);
        loop {
            tokio::select! {
                ended = &mut work => return ended?,
                _ = seals.changed() => break,
                _ = sealed.changed() => {}
                _ = directory.changed() => {}
            }
            let now = cluster.roster().map(Arc::new);
            roster.send_if_modified(|old| std::mem::replace(old, now.clone()) != now);
        }
    }
}

/// A runtime that can be dropped inside another, and takes its tasks along.
struct Thread(Option<Runtime>);

impl Thread {
    fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.0.as_ref().expect("it is taken only when dropped").spawn(task)
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
