//! The node file on the EFI partition.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use hearth_model::Phase;
use hearth_model::image::NODE_FILE;
use hearth_nodefile::{Network, NodeFile, Way};
use hearth_supervisor::Context;
use rustix::mount::{MountFlags, mount_remount};

use super::Platform;
use crate::state::{Layout, SealedFile};

pub(super) const DIR: &str = "/efi";

pub(super) fn path() -> PathBuf {
    Path::new(DIR).join(NODE_FILE)
}

/// A node file from `ctl node reset` is on the state partition, and wins over the EFI partition's.
pub(super) fn load(layout: &Layout) -> Option<NodeFile> {
    NodeFile::load(&Some(layout.node_file()).filter(|sent| sent.exists()).unwrap_or_else(path)).ok()
}

/// The network's settings. A node file that is meant for this node replaces those that were kept.
/// Enrolment tells of a bad one.
pub(super) fn network(layout: &Layout) -> Network {
    let is_meant = |file: &NodeFile| match (SealedFile::read(layout), &file.way) {
        (Ok(None), _) => true,
        (Ok(Some(sealed)), Way::Register(_)) => !sealed.header().0.is_foreign(file),
        _ => false,
    };
    if let Some(network) = load(layout).filter(is_meant).and_then(|file| file.network) {
        let _ = layout.save_network(&network).inspect_err(|error| tracing::warn!("{error}"));
        return network;
    }
    layout.load_network()
}

/// Reads `node`.
pub(super) async fn erase(platform: Platform, _: Context) -> anyhow::Result<()> {
    let node = platform.node.wait().await;
    platform.status.wait_for(|status| status.phase == Phase::Running).await;
    let configuration = node.cluster.seal.wait().await.configuration();
    let erase = move |layout: &Layout| {
        let Some(contents) = hearth_files::read(&path())? else { return Ok(false) };
        let is_ours = match NodeFile::parse(&contents) {
            Ok(NodeFile { way: Way::Bootstrap(table), .. }) => {
                Some(table.recovery_key) == configuration.recovery_key
            }
            // It may have the only copy of the network's settings.
            Ok(NodeFile { network: Some(table), .. })
                if Network::load(&layout.network()).ok().as_ref() != Some(&table) =>
            {
                false
            }
            Ok(file) => !configuration.identity.is_foreign(&file),
            // Zeros are an erasure that was interrupted. Anything else is a file that its author will want to fix.
            Err(_) => contents.first().is_none_or(|byte| *byte == 0),
        };
        if !is_ours {
            tracing::warn!(
                "the node file is not used, and is not erased: this machine already has a cluster"
            );
            return Ok(false);
        }
        let flags = MountFlags::NODEV | MountFlags::NOSUID | MountFlags::NOEXEC;
        mount_remount(DIR, flags, "")?;
        // Deleting alone would leave the secret in the free clusters.
        let mut file = File::options().write(true).open(path())?;
        file.write_all(&vec![0; contents.len()]).and_then(|()| file.sync_all())?;
        drop(file);
        hearth_files::remove(&path())?;
        mount_remount(DIR, flags | MountFlags::RDONLY, "")?;
        anyhow::Ok(true)
    };
    if node.disk.with(erase).await.context("cannot erase the node file from the EFI partition")? {
        tracing::info!("the node file is erased");
    }
    Ok(())
}
