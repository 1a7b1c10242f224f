//! Passes nodes' lines and the audit log on to `log_url`. Only members call the receiver, or know its secret.
//!
//! Lines wait in a bounded queue, and a node that finds it full keeps its own. The audit log is its own queue: a record
//! says how far it has been sent, so an entry may arrive twice, and is not lost.

use std::convert::Infallible;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hearth_model::{Refusal, one_line};
use hearth_remote::logs::{Batch, Delivery, Line, Receiver};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::records::{AuditCursorRecord, AuditId, AuditRecord, ClusterRecord, Only, RefusalRecord};
use crate::store::{State, Store, lock};

/// With the largest batches, that is 32 MiB.
const QUEUED_BATCHES: usize = 512;
/// Of messages. Receivers take requests of a few megabytes.
const BYTES_PER_REQUEST: usize = 512 << 10;
const AUDIT_ENTRIES_PER_REQUEST: usize = 256;
const RETRY: Duration = Duration::from_secs(3);
/// Lets a burst of audit entries go as one request, with one write after it.
const GATHER: Duration = Duration::from_millis(500);

pub(crate) struct LogForwarder {
    store: Store,
    queue: mpsc::Sender<Batch>,
    queued: tokio::sync::Mutex<mpsc::Receiver<Batch>>,
    problem: Mutex<Option<String>>,
    rejected: AtomicU64,
}

impl LogForwarder {
    pub fn new(store: Store) -> Self {
        let (queue, queued) = mpsc::channel(QUEUED_BATCHES);
        Self {
            store,
            queue,
            queued: queued.into(),
            problem: Mutex::default(),
            rejected: AtomicU64::new(0),
        }
    }

    /// Returns whether there was room.
    pub fn offer(&self, batch: Batch) -> bool {
        self.queue.try_send(batch).is_ok()
    }

    /// Why this curator's last attempt has failed, if it has.
    pub fn problem(&self) -> Option<String> {
        lock(&self.problem).clone().filter(|_| is_on(&self.store.cached()))
    }

    /// How many lines the receiver has refused for good.
    pub fn rejected(&self) -> u64 {
        self.rejected.load(Ordering::Relaxed)
    }

    pub async fn run(&self) -> Infallible {
        tokio::select! {
            never = self.forward_lines() => never,
            never = self.forward_audit() => never,
        }
    }

    async fn forward_lines(&self) -> Infallible {
        let mut queued = self.queued.lock().await;
        loop {
            let (mut batches, mut bytes, mut next) = (Vec::new(), 0, queued.recv().await);
            while let Some(batch) = next {
                bytes += batch
                    .lines
                    .iter()
                    .map(|line| line.message.len() + line.path.len() + 64)
                    .sum::<usize>();
                batches.push(batch);
                next = if bytes < BYTES_PER_REQUEST { queued.try_recv().ok() } else { None };
            }
            while is_on(&self.store.cached()) && !self.send(&batches).await {
                sleep(RETRY).await;
            }
        }
    }

    async fn forward_audit(&self) -> Infallible {
        let mut settings = self.store.changes().subscribe(None);
        loop {
            if !is_on(&self.store.cached()) {
                settings.changed().await;
                continue;
            }
            let mut entries = self.store.changes().audit_feed();
            let Some((batch, cursor)) = unsent_audit(&self.store.cached()) else {
                let _ = entries.recv().await;
                sleep(GATHER).await;
                continue;
            };
            if !matches!(self.send_audit(batch, cursor).await, Ok(true)) {
                sleep(RETRY).await;
            }
        }
    }

    async fn send_audit(&self, batch: Batch, cursor: AuditCursorRecord) -> Result<bool, Refusal> {
        if !self.store.etcd().status().await?.is_leader || !self.send(&[batch]).await {
            return Ok(false);
        }
        self.store.transact(|txn| Ok(txn.put(&Only, &cursor))).await
    }

    /// Returns whether the lines are done with.
    async fn send(&self, batches: &[Batch]) -> bool {
        let config = self
            .store
            .cached()
            .get::<ClusterRecord>(&Only)
            .map(|cluster| cluster.config.remote.clone());
        let outcome =
            async { Box::pin(Receiver::new(&config.unwrap_or_default())?.send(batches)).await }
                .await;
        let problem = match &outcome {
            Ok(Delivery::Taken) => None,
            Ok(Delivery::Rejected) => {
                self.rejected.fetch_add(
                    batches.iter().map(|one| one.lines.len() as u64).sum(),
                    Ordering::Relaxed,
                );
                Some("it has refused some lines as wrong or too large, and they are dropped".into())
            }
            Err(error) => Some(one_line(&error.to_string())),
        };
        let before = std::mem::replace(&mut *lock(&self.problem), problem.clone());
        // Only the first, since this line is itself sent.
        if let Some(problem) = problem.filter(|_| before.is_none()) {
            tracing::warn!("logs do not arrive at log_url: {problem}");
        }
        outcome.is_ok()
    }
}

fn is_on(state: &State) -> bool {
    state
        .get::<ClusterRecord>(&Only)
        .is_some_and(|cluster| !cluster.config.remote.log_url.is_empty())
}

/// The next entries in the order of writing, and the cursor that follows them.
fn unsent_audit(state: &State) -> Option<(Batch, AuditCursorRecord)> {
    let cluster = state.get::<ClusterRecord>(&Only)?;
    // A restore numbers the revisions afresh.
    let cursor =
        state.get::<AuditCursorRecord>(&Only).filter(|cursor| cursor.epoch == cluster.epoch);
    let changes = state.table::<AuditRecord>().iter().map(|(id, (revision, entry))| {
        (*revision, id, entry, if entry.failed { "failed" } else { "ok" })
    });
    let refusals = state
        .table::<RefusalRecord>()
        .iter()
        .map(|(id, (revision, entry))| (*revision, id, &entry.0, "refused"));
    let sent = cursor.map_or(0, |cursor| cursor.revision);
    let mut unsent: Vec<_> =
        changes.chain(refusals).filter(|(revision, ..)| *revision > sent).collect();
    unsent.sort_by_key(|(revision, id, ..)| (*revision, **id));
    let (revision, ..) = *unsent.get(AUDIT_ENTRIES_PER_REQUEST).or(unsent.last())?;
    let lines = unsent
        .iter()
        .take_while(|(own, ..)| *own <= revision)
        .map(|(_, id, entry, outcome)| line(id, entry, outcome));
    let batch = Batch {
        host: cluster.config.domain.to_string(),
        node_id: String::new(),
        lines: lines.collect(),
    };
    Some((batch, AuditCursorRecord { epoch: cluster.epoch, revision }))
}

fn line(id: &AuditId, entry: &AuditRecord, outcome: &str) -> Line {
    let message = json!({
        "id": id.to_string(),
        "actor": entry.actor,
        "action": entry.action,
        "target": entry.target,
        "target_name": entry.target_name,
        "outcome": outcome,
        "detail": entry.detail,
        "address": entry.address,
    });
    let level = if outcome == "ok" { "info" } else { "warn" };
    Line { time: id.time, level: level.into(), path: "audit".into(), message: message.to_string() }
}
