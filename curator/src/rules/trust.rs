//! The trust list: the vendors and the single TPMs that the owner accepts.

use hearth_attest::EkHash;
use hearth_model::{AdmissionPolicy, NodeId, Reason, Refusal};
use jiff::Timestamp;

use super::policy;
use crate::records::{TrustId, TrustRecord, Trusted};
use crate::store::Txn;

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
        let entry = TrustRecord { added: now, subject: subject.clone(), made_by: txn.author() };
        txn.put(&subject.id(), &entry);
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
        let message = format!("there is no entry {id}; see `ctl attestation trust list`");
        Refusal::new(Reason::NotFound, message)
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
                "this TPM has already admitted node {earlier}; to admit the machine again, run \
                 `ctl attestation trust add --ek {ek}`"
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
