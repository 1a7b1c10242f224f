//! Saving the nodes that only a stale member has known, by handing their records to the real cluster.

use hearth_client::{Client, Connection};
use hearth_curator::{Backup, StoreKeys};
use hearth_model::{Reason, Refusal};
use hearth_proto::v1::HandOverNodesRequest;

/// Well within the limit on a message.
const NODES_AT_ONCE: usize = 32;

/// Gives the cluster the nodes that have come up at this member while it was stale.
pub(super) async fn hand_over_nodes(
    client: &Client,
    backup: &Backup,
    keys: &StoreKeys,
) -> Result<(), Refusal> {
    for nodes in backup.node_values(keys).chunks(NODES_AT_ONCE) {
        let request = HandOverNodesRequest { values: nodes.iter().flatten().cloned().collect() };
        let call =
            async |curator: Connection| curator.store().hand_over_nodes(request.clone()).await;
        match client.call("HandOverNodes", call).await {
            Ok(taken) => taken.names.iter().for_each(|name| {
                tracing::warn!(
                    "{name} came up here while this member was stale, and is handed over"
                );
            }),
            Err(refusal) if matches!(refusal.reason, Reason::Unavailable | Reason::TimedOut) => {
                return Err(refusal);
            }
            // Such as a curator of an earlier release. The backup has them.
            Err(refusal) => {
                tracing::warn!("cannot hand this member's nodes to the cluster: {refusal}")
            }
        }
    }
    Ok(())
}
