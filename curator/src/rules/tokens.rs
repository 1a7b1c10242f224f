//! Tokens: secrets that admit nodes by a policy, until they expire, are spent or are revoked.

use std::time::Duration;

use hearth_model::{
    AdmissionPolicy, Invalid, Reason, Refusal, Rights, Role, Token, TokenId, TokenTerms, UserRole,
    format_time,
};
use hearth_pki::TokenHash;
use jiff::Timestamp;

use super::ages::Ages;
use super::policy;
use crate::records::{EndCause, TokenEnd, TokenRecord};
use crate::store::Txn;

/// How long an ended token's holder is still told why it ended.
const TOMBSTONE_LIFE: Duration = Duration::from_hours(30 * 24);
const SWEEP_BATCH: usize = 100;

impl TokenRecord {
    /// How the token has ended by `now`, if it has.
    pub(crate) fn end(&self, now: Timestamp) -> Option<TokenEnd> {
        let expired = self.expires.filter(|time| *time <= now);
        self.ended.or(expired.map(|time| TokenEnd { cause: EndCause::Expired, time }))
    }

    pub(crate) fn terms(&self) -> TokenTerms {
        let ttl = self.expires.and_then(|time| time.duration_since(self.created).try_into().ok());
        TokenTerms::new(ttl.unwrap_or_default(), self.policy.clone(), self.description.clone())
    }

    fn is_revoked(&self) -> bool {
        self.ended.is_some_and(|end| end.cause == EndCause::Revoked)
    }

    fn makes_members(&self) -> bool {
        self.policy.roles.contains(&Role::consensus())
    }

    pub(crate) fn uses_left(&self) -> Option<u32> {
        self.policy.uses.map(|uses| uses.saturating_sub(self.used))
    }
}

pub(crate) fn create(
    txn: &mut Txn,
    token: &Token,
    new: &TokenTerms,
    by: UserRole,
    now: Timestamp,
) -> Result<TokenRecord, Refusal> {
    policy::check(txn.unguarded(), &new.policy, &new.description, by)?;
    let id = token.id();
    match txn.get::<TokenRecord>(&id) {
        Some(record)
            if record.hash.matches(token)
                && record.policy == new.policy
                && record.ended.is_none() =>
        {
            return Ok(record.clone());
        }
        Some(_) => {
            let message = format!("there is already a token {id}; make another");
            return Err(Refusal::new(Reason::Conflict, message));
        }
        None => {}
    }
    let expires = new.ttl.map(|ttl| now.checked_add(ttl)).transpose();
    let record = TokenRecord {
        hash: TokenHash::of(token),
        description: new.description.clone(),
        policy: new.policy.clone(),
        used: 0,
        created: now,
        expires: expires
            .map_err(|_| Invalid::new("the time to live is too long; use 0 for no limit"))?,
        ended: None,
        replaced: false,
        made_by: txn.author(),
    };
    txn.put(&id, &record);
    let expires = record.expires.map_or("never".into(), format_time);
    txn.describe(format_args!("expires: {expires}; {}", policy::describe(&record.policy)));
    Ok(record)
}

/// Makes `new` if `old` is due to be replaced. Returns whether it is, and the record of whichever is
/// now to be used. `recorded` is what the caller says of `old`, for when the cluster has forgotten it.
pub(crate) fn refresh(
    txn: &mut Txn,
    [old, new]: [&Token; 2],
    recorded: Option<&TokenTerms>,
    by: UserRole,
    now: Timestamp,
) -> Result<(bool, TokenRecord), Refusal> {
    let id = old.id();
    let held = txn
        .get::<TokenRecord>(&id)
        .filter(|record| record.hash.matches(old) || record.is_revoked());
    let terms = match held {
        Some(record) => {
            let terms = record.terms();
            policy::check_roles(txn.unguarded(), &terms.policy.roles, by)?;
            let age = Duration::try_from(now.duration_since(record.created)).unwrap_or_default();
            match record.end(now) {
                Some(TokenEnd { cause: EndCause::Revoked, time }) => {
                    let message = format!(
                        "token {id} was revoked at {}, so it is not replaced; to begin again, use `ctl token create --out FILE --force`",
                        format_time(time)
                    );
                    return Err(Refusal::new(Reason::TokenRevoked, message));
                }
                None if terms.ttl.is_none_or(|ttl| age < ttl / 2) => {
                    return Ok((false, record.clone()));
                }
                _ => terms,
            }
        }
        None => {
            let unknown = |why: &str| {
                let message = format!(
                    "the cluster does not know token {id}, and {why}; make a new file with `ctl token create --out`"
                );
                Refusal::new(Reason::TokenInvalid, message)
            };
            let terms = recorded.ok_or_else(|| unknown("its file records no policy"))?;
            policy::check_roles(txn.unguarded(), &terms.policy.roles, by)?;
            // Or whoever can write the file could have an admin's timer make them a member.
            if let Some(role) = policy::guarded_role(txn.unguarded(), &terms.policy.roles) {
                return Err(unknown(&format!("never takes a file's word for the role {role}")));
            }
            terms.clone()
        }
    };
    if let Some(record) = held.filter(|record| record.makes_members()) {
        txn.put(&id, &TokenRecord { replaced: true, ..record.clone() });
    }
    let record = create(txn, new, &terms, by, now)?;
    let made = txn.take_description();
    txn.describe(format_args!("replaced by {}; {made}", new.id()));
    Ok((true, record))
}

