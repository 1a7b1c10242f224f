//! People who log in through the provider. `hearth_oidc` has verified their token before a rule here sees it.
//!
//! A renewal that shows the same groups writes nothing.

use std::time::Duration;

use hearth_model::artifact::Digest;
use hearth_model::oidc::{GroupName, OidcConfig};
use hearth_model::{
    ClusterConfig, Invalid, Reason, Refusal, Rights, UserName, format_duration, format_time,
    short_list,
};
use hearth_oidc::Identity;
use hearth_pki::{PublicKey, Subject, Validity};
use jiff::Timestamp;

use super::certificates::Grant;
use super::{conflict, groups, not_allowed, services, users};
use crate::records::*;
use crate::store::{State, Txn};

const GROUPS_SHOWN: usize = 10;

/// A CI provider may have a subject for each branch.
const MAX_PEOPLE: usize = 10_000;

/// The settings, if single sign-on is on.
pub(crate) fn config<'a>(txn: &mut Txn<'a>) -> Result<&'a OidcConfig, Refusal> {
    Some(&*txn.single::<ClusterRecord>()?.config.oidc).filter(|config| config.is_on()).ok_or_else(
        || {
            conflict(
                "this cluster has no single sign-on; an admin sets oidc_issuer and oidc_client_id",
            )
        },
    )
}

/// Checks what a change of the settings needs beyond their own form.
pub(super) fn check_settings(
    state: &State,
    old: &OidcConfig,
    new: &OidcConfig,
) -> Result<(), Refusal> {
    if new == old || new.is_default() {
        return Ok(());
    }
    hearth_oidc::check_ca(&new.ca)?;
    services::require_level(state, 1)
}

/// Whether release 0.1.0 would lose nothing. It drops the settings, and cannot read a record that names such a person.
pub(super) fn is_unused(state: &State) -> bool {
    state.get::<ClusterRecord>(&Only).is_none_or(|cluster| cluster.config.oidc.is_default())
        && state.all::<SsoUserRecord>().len() == 0
        && groups::list(state).next().is_none()
}

/// The name that a person has, or would get.
pub(crate) fn name_of(
    txn: &mut Txn,
    issuer: &str,
    identity: &Identity,
) -> Result<UserName, Refusal> {
    let id = subject_id(issuer, &identity.subject);
    if let Some(known) = txn.get::<SsoSubjectRecord>(&id) {
        return Ok(known.name.clone());
    }
    if txn.get::<SsoUserRecord>(&identity.name).is_none() {
        return Ok(identity.name.clone());
    }
    Ok(format!("{}~{:.12}", identity.name, hearth_pki::sha256_hex(&id.0)).parse()?)
}

/// Grants a certificate for a token that was verified under the settings `verified_by`. The inner refusal is for a known
/// person who has lost their last grant: that is written all the same, so that it ends their certificates.
pub(crate) fn login(
    txn: &mut Txn,
    verified_by: &OidcConfig,
    identity: &Identity,
    key: PublicKey,
    now: Timestamp,
) -> Result<(UserName, Result<Grant, Refusal>), Refusal> {
    let config = config(txn)?;
    if config != verified_by {
        return Err(Refusal::new(Reason::Unavailable, "the cluster's settings have just changed"));
    }
    let validity = validity(&txn.single::<ClusterRecord>()?.config, identity.issued, now)?;
    let name = name_of(txn, &config.issuer, identity)?;
    let old = txn.get(&name);
    let user = updated(old, &name, config, identity, now)?;
    txn.get::<GroupGrantsRecord>(&Only);
    let Some((group, rights)) = groups::strongest(txn.unguarded(), &identity.groups) else {
        let refusal = not_allowed(no_grant(&name, &user.membership));
        if old.is_none_or(|old| old.membership == user.membership) {
            return Err(refusal);
        }
        txn.put(&name, &user);
        txn.describe("no group has a role now");
        return Ok((name, Err(refusal)));
    };
    if old.is_none() {
        make_room(txn, MAX_PEOPLE)?;
    }
    txn.put(
        &subject_id(&config.issuer, &identity.subject),
        &SsoSubjectRecord { name: name.clone() },
    );
    txn.put(&name, &user);
    txn.describe(format_args!(
        "role: {rights}; group: {group}; subject: {}; issuer: {}",
        user.subject, user.issuer
    ));
    let subject = Subject::User { name: name.clone(), generation: user.certificate_generation };
    Ok((name, Ok(Grant { subject, key, validity })))
}

