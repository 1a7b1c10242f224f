//! `hearthd reset`.

use std::path::Path;

use hearth_model::NodeId;

use super::{Device, Layout, SealedFile, lock};
use crate::Error;

/// Wipes a stopped node's keys and data, and returns whether there were any. A node file, an image's
/// network settings and backups stay, and so does everything in a directory that shows no sign of being a node's.
pub fn reset(state_dir: &Path) -> Result<bool, Error> {
    if !exists(state_dir)? {
        return Ok(false);
    }
    let _lock = lock(state_dir)?;
    wipe_files(&Layout::new(state_dir))
}

/// Like [`reset`], and first makes the node's data device blank. If that holds anything but the
/// volume of the state directory's node, or else of `owner`, nothing is wiped.
pub async fn reset_with_device(
    state_dir: &Path,
    device: &Path,
    owner: Option<NodeId>,
) -> Result<bool, Error> {
    let _lock = exists(state_dir)?.then(|| lock(state_dir)).transpose()?;
    let layout = Layout::new(state_dir);
    let node = owner.or_else(|| Some(SealedFile::read(&layout).ok()??.node_id()));
    let had_volume = Device(device.into()).wipe(node, &layout.data()).await;
    Ok(had_volume.map_err(|error| Error::Volume(format!("{error:#}")))? | wipe_files(&layout)?)
}

fn exists(state_dir: &Path) -> Result<bool, hearth_files::Error> {
    state_dir.try_exists().map_err(hearth_files::Error::at("find", state_dir))
}

fn wipe_files(layout: &Layout) -> Result<bool, Error> {
    // The sealed file goes last: a reset that is cut off leaves a locked node, and can be repeated.
    let own = [
        layout.join_key(),
        layout.vault(),
        layout.directory(),
        layout.damaged_directory(),
        layout.clock(),
        layout.envelope(),
        layout.sealed(),
    ];
    let [(restore, _), (sole_member, _)] = layout.restore_markers();
    if !own
        .iter()
        .chain([&layout.etcd().join("member"), &restore, &sole_member])
        .any(|path| path.symlink_metadata().is_ok())
    {
        return Ok(false);
    }
    layout.sweep()?;
    for path in layout.data_entries()?.iter().chain(&own) {
        hearth_files::remove(path)?;
    }
    Ok(true)
}
