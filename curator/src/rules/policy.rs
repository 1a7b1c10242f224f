//! What all credentials for nodes share: the limits on a policy, and who may grant it.

use std::collections::BTreeSet;

use hearth_model::{AdmissionPolicy, Invalid, NodeId, Refusal, Role, UserRole};

use super::nodes::MAX_ROLES;
use super::not_allowed;
use crate::records::{KubernetesRecord, MemberRecord, NodeRecord, Only};
use crate::store::{State, Txn};

const MAX_DESCRIPTION_BYTES: usize = 1024;

/// Checks a policy that a user asks for.
pub(crate) fn check(
    state: &State,
    policy: &AdmissionPolicy,
    description: &str,
    by: UserRole,
) -> Result<(), Refusal> {
    let fault = if policy.uses == Some(0) {
        "there must be at least one use; leave the number out for no limit".into()
    } else if policy.roles.len() > MAX_ROLES {
        format!("a node has at most {MAX_ROLES} roles")
    } else if description.len() > MAX_DESCRIPTION_BYTES {
        format!("a description has at most {MAX_DESCRIPTION_BYTES} bytes")
    } else {
        return check_roles(state, &policy.roles, by);
    };
    Err(Invalid::new(fault).into())
}

/// One of these roles that only an admin may grant.
///
/// A member holds the CA's key, so whoever can make one can make themselves an admin. A controller holds the keys of
/// Kubernetes, whose pods can be root on any worker.
pub(crate) fn guarded_role(state: &State, roles: &BTreeSet<Role>) -> Option<Role> {
    let has_kubernetes = state.get::<KubernetesRecord>(&Only).is_some()
        || state.is_damaged::<KubernetesRecord>(&Only);
    let guarded = [Some(Role::consensus()), has_kubernetes.then(Role::kubernetes_controller)];
    guarded.into_iter().flatten().find(|role| roles.contains(role))
}

pub(crate) fn check_roles(
    state: &State,
    roles: &BTreeSet<Role>,
    by: UserRole,
) -> Result<(), Refusal> {
    check_admin(guarded_role(state, roles), by)
}

/// Leaves members and controllers, and nodes that are to become either, to admins.
pub(crate) fn check_node(txn: &mut Txn, id: NodeId, by: UserRole) -> Result<(), Refusal> {
    check_admin(is_member(txn, id).then(Role::consensus), by)?;
    txn.get::<NodeRecord>(&id).map_or(Ok(()), |node| check_roles(txn.unguarded(), &node.roles, by))
}

/// Whether a node is a member, or is to become one.
pub(super) fn is_member(txn: &mut Txn, id: NodeId) -> bool {
    let has_role = |node: &NodeRecord| node.roles.contains(&Role::consensus());
    txn.get::<MemberRecord>(&id).is_some() || txn.get::<NodeRecord>(&id).is_some_and(has_role)
}

fn check_admin(involved: Option<Role>, by: UserRole) -> Result<(), Refusal> {
    if let Some(role) = involved
        && by < UserRole::Admin
    {
        return Err(not_allowed(format!(
            "this change involves the role {role}, so it needs the role admin, and the caller has the role {by}"
        )));
    }
    Ok(())
}

/// For the audit log.
pub(crate) fn describe(policy: &AdmissionPolicy) -> String {
    let roles: Vec<_> = policy.roles.iter().map(Role::as_str).collect();
    format!(
        "approval: {}; uses: {}; roles: [{}]; labels: [{}]",
        if policy.auto_approve { "automatic" } else { "manual" },
        policy.uses.map_or("unlimited".into(), |uses| uses.to_string()),
        roles.join(","),
        policy.labels
    )
}
