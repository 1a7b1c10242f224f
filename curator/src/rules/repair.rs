//! Replaces damaged records, and adds the nodes that only a stale member has known.

use hearth_model::{Invalid, NodeId, NodeState, Reason, Refusal, Role};
use hearth_pki::ClusterUnlockKey;
use zeroize::Zeroizing;

use crate::records::*;
use crate::store::{State, Txn};

/// Replaces a record if it is damaged. Returns whether it was.
pub(crate) fn restore(txn: &mut Txn, path: &str, json: &[u8]) -> Result<bool, Refusal> {
    let Some(damaged) = txn.unguarded().damaged.get(path) else { return Ok(false) };
    let mut trial = State::default();
    trial.apply(path, 1, Some(json))?;
    if trial.tables().revision_of(path).is_none() {
        return Err(Invalid::new(format!("{path} is not the path of any record")).into());
    }
    txn.overwrite(path, damaged.revision, Zeroizing::new(json.into()));
    txn.describe("it is replaced from a backup");
    Ok(true)
}

/// Refuses to drop a record without which the cluster, or a member, would not start.
pub(crate) fn check_drop(state: &State, path: &str) -> Result<(), Refusal> {
    let singles =
        [FormatRecord::path, ClusterRecord::path, AuthorityRecord::path, OwnerRecord::path];
    let members = state.all::<MemberRecord>().map(|(id, _)| *id);
    let mut needed = (members.chain(state.damaged_ids::<MemberRecord>()))
        .flat_map(|id| [MemberRecord::path(&id), NodeRecord::path(&id)])
        .chain(singles.map(|path| path(&Only)));
    if needed.any(|needed| needed == path) {
        let message = format!("the cluster cannot run without {path}; repair it from a backup");
        return Err(Refusal::new(Reason::Conflict, message));
    }
    Ok(())
}

/// Takes a node that has come up in a stale member's records, and not in these. Returns whether it did.
///
/// What let the node in there may have been revoked here, so it is suspended unless it is approved here too.
pub(crate) fn adopt(txn: &mut Txn, stale: &State, id: NodeId) -> bool {
    let Some(theirs) = stale.get::<NodeRecord>(&id).filter(|node| node.state == NodeState::Up)
    else {
        return false;
    };
    let came_up = |node: &NodeRecord, suspended| NodeRecord {
        state: NodeState::Up,
        suspended,
        cluster_unlock_key: theirs.cluster_unlock_key.clone(),
        other_unlock_keys: theirs.other_unlock_keys.clone(),
        ..node.clone()
    };
    let node = match (txn.get::<NodeRecord>(&id), txn.get::<TombstoneRecord>(&id)) {
        (None, None) => {
            let mut node = NodeRecord { left_roster: None, power: None, ..came_up(theirs, true) };
            node.roles.remove(&Role::consensus());
            stale.get::<StatusRecord>(&id).map(|status| txn.put(&id, status));
            stale.get::<AttestationRecord>(&id).map(|attestation| txn.put(&id, attestation));
            node
        }
        (Some(ours), _) if ours.node_key == theirs.node_key => match ours.state {
            NodeState::New => came_up(ours, true),
            NodeState::Standby => came_up(ours, ours.suspended),
            _ => return false,
        },
        _ => return false,
    };
    txn.describe(format_args!(
        "it came up at a member whose disk was put back{}",
        if node.suspended { ", and is suspended" } else { "" }
    ));
    txn.put(&id, &node)
}

