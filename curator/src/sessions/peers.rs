//! What nodes are told of each other: where services run, and who their offline neighbours are.
//!
//! One task works the lists out for all sessions. With no service that uses another, and no offline policy, it sleeps.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use hearth_model::service::ServiceState;
use hearth_model::{NodeId, NodeState, ServiceName};
use hearth_proto::v1::{ServicePeer, ServicePeers};
use prost::Message;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::records::*;
use crate::rules::{offline, services, sites};
use crate::store::{State, Store};

/// A node stays listed for this long after it has disconnected, since a curator's restart disconnects them all.
const ABSENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(250);
/// For one list. Sixteen fit a message.
const MAX_PEERS: usize = 1000;
const MAX_BYTES: usize = 240 << 10;

#[derive(Default, PartialEq)]
pub(crate) struct PeerLists {
    services: BTreeMap<ServiceName, PeerList>,
    offline_versions: HashMap<NodeId, u64>,
}

#[derive(PartialEq)]
struct PeerList {
    version: u64,
    /// Each with its site.
    nodes: Vec<(Option<String>, ServicePeer)>,
}

pub(crate) type SharedPeerLists = watch::Sender<Arc<PeerLists>>;

impl PeerLists {
    /// `is_listed` says whether a node that is not connected still counts.
    pub fn of(state: &State, mut is_listed: impl FnMut(NodeId) -> bool) -> Self {
        let revisions = state.all::<ServiceRecord>().flat_map(|(_, record)| record.revisions());
        let used: BTreeSet<_> = revisions.flat_map(|revision| &revision.service.uses).collect();
        let list = |name: &ServiceName| (name.clone(), PeerList::of(state, name, &mut is_listed));
        Self {
            services: used.into_iter().map(list).collect(),
            offline_versions: offline_versions(state),
        }
    }

    /// It changes whenever [`Self::peers`] would.
    pub fn version(&self, state: &State, id: NodeId, uses: &BTreeSet<ServiceName>) -> u64 {
        let versions: Vec<_> = uses
            .iter()
            .map(|name| (name, self.services.get(name).map(|list| list.version)))
            .collect();
        services::version_of(&(sites::site_of(state, id), versions))
    }

    /// The nodes where a service runs, with those of this node's site first.
    pub fn peers(&self, state: &State, id: NodeId, name: &ServiceName) -> ServicePeers {
        // A service may ask before this task has seen that it is there.
        let fresh =
            (!self.services.contains_key(name)).then(|| PeerList::of(state, name, |_| false));
        let (own, list) = (sites::site_of(state, id), self.services.get(name).or(fresh.as_ref()));
        let (near, far): (Vec<_>, Vec<_>) = list
            .iter()
            .flat_map(|list| &list.nodes)
            .partition(|(site, _)| own.is_some() && site.as_deref() == own);
        let mut room = MAX_BYTES;
        let fits = |peer: &ServicePeer| {
            room.checked_sub(peer.encoded_len()).inspect(|left| room = *left).is_some()
        };
        let nodes = near.into_iter().chain(far).map(|(_, peer)| peer.clone());
        ServicePeers { nodes: nodes.take(MAX_PEERS).take_while(fits).collect() }
    }

    /// 0 if the node has no grant.
    pub fn offline_version(&self, id: NodeId) -> u64 {
        self.offline_versions.get(&id).copied().unwrap_or(0)
    }
}

