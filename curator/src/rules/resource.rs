//! The contract for a resource: a named thing that a user declares.
//!
//! A kind implements [`Resource`], and gets [`get`], [`list`], [`apply`] with its [`Diff`], and [`delete`]. The
//! role that a method needs is in its `.proto` file, and `api::Call` writes the audit entry.

use std::fmt::Display;

use hearth_model::{Reason, Refusal, Rights, UserRole};
use jiff::Timestamp;

use crate::records::Record;
use crate::store::{State, Txn};

pub(crate) trait Resource: Record {
    /// What users call one. It is the target in the audit log.
    type Name: Display;
    /// What a user declares.
    type Spec;

    /// The kind's name in messages, and the `ctl` command that manages it.
    const NOUN: &str;
    const COMMAND: &str;
    /// Whether deleting one that does not exist is a success with no change, and not `NotFound`.
    const MAY_DELETE_ABSENT: bool = false;

    /// The end of the path at which a declaration is stored.
    fn id(name: &Self::Name, spec: &Self::Spec) -> Self::Id;

    /// The same, from the name alone. The record need not exist.
    fn id_by_name(state: &State, name: &Self::Name) -> Option<Self::Id>;

    /// Refuses a declaration that reaches beyond a user's selector, or beyond what a deployer may do.
    fn check_scope(_: &mut Txn, _: &Self::Name, _: &Self::Spec, _: &Rights) -> Result<(), Refusal> {
        Ok(())
    }

    /// A record that a user does not see is as one that does not exist.
    fn is_seen(&self, _: &State, _: &Self::Id, _: &Rights) -> bool {
        true
    }

    /// Refuses a declaration that is invalid, or that the user may not make.
    fn validate(_: &mut Txn, _: &Self::Spec, _by: UserRole) -> Result<(), Refusal> {
        Ok(())
    }

    /// Refuses a user who has the method's role, and still may not get, change or delete this record.
    fn authorize(&self, _: &mut Txn, _by: UserRole) -> Result<(), Refusal> {
        Ok(())
    }

    /// Whether the record is what `spec` declares.
    fn matches(&self, spec: &Self::Spec) -> bool;

    /// What applying a valid declaration writes.
    fn change(
        txn: &mut Txn,
        name: &Self::Name,
        spec: &Self::Spec,
        diff: Diff<Self>,
        request: Request,
    ) -> Result<Change<Self>, Refusal>;

    /// Refuses a deletion that would do harm, or returns the tombstone that it leaves, if any.
    fn on_delete(&self, _: &State, _: &Self::Name, _: Request) -> Result<Option<Self>, Refusal> {
        Ok(None)
    }

    fn is_tombstone(&self) -> bool {
        false
    }
}

/// Who asks for a change, and how.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub rights: &'a Rights,
    /// The role among those rights.
    pub by: UserRole,
    pub now: Timestamp,
    /// The user accepts the harm that a safety check would refuse.
    pub force: bool,
}

/// How a declaration compares with the stored record.
pub(crate) enum Diff<'a, R> {
    New,
    Same(&'a R),
    Differs(&'a R),
}

pub(crate) enum Change<R> {
    /// This record is stored already, and stays.
    Keep(R),
    /// The text is for the audit log, so no secret may be in it.
    Write(R, String),
}

pub(crate) struct Applied<R> {
    pub record: R,
    pub changed: bool,
    /// Whether the stored record has been kept, though the declaration is another.
    pub differs: bool,
}

impl<'a, R> Diff<'a, R> {
    pub fn stored(&self) -> Option<&'a R> {
        match *self {
            Self::New => None,
            Self::Same(old) | Self::Differs(old) => Some(old),
        }
    }
}

pub(crate) fn get<'a, R: Resource>(
    txn: &mut Txn<'a>,
    name: &R::Name,
    by: UserRole,
) -> Result<&'a R, Refusal> {
    let id = R::id_by_name(txn.unguarded(), name).ok_or_else(|| missing::<R>(name))?;
    read(txn, &id, by)?.ok_or_else(|| missing::<R>(name))
}

pub(crate) fn list<R: Resource>(state: &State) -> impl Iterator<Item = (&R::Id, &R)> {
    state.all::<R>().filter(|(_, record)| !record.is_tombstone())
}

pub(crate) fn apply<R: Resource>(
    txn: &mut Txn,
    name: &R::Name,
    spec: &R::Spec,
    request: Request,
) -> Result<Applied<R>, Refusal> {
    R::check_scope(txn, name, spec, request.rights)?;
    R::validate(txn, spec, request.by)?;
    let id = R::id(name, spec);
    let diff = match read::<R>(txn, &id, request.by)? {
        None => Diff::New,
        Some(old) if old.matches(spec) => Diff::Same(old),
        Some(old) => Diff::Differs(old),
    };
    let differs = matches!(diff, Diff::Differs(_));
    Ok(match R::change(txn, name, spec, diff, request)? {
        Change::Keep(record) => Applied { record, changed: false, differs },
        Change::Write(record, description) => {
            txn.describe(description);
            Applied { changed: txn.put(&id, &record), record, differs: false }
        }
    })
}

/// Returns whether that is a change.
pub(crate) fn delete<R: Resource>(
    txn: &mut Txn,
    name: &R::Name,
    request: Request,
) -> Result<bool, Refusal> {
    delete_at::<R>(txn, R::id_by_name(txn.unguarded(), name), name, request)
}

/// As [`delete`], for a caller who has found the id.
pub(crate) fn delete_at<R: Resource>(
    txn: &mut Txn,
    id: Option<R::Id>,
    name: &R::Name,
    request: Request,
) -> Result<bool, Refusal> {
    let Some((record, id)) = id.and_then(|id| Some((txn.get::<R>(&id)?, id))) else {
        return if R::MAY_DELETE_ABSENT { Ok(false) } else { Err(missing::<R>(name)) };
    };
    if !record.is_seen(txn.unguarded(), &id, request.rights) {
        return Err(missing::<R>(name));
    }
    if record.is_tombstone() {
        return Ok(false);
    }
    record.authorize(txn, request.by)?;
    match record.on_delete(txn.unguarded(), name, request)? {
        Some(tombstone) => _ = txn.put(&id, &tombstone),
        None => txn.delete::<R>(&id),
    }
    Ok(true)
}

pub(crate) fn missing<R: Resource>(name: &R::Name) -> Refusal {
    let message = format!("there is no {} {name}; see `{} list`", R::NOUN, R::COMMAND);
    Refusal::new(Reason::NotFound, message)
}

fn read<'a, R: Resource>(
    txn: &mut Txn<'a>,
    id: &R::Id,
    by: UserRole,
) -> Result<Option<&'a R>, Refusal> {
    let record = txn.get::<R>(id).filter(|record| !record.is_tombstone());
    record.map(|record| record.authorize(txn, by).map(|()| record)).transpose()
}

#[cfg(test)]
impl Request<'_> {
    pub fn by_admin() -> Self {
        static ADMIN: std::sync::LazyLock<Rights> =
            std::sync::LazyLock::new(|| UserRole::Admin.into());
        Self { rights: &ADMIN, by: UserRole::Admin, now: Timestamp::MIN, force: false }
    }
}
