//! Kubernetes and its nodes, as users see them.

use hearth_model::kubernetes::KubernetesState;
use hearth_model::{NodeId, NodeState, Selector};
use hearth_proto::convert::{duration_to_wire, list_to_wire};
use hearth_proto::v1::{KubernetesCluster, KubernetesNodeStatus};
use jiff::Timestamp;

use super::Reply;
use crate::records::*;
use crate::rules::kubernetes::{has_role, parts, places, report};
use crate::rules::rollout::{self, Rollout};
use crate::rules::{artifacts, scope};
use crate::store::State;

pub(super) fn view(
    state: &State,
    scope: &Selector,
) -> Reply<(Option<KubernetesCluster>, Vec<KubernetesNodeStatus>)> {
    state.require_whole::<KubernetesRecord>(&Only)?;
    let record = state.get::<KubernetesRecord>(&Only);
    let mut obstacles = record.map(|record| places::obstacles(state, record)).unwrap_or_default();
    let view = |(id, node): (&NodeId, &NodeRecord)| {
        let has_remains =
            state.get::<StatusRecord>(id).is_some_and(|status| status.kubernetes.is_some());
        let (mut view, (condition, reason)) =
            match record.filter(|record| parts(state, record, *id, node).next().is_some()) {
                Some(record) => (
                    placed(state, record, *id, node),
                    condition(state, record, *id, node, obstacles.remove(id)),
                ),
                None if has_remains && node.state == NodeState::Up => {
                    (Default::default(), leaving(state, *id))
                }
                None => return None,
            };
        (view.id, view.name) = (id.to_string(), node.name.to_string());
        (view.state, view.reason) = (condition.to_string(), reason.unwrap_or_default());
        Some(view)
    };
    let nodes = state
        .all::<NodeRecord>()
        .filter(|(_, node)| scope::has(scope, node))
        .filter_map(view)
        .collect();
    Ok((record.map(|record| cluster(state, record, scope)), nodes))
}

fn cluster(state: &State, record: &KubernetesRecord, scope: &Selector) -> KubernetesCluster {
    let upgrade = |_| {
        if !scope.is_empty() {
            return record.label();
        }

        format!("{}: {}", record.label(), rollout::describe(state, &Only, record, Timestamp::now()))
    };
    KubernetesCluster {
        artifact: record.bundle.artifact.to_string(),
        version: record.bundle.versions.kubernetes.to_string(),
        networks: Some(record.networks.into()),
        drain_timeout: Some(duration_to_wire(record.drain_timeout)),
        ca: record.keys.authority.certificate().der().into(),
        images: list_to_wire(&record.images),
        upgrade: record.part().map(upgrade).unwrap_or_default(),
    }
}

fn placed(
    state: &State,
    record: &KubernetesRecord,
    id: NodeId,
    node: &NodeRecord,
) -> KubernetesNodeStatus {
    let place = state.get::<KubernetesNodeRecord>(&id);
    let running =
        report(state, record, id).and_then(|report| report.working.into_iter().flatten().last());
    let bundle = record.bundles().find(|bundle| Some(bundle.digest) == running);
    let etcd = [("voter", &record.voters), ("learner", &record.learners)]
        .into_iter()
        .find(|(_, ids)| ids.contains(&id));
    KubernetesNodeStatus {
        kubernetes_name: place.map(|place| place.name.clone()).unwrap_or_default(),
        is_controller: has_role(node, Part::Controller),
        is_worker: has_role(node, Part::Worker),
        address: place.and_then(|place| Some(place.address?.to_string())).unwrap_or_default(),
        pod_cidr: place.map(|place| place.pod_cidr.to_string()).unwrap_or_default(),
        etcd: etcd.map_or("", |(word, _)| word).into(),
        version: bundle.map(|bundle| bundle.versions.kubernetes.to_string()).unwrap_or_default(),
        ..Default::default()
    }
}

/// A node is ready only once its report is of all that it is asked for now.
fn condition(
    state: &State,
    record: &KubernetesRecord,
    id: NodeId,
    node: &NodeRecord,
    obstacle: Option<String>,
) -> (KubernetesState, Option<String>) {
    use KubernetesState::*;
    let Some(report) =
        report(state, record, id).filter(|_| obstacle.is_none() && state.is_present(id))
    else {
        return match obstacle {
            Some(_) => (Failing, obstacle),
            None if !state.is_present(id) => (Unreachable, None),
            None => (Starting, Some("it has not reported on Kubernetes yet; a release from before Kubernetes never does".into())),
        };
    };
    let parts: Vec<_> = parts(state, record, id, node).collect();
    let works =
        |part: &Part| report.working[*part as usize] == Some(record.bundle_for(*part, id).digest);
    let is_missing = |name: &&_| {
        state
            .get::<ArtifactRecord>(name)
            .is_some_and(|image| !report.images.contains(&image.digest))
    };
    let image = record.images.iter().filter(|_| parts.contains(&Part::Worker)).find(is_missing);
    match (report.state, image) {
        (Ready, _) if !parts.iter().all(|part| has_role(node, *part)) => (Leaving, None),
        (Ready, _) if !parts.iter().all(works) => (Starting, None),
        (Ready, _) if parts.contains(&Part::Etcd) && !record.voters.contains(&id) => {
            (Starting, None)
        }
        (Ready, Some(image)) => {
            let fetch =
                || artifacts::failure(state, id, &state.get::<ArtifactRecord>(image)?.digest);
            let cause = fetch()
                .or(report.reason.as_deref())
                .map(|cause| format!(": {cause}"))
                .unwrap_or_default();
            (Starting, Some(format!("it has not imported {image} yet{cause}")))
        }
        (own, _) => (own, report.reason.clone()),
    }
}

fn leaving(state: &State, id: NodeId) -> (KubernetesState, Option<String>) {
    if !state.is_present(id) {
        return (
            KubernetesState::Unreachable,
            Some("it removes Kubernetes when it is back".into()),
        );
    }
    let report = state.get::<StatusRecord>(&id).and_then(|status| status.kubernetes.as_ref());
    (KubernetesState::Leaving, report.and_then(|report| report.reason.clone()))
}
