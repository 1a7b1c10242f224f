use hearth_model::{Health, Refusal};
use hearth_proto::convert::{bundle_to_wire, list_to_wire, time_to_wire};
use hearth_proto::v1::cluster_service_server::ClusterService;
use hearth_proto::v1::*;
use jiff::Timestamp;
use tonic::Request;

use super::{Handlers, Reply, reply};
use crate::records::{
    Attendance, AuthorityRecord, ClusterRecord, MemberRecord, NodeRecord, Only, PresenceRecord,
};
use crate::store::Txn;

#[tonic::async_trait]
impl ClusterService for Handlers {
    async fn get_info(&self, _: Request<GetInfoRequest>) -> Reply<GetInfoResponse> {
        reply(async {
            let state = self.store().cached();
            let cluster = state.single::<ClusterRecord>()?;
            let ClusterConfig { domain, tpm, pcrs, storage, .. } = (&cluster.config).into();
            Ok(GetInfoResponse {
                cluster_id: cluster.id.to_string(),
                epoch: cluster.epoch,
                ca_bundle: bundle_to_wire(&state.single::<AuthorityRecord>()?.bundle),
                time: Some(time_to_wire(Timestamp::now())),
                domain,
                tpm,
                pcrs,
                storage,
            })
        })
        .await
    }

    async fn get_status(&self, _: Request<GetStatusRequest>) -> Reply<GetStatusResponse> {
        reply(async {
            let (in_etcd, ()) =
                tokio::try_join!(self.store().etcd().members(), self.store().sync())?;
            let state = self.store().cached();
            let cluster = state.single::<ClusterRecord>()?;
            let members = state.all::<MemberRecord>().map(|(id, _)| {
                let in_etcd = in_etcd.iter().find(|member| member.name == id.as_str());
                Member {
                    node_id: id.to_string(),
                    name: state
                        .get::<NodeRecord>(id)
                        .map(|node| node.name.to_string())
                        .unwrap_or_default(),
                    voter: in_etcd.is_some_and(|member| member.voter),
                    leader: in_etcd.is_some_and(|member| member.leader),
                    healthy: state
                        .get::<PresenceRecord>(&Attendance { node: *id, curator: *id })
                        .is_some(),
                }
            });
            let members: Vec<_> = members.collect();
            let confirmed = state
                .all::<MemberRecord>()
                .all(|(_, member)| member.roster_confirmed == cluster.roster_generation);
            let healthy = (state.all::<NodeRecord>())
                .filter(|(id, node)| state.health(**id, node) == Health::Healthy);
            Ok(GetStatusResponse {
                cluster_id: cluster.id.to_string(),
                domain: cluster.config.domain.to_string(),
                epoch: cluster.epoch,
                ca_pins: list_to_wire(state.single::<AuthorityRecord>()?.bundle.pins()),
                endpoints: match cluster.config.endpoints.as_slice() {
                    [] => list_to_wire(state.member_addresses()),
                    configured => list_to_wire(configured),
                },
                healthy_nodes: healthy.count().try_into().unwrap_or(u32::MAX),
                settled: confirmed
                    && in_etcd.len() == members.len()
                    && members.iter().all(|member| member.voter),
                members,
            })
        })
        .await
    }

    async fn get_config(&self, _: Request<GetConfigRequest>) -> Reply<GetConfigResponse> {
        let read = |txn: &mut Txn| {
            Ok(GetConfigResponse { config: Some((&txn.single::<ClusterRecord>()?.config).into()) })
        };
        reply(self.store().transact(read)).await
    }

    async fn configure(&self, request: Request<ConfigureRequest>) -> Reply<ConfigureResponse> {
        let configure = |txn: &mut Txn| -> Result<_, Refusal> {
            let old = txn.single::<ClusterRecord>()?;
            let mut new = old.clone();
            request
                .get_ref()
                .settings
                .iter()
                .try_for_each(|(key, value)| new.config.set(key, value))?;
            old.config.check_change(&new.config)?;
            Ok(ConfigureResponse {
                changed: txn.put(&Only, &new),
                config: Some((&new.config).into()),
            })
        };
        reply(self.store().transact(configure)).await
    }
}
