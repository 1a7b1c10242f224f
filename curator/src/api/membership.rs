//! The roster: a member fetches it, and confirms which generation it has on disk.

use hearth_model::{NodeId, Refusal};
use hearth_proto::convert::list_to_wire;
use hearth_proto::v1::*;

use super::{Call, Reply, serve};
use crate::records::{ClusterRecord, FormatRecord, MemberRecord, NodeRecord, StatusRecord};
use crate::rules::{enrolment, members};
use crate::store::{State, StoreKeys, Txn};

serve! { membership_service_server::MembershipService:
    fetch_roster(FetchRosterRequest) -> FetchRosterResponse;
    confirm_roster(ConfirmRosterRequest) -> ConfirmRosterResponse;
}

async fn fetch_roster(call: Call, _: FetchRosterRequest) -> Reply<FetchRosterResponse> {
    let id = call.who.node()?;
    // The view is linearizable, as it must be: a node erases its data on this answer.
    let in_etcd = call.members.view().await?.etcd;
    let etcd_members = list_to_wire(in_etcd.iter().filter_map(|member| member.node));
    roster(&call.store.cached(), id, &call.store.keys(), etcd_members)
}

fn roster(
    state: &State,
    id: NodeId,
    keys: &StoreKeys,
    etcd_members: Vec<String>,
) -> Reply<FetchRosterResponse> {
    let mut txn = Txn::new(state);
    let node = enrolment::known(&mut txn, id)?;
    // A roster with a member missing from it would be saved in the place of a whole one.
    members::guard(&mut txn)?;
    txn.check_whole()?;
    let (cluster, format) = (state.single::<ClusterRecord>()?, state.single::<FormatRecord>()?);
    let membership = state.get::<MemberRecord>(&id).map(|member| Membership {
        epoch: cluster.epoch,
        since: member.since,
        generation: cluster.roster_generation,
        stage: member.stage.to_string(),
        roster: state
            .all::<MemberRecord>()
            .filter_map(|(other, _)| entry(state, id, *other))
            .collect(),
        store_keys: keys.to_wire(),
        etcd_members,
        format_level: format.level,
    });
    Ok(FetchRosterResponse {
        membership,
        wanted: members::is_wanted(node),
        epoch: cluster.epoch,
        left_roster: node.left_roster.unwrap_or(0),
    })
}

async fn confirm_roster(call: Call, asked: ConfirmRosterRequest) -> Reply<ConfirmRosterResponse> {
    let id = call.who.node()?;
    call.store.transact(|txn| note_confirmation(txn, id, &asked)).await?;
    Ok(ConfirmRosterResponse {})
}

fn note_confirmation(
    txn: &mut Txn,
    id: NodeId,
    said: &ConfirmRosterRequest,
) -> Result<(), Refusal> {
    let cluster = txn.single::<ClusterRecord>()?;
    // What a node says of an earlier membership counts for nothing.
    if let Some(old) = txn.get::<MemberRecord>(&id)
        && (said.epoch, said.since) == (cluster.epoch, old.since)
    {
        let roster_confirmed =
            old.roster_confirmed.max(said.generation.min(cluster.roster_generation));
        let (format_level, rejoin) = (said.format_level, said.rejoin);
        txn.put(&id, &MemberRecord { roster_confirmed, format_level, rejoin, ..old.clone() });
    }
    Ok(())
}

fn entry(state: &State, holder: NodeId, id: NodeId) -> Option<RosterEntry> {
    let key = members::key_held(state, holder, id);
    Some(RosterEntry {
        node_id: id.to_string(),
        name: state.name(&id),
        address: state
            .get::<StatusRecord>(&id)
            .map(|status| status.address.to_string())
            .unwrap_or_default(),
        join_key: state.get::<NodeRecord>(&id)?.join_key.as_bytes().into(),
        cluster_unlock_key: key.map(|key| key.0.expose().into()).unwrap_or_default(),
    })
}
