//! A node's stored logs, what its machine looks like, and the lines that it sends for `log_url`.

use hearth_model::{InspectionTopic, Invalid, NodeId, Reason, Refusal};
use hearth_proto::MAX_LOG_BATCH_BYTES;
use hearth_proto::convert::{duration_to_wire, time_from_wire};
use hearth_proto::v1::*;
use hearth_remote::logs::{Batch, Line};
use prost::Message;

use super::inspection::check_filter;
use super::{Call, Reply, serve};
use crate::rules::{links, references};
use crate::store::Store;

serve! { diagnostic_service_server::DiagnosticService:
    read_stored_logs(ReadStoredLogsRequest) -> ReadStoredLogsResponse;
    inspect_node(InspectNodeRequest) -> InspectNodeResponse;
    send_logs(SendLogsRequest) -> SendLogsResponse;
}

async fn read_stored_logs(
    call: Call,
    asked: ReadStoredLogsRequest,
) -> Reply<ReadStoredLogsResponse> {
    let id = references::resolve(&call.store.cached(), call.who.scope()?, &asked.node)?;
    let filter = asked.filter.unwrap_or_default();
    check_filter(&filter.level, filter.path.len() + filter.contains.len())?;
    call.sessions.await_connection(id).await;
    let answer =
        call.sessions.ask(id, Question { stored_logs: Some(filter), ..Default::default() }).await?;
    Ok(ReadStoredLogsResponse {
        page: Some(answer.stored_logs.ok_or_else(|| too_old(&call.store, id))?),
    })
}

async fn inspect_node(call: Call, asked: InspectNodeRequest) -> Reply<InspectNodeResponse> {
    let id = references::resolve(&call.store.cached(), call.who.scope()?, &asked.node)?;
    let inspect = asked.topic.parse::<InspectionTopic>()?.to_string();
    call.sessions.await_connection(id).await;
    let answer = call.sessions.ask(id, Question { inspect, ..Default::default() }).await?;
    Ok(InspectNodeResponse { text: answer.inspection.ok_or_else(|| too_old(&call.store, id))? })
}

async fn send_logs(call: Call, asked: SendLogsRequest) -> Reply<SendLogsResponse> {
    let id = call.who.node()?;
    // An empty line takes far more room in memory than on the wire.
    if asked.encoded_len().max(asked.lines.len() * 16) > MAX_LOG_BATCH_BYTES {
        return Err(Invalid::new("a batch of lines has at most 64 KiB").into());
    }
    let (cap, mut pause) = (links::cap(&call.store.cached(), id, |limits| limits.upload), None);
    if let Some((rate, uplink)) = cap {
        pause =
            Some(call.sessions.uploads.charge(uplink, rate.time_for(asked.encoded_len())).await);
    }
    let line = |LogLine { time, level, path, message, .. }| Line {
        time: time_from_wire(time).unwrap_or_default(),
        level,
        path,
        message,
    };
    let (host, lines) =
        (call.store.cached().name(&id), asked.lines.into_iter().map(line).collect());
    Ok(SendLogsResponse {
        is_taken: call.logs.offer(Batch { host, node_id: id.to_string(), lines }),
        pause: pause.map(duration_to_wire),
    })
}

fn too_old(store: &Store, id: NodeId) -> Refusal {
    let name = store.cached().name(&id);
    Refusal::new(
        Reason::Conflict,
        format!("{name}, or its curator, runs a release that cannot answer this; update it"),
    )
}