/// Keeps the unlock key that a known node has made at a stale member, since no other may open it now. Returns whether
/// the key is new here.
pub(crate) fn keep_unlock_key(
    txn: &mut Txn,
    theirs: &NodeRecord,
    id: NodeId,
    caller: NodeId,
) -> bool {
    let ours = txn.get::<NodeRecord>(&id).filter(|ours| ours.node_key == theirs.node_key);
    let (Some(ours), Some(key)) = (ours, &theirs.cluster_unlock_key) else { return false };
    if ours.cluster_unlock_key.as_ref().is_none_or(|own| own == key)
        || ours.other_unlock_keys.contains(key)
        // Only the member's own disk is known to have gone back.
        || id != caller && theirs.unlock_key_version < ours.unlock_key_version
    {
        return false;
    }
    let mut node = ours.clone();
    // In the last place, so that a caller can push out no key but the oldest.
    node.other_unlock_keys.truncate(ClusterUnlockKey::MAX_EARLIER - 1);
    node.other_unlock_keys.push(key.clone());
    txn.describe("it has an unlock key from a member whose disk was put back");
    txn.put(&id, &node)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::golden;

    #[test]
    fn only_a_node_that_the_cluster_has_not_sent_away_is_adopted() {
        let (stale, _) = golden();
        let (id, node) =
            stale.all::<NodeRecord>().find(|(_, node)| node.state == NodeState::Up).unwrap();
        let adopted = |ours: Option<NodeState>, is_deleted: bool| {
            let mut state = State::default();
            if let Some(ours) = ours {
                let node = NodeRecord { state: ours, cluster_unlock_key: None, ..node.clone() };
                let json = serde_json::to_vec(&node).unwrap();
                state.apply(&NodeRecord::path(id), 1, Some(&json)).unwrap();
            }
            if is_deleted {
                let json = br#"{"name":"gone","deleted":"2026-01-01T00:00:00Z"}"#;
                state.apply(&TombstoneRecord::path(id), 1, Some(json)).unwrap();
            }
            let mut txn = Txn::new(&state);
            adopt(&mut txn, &stale, *id);
            let put = txn.into_plan().writes.remove(&NodeRecord::path(id))??;
            let taken: NodeRecord = serde_json::from_slice(&put.json).unwrap();
            assert_eq!(taken.cluster_unlock_key, node.cluster_unlock_key);
            Some(taken.suspended)
        };
        assert_eq!(adopted(None, false), Some(true));
        assert_eq!(adopted(Some(NodeState::New), false), Some(true));
        assert_eq!(adopted(Some(NodeState::Standby), false), Some(false));
        assert_eq!(adopted(Some(NodeState::Up), false), None);
        assert_eq!(adopted(Some(NodeState::Decommissioned), false), None);
        assert_eq!(adopted(None, true), None);
    }

    #[test]
    fn a_key_from_a_stale_member_is_kept_in_the_last_place() {
        let (golden, _) = golden();
        let (id, node) =
            golden.all::<NodeRecord>().find(|(_, node)| node.state == NodeState::Up).unwrap();
        let new_key = || ClusterUnlockKey(hearth_pki::SecretKey::generate());
        let kept_from = |caller, ours: &NodeRecord, key: &ClusterUnlockKey| {
            let mut state = State::default();
            let json = serde_json::to_vec(ours).unwrap();
            state.apply(&NodeRecord::path(id), 1, Some(&json)).unwrap();
            let theirs = NodeRecord { cluster_unlock_key: Some(key.clone()), ..node.clone() };
            let mut txn = Txn::new(&state);
            keep_unlock_key(&mut txn, &theirs, *id, caller);
            let put = txn.into_plan().writes.remove(&NodeRecord::path(id))??;
            let taken: NodeRecord = serde_json::from_slice(&put.json).unwrap();
            assert_eq!(taken.cluster_unlock_key, ours.cluster_unlock_key);
            Some(taken.other_unlock_keys)
        };
        let other = hearth_pki::PrivateKey::generate().public().node_id();
        let kept = |ours: &NodeRecord, key: &ClusterUnlockKey| kept_from(other, ours, key);
        let key = new_key();
        let unlock_key_version = UnlockKeyVersion { epoch: 1, rotation: 1 };
        let later = NodeRecord { unlock_key_version, ..node.clone() };
        assert_eq!(kept(&later, &key), None);
        assert_eq!(kept_from(*id, &later, &key), Some(vec![key.clone()]));
        assert_eq!(kept(node, &key), Some(vec![key.clone()]));
        assert_eq!(kept(node, node.cluster_unlock_key.as_ref().unwrap()), None);
        assert_eq!(kept(&NodeRecord { cluster_unlock_key: None, ..node.clone() }, &key), None);

        let mut others: Vec<_> = (0..ClusterUnlockKey::MAX_EARLIER).map(|_| new_key()).collect();
        let full = NodeRecord { other_unlock_keys: others.clone(), ..node.clone() };
        assert_eq!(kept(&full, &others[3]), None);
        *others.last_mut().unwrap() = key.clone();
        assert_eq!(kept(&full, &key), Some(others));
    }
}
