//! What a node is told: its whole assignment, worked out from the records.

use std::collections::BTreeSet;

use hearth_model::{Labels, NodeId, NodeState, Refusal, Role, ServiceName};
use hearth_proto::convert::{duration_to_wire, list_to_wire, time_to_wire};
use hearth_proto::v1::{Assignment, UpdateOrder};
use jiff::Timestamp;

use super::peers::PeerLists;
use super::spread;
use crate::records::*;
use crate::rules::{artifacts, attestation, links, rotation, seals, services, updates};
use crate::store::State;

/// The services that select one node, in any revision. It is kept so that a change looks at no other service.
#[derive(Default)]
pub(crate) struct Candidates {
    names: BTreeSet<ServiceName>,
    /// The node's roles and granted labels, and whether it may run anything, when the names were found.
    node: Option<(BTreeSet<Role>, Labels, bool)>,
    /// Of the store, at the last look.
    revision: i64,
}

impl Candidates {
    fn refresh(&mut self, state: &State, node: &NodeRecord) {
        let facts = Some((
            node.roles.clone(),
            node.granted_labels().into_owned(),
            node.state == NodeState::Up && !node.suspended,
        ));
        let since =
            if std::mem::replace(&mut self.node, facts) == self.node { self.revision } else { 0 };
        for name in state.services_since(since) {
            let selects =
                |record: &ServiceRecord| record.revisions().any(|one| services::selects(one, node));
            match state.get(name).is_some_and(selects) {
                true => _ = self.names.insert(name.clone()),
                false => _ = self.names.remove(name),
            }
        }
        self.names.retain(|name| state.get::<ServiceRecord>(name).is_some());
        self.revision = state.revision;
    }
}

/// None until the node's presence is in the store: a node that says it runs is listed as healthy.
pub(crate) fn of(
    state: &State,
    id: NodeId,
    candidates: &mut Candidates,
    lists: &PeerLists,
) -> Result<Option<Assignment>, Refusal> {
    let (cluster, owner) = (state.single::<ClusterRecord>()?, state.single::<OwnerRecord>()?);
    let Some(node) = state.get::<NodeRecord>(&id).filter(|_| state.is_present(id)) else {
        return Ok(None);
    };
    let permit = seals::current_permit(state, id, Timestamp::now());
    candidates.refresh(state, node);
    let to_run = |name: &ServiceName| {
        Some((name.to_string(), services::assigned(state, name, state.get(name)?, id, node)?))
    };
    let to_run: Vec<_> = candidates.names.iter().filter_map(to_run).collect();
    let variants = to_run
        .iter()
        .map(|(name, revision)| (name.clone(), services::variant(state, revision, node)));
    let users = to_run.iter().filter(|(_, revision)| !revision.service.uses.is_empty());
    let authority = state.get::<ServiceAuthorityRecord>(&Only).filter(|_| !to_run.is_empty());
    // A service whose record is damaged goes on as it is.
    let unreadable = state.damaged_ids::<ServiceRecord>().filter_map(|name| {
        Some((name.to_string(), services::reported(state, id, &name)?.revision_id))
    });
    let link = links::limits(state, id);
    let (curators, return_within) = spread::directory(state, id, &link);
    Ok(Some(Assignment {
        services: to_run
            .iter()
            .map(|(name, revision)| (name.clone(), revision.id))
            .chain(unreadable)
            .collect(),
        service_variants: variants.filter(|(_, variant)| *variant != 0).collect(),
        peer_versions: users
            .map(|(name, revision)| {
                (name.clone(), lists.version(state, id, &revision.service.uses))
            })
            .collect(),
        p256_ca: authority
            .map_or(Vec::new(), |authority| authority.signer.certificate().der().into()),
        offline_version: lists.offline_version(id),
        artifacts: (artifacts::assigned(
            state,
            id,
            node,
            to_run.iter().map(|(_, revision)| *revision),
        )
        .iter())
        .map(|record| (&record.contents()).into())
        .collect(),
        update: updates::in_force(state, id, node).map(|(_, update)| order(state, id, update)),
        kubernetes: super::kubernetes::order(state, id, node),
        trust: Some(rotation::order::of(state, id, !to_run.is_empty())),
        generation: cluster.roster_generation,
        sends_logs: !cluster.config.remote.log_url.is_empty(),
        pod_cidrs: list_to_wire(
            state.get::<HostRecord>(&id).iter().flat_map(|host| &host.pod_cidrs),
        ),
        epoch: cluster.epoch,
        revision: state.revision,
        name: node.name.to_string(),
        power: node.power.map(|order| order.action.to_string()).unwrap_or_default(),
        power_instance: node.power.map_or(0, |order| order.instance),
        roles: list_to_wire(&node.roles),
        labels: node.labels.clone().into(),
        curators: list_to_wire(curators),
        return_within: return_within.map(duration_to_wire),
        heartbeat: link.heartbeat.map(duration_to_wire),
        recovery_key: owner.recovery_key.to_string(),
        pcrs: cluster.config.pcrs.iter().map(u32::from).collect(),
        permit: permit.map_or(0, |permit| permit.id),
        permit_expires: permit.map(|permit| time_to_wire(permit.expires)),
        attest: attestation::reason_to_recheck(state, id, node)?,
        roster_generation: state.get::<MemberRecord>(&id).map_or(0, |_| cluster.roster_generation),
        certificate_lifetime: Some(duration_to_wire(cluster.config.certificate_lifetime)),
    }))
}

fn order(state: &State, id: NodeId, update: &UpdateRecord) -> UpdateOrder {
    UpdateOrder {
        id: update.id,
        attempt: update.attempt,
        digest: update.digest.to_string(),
        may_try: update.is_turn_of(state, id),
        window: update.spec.window.as_ref().map(ToString::to_string).unwrap_or_default(),
        healthy_after: Some(duration_to_wire(update.spec.healthy_after)),
        fall_back_after: Some(duration_to_wire(update.spec.fall_back_after)),
    }
}
