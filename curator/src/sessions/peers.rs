//! What nodes are told of each other: where services run, and who their offline neighbours are.
//!
//! One task keeps the lists for all sessions, and looks only at the nodes that have changed. With no service that uses
//! another, and no offline policy, it sleeps.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use hearth_model::service::ServiceState;
use hearth_model::{NodeId, ServiceName};
use hearth_proto::v1::{ServicePeer, ServicePeers};
use prost::Message;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::records::*;
use crate::rules::{offline, services, sites};
use crate::store::{State, Store};

/// A node stays listed for this long after it has disconnected, since a curator's restart disconnects them all.
const ABSENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(250);
/// All nodes are looked at now and then. A permit runs out with no change of a record, and a node that a wave takes a
/// service from may never say that it has stopped.
const FULL_LOOK: Duration = Duration::from_secs(60);
/// For one list. Sixteen fit a message.
const MAX_PEERS: usize = 1000;
const MAX_BYTES: usize = 240 << 10;

#[derive(Default)]
#[cfg_attr(test, derive(Debug, PartialEq))]
pub(crate) struct PeerLists {
    /// Those that some service uses.
    services: BTreeMap<ServiceName, PeerList>,
    listings: HashMap<NodeId, Listing>,
    /// The nodes that have grants, each with its site and [`offline_facts`].
    grants: BTreeMap<NodeId, (Option<String>, u64)>,
    offline_versions: HashMap<NodeId, u64>,
}

#[derive(Default, Debug, PartialEq)]
struct PeerList {
    /// The sum of its nodes' hashes.
    version: u64,
    nodes: BTreeSet<NodeId>,
}

/// A node that is in some list.
#[derive(Debug, PartialEq)]
struct Listing {
    site: Option<String>,
    peer: ServicePeer,
    services: Vec<ServiceName>,
}

/// Whoever needs both takes the store's cache first, and then this.
pub(crate) type SharedPeerLists = watch::Sender<PeerLists>;

impl PeerLists {
    /// With only the nodes that are connected.
    pub fn of(state: &State) -> Self {
        let mut lists = Self::default();
        lists.refresh_all(state, |_, _| false);
        lists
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
        let own = sites::site_of(state, id);
        if let Some(list) = self.services.get(name) {
            return nearest(own, list.nodes.iter().filter_map(|id| self.listings.get(id)));
        }
        // A service may ask before the task has seen that it is there.
        let present = state.all::<NodeRecord>().filter(|(id, _)| state.is_present(**id));
        let fresh: Vec<_> =
            present.filter_map(|(id, _)| Listing::of(state, *id, |one| one == name)).collect();
        nearest(own, fresh.iter())
    }

    /// 0 if the node has no grant.
    pub fn offline_version(&self, id: NodeId) -> u64 {
        self.offline_versions.get(&id).copied().unwrap_or(0)
    }

    /// As [`Self::refresh`], after a change that may concern any node or service.
    pub fn refresh_all(
        &mut self,
        state: &State,
        lingers: impl FnMut(NodeId, bool) -> bool,
    ) -> bool {
        let revisions = state.all::<ServiceRecord>().flat_map(|(_, record)| record.revisions());
        let used: BTreeSet<_> = revisions.flat_map(|revision| &revision.service.uses).collect();
        let is_same = self.services.keys().eq(used.iter().copied());
        self.services.retain(|name, _| used.contains(name));
        used.into_iter().for_each(|name| _ = self.services.entry(name.clone()).or_default());
        let all = state.table::<NodeRecord>().keys().take_while(|_| self.is_in_use(state));
        let nodes = all.chain(self.listings.keys()).chain(self.grants.keys()).copied().collect();
        self.refresh(state, &nodes, lingers) || !is_same
    }

