//! People: the owner, and the users who come in by an invitation.

use std::time::Duration;

use hearth_model::{
    Invalid, Reason, Refusal, Rights, Selector, Token, UserName, UserRole,
    check_certificate_lifetime, format_duration, format_time,
};
use hearth_pki::{PublicKey, RecoveryPublicKey, Subject, TokenHash, Validity};
use jiff::Timestamp;

use super::certificates::Grant;
use super::{conflict, credentials, not_allowed, services, sso};
use crate::records::{ClusterRecord, Only, OwnerRecord, UserRecord};
use crate::store::{State, Txn};

/// An invitation that is older than these looks like a guess.
const EARLIER_INVITATIONS: usize = 8;
const MAX_COMPUTERS: usize = 8;
const MAX_SELECTOR_BYTES: usize = 4096;
const ASK_AGAIN: &str = "ask an admin for a new invitation";

pub(crate) struct NewUser {
    pub name: UserName,
    /// With none, the invitation is for another computer of a user who has logged in.
    pub rights: Option<Rights>,
    pub secret: Token,
    pub ttl: Duration,
    pub certificate_lifetime: Option<Duration>,
}

/// The rights of a certificate's holder, unless the certificate has been revoked.
pub(crate) fn rights_of(
    state: &State,
    name: &UserName,
    generation: u64,
) -> Result<Rights, Refusal> {
    let message = match state.get::<UserRecord>(name) {
        _ if name.is_sso() => return sso::rights_of(state, name, generation),
        _ if *name == UserName::owner() => {
            if state.single::<OwnerRecord>()?.generation == generation {
                return Ok(UserRole::Admin.into());
            }
            "this certificate is from an owner key that has been replaced".into()
        }
        Some(UserRecord { revoked: Some(time), .. }) => return Err(revoked(name, *time)),
        Some(user) if user.generation == generation && user.has_logged_in() => {
            return Ok(user.rights.clone());
        }
        Some(_) => {
            format!("this certificate of {name} was revoked; log in with the new invitation")
        }
        None => return Err(not_allowed(format!("the cluster has no user {name}; {ASK_AGAIN}"))),
    };
    Err(Refusal::new(Reason::Revoked, message))
}

fn was_revoked(state: &State, key: &PublicKey) -> bool {
    state.all::<UserRecord>().any(|(_, user)| {
        user.earlier_keys.contains(key) || user.revoked.is_some() && user.has_key(key)
    })
}

/// The refusal for a key that is no current user's.
pub(crate) fn unknown_key(state: &State, key: &PublicKey) -> Refusal {
    match state.user_with_key(key) {
        Some((name, UserRecord { revoked: Some(time), .. })) => revoked(name, *time),
        _ => Refusal::new(
            Reason::UnknownKey,
            format!(
                "this key belongs to no user: the key was revoked, or is newer than a backup that was restored; {ASK_AGAIN}"
            ),
        ),
    }
}

pub(crate) fn not_the_owner(state: &State) -> Refusal {
    let advice = match state.single::<OwnerRecord>().ok().and_then(|owner| owner.rotated) {
        Some(time) => format!(
            ", which was replaced at {}; use the context in which the key was replaced, or take the cluster back \
             with `ctl owner rotate --recovery-key FILE`",
            format_time(time)
        ),
        None => "; use the context in which `ctl init` made the first node's file".into(),
    };
    not_allowed(format!("this key is not the cluster's owner key{advice}"))
}

