//! What an installer does in the place of a node: it writes its system to a disk, and boots that.
//!
//! Firmware may run an installer at every boot. So it never writes to a disk that has Hearth, whatever `wipe` says.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use hearth_image::{INSTALLER_LABEL, INSTALLER_NODE_FILE, INSTALLER_SYSTEM};
use hearth_model::image::{IMAGE_BYTES, MIB, MIN_DISK_BYTES, SYSTEM_A};
use hearth_model::{Power, printable};
use hearth_nodefile::{Install, NodeFile};
use hearth_proto::v1::InventoryDisk;
use tokio::task::spawn_blocking;

use super::{Platform, attribute, efi, hardware, partitions};

/// A disk that is found later would not stop the choice of a wrong one. RAID cards and USB take seconds.
const QUIET: Duration = Duration::from_secs(8);
/// Where ISO 9660 has a volume's name.
const LABEL_AT: u64 = 0x8028;

/// Has why nothing was installed. It outlasts a restart of `hearthd`.
const REFUSED: &str = "/run/hearth-install-refused";

pub(super) fn is_installer() -> bool {
    Path::new(INSTALLER_SYSTEM).exists()
}

pub(super) async fn run(platform: &Platform) -> anyhow::Result<()> {
    if let Some(why) = hearth_files::read(REFUSED.as_ref())? {
        bail!("{}", String::from_utf8_lossy(&why));
    }
    let (mut disks, mut before) = (spawn_blocking(hardware::disks).await?, None);
    while before.as_ref() != Some(&disks) {
        tokio::time::sleep(QUIET).await;
        before = Some(std::mem::replace(&mut disks, spawn_blocking(hardware::disks).await?));
    }
    spawn_blocking(move || install(disks)).await??;
    platform.go_down(Power::Reboot, "the system is installed");
    Ok(())
}

fn install(mut disks: Vec<InventoryDisk>) -> anyhow::Result<()> {
    let node_file = hearth_files::read(INSTALLER_NODE_FILE.as_ref())?
        .context("the installer has no node file")?;
    let rules = NodeFile::parse(&node_file)?.install.unwrap_or_default();
    disks.retain(is_candidate);
    // On any disk: its name may have changed, or another disk may match by now.
    let installed = disks.iter().find_map(|disk| Some((disk, first_slot(disk).ok()??)));
    let slot = match installed {
        Some((disk, slot)) => {
            tracing::info!("{} has Hearth already, so nothing is installed", describe(disk));
            // The system may boot all the same.
            let replaced =
                open(disk).and_then(|disk| hearth_image::replace_node_file(&disk, &node_file));
            if replaced
                .inspect_err(|error| tracing::warn!("cannot read its node file: {error}"))
                .unwrap_or(false)
            {
                tracing::info!("its node is not up yet, and now has this installer's node file");
            }
            slot
        }
        None => {
            let written = choose(&disks, &rules).and_then(|disk| {
                write(disk, rules.wipe, &node_file)
                    .with_context(|| format!("cannot install on {}", describe(disk)))?;
                tracing::info!("Hearth is installed on {}", describe(disk));
                first_slot(disk)?.context("the disk does not give back what was written to it")
            });
            // Or pulling one disk out, or plugging one in, would have another overwritten.
            if let Some(error) = written.as_ref().err().filter(|_| rules.wipe || !disks.is_empty())
            {
                hearth_files::replace(
                    REFUSED.as_ref(),
                    format!("{error:#}. Reboot to try again").as_bytes(),
                )?;
            }
            written?
        }
    };
    efi::boot_from(&slot)
        .context("cannot have the firmware boot the disk; remove the installer, and reboot")
}

