//! Moves services' rollouts on. Each step compares revisions, so curators need no leader to share this job.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use hearth_model::{NodeId, Refusal, ServiceName};
use tokio::time::{Instant, sleep};

use crate::lock;
use crate::records::{NodeRecord, ServiceRecord};
use crate::rules::rollout;
use crate::store::{Store, Txn};

/// A node that has been absent for this long is passed over, and gets the change when it is back.
const ABSENCE: Duration = Duration::from_secs(30);
/// A look goes through every node, so there is one for each pause and not for each report.
const PAUSE: Duration = Duration::from_millis(200);

/// Since when this curator has seen each node absent.
type Absent = Mutex<BTreeMap<NodeId, Instant>>;

pub(crate) async fn run(store: Store) -> anyhow::Result<()> {
    let absent = Absent::default();
    tokio::select! {
        never = note_absences(&store, &absent) => match never {},
        never = drive(&store, &absent) => match never {},
    }
}

async fn note_absences(store: &Store, absent: &Absent) -> Infallible {
    let (mut feed, mut changed) = (store.changes().node_feed(), None);
    loop {
        {
            let (state, mut absent) = (store.cached(), lock(absent));
            let all = || state.all::<NodeRecord>().map(|(id, _)| *id).collect();
            for id in changed.map_or_else(all, |id| vec![id]) {
                if state.is_present(id) || state.get::<NodeRecord>(&id).is_none() {
                    absent.remove(&id);
                } else {
                    absent.entry(id).or_insert_with(Instant::now);
                }
            }
        }
        changed = feed.recv().await.ok();
    }
}

async fn drive(store: &Store, absent: &Absent) -> Infallible {
    let mut changes = store.changes().subscribe(None);
    loop {
        let rolling: Vec<_> = {
            let state = store.cached();
            let services = state.all::<ServiceRecord>().filter(|(_, record)| record.is_rolling());
            services.map(|(name, _)| name.clone()).collect()
        };
        for name in &rolling {
            // Failing would take the whole curator along.
            if let Err(refusal) = step(store, name, absent).await {
                tracing::debug!("{name} does not move on: {refusal}");
            }
        }
        if rolling.is_empty() { changes.changed().await } else { sleep(PAUSE).await }
    }
}

async fn step(store: &Store, name: &ServiceName, absent: &Absent) -> Result<(), Refusal> {
    let is_gone = |id| lock(absent).get(&id).is_some_and(|since| since.elapsed() > ABSENCE);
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
