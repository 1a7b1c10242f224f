//! The calls for services. Users declare and list services, and a node fetches the services that it must run.

use hearth_model::artifact::ArtifactName;
use hearth_model::{
    Health, Invalid, NodeId, NodeState, Reason, Refusal, Selector, ServiceName, UserRole, service,
};
use hearth_pki::{Subject, Validity};
use hearth_proto::convert::{duration_to_wire, list_to_wire, time_to_wire};
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::records::{
    ArtifactRecord, Cause, ClusterRecord, NodeRecord, Only, Reach, Revision,
    ServiceAuthorityRecord, ServiceRecord,
};
use crate::rules::certificates::Grant;
use crate::rules::{offline, resource, rollout, scope, services};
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

pub(super) async fn apply_service(
    call: Call,
    asked: ApplyServiceRequest,
) -> Reply<ApplyServiceResponse> {
    let name = asked.name.parse()?;
    let (mut service, rights) =
        (service::Service::try_from(asked.spec.unwrap_or_default())?, call.who.rights()?);
    service.unprivileged =
        scope::is_deployer(rights) || service.unprivileged && service.user.is_none();
    let outcome = call.apply::<ServiceRecord>(&name, &service, false).await?;
    Ok(applied(&call.store.cached(), outcome.changed, &outcome.record.newest))
}

pub(super) fn applied(state: &State, changed: bool, revision: &Revision) -> ApplyServiceResponse {
    let is_order = matches!(revision.cause, Cause::Restart(_)) && revision.reach != Reach::Everyone;
    let counts = if is_order { services::is_ordered } else { services::selects };
    let nodes = state.all::<NodeRecord>().filter(|(_, node)| counts(revision, node)).count();
    let nodes = nodes.try_into().unwrap_or(u32::MAX);
    ApplyServiceResponse { changed, revision: revision.number, revision_id: revision.id, nodes }
}

async fn list_services(
    call: Call,
    asked: ListServicesRequest,
) -> StreamReply<ListServicesResponse> {
    let (state, scope) = (call.store.cached(), call.who.scope()?);
    let parts: Vec<_> = if asked.name.is_empty() {
        let all = resource::list::<ServiceRecord>(&state);
        all.flat_map(|(name, record)| parts(&state, scope, name, record, asked.brief)).collect()
    } else {
        let (name, by) = (asked.name.parse()?, call.who.role()?);
        let parts = parts(
            &state,
            scope,
            &name,
            resource::get(&mut Txn::new(&state), &name, by)?,
            asked.brief,
        );
        Some(parts)
            .filter(|parts| !parts.is_empty())
            .ok_or_else(|| resource::missing::<ServiceRecord>(&name))?
    };
    call.send_all(
        parts.into_iter().map(|part| ListServicesResponse { services: vec![part] }).collect(),
    )
}

async fn delete_service(call: Call, asked: DeleteServiceRequest) -> Reply<DeleteServiceResponse> {
    let name = asked.name.parse()?;
    let delete = |txn: &mut Txn| services::delete(txn, &name, call.request(false)?);
    Ok(DeleteServiceResponse { changed: call.audited(Target::new(&name), delete).await? })
}

async fn fetch_service(call: Call, asked: FetchServiceRequest) -> Reply<FetchServiceResponse> {
    let name = asked.name.parse()?;
    let fetch = |txn: &mut Txn| {
        let (revision, node) = services::entitlement(txn, call.who.node()?, &name)?;
        let (state, service) = (txn.unguarded(), revision.service.for_node(&node.granted_labels()));
        if asked.service_level < service.node_level() {
            let message =
                "this node's release does not know all of the service's keys; update the node";
            return Err(Refusal::new(Reason::Conflict, message));
        }
        let mut find = |name: &Option<ArtifactName>| {
            let record = name
                .as_ref()
                .map(|name| resource::get::<ArtifactRecord>(txn, name, UserRole::Viewer));
            let to_wire = |record: &ArtifactRecord| ServiceArtifact {
                digest: record.digest.to_string(),
                kind: record.kind.to_string(),
                file_name: record.file_name.clone().unwrap_or_default(),
            };
            // A node takes `NotFound` to mean that the service is about to be taken away.
            record
                .map(|found| {
                    found
                        .map(to_wire)
                        .map_err(|refusal| Refusal::new(Reason::Failed, refusal.message))
                })
                .transpose()
        };
        Ok(FetchServiceResponse {
            revision_id: revision.id,
            variant: services::variant(state, revision, node),
            // A node that was away or is new must not obey an old order.
            restart: services::is_ordered(revision, node) && revision.reach != Reach::Everyone,
            artifact: find(&service.artifact)?,
            image: find(&service.image)?,
            spec: Some((&service).into()),
        })
    };
    call.audited(Target::new(&name), fetch).await
}

async fn certify_service(
    call: Call,
    asked: CertifyServiceRequest,
) -> Reply<CertifyServiceResponse> {
    let name = asked.name.parse()?;
    let decide = |txn: &mut Txn| {
        let (revision, node) = services::entitlement(txn, call.who.node()?, &name)?;
        let own = revision.service.certificate_lifetime;
        let lifetime = if own.is_zero() {
            txn.single::<ClusterRecord>()?.config.certificate_lifetime
        } else {
            own
        };
        // It is renewed at half of its life, and must then still outlast the time that the node may be offline.
        let offline = offline::policy_for(txn.unguarded(), &node.granted_labels())
            .map(|(_, policy)| policy.limit * 2);
        Ok(Validity::starting(Timestamp::now(), lifetime + offline.unwrap_or_default()))
    };
    let validity = call.audited(Target::new(&name), decide).await?;
    // The key's own length shows its type, since the node may still run a revision that has the other.
    if let Ok(key) = asked.public_key.as_slice().try_into() {
        let certificate =
            call.certify(&Grant { subject: Subject::Service(name), key, validity })?;
        return Ok(CertifyServiceResponse { certificate: Some(certificate) });
    }
    let state = call.store.cached();
    let authority = state.get::<ServiceAuthorityRecord>(&Only);
    let authority = authority.ok_or_else(|| {
        Invalid::new("not an Ed25519 key, and the cluster has no CA for P-256 keys")
    })?;
    let domain = &state.single::<ClusterRecord>()?.config.domain;
    let der = authority.signer.issue(domain, &name, &asked.public_key, validity)?.der().into();
    let renew_after = Some(duration_to_wire(validity.lifetime() / 2));
    Ok(CertifyServiceResponse { certificate: Some(NodeCertificate { der, renew_after }) })
}

/// A service, once for each page of its nodes. There is a first page unless it is nothing to the scope.
fn parts(
    state: &State,
    scope: &Selector,
    name: &ServiceName,
    record: &ServiceRecord,
    brief: bool,
) -> Vec<Service> {
    let placements = || {
        let nodes = state.all::<NodeRecord>().filter(|(_, node)| scope::has(scope, node));
        nodes.filter_map(|(id, node)| placement(state, name, record, *id, node))
    };
    let is_contained = scope::contains_service(state, scope, name, record);
    if !is_contained && placements().next().is_none() {
        return Vec::new();
    }
    let nodes: Vec<_> = if brief { Vec::new() } else { placements().collect() };
    let (mut summary, mut pages) =
        (view(state, name, record), nodes.chunks(PLACEMENTS_PER_MESSAGE));
    // It may name any of the service's nodes.
    if !is_contained {
        summary.reason.clear();
    }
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
        rolled_back: record.is_rolled_back,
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
