//! A caller who changes labels needs the right to every effect of the change. Labels choose a node's attestation
//! policies and its services, and only admins manage those.

use hearth_model::service::{Fact, Service};
use hearth_model::{Labels, NodeId, Refusal, UserRole};

use super::{not_allowed, offline, policy};
use crate::records::{ClusterRecord, NodeRecord, Only, PolicyRecord, ServiceRecord};
use crate::store::{State, Txn};

/// Checks that a user may make `new` the labels that are granted to a node.
pub(super) fn check_labels(
    txn: &mut Txn,
    id: NodeId,
    node: &NodeRecord,
    new: &Labels,
    by: UserRole,
) -> Result<(), Refusal> {
    if by == UserRole::Admin {
        return Ok(());
    }
    let (state, old) = (txn.unguarded(), node.granted_labels());
    let effect = if policy::is_member(txn, id) {
        policy_change(state, &old, new).or_else(|| service_change(state, node, &old, new))
    } else {
        worker_policy_change(state, &old, new).or_else(|| offline_change(state, &old, new))
    };
    effect.map_or(Ok(()), |effect| Err(refuse(node.name.as_str(), &effect, by)))
}

/// Likewise for the labels that a worker's Host has yet to give it.
pub(super) fn check_host_labels(
    state: &State,
    name: &str,
    old: &Labels,
    new: &Labels,
    by: UserRole,
) -> Result<(), Refusal> {
    let effect = (by < UserRole::Admin)
        .then(|| worker_policy_change(state, old, new).or_else(|| offline_change(state, old, new)))
        .flatten();
    effect.map_or(Ok(()), |effect| Err(refuse(name, &effect, by)))
}

/// A worker with no policy passes in any boot state. Its first policy can at worst lock it out, and an
/// operator may suspend it anyway. A second policy is another way to pass.
fn worker_policy_change(state: &State, old: &Labels, new: &Labels) -> Option<String> {
    let has_policy = state.all::<PolicyRecord>().any(|(_, policy)| policy.selector.matches(old))
        || state.damaged_ids::<PolicyRecord>().next().is_some();
    policy_change(state, old, new).filter(|_| has_policy)
}

fn policy_change(state: &State, old: &Labels, new: &Labels) -> Option<String> {
    if let Some(name) = state.damaged_ids::<PolicyRecord>().next().filter(|_| old != new) {
        return Some(format!("perhaps change whether the damaged policy {name} is for it"));
    }
    state.all::<PolicyRecord>().find_map(|(name, policy)| {
        match (policy.selector.matches(old), policy.selector.matches(new)) {
            (true, false) => Some(format!("take it out of the attestation policy {name}")),
            (false, true) => Some(format!("put it under the attestation policy {name}")),
            _ => None,
        }
    })
}

/// The policy decides who can open the node, and the site decides whose keys it gets.
fn offline_change(state: &State, old: &Labels, new: &Labels) -> Option<String> {
    let label = &state.get::<ClusterRecord>(&Only)?.config.site_label;
    let [before, after] =
        [old, new].map(|labels| Some((offline::policy_for(state, labels)?.0, labels.get(label))));
    let (name, _) = after.or(before).filter(|_| before != after)?;
    Some(format!("change its place under the offline policy {name}"))
}

/// Every revision counts, since a rollout may yet bring it to the node or take it away.
fn service_change(state: &State, node: &NodeRecord, old: &Labels, new: &Labels) -> Option<String> {
    state.all::<ServiceRecord>().find_map(|(name, record)| {
        record.revisions().find_map(|revision| {
            let selects = |labels| revision.service.selects(&node.roles, labels);
            let verb = match (selects(old), selects(new)) {
                (false, true) => "start",
                (true, false) => "stop",
                (true, true) if old != new && runs_with_labels(&revision.service) => "restart",
                (true, true)
                    if revision.service.overrides_for(old)
                        != revision.service.overrides_for(new) =>
                {
                    "restart"
                }
                _ => return None,
            };
            Some(format!("{verb} the service {name} on a consensus member"))
        })
    })
}

pub(super) fn runs_with_labels(service: &Service) -> bool {
    let reference = format!("$({})", Fact::NodeLabels);
    let more = service.overrides.iter().flat_map(|one| one.environment.values());
    service
        .command
        .iter()
        .chain(service.environment.values())
        .chain(more)
        .any(|text| text.contains(&reference))
}

fn refuse(name: &str, effect: &str, by: UserRole) -> Refusal {
    not_allowed(format!(
        "this change of the labels of {name} would {effect}, so it needs the role admin, and the caller has the role {by}"
    ))
}
