//! Which nodes are connected to this curator.
//!
//! Comings and goings are written in batches, under the curator's lease. Between them nothing is
//! written: HTTP/2 pings find a silent node, and end its stream.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_model::{Address, NodeId, NodeName, Reason, Refusal};
use hearth_pki::RecoveryPublicKey;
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

/// What a node says of itself.
#[derive(Clone)]
pub(crate) struct Report {
    pub name: Option<NodeName>,
    pub address: Address,
    pub version: Option<String>,
    pub reason: Option<String>,
    pub recovery_key: Option<RecoveryPublicKey>,
}

#[derive(Clone, Default)]
pub(crate) struct Roll(Arc<(Mutex<Entries>, Notify)>);

#[derive(Default)]
struct Entries {
    /// How many streams each node has open. A new one often comes before the old one is found dead.
    streams: BTreeMap<NodeId, usize>,
    /// The nodes whose records are out of date, each with its news if it has any.
    unpublished: BTreeMap<NodeId, Option<Report>>,
}

/// Keeps a node on the roll until dropped.
pub(crate) struct Seat(Roll, NodeId);

impl Roll {
    pub fn seat(&self, node: NodeId) -> Seat {
        self.change(node, |entries| *entries.streams.entry(node).or_default() += 1);
        Seat(self.clone(), node)
    }

    fn change(&self, node: NodeId, change: impl FnOnce(&mut Entries)) {
        let mut entries = lock(&self.0.0);
        entries.unpublished.entry(node).or_default();
        change(&mut entries);
        self.0.1.notify_one();
    }

    /// Waits for news, and takes a batch of it: each node, whether it is here, and its report.
    async fn next_batch(&self) -> Vec<(NodeId, bool, Option<Report>)> {
        loop {
            let batch: Vec<_> = {
                let Entries { streams, unpublished } = &mut *lock(&self.0.0);
                let news = std::iter::from_fn(|| unpublished.pop_first()).take(BATCH);
                news.map(|(node, report)| (node, streams.contains_key(&node), report)).collect()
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
        self.0.change(self.1, |entries| drop(entries.unpublished.insert(self.1, Some(report))));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.change(self.1, |entries| match entries.streams.get_mut(&self.1) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(entries.streams.remove(&self.1)),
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
            txn.put_leased(&own, &PresenceRecord {}, lease);
            if let Some(member) = txn.get::<MemberRecord>(&curator) {
                txn.put(&curator, &MemberRecord { format_level: FORMAT_LEVEL, ..member.clone() });
            }
            Ok(stale.len() == BATCH)
        };
        while store.transact(start).await? {}
        Ok(Self { store, curator, lease, roll: Roll::default() })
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
                    self.write(txn, *node, *here, report.as_ref(), now)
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
        here: bool,
        report: Option<&Report>,
        now: Timestamp,
    ) {
        let attendance = Attendance { node, curator: self.curator };
        if here {
            txn.put_leased(&attendance, &PresenceRecord {}, self.lease);
        } else if node != self.curator {
            txn.delete::<PresenceRecord>(&attendance);
        }
        // A deleted node has no status, and gets none.
        if let Some(old) = txn.get::<StatusRecord>(&node) {
            let status = match report.cloned() {
                Some(Report { address, version, reason, recovery_key, .. }) => {
                    StatusRecord { address, version, reason, last_seen: now, recovery_key }
                }
                None => StatusRecord { last_seen: now, ..old.clone() },
            };
            txn.put(&node, &status);
        }
    }
}
