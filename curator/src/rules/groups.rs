//! What the provider's groups are granted, and which grant counts for someone who is in several.

use std::collections::BTreeSet;

use hearth_model::oidc::GroupName;
use hearth_model::{MachineRole, Reason, Refusal, Rights, UserRole};
use jiff::Timestamp;

use super::{not_allowed, services, users};
use crate::records::{GroupGrant, GroupGrantsRecord, Only};
use crate::store::{State, Txn};

/// With the longest selectors, this many still fit one etcd value.
const MAX_GRANTS: usize = 256;

pub(crate) fn list(state: &State) -> impl Iterator<Item = (&GroupName, &GroupGrant)> {
    state.get::<GroupGrantsRecord>(&Only).into_iter().flat_map(|record| &record.grants)
}

/// Returns whether that is a change.
pub(crate) fn grant(
    txn: &mut Txn,
    group: &GroupName,
    rights: &Rights,
    now: Timestamp,
) -> Result<(bool, GroupGrant), Refusal> {
    services::require_level(txn.unguarded(), 1)?;
    users::check_rights(txn.unguarded(), rights)?;
    let mut record = txn.get::<GroupGrantsRecord>(&Only).cloned().unwrap_or_default();
    match record.grants.get(group) {
        Some(old) if old.rights == *rights => return Ok((false, old.clone())),
        Some(old) => txn.describe(format_args!("from {} to {rights}", old.rights)),
        None if record.grants.len() >= MAX_GRANTS => {
            let message = format!("at most {MAX_GRANTS} groups can have a grant; revoke one");
            return Err(Refusal::new(Reason::LimitReached, message));
        }
        None => txn.describe(format_args!("role: {rights}")),
    }
    let made_by = txn.author().ok_or_else(|| not_allowed("the caller is not a user"))?;
    let grant = GroupGrant { rights: rights.clone(), granted: now, made_by };
    record.grants.insert(group.clone(), grant.clone());
    Ok((txn.put(&Only, &record), grant))
}

/// Returns whether that is a change.
pub(crate) fn revoke(txn: &mut Txn, group: &GroupName) -> bool {
    let mut record = txn.get::<GroupGrantsRecord>(&Only).cloned().unwrap_or_default();
    let Some(old) = record.grants.remove(group) else { return false };
    txn.describe(format_args!("role: {}", old.rights));
    txn.put(&Only, &record)
}

/// The one grant that counts. Grants are never combined: one's role with another's selector would give more than either.
pub(crate) fn strongest<'a>(
    state: &'a State,
    groups: &BTreeSet<GroupName>,
) -> Option<(&'a GroupName, &'a Rights)> {
    let own = list(state).filter(|(group, _)| groups.contains(group));
    own.map(|(group, grant)| (group, &grant.rights))
        .reduce(|best, next| if is_stronger(next.1, best.1) { next } else { best })
}

fn is_stronger(one: &Rights, other: &Rights) -> bool {
    let is_wider = other.selector.implies(&one.selector) && !one.selector.implies(&other.selector);
    rank(one) > rank(other) || rank(one) == rank(other) && is_wider
}

fn rank(rights: &Rights) -> u8 {
    match (rights.machine_role, rights.role) {
        (None, UserRole::Admin) => 4,
        (None, UserRole::Operator) => 3,
        (Some(MachineRole::Deployer), _) => 2,
        (None, _) => 1,
        (Some(_), _) => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_role_counts_and_then_the_widest_selector() {
        let rising = [
            ("backup", ""),
            ("viewer", ""),
            ("deployer", "site=a"),
            ("operator", "site=a"),
            ("operator", "site in (a,b)"),
            ("operator", ""),
            ("admin", ""),
        ];
        let rising = rising.map(|(role, text)| Rights::new(role, text.parse().unwrap()).unwrap());
        for (at, one) in rising.iter().enumerate() {
            for (other_at, other) in rising.iter().enumerate() {
                assert_eq!(is_stronger(one, other), at > other_at, "{one}, {other}");
            }
        }
    }
}
