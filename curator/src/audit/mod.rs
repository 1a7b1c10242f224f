//! Writing the audit log. A change's entry is written by the transaction that makes the change.
//!
//! `controllers::retention` drops old entries, and `api::audit` reads the log.

mod refusals;

use std::net::IpAddr;

use hearth_model::{NodeId, one_line};
use jiff::Timestamp;
pub(crate) use refusals::RefusalLog;

use crate::records::{AuditId, AuditRecord};
use crate::store::{State, Txn};

/// Who does what. With a [`Target`], it makes an entry.
#[derive(Clone)]
pub(crate) struct AuditEvent {
    pub actor: String,
    pub address: Option<IpAddr>,
    pub action: &'static str,
}

/// What it is done to.
#[derive(Clone, Default)]
pub(crate) struct Target {
    id: String,
    name: Option<String>,
}

impl Target {
    pub fn new(id: impl ToString) -> Self {
        Self { id: id.to_string(), name: None }
    }

    pub fn named(id: NodeId, name: impl ToString) -> Self {
        Self { id: id.to_string(), name: Some(name.to_string()) }
    }

    pub fn node(state: &State, id: NodeId) -> Self {
        Self::named(id, state.name(&id))
    }
}

impl AuditEvent {
    pub fn by_cluster(action: &'static str) -> Self {
        Self { actor: "system:cluster".into(), address: None, action }
    }

    /// The same actor, in another action.
    pub fn with_action(&self, action: &'static str) -> Self {
        Self { action, ..self.clone() }
    }

    /// Adds an entry to the transaction, with what its rule has described.
    pub fn record(&self, txn: &mut Txn, target: &Target) {
        let entry = self.entry(target, &txn.take_description());
        txn.put(&next_id(), &entry);
    }

    /// Likewise, for a check that has failed.
    pub fn record_failure(&self, txn: &mut Txn, target: &Target) {
        let entry = AuditRecord { failed: true, ..self.entry(target, &txn.take_description()) };
        txn.put(&next_id(), &entry);
    }

    fn entry(&self, target: &Target, detail: &str) -> AuditRecord {
        AuditRecord {
            actor: self.actor.clone(),
            address: self.address,
            action: self.action.into(),
            target: one_line(&target.id),
            target_name: target.name.clone(),
            detail: one_line(detail),
            failed: false,
        }
    }
}

fn next_id() -> AuditId {
    AuditId { time: Timestamp::now(), salt: fastrand::u32(..) }
}