pub(crate) fn invite(
    txn: &mut Txn,
    new: &NewUser,
    by: &UserName,
    now: Timestamp,
) -> Result<UserRecord, Refusal> {
    let name = &new.name;
    check_invitable(name)?;
    if let Some(lifetime) = new.certificate_lifetime {
        check_certificate_lifetime(lifetime)?;
        let longest = txn.single::<ClusterRecord>()?.config.certificate_lifetime;
        if lifetime > longest {
            return Err(Invalid::new(format!(
                "a user's certificates cannot last longer than the cluster's certificates, which last {}",
                format_duration(longest)
            ))
            .into());
        }
    }
    let expires = now.checked_add(new.ttl).ok().filter(|_| !new.ttl.is_zero());
    let expires = expires.ok_or_else(|| {
        Invalid::new("an invitation must expire; give a time to live such as 24h")
    })?;
    let old = txn.get::<UserRecord>(name);
    if let Some(old) = old.filter(|old| old.invitation.matches(&new.secret)) {
        return Ok(old.clone());
    }
    let earlier = old
        .into_iter()
        .flat_map(|old| std::iter::once(&old.invitation).chain(&old.earlier_invitations));
    let (invitation, earlier_invitations) =
        (TokenHash::of(&new.secret), earlier.take(EARLIER_INVITATIONS).cloned().collect());
    let active = old.filter(|old| old.has_logged_in() && old.revoked.is_none());
    let rights = match (&new.rights, active) {
        (Some(rights), None) => rights,
        (Some(_), Some(_)) => {
            return Err(conflict(format!(
                "{name} is already a user; see `ctl user set` for another role, and --another-computer"
            )));
        }
        (None, None) => {
            return Err(conflict(format!("{name} has not logged in; invite them with --role")));
        }
        (None, Some(old)) => {
            let user = UserRecord {
                invitation,
                earlier_invitations,
                invitation_expires: expires,
                ..old.clone()
            };
            return add_computer(txn, name, user);
        }
    };
    check_rights(txn.unguarded(), rights)?;
    let user = UserRecord {
        rights: rights.clone(),
        // From the clock too, so that a restore of an older backup gives out no generation twice.
        generation: old
            .map_or(1, |old| old.generation + 1)
            .max(now.as_millisecond().unsigned_abs()),
        invitation,
        earlier_invitations,
        invited: now,
        invited_by: by.clone(),
        inviter_generation: txn.author().map(|author| author.generation),
        invitation_expires: expires,
        key: None,
        other_keys: Vec::new(),
        computer_inviter: None,
        changed_by: Default::default(),
        earlier_keys: old
            .into_iter()
            .flat_map(|old| old.earlier_keys.iter().copied().chain(old.keys()))
            .collect(),
        certificate_seconds: new.certificate_lifetime.map(|lifetime| lifetime.as_secs()),
        revoked: None,
        kept_generation: old.and_then(|old| old.kept_generation),
    };
    txn.put(name, &user);
    txn.describe(format_args!("role: {rights}; expires: {}", format_time(expires)));
    Ok(user)
}

fn add_computer(
    txn: &mut Txn,
    name: &UserName,
    mut user: UserRecord,
) -> Result<UserRecord, Refusal> {
    services::require_level(txn.unguarded(), 1)?;
    user.other_keys.extend(user.key.take());
    if user.other_keys.len() >= MAX_COMPUTERS {
        let message = format!(
            "a user has at most {MAX_COMPUTERS} computers; revoke {name}, and invite them again"
        );
        return Err(Refusal::new(Reason::LimitReached, message));
    }
    user.changed_by.extend(txn.author());
    user.computer_inviter = txn.author();
    txn.put(name, &user);
    txn.describe(format_args!(
        "another computer; expires: {}",
        format_time(user.invitation_expires)
    ));
    Ok(user)
}

/// Returns whether that is a change. What is `None` stays as it is.
pub(crate) fn set_rights(
    txn: &mut Txn,
    name: &UserName,
    role: Option<&str>,
    selector: Option<&Selector>,
) -> Result<(bool, UserRecord), Refusal> {
    let mut user = find(txn, name)?.clone();
    if user.revoked.is_some() {
        return Err(conflict(format!("{name} is revoked; invite them again")));
    }
    let old = user.rights.clone();
    user.rights =
        Rights::new(role.unwrap_or(old.role_name()), selector.unwrap_or(&old.selector).clone())?;
    if user.rights == old {
        return Ok((false, user));
    }
    check_rights(txn.unguarded(), &user.rights)?;
    user.changed_by.extend(txn.author());
    txn.describe(format_args!("from {old} to {}", user.rights));
    Ok((txn.put(name, &user), user))
}

/// A curator of release 0.1.0 would give the user the whole cluster.
pub(super) fn check_rights(state: &State, rights: &Rights) -> Result<(), Refusal> {
    if rights.selector.to_string().len() > MAX_SELECTOR_BYTES {
        return Err(Invalid::new(format!(
            "a user's selector has at most {MAX_SELECTOR_BYTES} bytes"
        ))
        .into());
    }
    if rights.is_plain() { Ok(()) } else { services::require_level(state, 1) }
}

