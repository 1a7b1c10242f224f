//! The disk: a partition table, the EFI partition, and an empty second slot.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use gptman::{GPT, GPTPartitionEntry};
use hearth_model::image::*;

use crate::slot::Slot;
use crate::uki::{System, sha256};

impl System {
    /// Makes an empty file into a sparse disk of `size` bytes, which is at least [`IMAGE_BYTES`].
    pub fn write_disk(
        &self,
        mut disk: &File,
        size: u64,
        node_file: Option<&[u8]>,
    ) -> io::Result<()> {
        disk.set_len(size.max(IMAGE_BYTES))?;
        let seed = sha256(&[&self.bytes]);
        let guid = |name: &str| {
            let hash = sha256(&[&seed, name.as_bytes()]);
            let bits = hash.iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte));
            // Version 4, variant 1.
            guid_bytes(bits & !(0xf << 76 | 3 << 62) | 4 << 76 | 2 << 62)
        };
        let mut table = GPT::new_from(&mut disk, SECTOR, guid("disk")).map_err(io::Error::other)?;
        for (slot, start) in [(SYSTEM_A, MIB), (SYSTEM_B, MIB + SLOT_BYTES)] {
            table[slot.number] = GPTPartitionEntry {
                partition_type_guid: slot.kind(),
                unique_partition_guid: guid(slot.name),
                starting_lba: start / SECTOR,
                ending_lba: (start + SLOT_BYTES) / SECTOR - 1,
                attribute_bits: 0,
                partition_name: slot.name.into(),
            };
        }
        GPT::write_protective_mbr_into(&mut disk, SECTOR).map_err(io::Error::other)?;
        table.write_into(&mut disk).map_err(io::Error::other)?;

        Slot::at(disk, MIB).write_system(&self.bytes)?;
        node_file.map_or(Ok(()), |contents| put_node_file(disk, contents).map(drop))
    }
}

/// Checks that a file or a disk has an image's EFI partition.
pub fn check_image(mut disk: &File) -> io::Result<()> {
    let is_image = GPT::read_from(&mut disk, SECTOR).is_ok_and(|table| {
        table.iter().next().is_some_and(|(_, first)| {
            // An update swaps the two slots.
            first.partition_name.as_str() == SYSTEM_A.name
                && [MIB / SECTOR, (MIB + SLOT_BYTES) / SECTOR].contains(&first.starting_lba)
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
    Slot::first(disk)?.with_root(|root| {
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
