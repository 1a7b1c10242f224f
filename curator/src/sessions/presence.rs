//! Which nodes are connected to this curator.
//!
//! Connects and disconnects are written in batches, under the curator's lease. Nothing is written between them:
//! HTTP/2 pings find a silent node, and end its stream.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_model::{Address, NodeId, NodeName, Reason, Refusal};
use hearth_supervisor::StopSignal;
use jiff::Timestamp;
use tokio::sync::Notify;

use crate::audit::{AuditEvent, Target};
use crate::records::{
    FORMAT_LEVEL, MemberRecord, NodeRecord, PresenceId, PresenceRecord, StatusRecord, encode,
};
use crate::store::{Store, Txn, lock};

const LEASE_TTL: Duration = Duration::from_secs(10);
const LEASE_RENEWAL: Duration = Duration::from_secs(3);
const BRIEFLY: Duration = Duration::from_millis(500);
/// Each node takes two of the 128 comparisons that etcd allows a transaction.
const BATCH: usize = 60;
/// etcd takes a request of up to 1.5 MiB.
const BATCH_BYTES: usize = 512 << 10;
const MAX_INSTANCES: usize = 8;

/// What a node says of itself.
#[derive(Clone)]
pub(crate) struct Report {
    pub name: Option<NodeName>,
    /// Its `last_seen` is set when it is written.
    pub status: StatusRecord,
}

/// The streams that nodes hold to this curator.
#[derive(Clone, Default)]
pub(crate) struct Connections {
    entries: Arc<Mutex<Entries>>,
    changed: Arc<Notify>,
}

#[derive(Default)]
struct Entries {
    /// Each node's open streams. A new one often comes before the old one is found dead.
    streams: BTreeMap<NodeId, BTreeMap<u64, Instance>>,
    streams_opened: u64,
    /// The nodes whose records are out of date.
    unpublished: BTreeMap<NodeId, Change>,
}

#[derive(Default)]
struct Change {
    report: Option<Box<Report>>,
    /// Whether its streams have changed. A report alone leaves its presence as it is.
    has_moved: bool,
}

/// A node, its presence if it is here, and what has changed.
type News = (NodeId, Option<PresenceRecord>, Change);

/// A run of a daemon, with its address if it is a clone.
type Instance = (u64, Option<Address>);

/// Keeps a node present until dropped.
pub(crate) struct PresenceGuard {
    connections: Connections,
    node: NodeId,
    number: u64,
}

impl Connections {
    /// With its report, so that no one sees the node healthy beside what its last run has said.
    pub fn add(&self, node: NodeId, instance: u64, report: Option<Box<Report>>) -> PresenceGuard {
        let mut number = 0;
        self.change(node, |entries| {
            entries.streams_opened += 1;
            number = entries.streams_opened;
            entries.streams.entry(node).or_default().insert(number, (instance, None));
            if report.is_some() {
                entries.unpublished.insert(node, Change { report, has_moved: true });
            }
        });
        PresenceGuard { connections: self.clone(), node, number }
    }

    pub fn backlog(&self) -> usize {
        lock(&self.entries).unpublished.len()
    }

    fn change(&self, node: NodeId, change: impl FnOnce(&mut Entries)) {
        let mut entries = lock(&self.entries);
        entries.unpublished.entry(node).or_default().has_moved = true;
        change(&mut entries);
        self.changed.notify_one();
    }

    /// Waits for news, and takes a batch of it.
    async fn next_batch(&self) -> Vec<News> {
        loop {
            let batch: Vec<_> = {
                let Entries { streams, unpublished, .. } = &mut *lock(&self.entries);
                let news = std::iter::from_fn(|| unpublished.pop_first()).take(BATCH);
                let presence = |open: &BTreeMap<u64, Instance>| PresenceRecord {
                    instances: open.values().take(MAX_INSTANCES).cloned().collect(),
                };
                news.map(|(node, change)| (node, streams.get(&node).map(presence), change))
                    .collect()
            };
            if !batch.is_empty() {
                return batch;
            }
            self.changed.notified().await;
        }
    }
}

impl PresenceGuard {
    pub fn report(&self, report: Box<Report>) {
        let Connections { entries, changed } = &self.connections;
        lock(entries).unpublished.entry(self.node).or_default().report = Some(report);
        changed.notify_one();
    }

    /// With an address, shows this stream as a clone's.
    pub fn mark(&self, clone_at: Option<Address>) {
        self.connections.change(self.node, |entries| {
            if let Some((_, address)) =
                entries.streams.get_mut(&self.node).and_then(|open| open.get_mut(&self.number))
            {
                *address = clone_at;
            }
        });
    }
}

impl Drop for PresenceGuard {
    fn drop(&mut self) {
        self.connections.change(self.node, |entries| {
            let open = entries.streams.entry(self.node).or_default();
            open.remove(&self.number);
            if open.is_empty() {
                entries.streams.remove(&self.node);
            }
        });
    }
}

/// The curator's lease in etcd. What is written under it goes when the curator does.
#[derive(Clone)]
pub(crate) struct Lease(Arc<AtomicI64>);

