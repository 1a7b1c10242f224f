//! Gives each node that has a role in Kubernetes its name there and its pod CIDR, and takes them back when it has left.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use hearth_model::kubernetes::{KubernetesState, MAX_NODES, node_names};
use hearth_model::{NodeId, PodCidr, Refusal, UserRole};

use super::{MAX_CONTROLLERS, conflict, has_role, parts};
use crate::records::*;
use crate::rules::not_allowed;
use crate::store::{State, Txn};

/// Within etcd's limit on the comparisons of a transaction.
const BATCH: usize = 32;

/// Takes the next steps. Returns whether there are any.
pub(crate) fn settle(txn: &mut Txn) -> Result<bool, Refusal> {
    let state = txn.unguarded();
    // Any of them could hold a name or a range.
    let is_whole = state.damaged_ids::<KubernetesNodeRecord>().next().is_none()
        && state.damaged_ids::<NodeRecord>().next().is_none()
        && state.damaged_ids::<HostRecord>().next().is_none()
        && !state.is_damaged::<KubernetesRecord>(&Only);
    if !is_whole {
        return Ok(false);
    }
    let record = txn.get::<KubernetesRecord>(&Only);
    let has_left = |(id, _): &(&NodeId, &KubernetesNodeRecord)| {
        let both = record.zip(state.get::<NodeRecord>(id));
        both.is_none_or(|(record, node)| parts(state, record, **id, node).next().is_none())
    };
    for (id, _) in state.all::<KubernetesNodeRecord>().filter(has_left).take(BATCH) {
        txn.get::<NodeRecord>(id);
        txn.delete::<KubernetesNodeRecord>(id);
    }
    let Some(record) = record.filter(|_| !txn.has_writes()) else { return Ok(txn.has_writes()) };
    let new =
        Places::of(state, record).give_all().filter_map(|(id, place)| Some((id, place.ok()?)));
    for (id, place) in new.take(BATCH) {
        txn.put(&id, &place);
    }
    if txn.has_writes() {
        // Hosts have ranges too, so one counter orders all who hand ranges out.
        let serial = txn.get::<HostSerialRecord>(&Only).map_or(0, |last| last.serial) + 1;
        txn.put(&Only, &HostSerialRecord { serial });
    } else if record.voters.is_empty() {
        choose_founder(txn, record);
    }
    Ok(txn.has_writes())
}

/// Why nodes that have a role have no place.
pub(crate) fn obstacles(state: &State, record: &KubernetesRecord) -> BTreeMap<NodeId, String> {
    Places::of(state, record)
        .give_all()
        .filter_map(|(id, place)| Some((id, place.err()?)))
        .collect()
}

/// Refuses a Host's ranges if Kubernetes cannot honour them. Every node routes a pod CIDR to the node that has it, so
/// one outside the cluster's is left to admins.
pub(crate) fn check_host(
    state: &State,
    id: NodeId,
    host: &HostRecord,
    by: UserRole,
) -> Result<(), Refusal> {
    let Some((record, own)) = state.get::<KubernetesRecord>(&Only).zip(own_range(host)) else {
        return Ok(());
    };
    let (name, all) = (&host.name, record.networks.pod_cidr());
    if by < UserRole::Admin && !all.net().contains(&own.net()) {
        return Err(not_allowed(format!(
            "the pod CIDR {own} of {name} is outside Kubernetes' {all}, so it needs the role admin"
        )));
    }
    if let Some(place) =
        state.get::<KubernetesNodeRecord>(&id).filter(|place| place.pod_cidr != own)
    {
        return Err(conflict(format!(
            "{name} has the pod CIDR {} in Kubernetes; to change that, first take its roles there away",
            place.pod_cidr
        )));
    }
    let others = state.all::<KubernetesNodeRecord>().filter(|(other, _)| **other != id);
    for (other, KubernetesNodeRecord { pod_cidr: taken, .. }) in others {
        if let Some(range) = host.pod_cidrs.iter().find(|range| range.overlaps(taken)) {
            let (name, other) = (&host.name, state.name(other));
            return Err(conflict(format!(
                "the pod CIDR {range} of {name} overlaps {taken}, which {other} has in Kubernetes"
            )));
        }
    }
    Ok(())
}

fn own_range(host: &HostRecord) -> Option<PodCidr> {
    host.pod_cidrs.iter().copied().find(|range| range.net().addr().is_ipv4())
}

