//! Moves services' rollouts on. Each step compares revisions, so curators need no leader to share this job.

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_model::{NodeId, Refusal, ServiceName};
use tokio::time::{Instant, sleep};

use crate::records::{NodeRecord, ServiceRecord};
use crate::rules::rollout;
use crate::store::{Store, Txn};

/// A node that has been absent for this long is passed over, and gets the change when it is back.
const ABSENCE: Duration = Duration::from_secs(30);
/// A look goes through every node, so there is one for each pause and not for each report.
const PAUSE: Duration = Duration::from_millis(200);

pub(crate) async fn run(store: Store) -> anyhow::Result<()> {
    let mut changes = store.changes().subscribe(None);
    let mut absent = BTreeMap::<NodeId, Instant>::new();
    loop {
        let rolling: Vec<_> = {
            let state = store.cached();
            let services = state.all::<ServiceRecord>().filter(|(_, record)| record.is_rolling());
            services.map(|(name, _)| name.clone()).collect()
        };
        if rolling.is_empty() {
            absent.clear();
            changes.changed().await;
            continue;
        }
        absent = {
            let (state, now) = (store.cached(), Instant::now());
            let ids = state.all::<NodeRecord>().map(|(id, _)| *id);
            let since = |id| (id, absent.get(&id).copied().unwrap_or(now));
            ids.filter(|id| !state.is_present(*id)).map(since).collect()
        };
        for name in &rolling {
            // Failing would take the whole curator along.
            if let Err(refusal) = step(&store, name, &absent).await {
                tracing::debug!("{name} does not move on: {refusal}");
            }
        }
        sleep(PAUSE).await;
    }
}

async fn step(
    store: &Store,
    name: &ServiceName,
    absent: &BTreeMap<NodeId, Instant>,
) -> Result<(), Refusal> {
    let is_gone = |id| absent.get(&id).is_some_and(|since| since.elapsed() > ABSENCE);
    let advance = |txn: &mut Txn| {
        rollout::advance(txn, name, is_gone);
        Ok(txn.has_writes())
    };
    let is_due = advance(&mut Txn::new(&store.cached()))?;
    if is_due {
        store.transact(advance).await?;
    }
    Ok(())
}
