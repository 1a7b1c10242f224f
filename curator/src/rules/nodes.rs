//! What users do to nodes. Each rule returns whether it changed anything.

use hearth_model::{LabelChange, NodeId, NodeState, Reason, Refusal, Rights, Role};
use jiff::Timestamp;

use super::members::{self, Alive};
use super::{artifacts, causes, kubernetes, scope};
use crate::records::{
    AttestationRecord, EvictionRecord, HostRecord, InventoryRecord, MemberRecord, NodeRecord,
    PermitRecord, PowerOrder, StatusRecord, TombstoneRecord,
};
use crate::store::Txn;

pub(crate) const MAX_ROLES: usize = Role::MAX_PER_NODE;

/// What a change takes its nodes out of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Departure {
    No,
    Consensus,
    KubernetesEtcd,
    /// They are cut off at once. A member is not, until it has left the consensus.
    Cluster,
}

impl Departure {
    pub fn by_role(role: &Role, has: bool) -> Self {
        match has {
            false if *role == Role::consensus() => Self::Consensus,
            false if *role == Role::kubernetes_controller() => Self::KubernetesEtcd,
            _ => Self::No,
        }
    }

    /// Refuses if those that stay would lose a quorum, or the last copy of some data.
    pub fn check(self, txn: &mut Txn, ids: &[NodeId], alive: &Alive) -> Result<(), Refusal> {
        if matches!(self, Self::KubernetesEtcd | Self::Cluster) {
            kubernetes::check_departure(txn, ids, self == Self::Cluster)?;
        }
        if matches!(self, Self::Consensus | Self::Cluster) {
            let state = txn.unguarded();
            let going: Vec<_> = members::voters(state).filter(|id| ids.contains(id)).collect();
            members::check_departure(txn, &going, alive)?;
            artifacts::check_departure(state, &going)?;
        }
        Ok(())
    }
}

pub(crate) fn approve(txn: &mut Txn, id: NodeId, _: Timestamp) -> Result<bool, Refusal> {
    let node = find(txn, id)?;
    let state = node.state.approved().ok_or_else(|| is_final(id, node))?;
    Ok(txn.put(&id, &NodeRecord { state, ..node.clone() }))
}

pub(crate) fn suspend(txn: &mut Txn, id: NodeId, _: Timestamp) -> Result<bool, Refusal> {
    if txn.get::<MemberRecord>(&id).is_some() {
        let is_last = txn.unguarded().all::<MemberRecord>().count() == 1;
        let message = format!(
            "{} is {} consensus member, and cannot be suspended, because members unlock without asking a curator; \
         first run `ctl node role remove consensus {id}`",
            find(txn, id)?.name,
            if is_last { "the last" } else { "a" }
        );
        return Err(Refusal::new(Reason::Conflict, message));
    }
    set_suspended(txn, id, true)
}

pub(crate) fn resume(txn: &mut Txn, id: NodeId, _: Timestamp) -> Result<bool, Refusal> {
    set_suspended(txn, id, false)
}

/// A member is only marked here. It must keep running, and keep its key, until it is out of etcd.
pub(crate) fn decommission(txn: &mut Txn, id: NodeId, now: Timestamp) -> Result<bool, Refusal> {
    // Its key is refused from now on, so its name and its ranges are free for another.
    txn.delete::<HostRecord>(&id);
    let is_news = find(txn, id)?.state != NodeState::Decommissioned;
    if let Some(hardware) =
        txn.get::<AttestationRecord>(&id).and_then(|record| record.hardware.as_ref())
        && is_news
    {
        super::trust::note_admitted(txn, hardware.ek_hash, id);
    }
    if let Some(member) = txn.get::<MemberRecord>(&id) {
        set_role(txn, id, &Role::consensus(), false, now)?;
        return Ok(txn.put(&id, &MemberRecord { decommission: true, ..member.clone() }));
    }
    txn.delete::<EvictionRecord>(&id);
    let node = decommissioned(find(txn, id)?.clone());
    Ok(txn.put(&id, &node))
}

pub(crate) fn decommissioned(node: NodeRecord) -> NodeRecord {
    NodeRecord {
        state: NodeState::Decommissioned,
        suspended: false,
        cluster_unlock_key: None,
        other_unlock_keys: Vec::new(),
        certificate: None,
        ..node
    }
}

