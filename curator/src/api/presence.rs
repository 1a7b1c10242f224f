use std::collections::BTreeMap;

use hearth_attest::PcrValues;
use hearth_model::service::ServiceState;
use hearth_model::{Address, Invalid, NodeId, Refusal, ServiceName, one_line};
use hearth_proto::convert::{duration_to_wire, list_to_wire, time_to_wire};
use hearth_proto::to_refusal;
use hearth_proto::v1::presence_service_server::PresenceService;
use hearth_proto::v1::{self, Assignment, AttendRequest, AttendResponse, Question};
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tonic::{Request, Streaming};

use super::{Handlers, Outbox, Replies, Reply, reply};
use crate::Curator;
use crate::audit::{Deed, Target};
use crate::clones::Rivalry;
use crate::gate::Authorized;
use crate::presence::{Report, Seat};
use crate::records::*;
use crate::rules::{attestation, seals, services};
use crate::store::{State, Txn};
use crate::switchboard::Plug;

/// For all of a node's services together, so that a batch of reports fits one transaction.
const SERVICE_ERROR_BYTES: usize = 4096;

#[tonic::async_trait]
impl PresenceService for Handlers {
    type AttendStream = Replies<AttendResponse>;

    async fn attend(
        &self,
        request: Request<Streaming<AttendRequest>>,
    ) -> Reply<Self::AttendStream> {
        reply(async move {
            let who = Authorized::of(&request)?;
            let (id, reports) = (who.node()?, request.into_inner());
            let deed = who.deed().clone();
            Ok(self.stream(who, async move |curator, outbox| {
                let (plug, questions) = Plug::new(&curator, id);
                tokio::select! {
                    outcome = take_reports(&curator, id, deed, reports, &plug) => outcome,
                    outcome = send_assignments(&curator, id, &outbox) => outcome,
                    outcome = send_questions(questions, &outbox) => outcome,
                }
            }))
        })
        .await
    }
}

/// Passes on what the node says of itself, unless another machine has its identity and was there first.
async fn take_reports(
    curator: &Curator,
    id: NodeId,
    deed: Deed,
    mut reports: Streaming<AttendRequest>,
    plug: &Plug,
) -> Result<(), Refusal> {
    let store = curator.store();
    let Some(first) = reports.message().await.map_err(to_refusal)? else { return Ok(()) };
    let (mut report, mut spent_permit) = parse(first)?;
    let (instance, mut is_due) = (report.status.instance, true);
    let (mut seat, mut rivalry) = (None::<Seat>, Rivalry::default());
    let (mut subscription, mut had_rival) = (store.changes().subscribe(Some(id)), false);
    let record = |txn: &mut Txn, action| {
        Deed { action, ..deed.clone() }.record(txn, &Target::node(txn.unguarded(), id))
    };
    loop {
        let rival = rival_of(&store.cached(), id, instance);
        let was_clone = rivalry.is_clone;
        let verdict_due = rivalry.observe(rival.is_some(), Instant::now());
        if let Some(seat) = seat.as_ref().filter(|_| rivalry.is_clone != was_clone) {
            seat.mark(rivalry.is_clone.then(|| report.status.address.clone()));
        }
        if let Some(other) = rival.as_ref().filter(|_| rivalry.is_clone && !was_clone) {
            let words = format!(
                "two machines have this identity, at {other} and at {}",
                report.status.address
            );
            tracing::warn!("node {id}: {words}");
            let write = |txn: &mut Txn| {
                txn.describe(&words);
                record(txn, "node.clone");
                Ok(())
            };
            Box::pin(store.transact(write)).await?;
        }
        is_due |= std::mem::replace(&mut had_rival, rival.is_some()) && rival.is_none();
        let mut news = None;
        // At the same address it is most likely the same machine, and no one would see a flap.
        if is_due && !rivalry.is_clone && rival.is_none_or(|other| other == report.status.address) {
            let note = |txn: &mut Txn| {
                seals::note_sealing(txn, id, &report.status.sealed_pcrs, spent_permit);
                let is_news = txn.has_writes();
                if is_news {
                    record(txn, "node.seal");
                }
                Ok(is_news)
            };
            let is_news = note(&mut Txn::new(&store.cached()))?;
            if is_news {
                Box::pin(store.transact(note)).await?;
            }
            plug.connect();
            report.status.taken = services::taken(&store.cached(), id, &report.status);
            (news, is_due) = (Some(report.clone()), false);
        }
        match &seat {
            Some(seat) => news.into_iter().for_each(|report| seat.report(report)),
            None => seat = Some(curator.0.roll.seat(id, instance, news)),
        }
        tokio::select! {
            message = reports.message() => match message.map_err(to_refusal)? {
                Some(AttendRequest { answer: Some(answer), .. }) => plug.deliver(answer),
                Some(message) => ((report, spent_permit), is_due) = (parse(message)?, true),
                None => return Ok(()),
            },
            () = subscription.changed() => {}
            () = sleep_until(verdict_due.unwrap_or_else(Instant::now)), if verdict_due.is_some() => {}
        }
    }
}

