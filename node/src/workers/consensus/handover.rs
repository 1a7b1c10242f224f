//! Saving the nodes that only a stale member has known, by handing their records to the real cluster.

use hearth_client::{Client, Connection};
use hearth_curator::{Backup, StoreKeys};
use hearth_model::{Reason, Refusal};
use hearth_proto::v1::HandOverNodesRequest;

/// Well within the limit on a message.
const NODES_AT_ONCE: usize = 32;

/// Gives the cluster the nodes that have come up at this member while it was stale, and the keys that nodes have made here.
pub(super) async fn hand_over_nodes(
    client: &Client,
    backup: &Backup,
    keys: &StoreKeys,
) -> Result<(), Refusal> {
    let mut outcome = Ok(());
    // This member may have gone on with a rotation by itself, and then the cluster has only its earlier keys.
    for key in keys.each() {
        outcome = send(client, backup, &key).await;
        if outcome.as_ref().err().is_none_or(|refusal| refusal.reason != Reason::NotAllowed) {
            break;
        }
    }
    match outcome {
        Err(refusal) if !refusal.is_unanswered() => {
            // Such as a curator of an earlier release. The backup has them.
            tracing::warn!("cannot hand this member's nodes to the cluster: {refusal}");
            Ok(())
        }
        outcome => outcome,
    }
}

/// A refusal of some nodes does not keep the others back.
async fn send(client: &Client, backup: &Backup, key: &StoreKeys) -> Result<(), Refusal> {
    let mut outcome = Ok(());
    for nodes in backup.node_values(key).chunks(NODES_AT_ONCE) {
        let request = HandOverNodesRequest { values: nodes.iter().flatten().cloned().collect() };
        let call =
            async |curator: Connection| curator.store().hand_over_nodes(request.clone()).await;
        match client.call("HandOverNodes", call).await {
            Ok(taken) => taken.names.iter().for_each(|name| {
                tracing::warn!(
                    "{name} came up here while this member was stale, and is handed over"
                );
            }),
            Err(refusal) if refusal.is_unanswered() || refusal.reason == Reason::NotAllowed => {
                return Err(refusal);
            }
            Err(refusal) => outcome = Err(refusal),
        }
    }
    outcome
}