/// Forgets whoever was admitted first. They get a record again at their next renewal, so a revoked person is kept.
fn make_room(txn: &mut Txn, limit: usize) -> Result<(), Refusal> {
    let people = txn.unguarded().all::<SsoUserRecord>();
    if people.len() < limit {
        return Ok(());
    }
    // Jobs go first, since a person's name may have rights in Kubernetes.
    let first = (people.filter(|(_, user)| user.revoked.is_none()))
        .min_by_key(|(name, user)| (!name.as_str().contains("@sso"), user.admitted));
    let (name, user) = first.ok_or_else(|| {
        let message =
            format!("the cluster keeps {limit} people from single sign-on, and all are revoked");
        Refusal::new(Reason::LimitReached, message)
    })?;
    txn.delete::<SsoUserRecord>(name);
    txn.delete::<SsoSubjectRecord>(&subject_id(&user.issuer, &user.subject));
    Ok(())
}

/// A certificate's life counts from the token's issue, so showing a token again gains no time.
fn validity(
    config: &ClusterConfig,
    issued: Timestamp,
    now: Timestamp,
) -> Result<Validity, Refusal> {
    let lifetime = config.oidc.certificate_lifetime.min(config.certificate_lifetime);
    let expires = Validity::starting(issued.min(now), lifetime).expires;
    if expires <= now {
        let message = format!(
            "the ID token was issued at {}, and the cluster takes none that is older than {} (oidc_certificate_lifetime); the curator's clock says {}",
            format_time(issued),
            format_duration(lifetime),
            format_time(now)
        );
        return Err(Refusal::new(Reason::TokenExpired, message));
    }
    Ok(Validity { expires, ..Validity::starting(now, Duration::ZERO) })
}

/// A person's record, with what a token says of them.
fn updated(
    old: Option<&SsoUserRecord>,
    name: &UserName,
    config: &OidcConfig,
    identity: &Identity,
    now: Timestamp,
) -> Result<SsoUserRecord, Refusal> {
    let membership = GroupMembership {
        client_id: config.client_id.clone(),
        claim: config.groups_claim.clone(),
        groups: identity.groups.clone(),
    };
    match old {
        None => Ok(SsoUserRecord {
            issuer: config.issuer.clone(),
            subject: identity.subject.clone(),
            membership,
            membership_issued: identity.issued,
            certificate_generation: next_generation(0, now),
            generation: next_generation(0, now),
            admitted: now,
            revoked: None,
            kept_generation: None,
        }),
        Some(old) if old.issuer != config.issuer || old.subject != identity.subject => {
            Err(conflict(format!("the name {name} is another person's")))
        }
        Some(SsoUserRecord { revoked: Some(time), .. }) => Err(users::revoked(name, *time)),
        Some(old) if old.membership == membership => Ok(old.clone()),
        Some(old) if identity.issued < old.membership_issued => Err(Refusal::new(
            Reason::TokenExpired,
            format!("the groups of {name} have changed since this ID token was issued"),
        )),
        Some(old) => Ok(SsoUserRecord {
            membership,
            membership_issued: identity.issued,
            certificate_generation: next_generation(old.certificate_generation, now),
            ..old.clone()
        }),
    }
}

/// The rights of a certificate's holder, by the present settings and grants.
pub(crate) fn rights_of(
    state: &State,
    name: &UserName,
    certificate_generation: u64,
) -> Result<Rights, Refusal> {
    // At this reason `ctl` renews, and so learns whether the person is still let in.
    let outdated = || {
        let message =
            format!("this certificate of {name} is from before a change, and must be renewed");
        Refusal::new(Reason::CertificateExpired, message)
    };
    let user = state.get::<SsoUserRecord>(name).ok_or_else(outdated)?;
    let (_, rights) = present_grant(state, name, user)?;
    (user.certificate_generation == certificate_generation)
        .then(|| rights.clone())
        .ok_or_else(outdated)
}

/// The grant that counts for a person, by the groups of their latest login.
pub(crate) fn present_grant<'a>(
    state: &'a State,
    name: &UserName,
    user: &SsoUserRecord,
) -> Result<(&'a GroupName, &'a Rights), Refusal> {
    if let Some(time) = user.revoked {
        return Err(users::revoked(name, time));
    }
    let (config, membership) = (&state.single::<ClusterRecord>()?.config.oidc, &user.membership);
    if (&config.issuer, &config.client_id, &config.groups_claim)
        != (&user.issuer, &membership.client_id, &membership.claim)
    {
        let message = format!("the cluster's single sign-on has changed since {name} logged in");
        return Err(Refusal::new(Reason::Revoked, message));
    }
    groups::strongest(state, &membership.groups)
        .ok_or_else(|| Refusal::new(Reason::Revoked, no_grant(name, membership)))
}

