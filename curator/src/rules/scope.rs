//! What a selector, or the role `deployer`, leaves of a user's role.
//!
//! Labels and roles decide which services and secrets a node gets, also those that are declared later. So a limited user
//! grants no role, and only the labels that their selector names. An empty selector passes every check here.

use hearth_model::artifact::ArtifactName;
use hearth_model::service::{Account, Service};
use hearth_model::{
    AdmissionPolicy, LabelChange, MachineRole, NodeId, Reason, Refusal, Rights, Role, Selector,
    ServiceName,
};

use super::{not_allowed, resource, services};
use crate::records::{ArtifactRecord, HostRecord, NodeRecord, ServiceRecord};
use crate::store::{State, Txn};

/// A node's own word does not bring it into a scope, nor take it out.
pub(crate) fn has(scope: &Selector, node: &NodeRecord) -> bool {
    scope.is_empty() || scope.matches(&node.granted_labels())
}

pub(crate) fn has_id(state: &State, scope: &Selector, id: NodeId) -> bool {
    scope.is_empty() || state.get(&id).is_some_and(|node| has(scope, node))
}

/// Makes a transaction depend on a node's being in the scope.
pub(crate) fn check_node(txn: &mut Txn, scope: &Selector, id: NodeId) -> Result<(), Refusal> {
    if scope.is_empty() || txn.get(&id).is_some_and(|node| has(scope, node)) {
        return Ok(());
    }
    Err(Refusal::new(Reason::NotFound, format!("there is no node {id}")))
}

pub(crate) fn refuse(scope: &Selector, what: impl std::fmt::Display) -> Refusal {
    not_allowed(format!("the caller is limited to {scope}, and so cannot {what}"))
}

/// Refuses a credential that would admit a node with more than the scope grants.
pub(crate) fn check_policy(scope: &Selector, policy: &AdmissionPolicy) -> Result<(), Refusal> {
    scope.check_grant(&policy.labels, &policy.roles)
}

pub(crate) fn check_host(
    txn: &mut Txn,
    scope: &Selector,
    host: &HostRecord,
) -> Result<(), Refusal> {
    if scope.is_empty() {
        return Ok(());
    }
    check_policy(scope, &host.policy)?;
    let id = host.join_key.node_id();
    let old = txn.get::<HostRecord>(&id);
    if txn.get(&id).is_some_and(|node| !has(scope, node))
        || old.is_some_and(|old| !scope.matches(&old.policy.labels))
    {
        return Err(refuse(scope, format_args!("use the key of {}", host.name)));
    }
    // Every node routes a pod CIDR to the node that has it.
    if old.map_or(!host.pod_cidrs.is_empty(), |old| old.pod_cidrs != host.pod_cidrs) {
        return Err(refuse(scope, "change a Host's pod CIDRs"));
    }
    Ok(())
}

/// The registered node decides, since its labels may have changed.
pub(crate) fn has_host(state: &State, scope: &Selector, id: &NodeId, host: &HostRecord) -> bool {
    scope.matches(&host.policy.labels) && state.get(id).is_none_or(|node| has(scope, node))
}

/// Marks the labels that a change has given `new` beyond the scope, so that they count as the node's own word.
pub(super) fn limit_labels(
    scope: &Selector,
    change: &LabelChange,
    old: &NodeRecord,
    new: &mut NodeRecord,
) -> Result<(), Refusal> {
    if scope.is_empty() {
        return Ok(());
    }
    // Kubernetes places pods by claimed labels too, and a member's services may restart for one.
    let acts_on_claims =
        [Role::consensus(), Role::kubernetes_worker()].iter().any(|role| old.roles.contains(role));
    let (granted, set) = (old.granted_labels(), change.set().iter().map(|(key, _)| key));
    for key in set.chain(change.remove().iter().map(String::as_str)).filter(|key| !scope.names(key))
    {
        match (granted.get(key), new.labels.get(key)) {
            (None, Some(_)) if !acts_on_claims => drop(new.claimed_labels.insert(key.into())),
            (before, after) if before == after => {}
            _ => return Err(refuse(scope, format_args!("change the label {key} of {}", old.name))),
        }
    }
    if has(scope, new) { Ok(()) } else { Err(refuse(scope, "label a node out of that")) }
}

/// Whether no revision that a node has, or can go back to, could ever reach a node outside the scope.
pub(crate) fn contains_service(
    state: &State,
    scope: &Selector,
    name: &ServiceName,
    record: &ServiceRecord,
) -> bool {
    scope.is_empty() || declarations(state, name, record).all(|service| is_within(scope, service))
}

