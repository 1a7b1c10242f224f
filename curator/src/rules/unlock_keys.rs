//! Replacing a node's cluster unlock key, and the other keys that may still open the node.

use std::ops::Range;

use hearth_model::{NodeId, Refusal, Stage};
use hearth_pki::ClusterUnlockKey;

use super::{conflict, enrolment};
use crate::records::*;
use crate::store::{State, Txn};

/// From each end of the epochs between a backup and its restore.
const RESTORE_EPOCHS: usize = 3;

/// Takes a node's new key. A repeated call changes nothing.
pub(crate) fn replace(
    txn: &mut Txn,
    id: NodeId,
    version: UnlockKeyVersion,
    key: &ClusterUnlockKey,
) -> Result<(), Refusal> {
    let (mut node, cluster) = (enrolment::known(txn, id)?.clone(), txn.single::<ClusterRecord>()?);
    let latest = txn.unguarded().get::<RotationRecord>(&Only).map_or(0, |rotation| rotation.number);
    // A call that has been delayed must not bring back a key that no longer opens the node.
    if version.epoch != cluster.epoch
        || version.rotation > latest
        || version < node.unlock_key_version
    {
        return Err(conflict("the cluster has not asked for this unlock key"));
    }
    let old = node.cluster_unlock_key.replace(key.clone());
    let old = old.ok_or_else(|| conflict("this node has not committed an unlock key yet"))?;
    if old == *key && version == node.unlock_key_version {
        return Ok(());
    }
    add_others(&mut node, [old].into_iter().filter(|old| old != key));
    node.unlock_key_version = version;
    txn.put(&id, &node);
    // Each member has the key in its roster.
    if txn.get::<MemberRecord>(&id).is_some() {
        txn.put(
            &Only,
            &ClusterRecord { roster_generation: cluster.roster_generation + 1, ..cluster.clone() },
        );
    }
    Ok(())
}

/// The members that could give a member only an earlier key of its own, after a power cut.
pub(crate) fn members_behind(state: &State, id: NodeId) -> Vec<NodeId> {
    let generation =
        state.get::<ClusterRecord>(&Only).map_or(0, |cluster| cluster.roster_generation);
    let members =
        state.all::<MemberRecord>().take_while(|_| state.get::<MemberRecord>(&id).is_some());
    let behind = members.filter(|(_, member)| {
        member.stage != Stage::Leaving && member.roster_confirmed < generation
    });
    behind.map(|(id, _)| *id).collect()
}

/// Adds keys that a join gives beside the present one. The oldest make way.
pub(crate) fn add_others(node: &mut NodeRecord, keys: impl IntoIterator<Item = ClusterUnlockKey>) {
    for key in keys.into_iter().take_while(|_| node.cluster_unlock_key.is_some()) {
        node.other_unlock_keys.retain(|other| *other != key);
        node.other_unlock_keys.insert(0, key);
    }
    node.other_unlock_keys.truncate(ClusterUnlockKey::MAX_EARLIER);
}

/// The epochs that a node may last have been in. A user can skip many. A node in one of those names it, for
/// `ctl ca rotate --epoch`.
pub(crate) fn restore_epochs(epochs: Range<u64>) -> Vec<u64> {
    let mut both_ends: Vec<_> =
        epochs.clone().take(RESTORE_EPOCHS).chain(epochs.rev().take(RESTORE_EPOCHS)).collect();
    both_ends.sort_unstable();
    both_ends.dedup();
    both_ends
}