/// No API server starts before the first voter is on record, so a founder that is replaced has nothing to lose.
fn choose_founder(txn: &mut Txn, record: &KubernetesRecord) {
    let state = txn.unguarded();
    let is_fit = |id: &NodeId| {
        state.is_present(*id)
            && state.get::<KubernetesNodeRecord>(id).is_some()
            && state.get(id).is_some_and(|node| has_role(node, Part::Controller))
    };
    // One that has passed its checks asks for data. Until one has, the first is as good as any.
    let is_ready = |id: &NodeId| {
        super::report(state, record, *id).is_some_and(|report| report.wants_etcd_data)
    };
    let fit = || state.table::<KubernetesNodeRecord>().keys().copied().filter(is_fit);
    // A node of an earlier release never reports.
    let is_failing = |id: &NodeId| {
        super::report(state, record, *id)
            .is_none_or(|report| report.state == KubernetesState::Failing)
    };
    let founder = match record.founder.filter(is_fit) {
        Some(old) if is_failing(&old) => {
            fit().find(|id| is_ready(id) && !is_failing(id)).or(Some(old))
        }
        kept => kept.or_else(|| fit().next()),
    };
    txn.put(&Only, &KubernetesRecord { founder, ..record.clone() });
}

/// What is taken, and what is free.
struct Places<'a> {
    state: &'a State,
    record: &'a KubernetesRecord,
    names: HashSet<String>,
    /// Those of the nodes. No two overlap.
    given: BTreeSet<PodCidr>,
    /// Those of the Hosts. No two overlap.
    promised: BTreeSet<PodCidr>,
    controllers: usize,
}

impl<'a> Places<'a> {
    fn of(state: &'a State, record: &'a KubernetesRecord) -> Self {
        let places = || state.all::<KubernetesNodeRecord>();
        let is_controller =
            |id: &NodeId| state.get(id).is_some_and(|node| has_role(node, Part::Controller));
        Self {
            state,
            record,
            names: places().map(|(_, place)| place.name.clone()).collect(),
            given: places().map(|(_, place)| place.pod_cidr).collect(),
            promised: state
                .all::<HostRecord>()
                .flat_map(|(_, host)| host.pod_cidrs.iter().copied())
                .collect(),
            controllers: places().filter(|(id, _)| is_controller(id)).count(),
        }
    }

    /// A place for each node that needs one, or why there is none.
    fn give_all(mut self) -> impl Iterator<Item = (NodeId, Result<KubernetesNodeRecord, String>)> {
        let (state, record) = (self.state, self.record);
        let mut ranges = record.networks.node_ranges();
        let needs_one = move |(id, node): &(&NodeId, &NodeRecord)| {
            parts(state, record, **id, node).next().is_some()
                && state.get::<KubernetesNodeRecord>(id).is_none()
        };
        state
            .all::<NodeRecord>()
            .filter(needs_one)
            .map(move |(id, node)| (*id, self.give(*id, node, &mut ranges)))
    }

    fn give(
        &mut self,
        id: NodeId,
        node: &NodeRecord,
        ranges: &mut impl Iterator<Item = PodCidr>,
    ) -> Result<KubernetesNodeRecord, String> {
        let (networks, is_controller) = (self.record.networks, has_role(node, Part::Controller));
        if self.given.len() >= MAX_NODES {
            return Err(format!("Kubernetes has at most {MAX_NODES} nodes"));
        }
        if is_controller && self.controllers >= MAX_CONTROLLERS {
            return Err(format!("Kubernetes has at most {MAX_CONTROLLERS} controllers"));
        }
        let name = node_names(&node.name, id).find(|name| !self.names.contains(name));
        let name = name.ok_or("another node has its name in Kubernetes")?;
        let has_node = |range: &PodCidr| {
            self.state
                .all::<StatusRecord>()
                .filter_map(|(_, status)| status.address.ip())
                .any(|address| range.net().contains(&address))
        };
        let pod_cidr = match &self.state.get::<HostRecord>(&id).and_then(own_range) {
            Some(own) if has_node(own) => {
                return Err(format!("its Host's pod CIDR {own} has the address of a node in it"));
            }
            Some(own) if own.overlaps(&networks.service_cidr()) || overlaps(&self.given, own) => {
                return Err(format!(
                    "its Host's pod CIDR {own} overlaps the service CIDR, or another node's pod CIDR"
                ));
            }
            Some(own) if own.net().prefix_len() > 29 => {
                return Err(format!("its Host's pod CIDR {own} is smaller than a /29"));
            }
            Some(own) => *own,
            None => ranges
                .find(|range| !overlaps(&self.given, range) && !overlaps(&self.promised, range))
                .ok_or_else(|| {
                    format!(
                        "the pod CIDR {} is used up; give the node a Host that has its own",
                        networks.pod_cidr()
                    )
                })?,
        };
        self.controllers += usize::from(is_controller);
        self.given.insert(pod_cidr);
        self.names.insert(name.clone());
        Ok(KubernetesNodeRecord { name, pod_cidr, address: None, wireguard_key: None })
    }
}

/// A range sorts just before those inside it, and the ranges of a set are all apart.
fn overlaps(set: &BTreeSet<PodCidr>, range: &PodCidr) -> bool {
    set.range(..range)
        .next_back()
        .into_iter()
        .chain(set.range(range..).next())
        .any(|other| other.overlaps(range))
}
