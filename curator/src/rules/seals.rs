//! Permits to reseal, and nodes that are locked.

use std::time::Duration;

use hearth_attest::{BootChanges, PcrValues};
use hearth_model::{Invalid, NodeId, NodeState, Reason, Refusal, TpmUsage, format_time};
use jiff::Timestamp;

use super::challenge::Proof;
use super::{attestation, enrolment};
use crate::records::{AttestationRecord, LockRecord, NodeRecord, PermitRecord, StatusRecord};
use crate::store::{State, Txn};

/// Gives a node a permit, or with the id 0 takes it away. Returns whether this is a change.
pub(crate) fn permit(
    txn: &mut Txn,
    node: NodeId,
    id: u64,
    ttl: Duration,
    now: Timestamp,
) -> Result<bool, Refusal> {
    let (old, name) = (txn.get::<PermitRecord>(&node), txn.unguarded().name(&node));
    if id == 0 {
        txn.describe("the permit is taken away");
        txn.delete::<PermitRecord>(&node);
        return Ok(old.is_some());
    }
    let is_sealed = |record: &NodeRecord| {
        record.state == NodeState::Up && record.tpm_usage == TpmUsage::PresentAndUsed
    };
    if !txn.get::<NodeRecord>(&node).is_some_and(is_sealed) {
        let message = format!("{name} is not up and sealed to a TPM");
        return Err(Refusal::new(Reason::Conflict, message));
    }
    if txn.unguarded().get::<LockRecord>(&node).is_some() {
        let message = format!("{name} is locked already; run `ctl node unlock {node}`");
        return Err(Refusal::new(Reason::Conflict, message));
    }
    let expires = now.checked_add(ttl).ok().filter(|_| !ttl.is_zero());
    let expires = expires
        .ok_or_else(|| Invalid::new("a permit must expire; give a time to live such as 24h"))?;
    txn.describe(format_args!(
        "it may come up once under changed PCRs, until {}",
        format_time(expires)
    ));
    Ok(old.is_none_or(|old| old.id != id) && txn.put(&node, &PermitRecord { id, expires }))
}

pub(crate) fn current_permit(state: &State, node: NodeId, now: Timestamp) -> Option<&PermitRecord> {
    state.get::<PermitRecord>(&node).filter(|permit| permit.expires > now)
}

/// The permit on which a node may finish coming up. This reaches one that was off when it was cancelled.
pub(crate) fn require_permit(txn: &mut Txn, node: NodeId, now: Timestamp) -> Result<u64, Refusal> {
    txn.get::<PermitRecord>(&node);
    current_permit(txn.unguarded(), node, now)
        .map(|permit| permit.id)
        .ok_or_else(|| no_permit(node))
}

pub(crate) fn no_permit(node: NodeId) -> Refusal {
    let message = format!(
        "its boot state has changed, and its permit to reseal was cancelled or has expired; undo the change, or \
         accept it with `ctl node reseal {node} --next-boot`"
    );
    Refusal::new(Reason::PolicyForbids, message)
}

/// Takes in that a node is sealed to these values, and has used this permit. It writes only what is news.
pub(crate) fn note_sealing(txn: &mut Txn, node: NodeId, pcrs: &PcrValues, spent_permit: u64) {
    let mut news = Vec::new();
    if txn.get::<PermitRecord>(&node).is_some_and(|permit| permit.id == spent_permit) {
        txn.delete::<PermitRecord>(&node);
        news.push("it has used its permit".into());
    }
    if let Some(status) = txn
        .get::<StatusRecord>(&node)
        .filter(|status| !status.sealed_pcrs.0.is_empty() && status.sealed_pcrs != *pcrs)
    {
        txn.put(&node, &StatusRecord { sealed_pcrs: pcrs.clone(), ..status.clone() });
        let values: Vec<_> =
            pcrs.0.iter().map(|(index, value)| format!("{index}={value}")).collect();
        news.push(format!("it is sealed to {}", values.join(" ")));
    }
    txn.describe(news.join("; "));
}

/// Records that a node is locked, if the proof is from its own TPM.
pub(crate) fn lock(
    txn: &mut Txn,
    id: NodeId,
    lock: &LockRecord,
    shown: &Result<Proof, Invalid>,
    now: Timestamp,
) -> Result<(), Refusal> {
    let refuse = |why: &dyn std::fmt::Display| {
        let message = format!("this report of a locked node is refused: {why}");
        Refusal::new(Reason::AttestationFailed, message)
    };
    let proof = shown.as_ref().map_err(|why| refuse(why))?;
    let record = txn.get::<AttestationRecord>(&id).filter(|record| record.hardware.is_some());
    let mut record =
        record.cloned().ok_or_else(|| refuse(&"the cluster has no TPM on record for the node"))?;
    let hardware = attestation::identify(txn.unguarded(), id, record.hardware.as_ref(), proof);
    record.hardware = Some(hardware.map_err(|why| refuse(&why))?);
    enrolment::known(txn, id)?;
    // An earlier stream that is dead goes by itself, and two that live must not take turns.
    if txn.get::<LockRecord>(&id).is_some_and(|earlier| earlier.stream != lock.stream) {
        let message = "an earlier report of this node is still current";
        return Err(Refusal::new(Reason::Unavailable, message));
    }
    record.note_pcrs(proof, now);
    // What it has reported while it was open, since a locked node could make up any earlier boot.
    let status = txn.unguarded().get::<StatusRecord>(&id);
    record.changes =
        status.map(|status| proof.changes_since(&status.sealed_pcrs)).unwrap_or_default();
    txn.put(&id, &record);
    txn.put_leased(&id, lock, lock.lease);
    txn.describe(why_locked(&lock.sealed_pcrs.unmet_by(&proof.pcrs), &record.changes));
    Ok(())
}

pub(crate) fn why_locked(moved: &[u8], changes: &BootChanges) -> String {
    match moved {
        [] => "its TPM has been cleared".into(),
        moved => format!("{} changed{}", PcrValues::name(moved), changes.in_brackets(moved)),
    }
}