/// Spends an invitation on a key. The same key gets the same answer again, even after it has expired.
pub(crate) fn login(
    txn: &mut Txn,
    name: &UserName,
    secret: &Token,
    key: PublicKey,
    now: Timestamp,
) -> Result<Grant, Refusal> {
    let refuse = |reason, what: String| Err(Refusal::new(reason, format!("{what}; {ASK_AGAIN}")));
    let user = match txn.get::<UserRecord>(name) {
        Some(user) if user.invitation.matches(secret) => user,
        Some(user) if user.earlier_invitations.iter().any(|hash| hash.matches(secret)) => {
            // A job logs in at every run, also after another computer has been invited.
            if user.revoked.is_none() && user.has_key(&key) {
                return grant(txn, name, user, key, now);
            }
            let message =
                format!("this invitation was revoked, and there is a later one for {name}");
            return refuse(Reason::TokenRevoked, message);
        }
        _ => {
            let message = "the cluster does not know this invitation".into();
            return refuse(Reason::TokenInvalid, message);
        }
    };
    match (user.revoked, user.key) {
        (Some(time), _) => {
            let message = format!("this invitation was revoked at {}", format_time(time));
            return refuse(Reason::TokenRevoked, message);
        }
        (_, Some(spent_on)) if spent_on != key => {
            return refuse(
                Reason::TokenSpent,
                format!(
                    "this invitation is spent: someone has logged in with it. If that was not you, have {name} revoked"
                ),
            );
        }
        (_, None)
            if user
                .computer_inviter
                .as_ref()
                .is_some_and(|author| credentials::needs_review(txn.unguarded(), author)) =>
        {
            return refuse(
                Reason::TokenRevoked,
                "whoever made this invitation has been revoked".into(),
            );
        }
        (_, None) if user.invitation_expires <= now => {
            let message =
                format!("this invitation expired at {}", format_time(user.invitation_expires));
            return refuse(Reason::TokenExpired, message);
        }
        _ => {}
    }
    if was_revoked(txn.unguarded(), &key) {
        let message = "this key was revoked, and using it again would admit anyone who has a copy; log in with a new key";
        return Err(Refusal::new(Reason::Revoked, message));
    }
    if let Some((other, _)) =
        txn.unguarded().user_with_key(&key).filter(|(other, _)| *other != name)
    {
        let message =
            format!("this context's key belongs to {other}; log in with another --context");
        return Err(Refusal::new(Reason::Conflict, message));
    }
    txn.put(name, &UserRecord { key: Some(key), ..user.clone() });
    txn.describe(format_args!("key: {key}"));
    grant(txn, name, user, key, now)
}

pub(crate) fn renew(
    txn: &mut Txn,
    name: &UserName,
    key: PublicKey,
    now: Timestamp,
) -> Result<Grant, Refusal> {
    let user =
        txn.get::<UserRecord>(name).filter(|user| user.has_key(&key) && user.revoked.is_none());
    let user = user.ok_or_else(|| unknown_key(txn.unguarded(), &key))?;
    grant(txn, name, user, key, now)
}

pub(crate) fn revoke(txn: &mut Txn, name: &UserName, now: Timestamp) -> Result<bool, Refusal> {
    if name.is_sso() {
        return sso::revoke(txn, name, now);
    }
    let user = find(txn, name)?;
    Ok(txn.put(name, &UserRecord { revoked: user.revoked.or(Some(now)), ..user.clone() }))
}

/// A user who has been invited.
pub(crate) fn find<'a>(txn: &mut Txn<'a>, name: &UserName) -> Result<&'a UserRecord, Refusal> {
    check_invitable(name)?;
    txn.get(name).ok_or_else(|| {
        Refusal::new(Reason::NotFound, format!("there is no user {name}; see `ctl user list`"))
    })
}

/// The caller has proved its right to this.
pub(crate) fn replace_owner_key(
    txn: &mut Txn,
    key: PublicKey,
    now: Timestamp,
) -> Result<bool, Refusal> {
    let old = txn.single::<OwnerRecord>()?;
    // As for a user, the clock keeps a restore from giving out a generation twice.
    let generation = (old.generation + 1).max(now.as_millisecond().unsigned_abs());
    Ok(txn.put(&Only, &OwnerRecord { key, generation, rotated: Some(now), ..old.clone() }))
}

/// The caller has proved its right to this.
pub(crate) fn replace_recovery_key(
    txn: &mut Txn,
    key: &RecoveryPublicKey,
) -> Result<bool, Refusal> {
    let old = txn.single::<OwnerRecord>()?;
    Ok(txn.put(&Only, &OwnerRecord { recovery_key: key.clone(), ..old.clone() }))
}

fn grant(
    txn: &mut Txn,
    name: &UserName,
    user: &UserRecord,
    key: PublicKey,
    now: Timestamp,
) -> Result<Grant, Refusal> {
    let longest = txn.single::<ClusterRecord>()?.config.certificate_lifetime;
    let validity = Validity::starting(
        now,
        user.certificate_lifetime().map_or(longest, |own| own.min(longest)),
    );
    Ok(Grant {
        subject: Subject::User { name: name.clone(), generation: user.generation },
        key,
        validity,
    })
}

fn check_invitable(name: &UserName) -> Result<(), Invalid> {
    if name.is_sso() {
        return Err(Invalid::new(format!(
            "{name} is a name from single sign-on, whose role comes from `ctl group grant`; an invited user's name has no @"
        )));
    }
    if *name == UserName::owner() {
        return Err(Invalid::new(
            "owner is the holder of the owner key, which only `ctl owner rotate` replaces",
        ));
    }
    Ok(())
}

pub(super) fn revoked(name: &UserName, time: Timestamp) -> Refusal {
    Refusal::new(Reason::Revoked, format!("the user {name} was revoked at {}", format_time(time)))
}
