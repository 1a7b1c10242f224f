//! Reads a node's reports about itself, and decides which reports are written to the store.

use std::collections::BTreeMap;

use hearth_attest::PcrValues;
use hearth_model::service::{JobRun, ServiceState};
use hearth_model::update::UpdateState;
use hearth_model::{Address, Invalid, NodeId, Refusal, ServiceName, one_line};
use hearth_proto::to_refusal;
use hearth_proto::v1::{self, AttendRequest};
use jiff::Timestamp;
use tokio::time::{Instant, sleep_until};
use tonic::Streaming;

use super::NodeSessions;
use super::clones::CloneDetector;
use super::presence::{PresenceGuard, Report};
use super::questions::ChannelGuard;
use crate::audit::{AuditEvent, Target};
use crate::records::*;
use crate::rules::{artifacts, seals, services};
use crate::store::{State, Txn};

/// For all of a node's services together, and the least for one. So the largest status fits a transaction.
const SERVICE_ERROR_BYTES: usize = 16 << 10;
const LEAST_ERROR_BYTES: usize = 40;
const UPDATE_LOG_BYTES: usize = 3072;

/// Passes on what the node says of itself, unless another machine has its identity and was there first.
pub(crate) async fn receive(
    sessions: &NodeSessions,
    id: NodeId,
    event: &AuditEvent,
    reports: &mut Streaming<AttendRequest>,
    channel: &ChannelGuard,
) -> Result<(), Refusal> {
    let store = &sessions.store;
    let Some(first) = next(reports).await? else { return Ok(()) };
    let (mut report, mut spent_permit, mut inventory) = parse(first.report)?;
    let (instance, mut is_due) = (report.status.instance, true);
    let (mut presence, mut detector) = (None::<PresenceGuard>, CloneDetector::default());
    let (mut subscription, mut had_incumbent) = (store.changes().subscribe(Some(id)), false);
    let record = |txn: &mut Txn, action| {
        event.with_action(action).record(txn, &Target::node(txn.unguarded(), id))
    };
    loop {
        let incumbent = other_incumbent(&store.cached(), id, instance);
        let was_clone = detector.is_clone;
        let verdict_due = detector.observe(incumbent.is_some(), Instant::now());
        if let Some(presence) = presence.as_ref().filter(|_| detector.is_clone != was_clone) {
            presence.mark(detector.is_clone.then(|| report.status.address.clone()));
        }
        if let Some(other) = incumbent.as_ref().filter(|_| detector.is_clone && !was_clone) {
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
        is_due |= std::mem::replace(&mut had_incumbent, incumbent.is_some()) && incumbent.is_none();
        let mut news = None;
        // At the same address it is most likely the same machine, and no one would see a flap.
        if is_due
            && !detector.is_clone
            && incumbent.is_none_or(|other| other == report.status.address)
        {
            let note = |txn: &mut Txn| {
                seals::note_sealing(txn, id, &report.status.sealed_pcrs, spent_permit);
                let is_news = txn.has_writes();
                if is_news {
                    record(txn, "node.seal");
                }
                let is_known = txn.unguarded().get::<NodeRecord>(&id).is_some();
                let other = inventory
                    .as_deref()
                    .filter(|new| is_known && txn.unguarded().get(&id) != Some(*new));
                Ok(other
                    .is_some_and(|new| txn.get::<NodeRecord>(&id).is_some() && txn.put(&id, new))
                    || is_news)
            };
            store.transact_if_needed(note).await?;
            inventory = None;
            channel.connect();
            report.status.taken = services::taken(&store.cached(), id, &report.status);
            artifacts::limit_report(&store.cached(), id, &mut report.status);
            (news, is_due) = (Some(report.clone()), false);
        }
        match &presence {
            Some(presence) => news.into_iter().for_each(|report| presence.report(report)),
            None => presence = Some(sessions.connections.add(id, instance, news)),
        }
        tokio::select! {
            message = next(reports) => match message?.map(|message| *message) {
                Some(AttendRequest { answer: Some(answer), .. }) => channel.deliver(answer),
                Some(message) => ((report, spent_permit, inventory), is_due) = (parse(message.report)?, true),
                None => return Ok(()),
            },
            () = subscription.changed() => {}
            () = sleep_until(verdict_due.unwrap_or_else(Instant::now)), if verdict_due.is_some() => {}
        }
    }
}

/// Messages and reports are boxed, since a session keeps room for each of its variables.
async fn next(
    reports: &mut Streaming<AttendRequest>,
) -> Result<Option<Box<AttendRequest>>, Refusal> {
    Ok(reports.message().await.map_err(to_refusal)?.map(Box::new))
}

/// Where the incumbent is, if that is another run of the daemon, and still connected.
fn other_incumbent(state: &State, id: NodeId, instance: u64) -> Option<Address> {
    let status = state.get::<StatusRecord>(&id).filter(|status| status.instance != instance)?;
    state.instances(id).any(|(other, _)| *other == status.instance).then(|| status.address.clone())
}

/// The report, the last permit that the node has used, and its inventory.
type Parsed = (Box<Report>, u64, Option<Box<InventoryRecord>>);

fn parse(report: Option<v1::Report>) -> Result<Parsed, Refusal> {
    let report = report.unwrap_or_default();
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
        software: report.digest.parse().ok().map(|digest| SoftwareReport {
            digest,
            committed: report.committed_update,
            update: report.update.map(parse_update),
        }),
        services: parse_services(report.services, report.job_runs)?,
        kubernetes: report.kubernetes.map(super::kubernetes::parse_report),
        trust: report.trust.map(|trust| crate::records::TrustReport {
            version: trust.version,
            position: trust.position.unwrap_or_default().into(),
            keeps_old_key: trust.keeps_old_key,
            // Two are enough to show that its services differ.
            service_steps: trust.service_steps.into_iter().take(2).collect(),
        }),
        service_level: report.service_level,
        offline_version: report.offline_version,
        artifacts: report.artifacts.iter().filter_map(|digest| digest.parse().ok()).collect(),
        artifact_errors: (report.artifact_errors.iter())
            .filter_map(|(digest, error)| Some((digest.parse().ok()?, one_line(error))))
            .collect(),
        ..StatusRecord::new(report.address.parse()?, Timestamp::now())
    };
    let name = given(report.name).map(|name| name.parse()).transpose()?;
    let inventory = report.inventory.map(|inventory| InventoryRecord::new(inventory).into());
    Ok((Report { name, status }.into(), report.spent_permit, inventory))
}

