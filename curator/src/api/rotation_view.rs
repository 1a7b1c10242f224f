//! What `ctl ca status` shows: the stage, and who has yet to follow.

use hearth_model::{NodeId, NodeState, Refusal, Rights, UserRole, short_list};
use hearth_proto::convert::{list_to_wire, time_to_wire};
use hearth_proto::v1::{NodeBehind, Rotation};
use jiff::Timestamp;

use crate::records::*;
use crate::rules::rotation::{self, progress};
use crate::rules::{members, rollout, scope, successions};
use crate::sessions::key_holders;
use crate::store::State;

const NAMED: usize = 100;

pub(super) fn view(state: &State, rights: &Rights) -> Result<(Rotation, Vec<NodeBehind>), Refusal> {
    let record = state.get::<RotationRecord>(&Only);
    let nodes: Vec<_> = progress::participants(state)
        .filter(|id| scope::has_id(state, &rights.selector, *id))
        .collect();
    let sees_all = rights.selector.is_empty();
    let behind: Vec<_> =
        nodes.iter().filter_map(|id| node_behind(state, record, *id, sees_all)).collect();
    let mut rotation = Rotation {
        number: record.map_or(0, |record| record.number),
        stage: record.map_or("none", |record| record.stage.as_str()).into(),
        compromised: record.is_some_and(RotationRecord::is_compromised),
        started: record.map(|record| time_to_wire(record.started)),
        reason: record.filter(|_| sees_all).map(|record| reason(state, record)).unwrap_or_default(),
        ca_pins: list_to_wire(state.single::<AuthorityRecord>()?.bundle.pins()),
        nodes: nodes.len() as u32,
        nodes_behind: behind.len() as u32,
        has_stale_signers: !successions::names_owner(state),
        ..Default::default()
    };
    if rights.role == UserRole::Admin {
        let is_former = |(id, node): &(&NodeId, &NodeRecord)| {
            node.state == NodeState::Up
                && node.left_roster.is_some()
                && state.get::<MemberRecord>(id).is_none()
        };
        let former = state.all::<NodeRecord>().filter(is_former).map(|(id, _)| state.name(id));
        let absent = state
            .all::<MemberRecord>()
            .filter(|(id, _)| !state.is_present(**id))
            .map(|(id, _)| state.name(id));
        let exposed = state
            .all::<RegistrationRecord>()
            .filter(|(_, one)| one.key.is_some() && rotation::is_exposed(state, one));
        (rotation.former_members, rotation.absent_members) =
            (former.take(NAMED).collect(), absent.collect());
        rotation.exposed_registrations =
            exposed.take(NAMED).map(|(name, _)| name.to_string()).collect();
    }
    Ok((rotation, behind))
}

/// `names_others` is for a user who sees every node.
fn node_behind(
    state: &State,
    rotation: Option<&RotationRecord>,
    id: NodeId,
    names_others: bool,
) -> Option<NodeBehind> {
    let status = state.get::<StatusRecord>(&id);
    let (kind, reason) = match rotation
        .and_then(|rotation| progress::remaining(state, rotation, id))
    {
        _ if progress::is_too_old(state, id) => ("too-old", format!("it {}", progress::TOO_OLD)),
        Some(_) if !state.is_present(id) => ("away", "it follows by itself when it is back".into()),
        Some(work) => match status.and_then(|status| status.reason.as_ref()) {
            Some(problem) => ("following", format!("it {work}: {problem}")),
            None => ("following", format!("it {work}")),
        },
        None if status?.trust.as_ref()?.keeps_old_key => {
            let holders = key_holders::behind(state, id);
            let holders = if names_others && !holders.is_empty() {
                members::names(state, holders)
            } else {
                "another node".into()
            };
            (
                "keeps-old-key",
                format!("its old unlock key still opens it, until {holders} has the new one"),
            )
        }
        None => return None,
    };
    Some(NodeBehind { id: id.to_string(), name: state.name(&id), state: kind.into(), reason })
}

fn reason(state: &State, record: &RotationRecord) -> String {
    let old = progress::participants(state)
        .filter(|id| !record.leaves_old_nodes() && progress::is_too_old(state, *id));
    let old: Vec<_> = old.map(|id| state.name(&id)).collect();
    match rotation::finished_stage(state) {
        _ if record.stage == RotationStage::Complete => String::new(),
        None if !old.is_empty() => {
            format!("waiting for {}, which {}", short_list(old.iter(), 5), progress::TOO_OLD)
        }
        None => rollout::describe(state, &Only, record, Timestamp::now()),
        Some(_) if rotation::waits_for_pods(state) => {
            "waiting for the pods to read their new tokens".into()
        }
        Some(_) if record.stage == RotationStage::Retiring => {
            "encrypting the records with the new store key".into()
        }
        Some(_) => "beginning the next stage".into(),
    }
}
