//! Register, commit, join and renew. Each gives the same answer when it is repeated.

use hearth_model::{
    Address, Invalid, Labels, NodeId, NodeName, NodeState, Reason, Refusal, StorageMode, Ticket,
    TpmUsage, format_time,
};
use hearth_pki::{ClusterUnlockKey, PublicKey};
use jiff::Timestamp;

use super::certificates::{Grant, grant_node};
use super::challenge::Proof;
use super::{attestation, conflict, registrations, tokens, trust};
use crate::records::{
    ClusterRecord, HostRecord, InventoryRecord, NodeRecord, StatusRecord, TombstoneRecord,
};
use crate::store::{State, Txn};

/// Whoever has a token could otherwise fill the store with nodes that no one has let in.
pub(crate) const MAX_PENDING: usize = 20_000;

/// A machine that has proved both of its keys.
pub(crate) struct Applicant {
    pub join_key: PublicKey,
    pub node_key: PublicKey,
    /// `None` if it gave none.
    pub ticket: Option<Result<Ticket, Invalid>>,
    pub name: NodeName,
    pub address: Address,
    pub labels: Labels,
    pub tpm_usage: TpmUsage,
    pub storage: StorageMode,
    pub proof: Result<Proof, Invalid>,
    pub inventory: Option<InventoryRecord>,
}

/// A node's record, if the node may be served. `None` means that the cluster has never known it.
pub(crate) fn record_to_serve(state: &State, id: NodeId) -> Result<Option<&NodeRecord>, Refusal> {
    let gone = |what: String| {
        let message = format!(
            "this node {what}; to use the machine again, wipe it with `hearthd reset` and register it again"
        );
        Err(Refusal::new(Reason::Decommissioned, message))
    };
    state.require_whole::<NodeRecord>(&id)?;
    state.require_whole::<TombstoneRecord>(&id)?;
    match (state.get::<NodeRecord>(&id), state.get::<TombstoneRecord>(&id)) {
        (Some(node), _) if node.state == NodeState::Decommissioned => {
            gone("is decommissioned, and the cluster has destroyed its unlock key".into())
        }
        (Some(node), _) if node.suspended => Err(Refusal::new(
            Reason::Suspended,
            format!("this node is suspended; `ctl node resume {id}` lets it run again"),
        )),
        (None, Some(tombstone)) => gone(format!(
            "is decommissioned: its record was deleted at {}",
            format_time(tombstone.deleted)
        )),
        (node, _) => Ok(node),
    }
}

pub(crate) fn register(
    txn: &mut Txn,
    applicant: &Applicant,
    now: Timestamp,
) -> Result<NodeState, Refusal> {
    let id = applicant.join_key.node_id();
    if let Some(node) = guarded_standing(txn, id)? {
        if node.node_key != applicant.node_key {
            return Err(conflict("this join key is already registered with another node key"));
        }
        return Ok(node.state);
    }
    let host = txn.get::<HostRecord>(&id).filter(|host| host.join_key == applicant.join_key);
    let (mut token, mut registration) = (None, None);
    let (credential, policy) = match (host, &applicant.ticket) {
        (Some(host), _) => (format!("the Host {}", host.name), &host.policy),
        (None, Some(Ok(Ticket::Jwt(jwt)))) => {
            let (name, policy) = registrations::spend(txn, jwt, now)?;
            (format!("registration {}", registration.insert(name)), policy)
        }
        (None, Some(ticket)) => {
            let (id, policy) =
                tokens::spend(txn, ticket.as_ref().ok().and_then(Ticket::as_token), now)?;
            (format!("token {}", token.insert(id)), policy)
        }
        (None, None) => {
            let ek = applicant
                .proof
                .as_ref()
                .ok()
                .and_then(|proof| Some(proof.endorsement.as_ref()?.key.hash()));
            match ek.map(|ek| trust::spend(txn, ek, id)).transpose()?.flatten() {
                Some(policy) => ("its listed endorsement key".into(), policy),
                None => return Err(no_credential(applicant, ek)),
            }
        }
    };
    let config = &txn.single::<ClusterRecord>()?.config;
    config.tpm.admits(applicant.tpm_usage)?;
    config.storage.admits(applicant.storage)?;
    let named = registration.as_ref().and_then(|name| txn.unguarded().get(name));
    let is_exposed =
        named.is_some_and(|record| super::rotation::is_exposed(txn.unguarded(), record));
    let is_approved = policy.auto_approve && !is_exposed;
    if !is_approved {
        check_pending(txn.unguarded())?;
    }
    let claimed = applicant.labels.iter().filter(|(key, _)| policy.labels.get(key).is_none());
    let node = NodeRecord {
        name: host.map_or(&applicant.name, |host| &host.name).clone(),
        state: if is_approved { NodeState::Standby } else { NodeState::New },
        suspended: false,
        join_key: applicant.join_key,
        node_key: applicant.node_key,
        cluster_unlock_key: None,
        unlock_key_version: Default::default(),
        other_unlock_keys: Vec::new(),
        labels: applicant.labels.overlaid(&policy.labels)?,
        claimed_labels: claimed.map(|(key, _)| key.into()).collect(),
        roles: policy.roles.clone(),
        tpm_usage: applicant.tpm_usage,
        storage: applicant.storage,
        token,
        registration,
        registered: now,
        certificate: None,
        left_roster: None,
        power: None,
    };
    if let Some(refusal) = attestation::check(txn, id, &node, &applicant.proof, now)?.refusal {
        return Err(refusal);
    }
    let check = Some(txn.take_description())
        .filter(|words| !words.is_empty() && node.tpm_usage == TpmUsage::PresentAndUsed);
    txn.put(&id, &node);
    txn.put(&id, &StatusRecord::new(applicant.address.clone(), now));
    applicant.inventory.iter().for_each(|inventory| _ = txn.put(&id, inventory));
    txn.describe(format_args!(
        "by {credential}; it is {}{}",
        node.state,
        check.map(|words| format!("; {words}")).unwrap_or_default()
    ));
    Ok(node.state)
}