fn parse_update(report: v1::UpdateReport) -> UpdateReport {
    let mut room = UPDATE_LOG_BYTES;
    let fits =
        |line: &String| room.checked_sub(line.len() + 1).inspect(|left| room = *left).is_some();
    let mut log: Vec<_> =
        report.log.iter().rev().map(|line| one_line(line)).take_while(fits).collect();
    log.reverse();
    UpdateReport {
        id: report.id,
        attempt: report.attempt,
        state: report.state.parse().unwrap_or(UpdateState::Waiting),
        reason: Some(one_line(&report.reason)).filter(|reason| !reason.is_empty()),
        log,
    }
}

fn parse_services(
    reports: BTreeMap<String, v1::ServiceReport>,
    mut job_runs: BTreeMap<String, v1::JobRuns>,
) -> Result<BTreeMap<ServiceName, ServiceReport>, Invalid> {
    let of_runs = job_runs.values().flat_map(|job| &job.runs).map(|run| &run.error);
    let errors = reports.values().map(|report| &report.last_error).chain(of_runs);
    let length = (SERVICE_ERROR_BYTES / errors.filter(|error| !error.is_empty()).count().max(4))
        .max(LEAST_ERROR_BYTES);
    let cut = |error: &str| {
        let error = one_line(error);
        error[..error.floor_char_boundary(length)].to_owned()
    };
    let parse = |(name, report): (String, v1::ServiceReport)| {
        let runs = job_runs.remove(&name).unwrap_or_default().runs.into_iter().take(JobRun::KEPT);
        let report = ServiceReport {
            revision_id: report.revision_id,
            // A later release may have more states.
            state: report.state.parse().unwrap_or(ServiceState::Starting),
            last_error: Some(cut(&report.last_error)).filter(|error| !error.is_empty()),
            runs: runs.map(|run| v1::JobRun { error: cut(&run.error), ..run }.into()).collect(),
        };
        Ok((name.parse()?, report))
    };
    reports.into_iter().take(services::MAX_SERVICES).map(parse).collect()
}
