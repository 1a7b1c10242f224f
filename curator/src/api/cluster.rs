use hearth_model::{Health, Refusal};
use hearth_proto::convert::{bundle_to_wire, list_to_wire, time_to_wire};
use hearth_proto::v1::cluster_service_server::ClusterService;
use hearth_proto::v1::*;
use jiff::Timestamp;
use tonic::Request;

use super::{Handlers, Reply, reply};
use crate::audit::Target;
use crate::gate::Authorized;
use crate::records::*;
use crate::rules::attestation::Standard;
use crate::rules::plan;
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

    async fn get_status(&self, request: Request<GetStatusRequest>) -> Reply<GetStatusResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let (user, role) = who.user()?;
            let (view, damaged_records) = (self.0.view().await?, self.0.damaged_records());
            let state = self.store().cached();
            let cluster = state.single::<ClusterRecord>()?;
            let members = state.all::<MemberRecord>().map(|(id, member)| {
                let in_etcd = view.etcd.iter().find(|member| member.node == Some(*id));
                let is_serving =
                    state.get::<PresenceRecord>(&Attendance { node: *id, curator: *id }).is_some();
                Member {
                    node_id: id.to_string(),
                    name: state.name(id),
                    voter: in_etcd.is_some_and(|member| member.voter),
                    leader: in_etcd.is_some_and(|member| member.leader),
                    healthy: is_serving && view.alive.contains(id),
                    stage: member.stage.to_string(),
                    address: state
                        .get::<StatusRecord>(id)
                        .map(|status| status.address.to_string())
                        .unwrap_or_default(),
                }
            });
            let mut members: Vec<_> = members.collect();
            members.sort_by(|one, other| one.name.cmp(&other.name));
            let healthy = state
                .all::<NodeRecord>()
                .filter(|(id, node)| state.health(**id, node) == Health::Healthy);
            let pending = plan::next(&state, &view).map(|(_, words)| words);
            Ok(GetStatusResponse {
                cluster_id: cluster.id.to_string(),
                domain: cluster.config.domain.to_string(),
                epoch: cluster.epoch,
                ca_pins: list_to_wire(state.single::<AuthorityRecord>()?.bundle.pins()),
                endpoints: list_to_wire(state.endpoints()?),
                user: user.to_string(),
                user_role: role.to_string(),
                healthy_nodes: healthy.count().try_into().unwrap_or(u32::MAX),
                settled: pending.is_none(),
                pending: pending.unwrap_or_default(),
                format_level: state.single::<FormatRecord>()?.level,
                last_backup: state
                    .get::<LastBackupRecord>(&Only)
                    .map(|last| time_to_wire(last.taken)),
                members,
                damaged_records,
                roster_generation: cluster.roster_generation,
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
            if !request.get_ref().force {
                Standard { config: &new.config, ..Standard::of(txn.unguarded())? }
                    .check_lockouts(txn.unguarded())?;
            }
            let settings: Vec<_> = request
                .get_ref()
                .settings
                .iter()
                .map(|(key, value)| format!("{key}={value}"))
                .collect();
            txn.describe(settings.join(" "));
            Ok(ConfigureResponse {
                changed: txn.put(&Only, &new),
                config: Some((&new.config).into()),
            })
        };
        reply(async {
            let id = self.store().cached().single::<ClusterRecord>()?.id;
            self.audited(&Authorized::of(&request)?, Target::new(id), configure).await
        })
        .await
    }
}
