//! What the owner accepts: vendors and single TPMs, and boot states.

use hearth_attest::EkHash;
use hearth_model::{AdmissionPolicy, NodeId, PolicyName, Reason, Refusal};
use jiff::Timestamp;

use super::attestation::Standard;
use super::policy;
use crate::records::{PolicyRecord, TrustId, TrustRecord, Trusted};
use crate::store::Txn;

/// Every node is judged by each of them, whenever nodes are listed.
const MAX_POLICIES: usize = 256;

impl Trusted {
    pub fn id(&self) -> TrustId {
        match self {
            Self::Ca { certificate, .. } => TrustId::of_ca(&certificate.0),
            Self::Ek { hash, .. } => TrustId::of_ek(*hash),
        }
    }
}

/// Returns whether this is a change.
pub(crate) fn add(txn: &mut Txn, subject: &Trusted, now: Timestamp) -> bool {
    let changed = txn.get::<TrustRecord>(&subject.id()).is_none_or(|old| old.subject != *subject);
    if changed {
        txn.put(
            &subject.id(),
            &TrustRecord { added: now, subject: subject.clone(), made_by: txn.author() },
        );
        match subject {
            Trusted::Ca { name, .. } => txn.describe(name),
            Trusted::Ek { hash, policy: Some(policy), .. } => {
                txn.describe(format_args!("{hash}; {}", policy::describe(policy)))
            }
            Trusted::Ek { hash, .. } => txn.describe(hash),
        }
    }
    changed
}

pub(crate) fn remove(txn: &mut Txn, id: &TrustId) -> Result<(), Refusal> {
    let missing = || {
        Refusal::new(
            Reason::NotFound,
            format!("there is no entry {id}; see `ctl attestation trust list`"),
        )
    };
    txn.get::<TrustRecord>(id).ok_or_else(missing)?;
    txn.delete::<TrustRecord>(id);
    Ok(())
}

/// The policy of a listed EK, if it has one. It admits one node, or a stolen machine that has been
/// decommissioned could wipe itself and come back.
pub(crate) fn spend<'a>(
    txn: &mut Txn<'a>,
    ek: EkHash,
    node: NodeId,
) -> Result<Option<&'a AdmissionPolicy>, Refusal> {
    let id = TrustId::of_ek(ek);
    let Some(entry) = txn.get::<TrustRecord>(&id) else { return Ok(None) };
    match &entry.subject {
        Trusted::Ek { hash, policy: Some(policy), admitted: None } if *hash == ek => {
            let subject =
                Trusted::Ek { hash: ek, policy: Some(policy.clone()), admitted: Some(node) };
            txn.put(&id, &TrustRecord { subject, ..entry.clone() });
            Ok(Some(policy))
        }
        Trusted::Ek { admitted: Some(earlier), .. } => Err(Refusal::new(
            Reason::TokenSpent,
            format!(
                "this TPM has already admitted node {earlier}; to let it in again, run `ctl attestation trust add --ek {ek}`"
            ),
        )),
        _ => Ok(None),
    }
}

/// Uses up a listed EK's admission, for a node that has got in by another way.
pub(crate) fn note_admitted(txn: &mut Txn, ek: EkHash, node: NodeId) {
    // A refusal means that it is used up already.
    drop(spend(txn, ek, node));
}

/// Returns whether this is a change. Unless it is `forced`, it locks no one out.
pub(crate) fn add_policy(
    txn: &mut Txn,
    name: &PolicyName,
    policy: &PolicyRecord,
    forced: bool,
) -> Result<bool, Refusal> {
    let mut standard = Standard::of(txn.unguarded())?;
    match txn.get::<PolicyRecord>(name) {
        Some(old) if old == policy => return Ok(false),
        Some(_) => {
            return Err(Refusal::new(
                Reason::Conflict,
                format!(
                    "there is already another policy {name}; choose a new name, or remove it first"
                ),
            ));
        }
        None if standard.policies.len() >= MAX_POLICIES => {
            return Err(Refusal::new(
                Reason::Conflict,
                format!("there can be {MAX_POLICIES} policies; remove some that no node needs"),
            ));
        }
        None => standard.policies.push((name, policy)),
    }
    if !forced {
        standard.check_lockouts(txn.unguarded())?;
    }
    let values: Vec<_> =
        policy.pcrs.0.iter().map(|(index, value)| format!("{index}={value}")).collect();
    txn.describe(format_args!("selector: [{}]; {}", policy.selector, values.join(" ")));
    Ok(txn.put(name, policy))
}

pub(crate) fn remove_policy(txn: &mut Txn, name: &PolicyName, forced: bool) -> Result<(), Refusal> {
    let missing = || {
        Refusal::new(
            Reason::NotFound,
            format!("there is no policy {name}; see `ctl attestation policy list`"),
        )
    };
    txn.get::<PolicyRecord>(name).ok_or_else(missing)?;
    let mut standard = Standard::of(txn.unguarded())?;
    standard.policies.retain(|(own, _)| *own != name);
    if !forced {
        standard.check_lockouts(txn.unguarded())?;
    }
    txn.delete::<PolicyRecord>(name);
    Ok(())
}