/// Whether a user sees an artifact; and a deployer may then ship it. A Hearth image or another's release may hold secrets.
pub(crate) fn has_artifact(rights: &Rights, artifact: &ArtifactRecord) -> bool {
    rights.selector.is_empty() && !is_deployer(rights)
        || artifact.deployer_scope.as_ref().is_some_and(|own| own.implies(&rights.selector))
}

/// Refuses a deployer's push of bytes that an admin could come to run as root, or on other nodes.
pub(crate) fn check_push(
    txn: &mut Txn,
    rights: &Rights,
    name: &ArtifactName,
    new: &ArtifactRecord,
) -> Result<(), Refusal> {
    if !is_deployer(rights) {
        return Ok(());
    }
    if new.system.is_some() || new.bundle.is_some() {
        return Err(not_allowed("only an admin pushes a Hearth image or a bundle of Kubernetes"));
    }
    let state = txn.unguarded();
    // A rollback would ship it.
    let is_former = || {
        let all = state
            .all::<ServiceRecord>()
            .flat_map(|(service, record)| declarations(state, service, record));
        all.filter(|one| !one.unprivileged || !is_within(&rights.selector, one))
            .flat_map(Service::artifacts)
            .any(|own| own == name)
    };
    if txn.get(name).map_or_else(is_former, |artifact| !has_artifact(rights, artifact)) {
        return Err(not_allowed(format!(
            "the artifact {name} is another's; push yours under a new name"
        )));
    }
    Ok(())
}

pub(crate) fn is_deployer(rights: &Rights) -> bool {
    rights.machine_role == Some(MachineRole::Deployer)
}

/// Refuses a deployer any change of a service that reaches beyond its scope, or that an admin has given root.
pub(crate) fn check_service(
    txn: &mut Txn,
    rights: &Rights,
    name: &ServiceName,
) -> Result<(), Refusal> {
    let state = txn.unguarded();
    let Some(record) = txn.get::<ServiceRecord>(name).filter(|_| is_deployer(rights)) else {
        return Ok(());
    };
    if !contains_service(state, &rights.selector, name, record) {
        return Err(refuse(&rights.selector, format_args!("change the service {name}")));
    }
    // An image that names no user runs as root.
    let may_be_root = |one: &Service| {
        !one.unprivileged && one.user.as_ref().map_or(one.image.is_some(), Account::is_root)
    };
    if declarations(state, name, record).any(may_be_root) {
        return Err(not_allowed(format!(
            "the service {name} may run as root, so only an admin can change it"
        )));
    }
    Ok(())
}

/// Refuses a declaration that a deployer may not make.
pub(crate) fn check_declaration(
    txn: &mut Txn,
    rights: &Rights,
    name: &ServiceName,
    new: &Service,
) -> Result<(), Refusal> {
    if !is_deployer(rights) {
        return Ok(());
    }
    let (state, scope) = (txn.unguarded(), &rights.selector);
    if !is_within(scope, new) {
        return Err(refuse(scope, "apply a service unless its selector has that too"));
    }
    if new.user.is_some() {
        return Err(not_allowed(
            "a deployer's service never runs as root, nor as one of the machine's users; leave `user` out",
        ));
    }
    check_service(txn, rights, name)?;
    for used in new.uses.iter().filter(|used| *used != name && !scope.is_empty()) {
        if !txn.get(used).is_some_and(|record| contains_service(state, scope, used, record)) {
            return Err(refuse(scope, format_args!("be told the nodes of the service {used}")));
        }
    }
    let old =
        state.get::<ServiceRecord>(name).into_iter().flat_map(|old| declarations(state, name, old));
    let shipped: Vec<_> = old.flat_map(Service::artifacts).collect();
    for artifact in new.artifacts().filter(|artifact| !shipped.contains(artifact)) {
        if !txn.get(artifact).is_some_and(|record| has_artifact(rights, record)) {
            return Err(resource::missing::<ArtifactRecord>(artifact));
        }
    }
    Ok(())
}

fn is_within(scope: &Selector, service: &Service) -> bool {
    scope.is_empty() || service.selector.as_ref().is_some_and(|own| own.implies(scope))
}

fn declarations<'a>(
    state: &'a State,
    name: &ServiceName,
    record: &'a ServiceRecord,
) -> impl Iterator<Item = &'a Service> + use<'a> {
    let former = services::history(state, name, record).and_then(|history| history.former.as_ref());
    record.revisions().chain(former).map(|revision| &revision.service)
}