impl PeerList {
    fn of(state: &State, name: &ServiceName, mut is_listed: impl FnMut(NodeId) -> bool) -> Self {
        let peer = |(id, node): (&NodeId, &NodeRecord)| {
            let status = state.get::<StatusRecord>(id)?;
            let is_running = status.services.get(name)?.state == ServiceState::Running
                && node.state == NodeState::Up
                && !node.suspended
                // A node does not get into a list by its own word.
                && services::assigned(state, name, state.get(name)?, *id, node).is_some()
                && (state.is_present(*id) || is_listed(*id));
            is_running.then(|| {
                let peer = ServicePeer {
                    id: id.to_string(),
                    name: node.name.to_string(),
                    address: status.address.host().to_string(),
                    labels: node.labels.clone().into(),
                };
                (sites::site_of(state, *id).map(String::from), peer)
            })
        };
        let nodes: Vec<_> = state.all::<NodeRecord>().filter_map(peer).collect();
        let contents: Vec<_> = nodes
            .iter()
            .map(|(site, peer)| (site, &peer.id, &peer.name, &peer.address, &peer.labels))
            .collect();
        Self { version: services::version_of(&contents), nodes }
    }
}

/// The nodes that have grants, by site.
pub(crate) fn offline_sites(
    state: &State,
    is_wanted: impl Fn(Option<&str>) -> bool,
) -> BTreeMap<Option<&str>, Vec<NodeId>> {
    let mut sites = BTreeMap::<_, Vec<_>>::new();
    let has_policies = state.all::<OfflineRecord>().len() > 0;
    for (id, node) in state.all::<NodeRecord>().take_while(|_| has_policies) {
        let site = offline::site(state, node);
        if is_wanted(site) && offline::grant(state, *id, node).is_some() {
            sites.entry(site).or_default().push(*id);
        }
    }
    sites
}

/// It covers all that a node's grant says of these nodes: itself, and its neighbours.
pub(crate) fn offline_version(state: &State, id: NodeId, neighbours: &[NodeId]) -> u64 {
    let facts = |id: &NodeId| {
        let node = state.get::<NodeRecord>(id)?;
        let (_, policy) = offline::policy_for(state, &node.granted_labels())?;
        Some((*id, &node.name, &state.get::<StatusRecord>(id)?.address, policy.alone, policy.limit))
    };
    services::version_of(&[id].iter().chain(neighbours).map(facts).collect::<Vec<_>>())
}

fn offline_versions(state: &State) -> HashMap<NodeId, u64> {
    let mut versions = HashMap::new();
    for (site, nodes) in offline_sites(state, |_| true) {
        let near = |id| site.map_or(Vec::new(), |_| offline::neighbours(&nodes, id));
        versions.extend(nodes.iter().map(|id| (*id, offline_version(state, *id, &near(*id)))));
    }
    versions
}

/// Keeps the lists up to date.
pub(crate) async fn run(store: &Store, lists: &SharedPeerLists) -> std::convert::Infallible {
    let (mut changes, started) = (store.changes().subscribe(None), Instant::now());
    let mut absent = HashMap::<NodeId, Instant>::new();
    loop {
        let (mut nodes, now) = (store.changes().node_feed(), Instant::now());
        let (before, old) = (std::mem::take(&mut absent), lists.borrow().clone());
        let listed: BTreeSet<_> =
            old.services.values().flat_map(|list| &list.nodes).map(|(_, peer)| &peer.id).collect();
        let new = PeerLists::of(&store.cached(), |id| {
            let first_seen = || if listed.contains(&id.to_string()) { now } else { started };
            now - *absent
                .entry(id)
                .or_insert_with(|| before.get(&id).copied().unwrap_or_else(first_seen))
                < ABSENCE
        });
        let is_in_use = !new.services.is_empty() || store.cached().all::<OfflineRecord>().len() > 0;
        if new != *old {
            lists.send_replace(new.into());
        }
        if is_in_use {
            // In a large fleet, this leaves the curator nine tenths of its time.
            sleep(PAUSE.max(now.elapsed() * 9)).await;
        }
        let has_lingering = absent.values().any(|since| now - *since < ABSENCE);
        tokio::select! {
            () = changes.changed() => {}
            _ = nodes.recv(), if is_in_use => {}
            () = sleep(Duration::from_secs(1)), if has_lingering => {}
        }
    }
}
