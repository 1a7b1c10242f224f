use hearth_model::{NodeId, Refusal};
use hearth_proto::convert::list_to_wire;
use hearth_proto::v1::membership_service_server::MembershipService;
use hearth_proto::v1::*;
use tonic::Request;

use super::{Handlers, Reply, reply};
use crate::gate::Authorized;
use crate::records::{ClusterRecord, FormatRecord, MemberRecord, NodeRecord, StatusRecord};
use crate::rules::{enrolment, members};
use crate::store::{State, Txn};

#[tonic::async_trait]
impl MembershipService for Handlers {
    async fn fetch_roster(
        &self,
        request: Request<FetchRosterRequest>,
    ) -> Reply<FetchRosterResponse> {
        reply(async {
            let id = Authorized::of(&request)?.node()?;
            // The view is linearizable, as it must be: a node erases its data on this answer.
            let in_etcd = self.0.view().await?.etcd;
            let state = self.store().cached();
            let mut txn = Txn::new(&state);
            let node = enrolment::known(&mut txn, id)?;
            // A roster with a member missing from it would be saved in the place of a whole one.
            members::guard(&mut txn)?;
            txn.check_whole()?;
            let (cluster, format) =
                (state.single::<ClusterRecord>()?, state.single::<FormatRecord>()?);
            let membership = state.get::<MemberRecord>(&id).map(|member| Membership {
                epoch: cluster.epoch,
                since: member.since,
                generation: cluster.roster_generation,
                stage: member.stage.to_string(),
                roster: state
                    .all::<MemberRecord>()
                    .filter_map(|(other, _)| entry(&state, id, *other))
                    .collect(),
                store_keys: self.store().keys().to_wire(),
                etcd_members: list_to_wire(in_etcd.iter().filter_map(|member| member.node)),
                format_level: format.level,
            });
            Ok(FetchRosterResponse {
                membership,
                wanted: members::is_wanted(node),
                epoch: cluster.epoch,
                left_roster: node.left_roster.unwrap_or(0),
            })
        })
        .await
    }

    async fn confirm_roster(
        &self,
        request: Request<ConfirmRosterRequest>,
    ) -> Reply<ConfirmRosterResponse> {
        let confirm = |txn: &mut Txn| -> Result<_, Refusal> {
            let (id, said) = (Authorized::of(&request)?.node()?, request.get_ref());
            let cluster = txn.single::<ClusterRecord>()?;
            // What it says of an earlier spell as a member counts for nothing.
            if let Some(member) = txn.get::<MemberRecord>(&id)
                && (said.epoch, said.since) == (cluster.epoch, member.since)
            {
                let roster_confirmed =
                    member.roster_confirmed.max(said.generation.min(cluster.roster_generation));
                txn.put(
                    &id,
                    &MemberRecord {
                        roster_confirmed,
                        format_level: said.format_level,
                        rejoin: said.rejoin,
                        ..member.clone()
                    },
                );
            }
            Ok(ConfirmRosterResponse {})
        };
        reply(self.store().transact(confirm)).await
    }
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
