//! The calls for services. Users declare and list services, and a node fetches the services that it must run.

use hearth_model::{Health, NodeId, NodeState, ServiceName, service};
use hearth_pki::{Subject, Validity};
use hearth_proto::convert::{list_to_wire, time_to_wire};
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::records::{ClusterRecord, NodeRecord, ServiceRecord};
use crate::rules::certificates::Grant;
use crate::rules::{resource, rollout, services};
use crate::store::{State, Txn};

/// With the longest names and errors, and the longest command, this many fit a message of 4 MiB.
const PLACEMENTS_PER_MESSAGE: usize = 1024;

serve! { service_service_server::ServiceService:
    apply_service(ApplyServiceRequest) -> ApplyServiceResponse;
    list_services(ListServicesRequest) -> ListServicesResponse as ListServicesStream;
    delete_service(DeleteServiceRequest) -> DeleteServiceResponse;
    fetch_service(FetchServiceRequest) -> FetchServiceResponse;
    certify_service(CertifyServiceRequest) -> CertifyServiceResponse;
}

async fn apply_service(call: Call, asked: ApplyServiceRequest) -> Reply<ApplyServiceResponse> {
    let name = asked.name.parse()?;
    let service = service::Service::try_from(asked.spec.unwrap_or_default())?;
    let applied = call.apply::<ServiceRecord>(&name, &service, false).await?;
    let (state, newest) = (call.store.cached(), &applied.record.newest);
    let nodes = state.all::<NodeRecord>().filter(|(_, node)| services::selects(newest, node));
    let nodes = nodes.count().try_into().unwrap_or(u32::MAX);
    let (revision, revision_id) = (newest.number, newest.id);
    Ok(ApplyServiceResponse { changed: applied.changed, revision, revision_id, nodes })
}

async fn list_services(
    call: Call,
    asked: ListServicesRequest,
) -> StreamReply<ListServicesResponse> {
    let state = call.store.cached();
    if !asked.name.is_empty() {
        let (name, by) = (asked.name.parse()?, call.who.role()?);
        resource::get::<ServiceRecord>(&mut Txn::new(&state), &name, by)?;
    }
    let parts: Vec<_> = resource::list::<ServiceRecord>(&state)
        .filter(|(name, _)| asked.name.is_empty() || asked.name.trim() == name.as_str())
        .flat_map(|(name, record)| parts(&state, name, record, asked.brief))
        .collect();
    call.stream(async move |outbox| {
        for part in parts {
            outbox.send(ListServicesResponse { services: vec![part] }).await?;
        }
        Ok(())
    })
}

async fn delete_service(call: Call, asked: DeleteServiceRequest) -> Reply<DeleteServiceResponse> {
    let changed = call.delete::<ServiceRecord>(&asked.name.parse()?, false).await?;
    Ok(DeleteServiceResponse { changed })
}

async fn fetch_service(call: Call, asked: FetchServiceRequest) -> Reply<FetchServiceResponse> {
    let name = asked.name.parse()?;
    let fetch = |txn: &mut Txn| {
        let revision = services::entitlement(txn, call.who.node()?, &name)?;
        let spec = Some((&revision.service).into());
        Ok(FetchServiceResponse { revision_id: revision.id, spec })
    };
    call.audited(Target::new(&name), fetch).await
}

async fn certify_service(
    call: Call,
    asked: CertifyServiceRequest,
) -> Reply<CertifyServiceResponse> {
    let (name, key) = (asked.name.parse()?, asked.public_key.as_slice().try_into()?);
    let grant = |txn: &mut Txn| {
        let own = services::entitlement(txn, call.who.node()?, &name)?.service.certificate_lifetime;
        let usual = txn.single::<ClusterRecord>()?.config.certificate_lifetime;
        let validity =
            Validity::starting(Timestamp::now(), if own.is_zero() { usual } else { own });
        Ok(Grant { subject: Subject::Service(name.clone()), key, validity })
    };
    let grant = call.audited(Target::new(&name), grant).await?;
    Ok(CertifyServiceResponse { certificate: Some(call.certify(&grant)?) })
}

/// A service, once for each page of its nodes. There is always a first page.
fn parts(state: &State, name: &ServiceName, record: &ServiceRecord, brief: bool) -> Vec<Service> {
    let nodes = state.all::<NodeRecord>().take_while(|_| !brief);
    let nodes: Vec<_> =
        nodes.filter_map(|(id, node)| placement(state, name, record, *id, node)).collect();
    let (summary, mut pages) = (view(state, name, record), nodes.chunks(PLACEMENTS_PER_MESSAGE));
    let first = pages.next().unwrap_or_default();
    let part = |nodes: &[Placement]| Service { nodes: nodes.into(), ..summary.clone() };
    std::iter::once(first).chain(pages).map(part).collect()
}

fn view(state: &State, name: &ServiceName, record: &ServiceRecord) -> Service {
    let (rollout, reason) = match &record.halted {
        Some(why) => ("halted", why.clone()),
        None if record.is_rolling() => {
            ("rolling", rollout::describe(state, name, record, Timestamp::now()))
        }
        None => ("complete", String::new()),
    };
    let service = &record.newest.service;
    Service {
        name: name.to_string(),
        revision: record.newest.number,
        revision_id: record.newest.id,
        applied: Some(time_to_wire(record.newest.applied)),
        command: service.command.clone(),
        user: service.user.as_ref().map(ToString::to_string).unwrap_or_default(),
        role: service.role.as_ref().map(ToString::to_string).unwrap_or_default(),
        selector: service.selector.as_ref().map(ToString::to_string),
        secret_names: list_to_wire(service.secrets.keys()),
        rollout: rollout.into(),
        reason,
        nodes: Vec::new(),
    }
}

/// `None` if the service is nothing to the node.
fn placement(
    state: &State,
    name: &ServiceName,
    record: &ServiceRecord,
    id: NodeId,
    node: &NodeRecord,
) -> Option<Placement> {
    let is_here = state.health(id, node) == Health::Healthy;
    let report = services::reported(state, id, name).filter(|_| node.state == NodeState::Up);
    let progress = match (services::assigned(state, name, record, id, node), report) {
        (None, report)
            if !(services::selects(&record.newest, node) || is_here && report.is_some()) =>
        {
            return None;
        }
        _ if !is_here => "unreachable",
        (Some(wanted), Some(report)) if wanted.id == report.revision_id => report.state.as_str(),
        (Some(_), _) => "starting",
        (None, Some(_)) => "stopping",
        (None, None) => "waiting",
    };
    let held =
        record.revisions().find(|one| report.is_some_and(|report| report.revision_id == one.id));
    Some(Placement {
        node_id: id.to_string(),
        node_name: node.name.to_string(),
        state: progress.into(),
        revision: held.map_or(0, |revision| revision.number),
        last_error: report.and_then(|report| report.last_error.clone()).unwrap_or_default(),
    })
}
