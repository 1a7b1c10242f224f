//! Which nodes are connected to this curator.
//!
//! Comings and goings are written in batches, under the curator's lease. Between them nothing is
//! written: HTTP/2 pings find a silent node, and end its stream.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_model::{Address, NodeId, NodeName, Reason, Refusal};
use hearth_supervisor::StopSignal;
use jiff::Timestamp;
use tokio::sync::Notify;

use crate::audit::{Deed, Target};
use crate::lock;
use crate::records::{
    Attendance, FORMAT_LEVEL, MemberRecord, NodeRecord, PresenceRecord, StatusRecord,
};
use crate::store::{Store, Txn};

const LEASE_TTL: Duration = Duration::from_secs(10);
const LEASE_RENEWAL: Duration = Duration::from_secs(3);
const BRIEFLY: Duration = Duration::from_millis(500);
/// Each node takes two of the 128 comparisons that etcd allows a transaction.
const BATCH: usize = 60;
const MAX_INSTANCES: usize = 8;

/// What a node says of itself.
#[derive(Clone)]
pub(crate) struct Report {
    pub name: Option<NodeName>,
    /// Its `last_seen` is set when it is written.
    pub status: StatusRecord,
}

#[derive(Clone, Default)]
pub(crate) struct Roll(Arc<(Mutex<Entries>, Notify)>);

#[derive(Default)]
struct Entries {
    /// Each node's open streams. A new one often comes before the old one is found dead.
    streams: BTreeMap<NodeId, BTreeMap<u64, Occupant>>,
    seats_made: u64,
    /// The nodes whose records are out of date, each with its news if it has any.
    unpublished: BTreeMap<NodeId, Option<Report>>,
}

/// A run of a daemon, with its address if it is a clone.
type Occupant = (u64, Option<Address>);

/// Keeps a node on the roll until dropped.
pub(crate) struct Seat {
    roll: Roll,
    node: NodeId,
    number: u64,
}

impl Roll {
    /// With its report, so that no one sees the node healthy beside what its last run has said.
    pub fn seat(&self, node: NodeId, instance: u64, report: Option<Report>) -> Seat {
        let mut number = 0;
        self.change(node, |entries| {
            entries.seats_made += 1;
            number = entries.seats_made;
            entries.streams.entry(node).or_default().insert(number, (instance, None));
            if report.is_some() {
                entries.unpublished.insert(node, report);
            }
        });
        Seat { roll: self.clone(), node, number }
    }

    fn change(&self, node: NodeId, change: impl FnOnce(&mut Entries)) {
        let mut entries = lock(&self.0.0);
        entries.unpublished.entry(node).or_default();
        change(&mut entries);
        self.0.1.notify_one();
    }

    /// Waits for news, and takes a batch of it: each node, its presence if it is here, and its report.
    async fn next_batch(&self) -> Vec<(NodeId, Option<PresenceRecord>, Option<Report>)> {
        loop {
            let batch: Vec<_> = {
                let Entries { streams, unpublished, .. } = &mut *lock(&self.0.0);
                let news = std::iter::from_fn(|| unpublished.pop_first()).take(BATCH);
                let presence = |seats: &BTreeMap<u64, Occupant>| PresenceRecord {
                    instances: seats.values().take(MAX_INSTANCES).cloned().collect(),
                };
                news.map(|(node, report)| (node, streams.get(&node).map(presence), report))
                    .collect()
            };
            if !batch.is_empty() {
                return batch;
            }
            self.0.1.notified().await;
        }
    }
}

impl Seat {
    pub fn report(&self, report: Report) {
        self.roll
            .change(self.node, |entries| drop(entries.unpublished.insert(self.node, Some(report))));
    }

    /// With an address, shows this stream as a clone's.
    pub fn mark(&self, clone_at: Option<Address>) {
        self.roll.change(self.node, |entries| {
            if let Some((_, address)) =
                entries.streams.get_mut(&self.node).and_then(|seats| seats.get_mut(&self.number))
            {
                *address = clone_at;
            }
        });
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.roll.change(self.node, |entries| {
            let seats = entries.streams.entry(self.node).or_default();
            seats.remove(&self.number);
            if seats.is_empty() {
                entries.streams.remove(&self.node);
            }
        });
    }
}

/// The task that writes the roll to the store.
pub(crate) struct Publisher {
    store: Store,
    curator: NodeId,
    lease: i64,
    roll: Roll,
}

impl Publisher {
    /// Replaces what this curator's last run left with a record of its own presence.
    pub async fn start(store: Store, curator: NodeId) -> Result<Self, Refusal> {
        let lease = store.etcd().grant_lease(LEASE_TTL).await?;
        let own = Attendance { node: curator, curator };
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
        Ok(Self { store, curator, lease, roll: Roll::default() })
    }

    pub fn lease(&self) -> i64 {
        self.lease
    }

    pub fn roll(&self) -> Roll {
        self.roll.clone()
    }

    pub async fn run(self, stop: StopSignal) -> anyhow::Result<()> {
        let etcd = self.store.etcd();
        tokio::select! {
            lost = etcd.keep_lease(self.lease, LEASE_RENEWAL) => Err(lost.into()),
            failed = self.publish() => Ok(failed?),
            () = stop.raised() => {
                // If this does not get through, the lease runs out.
                let _ = tokio::time::timeout(BRIEFLY, etcd.revoke_lease(self.lease)).await;
                Ok(())
            }
        }
    }

    /// Giving up would cut off every node, so this waits out what etcd gets over by itself.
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
            let (batch, now) = (self.roll.next_batch().await, Timestamp::now());
            // A node's record can be large, so each rename has a transaction to itself.
            for (id, _, report) in &batch {
                if let Some(name) = report.as_ref().and_then(|report| report.name.as_ref())
                    && self
                        .store
                        .cached()
                        .get::<NodeRecord>(id)
                        .is_some_and(|node| node.name != *name)
                {
                    let rename = |txn: &mut Txn| {
                        if let Some(node) = txn.get::<NodeRecord>(id)
                            && txn.put(id, &NodeRecord { name: name.clone(), ..node.clone() })
                        {
                            txn.describe(format_args!("it was {}", node.name));
                            let deed = Deed {
                                actor: format!("node:{id}"),
                                address: None,
                                action: "node.rename",
                            };
                            deed.record(txn, &Target::named(*id, name));
                        }
                        Ok(())
                    };
                    self.persist(rename).await?;
                }
            }
            let write_all = |txn: &mut Txn| {
                batch.iter().for_each(|(node, here, report)| {
                    self.write(txn, *node, here.as_ref(), report.as_ref(), now)
                });
                Ok(())
            };
            self.persist(write_all).await?;
        }
    }

    fn write(
        &self,
        txn: &mut Txn,
        node: NodeId,
        here: Option<&PresenceRecord>,
        report: Option<&Report>,
        now: Timestamp,
    ) {
        let attendance = Attendance { node, curator: self.curator };
        match here {
            Some(presence) => txn.put_leased(&attendance, presence, self.lease),
            None if node == self.curator => {
                txn.put_leased(&attendance, &PresenceRecord::default(), self.lease)
            }
            None => txn.delete::<PresenceRecord>(&attendance),
        }
        // A deleted node has no status, and gets none.
        let reported = report.map(|report| &report.status);
        let mended = reported.filter(|_| txn.unguarded().is_damaged::<StatusRecord>(&node));
        if let Some(old) = txn.get::<StatusRecord>(&node).or(mended) {
            let status = reported.unwrap_or(old);
            txn.put(&node, &StatusRecord { last_seen: now, ..status.clone() });
        }
    }
}
