//! The chain of successions: beginning it, adding to it, and the link by which a restore gets its nodes back.

use hearth_model::{CaPin, Invalid, Reason, Refusal};
use hearth_pki::succession::{Anchor, Position, Statement, Succession};
use hearth_pki::{Authority, Certificate, RecoveryKey};

use super::not_allowed;
use crate::records::*;
use crate::store::{State, Txn};

/// A succession that waits for the owner's signatures. It is kept in memory, so that a new CA's key is never
/// stored under the store key that a former member knows.
pub(crate) struct Draft {
    pub succession: Succession,
    /// The version of the succession that it is to follow.
    after: u64,
}

pub(crate) fn last(state: &State) -> Option<&Succession> {
    state.table::<SuccessionRecord>().values().next_back().map(|(_, record)| &record.0)
}

pub(crate) fn from(state: &State, position: Position) -> impl Iterator<Item = &Succession> {
    state.table::<SuccessionRecord>().range(position..).map(|(_, (_, record))| &record.0)
}

/// Whether the last succession names the owner's keys as they are now. An earlier release replaces them without one.
pub(crate) fn names_owner(state: &State) -> bool {
    last(state).map(Succession::statement).zip(state.get::<OwnerRecord>(&Only)).is_none_or(
        |(last, owner)| last.owner_key == owner.key && last.names_recovery_key(&owner.recovery_key),
    )
}

/// Whether a certificate that no present CA has signed may be from one of the cluster's other CAs. Its holder is
/// then told to renew it. A restored cluster does not know the CAs that came after its backup.
pub(crate) fn has_replaced(state: &State, certificate: &Certificate) -> bool {
    let issuer = certificate.issuer_id();
    let is_present = state
        .get::<AuthorityRecord>(&Only)
        .is_some_and(|own| own.bundle.iter().any(|ca| ca.subject_id() == issuer));
    let is_restored =
        state.get::<ClusterRecord>(&Only).is_some_and(|cluster| cluster.restored.is_some());
    !is_present
        && (is_restored
            || from(state, Position::default())
                .any(|one| one.statement().ca.subject_id() == issuer))
}

/// The first succession: the CA names the owner's keys.
pub(crate) fn first(epoch: u64, ca: &Authority, owner: &OwnerRecord) -> Succession {
    Succession::new(
        Statement::new(None, epoch, ca.certificate(), owner.key, &owner.recovery_key),
        ca,
        None,
    )
}

/// Begins the chain in a cluster that an earlier release has made. Returns whether that is a change.
pub(crate) fn begin(txn: &mut Txn) -> Result<bool, Refusal> {
    let state = txn.unguarded();
    if last(state).is_some() || state.damaged_ids::<SuccessionRecord>().next().is_some() {
        return Ok(false);
    }
    let (epoch, ca) =
        (txn.single::<ClusterRecord>()?.epoch, &txn.single::<AuthorityRecord>()?.signer);
    let first = first(epoch, ca, txn.single()?);
    Ok(put(txn, first))
}

pub(crate) fn put(txn: &mut Txn, succession: Succession) -> bool {
    txn.put(&succession.statement().position.clone(), &SuccessionRecord(succession))
}

/// Makes a transaction depend on the last succession, and on there being no later one.
pub(crate) fn guarded_last<'a>(txn: &mut Txn<'a>) -> Result<&'a Succession, Refusal> {
    let not_yet =
        || Refusal::new(Reason::Unavailable, "the cluster has yet to write its first succession");
    let (epoch, last) =
        (txn.single::<ClusterRecord>()?.epoch, last(txn.unguarded()).ok_or_else(not_yet)?);
    let position = last.statement().position;
    txn.get::<SuccessionRecord>(&position);
    txn.get::<SuccessionRecord>(&Position { epoch, serial: position.serial + 1 });
    Ok(last)
}

impl Draft {
    /// One for the owner's present keys, and the CAs as they are.
    pub fn for_owner(txn: &mut Txn) -> Result<Self, Refusal> {
        let (ca, keeps_former) =
            (txn.single::<AuthorityRecord>()?.newest(), guarded_last(txn)?.cas());
        Self::new(txn, ca, keeps_former.iter().nth(1).cloned())
    }

    pub fn new(
        txn: &mut Txn,
        ca: &Authority,
        former_ca: Option<Certificate>,
    ) -> Result<Self, Refusal> {
        let (last, owner) = (guarded_last(txn)?, txn.single::<OwnerRecord>()?);
        let epoch = txn.single::<ClusterRecord>()?.epoch;
        let mut statement = Statement::new(
            Some(last.statement()),
            epoch,
            ca.certificate(),
            owner.key,
            &owner.recovery_key,
        );
        statement.former_ca = former_ca;
        let predecessor = txn.single::<AuthorityRecord>()?.newest();
        Ok(Self {
            succession: Succession::new(statement, ca, Some(predecessor)),
            after: last.version(),
        })
    }

    /// Adds it to the chain, unless clients would not follow it.
    pub fn add(&self, txn: &mut Txn) -> Result<(), Refusal> {
        let (last, owner, own) =
            (guarded_last(txn)?, txn.single::<OwnerRecord>()?, self.succession.statement());
        if last.version() != self.after
            || own.owner_key != owner.key
            || !own.names_recovery_key(&owner.recovery_key)
        {
            return Err(Refusal::new(Reason::Unavailable, "the cluster's keys have just changed"));
        }
        if !self.succession.follows(last.statement()) {
            return Err(not_allowed(
                "the nodes know an earlier owner key than this one, and would not follow; give the recovery key with --recovery-key FILE",
            ));
        }
        put(txn, self.succession.clone());
        Ok(())
    }
}

/// Has the recovery key vouch for a backup's CAs, so that clients come back from any later CA. Returns the chain's
/// origin. It does nothing unless the chain leads to a CA whose key the backup has: the backup may be forged.
pub(crate) fn vouch_for_restore(
    txn: &mut Txn,
    epoch: u64,
    key: &RecoveryKey,
) -> Result<CaPin, Refusal> {
    let state = txn.unguarded();
    let (ca, owner) = (state.single::<AuthorityRecord>()?.newest(), state.single::<OwnerRecord>()?);
    let mut chain: Vec<_> = from(state, Position::default()).cloned().collect();
    let last = chain.last().map(|last| last.statement().clone());
    let mut statement =
        Statement::new(last.as_ref(), epoch, ca.certificate(), owner.key, &owner.recovery_key);
    let origin = statement.origin;
    if chain.is_empty() {
        chain.push(first(epoch, ca, owner));
    }
    let anchor = Anchor::find(&[origin], &chain).filter(|anchor| {
        let has_key =
            ca.certificate().has_signed(b"hearth key check\0", &ca.sign(b"hearth key check\0"));
        has_key && anchor.statement().origin == origin && anchor.statement().ca == *ca.certificate()
    });
    let anchor =
        anchor.ok_or_else(|| Invalid::new("the backup's successions do not lead to its CA"))?;
    statement.former_ca = anchor.cas().iter().nth(1).cloned();
    let mut succession = Succession::new(statement, ca, Some(ca));
    succession.sign_for_recovery(key);
    put(txn, succession);
    Ok(origin)
}
