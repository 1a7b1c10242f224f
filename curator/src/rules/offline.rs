//! Offline policies: which workers may boot while no curator answers, and which of them hold each other's keys.

use hearth_model::{
    AttestationMode, Invalid, Labels, NodeId, NodeState, PolicyName, Reason, Refusal, UserRole,
    format_duration,
};
use jiff::Timestamp;

use super::attestation::Requirements;
use super::resource::{Change, Diff, Request, Resource};
use super::{seals, services};
use crate::records::*;
use crate::store::{State, Txn};

const MAX_POLICIES: usize = 64;
/// In a larger site, a node's neighbours are this many on each side of it, in a ring of the nodes' ids.
const NEIGHBOURS_EACH_WAY: usize = 4;

impl Resource for OfflineRecord {
    type Name = PolicyName;
    type Spec = Self;
    const NOUN: &str = "offline policy";
    const COMMAND: &str = "ctl offline";

    fn id(name: &PolicyName, _: &Self) -> PolicyName {
        name.clone()
    }

    fn id_by_name(_: &State, name: &PolicyName) -> Option<PolicyName> {
        Some(name.clone())
    }

    fn validate(txn: &mut Txn, policy: &Self, _: UserRole) -> Result<(), Refusal> {
        if !hearth_model::OFFLINE_LIMITS.contains(&policy.limit) {
            return Err(Invalid::new("--for is from 10s to 365d").into());
        }
        services::require_level(txn.unguarded(), 1)
    }

    fn matches(&self, policy: &Self) -> bool {
        self == policy
    }

    fn change(
        txn: &mut Txn,
        _: &PolicyName,
        policy: &Self,
        diff: Diff<Self>,
        _: Request,
    ) -> Result<Change<Self>, Refusal> {
        if matches!(diff, Diff::New) && txn.unguarded().all::<Self>().len() >= MAX_POLICIES {
            let message =
                format!("a cluster has at most {MAX_POLICIES} offline policies; remove one");
            return Err(Refusal::new(Reason::LimitReached, message));
        }
        let way = if policy.alone { "alone" } else { "with neighbours" };
        let description = format!(
            "{way}, for {}; selector: [{}]",
            format_duration(policy.limit),
            policy.selector
        );
        Ok(Change::Write(policy.clone(), description))
    }
}

/// The policy that counts for these granted labels: of those that match, the one that allows the most.
pub(crate) fn policy_for<'a>(
    state: &'a State,
    labels: &Labels,
) -> Option<(&'a PolicyName, &'a OfflineRecord)> {
    let matching =
        state.all::<OfflineRecord>().filter(|(_, policy)| policy.selector.matches(labels));
    matching.max_by_key(|(_, policy)| (policy.alone, policy.limit))
}

pub(crate) fn is_selected(state: &State, id: NodeId) -> bool {
    state
        .get::<NodeRecord>(&id)
        .is_some_and(|node| policy_for(state, &node.granted_labels()).is_some())
}

/// The node's policy, unless something keeps the node from using it.
pub(crate) fn grant<'a>(
    state: &'a State,
    id: NodeId,
    node: &NodeRecord,
) -> Option<&'a OfflineRecord> {
    let (_, policy) = policy_for(state, &node.granted_labels())?;
    obstacle(state, id, node, policy).is_none().then_some(policy)
}

/// Why a node that a policy selects gets no grant.
pub(crate) fn obstacle(
    state: &State,
    id: NodeId,
    node: &NodeRecord,
    policy: &OfflineRecord,
) -> Option<String> {
    let (Some(status), Ok(requirements)) =
        (state.get::<StatusRecord>(&id), Requirements::of(state))
    else {
        return Some("its status is not known".into());
    };
    // No curator sees an offline boot, so the seal alone must catch all that a policy would.
    let labels = node.granted_labels();
    let unsealed = (requirements.policies.iter())
        .filter(|(_, policy)| {
            requirements.config.attestation == AttestationMode::Enforce
                && policy.selector.matches(&labels)
        })
        .flat_map(|(_, policy)| policy.pcrs.indices())
        .find(|index| !status.sealed_pcrs.0.contains_key(index));
    Some(if node.state != NodeState::Up || node.suspended {
        "it is suspended, or not up".into()
    } else if state.get::<MemberRecord>(&id).is_some() {
        "it is a member, and only members hold its key".into()
    } else if status.service_level == 0 {
        "its release cannot; update it".into()
    } else if let Some(fault) = requirements.lockout(state, &id, node) {
        format!("it is not attested: {fault}")
    } else if let Some(index) = unsealed {
        format!(
            "attestation checks PCR {index}, and it is not sealed to that; add it to the cluster's pcrs"
        )
    } else if status.permit != 0 || seals::current_permit(state, id, Timestamp::now()).is_some() {
        "it has a permit to reseal".into()
    } else if !policy.alone && site(state, node).is_none() {
        format!("it has no site; give it the label {}", requirements.config.site_label)
    } else {
        return None;
    })
}

/// A label that the node gave itself does not count, since it would get the site's keys.
pub(crate) fn site<'a>(state: &State, node: &'a NodeRecord) -> Option<&'a str> {
    let label = &state.get::<ClusterRecord>(&Only)?.config.site_label;
    node.labels.get(label).filter(|_| !node.claimed_labels.contains(label))
}

/// `site` has the nodes with grants, in the order of their ids. A node is its neighbours' neighbour.
pub(crate) fn neighbours(site: &[NodeId], id: NodeId) -> Vec<NodeId> {
    let Ok(own) = site.binary_search(&id) else { return Vec::new() };
    let steps = (1..=NEIGHBOURS_EACH_WAY).flat_map(|step| [step, site.len() - step % site.len()]);
    let mut near: Vec<_> =
        steps.map(|step| site[(own + step) % site.len()]).filter(|other| *other != id).collect();
    near.sort();
    near.dedup();
    near
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_mutual_and_at_most_eight() {
        for size in 1..=20 {
            let mut site: Vec<_> =
                (0..size).map(|number| NodeId::from_bytes([number; 16])).collect();
            site.sort();
            for id in &site {
                let near = neighbours(&site, *id);
                assert_eq!(near.len(), usize::from(size - 1).min(8));
                assert!(near.iter().all(|other| neighbours(&site, *other).contains(id)));
            }
        }
    }
}
