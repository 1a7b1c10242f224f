//! Passes nodes' lines and the audit log on to `log_url`. Only members call the receiver, or know its secret.
//!
//! Lines wait in a bounded queue, and a node that finds it full keeps its own. The audit log is its own queue: a record
//! says how far it has been sent, so an entry may arrive twice, and is not lost.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_model::remote::RemoteConfig;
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
    receiver: ReceiverCache,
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
            receiver: ReceiverCache::default(),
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
        let mut backlog = AuditBacklog::default();
        loop {
            if !is_on(&self.store.cached()) {
                settings.changed().await;
                continue;
            }
            let mut entries = self.store.changes().audit_feed();
            let Some((batch, cursor)) = unsent_audit(&self.store.cached(), &mut backlog) else {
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
        let outcome = async {
            let receiver = self.receiver.get(*config.unwrap_or_default())?;
            Box::pin(receiver.send(batches)).await
        }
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

/// The receiver of the latest settings. Making one parses the CAs, and builds a TLS configuration.
#[derive(Default)]
struct ReceiverCache {
    latest: Mutex<Option<(RemoteConfig, Arc<Receiver>)>>,
}

impl ReceiverCache {
    fn get(&self, config: RemoteConfig) -> Result<Arc<Receiver>, hearth_remote::Error> {
        let mut latest = lock(&self.latest);
        if let Some((_, receiver)) = latest.as_ref().filter(|(own, _)| *own == config) {
            return Ok(receiver.clone());
        }
        let receiver = Arc::new(Receiver::new(&config)?);
        *latest = Some((config, receiver.clone()));
        Ok(receiver)
    }
}

/// The audit entries that wait to be sent. The tables are in the order of time, so finding these takes a pass over the
/// whole log. One pass serves all the requests that they take, and all the repeats of those.
#[derive(Default)]
struct AuditBacklog {
    /// Each after its revision, in the order of writing.
    entries: VecDeque<(i64, AuditId)>,
}

impl AuditBacklog {
    /// The next lines after the revision `sent`, and the revision that they end with. A revision is never split.
    fn next_lines(&mut self, state: &State, sent: i64) -> Option<(Vec<Line>, i64)> {
        while let Some((revision, id)) = self.entries.front()
            && (*revision <= sent || audit_line(state, *revision, id).is_none())
        {
            self.entries.pop_front();
        }
        if self.entries.is_empty() {
            let changes = state.table::<AuditRecord>().iter().map(|(id, (at, _))| (*at, *id));
            let refusals = state.table::<RefusalRecord>().iter().map(|(id, (at, _))| (*at, *id));
            let mut unsent: Vec<_> = changes.chain(refusals).filter(|(at, _)| *at > sent).collect();
            unsent.sort_unstable();
            self.entries = unsent.into();
        }
        let (last, _) = *self.entries.get(AUDIT_ENTRIES_PER_REQUEST).or(self.entries.back())?;
        let due = self.entries.iter().take_while(|(revision, _)| *revision <= last);
        Some((due.filter_map(|(revision, id)| audit_line(state, *revision, id)).collect(), last))
    }
}

fn is_on(state: &State) -> bool {
    state
        .get::<ClusterRecord>(&Only)
        .is_some_and(|cluster| !cluster.config.remote.log_url.is_empty())
}

/// The next entries in the order of writing, and the cursor that follows them.
fn unsent_audit(state: &State, backlog: &mut AuditBacklog) -> Option<(Batch, AuditCursorRecord)> {
    let cluster = state.get::<ClusterRecord>(&Only)?;
    // A restore numbers the revisions afresh.
    let cursor =
        state.get::<AuditCursorRecord>(&Only).filter(|cursor| cursor.epoch == cluster.epoch);
    let (lines, revision) =
        backlog.next_lines(state, cursor.map_or(0, |cursor| cursor.revision))?;
    let batch = Batch { host: cluster.config.domain.to_string(), node_id: String::new(), lines };
    Some((batch, AuditCursorRecord { epoch: cluster.epoch, revision }))
}

/// `None` if the entry has been dropped since that revision, or written again. A later pass finds the latter.
fn audit_line(state: &State, revision: i64, id: &AuditId) -> Option<Line> {
    let (written, entry, outcome) = match state.table::<AuditRecord>().get(id) {
        Some((written, entry)) => (written, entry, if entry.failed { "failed" } else { "ok" }),
        None => {
            let (written, refusal) = state.table::<RefusalRecord>().get(id)?;
            (written, &refusal.0, "refused")
        }
    };
    (*written == revision).then(|| line(id, entry, outcome))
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

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::records::Record;

    const ENTRY: &[u8] = br#"{"actor":"a","action":"b","target":"","detail":""}"#;

    /// Every seventh is a refusal. The times run backwards, so the tables are not in the order of writing.
    fn path(number: i64) -> String {
        let id = AuditId { time: Timestamp::from_second(10_000 - number).unwrap(), salt: 0 };
        if number % 7 == 0 { RefusalRecord::path(&id) } else { AuditRecord::path(&id) }
    }

    fn log(count: i64, revision_of: fn(i64) -> i64) -> State {
        let mut state = State::default();
        for number in 1..=count {
            state.apply(&path(number), revision_of(number), Some(ENTRY)).unwrap();
        }
        state
    }

    /// The numbers of the entries in each request.
    fn drain(backlog: &mut AuditBacklog, state: &State, mut sent: i64) -> Vec<Vec<i64>> {
        let mut requests = Vec::new();
        while let Some((lines, last)) = backlog.next_lines(state, sent) {
            requests.push(lines.iter().map(|line| 10_000 - line.time.as_second()).collect());
            sent = last;
        }
        requests
    }

    #[test]
    fn one_pass_over_the_log_serves_many_requests_and_loses_no_entry() {
        let (mut state, mut backlog) = (log(600, |number| number), AuditBacklog::default());
        let (_, sent) = backlog.next_lines(&state, 0).unwrap();
        assert_eq!((sent, backlog.next_lines(&state, 0).unwrap().1), (257, 257));

        state.apply(&path(258), 601, None).unwrap();
        state.apply(&path(300), 602, Some(ENTRY)).unwrap();
        state.apply(&path(601), 603, Some(ENTRY)).unwrap();
        // The later writes have a request of their own, since only the second pass sees them.
        let expected: [Vec<i64>; 3] =
            [(259..300).chain(301..=515).collect(), (516..=600).collect(), vec![300, 601]];
        assert_eq!(drain(&mut backlog, &state, sent), expected);
    }

    #[test]
    fn the_entries_of_one_revision_go_together() {
        let state = log(500, |number| (number + 99) / 100);
        let requests = drain(&mut AuditBacklog::default(), &state, 0);
        assert_eq!(requests.iter().map(Vec::len).collect::<Vec<_>>(), [300, 200]);
    }

    #[test]
    fn a_receiver_is_made_again_only_for_new_settings() {
        let cache = ReceiverCache::default();
        let [first, same, other] = ["a", "a", "b"].map(|host| {
            let mut config = RemoteConfig::default();
            config.log_url = format!("syslog+tls://{host}.test");
            cache.get(config).unwrap()
        });
        assert!(Arc::ptr_eq(&first, &same) && !Arc::ptr_eq(&same, &other));
    }
}
