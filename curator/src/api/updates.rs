//! Updates: users start, watch, pause, resume and cancel them.

use hearth_model::artifact::ArtifactName;
use hearth_model::update::{DEFAULT_FALL_BACK_AFTER, DEFAULT_HEALTHY_AFTER, UpdateState};
use hearth_model::{Invalid, NodeId};
use hearth_proto::convert::{duration_to_wire, optional_duration_from_wire, time_to_wire};
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::records::{self, UpdateRecord};
use crate::rules::{resource, rollout, updates};
use crate::store::State;

/// With the longest names, reasons and logs, this many fit a message of 4 MiB.
const NODES_PER_MESSAGE: usize = 512;

serve! { update_service_server::UpdateService:
    start_update(StartUpdateRequest) -> StartUpdateResponse;
    list_updates(ListUpdatesRequest) -> ListUpdatesResponse as ListUpdatesStream;
    pause_update(PauseUpdateRequest) -> PauseUpdateResponse;
    resume_update(ResumeUpdateRequest) -> ResumeUpdateResponse;
    cancel_update(CancelUpdateRequest) -> CancelUpdateResponse;
}

async fn start_update(call: Call, asked: StartUpdateRequest) -> Reply<StartUpdateResponse> {
    let (name, spec) = (asked.artifact.parse()?, parse(asked.spec.unwrap_or_default())?);
    let applied = call.apply::<UpdateRecord>(&name, &spec, false).await?;
    let nodes = applied.record.nodes(&call.store.cached()).count().try_into().unwrap_or(u32::MAX);
    Ok(StartUpdateResponse { changed: applied.changed, nodes })
}

async fn list_updates(call: Call, _: ListUpdatesRequest) -> StreamReply<ListUpdatesResponse> {
    let state = call.store.cached();
    let mut all: Vec<_> = resource::list::<UpdateRecord>(&state).collect();
    all.sort_by_key(|(_, record)| std::cmp::Reverse(record.id));
    let parts: Vec<_> =
        all.into_iter().flat_map(|(name, record)| parts(&state, name, record)).collect();
    call.stream(async move |outbox| {
        for part in parts {
            outbox.send(ListUpdatesResponse { updates: vec![part] }).await?;
        }
        Ok(())
    })
}

async fn pause_update(call: Call, asked: PauseUpdateRequest) -> Reply<PauseUpdateResponse> {
    let name = asked.artifact.parse()?;
    let changed = call.audited(Target::new(&name), |txn| updates::pause(txn, &name)).await?;
    Ok(PauseUpdateResponse { changed })
}

async fn resume_update(call: Call, asked: ResumeUpdateRequest) -> Reply<ResumeUpdateResponse> {
    let name = asked.artifact.parse()?;
    let changed = call.audited(Target::new(&name), |txn| updates::resume(txn, &name)).await?;
    Ok(ResumeUpdateResponse { changed })
}

async fn cancel_update(call: Call, asked: CancelUpdateRequest) -> Reply<CancelUpdateResponse> {
    let changed = call.delete::<UpdateRecord>(&asked.artifact.parse()?, false).await?;
    Ok(CancelUpdateResponse { changed })
}

fn parse(spec: UpdateSpec) -> Result<records::UpdateSpec, Invalid> {
    Ok(records::UpdateSpec {
        selector: spec.selector.parse()?,
        canary: spec.canary.map(|canary| canary.parse()).transpose()?,
        batch: Some(spec.batch).filter(|batch| *batch != 0),
        window: (!spec.window.is_empty()).then(|| spec.window.parse()).transpose()?,
        healthy_after: optional_duration_from_wire(spec.healthy_after)?
            .unwrap_or(DEFAULT_HEALTHY_AFTER),
        fall_back_after: optional_duration_from_wire(spec.fall_back_after)?
            .unwrap_or(DEFAULT_FALL_BACK_AFTER),
    })
}

/// An update, once for each page of its nodes. There is always a first page.
fn parts(state: &State, name: &ArtifactName, record: &UpdateRecord) -> Vec<Update> {
    let nodes: Vec<_> = record.nodes(state).map(|(id, _)| view_node(state, record, id)).collect();
    let (summary, mut pages) = (view(state, name, record), nodes.chunks(NODES_PER_MESSAGE));
    let first = pages.next().unwrap_or_default();
    let part = |nodes: &[UpdateNode]| Update { nodes: nodes.into(), ..summary.clone() };
    std::iter::once(first).chain(pages).map(part).collect()
}

fn view(state: &State, name: &ArtifactName, record: &UpdateRecord) -> Update {
    let waits_for = || rollout::describe(state, name, record, Timestamp::now());
    let (rollout, reason) = match &record.halted {
        Some(why) => ("halted", why.clone()),
        None if record.is_paused => ("paused", waits_for()),
        None if record.is_complete => ("complete", String::new()),
        None => ("rolling", waits_for()),
    };
    let spec = &record.spec;
    Update {
        artifact: name.to_string(),
        digest: record.digest.to_string(),
        spec: Some(UpdateSpec {
            selector: spec.selector.to_string(),
            canary: spec.canary.as_ref().map(ToString::to_string),
            batch: spec.batch.unwrap_or(0),
            window: spec.window.as_ref().map(ToString::to_string).unwrap_or_default(),
            healthy_after: Some(duration_to_wire(spec.healthy_after)),
            fall_back_after: Some(duration_to_wire(spec.fall_back_after)),
        }),
        started: Some(time_to_wire(record.started)),
        rollout: rollout.into(),
        reason,
        nodes: Vec::new(),
    }
}

fn view_node(state: &State, record: &UpdateRecord, id: NodeId) -> UpdateNode {
    let software = updates::software(state, id);
    let (progress, report) =
        software.map_or((UpdateState::Waiting, None), |it| record.progress(it));
    let reason = match (software, progress) {
        (None, _) => Some("its release cannot update itself; update it by hand once".into()),
        (Some(software), UpdateState::Committed) => (software.digest != record.digest)
            .then(|| format!("it has since been given {}", software.digest)),
        (_, UpdateState::FellBack) => report.and_then(|report| report.reason.clone()),
        (_, UpdateState::Trying) if !state.is_present(id) => Some("it is restarting".into()),
        _ if !state.is_present(id) => Some("it is not connected".into()),
        _ => report.and_then(|report| report.reason.clone()),
    };
    UpdateNode {
        id: id.to_string(),
        name: state.name(&id),
        state: progress.to_string(),
        reason: reason.unwrap_or_default(),
        log: report.map(|report| report.log.clone()).unwrap_or_default(),
    }
}
