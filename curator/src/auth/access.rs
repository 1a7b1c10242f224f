//! The one table of who may call what.
//!
//! A gRPC method's row comes from its options in the `.proto` file. A call that has no row is refused.

use std::collections::HashMap;
use std::sync::LazyLock;

use hearth_model::{MachineRole, Refusal, Rights, UserName, UserRole};
use hearth_proto::{Access, v1};

use super::Caller;
use crate::rules::{enrolment, not_allowed, users};
use crate::store::State;

/// The one call in plain HTTP. No gRPC path has a space, so no gRPC caller can name this row.
pub(crate) const FETCH_REGISTRATION: &str = "GET registration";

/// The calls that no `.proto` file declares, with their actions. They need no certificate.
const PUBLIC: [(&str, &str); 5] = [
    ("/grpc.health.v1.Health/Check", ""),
    ("/grpc.health.v1.Health/Watch", ""),
    ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", ""),
    ("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", ""),
    // Its rule checks the JWT, as that of `Register` checks a token.
    (FETCH_REGISTRATION, "registration.fetch"),
];

pub(crate) static TABLE: LazyLock<HashMap<String, Access>> = LazyLock::new(|| {
    let mut table = hearth_proto::declared_access();
    for (call, action) in PUBLIC {
        let row = table.entry(call.into()).or_default();
        (row.callers, row.action) = (vec![v1::Caller::Anyone], action.into());
    }
    table
});

/// Refuses a caller whose kind or rights the row does not name.
pub(super) fn check(state: &State, caller: Caller, access: &Access) -> Result<Caller, Refusal> {
    match caller {
        caller if !access.callers.contains(&caller.kind()) => {
            Err(wrong_kind(state, &caller, access))
        }
        Caller::User { ref name, ref rights, .. } => {
            check_user(name, rights, access).map(|()| caller)
        }
        caller => Ok(caller),
    }
}

/// For a call that does what several methods do. It checks a user against one's row, and gives the row's action.
pub(crate) fn check_method(
    name: &UserName,
    rights: &Rights,
    method: &str,
) -> Result<&'static str, Refusal> {
    let row = TABLE
        .get(&format!("/hearth.v1.{method}"))
        .ok_or_else(|| not_allowed(format!("there is no method {method}")))?;
    check_user(name, rights, row).map(|()| row.action.as_str())
}

fn check_user(name: &UserName, rights: &Rights, access: &Access) -> Result<(), Refusal> {
    let (action, role) = (&access.action, rights.role_name());
    let has_role = match rights.machine_role {
        Some(own) if access.machine_roles.contains(&own) => true,
        Some(MachineRole::Deployer) | None => access.role.is_some_and(|least| rights.role >= least),
        Some(_) => false,
    };
    if !has_role {
        let least = access.role.map_or("that no user has", UserRole::as_str);
        Err(not_allowed(format!("{action} needs the role {least}, and {name} has the role {role}")))
    } else if !rights.selector.is_empty() && !access.keeps_to_selector {
        let scope = &rights.selector;
        Err(not_allowed(format!(
            "{action} concerns the whole cluster, and {name} is limited to {scope}"
        )))
    } else {
        Ok(())
    }
}

fn wrong_kind(state: &State, caller: &Caller, access: &Access) -> Refusal {
    let (allowed, action) = (&access.callers, &access.action);
    match caller {
        Caller::NewKey(_) | Caller::JoinKey(_) if allowed.contains(&v1::Caller::OwnerKey) => {
            users::not_the_owner(state)
        }
        Caller::NewKey(key) if allowed.contains(&v1::Caller::UserKey) => {
            users::unknown_key(state, key)
        }
        Caller::NewKey(key) if allowed.contains(&v1::Caller::JoinKey) => {
            enrolment::unknown(state, key.node_id())
        }
        _ => {
            let name = |kind: &v1::Caller| match kind {
                v1::Caller::NewKey => "a new key",
                v1::Caller::JoinKey => "a node's join key",
                v1::Caller::OwnerKey => "the owner key",
                v1::Caller::UserKey => "a user's key",
                v1::Caller::Node => "a node's certificate",
                v1::Caller::User => "a user's certificate",
                v1::Caller::Anyone | v1::Caller::Unspecified => "no certificate",
            };
            let needed: Vec<_> = allowed.iter().map(name).collect();
            not_allowed(format!(
                "{action} needs {}, and the caller has {}",
                needed.join(" or "),
                name(&caller.kind())
            ))
        }
    }
}