    /// Looks at these nodes again. Returns whether that is a change.
    ///
    /// `lingers` is told whether a node that is not connected has been listed so far, and says whether it still counts.
    pub fn refresh(
        &mut self,
        state: &State,
        nodes: &BTreeSet<NodeId>,
        mut lingers: impl FnMut(NodeId, bool) -> bool,
    ) -> bool {
        let (mut has_new_lists, mut has_new_grants) = (false, false);
        for &id in nodes {
            let listing = Listing::of(state, id, |name| self.services.contains_key(name))
                .filter(|_| state.is_present(id) || lingers(id, self.listings.contains_key(&id)));
            has_new_lists |= self.replace(id, listing);
            let grant = state.get::<NodeRecord>(&id).and_then(|node| {
                offline::grant(state, id, node)?;
                Some((offline::site(state, node).map(String::from), offline_facts(state, id)))
            });
            has_new_grants |= self.grants.get(&id) != grant.as_ref();
            match grant {
                Some(grant) => self.grants.insert(id, grant),
                None => self.grants.remove(&id),
            };
        }
        if has_new_grants {
            self.offline_versions = self.offline_versions();
        }
        has_new_lists || has_new_grants
    }

    /// The same numbers as [`offline_version`] gives.
    fn offline_versions(&self) -> HashMap<NodeId, u64> {
        let mut sites = BTreeMap::<_, Vec<_>>::new();
        self.grants.iter().for_each(|(id, (site, _))| sites.entry(site).or_default().push(*id));
        let version = |(id, (site, _)): (&NodeId, &(Option<String>, u64))| {
            let near = site.as_ref().map_or(Vec::new(), |_| offline::neighbours(&sites[site], *id));
            (*id, combine(*id, &near, |id| self.grants[&id].1))
        };
        self.grants.iter().map(version).collect()
    }

    fn replace(&mut self, id: NodeId, new: Option<Listing>) -> bool {
        if self.listings.get(&id) == new.as_ref() {
            return false;
        }
        if let Some(old) = self.listings.remove(&id) {
            let hash = old.hash();
            for name in &old.services {
                if let Some(list) = self.services.get_mut(name) {
                    list.nodes.remove(&id);
                    list.version = list.version.wrapping_sub(hash);
                }
            }
        }
        if let Some(new) = new {
            let hash = new.hash();
            for name in &new.services {
                let list = self.services.entry(name.clone()).or_default();
                list.nodes.insert(id);
                list.version = list.version.wrapping_add(hash);
            }
            self.listings.insert(id, new);
        }
        true
    }

    fn is_in_use(&self, state: &State) -> bool {
        !self.services.is_empty() || state.all::<OfflineRecord>().len() > 0
    }
}

impl Listing {
    /// `None` unless the node runs one of the wanted services.
    fn of(state: &State, id: NodeId, is_wanted: impl Fn(&ServiceName) -> bool) -> Option<Self> {
        let (node, status) = (state.get::<NodeRecord>(&id)?, state.get::<StatusRecord>(&id)?);
        let is_running = |&(name, report): &(&ServiceName, &ServiceReport)| {
            // A node does not get into a list by its own word.
            let is_assigned = |record| services::assigned(state, name, record, id, node).is_some();
            report.state == ServiceState::Running
                && is_wanted(name)
                && state.get(name).is_some_and(is_assigned)
        };
        let services: Vec<_> =
            status.services.iter().filter(is_running).map(|(name, _)| name.clone()).collect();
        (!services.is_empty()).then(|| Self {
            site: sites::site_of(state, id).map(String::from),
            peer: ServicePeer {
                id: id.to_string(),
                name: node.name.to_string(),
                address: status.address.host().to_string(),
                labels: node.labels.clone().into(),
            },
            services,
        })
    }

    fn hash(&self) -> u64 {
        let ServicePeer { id, name, address, labels } = &self.peer;
        services::version_of(&(&self.site, id, name, address, labels))
    }
}

