//! Saving a member's records before it gives its data up, when no other member may have them.
//!
//! They can be the only copy of some nodes' unlock keys. They are kept as a backup, which no schedule removes.

use hearth_client::{Client, Connection};
use hearth_curator::{Backup, StoreKeys};
use hearth_model::{Reason, Refusal};
use hearth_proto::v1::HandOverNodesRequest;

use super::member::may_be_damage;
use crate::disk::{Layout, Storage};
use crate::{Daemon, recover};

/// Well within the limit on a message.
const NODES_AT_ONCE: usize = 32;

/// etcd must have stopped. `None` means that there are no records, or that they are too damaged to read.
pub(crate) async fn save(daemon: &Daemon, storage: &Storage) -> anyhow::Result<Option<Backup>> {
    let is_created = storage.vault().store.is_some_and(|store| store.created);
    if !is_created || !daemon.disk.with(Layout::has_etcd_log).await? {
        return Ok(None);
    }
    let backup = match recover::dump(&daemon.options, storage).await {
        Ok(backup) => backup,
        Err(error)
            if may_be_damage(&format!("{error:#}"))
                && recover::etcd_works(&daemon.options, storage).await =>
        {
            tracing::warn!("this member's former records are damaged: {error:#}");
            return Ok(None);
        }
        Err(error) => return Err(error.context("cannot save this member's former records")),
    };
    let (summary, file) = (backup.summary().clone(), backup.to_file()?);
    let save = move |layout: &Layout| {
        let path = layout.backup(&summary).with_extension("superseded.age");
        hearth_files::create_dir(&layout.backups(summary.cluster_id))?;
        hearth_files::replace(&path, &file).map(|()| path)
    };
    let path = daemon.disk.with(save).await?;
    tracing::warn!("this member's former records are kept in {}", path.display());
    Ok(Some(backup))
}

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
            Err(refusal) => tracing::warn!("cannot hand this member's nodes over: {refusal}"),
        }
    }
    Ok(())
}
