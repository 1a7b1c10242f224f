//! Keeps the nodes' places in Kubernetes in step with their roles.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::records::{KubernetesNodeRecord, KubernetesRecord, Only};
use crate::rules::kubernetes::places;
use crate::store::Store;

const RETRY: Duration = Duration::from_secs(1);

pub(crate) async fn run(store: &Store) -> Infallible {
    let mut changes = store.changes().subscribe(None);
    loop {
        let is_off = {
            let state = store.cached();
            state.get::<KubernetesRecord>(&Only).is_none()
                && state.table::<KubernetesNodeRecord>().is_empty()
        };
        if is_off {
            changes.changed().await;
            continue;
        }
        let (mut nodes, began) = (store.changes().node_feed(), Instant::now());
        match store.transact_if_needed(places::settle).await {
            Ok(true) => continue,
            // Each look reads every node. This leaves the curator nine tenths of its time.
            Ok(false) => sleep((began.elapsed() * 9).min(RETRY)).await,
            Err(refusal) => {
                tracing::debug!("cannot give nodes their places in Kubernetes: {refusal}");
                sleep(RETRY).await;
                continue;
            }
        }
        tokio::select! {
            () = changes.changed() => {}
            _ = nodes.recv() => {}
        }
    }
}
