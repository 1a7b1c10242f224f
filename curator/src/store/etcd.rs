//! The calls to the local etcd, each with a deadline.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use etcd_client::{
    Client, Compare, CompareOp, ConnectOptions, GetOptions, PutOptions, Txn, TxnOp, WatchOptions,
    WatchStream,
};
use hearth_model::{Reason, Refusal};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep};
use tonic::transport::Endpoint;

use super::StoreKeys;
use super::txn::{Plan, Put};

const CALL_DEADLINE: Duration = Duration::from_secs(5);
/// How often a call that is held up looks for a new leader.
const ELECTION_CHECK: Duration = Duration::from_millis(40);
/// etcd's words for a call that a change of leader has interrupted.
const ELECTION_ERRORS: [&str; 4] =
    ["no leader", "leader changed", "proposal dropped", "request timed out"];
/// gRPC's own limit. The peer is the local etcd, and a page or a batch of events can be large.
pub(super) const MAX_MESSAGE_BYTES: usize = i32::MAX as usize;

/// A connection to the local etcd.
#[derive(Clone)]
pub struct Etcd {
    pub(super) client: Client,
    /// The latest Raft term seen.
    term: watch::Sender<u64>,
    /// Held by the one call that looks for a new term on behalf of all.
    term_check: Arc<Mutex<()>>,
    pub(super) data_dir: Option<Arc<Path>>,
}

/// What the local etcd says of itself, when it has a leader.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EtcdStatus {
    /// Such as `3.5.16`.
    pub version: String,
    pub is_leader: bool,
    pub(super) leader: u64,
    pub(crate) revision: i64,
    /// The size of its database, and how much of that is in use.
    pub(crate) size: u64,
    pub(crate) used: u64,
    /// A member has reached its quota, and the cluster takes no writes.
    pub is_full: bool,
}

impl Etcd {
    /// For the etcd at this Unix socket, which need not be there yet.
    pub async fn at(socket: &Path) -> Result<Self, Refusal> {
        let socket = socket.to_owned();
        let dial = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        let channel = Endpoint::from_static("http://etcd").connect_with_connector_lazy(dial);
        // With this, an etcd that has lost its leader ends the watch, and so the curator's streams.
        let options = ConnectOptions::new().with_require_leader(true);
        let client =
            call(Client::from_channel(etcd_client::Channel::Tonic(channel), Some(options))).await?;
        Ok(Self { client, term: watch::Sender::new(0), term_check: Arc::default(), data_dir: None })
    }

    /// Says where its data is, so that it is not defragmented without room on that disk.
    pub fn with_data_dir(self, dir: &Path) -> Self {
        Self { data_dir: Some(dir.into()), ..self }
    }

    /// Waits, for as long as it takes, until it is a voter with a leader, and answers a read.
    pub async fn serving(&self) {
        let start = Instant::now();
        while self.revision().await.is_err() {
            sleep(
                (start.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(100)),
            )
            .await;
        }
    }

    /// The reason is `TimedOut` only if etcd is there and does not answer.
    pub async fn status(&self) -> Result<EtcdStatus, Refusal> {
        let reply = in_time(self.client.maintenance_client().status()).await;
        let reply = reply
            .map_err(|late| Refusal::new(Reason::TimedOut, late.message))?
            .map_err(describe)?;
        if reply.leader() == 0 {
            return Err(Refusal::new(Reason::Unavailable, "etcd has no leader"));
        }
        self.term.send_if_modified(|term| {
            std::mem::replace(term, reply.raft_term()) != reply.raft_term()
        });
        Ok(EtcdStatus {
            version: reply.version().into(),
            is_leader: reply.header().is_some_and(|header| header.member_id() == reply.leader()),
            leader: reply.leader(),
            revision: revision_of(reply.header()),
            size: reply.db_size().unsigned_abs(),
            used: reply.raft_used_db_size().unsigned_abs(),
            is_full: reply.errors().iter().any(|error| error.contains("NOSPACE")),
        })
    }

    /// The latest revision, by a linearizable read.
    pub(crate) async fn revision(&self) -> Result<i64, Refusal> {
        let read = |client: Client| async move {
            client.kv_client().get("/", Some(GetOptions::new().with_count_only())).await
        };
        Ok(revision_of(self.through_elections(read).await?.header()))
    }

    /// Watches every key, so that every revision brings an event.
    pub(crate) async fn watch_after(&self, revision: i64) -> Result<WatchStream, Refusal> {
        let options = WatchOptions::new().with_all_keys().with_start_revision(revision + 1);
        let mut watches = self.client.watch_client().max_decoding_message_size(MAX_MESSAGE_BYTES);
        call(watches.watch("", Some(options))).await
    }

    /// Returns whether the plan's expectations held, and the revision that came of it. They make it
    /// safe to send twice: the second time they do not hold.
    pub(crate) async fn commit(
        &self,
        plan: Plan,
        keys: &StoreKeys,
    ) -> Result<(bool, i64), Refusal> {
        self.commit_together(&[&plan], keys).await
    }

