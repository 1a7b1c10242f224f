//! A node as users see it: its record, its own report and its presence, in one.

use hearth_model::{Health, NodeId, NodeState, Selector};
use hearth_proto::convert::{list_to_wire, time_to_wire};
use hearth_proto::v1::Node;
use jiff::Timestamp;

use crate::records::{HostRecord, NodeRecord, OwnerRecord, StatusRecord};
use crate::store::State;

pub(super) fn matching(state: &State, selector: &Selector) -> Vec<Node> {
    state.all::<NodeRecord>().filter_map(|(id, _)| view(state, *id, selector)).collect()
}

/// The node, if it exists and matches.
pub(super) fn view(state: &State, id: NodeId, selector: &Selector) -> Option<Node> {
    let node = state.get::<NodeRecord>(&id).filter(|node| selector.matches(&node.labels))?;
    let status = state.get::<StatusRecord>(&id);
    let health = state.health(id, node);
    let host = state.get::<HostRecord>(&id);
    let recovery_key = &state.single::<OwnerRecord>().ok()?.recovery_key;
    let reason = match (node.state, health) {
        _ if node.suspended => Some("suspended"),
        (NodeState::New, _) => Some("waiting for approval"),
        (NodeState::Standby, _) => Some("approved, and yet to come up"),
        (_, Health::Unreachable) => Some("not connected to any curator"),
        (_, Health::Healthy) => status.and_then(|status| status.reason.as_deref()),
        _ => None,
    };
    let last_seen = match health {
        Health::Healthy => Some(Timestamp::now()),
        // A curator that dies records no goings, and a renewal is a later sign of life.
        _ => status
            .map(|status| status.last_seen)
            .max(node.certificate.map(|validity| validity.issued)),
    };
    Some(Node {
        id: id.to_string(),
        name: node.name.to_string(),
        state: node.state.to_string(),
        suspended: node.suspended,
        health: health.to_string(),
        reason: reason.unwrap_or_default().into(),
        last_seen: last_seen.map(time_to_wire),
        address: status.map(|status| status.address.to_string()).unwrap_or_default(),
        roles: list_to_wire(node.roles.iter().filter(|_| node.state == NodeState::Up)),
        labels: node.labels.clone().into(),
        tpm_usage: node.tpm_usage.to_string(),
        storage: node.storage.to_string(),
        attested: false,
        certificate_expires: node.certificate.map(|validity| time_to_wire(validity.expires)),
        registered: Some(time_to_wire(node.registered)),
        token_id: node.token.as_ref().map(ToString::to_string).unwrap_or_default(),
        join_key: node.join_key.to_string(),
        registration: node.registration.as_ref().map(ToString::to_string).unwrap_or_default(),
        host: host.map(|host| host.name.to_string()).unwrap_or_default(),
        pod_cidrs: list_to_wire(host.into_iter().flat_map(|host| &host.pod_cidrs)),
        envelope_current: status
            .is_some_and(|status| status.recovery_key.as_ref() == Some(recovery_key)),
        claimed_labels: list_to_wire(&node.claimed_labels),
        version: status.and_then(|status| status.version.clone()).unwrap_or_default(),
    })
}
