//! Takes a rotation from one stage to the next. `rollouts` takes each stage through the nodes.
//!
//! All that it goes by is in the records, so any curator finishes what another has begun.

use std::convert::Infallible;
use std::time::Duration;

use hearth_model::Refusal;
use tokio::time::sleep;

use crate::records::RotationStage;
use crate::rules::{rotation, successions};
use crate::store::Store;

const RETRY: Duration = Duration::from_millis(500);

/// Kubernetes' client library reads a pod's token again once a minute.
const TOKEN_RELOAD: Duration = Duration::from_secs(75);

pub(crate) async fn run(store: &Store) -> Infallible {
    let mut changes = store.changes().subscribe(None);
    loop {
        match Box::pin(advance(store)).await {
            Ok(true) => changes.changed().await,
            Ok(false) => sleep(RETRY).await,
            Err(refusal) => {
                tracing::debug!("the rotation does not move on: {refusal}");
                sleep(RETRY).await;
            }
        }
    }
}

/// Returns whether there is nothing more to do until the records change.
async fn advance(store: &Store) -> Result<bool, Refusal> {
    store.transact_if_needed(successions::begin).await?;
    let Some(finished) = rotation::finished_stage(&store.cached()).cloned() else {
        return Ok(true);
    };
    if rotation::waits_for_pods(&store.cached()) {
        sleep(TOKEN_RELOAD).await;
    }
    if finished.stage == RotationStage::Retiring {
        // Several curators would only undo each other's transactions.
        if !store.etcd().status().await?.is_leader {
            return Ok(false);
        }
        store.encrypt_again().await?;
    }
    store.transact(|txn| rotation::next_stage(txn, &finished)).await.map(|()| true)
}
