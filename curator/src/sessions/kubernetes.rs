//! Kubernetes on a node's connection: its order, its report, and what it is told of the other nodes.

use hearth_model::kubernetes::{KubernetesState, may_claim_label};
use hearth_model::{NodeId, one_line};
use hearth_proto::convert::{duration_to_wire, list_to_wire};
use hearth_proto::v1::{self, KubernetesMembers, KubernetesNode, KubernetesOrder};

use crate::records::*;
use crate::rules::kubernetes::{has_role, has_working_etcd, parts, report};
use crate::rules::rotation;
use crate::store::State;

/// More than can be assigned.
const MAX_IMAGES: usize = 128;

pub(super) fn order(state: &State, id: NodeId, node: &NodeRecord) -> Option<KubernetesOrder> {
    let present = state.get::<StatusRecord>(&id).and_then(|status| status.kubernetes.as_ref());
    let Some(record) = state.get::<KubernetesRecord>(&Only) else {
        let has_ended = state.get::<KubernetesEndRecord>(&Only)?.id >= present?.cluster_id;
        return (has_ended && !state.is_damaged::<KubernetesRecord>(&Only))
            .then(KubernetesOrder::default);
    };
    let parts: Vec<_> = parts(state, record, id, node).collect();
    if parts.is_empty() {
        return present.map(|_| KubernetesOrder { cluster_id: record.id, ..Default::default() });
    }
    let place = state.get::<KubernetesNodeRecord>(&id)?;
    let [etcd_bundle, controller_bundle, worker_bundle] = Part::ALL.map(|part| {
        if parts.contains(&part) {
            record.bundle_for(part, id).digest.to_string()
        } else {
            String::new()
        }
    });
    let image = |name| {
        Some((ToString::to_string(name), state.get::<ArtifactRecord>(name)?.digest.to_string()))
    };
    Some(KubernetesOrder {
        cluster_id: record.id,
        name: place.name.clone(),
        pod_cidr: place.pod_cidr.to_string(),
        networks: Some(record.networks.into()),
        drain_timeout: Some(duration_to_wire(record.drain_timeout)),
        members: parts.contains(&Part::Etcd).then(|| KubernetesMembers {
            voters: list_to_wire(&record.voters),
            learners: list_to_wire(&record.learners),
        }),
        is_founder: record.founder == Some(id),
        first_data: record.first_data.iter().filter_map(image).map(|(_, digest)| digest).collect(),
        images: record
            .images
            .iter()
            .filter(|_| parts.contains(&Part::Worker))
            .filter_map(image)
            .collect(),
        is_worker: has_role(node, Part::Worker),
        rotation_step: rotation::order::kubernetes_step(state, id),
        renews_tokens: record.voters.len() > 1
            && parts.contains(&Part::Controller)
            && rotation::order::renews_tokens(state, id),
        etcd_bundle,
        controller_bundle,
        worker_bundle,
    })
}

pub(super) fn parse_report(report: v1::KubernetesReport) -> KubernetesReport {
    KubernetesReport {
        cluster_id: report.cluster_id,
        // A later release may have more states.
        state: report.state.parse().unwrap_or(KubernetesState::Starting),
        reason: Some(one_line(&report.reason)).filter(|reason| !reason.is_empty()),
        wants_etcd_data: report.wants_etcd_data,
        has_pods: report.has_pods,
        rotation_step: report.rotation_step,
        working: [report.etcd_bundle, report.controller_bundle, report.worker_bundle]
            .map(|digest| digest.parse().ok()),
        images: report
            .images
            .iter()
            .take(MAX_IMAGES)
            .filter_map(|digest| digest.parse().ok())
            .collect(),
    }
}

/// A node as the others are told of it, unless it has no part in Kubernetes.
pub(crate) fn describe(
    state: &State,
    record: &KubernetesRecord,
    id: NodeId,
    to_controller: bool,
) -> Option<KubernetesNode> {
    let place = state.get::<KubernetesNodeRecord>(&id)?;
    let node = state.get::<NodeRecord>(&id)?;
    let parts: Vec<_> = parts(state, record, id, node).collect();
    let mut told = KubernetesNode {
        id: id.to_string(),
        name: place.name.clone(),
        is_controller: has_role(node, Part::Controller),
        is_worker: has_role(node, Part::Worker),
        is_suspended: node.suspended,
        pod_cidr: place.pod_cidr.to_string(),
        address: place.address.map(|address| address.to_string()).unwrap_or_default(),
        wireguard_key: place.wireguard_key.clone().map(|key| key.0).unwrap_or_default(),
        has_pods: parts.contains(&Part::Worker),
        ..Default::default()
    };
    if to_controller {
        let flows =
            |(key, _): &(&str, &str)| !node.claimed_labels.contains(*key) || may_claim_label(key);
        told.labels = node
            .labels
            .iter()
            .filter(flows)
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
    }
    if let Some(status) =
        state.get::<StatusRecord>(&id).filter(|_| to_controller && parts.contains(&Part::Etcd))
    {
        (told.endpoint, told.join_key) =
            (status.address.to_string(), node.join_key.as_bytes().into());
        told.has_working_etcd = has_working_etcd(state, record, id);
        told.wants_etcd_data = state.is_present(id)
            && report(state, record, id).is_some_and(|report| report.wants_etcd_data);
    }
    (!parts.is_empty()).then_some(told)
}