    /// All of them or none. They must agree on each path, and only one may write it.
    pub(super) async fn commit_together(
        &self,
        plans: &[&Plan],
        keys: &StoreKeys,
    ) -> Result<(bool, i64), Refusal> {
        let expected: BTreeMap<_, _> = plans.iter().flat_map(|plan| &plan.expected).collect();
        let expected = expected
            .into_iter()
            .map(|(path, at)| Compare::mod_revision(path.as_str(), CompareOp::Equal, *at));
        let writes = plans.iter().flat_map(|plan| &plan.writes).map(|(path, put)| match put {
            Some(put) if path == super::cipher::KEYS_PATH => {
                TxnOp::put(path.as_str(), put.json.as_slice(), None)
            }
            Some(put) => {
                let value = keys.encrypt(path, &put.json);
                TxnOp::put(path.as_str(), value, Some(PutOptions::new().with_lease(put.lease)))
            }
            None => TxnOp::delete(path.as_str(), None),
        });
        let txn =
            Txn::new().when(expected.collect::<Vec<_>>()).and_then(writes.collect::<Vec<_>>());
        let point = |when| {
            for plan in plans {
                hearth_faults::point(format_args!("store {}: {when}", Kinds(&plan.writes)));
            }
        };
        point("before");
        let send = |client: Client| {
            let txn = txn.clone();
            async move { client.kv_client().txn(txn).await }
        };
        let reply = self.through_elections(send).await?;
        point("after");
        Ok((reply.succeeded(), revision_of(reply.header())))
    }

    pub(crate) async fn grant_lease(&self, ttl: Duration) -> Result<i64, Refusal> {
        let grant = |client: Client| async move {
            client.lease_client().grant(ttl.as_secs().cast_signed(), None).await
        };
        Ok(self.through_elections(grant).await?.id())
    }

    pub(crate) async fn revoke_lease(&self, lease: i64) -> Result<(), Refusal> {
        let revoke = |client: Client| async move { client.lease_client().revoke(lease).await };
        self.through_elections(revoke).await.map(drop)
    }

    /// Keeps a lease alive, through changes of leader. Returns only once it is lost.
    pub(crate) async fn keep_lease(&self, lease: i64, interval: Duration) -> Refusal {
        let mut pause = interval;
        loop {
            sleep(pause).await;
            pause = match in_time(self.client.lease_client().keep_alive(lease)).await {
                Ok(Ok(_)) => interval,
                Ok(Err(error)) if error.to_string().contains("lease not found") => {
                    let message = "the curator's lease in etcd has expired";
                    return Refusal::new(Reason::Unavailable, message);
                }
                _ => interval / 10,
            };
        }
    }

    /// Makes a call that is safe to repeat. One that was sent to a dead leader would hang for seconds
    /// after there is another, so it is sent again as soon as there is.
    pub(super) async fn through_elections<T, Call>(
        &self,
        call: impl Fn(Client) -> Call,
    ) -> Result<T, Refusal>
    where
        Call: Future<Output = Result<T, etcd_client::Error>>,
    {
        let attempts = async {
            loop {
                let outcome = tokio::select! {
                    outcome = call(self.client.clone()) => outcome.map_err(describe),
                    () = self.new_term() => continue,
                };
                match outcome {
                    Err(refusal)
                        if ELECTION_ERRORS.iter().any(|words| refusal.message.contains(words)) =>
                    {
                        sleep(ELECTION_CHECK / 4).await;
                    }
                    outcome => return outcome,
                }
            }
        };
        in_time(attempts).await?
    }

    async fn new_term(&self) {
        let mut terms = self.term.subscribe();
        let look = async {
            sleep(ELECTION_CHECK).await;
            let _turn = self.term_check.lock().await;
            loop {
                drop(self.status().await);
                sleep(ELECTION_CHECK).await;
            }
        };
        tokio::select! {
            _ = terms.changed() => {}
            () = look => {}
        }
    }
}

/// The kinds of record that a transaction writes, such as `audit+nodes`. They name its crash points,
/// since how many other transactions come before it differs from run to run.
struct Kinds<'a>(&'a BTreeMap<String, Option<Put>>);

impl fmt::Display for Kinds<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds: BTreeSet<_> =
            self.0.keys().map(|path| path.split('/').nth(2).unwrap_or("keys")).collect();
        formatter.write_str(&Vec::from_iter(kinds).join("+"))
    }
}

pub(super) fn describe(error: etcd_client::Error) -> Refusal {
    let cause = match error {
        etcd_client::Error::GRpcStatus(status) => status.message().to_owned(),
        other => other.to_string(),
    };
    Refusal::new(Reason::Unavailable, format!("etcd is not serving: {cause}"))
}

/// Whether etcd no longer has the revision that was asked for. It says so in words alone.
pub(crate) fn is_compacted(refusal: &Refusal) -> bool {
    refusal.message.contains("has been compacted")
}

pub(super) async fn in_time<T>(work: impl Future<Output = T>) -> Result<T, Refusal> {
    let message = "etcd did not answer in time: it has no quorum, or its disk is full or slow";
    tokio::time::timeout(CALL_DEADLINE, work)
        .await
        .map_err(|_| Refusal::new(Reason::Unavailable, message))
}

pub(super) async fn call<T>(
    call: impl Future<Output = Result<T, etcd_client::Error>>,
) -> Result<T, Refusal> {
    in_time(call).await?.map_err(describe)
}

pub(super) fn revision_of(header: Option<&etcd_client::ResponseHeader>) -> i64 {
    header.map_or(0, etcd_client::ResponseHeader::revision)
}
