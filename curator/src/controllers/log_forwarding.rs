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
/// With one more batch, a request is still below the mebibyte that nginx takes by default.
const BYTES_PER_REQUEST: usize = 256 << 10;
/// What OTLP's JSON adds.
const BYTES_PER_LINE: usize = 200;
const AUDIT_ENTRIES_PER_REQUEST: usize = 256;
const RETRY: Duration = Duration::from_secs(3);
/// Lets a burst of audit entries go as one request, with one write after it.
const GATHER: Duration = Duration::from_millis(500);

pub(crate) struct LogForwarder {
    store: Store,
    queue: mpsc::Sender<Batch>,
    queued: tokio::sync::Mutex<mpsc::Receiver<Batch>>,
    problem: Mutex<Option<String>>,
    /// Lines that are dropped, and requests that were taken.
    rejected: AtomicU64,
    taken: AtomicU64,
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
            taken: AtomicU64::new(0),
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
                    .map(|line| line.message.len() + line.path.len() + BYTES_PER_LINE)
                    .sum::<usize>();
                batches.push(batch);
                next = if bytes < BYTES_PER_REQUEST { queued.try_recv().ok() } else { None };
            }
            while is_on(&self.store.cached()) {
                match self.send(&batches).await {
                    None => sleep(RETRY).await,
                    Some(Delivery::Taken) => break,
                    Some(Delivery::Rejected) => {
                        self.count_rejected(&batches);
                        break;
                    }
                }
            }
        }
    }

    async fn forward_audit(&self) -> Infallible {
        let (mut settings, mut rejection) = (self.store.changes().subscribe(None), None);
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
            if !matches!(self.send_audit([batch], cursor, &mut rejection).await, Ok(true)) {
                sleep(RETRY).await;
            }
        }
    }

    /// Entries that are rejected are given up only if that happens again after the receiver has taken other lines. Then
    /// the fault is their own, such as their age. `rejection` has the count of taken requests at the first.
    async fn send_audit(
        &self,
        batch: [Batch; 1],
        cursor: AuditCursorRecord,
        rejection: &mut Option<u64>,
    ) -> Result<bool, Refusal> {
        if !self.store.etcd().status().await?.is_leader {
            return Ok(false);
        }
        let before = self.taken.load(Ordering::Relaxed);
        match self.send(&batch).await {
            Some(Delivery::Taken) => {}
            Some(Delivery::Rejected)
                if *rejection.get_or_insert(self.taken.load(Ordering::Relaxed)) < before =>
            {
                self.count_rejected(&batch)
            }
            _ => return Ok(false),
        }
        *rejection = None;
        self.store.transact(|txn| Ok(txn.put(&Only, &cursor))).await
    }

    fn count_rejected(&self, batches: &[Batch]) {
        self.rejected
            .fetch_add(batches.iter().map(|one| one.lines.len() as u64).sum(), Ordering::Relaxed);
    }

    /// `None` if the lines have not arrived.
    async fn send(&self, batches: &[Batch]) -> Option<Delivery> {
        let config = self
            .store
            .cached()
            .get::<ClusterRecord>(&Only)
            .map(|cluster| cluster.config.remote.clone());
        let outcome =
            async { Box::pin(Receiver::new(&config.unwrap_or_default())?.send(batches)).await }
                .await;
        let problem = match &outcome {
            Ok(Delivery::Taken) => {
                self.taken.fetch_add(1, Ordering::Relaxed);
                None
            }
            Ok(Delivery::Rejected) => Some("it rejects lines as wrong or too large".into()),
            Err(error) => Some(one_line(&error.to_string())),
        };
        let before = std::mem::replace(&mut *lock(&self.problem), problem.clone());
        // Only the first, since this line is itself sent.
        if let Some(problem) = problem.filter(|_| before.is_none()) {
            tracing::warn!("logs do not arrive at log_url: {problem}");
        }
        outcome.ok()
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
