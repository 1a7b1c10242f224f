//! Makes the state and data partitions from the rest of an image's disk.
//!
//! Their contents are made first, in space that the table gives to no one, and the table is written last.
//! So a first boot that is interrupted begins again, and a partition that exists is never formatted here.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context as _, ensure};
use gptman::{GPT, GPTPartitionEntry};
use hearth_model::image::*;
use tokio::task::spawn_blocking;

use crate::state::tools;
use crate::state::volume;

/// It holds the scheduled backups too.
const STATE_SHARE: u64 = 16;
const STATE_BYTES: std::ops::RangeInclusive<u64> = 128 * MIB..=4096 * MIB;

pub(super) fn read(disk: File) -> std::io::Result<GPT> {
    hearth_image::read_table(&disk)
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
        // The kernel reads only the first table, and a power cut has torn that.
        if table.header.is_backup() {
            spawn_blocking(move || write(&mut disk, table)).await??;
        }
        return Ok(false);
    }
    ensure!(
        table
            .iter()
            .filter(|(_, entry)| entry.is_used())
            .all(|(number, entry)| number <= SYSTEM_B.number
                && entry.ending_lba < IMAGE_BYTES / table.sector_size),
        "it has other partitions than the image's, and they were not changed"
    );
    let size = disk.seek(SeekFrom::End(0))?;
    ensure!(
        size >= MIN_DISK_BYTES,
        "it has {} MiB, and needs {}",
        size / MIB,
        MIN_DISK_BYTES / MIB
    );

    let share = state_share(size);
    let searched = disk.try_clone()?;
    let state_bytes = match spawn_blocking(move || former_state(&searched, share)).await?? {
        Some(bytes) => bytes,
        None => {
            let format = tools::make_ext4(path, IMAGE_BYTES, STATE.name);
            format.with([(share / 4096).to_string()]).run().await?;
            share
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

fn state_share(disk_bytes: u64) -> u64 {
    (disk_bytes / STATE_SHARE).clamp(*STATE_BYTES.start(), *STATE_BYTES.end()) / MIB * MIB
}

/// Where a disk has the beginnings of a former node's state and volumes, which a first boot would take up again.
pub(super) fn former_node(disk: &File, disk_bytes: u64) -> std::io::Result<Vec<u64>> {
    let (mut starts, mut largest) = (Vec::new(), state_share(disk_bytes));
    while let Some(bytes) = former_state(disk, largest)? {
        starts.push(IMAGE_BYTES);
        if bytes > largest || !volume::begins_at(disk, IMAGE_BYTES + bytes)? {
            break;
        }
        starts.push(IMAGE_BYTES + bytes);
        largest = bytes.saturating_sub(MIB);
    }
    Ok(starts)
}

/// The size of the state partition that lies behind a new image on a disk that was a node's. A volume
/// shows where it ends even if it is damaged, and it may still have the keys to that volume.
fn former_state(disk: &File, largest: u64) -> std::io::Result<Option<u64>> {
    // The disk may have been smaller then.
    for bytes in (*STATE_BYTES.start() / MIB..=largest / MIB).rev().map(|mib| mib * MIB) {
        if volume::begins_at(disk, IMAGE_BYTES + bytes)? {
            return Ok(Some(bytes));
        }
    }
    let mut superblock = [0; 256];
    disk.read_exact_at(&mut superblock, IMAGE_BYTES + 1024)?;
    let label = [STATE.name.as_bytes(), b"\0"].concat();
    let is_ours = superblock[0x38..0x3a] == [0x53, 0xef] && superblock[0x78..].starts_with(&label);
    let blocks = u32::from_le_bytes([4, 5, 6, 7].map(|at| superblock[at]));
    Ok(is_ours.then(|| u64::from(blocks) * 4096))
}

fn add(disk: &mut File, mut table: GPT, new: [(Partition, u64, u64); 2]) -> anyhow::Result<()> {
    for (partition, start, end) in new {
        table[partition.number] = GPTPartitionEntry {
            partition_type_guid: partition.kind(),
            unique_partition_guid: fastrand::u128(..).to_le_bytes(),
            starting_lba: start / table.sector_size,
            ending_lba: end / table.sector_size - 1,
            attribute_bits: 0,
            partition_name: partition.name.into(),
        };
    }
    write(disk, table)
}

/// Gives each of the two slots the other's place on the disk. Their numbers, types and GUIDs stay.
pub(super) fn swap_slots(mut disk: File) -> anyhow::Result<()> {
    let mut table = read(disk.try_clone()?)?;
    let extent = |slot: Partition| {
        (slot.number, table[slot.number].starting_lba, table[slot.number].ending_lba)
    };
    let (first, second) = (extent(SYSTEM_A), extent(SYSTEM_B));
    for ((number, ..), (_, start, end)) in [(first, second), (second, first)] {
        (table[number].starting_lba, table[number].ending_lba) = (start, end);
    }
    write(&mut disk, table)
}

fn write(disk: &mut File, mut table: GPT) -> anyhow::Result<()> {
    let sector = table.sector_size;
    table.header.update_from(disk, sector)?;
    let entries: Vec<_> = table.iter().map(|(_, entry)| entry.clone()).collect();
    let (mut primary, mut backup) = (table.header.clone(), table.header);
    let last = primary.primary_lba.max(primary.backup_lba);
    (primary.primary_lba, primary.backup_lba, primary.partition_entry_lba) = (1, last, 2);
    (backup.primary_lba, backup.backup_lba) = (last, 1);
    backup.partition_entry_lba = backup.last_usable_lba + 1;
    // The copy at the disk's end comes first, so that the firmware finds a whole table at any instant.
    for mut header in [backup, primary] {
        header.write_into(disk, sector, &entries)?;
        disk.sync_data()?;
    }
    GPT::write_protective_mbr_into(disk, sector)?;
    Ok(disk.sync_data()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A disk as it is after an image is written to it. What lies behind the image stays.
    fn write_image(path: &Path, size: u64) -> File {
        let mut disk = File::options().read(true).write(true).open(path).unwrap();
        disk.set_len(size).unwrap();
        let table = GPT::new_from(&mut disk, SECTOR, [1; 16]).unwrap();
        let slots =
            [(SYSTEM_A, MIB, MIB + SLOT_BYTES), (SYSTEM_B, MIB + SLOT_BYTES, IMAGE_BYTES - MIB)];
        add(&mut disk, table, slots).unwrap();
        disk
    }

    fn state_bytes(disk: &File) -> u64 {
        find(&read(disk.try_clone().unwrap()).unwrap(), STATE).unwrap().size().unwrap() * SECTOR
    }

    #[tokio::test]
    async fn a_new_image_keeps_the_state_behind_it_even_if_damaged_and_on_a_larger_disk() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (path, superblock) = (file.path(), IMAGE_BYTES + 1024);
        let refill = async |size| {
            let disk = write_image(path, size);
            assert!(fill(disk.try_clone().unwrap(), path).await.unwrap());
            let mut bytes = [0; 1024];
            disk.read_exact_at(&mut bytes, superblock).unwrap();
            (state_bytes(&disk), bytes)
        };
        let first = refill(4096 * MIB).await;
        assert_eq!((first.0, refill(8192 * MIB).await), (256 * MIB, first));

        let volume = include_bytes!("../../golden/state-1/volume");
        file.as_file().write_all_at(volume, IMAGE_BYTES + first.0).unwrap();
        file.as_file().write_all_at(&[0; 1024], superblock).unwrap();
        assert_eq!(refill(8192 * MIB).await, (first.0, [0; 1024]));
    }

    #[tokio::test]
    async fn a_torn_table_is_repaired_and_a_small_disk_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let small = fill(write_image(file.path(), IMAGE_BYTES), file.path()).await;
        assert_eq!(small.unwrap_err().to_string(), "it has 514 MiB, and needs 1024");
        let disk = write_image(file.path(), MIN_DISK_BYTES);
        assert!(fill(disk.try_clone().unwrap(), file.path()).await.unwrap());
        disk.write_all_at(&[0; 512], 2 * SECTOR).unwrap();
        assert!(!fill(disk.try_clone().unwrap(), file.path()).await.unwrap());
        assert!(read(disk.try_clone().unwrap()).unwrap().is_primary());
        assert_eq!(state_bytes(&disk), 128 * MIB);
    }
}
