//! The node file on the EFI partition.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use hearth_model::Phase;
use hearth_model::image::NODE_FILE;
use hearth_nodefile::{Network, NodeFile};
use hearth_supervisor::Context;
use rustix::mount::{MountFlags, mount_remount};

use super::Platform;
use crate::disk::Layout;

pub(super) const DIR: &str = "/efi";

pub(super) fn path() -> PathBuf {
    Path::new(DIR).join(NODE_FILE)
}

/// The node file's table, or else the one that was kept from it. Enrolment tells of a bad node file.
pub(super) fn network(layout: &Layout) -> Network {
    let kept = || {
        let path = Some(layout.network()).filter(|path| path.exists())?;
        Network::load(&path).inspect_err(|error| tracing::warn!("using DHCP: {error}")).ok()
    };
    NodeFile::load(&path()).ok().and_then(|file| file.network).or_else(kept).unwrap_or_default()
}

/// Reads `daemon`.
pub(super) async fn erase(platform: Platform, _: Context) -> anyhow::Result<()> {
    let daemon = platform.daemon.wait().await;
    platform.status.wait_for(|status| status.phase == Phase::Running).await;
    let identity = daemon.seal.wait().await.configuration().identity;
    let erase = move |layout: &Layout| {
        let Some(contents) = hearth_files::read(&path())? else { return Ok(false) };
        match NodeFile::parse(&contents) {
            Ok(file) if identity.is_foreign(&file) => return Ok(false),
            Ok(NodeFile { network: Some(network), .. }) => {
                let text = format!("version = 1\n\n{}", network.to_toml());
                hearth_files::replace(&layout.network(), text.as_bytes())?;
            }
            // It may be a mistyped change of the network, which its author will want to mend.
            Err(_) if !contents.starts_with(&[0]) => return Ok(false),
            _ => {}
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
    if daemon.disk.with(erase).await.context("cannot erase the node file from the EFI partition")? {
        tracing::info!("the node file is erased");
    }
    Ok(())
}