impl Lease {
    pub fn id(&self) -> i64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// The task that writes the connections to the store.
pub(crate) struct Publisher {
    pub(super) store: Store,
    pub(super) curator: NodeId,
    pub(super) lease: Lease,
    pub(super) connections: Connections,
}

impl Publisher {
    /// Replaces what this curator's last run left with a record of its own presence.
    pub async fn start(store: Store, curator: NodeId) -> Result<Self, Refusal> {
        let lease = store.etcd().grant_lease(LEASE_TTL).await?;
        let own = PresenceId { node: curator, curator };
        let start = |txn: &mut Txn| {
            let all = txn.unguarded().all::<PresenceRecord>().map(|(id, _)| id);
            let stale: BTreeSet<_> =
                all.filter(|id| id.curator == curator && **id != own).take(BATCH).collect();
            stale.iter().for_each(|id| txn.delete::<PresenceRecord>(id));
            txn.put_leased(&own, &PresenceRecord::default(), lease);
            if !txn.unguarded().is_damaged::<MemberRecord>(&curator)
                && let Some(member) = txn.get::<MemberRecord>(&curator)
            {
                txn.put(&curator, &MemberRecord { format_level: FORMAT_LEVEL, ..member.clone() });
            }
            Ok(stale.len() == BATCH)
        };
        while store.transact(start).await? {}
        let lease = Lease(Arc::new(lease.into()));
        Ok(Self { store, curator, lease, connections: Connections::default() })
    }

    pub async fn run(self, stop: StopSignal) -> anyhow::Result<()> {
        let etcd = self.store.etcd();
        tokio::select! {
            Err(failed) = self.keep_lease() => Err(failed.into()),
            failed = self.publish() => Ok(failed?),
            () = stop.raised() => {
                // If this does not get through, the lease runs out.
                let _ = tokio::time::timeout(BRIEFLY, etcd.revoke_lease(self.lease.id())).await;
                Ok(())
            }
        }
    }

    /// A lease runs out when a member is overloaded. To drop every node then would only add to the load.
    async fn keep_lease(&self) -> Result<Infallible, Refusal> {
        let etcd = self.store.etcd();
        loop {
            let lost = etcd.keep_lease(self.lease.id(), LEASE_RENEWAL).await;
            tracing::warn!("{lost}; it takes another, and lists its nodes again");
            self.lease.0.store(etcd.grant_lease(LEASE_TTL).await?, Ordering::Relaxed);
            self.connections.change(self.curator, |Entries { streams, unpublished, .. }| {
                streams
                    .keys()
                    .for_each(|node| unpublished.entry(*node).or_default().has_moved = true);
            });
        }
    }

    /// Giving up would disconnect every node, so this waits out what etcd gets over by itself.
    async fn persist<T>(
        &self,
        rule: impl Fn(&mut Txn) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        loop {
            match self.store.transact(&rule).await {
                Err(refusal) if refusal.reason == Reason::Unavailable => {
                    tokio::time::sleep(BRIEFLY).await
                }
                outcome => return outcome,
            }
        }
    }

    async fn publish(&self) -> Result<(), Refusal> {
        loop {
            let (batch, now) = (self.connections.next_batch().await, Timestamp::now());
            // A node's record can be large, so each rename has a transaction to itself.
            for (id, _, Change { report, .. }) in &batch {
                let Some(name) = report.as_ref().and_then(|report| report.name.as_ref()) else {
                    continue;
                };
                if self.store.cached().get::<NodeRecord>(id).is_some_and(|node| node.name != *name)
                {
                    self.persist(|txn| rename(txn, *id, name)).await?;
                }
            }
            for part in self.split(&batch) {
                let write_all = |txn: &mut Txn| {
                    part.iter().for_each(|(node, here, change)| {
                        self.write(txn, *node, here.as_ref(), change, now)
                    });
                    Ok(())
                };
                self.persist(write_all).await?;
            }
        }
    }

    /// Cuts a batch into parts that each fit a transaction. The status of a node with many services is large.
    fn split<'a>(&self, batch: &'a [News]) -> Vec<&'a [News]> {
        let (state, mut bytes) = (self.store.cached(), 0);
        let size = |(node, _, Change { report, .. }): &News| {
            let status = report.as_ref().map(|report| &report.status).or(state.get(node));
            status.map_or(0, |status| encode(status).len())
        };
        let is_in_part = |one: &News, next: &News| {
            bytes = if bytes == 0 { size(one) } else { bytes } + size(next);
            let fits = bytes <= BATCH_BYTES;
            bytes *= usize::from(fits);
            fits
        };
        batch.chunk_by(is_in_part).collect()
    }

    fn write(
        &self,
        txn: &mut Txn,
        node: NodeId,
        here: Option<&PresenceRecord>,
        Change { report, has_moved }: &Change,
        now: Timestamp,
    ) {
        let presence_id = PresenceId { node, curator: self.curator };
        match here {
            _ if !has_moved => {}
            Some(presence) => txn.put_leased(&presence_id, presence, self.lease.id()),
            None if node == self.curator => {
                txn.put_leased(&presence_id, &PresenceRecord::default(), self.lease.id())
            }
            None => txn.delete::<PresenceRecord>(&presence_id),
        }
        // A deleted node has no status, and gets none.
        let reported = report.as_ref().map(|report| &report.status);
        let repaired = reported.filter(|_| txn.unguarded().is_damaged::<StatusRecord>(&node));
        if let Some(old) = txn.get::<StatusRecord>(&node).or(repaired) {
            let status = reported.unwrap_or(old);
            txn.put(&node, &StatusRecord { last_seen: now, ..status.clone() });
        }
    }
}

fn rename(txn: &mut Txn, id: NodeId, name: &NodeName) -> Result<(), Refusal> {
    if let Some(node) = txn.get::<NodeRecord>(&id)
        && txn.put(&id, &NodeRecord { name: name.clone(), ..node.clone() })
    {
        txn.describe(format_args!("it was {}", node.name));
        let event =
            AuditEvent { actor: format!("node:{id}"), address: None, action: "node.rename" };
        event.record(txn, &Target::named(id, name));
    }
    Ok(())
}
