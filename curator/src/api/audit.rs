//! Reading the audit log, and following it.

use hearth_model::{Reason, Refusal, Selector};
use hearth_proto::convert::{time_from_wire, time_to_wire};
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Outbox, StreamReply, serve};
use crate::records::{AuditId, AuditRecord, Record, RefusalRecord};
use crate::rules::scope;
use crate::store::{State, Store};

const PAGE: usize = 256;

serve! { audit_service_server::AuditService:
    read_audit(ReadAuditRequest) -> ReadAuditResponse as ReadAuditStream;
}

async fn read_audit(call: Call, asked: ReadAuditRequest) -> StreamReply<ReadAuditResponse> {
    let since = time_from_wire(asked.since).unwrap_or(Timestamp::MIN);
    let reader = Reader { name: call.who.user()?.0.to_string(), scope: call.who.scope()?.clone() };
    call.stream(|outbox| read(call.store.clone(), reader, since, asked.follow, outbox))
}

struct Reader {
    name: String,
    scope: Selector,
}

impl Reader {
    /// A limited user sees what is done to their nodes, and what they have done to anything else.
    fn view(&self, state: &State, id: &AuditId) -> Option<AuditEntry> {
        view(state, id).filter(|entry| match entry.target.parse() {
            _ if self.scope.is_empty() => true,
            Ok(node) => scope::has_id(state, &self.scope, node),
            Err(_) => entry.actor == self.name,
        })
    }
}

async fn read(
    store: Store,
    reader: Reader,
    since: Timestamp,
    follow: bool,
    outbox: Outbox<ReadAuditResponse>,
) -> Result<(), Refusal> {
    let mut feed = store.changes().audit_feed();
    let mut backlog = in_order(&store.cached(), since);
    for page in backlog.chunks(PAGE) {
        let entries = page.iter().filter_map(|id| reader.view(&store.cached(), id)).collect();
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
        let entry = reader.view(&store.cached(), &id);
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
