use hearth_model::{Health, NodeId, NodeState, Reason, Refusal, ServiceName, service};
use hearth_pki::{Subject, Validity};
use hearth_proto::convert::{list_to_wire, time_to_wire};
use hearth_proto::v1::service_service_server::ServiceService;
use hearth_proto::v1::*;
use jiff::Timestamp;
use tonic::Request;

use super::{Handlers, Replies, Reply, reply};
use crate::audit::Target;
use crate::gate::Authorized;
use crate::records::{ClusterRecord, NodeRecord, ServiceRecord};
use crate::rules::certificates::Grant;
use crate::rules::{rollout, services};
use crate::store::{State, Txn};

/// With the longest names and errors, and the longest command, this many fit a message of 4 MiB.
const PLACEMENTS_PER_MESSAGE: usize = 1024;

#[tonic::async_trait]
impl ServiceService for Handlers {
    async fn apply_service(
        &self,
        request: Request<ApplyServiceRequest>,
    ) -> Reply<ApplyServiceResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.into_inner());
            let name = asked.name.parse()?;
            let service = service::Service::try_from(asked.spec.unwrap_or_default())?;
            let apply = |txn: &mut Txn| services::apply(txn, &name, &service, Timestamp::now());
            let applied = self.audited(&who, Target::new(&name), apply).await?;
            let (state, newest) = (self.store().cached(), &applied.revision);
            let nodes =
                state.all::<NodeRecord>().filter(|(_, node)| services::selects(newest, node));
            let nodes = nodes.count().try_into().unwrap_or(u32::MAX);
            Ok(ApplyServiceResponse {
                changed: applied.is_change,
                revision: newest.number,
                revision_id: newest.id,
                nodes,
            })
        })
        .await
    }

    type ListServicesStream = Replies<ListServicesResponse>;

    async fn list_services(
        &self,
        request: Request<ListServicesRequest>,
    ) -> Reply<Self::ListServicesStream> {
        reply(async {
            let (state, asked) = (self.store().cached(), request.get_ref());
            if !asked.name.is_empty() {
                find(&state, &asked.name.parse()?)?;
            }
            let mut parts = Vec::new();
            for (name, record) in state.all::<ServiceRecord>() {
                if !asked.name.is_empty() && asked.name.trim() != name.as_str() {
                    continue;
                }
                let nodes = state.all::<NodeRecord>().take_while(|_| !asked.brief);
                let nodes: Vec<_> = nodes
                    .filter_map(|(id, node)| placement(&state, name, record, *id, node))
                    .collect();
                let (summary, mut pages) =
                    (view(&state, name, record), nodes.chunks(PLACEMENTS_PER_MESSAGE));
                let first = pages.next().unwrap_or_default();
                let part = |nodes: &[Placement]| Service { nodes: nodes.into(), ..summary.clone() };
                parts.extend(std::iter::once(first).chain(pages).map(part));
            }
            Ok(self.stream(Authorized::of(&request)?, async move |_, outbox| {
                for part in parts {
                    outbox.send(ListServicesResponse { services: vec![part] }).await?;
                }
                Ok(())
            }))
        })
        .await
    }

    async fn delete_service(
        &self,
        request: Request<DeleteServiceRequest>,
    ) -> Reply<DeleteServiceResponse> {
        reply(async {
            let (who, name) = (Authorized::of(&request)?, request.get_ref().name.parse()?);
            let delete = |txn: &mut Txn| Ok(services::delete(txn, &name));
            Ok(DeleteServiceResponse {
                changed: self.audited(&who, Target::new(&name), delete).await?,
            })
        })
        .await
    }

    async fn fetch_service(
        &self,
        request: Request<FetchServiceRequest>,
    ) -> Reply<FetchServiceResponse> {
        reply(async {
            let (who, name) = (Authorized::of(&request)?, request.get_ref().name.parse()?);
            let fetch = |txn: &mut Txn| {
                let revision = services::entitlement(txn, who.node()?, &name)?;
                let spec = Some((&revision.service).into());
                Ok(FetchServiceResponse { revision_id: revision.id, spec })
            };
            self.audited(&who, Target::new(&name), fetch).await
        })
        .await
    }

    async fn certify_service(
        &self,
        request: Request<CertifyServiceRequest>,
    ) -> Reply<CertifyServiceResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.get_ref());
            let (name, key) = (asked.name.parse()?, asked.public_key.as_slice().try_into()?);
            let grant = |txn: &mut Txn| {
                let own =
                    services::entitlement(txn, who.node()?, &name)?.service.certificate_lifetime;
                let usual = txn.single::<ClusterRecord>()?.config.certificate_lifetime;
                let validity =
                    Validity::starting(Timestamp::now(), if own.is_zero() { usual } else { own });
                Ok(Grant { subject: Subject::Service(name.clone()), key, validity })
            };
            let grant = self.audited(&who, Target::new(&name), grant).await?;
            Ok(CertifyServiceResponse { certificate: Some(self.certify(&grant)?) })
        })
        .await
    }
}

fn find<'a>(state: &'a State, name: &ServiceName) -> Result<&'a ServiceRecord, Refusal> {
    state.get(name).ok_or_else(|| {
        Refusal::new(
            Reason::NotFound,
            format!("there is no service {name}; see `ctl service list`"),
        )
    })
}

fn view(state: &State, name: &ServiceName, record: &ServiceRecord) -> Service {
    let (rollout, reason) = match &record.halted {
        Some(why) => ("halted", why.clone()),
        None if record.is_rolling() => ("rolling", rollout::describe(state, name, record)),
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
    let standing = match (services::assigned(state, name, record, id, node), report) {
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
        state: standing.into(),
        revision: held.map_or(0, |revision| revision.number),
        last_error: report.and_then(|report| report.last_error.clone()).unwrap_or_default(),
    })
}
