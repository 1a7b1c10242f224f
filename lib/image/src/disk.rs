//! The disk: a partition table, the EFI partition, and an empty second slot.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use gptman::{GPT, GPTPartitionEntry};
use hearth_model::image::*;

use crate::slot::Slot;
use crate::uki::{System, sha256};

/// The sizes of a sector that disks have.
pub const SECTOR_SIZES: [u64; 2] = [SECTOR, 4096];

impl System {
    /// Makes an empty file into a sparse disk of `size` bytes, which is at least [`IMAGE_BYTES`].
    pub fn write_disk(&self, disk: &File, size: u64, node_file: Option<&[u8]>) -> io::Result<()> {
        disk.set_len(size.max(IMAGE_BYTES))?;
        install(disk, SECTOR, &self.bytes, node_file)
    }
}

/// Writes an image to a disk or a file. The partition table comes last, so a disk that has one has a whole system.
pub fn install(
    mut disk: &File,
    sector: u64,
    system: &[u8],
    node_file: Option<&[u8]>,
) -> io::Result<()> {
    if !SECTOR_SIZES.contains(&sector) {
        return Err(io::Error::other(format!(
            "its sectors have {sector} bytes, and not 512 or 4096"
        )));
    }
    let first = Slot::at(disk, MIB).with_sector(sector);
    first.write_system(system)?;
    node_file.map(|contents| write_node_file(first, contents)).transpose()?;
    disk.sync_data()?;

    let seed = sha256(&[system]);
    let guid = |name: &str| {
        let hash = sha256(&[&seed, name.as_bytes()]);
        let bits = hash.iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte));
        // Version 4, variant 1.
        guid_bytes(bits & !(0xf << 76 | 3 << 62) | 4 << 76 | 2 << 62)
    };
    let mut table = GPT::new_from(&mut disk, sector, guid("disk")).map_err(io::Error::other)?;
    for (slot, start) in [(SYSTEM_A, MIB), (SYSTEM_B, MIB + SLOT_BYTES)] {
        table[slot.number] = GPTPartitionEntry {
            partition_type_guid: slot.kind(),
            unique_partition_guid: guid(slot.name),
            starting_lba: start / sector,
            ending_lba: (start + SLOT_BYTES) / sector - 1,
            attribute_bits: 0,
            partition_name: slot.name.into(),
        };
    }
    GPT::write_protective_mbr_into(&mut disk, sector).map_err(io::Error::other)?;
    table.write_into(&mut disk).map_err(io::Error::other)?;
    disk.sync_data()
}

/// A disk's partition table, for either size of sector.
pub fn read_table(mut disk: &File) -> io::Result<GPT> {
    let [small, large] = SECTOR_SIZES;
    let table = GPT::read_from(&mut disk, small)
        .or_else(|error| GPT::read_from(&mut disk, large).map_err(|_| error));
    table.map_err(io::Error::other)
}

/// Checks that a file or a disk has an image's EFI partition.
pub fn check_image(disk: &File) -> io::Result<()> {
    let is_image = read_table(disk).is_ok_and(|table| {
        table.iter().next().is_some_and(|(_, first)| {
            // An update swaps the two slots.
            first.partition_name.as_str() == SYSTEM_A.name
                && [MIB, MIB + SLOT_BYTES]
                    .contains(&first.starting_lba.saturating_mul(table.sector_size))
        })
    });
    if !is_image {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is no image of Hearth's"));
    }
    Ok(())
}

/// Puts a node file on an image's EFI partition. Returns whether that is a change.
pub fn put_node_file(disk: &File, contents: &[u8]) -> io::Result<bool> {
    check_image(disk)?;
    write_node_file(Slot::first(disk)?, contents)
}

/// As [`put_node_file`], but only in the place of another.
pub fn replace_node_file(disk: &File, contents: &[u8]) -> io::Result<bool> {
    let slot = Slot::first(disk)?;
    let changed = slot.with_root(|root| Ok(root.open_file(NODE_FILE).is_ok()))?
        && write_node_file(slot, contents)?;
    disk.sync_data().map(|()| changed)
}

fn write_node_file(slot: Slot, contents: &[u8]) -> io::Result<bool> {
    slot.with_root(|root| {
        let (mut file, mut old) = (root.create_file(NODE_FILE)?, Vec::new());
        file.read_to_end(&mut old)?;
        if old == contents {
            return Ok(false);
        }
        // The old secret must not stay behind in a cluster that is freed.
        for bytes in [&vec![0; old.len()], contents] {
            file.rewind()?;
            file.write_all(bytes)?;
        }
        file.truncate().and_then(|()| file.flush()).map(|()| true)
    })
}
