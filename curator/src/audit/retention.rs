//! Dropping the oldest entries. Each deletion compares revisions, so all curators can share the job.

use std::time::Duration;

use hearth_model::Refusal;
use jiff::Timestamp;
use tokio::time::sleep;

use crate::records::{AuditId, AuditRecord, ClusterRecord, RefusalRecord};
use crate::store::{Record, State, Store, Txn};

/// Of each kind, so that both fit one transaction.
const BATCH: usize = 60;
/// So that a busy log is trimmed in batches.
const PAUSE: Duration = Duration::from_secs(1);

pub(crate) async fn keep_bounded(store: Store) -> anyhow::Result<()> {
    let (mut settings, mut entries) =
        (store.changes().subscribe(None), store.changes().audit_feed());
    loop {
        let has_excess = || trim(&mut Txn::new(&store.cached()), Timestamp::now());
        // A failure here must not take the curator down; the next round tries again.
        while has_excess()? && store.transact(|txn| trim(txn, Timestamp::now())).await.is_ok() {}
        let wait = until_oldest_is_due(&store.cached(), Timestamp::now())?;
        tokio::select! {
            () = sleep(wait) => {}
            () = settings.changed() => {}
            _ = entries.recv() => {}
        }
        sleep(PAUSE).await;
        entries = entries.resubscribe();
    }
}

/// Returns whether it drops anything.
fn trim(txn: &mut Txn, now: Timestamp) -> Result<bool, Refusal> {
    let config = &txn.unguarded().single::<ClusterRecord>()?.config;
    let before = now.checked_sub(config.audit_retention).unwrap_or(Timestamp::MIN);
    let count = config.audit_count as usize;
    drop_oldest::<AuditRecord>(txn, count, before);
    drop_oldest::<RefusalRecord>(txn, count / 10, before);
    Ok(txn.has_writes())
}

fn drop_oldest<T: Record<Id = AuditId>>(txn: &mut Txn, keep: usize, before: Timestamp) {
    let all = txn.unguarded().all::<T>();
    let excess = all.len().saturating_sub(keep);
    let due = all.enumerate().take_while(|(index, (id, _))| *index < excess || id.time <= before);
    due.take(BATCH).for_each(|(_, (id, _))| txn.delete::<T>(id));
}

fn until_oldest_is_due(state: &State, now: Timestamp) -> Result<Duration, Refusal> {
    let change = state.all::<AuditRecord>().next().map(|(id, _)| id.time);
    let refusal = state.all::<RefusalRecord>().next().map(|(id, _)| id.time);
    let oldest = change.into_iter().chain(refusal).min().unwrap_or(now);
    let age = now.duration_since(oldest).try_into().unwrap_or_default();
    Ok(state.single::<ClusterRecord>()?.config.audit_retention.saturating_sub(age))
}
