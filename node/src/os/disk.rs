//! Finds the disk that the machine has booted from, and mounts it.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, bail};
use hearth_model::image::{DATA, Partition, STATE, SYSTEM_A, SYSTEM_B};
use hearth_supervisor::Context;
use rustix::mount::MountFlags;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::{Platform, attribute, efi, entries, install, node_file, partitions};

/// Controllers report their disks some time after their modules are loaded.
const PROBING: Duration = Duration::from_secs(5);
const MARK: &str = "hearth image 1\n";

pub(super) struct BootDisk {
    pub device: PathBuf,
    pub data: PathBuf,
    pub secure_boot: bool,
}

/// Reads `searches`; writes `network`, and then `disk`. In an installer there is no such disk.
pub(super) async fn run(platform: Platform, _: Context) -> anyhow::Result<()> {
    let mut searches = platform.searches.subscribe();
    searches.wait_for(|count| *count > 0).await?;
    efi::mount();
    if install::is_installer() {
        return install::run(&platform).await;
    }
    let deadline = Instant::now() + PROBING;
    let disk = loop {
        match spawn_blocking(find).await?.as_slice() {
            [disk] => break disk.clone(),
            [] if timeout_at(deadline, searches.changed()).await.is_ok() => {}
            [] => bail!(
                "the disk with this image is not found; if its controller needs a module that the image \
                 lacks, add the module with `ctl image build --module`"
            ),
            [one, other, ..] => bail!(
                "{} and {} both have this image, so either disk may be this node's; remove one disk",
                device(one).display(),
                device(other).display()
            ),
        }
    };
    partitions::complete(&device(&disk)).await?;
    let own = platform.clone();
    let disk = spawn_blocking(move || {
        let layout = &own.layout;
        mount(&partition(&disk, STATE)?, layout.root(), "ext4", MountFlags::empty())?;
        mount("tmpfs".as_ref(), &layout.run(), "tmpfs", MountFlags::empty())?;
        if !layout.image_mark().exists() {
            hearth_files::replace(&layout.image_mark(), MARK.as_bytes())?;
        }
        // A node that is up needs nothing from there.
        let efi = partition(&disk, SYSTEM_A)?;
        if let Err(error) = mount(&efi, node_file::DIR.as_ref(), "vfat", MountFlags::RDONLY) {
            tracing::warn!("{error:#}");
        }
        own.network.send_replace(node_file::network(layout));
        anyhow::Ok(BootDisk {
            device: device(&disk),
            data: partition(&disk, DATA)?,
            secure_boot: efi::has_secure_boot(),
        })
    });
    let disk = disk.await??;
    tracing::info!("Secure Boot is {}", if disk.secure_boot { "on" } else { "off" });
    let _ = platform.disk.set(disk);
    Ok(())
}

/// The directories in sysfs of the disks that the system may have come from.
fn find() -> Vec<PathBuf> {
    let booted = efi::boot_partition();
    let has_image = |disk: &PathBuf| {
        let table = File::open(device(disk)).ok().and_then(|file| partitions::read(file).ok());
        let mut slots = [SYSTEM_A, SYSTEM_B]
            .into_iter()
            .filter_map(|slot| partitions::find(table.as_ref()?, slot));
        slots.any(|slot| booted.is_none_or(|guid| guid == slot.unique_partition_guid))
    };
    entries("/sys/block").into_iter().filter(has_image).collect()
}

fn device(in_sysfs: &Path) -> PathBuf {
    Path::new("/dev").join(in_sysfs.file_name().unwrap_or_default())
}

fn partition(disk: &Path, wanted: Partition) -> anyhow::Result<PathBuf> {
    let number = Some(wanted.number.to_string());
    let found =
        entries(disk).into_iter().find(|entry| attribute(entry.join("partition")) == number);
    found.as_deref().map(device).with_context(|| {
        format!("the kernel finds no partition {} on {}", wanted.name, device(disk).display())
    })
}

/// An earlier run may have mounted it already.
fn mount(source: &Path, at: &Path, kind: &str, flags: MountFlags) -> anyhow::Result<()> {
    hearth_files::create_dir(at)?;
    if at.metadata()?.dev() != at.join("..").metadata()?.dev() {
        return Ok(());
    }
    let flags = flags | MountFlags::NODEV | MountFlags::NOSUID | MountFlags::NOEXEC;
    rustix::mount::mount(source, at, kind, flags, None).with_context(|| {
        format!(
            "cannot mount {}; if it is damaged, run fsck from a rescue system",
            source.display()
        )
    })
}
