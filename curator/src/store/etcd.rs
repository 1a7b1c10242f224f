//! The calls to the local etcd, each with a deadline.

use std::path::Path;
use std::time::Duration;

use etcd_client::{
    Client, CompactionOptions, Compare, CompareOp, ConnectOptions, GetOptions, KeyValue,
    PutOptions, Txn, TxnOp, WatchOptions, WatchStream,
};
use hearth_model::{Reason, Refusal};
use hearth_supervisor::Backoff;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::Endpoint;

use super::StoreKeys;
use super::txn::Plan;

const CALL_DEADLINE: Duration = Duration::from_secs(5);
const START_DEADLINE: Duration = Duration::from_secs(20);
/// gRPC's own limit. The peer is the local etcd, and the first read is of the whole store.
const MAX_MESSAGE_BYTES: usize = i32::MAX as usize;

/// A connection to the local etcd.
#[derive(Clone)]
pub struct Etcd(Client);

/// One member, as etcd itself has it. Its name is its node's id.
pub(crate) struct EtcdMember {
    pub name: String,
    pub voter: bool,
    pub leader: bool,
}

impl Etcd {
    /// Waits until the etcd at this Unix socket has a leader and answers a read.
    pub async fn connect(socket: &Path) -> Result<Self, Refusal> {
        let socket = socket.to_owned();
        let dial = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        let channel = Endpoint::from_static("http://etcd").connect_with_connector_lazy(dial);
        // With this, an etcd that has lost its leader ends the watch, and so the curator's streams.
        let options = ConnectOptions::new().with_require_leader(true);
        let etcd = Self(
            call(Client::from_channel(etcd_client::Channel::Tonic(channel), Some(options))).await?,
        );
        let deadline = tokio::time::Instant::now() + START_DEADLINE;
        let mut backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(20));
        while let Err(refusal) = etcd.revision().await {
            if tokio::time::Instant::now() > deadline {
                return Err(refusal);
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
        Ok(etcd)
    }

    /// Such as `3.5.16`.
    pub async fn version(&self) -> Result<String, Refusal> {
        Ok(call(self.0.maintenance_client().status()).await?.version().into())
    }

    /// The latest revision, by a linearizable read.
    pub(crate) async fn revision(&self) -> Result<i64, Refusal> {
        let reply =
            call(self.0.kv_client().get("/", Some(GetOptions::new().with_count_only()))).await?;
        Ok(revision_of(reply.header()))
    }

    pub(crate) async fn read_all(&self) -> Result<(i64, Vec<KeyValue>), Refusal> {
        let mut kv = self.0.kv_client().max_decoding_message_size(MAX_MESSAGE_BYTES);
        let mut reply = call(kv.get("", Some(GetOptions::new().with_all_keys()))).await?;
        Ok((revision_of(reply.header()), reply.take_kvs()))
    }

    /// Watches every key, so that every revision brings an event.
    pub(crate) async fn watch_after(&self, revision: i64) -> Result<WatchStream, Refusal> {
        let options = WatchOptions::new().with_all_keys().with_start_revision(revision + 1);
        call(
            self.0
                .watch_client()
                .max_decoding_message_size(MAX_MESSAGE_BYTES)
                .watch("", Some(options)),
        )
        .await
    }

    /// Returns whether the plan's expectations held, and the revision that came of it.
    pub(crate) async fn commit(
        &self,
        plan: Plan,
        keys: &StoreKeys,
    ) -> Result<(bool, i64), Refusal> {
        let expected = plan
            .expected
            .into_iter()
            .map(|(path, at)| Compare::mod_revision(path, CompareOp::Equal, at));
        let writes = plan.writes.into_iter().map(|(path, put)| match put {
            Some(put) => {
                let value = keys.encrypt(&path, &put.json);
                TxnOp::put(path, value, Some(PutOptions::new().with_lease(put.lease)))
            }
            None => TxnOp::delete(path, None),
        });
        let txn =
            Txn::new().when(expected.collect::<Vec<_>>()).and_then(writes.collect::<Vec<_>>());
        hearth_faults::point(format_args!("transaction: before"));
        let reply = call(self.0.kv_client().txn(txn)).await?;
        hearth_faults::point(format_args!("transaction: after"));
        Ok((reply.succeeded(), revision_of(reply.header())))
    }

    /// Drops every version of every value that was replaced up to `revision`.
    pub(crate) async fn compact(&self, revision: i64) -> Result<(), Refusal> {
        call(self.0.kv_client().compact(revision, Some(CompactionOptions::new().with_physical())))
            .await
            .map(drop)
    }

    pub(crate) async fn grant_lease(&self, ttl: Duration) -> Result<i64, Refusal> {
        Ok(call(self.0.lease_client().grant(ttl.as_secs().cast_signed(), None)).await?.id())
    }

    /// Keeps a lease alive. Returns only once it is lost.
    pub(crate) async fn keep_lease(&self, lease: i64, interval: Duration) -> Result<(), Refusal> {
        let (mut keeper, mut replies) = call(self.0.lease_client().keep_alive(lease)).await?;
        loop {
            tokio::time::sleep(interval).await;
            call(keeper.keep_alive()).await?;
            if call(replies.message()).await?.is_none_or(|reply| reply.ttl() <= 0) {
                return Err(Refusal::new(
                    Reason::Unavailable,
                    "the curator's lease in etcd has run out",
                ));
            }
        }
    }

    pub(crate) async fn members(&self) -> Result<Vec<EtcdMember>, Refusal> {
        let (mut cluster, mut maintenance) = (self.0.cluster_client(), self.0.maintenance_client());
        let (list, status) =
            tokio::try_join!(call(cluster.member_list()), call(maintenance.status()))?;
        let members = list.members().iter().map(|member| EtcdMember {
            name: member.name().into(),
            voter: !member.is_learner(),
            leader: member.id() == status.leader(),
        });
        Ok(members.collect())
    }
}

pub(crate) fn describe(error: etcd_client::Error) -> Refusal {
    let cause = match error {
        etcd_client::Error::GRpcStatus(status) => status.message().to_owned(),
        other => other.to_string(),
    };
    Refusal::new(Reason::Unavailable, format!("etcd is not serving: {cause}"))
}

pub(crate) async fn in_time<T>(work: impl Future<Output = T>) -> Result<T, Refusal> {
    let late = |_| {
        Refusal::new(Reason::Unavailable, "etcd did not answer in time; is its disk full or slow?")
    };
    tokio::time::timeout(CALL_DEADLINE, work).await.map_err(late)
}

async fn call<T>(call: impl Future<Output = Result<T, etcd_client::Error>>) -> Result<T, Refusal> {
    in_time(call).await?.map_err(describe)
}

fn revision_of(header: Option<&etcd_client::ResponseHeader>) -> i64 {
    header.map_or(0, etcd_client::ResponseHeader::revision)
}
