//! Who is a member, which keys each member holds, and which members can safely leave.

use std::collections::BTreeSet;

use hearth_model::{NodeId, NodeState, Reason, Refusal, Role, Stage};
use hearth_pki::ClusterUnlockKey;

use crate::records::{ClusterRecord, MemberRecord, NodeRecord};
use crate::store::{State, Txn};

/// The members whose etcd this one hears from, and itself.
pub(crate) type Alive = BTreeSet<NodeId>;

/// Whether users want this node to be a member.
pub(crate) fn is_wanted(node: &NodeRecord) -> bool {
    node.state == NodeState::Up && !node.suspended && node.roles.contains(&Role::consensus())
}

/// The voters that are not on their way out.
pub(crate) fn voters(state: &State) -> impl Iterator<Item = NodeId> {
    state
        .all::<MemberRecord>()
        .filter(|(_, member)| member.stage == Stage::Voter)
        .map(|(id, _)| *id)
}

/// Makes a transaction depend on every member's records.
pub(crate) fn guard<'a>(txn: &mut Txn<'a>) -> Result<&'a ClusterRecord, Refusal> {
    for (id, _) in txn.unguarded().all::<MemberRecord>() {
        txn.get::<MemberRecord>(id);
        txn.get::<NodeRecord>(id);
    }
    txn.unguarded().damaged_ids::<MemberRecord>().for_each(|id| _ = txn.get::<MemberRecord>(&id));
    txn.single()
}

/// The copy of `owner`'s key that `holder` keeps. A member keeps its own only while no other voter
/// could give it back, so that a member that is stolen alone opens nothing.
pub(crate) fn key_held(state: &State, holder: NodeId, owner: NodeId) -> Option<&ClusterUnlockKey> {
    let key = state.get::<NodeRecord>(&owner)?.cluster_unlock_key.as_ref();
    key.filter(|_| holder != owner || voters(state).eq([holder]))
}

/// The members that had a former member's key, and have confirmed no roster without it.
pub(crate) fn key_holders(state: &State, former: NodeId) -> Vec<NodeId> {
    let left = state.get::<NodeRecord>(&former).and_then(|node| node.left_roster).unwrap_or(0);
    let behind = state
        .all::<MemberRecord>()
        .filter(|(_, member)| member.since < left && member.roster_confirmed < left);
    behind.map(|(id, _)| *id).collect()
}

/// Refuses to let these nodes go if the voters that stay would have no quorum.
pub(crate) fn check_departure(
    txn: &mut Txn,
    going: &[NodeId],
    alive: &Alive,
) -> Result<(), Refusal> {
    guard(txn)?;
    let state = txn.unguarded();
    let wanted = voters(state).filter(|id| state.get::<NodeRecord>(id).is_some_and(is_wanted));
    let (going, staying): (Vec<_>, Vec<_>) = wanted.partition(|id| going.contains(id));
    let (up, down): (Vec<_>, Vec<_>) = staying.iter().partition(|id| alive.contains(id));
    let message = match (going.as_slice(), staying.len()) {
        ([], _) => return Ok(()),
        (_, count) if up.len() > count / 2 => return Ok(()),
        (_, 0) => format!(
            "without {} the cluster would lose its last consensus member, and all its records; first add another \
             member with `ctl node role add consensus NODE`, and wait with `ctl cluster wait --voters N`",
            names(state, going)
        ),
        (_, count) => format!(
            "without {} the cluster would lose its quorum: only {} of the {count} remaining voters would be up; \
             first bring back or decommission {}",
            names(state, going),
            up.len(),
            names(state, down)
        ),
    };
    Err(Refusal::new(Reason::Conflict, message))
}

pub(crate) fn names(state: &State, ids: impl IntoIterator<Item = NodeId>) -> String {
    ids.into_iter().map(|id| state.name(&id)).collect::<Vec<_>>().join(", ")
}
