//! Reading the audit log, and following it.

use hearth_model::{Reason, Refusal};
use hearth_proto::convert::{time_from_wire, time_to_wire};
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Outbox, StreamReply, serve};
use crate::records::{AuditId, AuditRecord, Record, RefusalRecord};
use crate::store::{State, Store};

const PAGE: usize = 256;

serve! { audit_service_server::AuditService:
    read_audit(ReadAuditRequest) -> ReadAuditResponse as ReadAuditStream;
}

async fn read_audit(call: Call, asked: ReadAuditRequest) -> StreamReply<ReadAuditResponse> {
    let since = time_from_wire(asked.since).unwrap_or(Timestamp::MIN);
    call.stream(|outbox| read(call.store.clone(), since, asked.follow, outbox))
}

async fn read(
    store: Store,
    since: Timestamp,
    follow: bool,
    outbox: Outbox<ReadAuditResponse>,
) -> Result<(), Refusal> {
    let mut feed = store.changes().audit_feed();
    let mut backlog = in_order(&store.cached(), since);
    for page in backlog.chunks(PAGE) {
        let entries = page.iter().filter_map(|id| view(&store.cached(), id)).collect();
        outbox.send(ReadAuditResponse { entries }).await?;
    }
    if !follow {
        return Ok(());
    }
    backlog.sort();
    loop {
        let behind = |_| {
            Refusal::new(
                Reason::Unavailable,
                "the reader fell too far behind; read the audit log again",
            )
        };
        let id = feed.recv().await.map_err(behind)?;
        let entry = view(&store.cached(), &id);
        if let Some(entry) =
            entry.filter(|_| id.time >= since && backlog.binary_search(&id).is_err())
        {
            outbox.send(ReadAuditResponse { entries: vec![entry] }).await?;
        }
    }
}

/// Each kind is in the order of writing, which no clock can upset. The kinds are merged by time, since
/// a restore writes one after the other.
fn in_order(state: &State, since: Timestamp) -> Vec<AuditId> {
    let mut refusals = as_written::<RefusalRecord>(state, since).peekable();
    let mut merged = Vec::new();
    for change in as_written::<AuditRecord>(state, since) {
        merged.extend(std::iter::from_fn(|| refusals.next_if(|refusal| *refusal < change)));
        merged.push(change);
    }
    merged.extend(refusals);
    merged
}

fn as_written<T: Record<Id = AuditId>>(
    state: &State,
    since: Timestamp,
) -> impl Iterator<Item = AuditId> {
    let recent = state.table::<T>().range(AuditId { time: since, salt: 0 }..);
    let mut entries: Vec<_> = recent.map(|(id, (revision, _))| (*revision, *id)).collect();
    entries.sort();
    entries.into_iter().map(|(_, id)| id)
}

fn view(state: &State, id: &AuditId) -> Option<AuditEntry> {
    let refusal = || state.get::<RefusalRecord>(id).map(|refusal| (&refusal.0, "refused"));
    let (record, outcome) = state
        .get::<AuditRecord>(id)
        .map(|change| (change, if change.failed { "failed" } else { "ok" }))
        .or_else(refusal)?;
    Some(AuditEntry {
        id: id.to_string(),
        time: Some(time_to_wire(id.time)),
        actor: record.actor.clone(),
        action: record.action.clone(),
        target: record.target.clone(),
        target_name: record.target_name.clone().unwrap_or_default(),
        outcome: outcome.into(),
        detail: record.detail.clone(),
        address: record.address.map(|address| address.to_string()).unwrap_or_default(),
    })
}
