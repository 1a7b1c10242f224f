//! Moves the rollouts on. Each step compares revisions, so curators need no leader to share this job.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use hearth_model::NodeId;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::records::{KubernetesRecord, NodeRecord, RotationRecord, ServiceRecord, UpdateRecord};
use crate::rules::rollout::{self, Rollout};
use crate::store::{Store, Txn, lock};

/// A node that has been absent for this long is passed over, and gets the change when it is back.
const ABSENCE: Duration = Duration::from_secs(30);
/// There is one look for each pause, and not for each report.
const PAUSE: Duration = Duration::from_millis(200);

/// Since when this curator has seen each node absent.
type Absent = Mutex<BTreeMap<NodeId, Instant>>;

pub(crate) async fn run(store: Store) -> anyhow::Result<()> {
    let absent = Absent::default();
    tokio::select! {
        never = note_absences(&store, &absent) => match never {},
        never = drive::<ServiceRecord>(&store, &absent) => match never {},
        never = drive::<UpdateRecord>(&store, &absent) => match never {},
        never = drive::<KubernetesRecord>(&store, &absent) => match never {},
        never = drive::<RotationRecord>(&store, &absent) => match never {},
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
        // A look at all nodes makes up for the rest of the feed too.
        if changed.is_none() {
            feed = feed.resubscribe();
        }
    }
}

async fn drive<R: Rollout>(store: &Store, absent: &Absent) -> Infallible {
    let mut changes = store.changes().subscribe(None);
    let is_gone = |id| lock(absent).get(&id).is_some_and(|since| since.elapsed() > ABSENCE);
    loop {
        let (mut nodes, mut work) = (store.changes().node_feed(), Duration::ZERO);
        let live: Vec<_> = (store.cached().all::<R>())
            .filter(|(_, record)| rollout::is_live(*record))
            .map(|(name, _)| name.clone())
            .collect();
        for name in &live {
            let advance =
                |txn: &mut Txn| Ok(rollout::advance::<R>(txn, name, Timestamp::now(), is_gone));
            let began = Instant::now();
            let has_step = store.dry_run(advance) == Ok(true);
            work += began.elapsed();
            // Failing would take the whole curator along.
            if has_step && let Err(refusal) = store.transact(advance).await {
                tracing::debug!("{name} does not move on: {refusal}");
            }
        }
        if live.is_empty() {
            changes.changed().await;
            continue;
        }
        // A rollout that is held up may look at every node. This leaves the curator nine tenths of its time.
        sleep(PAUSE.max(work * 9)).await;
        // A finished rollout waits for a node to come, or for its window to open for one that has come.
        if !store.cached().all::<R>().any(|(_, record)| record.position().is_rolling()) {
            tokio::select! {
                () = changes.changed() => {}
                _ = nodes.recv() => {},
                () = sleep(ABSENCE) => {}
            }
        }
    }
}
