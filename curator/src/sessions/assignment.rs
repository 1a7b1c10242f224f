//! What a node is told: its whole assignment, worked out from the records.

use hearth_model::{NodeId, Refusal, ServiceName};
use hearth_proto::convert::{duration_to_wire, list_to_wire, time_to_wire};
use hearth_proto::v1::{Assignment, UpdateOrder};
use jiff::Timestamp;

use crate::records::*;
use crate::rules::{artifacts, attestation, seals, services, updates};
use crate::store::State;

/// None until the node's presence is in the store: a node that says it runs is listed as healthy.
pub(crate) fn of(state: &State, id: NodeId) -> Result<Option<Assignment>, Refusal> {
    let (cluster, owner) = (state.single::<ClusterRecord>()?, state.single::<OwnerRecord>()?);
    let Some(node) = state.get::<NodeRecord>(&id).filter(|_| state.is_present(id)) else {
        return Ok(None);
    };
    let permit = seals::current_permit(state, id, Timestamp::now());
    let to_run = |(name, record): (&ServiceName, _)| {
        Some((name.to_string(), services::assigned(state, name, record, id, node)?.id))
    };
    // A service whose record is damaged goes on as it is.
    let unreadable = state.damaged_ids::<ServiceRecord>().filter_map(|name| {
        Some((name.to_string(), services::reported(state, id, &name)?.revision_id))
    });
    Ok(Some(Assignment {
        services: state.all::<ServiceRecord>().filter_map(to_run).chain(unreadable).collect(),
        artifacts: (artifacts::assigned(state, id, node).iter())
            .map(|record| (&record.contents()).into())
            .collect(),
        update: updates::in_force(state, id, node).map(|(_, update)| order(state, id, update)),
        generation: cluster.roster_generation,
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
        curators: list_to_wire(state.directory()),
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