/// Makes a transaction depend on all that a person's rights follow from.
pub(crate) fn depend_on_rights(txn: &mut Txn, name: &UserName) {
    txn.get::<SsoUserRecord>(name);
    txn.get::<GroupGrantsRecord>(&Only);
    txn.get::<ClusterRecord>(&Only);
}

/// Keeps a person out, whatever the provider says. Returns whether that is a change.
pub(super) fn revoke(txn: &mut Txn, name: &UserName, now: Timestamp) -> Result<bool, Refusal> {
    let user = find(txn, name)?;
    Ok(txn.put(name, &SsoUserRecord { revoked: user.revoked.or(Some(now)), ..user.clone() }))
}

/// Returns whether that is a change. Their earlier certificates stay refused.
pub(crate) fn readmit(txn: &mut Txn, name: &UserName, now: Timestamp) -> Result<bool, Refusal> {
    if !name.is_sso() {
        let message = format!("{name} is not a name from single sign-on; see `ctl user invite`");
        return Err(Invalid::new(message).into());
    }
    let old = find(txn, name)?;
    let user = SsoUserRecord {
        certificate_generation: next_generation(old.certificate_generation, now),
        generation: next_generation(old.generation, now),
        admitted: now,
        revoked: None,
        ..old.clone()
    };
    Ok(old.revoked.is_some() && txn.put(name, &user))
}

/// As [`super::credentials::needs_review`].
pub(super) fn needs_review(state: &State, author: &Author) -> bool {
    state.get::<SsoUserRecord>(&author.user).is_some_and(|user| {
        (user.revoked.is_some() || user.generation != author.generation)
            && user.kept_generation.is_none_or(|kept| author.generation > kept)
    })
}

/// As [`super::credentials::keep`].
pub(super) fn keep_credentials(txn: &mut Txn, name: &UserName) -> Result<bool, Refusal> {
    let user = find(txn, name)?;
    let generation = user.generation.saturating_sub(user.revoked.is_none().into());
    Ok(txn.put(name, &SsoUserRecord { kept_generation: Some(generation), ..user.clone() }))
}

pub(crate) fn find<'a>(txn: &mut Txn<'a>, name: &UserName) -> Result<&'a SsoUserRecord, Refusal> {
    txn.get(name).ok_or_else(|| {
        Refusal::new(Reason::NotFound, format!("{name} has never logged in; see `ctl user list`"))
    })
}

/// An issuer has no space, so no two pairs give the same text.
fn subject_id(issuer: &str, subject: &str) -> Digest {
    Digest(hearth_pki::sha256(format!("{issuer} {subject}").as_bytes()))
}

/// From the clock too, so that a restore of an older backup gives out no generation twice.
fn next_generation(last: u64, now: Timestamp) -> u64 {
    last.saturating_add(1).max(now.as_millisecond().unsigned_abs())
}

fn no_grant(name: &UserName, GroupMembership { claim, groups, .. }: &GroupMembership) -> String {
    if groups.is_empty() {
        return format!(
            "the ID token of {name} has no group in the claim {claim}; see the settings oidc_groups_claim and oidc_scopes"
        );
    }
    let groups = short_list(groups.iter(), GROUPS_SHOWN);
    format!("no group of {name} ({groups}) has a role here; ask an admin for `ctl group grant`")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::tests::apply;

    #[test]
    fn at_the_limit_a_job_is_forgotten_first_and_a_revoked_person_never() {
        let golden: serde_json::Value =
            serde_json::from_str(include_str!("../../golden/records-1-sso.json")).unwrap();
        let mut record = golden["/hearth/sso-users/ann@example.com"].clone();
        let mut state = State::default();
        for name in ["ann@example.com", "bob@example.com", "job@sso"] {
            let path = format!("/hearth/sso-users/{name}");
            state.apply(&path, 1, Some(record.to_string().as_bytes())).unwrap();
            record["revoked"].take();
        }
        let mut left = |limit| {
            apply(&mut state, |txn| make_room(txn, limit)).map_err(|refusal| refusal.reason)?;
            Ok(short_list(state.all::<SsoUserRecord>().map(|(name, _)| name), 9))
        };
        assert!(left(4).unwrap().contains("job@sso"));
        assert!(!left(3).unwrap().contains("job@sso"));
        assert_eq!(left(2), Ok("ann@example.com".into()));
        assert_eq!(left(1), Err(Reason::LimitReached));

        let record = record.to_string();
        for number in 1..MAX_PEOPLE {
            let path = format!("/hearth/sso-users/{number}@example.com");
            state.apply(&path, 1, Some(record.as_bytes())).unwrap();
        }
        for _ in 0..2 {
            apply(&mut state, |txn| make_room(txn, MAX_PEOPLE)).unwrap();
            assert_eq!(state.all::<SsoUserRecord>().len(), 9999);
        }
    }
}