/// As many as fit a list, with those of this site first.
fn nearest<'a>(site: Option<&str>, all: impl Iterator<Item = &'a Listing>) -> ServicePeers {
    let (near, far): (Vec<_>, Vec<_>) =
        all.partition(|listing| site.is_some() && listing.site.as_deref() == site);
    let mut room = MAX_BYTES;
    let fits = |peer: &ServicePeer| {
        room.checked_sub(peer.encoded_len()).inspect(|left| room = *left).is_some()
    };
    let nodes = near.into_iter().chain(far).map(|listing| listing.peer.clone());
    ServicePeers { nodes: nodes.take(MAX_PEERS).take_while(fits).collect() }
}

/// The nodes of one site that have grants, in the order of their ids. A node with no site has no neighbours.
pub(crate) fn offline_site(state: &State, site: Option<&str>) -> Vec<NodeId> {
    let nodes = site.into_iter().flat_map(|site| state.nodes_at(site));
    let has_grant = |(id, node): &(&NodeId, &NodeRecord)| {
        offline::site(state, node).is_some() && offline::grant(state, **id, node).is_some()
    };
    nodes.filter(has_grant).map(|(id, _)| *id).collect()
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
    combine(id, neighbours, |id| offline_facts(state, id))
}

fn combine(id: NodeId, neighbours: &[NodeId], facts: impl Fn(NodeId) -> u64) -> u64 {
    services::version_of(&[id].iter().chain(neighbours).copied().map(facts).collect::<Vec<_>>())
}

/// A hash of what a grant says of one node.
fn offline_facts(state: &State, id: NodeId) -> u64 {
    let facts = || {
        let node = state.get::<NodeRecord>(&id)?;
        let (_, policy) = offline::policy_for(state, &node.granted_labels())?;
        Some((id, &node.name, &state.get::<StatusRecord>(&id)?.address, policy.alone, policy.limit))
    };
    let key_id =
        state.get::<NodeRecord>(&id).and_then(NodeRecord::replaced_key_id).unwrap_or_default();
    services::version_of(&facts()) ^ u64::from_be_bytes(key_id)
}

/// Keeps the lists up to date.
pub(crate) async fn run(store: &Store, lists: &SharedPeerLists) -> std::convert::Infallible {
    let (mut changes, mut feed) = (store.changes().subscribe(None), store.changes().node_feed());
    let started = Instant::now();
    // Since when each node is absent that is listed all the same.
    let mut absent = HashMap::<NodeId, Instant>::new();
    // `None` is all nodes.
    let (mut changed, mut full_look) = (None::<BTreeSet<NodeId>>, started);
    loop {
        let (before, now) = (std::mem::take(&mut absent), Instant::now());
        while let Some(nodes) = &mut changed {
            match feed.try_recv() {
                Ok(id) => _ = nodes.insert(id),
                Err(TryRecvError::Lagged(_)) => changed = None,
                Err(_) => break,
            }
        }
        match &mut changed {
            Some(nodes) => nodes.extend(before.keys()),
            None => (feed, full_look) = (feed.resubscribe(), now + FULL_LOOK),
        }
        let lingers = |id, was_listed| {
            let since = before.get(&id).copied().unwrap_or(if was_listed { now } else { started });
            let lingers = now - since < ABSENCE;
            absent.extend(lingers.then_some((id, since)));
            lingers
        };
        let is_in_use = {
            let state = store.cached();
            lists.send_if_modified(|lists| match &changed {
                Some(nodes) => lists.refresh(&state, nodes, lingers),
                None => lists.refresh_all(&state, lingers),
            });
            lists.borrow().is_in_use(&state)
        };
        if is_in_use {
            // In a large fleet, this leaves the curator nine tenths of its time.
            sleep(PAUSE.max(now.elapsed() * 9)).await;
        }
        changed = tokio::select! {
            biased;
            () = changes.changed() => None,
            () = sleep_until(full_look), if is_in_use => None,
            id = feed.recv(), if is_in_use => id.ok().map(|id| [id].into()),
            () = sleep(Duration::from_secs(1)), if !absent.is_empty() => Some(BTreeSet::new()),
        };
    }
}
