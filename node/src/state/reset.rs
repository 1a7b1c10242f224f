//! `hearthd reset`, and what counts as a node's data.
//!
//! Hearth's own directories are `data/`, `data/etcd`, `data/services` and each service's. Any of them may be
//! a disk of its own, as a mount or a link: it is emptied, and stays. Any other mount is someone else's.

use std::path::{Path, PathBuf};

use hearth_model::NodeId;

use super::{Device, Disk, Error, Layout, SealedFile, lock};

/// What a reset has done.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Wiped {
    /// Whether there was anything to wipe.
    pub changed: bool,
    /// The mounts below Hearth's directories. Nothing in them was touched.
    pub mounts_left: Vec<PathBuf>,
}

/// Wipes a stopped node's keys and data, and returns whether there were any. A node file, an image's
/// network settings and backups stay, and so does everything in a directory that shows no sign of being a node's.
pub fn reset(state_dir: &Path) -> Result<bool, Error> {
    Ok(wipe(state_dir)?.changed)
}

/// Like [`reset`], and first makes the node's data device blank. If that holds anything but the
/// volume of the state directory's node, or else of `owner`, nothing is wiped.
pub async fn reset_with_device(
    state_dir: &Path,
    device: &Path,
    owner: Option<NodeId>,
) -> Result<bool, Error> {
    Ok(wipe_with_device(state_dir, device, owner).await?.changed)
}

/// As [`reset`], and says what it has left.
pub fn wipe(state_dir: &Path) -> Result<Wiped, Error> {
    if !exists(state_dir)? {
        return Ok(Wiped::default());
    }
    let _lock = lock(state_dir)?;
    wipe_and_disown(&Layout::new(state_dir))
}

/// As [`reset_with_device`], and says what it has left.
pub async fn wipe_with_device(
    state_dir: &Path,
    device: &Path,
    owner: Option<NodeId>,
) -> Result<Wiped, Error> {
    let _lock = exists(state_dir)?.then(|| lock(state_dir)).transpose()?;
    let layout = Layout::new(state_dir);
    let node = owner.or_else(|| Some(SealedFile::read(&layout).ok()??.node_id()));
    let had_volume = Device(device.into()).wipe(node, &layout.data()).await;
    let had_volume = had_volume.map_err(|error| Error::Volume(format!("{error:#}")))?;
    let wiped = wipe_and_disown(&layout)?;
    Ok(Wiped { changed: had_volume || wiped.changed, ..wiped })
}

impl Disk {
    /// Wipes a stopped image's node, and keeps the machine's owner. The data partition is on the same disk as the
    /// state directory, so it is this machine's, whichever node it names and however damaged it is.
    pub async fn wipe_image(&self) -> anyhow::Result<()> {
        if let Some(device) = &self.device {
            device.wipe_any(&self.layout().data()).await?;
        }
        Ok(self.with(wipe_files).await.map(drop)?)
    }
}

/// Whoever has an image's disk frees the machine from its owner, and from a node file that the owner has sent.
fn wipe_and_disown(layout: &Layout) -> Result<Wiped, Error> {
    let mut wiped = wipe_files(layout)?;
    if layout.recovery_access().exists() {
        hearth_files::remove(&layout.node_file())?;
        wiped.changed |= hearth_files::remove(&layout.recovery_access())?;
    }
    Ok(wiped)
}

fn exists(state_dir: &Path) -> Result<bool, hearth_files::Error> {
    state_dir.try_exists().map_err(hearth_files::Error::at("find", state_dir))
}

fn wipe_files(layout: &Layout) -> Result<Wiped, Error> {
    // The sealed file goes last: a reset that is interrupted leaves a locked node, and can be repeated.
    let own = [
        layout.join_key(),
        layout.vault(),
        layout.directory(),
        layout.damaged_directory(),
        layout.clock(),
        layout.event_log(),
        layout.offline(),
        layout.update(),
        layout.programs(),
        layout.envelope(),
        layout.sealed(),
    ];
    let [(restore, _), (sole_member, _)] = layout.restore_markers();
    if !own
        .iter()
        .chain([&layout.etcd_member(), &restore, &sole_member])
        .any(|path| path.symlink_metadata().is_ok())
    {
        return Ok(Wiped::default());
    }
    layout.sweep()?;
    let mut mounts_left = Vec::new();
    layout.empty(&layout.data(), &mut mounts_left)?;
    for path in &own {
        hearth_files::remove(path)?;
    }
    Ok(Wiped { changed: true, mounts_left })
}

impl Layout {
    /// What is in `data/`, less what a reset leaves, or a cut-off write.
    pub fn data_entries(&self) -> Result<Vec<PathBuf>, hearth_files::Error> {
        let mut entries = Vec::new();
        for path in self.files.list(&self.data())? {
            if self.holds_data(&path)? {
                entries.push(path);
            }
        }
        Ok(entries)
    }

    fn holds_data(&self, path: &Path) -> Result<bool, hearth_files::Error> {
        if *path == self.etcd() && self.etcd_has_own_disk() {
            return Ok(self.has_etcd_data());
        }
        let is_own = self.is_service_dir(path);
        if hearth_files::is_temporary(path)
            || is_file_systems_own(path)
            || !is_own && hearth_files::is_mount_point(path)
        {
            return Ok(false);
        }
        if !path.is_dir() || !is_own && path.is_symlink() {
            return Ok(true);
        }
        for entry in hearth_files::list(path)? {
            if self.holds_data(&entry)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn empty(&self, dir: &Path, mounts: &mut Vec<PathBuf>) -> Result<(), hearth_files::Error> {
        for path in hearth_files::list(dir)? {
            let is_disk = path.is_symlink() || hearth_files::is_mount_point(&path);
            if is_file_systems_own(&path) {
                continue;
            }
            if path == self.etcd() && is_disk {
                self.erase_etcd()?;
            } else if self.is_service_dir(&path) && path.is_dir() {
                self.empty(&path, mounts)?;
                if !is_disk {
                    // It stays if it leads to a mount or a disk.
                    let _ = std::fs::remove_dir(&path);
                }
            } else {
                mounts.extend(hearth_files::remove_around_mounts(&path)?);
            }
        }
        Ok(())
    }

    fn is_service_dir(&self, path: &Path) -> bool {
        let services = self.data().join("services");
        *path == services || path.parent() == Some(&services)
    }
}

fn is_file_systems_own(path: &Path) -> bool {
    path.ends_with("lost+found")
}
