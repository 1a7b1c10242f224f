//! Keeps the local etcd's database small. etcd itself compacts what is over an hour old.

use std::time::Duration;

use hearth_model::{Reason, Refusal};

use super::membership::Members;
use crate::records::{Only, UpkeepRecord};
use crate::rules::members;
use crate::store::{Etcd, EtcdStatus, Txn};

/// A defragmentation stops a member for a moment, and less than this is not worth it.
const WORTHWHILE: u64 = 64 << 20;
/// Frees the turn of a member that dies with it.
const TURN_LIFE: Duration = Duration::from_mins(5);

/// Does what the database's size calls for. A full one needs no curator, since none can start on it.
pub(crate) async fn run(
    etcd: &Etcd,
    status: &EtcdStatus,
    quota: u64,
    members: Option<&Members>,
) -> Result<(), Refusal> {
    if status.is_full {
        return make_room(etcd, status, quota).await;
    }
    if status.used > quota / 2 {
        if status.is_leader {
            etcd.compact(status.revision).await?;
        }
        // etcd counts what a compaction has freed only at its next write, and a quiet cluster has none.
        // Each member compacts in its own time, so each asks. A lease is a write that changes no record.
        etcd.revoke_lease(etcd.grant_lease(TURN_LIFE).await?).await?;
    }
    match members {
        Some(members)
            if status.size.saturating_sub(status.used)
                > status.used.max(WORTHWHILE.min(quota / 8)) =>
        {
            etcd.check_room_to_defragment(status.used)?;
            members.defragment_in_turn().await
        }
        _ => Ok(()),
    }
}

/// No turns are taken here: that would need a write, and there are none to hold up.
async fn make_room(etcd: &Etcd, status: &EtcdStatus, quota: u64) -> Result<(), Refusal> {
    etcd.compact(status.revision).await?;
    etcd.check_room_to_defragment(etcd.status().await?.used)?;
    etcd.defragment().await?;
    let size = etcd.status().await?.size;
    if size > quota - quota / 10 {
        let message = format!(
            "the store is full: {} MiB of its {} MiB are in use; restart each member with a larger --etcd-quota",
            size >> 20,
            quota >> 20
        );
        return Err(Refusal::new(Reason::Conflict, message));
    }
    etcd.clear_space_alarms().await?;
    tracing::warn!(
        "the store had reached its quota; the store is now compacted, and accepts writes again"
    );
    Ok(())
}

impl Members {
    async fn defragment_in_turn(&self) -> Result<(), Refusal> {
        let (store, member) = (&self.store, self.node_id);
        let is_free = |txn: &mut Txn| {
            let alive = self.alive(txn.unguarded());
            txn.get::<UpkeepRecord>(&Only).is_none_or(|turn| turn.member == member)
                && members::voters(txn.unguarded()).all(|id| alive.contains(&id))
        };
        if !store.dry_run(is_free) {
            return Ok(());
        }
        let lease = store.etcd().grant_lease(TURN_LIFE).await?;
        let take = |txn: &mut Txn| {
            Ok(is_free(txn).then(|| txn.put_leased(&Only, &UpkeepRecord { member }, lease)))
        };
        let defragment = async {
            if store.transact(take).await?.is_some() {
                tracing::info!("defragmenting etcd's database");
                store.etcd().defragment().await?;
                tracing::info!("defragmented etcd's database");
            }
            Ok(())
        };
        // The turn is given up whatever came of it.
        defragment.await.and(store.etcd().revoke_lease(lease).await)
    }
}