/// Where the incumbent is, if that is another run of the daemon, and still connected.
fn rival_of(state: &State, id: NodeId, instance: u64) -> Option<Address> {
    let status = state.get::<StatusRecord>(&id).filter(|status| status.instance != instance)?;
    state.instances(id).any(|(other, _)| *other == status.instance).then(|| status.address.clone())
}

async fn send_assignments(
    curator: &Curator,
    id: NodeId,
    outbox: &Outbox<AttendResponse>,
) -> Result<(), Refusal> {
    let (mut subscription, mut sent) = (curator.store().changes().subscribe(Some(id)), None);
    loop {
        let current = assignment(&curator.store().cached(), id)?;
        if let Some(current) = current {
            let content = Some(Assignment { revision: 0, ..current.clone() });
            if sent != content {
                sent = content;
                outbox
                    .send(AttendResponse {
                        assignment: Some(current),
                        time: Some(time_to_wire(Timestamp::now())),
                        question: None,
                    })
                    .await?;
            }
        }
        subscription.changed().await;
    }
}

async fn send_questions(
    mut questions: mpsc::Receiver<Box<Question>>,
    outbox: &Outbox<AttendResponse>,
) -> Result<(), Refusal> {
    while let Some(question) = questions.recv().await {
        outbox.send(AttendResponse { question: Some(*question), ..Default::default() }).await?;
    }
    Ok(())
}

/// None until the node's presence is in the store: a node that says it runs is listed as healthy.
fn assignment(state: &State, id: NodeId) -> Result<Option<Assignment>, Refusal> {
    let (cluster, owner) = (state.single::<ClusterRecord>()?, state.single::<OwnerRecord>()?);
    let Some(node) = state.get::<NodeRecord>(&id).filter(|_| state.is_present(id)) else {
        return Ok(None);
    };
    let permit = seals::current_permit(state, id, Timestamp::now());
    let to_run = |(name, record): (&ServiceName, _)| {
        Some((name.to_string(), services::assigned(state, name, record, id, node)?.id))
    };
    // A service whose record is damaged goes on as it is.
    let unreadable = state.damaged_ids::<ServiceRecord>().filter_map(|name| {
        Some((name.to_string(), services::reported(state, id, &name)?.revision_id))
    });
    Ok(Some(Assignment {
        services: state.all::<ServiceRecord>().filter_map(to_run).chain(unreadable).collect(),
        generation: cluster.roster_generation,
        pod_cidrs: list_to_wire(
            state.get::<HostRecord>(&id).iter().flat_map(|host| &host.pod_cidrs),
        ),
        epoch: cluster.epoch,
        revision: state.revision,
        name: node.name.to_string(),
        power: node.power.map(|order| order.action.to_string()).unwrap_or_default(),
        power_instance: node.power.map_or(0, |order| order.instance),
        roles: list_to_wire(&node.roles),
        labels: node.labels.clone().into(),
        curators: list_to_wire(state.directory()),
        recovery_key: owner.recovery_key.to_string(),
        pcrs: cluster.config.pcrs.iter().map(u32::from).collect(),
        permit: permit.map_or(0, |permit| permit.id),
        permit_expires: permit.map(|permit| time_to_wire(permit.expires)),
        attest: attestation::reason_to_recheck(state, id, node)?,
        roster_generation: state.get::<MemberRecord>(&id).map_or(0, |_| cluster.roster_generation),
        certificate_lifetime: Some(duration_to_wire(cluster.config.certificate_lifetime)),
    }))
}

/// The report, and the last permit that the node has used.
fn parse(message: AttendRequest) -> Result<(Report, u64), Refusal> {
    let report = message.report.unwrap_or_default();
    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    let status = StatusRecord {
        version: given(one_line(&report.version)),
        reason: given(one_line(&report.reason)),
        recovery_key: report.recovery_key.parse().ok(),
        instance: report.instance,
        sealed_pcrs: PcrValues::from_wire(&report.sealed_pcrs)?,
        permit: report.permit,
        image: report.image,
        secure_boot: report.secure_boot,
        services: parse_services(report.services)?,
        ..StatusRecord::new(report.address.parse()?, Timestamp::now())
    };
    Ok((
        Report { name: given(report.name).map(|name| name.parse()).transpose()?, status },
        report.spent_permit,
    ))
}

fn parse_services(
    reports: BTreeMap<String, v1::ServiceReport>,
) -> Result<BTreeMap<ServiceName, ServiceReport>, Invalid> {
    let errors = reports.values().filter(|report| !report.last_error.is_empty()).count();
    let parse = |(name, report): (String, v1::ServiceReport)| {
        let mut error = one_line(&report.last_error);
        error.truncate(
            error.floor_char_boundary(SERVICE_ERROR_BYTES / errors.max(SERVICE_ERROR_BYTES >> 10)),
        );
        let report = ServiceReport {
            revision_id: report.revision_id,
            // A later release may have more states.
            state: report.state.parse().unwrap_or(ServiceState::Starting),
            last_error: Some(error).filter(|error| !error.is_empty()),
        };
        Ok((name.parse()?, report))
    };
    reports.into_iter().take(services::MAX_SERVICES).map(parse).collect()
}
