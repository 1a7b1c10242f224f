//! Makes the state and data partitions from the rest of an image's disk.
//!
//! Their contents are made first, in space that the table gives to no one, and the table is written last.
//! So a first boot that is cut off begins again, and a partition that exists is never formatted here.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context as _, ensure};
use gptman::{GPT, GPTPartitionEntry};
use hearth_model::image::*;
use tokio::task::spawn_blocking;

use crate::disk::volume;
use crate::tools;

/// It holds the scheduled backups too.
const STATE_SHARE: u64 = 16;
const STATE_BYTES: std::ops::RangeInclusive<u64> = 128 * MIB..=4096 * MIB;

pub(super) fn read(mut disk: File) -> gptman::Result<GPT> {
    GPT::read_from(&mut disk, SECTOR)
}

pub(super) fn find(table: &GPT, wanted: Partition) -> Option<&GPTPartitionEntry> {
    let (_, entry) = table.iter().find(|(number, _)| *number == wanted.number)?;
    let is_it =
        entry.partition_type_guid == wanted.kind() && entry.partition_name.as_str() == wanted.name;
    is_it.then_some(entry)
}

pub(super) async fn complete(path: &Path) -> anyhow::Result<()> {
    let attempt = async {
        let disk = File::options().read(true).write(true).open(path)?;
        if fill(disk.try_clone()?, path).await? {
            tracing::info!("made the state and data partitions on {}", path.display());
        }
        // This fails, and is not needed, if an earlier run has got as far as mounting them.
        drop(spawn_blocking(move || gptman::linux::reread_partition_table(&mut { disk })).await?);
        anyhow::Ok(())
    };
    attempt.await.with_context(|| format!("cannot set up the disk {}", path.display()))
}

/// Returns whether they were missing.
async fn fill(mut disk: File, path: &Path) -> anyhow::Result<bool> {
    let table = read(disk.try_clone()?)?;
    if find(&table, STATE).and(find(&table, DATA)).is_some() {
        return Ok(false);
    }
    ensure!(
        table
            .iter()
            .filter(|(_, entry)| entry.is_used())
            .all(|(number, entry)| number <= SYSTEM_B.number
                && entry.ending_lba < IMAGE_BYTES / SECTOR),
        "it has other partitions than the image's, and they are left as they are"
    );
    let size = disk.seek(SeekFrom::End(0))?;
    ensure!(
        size >= MIN_DISK_BYTES,
        "it has {} MiB, and needs {}",
        size / MIB,
        MIN_DISK_BYTES / MIB
    );

    let state_bytes = match former_state(&disk)? {
        Some(bytes) => bytes,
        None => {
            let bytes = (size / STATE_SHARE).clamp(*STATE_BYTES.start(), *STATE_BYTES.end());
            let blocks = bytes / MIB * (MIB / 4096);
            let format = tools::make_ext4(path, IMAGE_BYTES, STATE.name);
            format.with([blocks.to_string()]).run().await?;
            blocks * 4096
        }
    };
    let (middle, end) = (IMAGE_BYTES.saturating_add(state_bytes), (size / MIB - 1) * MIB);
    ensure!(end.saturating_sub(middle) >= volume::MIN_BYTES, "it has no room left for a volume");
    hearth_faults::point(format_args!("partitions: state made"));
    spawn_blocking(move || {
        volume::clear_unused(&disk, middle, end)?;
        add(&mut disk, table, [(STATE, IMAGE_BYTES, middle), (DATA, middle, end)])
    })
    .await??;
    Ok(true)
}

/// The size of the state partition that lies behind a new image on a disk that was a node's.
fn former_state(disk: &File) -> std::io::Result<Option<u64>> {
    let mut superblock = [0; 256];
    disk.read_exact_at(&mut superblock, IMAGE_BYTES + 1024)?;
    let label = [STATE.name.as_bytes(), b"\0"].concat();
    let is_ours = superblock[0x38..0x3a] == [0x53, 0xef] && superblock[0x78..].starts_with(&label);
    let blocks = u32::from_le_bytes([4, 5, 6, 7].map(|at| superblock[at]));
    Ok(is_ours.then(|| u64::from(blocks) * 4096))
}

fn add(disk: &mut File, mut table: GPT, new: [(Partition, u64, u64); 2]) -> anyhow::Result<()> {
    table.header.update_from(disk, SECTOR)?;
    for (partition, start, end) in new {
        table[partition.number] = GPTPartitionEntry {
            partition_type_guid: partition.kind(),
            unique_partition_guid: fastrand::u128(..).to_le_bytes(),
            starting_lba: start / SECTOR,
            ending_lba: end / SECTOR - 1,
            attribute_bits: 0,
            partition_name: partition.name.into(),
        };
    }
    let entries: Vec<_> = table.iter().map(|(_, entry)| entry.clone()).collect();
    let (mut primary, mut backup) = (table.header.clone(), table.header);
    let last = primary.primary_lba.max(primary.backup_lba);
    (primary.primary_lba, primary.backup_lba, primary.partition_entry_lba) = (1, last, 2);
    (backup.primary_lba, backup.backup_lba) = (last, 1);
    backup.partition_entry_lba = backup.last_usable_lba + 1;
    // The copy at the disk's end comes first, so that the firmware finds a whole table at any instant.
    for mut header in [backup, primary] {
        header.write_into(disk, SECTOR, &entries)?;
        disk.sync_data()?;
    }
    GPT::write_protective_mbr_into(disk, SECTOR)?;
    Ok(disk.sync_data()?)
}