fn choose<'a>(disks: &'a [InventoryDisk], rules: &Install) -> anyhow::Result<&'a InventoryDisk> {
    let list = |disks: &[&InventoryDisk]| {
        disks.iter().map(|disk| describe(disk)).collect::<Vec<_>>().join("; ")
    };
    let all: Vec<_> = disks.iter().collect();
    let matching: Vec<_> =
        disks.iter().filter(|disk| rules.matches(disk.bytes, &disk.model, &disk.serial)).collect();
    match matching.as_slice() {
        [disk] => Ok(disk),
        [] if all.is_empty() => bail!(
            "there is no disk of 1 GiB or more to install on; if its controller needs a module that the installer lacks, add the module with `ctl image build --module`"
        ),
        [] => bail!("no disk matches [install]. The disks are: {}", list(&all)),
        _ => bail!(
            "{} disks match [install], so none is written; give one's serial: {}",
            matching.len(),
            list(&matching)
        ),
    }
}

fn write(target: &InventoryDisk, may_wipe: bool, node_file: &[u8]) -> anyhow::Result<()> {
    let disk = open(target)?;
    ensure!(first_slot(target)?.is_none(), "it has Hearth");
    // Every partition table, file system, RAID and volume manager has a mark at one of the ends.
    let ends = [0, target.bytes - MIB];
    let mut marks = partitions::former_node(&disk, target.bytes)?;
    for start in ends {
        marks.extend((!is_blank(&disk, start)?).then_some(start));
    }
    ensure!(
        marks.is_empty() || may_wipe,
        "it has data, and was not changed; to overwrite it, put wipe = true under [install]"
    );
    ensure!(
        marks.is_empty() || !efi::has_installed(),
        "it has data, and was not changed: this machine has had Hearth on a disk that is not found now. If that disk is gone \
         for good, remove the firmware's boot entry \"Hearth\""
    );
    for start in marks.into_iter().chain([IMAGE_BYTES / 2]) {
        disk.write_all_at(&vec![0; MIB as usize], start)?;
    }
    disk.sync_data()?;
    Ok(hearth_image::install(
        &disk,
        sector(target)?,
        &std::fs::read(INSTALLER_SYSTEM)?,
        Some(node_file),
    )?)
}

fn open(disk: &InventoryDisk) -> io::Result<File> {
    let exclusive = rustix::fs::OFlags::EXCL.bits() as i32;
    File::options().read(true).write(true).custom_flags(exclusive).open(path(disk))
}

fn sector(disk: &InventoryDisk) -> anyhow::Result<u64> {
    let size = attribute(in_sysfs(disk).join("queue/logical_block_size"));
    size.and_then(|text| text.parse().ok()).context("its sectors have no size")
}

/// Flash memory that has been erased may read as all ones.
fn is_blank(disk: &File, start: u64) -> io::Result<bool> {
    let mut bytes = vec![0; MIB as usize];
    disk.read_exact_at(&mut bytes, start)?;
    Ok([0, 0xff].iter().any(|blank| bytes.iter().all(|byte| byte == blank)))
}

/// The stick that has the installer is none.
fn is_candidate(disk: &InventoryDisk) -> bool {
    let mut label = [0; INSTALLER_LABEL.len()];
    let _ = File::open(path(disk)).and_then(|file| file.read_exact_at(&mut label, LABEL_AT));
    disk.bytes >= MIN_DISK_BYTES
        && attribute(in_sysfs(disk).join("ro")).as_deref() != Some("1")
        && label != INSTALLER_LABEL.as_bytes()
}

/// `None` unless the disk has an image that it can boot. A disk that cannot be read is an error.
fn first_slot(disk: &InventoryDisk) -> anyhow::Result<Option<gptman::GPTPartitionEntry>> {
    let (file, sector) = (File::open(path(disk))?, sector(disk)?);
    for start in [0, disk.bytes - MIB] {
        is_blank(&file, start)?;
    }
    let table = partitions::read(file).ok().filter(|table| table.sector_size == sector);
    Ok(table.and_then(|table| partitions::find(&table, SYSTEM_A).cloned()))
}

fn path(disk: &InventoryDisk) -> PathBuf {
    Path::new("/dev").join(&disk.name)
}

fn in_sysfs(disk: &InventoryDisk) -> PathBuf {
    Path::new("/sys/block").join(&disk.name)
}

fn describe(disk: &InventoryDisk) -> String {
    printable(&disk.to_string())
}
