//! The calls that show a service's history, take it back and restart it; and the call that finds its peers.

use hearth_model::{Selector, ServiceName, UserRole};
use hearth_proto::convert::time_to_wire;
use hearth_proto::v1::*;

use super::services::{applied, apply_service};
use super::{Call, PAGE, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::records::{PastRevision, ServiceRecord, StatusRecord};
use crate::rules::{resource, scope, services};
use crate::store::Txn;

serve! { deployment_service_server::DeploymentService:
    declare_service(DeclareServiceRequest) -> DeclareServiceResponse;
    show_service(ShowServiceRequest) -> ShowServiceResponse as ShowServiceStream;
    roll_back_service(RollBackServiceRequest) -> RollBackServiceResponse;
    restart_service(RestartServiceRequest) -> RestartServiceResponse;
    run_job(RunJobRequest) -> RunJobResponse;
    find_peers(FindPeersRequest) -> FindPeersResponse;
}

async fn declare_service(
    call: Call,
    asked: DeclareServiceRequest,
) -> Reply<DeclareServiceResponse> {
    Ok(DeclareServiceResponse {
        applied: Some(apply_service(call, asked.request.unwrap_or_default()).await?),
    })
}

async fn show_service(call: Call, asked: ShowServiceRequest) -> StreamReply<ShowServiceResponse> {
    let (name, by) = (asked.name.parse()?, call.who.role()?);
    let state = call.store.cached();
    let record = resource::get::<ServiceRecord>(&mut Txn::new(&state), &name, by)?;
    let scope = call.who.scope()?;
    if !scope::contains_service(&state, scope, &name, record) {
        return Err(scope::refuse(
            scope,
            "show a service that may reach other nodes; see `ctl service list`",
        ));
    }
    let hides_values = by != UserRole::Admin;
    let mut spec = ServiceSpec::from(&record.newest.service);
    let tables = spec
        .overrides
        .iter_mut()
        .map(|one| (&mut one.environment, &mut one.files, &mut one.secrets));
    for (environment, files, secrets) in
        tables.chain([(&mut spec.environment, &mut spec.files, &mut spec.secrets)])
    {
        secrets.values_mut().for_each(zeroize::Zeroize::zeroize);
        environment
            .values_mut()
            .chain(files.values_mut())
            .filter(|_| hides_values)
            .for_each(String::clear);
    }
    let past = services::history(&state, &name, record).map_or(&[][..], |history| &history.past);
    let history =
        [revision(&record.summary(), "rolling")].into_iter().chain(past.iter().map(|one| {
            let past = revision(one, "replaced");
            // It may have halted on a node that the service no longer reaches.
            if scope.is_empty() { past } else { ServiceRevision { reason: String::new(), ..past } }
        }));
    let first = ShowServiceResponse {
        spec: Some(spec),
        hides_values,
        history: history.collect(),
        ..Default::default()
    };

    let runs = state
        .all::<StatusRecord>()
        .filter(|(id, _)| scope::has_id(&state, scope, **id))
        .filter_map(|(id, status)| {
            let runs = &status.services.get(&name).filter(|report| !report.runs.is_empty())?.runs;
            Some((id.to_string(), runs.as_slice().into()))
        });
    let runs: Vec<_> = runs.collect();
    call.stream(async move |outbox| {
        outbox.send(first).await?;
        for page in runs.chunks(PAGE * PAGE) {
            outbox
                .send(ShowServiceResponse {
                    runs: page.iter().cloned().collect(),
                    ..Default::default()
                })
                .await?;
        }
        Ok(())
    })
}

async fn roll_back_service(
    call: Call,
    asked: RollBackServiceRequest,
) -> Reply<RollBackServiceResponse> {
    let name = asked.name.parse()?;
    let roll_back = |txn: &mut Txn| {
        scope::check_service(txn, call.who.rights()?, &name)?;
        services::roll_back(txn, &name, asked.request_id, call.request(false)?)
    };
    let (changed, revision) = call.audited(Target::new(&name), roll_back).await?;
    Ok(RollBackServiceResponse { applied: Some(applied(&call.store.cached(), changed, &revision)) })
}

async fn restart_service(
    call: Call,
    asked: RestartServiceRequest,
) -> Reply<RestartServiceResponse> {
    Ok(RestartServiceResponse {
        applied: Some(order(&call, &asked.name, &asked.selector, false, asked.request_id).await?),
    })
}

async fn run_job(call: Call, asked: RunJobRequest) -> Reply<RunJobResponse> {
    Ok(RunJobResponse {
        applied: Some(order(&call, &asked.name, &asked.selector, true, asked.request_id).await?),
    })
}

async fn order(
    call: &Call,
    name: &str,
    selector: &str,
    is_job: bool,
    id: u64,
) -> Reply<ApplyServiceResponse> {
    let (name, selector): (ServiceName, Selector) = (name.parse()?, selector.parse()?);
    let restart = |txn: &mut Txn| {
        scope::check_service(txn, call.who.rights()?, &name)?;
        services::restart(txn, &name, &selector, is_job, id, call.request(false)?)
    };
    let revision = call.audited(Target::new(&name), restart).await?;
    Ok(applied(&call.store.cached(), true, &revision))
}

async fn find_peers(call: Call, asked: FindPeersRequest) -> Reply<FindPeersResponse> {
    let (id, name) = (call.who.node()?, asked.name.parse()?);
    let (state, lists) = (call.store.cached(), call.sessions.peer_lists.borrow());
    let uses = &services::entitlement(&mut Txn::new(&state), id, &name)?.0.service.uses;
    let peers = uses.iter().map(|used| (used.to_string(), lists.peers(&state, id, used)));
    Ok(FindPeersResponse { peers: peers.collect(), version: lists.version(&state, id, uses) })
}

/// `unfinished` is the outcome of a revision that has neither finished nor halted.
fn revision(past: &PastRevision, unfinished: &str) -> ServiceRevision {
    let outcome = match &past.halted {
        _ if past.is_complete => "complete",
        Some(_) if past.is_rolled_back => "rolled-back",
        Some(_) => "halted",
        None => unfinished,
    };
    ServiceRevision {
        revision: past.number,
        applied: Some(time_to_wire(past.applied)),
        change: past.change.clone(),
        outcome: outcome.into(),
        reason: past.halted.clone().unwrap_or_default(),
    }
}
