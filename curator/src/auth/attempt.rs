//! One call, before and after it is authorized: who makes it, and what the audit log will say of it.

use std::sync::{Arc, Mutex};

use hearth_model::{NodeId, Refusal, Rights, Selector, UserName, UserRole};
use jiff::Timestamp;

use super::{Caller, Peer};
use crate::audit::{AuditEvent, Target};
use crate::records::{Author, Only, OwnerRecord, SsoUserRecord, UserRecord};
use crate::rules::{not_allowed, sso};
use crate::store::{Txn, lock};

/// A call, allowed or not. It has all that the record of a refusal needs.
#[derive(Clone)]
pub(crate) struct Attempt {
    pub(super) peer: Arc<Peer>,
    pub(super) event: AuditEvent,
    /// What the call is about, once its handler knows.
    pub(super) target: Arc<Mutex<Target>>,
}

/// A caller that may make this call. Only [`super::authorize`] makes one. For a user, the cache then has
/// every change that was made before the call.
#[derive(Clone)]
pub(crate) struct Authorized {
    attempt: Attempt,
    caller: Caller,
}

impl Attempt {
    pub(super) fn new(peer: Arc<Peer>, actor: String, action: &'static str) -> Self {
        let event = AuditEvent { actor, address: Some(peer.address.ip()), action };
        Self { peer, event, target: Arc::default() }
    }
}

impl Authorized {
    pub(super) fn new(attempt: Attempt, caller: Caller) -> Self {
        Self { attempt, caller }
    }

    pub fn peer(&self) -> &Peer {
        &self.attempt.peer
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn user(&self) -> Result<(&UserName, UserRole), Refusal> {
        match &self.caller {
            Caller::User { name, rights, .. } => Ok((name, rights.role)),
            _ => Err(not_allowed("the caller is not a user")),
        }
    }

    pub fn role(&self) -> Result<UserRole, Refusal> {
        Ok(self.user()?.1)
    }

    pub fn rights(&self) -> Result<&Rights, Refusal> {
        self.caller.rights().map(Arc::as_ref).ok_or_else(|| not_allowed("the caller is not a user"))
    }

    /// The nodes that a user is limited to.
    pub fn scope(&self) -> Result<&Selector, Refusal> {
        Ok(&self.rights()?.selector)
    }

    pub fn node(&self) -> Result<NodeId, Refusal> {
        self.caller.node().ok_or_else(|| not_allowed("the caller is not a node"))
    }

    pub fn event(&self) -> &AuditEvent {
        &self.attempt.event
    }

    /// For a call that succeeds only if the caller proves to be this actor. A refusal keeps the earlier name.
    pub fn act_as(&mut self, actor: impl ToString) {
        self.attempt.event.actor = actor.to_string();
    }

    /// Says what the call is about, in case it is refused.
    pub fn set_target(&self, target: &Target) {
        lock(&self.attempt.target).clone_from(target);
    }

    /// Makes a transaction depend on a person's not having been revoked. The rules do that for nodes.
    pub fn confirm(&self, txn: &mut Txn) -> Result<(), Refusal> {
        match &self.caller {
            Caller::User { name, .. } if name.is_sso() => sso::depend_on_rights(txn, name),
            Caller::User { name, .. } if *name != UserName::owner() => {
                _ = txn.get::<UserRecord>(name)
            }
            Caller::User { .. } | Caller::OwnerKey(_) => _ = txn.get::<OwnerRecord>(&Only),
            _ => return Ok(()),
        }
        let is_same = self.peer().identify(txn.unguarded(), Timestamp::now())? == self.caller;
        is_same
            .then_some(())
            .ok_or_else(|| not_allowed("the caller's key or rights have just changed"))
    }

    /// As [`Self::confirm`], and makes a user the author of the credentials that the transaction makes.
    pub fn confirm_as_author(&self, txn: &mut Txn) -> Result<(), Refusal> {
        self.confirm(txn)?;
        if let Ok((name, _)) = self.user() {
            let invited = txn.unguarded().get::<UserRecord>(name).map(|user| user.generation);
            let by_sso = txn.unguarded().get::<SsoUserRecord>(name).map(|user| user.generation);
            let generation = invited.or(by_sso).unwrap_or(0);
            txn.set_author(Author { user: name.clone(), generation });
        }
        Ok(())
    }
}