pub(crate) fn order_power(txn: &mut Txn, id: NodeId, order: PowerOrder) -> Result<bool, Refusal> {
    let (node, status) = (find(txn, id)?, txn.get::<StatusRecord>(&id));
    let refuse = |why| Err(Refusal::new(Reason::Conflict, format!("{} {why}", node.name)));
    let is_given =
        node.power.is_some_and(|old| (old.action, old.instance) == (order.action, order.instance));
    match status {
        _ if is_given => Ok(false),
        _ if !txn.unguarded().is_present(id) => {
            refuse("is not connected to any curator; use its power button")
        }
        Some(status) if status.image && status.instance == order.instance => {
            Ok(txn.put(&id, &NodeRecord { power: Some(order), ..node.clone() }))
        }
        Some(status) if status.image => {
            refuse("has just restarted; repeat the command if you still need it")
        }
        _ => refuse("runs hearthd as a daemon; use its own operating system's commands"),
    }
}

pub(crate) fn set_role(
    txn: &mut Txn,
    id: NodeId,
    role: &Role,
    has: bool,
    _: Timestamp,
) -> Result<bool, Refusal> {
    let mut node = find(txn, id)?.clone();
    let is_marked = txn.get::<MemberRecord>(&id).is_some_and(|member| member.decommission);
    if has && (is_marked || node.state == NodeState::Decommissioned) {
        return Err(is_final(id, &node));
    }
    if *role == Role::consensus() {
        // Asking again is a way to have it tried at once.
        txn.delete::<EvictionRecord>(&id);
    }
    if has {
        node.roles.insert(role.clone())
    } else {
        node.roles.remove(role)
    };
    txn.describe(role);
    if node.roles.len() > MAX_ROLES {
        let message = format!("a node has at most {MAX_ROLES} roles");
        return Err(Refusal::new(Reason::InvalidInput, message));
    }
    Ok(txn.put(&id, &node))
}

pub(crate) fn delete(txn: &mut Txn, id: NodeId, now: Timestamp) -> Result<bool, Refusal> {
    if txn.get::<TombstoneRecord>(&id).is_some() {
        return Ok(false);
    }
    let node = find(txn, id)?;
    if !node.state.is_deletable() {
        let message = format!(
            "{} is {}, and only new and decommissioned nodes can be deleted; run `ctl node decommission {id}` first",
            node.name, node.state
        );
        return Err(Refusal::new(Reason::Conflict, message));
    }
    txn.delete::<NodeRecord>(&id);
    txn.delete::<StatusRecord>(&id);
    txn.delete::<AttestationRecord>(&id);
    txn.delete::<InventoryRecord>(&id);
    txn.delete::<PermitRecord>(&id);
    txn.delete::<HostRecord>(&id);
    Ok(txn.put(&id, &TombstoneRecord { name: node.name.clone(), deleted: now }))
}

pub(crate) fn label(
    txn: &mut Txn,
    id: NodeId,
    change: &LabelChange,
    by: &Rights,
) -> Result<bool, Refusal> {
    scope::check_node(txn, &by.selector, id)?;
    let old = find(txn, id)?;
    let mut node = old.clone();
    node.labels = change.apply(&node.labels)?;
    txn.describe(format_args!("set: [{}]; remove: [{}]", change.set(), change.remove().join(",")));
    node.claimed_labels
        .retain(|key| node.labels.get(key).is_some() && change.set().get(key).is_none());
    scope::limit_labels(&by.selector, change, old, &mut node)?;
    causes::check_labels(txn, id, old, &node.granted_labels(), by.role)?;
    Ok(txn.put(&id, &node))
}

fn set_suspended(txn: &mut Txn, id: NodeId, suspended: bool) -> Result<bool, Refusal> {
    let node = find(txn, id)?;
    if node.state == NodeState::Decommissioned {
        return Err(is_final(id, node));
    }
    Ok(txn.put(&id, &NodeRecord { suspended, ..node.clone() }))
}

fn find<'a>(txn: &mut Txn<'a>, id: NodeId) -> Result<&'a NodeRecord, Refusal> {
    txn.get(&id).ok_or_else(|| Refusal::new(Reason::NotFound, format!("there is no node {id}")))
}

fn is_final(id: NodeId, node: &NodeRecord) -> Refusal {
    let message = format!("{} ({id}) is decommissioned, which is final", node.name);
    Refusal::new(Reason::Conflict, message)
}
