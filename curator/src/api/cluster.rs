//! The calls about the whole cluster: its identity, its members' health and its settings.

use hearth_model::{Health, Selector};
use hearth_proto::convert::{bundle_to_wire, list_to_wire, time_to_wire};
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Reply, serve};
use crate::audit::Target;
use crate::records::*;
use crate::rules::plan::{self, View};
use crate::rules::{scope, settings, successions};
use crate::store::{State, Txn};

serve! { cluster_service_server::ClusterService:
    get_info(GetInfoRequest) -> GetInfoResponse;
    get_status(GetStatusRequest) -> GetStatusResponse;
    get_config(GetConfigRequest) -> GetConfigResponse;
    configure(ConfigureRequest) -> ConfigureResponse;
}

async fn get_info(call: Call, _: GetInfoRequest) -> Reply<GetInfoResponse> {
    let state = call.store.cached();
    let cluster = state.single::<ClusterRecord>()?;
    let ClusterConfig { domain, tpm, pcrs, storage, .. } = (&cluster.config).into();
    Ok(GetInfoResponse {
        cluster_id: cluster.id.to_string(),
        epoch: cluster.epoch,
        ca_bundle: bundle_to_wire(&state.single::<AuthorityRecord>()?.bundle),
        succession: successions::last(&state).map(|last| last.to_json()).unwrap_or_default(),
        time: Some(time_to_wire(Timestamp::now())),
        domain,
        tpm,
        pcrs,
        storage,
    })
}

async fn get_status(call: Call, _: GetStatusRequest) -> Reply<GetStatusResponse> {
    let (user, rights) = (call.who.user()?.0, call.who.rights()?);
    let scope = &rights.selector;
    let (view, log_problem) = (call.members.view().await?, call.logs.problem());
    let state = call.store.cached();
    let cluster = state.single::<ClusterRecord>()?;
    let healthy = state.all::<NodeRecord>().filter(|(id, node)| {
        state.health(**id, node) == Health::Healthy && scope::has(scope, node)
    });
    let pending = plan::next(&state, &view).map(|(_, words)| words);
    let remote = RemoteBackupRecord::current(&state).filter(|_| scope.is_empty());
    Ok(GetStatusResponse {
        remote_backup: remote.and_then(|last| last.taken).map(time_to_wire),
        remote_backup_problem: remote.and_then(|last| last.problem.clone()).unwrap_or_default(),
        log_problem: log_problem.filter(|_| scope.is_empty()).unwrap_or_default(),
        cluster_id: cluster.id.to_string(),
        domain: cluster.config.domain.to_string(),
        epoch: cluster.epoch,
        ca_pins: list_to_wire(state.single::<AuthorityRecord>()?.bundle.pins()),
        endpoints: list_to_wire(state.endpoints()?),
        user: user.to_string(),
        user_role: rights.role_name().into(),
        user_selector: scope.to_string(),
        healthy_nodes: healthy.count().try_into().unwrap_or(u32::MAX),
        settled: pending.is_none(),
        pending: pending.filter(|_| scope.is_empty()).unwrap_or_default(),
        format_level: state.single::<FormatRecord>()?.level,
        last_backup: state.get::<LastBackupRecord>(&Only).map(|last| time_to_wire(last.taken)),
        members: members(&state, &view, scope),
        damaged_records: if scope.is_empty() { state.damaged_paths() } else { Vec::new() },
        roster_generation: cluster.roster_generation,
        succession_version: successions::last(&state).map_or(0, |last| last.version()),
    })
}

async fn get_config(call: Call, _: GetConfigRequest) -> Reply<GetConfigResponse> {
    let read = |txn: &mut Txn| {
        Ok(GetConfigResponse { config: Some((&txn.single::<ClusterRecord>()?.config).into()) })
    };
    call.store.transact(read).await
}

async fn configure(call: Call, asked: ConfigureRequest) -> Reply<ConfigureResponse> {
    let id = call.store.cached().single::<ClusterRecord>()?.id;
    let configure = |txn: &mut Txn| settings::change(txn, &asked.settings, asked.force);
    let (changed, config) = call.audited(Target::new(id), configure).await?;
    Ok(ConfigureResponse { changed, config: Some((&config).into()) })
}

fn members(state: &State, view: &View, scope: &Selector) -> Vec<Member> {
    let members = state
        .all::<MemberRecord>()
        .filter(|(id, _)| scope::has_id(state, scope, **id))
        .map(|(id, member)| {
            let in_etcd = view.etcd.iter().find(|member| member.node == Some(*id));
            let is_serving =
                state.get::<PresenceRecord>(&PresenceId { node: *id, curator: *id }).is_some();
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
    members
}