/// Takes one use. Only whoever has the whole token learns anything about it.
pub(crate) fn spend<'a>(
    txn: &mut Txn<'a>,
    token: Option<&Token>,
    now: Timestamp,
) -> Result<(TokenId, &'a AdmissionPolicy), Refusal> {
    const ADVICE: &str =
        "make another with `ctl token create --out FILE`, and give that file to this node";
    let held = token.and_then(|token| {
        let record = txn.get::<TokenRecord>(&token.id())?;
        record.hash.matches(token).then(|| (token.id(), record))
    });
    let (id, record) = held.ok_or_else(|| {
        let message = format!("the cluster does not know this token; {ADVICE}");
        Refusal::new(Reason::TokenInvalid, message)
    })?;
    if let Some(end) = record.end(now) {
        let (reason, what) = match end.cause {
            EndCause::Expired => (Reason::TokenExpired, "expired"),
            EndCause::Spent => (Reason::TokenSpent, "spent its last use"),
            EndCause::Revoked => (Reason::TokenRevoked, "was revoked"),
        };
        let message = format!("token {id} {what} at {}; {ADVICE}", format_time(end.time));
        return Err(Refusal::new(reason, message));
    }
    // An unlimited token's record is never written, so that a fleet does not queue on it.
    if let Some(left) = record.uses_left() {
        let ended = (left <= 1).then_some(TokenEnd { cause: EndCause::Spent, time: now });
        txn.put(&id, &TokenRecord { used: record.used.saturating_add(1), ended, ..record.clone() });
    }
    Ok((id, &record.policy))
}

/// Returns whether this is a change. An expired token is revoked too, as a clock can go back.
pub(crate) fn revoke(
    txn: &mut Txn,
    id: &TokenId,
    by: &Rights,
    now: Timestamp,
) -> Result<bool, Refusal> {
    let missing =
        || Refusal::new(Reason::NotFound, format!("there is no token {id}; see `ctl token list`"));
    let record = txn
        .get::<TokenRecord>(id)
        .filter(|record| by.selector.matches(&record.policy.labels))
        .ok_or_else(missing)?;
    policy::check_roles(txn.unguarded(), &record.policy.roles, by.role)?;
    if record.is_revoked() {
        return Ok(false);
    }
    let ended = Some(TokenEnd { cause: EndCause::Revoked, time: now });
    Ok(txn.put(id, &TokenRecord { ended, ..record.clone() }))
}

/// Deletes some old tombstones, and says how many. Those stay that `refresh` cannot do without.
pub(crate) fn sweep(txn: &mut Txn, ages: &Ages) -> usize {
    let old = txn.unguarded().table::<TokenRecord>().iter().filter(|(_, (revision, record))| {
        let is_needed = record.is_revoked() || record.makes_members() && !record.replaced;
        // Only a clock says that a token has expired, so its whole life must have passed too.
        let (since, life) = match (record.ended, record.terms().ttl) {
            (Some(end), _) => (end.time, Duration::ZERO),
            (None, Some(ttl)) => (record.created, ttl),
            (None, None) => return false,
        };
        !is_needed && ages.has_reached(life.saturating_add(TOMBSTONE_LIFE), *revision, Some(since))
    });
    old.take(SWEEP_BATCH).map(|(id, _)| txn.delete::<TokenRecord>(id)).count()
}