/// Registrations that are in flight are not counted, so that they need not take turns.
fn check_pending(state: &State) -> Result<(), Refusal> {
    if state.waiting_nodes() >= MAX_PENDING {
        let message = format!(
            "the cluster is at its limit of {MAX_PENDING} nodes that wait for approval; approve or delete some"
        );
        return Err(Refusal::new(Reason::LimitReached, message));
    }
    Ok(())
}

pub(crate) fn commit(
    txn: &mut Txn,
    id: NodeId,
    key: &ClusterUnlockKey,
    now: Timestamp,
) -> Result<Grant, Refusal> {
    let mut node = known(txn, id)?.clone();
    node.state =
        node.state.committed().ok_or_else(|| conflict("this node has not been approved yet"))?;
    // The disk is encrypted under the first one.
    if node.cluster_unlock_key.get_or_insert_with(|| key.clone()) != key {
        return Err(conflict("this node has already committed another unlock key"));
    }
    grant_node(txn, id, node, now)
}

pub(crate) fn join(
    txn: &mut Txn,
    id: NodeId,
    now: Timestamp,
) -> Result<(ClusterUnlockKey, Grant), Refusal> {
    let node = known(txn, id)?;
    let key = node.cluster_unlock_key.clone().ok_or_else(|| {
        let what = format!("the cluster has this node as {}, not up", node.state);
        conflict(lost_in_restore(txn.unguarded(), &what).message)
    })?;
    Ok((key, grant_node(txn, id, node.clone(), now)?))
}

pub(crate) fn known<'a>(txn: &mut Txn<'a>, id: NodeId) -> Result<&'a NodeRecord, Refusal> {
    guarded_standing(txn, id)?.ok_or_else(|| unknown(txn.unguarded(), id))
}

pub(crate) fn unknown(state: &State, id: NodeId) -> Refusal {
    lost_in_restore(state, &format!("the cluster has no record of node {id}"))
}

/// The refusal for a node that is further along than the cluster's records have it.
fn lost_in_restore(state: &State, what: &str) -> Refusal {
    let restored = state.single::<ClusterRecord>().ok().and_then(|cluster| cluster.restored);
    let why = restored.map_or("if the cluster's data was replaced with an older copy, find a newer copy".into(), |time| {
        format!(
            "the cluster was restored from data of {}, before this node came up. The node keeps its data; \
             restore a newer backup, or erase the node's data with `hearthd reset` and register again",
            format_time(time)
        )
    });
    Refusal::new(Reason::UnknownKey, format!("{what}; {why}"))
}

fn no_credential(applicant: &Applicant, ek: Option<hearth_attest::EkHash>) -> Refusal {
    let listing = ek
        .map(|ek| format!(", list its TPM with `ctl attestation trust add --ek {ek}`"))
        .unwrap_or_default();
    let message = format!(
        "this node has no token, and no Host has its key, {}; record a Host with `ctl enroll` or `ctl host apply`{listing}, \
         or give the node a file from `ctl token create --out`",
        applicant.join_key
    );
    Refusal::new(Reason::TokenInvalid, message)
}

fn guarded_standing<'a>(txn: &mut Txn<'a>, id: NodeId) -> Result<Option<&'a NodeRecord>, Refusal> {
    txn.get::<NodeRecord>(&id);
    txn.get::<TombstoneRecord>(&id);
    record_to_serve(txn.unguarded(), id)
}
