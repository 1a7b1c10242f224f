//! Saving a member's records before it gives its data up, when no other member may have them.
//!
//! They can be the only copy of some nodes' unlock keys. They are kept as a backup, which no schedule removes.

use hearth_curator::Backup;

use super::{may_be_damage, offline};
use crate::config::Options;
use crate::state::{Layout, Storage};

/// etcd must have stopped. `None` means that there are no records, or that they are too damaged to read.
pub(crate) async fn save(options: &Options, storage: &Storage) -> anyhow::Result<Option<Backup>> {
    let is_created = storage.vault().store.is_some_and(|store| store.created);
    if !is_created || !storage.disk().with(Layout::has_etcd_log).await? {
        return Ok(None);
    }
    let backup = match offline::dump(options, storage).await {
        Ok(backup) => backup,
        Err(error)
            if may_be_damage(&format!("{error:#}"))
                && offline::etcd_works(options, storage).await =>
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
    let path = storage.disk().with(save).await?;
    tracing::warn!("this member's former records are kept in {}", path.display());
    Ok(Some(backup))
}
