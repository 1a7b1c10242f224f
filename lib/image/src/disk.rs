//! The disk: a partition table, the EFI partition, and an empty second slot.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use fatfs::{FatType, FileSystem, FormatVolumeOptions, FsOptions};
use gptman::{GPT, GPTPartitionEntry};
use hearth_model::image::*;

use crate::uki::{System, sha256};

const CLUSTER: u32 = 2048;
const ENTRY: usize = 32;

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

        let options =
            FormatVolumeOptions::new().fat_type(FatType::Fat32).bytes_per_cluster(CLUSTER);
        let id = u32::from_le_bytes([0, 1, 2, 3].map(|at| seed[at]));
        fatfs::format_volume(
            Slot { disk, at: 0 },
            options.volume_id(id).volume_label(*b"HEARTH     "),
        )?;
        change_slot(disk, |root| {
            let dir = root.create_dir("EFI")?.create_dir("BOOT")?;
            dir.create_file("BOOTX64.EFI")?.write_all(&self.bytes)
        })?;
        fix_dot_entries(disk)?;
        node_file.map_or(Ok(()), |contents| put_node_file(disk, contents).map(drop))
    }
}

/// Checks that a file or a disk has an image's EFI partition.
pub fn check_image(mut disk: &File) -> io::Result<()> {
    let is_image = GPT::read_from(&mut disk, SECTOR).is_ok_and(|table| {
        table.iter().next().is_some_and(|(_, first)| {
            first.partition_name.as_str() == SYSTEM_A.name && first.starting_lba == MIB / SECTOR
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
    change_slot(disk, |root| {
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

/// fatfs 0.3 gives `.` and `..` long names, and the root's cluster number in place of 0. fsck takes that
/// for damage, and its repair loses the system. The two directories have the clusters after the root's.
fn fix_dot_entries(disk: &File) -> io::Result<()> {
    let mut boot = [0; 40];
    disk.read_exact_at(&mut boot, MIB)?;
    let reserved = u16::from_le_bytes([boot[14], boot[15]]);
    let table = u32::from_le_bytes([boot[36], boot[37], boot[38], boot[39]]);
    let root = MIB + (u64::from(reserved) + u64::from(boot[16]) * u64::from(table)) * SECTOR;
    for depth in 1..=2 {
        let (at, mut entries) = (root + depth * u64::from(CLUSTER), [[0; ENTRY]; 4]);
        disk.read_exact_at(entries.as_flattened_mut(), at)?;
        let [mut unused, own, _, mut parent] = entries;
        if own.starts_with(b". ") && parent.starts_with(b".. ") {
            unused[0] = 0xe5;
            if depth == 1 {
                parent[26] = 0;
            }
            disk.write_all_at([own, parent, unused, unused].as_flattened(), at)?;
        }
    }
    Ok(())
}

fn change_slot<T>(
    disk: &File,
    change: impl FnOnce(fatfs::Dir<Slot>) -> io::Result<T>,
) -> io::Result<T> {
    let files = FileSystem::new(Slot { disk, at: 0 }, FsOptions::new().time_provider(&Epoch))?;
    let outcome = change(files.root_dir())?;
    files.unmount().map(|()| outcome)
}

/// FAT's first day.
#[derive(Debug)]
struct Epoch;

impl fatfs::TimeProvider for Epoch {
    fn get_current_date(&self) -> fatfs::Date {
        fatfs::Date { year: 1980, month: 1, day: 1 }
    }

    fn get_current_date_time(&self) -> fatfs::DateTime {
        let time = fatfs::Time { hour: 0, min: 0, sec: 0, millis: 0 };
        fatfs::DateTime { date: self.get_current_date(), time }
    }
}

/// The EFI partition as a file of its own.
struct Slot<'a> {
    disk: &'a File,
    at: u64,
}

impl Slot<'_> {
    fn advance(
        &mut self,
        wanted: usize,
        io: impl FnOnce(usize, u64) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let room = SLOT_BYTES.saturating_sub(self.at).min(wanted as u64);
        let done = io(room as usize, MIB + self.at)?;
        self.at += done as u64;
        Ok(done)
    }
}

impl Read for Slot<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let disk = self.disk;
        self.advance(buffer.len(), |length, at| disk.read_at(&mut buffer[..length], at))
    }
}

impl Write for Slot<'_> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        let disk = self.disk;
        self.advance(buffer.len(), |length, at| disk.write_at(&buffer[..length], at))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Slot<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::End(by) => SLOT_BYTES.checked_add_signed(by),
            SeekFrom::Current(by) => self.at.checked_add_signed(by),
        };
        self.at = at.filter(|at| *at <= SLOT_BYTES).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}
