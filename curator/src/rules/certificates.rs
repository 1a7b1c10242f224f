//! Deciding on a certificate inside a transaction, and signing it afterwards.

use std::time::Duration;

use hearth_model::{NodeId, Refusal, UserName};
use hearth_pki::{Certificate, PublicKey, Subject, Validity};
use jiff::Timestamp;

use crate::records::{AuthorityRecord, ClusterRecord, NodeRecord, OwnerRecord};
use crate::store::{State, Txn};

/// Until this much of a certificate's life is spent, a node that asks gets the same one again. So a
/// repeated call has the same answer, and a fleet that reboots writes little.
const REUSE_UNTIL: f64 = 1.0 / 3.0;

/// A node's certificate, yet to be signed: a rule may run many times, and signing is slow.
pub(crate) struct Grant {
    pub subject: Subject,
    pub key: PublicKey,
    pub validity: Validity,
}

impl Grant {
    pub fn sign(&self, state: &State) -> Result<Certificate, Refusal> {
        sign(state, &self.subject, &self.key, self.validity)
    }

    pub fn until_half_life(&self, now: Timestamp) -> Duration {
        self.validity.lifetime().mul_f64((0.5 - self.validity.spent(now)).clamp(0.0, 0.5))
    }
}

/// Grants a node a certificate, and saves `node` with that noted in it.
pub(crate) fn grant_node(
    txn: &mut Txn,
    id: NodeId,
    mut node: NodeRecord,
    now: Timestamp,
) -> Result<Grant, Refusal> {
    let lifetime = txn.single::<ClusterRecord>()?.config.certificate_lifetime;
    let fresh = |held: &Validity| {
        held.lifetime() == lifetime && (0.0..REUSE_UNTIL).contains(&held.spent(now))
    };
    let validity = node.certificate.filter(fresh).unwrap_or(Validity::starting(now, lifetime));
    node.certificate = Some(validity);
    txn.put(&id, &node);
    Ok(Grant { subject: Subject::Node(id), key: node.node_key, validity })
}

pub(crate) fn grant_owner(txn: &mut Txn, key: PublicKey, now: Timestamp) -> Result<Grant, Refusal> {
    let subject = Subject::User {
        name: UserName::owner(),
        generation: txn.single::<OwnerRecord>()?.generation,
    };
    let validity =
        Validity::starting(now, txn.single::<ClusterRecord>()?.config.certificate_lifetime);
    Ok(Grant { subject, key, validity })
}

pub(crate) fn sign(
    state: &State,
    subject: &Subject,
    key: &PublicKey,
    validity: Validity,
) -> Result<Certificate, Refusal> {
    let domain = &state.single::<ClusterRecord>()?.config.domain;
    Ok(state.single::<AuthorityRecord>()?.signer.issue(domain, subject, key, validity)?)
}
