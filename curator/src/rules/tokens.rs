use std::time::Duration;

use hearth_model::{AdmissionPolicy, Invalid, Reason, Refusal, Token, TokenId, format_time};
use hearth_pki::TokenHash;
use jiff::Timestamp;

use super::nodes::MAX_ROLES;
use crate::records::{EndCause, TokenEnd, TokenRecord};
use crate::store::Txn;

/// How long an ended token's holder is still told why it ended.
const TOMBSTONE_LIFE: Duration = Duration::from_hours(30 * 24);
const SWEEP_BATCH: usize = 100;
const MAX_DESCRIPTION_BYTES: usize = 1024;

pub(crate) struct NewToken {
    pub token: Token,
    /// `None` is for ever.
    pub ttl: Option<Duration>,
    pub policy: AdmissionPolicy,
    pub description: String,
}

impl TokenRecord {
    /// How the token has ended by `now`, if it has.
    pub(crate) fn end(&self, now: Timestamp) -> Option<TokenEnd> {
        let expired = self.expires.filter(|time| *time <= now);
        self.ended.or(expired.map(|time| TokenEnd { cause: EndCause::Expired, time }))
    }

    pub(crate) fn uses_left(&self) -> Option<u32> {
        self.policy.uses.map(|uses| uses.saturating_sub(self.used))
    }
}

pub(crate) fn create(
    txn: &mut Txn,
    new: &NewToken,
    now: Timestamp,
) -> Result<TokenRecord, Refusal> {
    if new.policy.uses == Some(0) {
        return Err(Invalid::new(
            "a token needs at least one use; leave the number out for no limit",
        )
        .into());
    }
    if new.policy.roles.len() > MAX_ROLES {
        return Err(Invalid::new(format!("a node has at most {MAX_ROLES} roles")).into());
    }
    if new.description.len() > MAX_DESCRIPTION_BYTES {
        return Err(Invalid::new(format!(
            "a description has at most {MAX_DESCRIPTION_BYTES} bytes"
        ))
        .into());
    }
    let id = new.token.id();
    match txn.get::<TokenRecord>(&id) {
        Some(record)
            if record.hash.matches(&new.token)
                && record.policy == new.policy
                && record.ended.is_none() =>
        {
            return Ok(record.clone());
        }
        Some(_) => {
            return Err(Refusal::new(
                Reason::Conflict,
                format!("there is already a token {id}; make another"),
            ));
        }
        None => {}
    }
    let expires = new.ttl.map(|ttl| now.checked_add(ttl)).transpose();
    let record = TokenRecord {
        hash: TokenHash::of(&new.token),
        description: new.description.clone(),
        policy: new.policy.clone(),
        used: 0,
        created: now,
        expires: expires
            .map_err(|_| Invalid::new("the time to live is too long; use 0 for no limit"))?,
        ended: None,
    };
    txn.put(&id, &record);
    Ok(record)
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
        Refusal::new(
            Reason::TokenInvalid,
            format!("the cluster does not know this token; {ADVICE}"),
        )
    })?;
    if let Some(end) = record.end(now) {
        let (reason, what) = match end.cause {
            EndCause::Expired => (Reason::TokenExpired, "expired"),
            EndCause::Spent => (Reason::TokenSpent, "spent its last use"),
            EndCause::Revoked => (Reason::TokenRevoked, "was revoked"),
        };
        return Err(Refusal::new(
            reason,
            format!("token {id} {what} at {}; {ADVICE}", format_time(end.time)),
        ));
    }
    // An unlimited token's record is never written, so that a fleet does not queue on it.
    if let Some(left) = record.uses_left() {
        let ended = (left <= 1).then_some(TokenEnd { cause: EndCause::Spent, time: now });
        txn.put(&id, &TokenRecord { used: record.used.saturating_add(1), ended, ..record.clone() });
    }
    Ok((id, &record.policy))
}

/// Returns whether this is a change. An expired token is revoked too, as a clock can go back.
pub(crate) fn revoke(txn: &mut Txn, id: &TokenId, now: Timestamp) -> Result<bool, Refusal> {
    let missing =
        || Refusal::new(Reason::NotFound, format!("there is no token {id}; see `ctl token list`"));
    let record = txn.get::<TokenRecord>(id).ok_or_else(missing)?;
    if record.ended.is_some_and(|end| end.cause == EndCause::Revoked) {
        return Ok(false);
    }
    Ok(txn.put(
        id,
        &TokenRecord {
            ended: Some(TokenEnd { cause: EndCause::Revoked, time: now }),
            ..record.clone()
        },
    ))
}

/// Deletes some old tombstones, and says how many.
pub(crate) fn sweep(txn: &mut Txn, now: Timestamp) -> usize {
    let is_old =
        |end: TokenEnd| end.time.checked_add(TOMBSTONE_LIFE).is_ok_and(|until| until <= now);
    let old = txn
        .unguarded()
        .all::<TokenRecord>()
        .filter(|(_, record)| record.end(now).is_some_and(is_old));
    old.take(SWEEP_BATCH).map(|(id, _)| txn.delete::<TokenRecord>(id)).count()
}
