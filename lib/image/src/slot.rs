//! A slot: a FAT file system with one system, at the path where firmware looks for one.
//!
//! It is read and written here and not by the kernel, so the builder needs no root, and a node mounts nothing.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use fatfs::{FatType, FileSystem, FormatVolumeOptions, FsOptions};
use hearth_model::image::{SECTOR, SLOT_BYTES, SYSTEM_A};

use crate::uki::sha256;

/// In a slot, as UEFI writes it.
pub const SYSTEM_PATH: &str = r"\EFI\BOOT\BOOTX64.EFI";
const ENTRY: usize = 32;

/// The part of a disk that begins at `start`, as a file of its own.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    disk: &'a File,
    start: u64,
    size: u64,
    sector: u64,
    at: u64,
}

impl<'a> Slot<'a> {
    pub fn at(disk: &'a File, start: u64) -> Self {
        Self { disk, start, size: SLOT_BYTES, sector: SECTOR, at: 0 }
    }

    /// On a disk whose sectors have this many bytes. Only a new file system needs that.
    pub fn with_sector(self, sector: u64) -> Self {
        Self { sector, ..self }
    }

    /// A file that is nothing else.
    pub(crate) fn whole(file: &'a File, size: u64) -> Self {
        Self { size, ..Self::at(file, 0) }
    }

    /// The slot that the firmware boots.
    pub(crate) fn first(disk: &'a File) -> io::Result<Self> {
        let table = crate::read_table(disk)?;
        let first = table.iter().find(|(number, _)| *number == SYSTEM_A.number);
        Ok(Self::at(
            disk,
            first.map_or(0, |(_, entry)| entry.starting_lba.saturating_mul(table.sector_size)),
        ))
    }

    /// Makes a new file system that has only this system.
    pub fn write_system(self, system: &[u8]) -> io::Result<()> {
        let seed = sha256(&[system]);
        // FAT32 needs 65,525 clusters, which only a whole slot of small sectors has.
        let (kind, cluster) = if (self.size, self.sector) == (SLOT_BYTES, SECTOR) {
            (FatType::Fat32, 2048)
        } else {
            (FatType::Fat16, 8192)
        };
        let options = FormatVolumeOptions::new().fat_type(kind).bytes_per_cluster(cluster);
        let options = options.bytes_per_sector(self.sector.try_into().map_err(io::Error::other)?);
        let id = u32::from_le_bytes([0, 1, 2, 3].map(|at| seed[at]));
        fatfs::format_volume(self, options.volume_id(id).volume_label(*b"HEARTH     "))?;
        self.with_root(|root| {
            let dir = root.create_dir("EFI")?.create_dir("BOOT")?;
            dir.create_file("BOOTX64.EFI")?.write_all(system)
        })?;
        self.fix_dot_entries()
    }

    pub fn read_system(self) -> io::Result<Vec<u8>> {
        self.with_root(|root| {
            let mut system = Vec::new();
            let file = root.open_file(&SYSTEM_PATH.replace('\\', "/"))?;
            file.take(SLOT_BYTES).read_to_end(&mut system).map(|_| system)
        })
    }

    /// Leaves nothing that firmware would take for a file system.
    pub fn erase(self) -> io::Result<()> {
        // The boot sector, and its copy.
        self.disk.write_all_at(&[0; 8 * SECTOR as usize], self.start)
    }

    pub(crate) fn with_root<T>(
        self,
        work: impl FnOnce(fatfs::Dir<Self>) -> io::Result<T>,
    ) -> io::Result<T> {
        let files = FileSystem::new(self, FsOptions::new().time_provider(&Epoch))?;
        let outcome = work(files.root_dir())?;
        files.unmount().map(|()| outcome)
    }

    /// fatfs 0.3 gives `.` and `..` long names, and the root's cluster number in place of 0. fsck takes that
    /// for damage, and its repair loses the system. The two directories have the clusters after the root's.
    fn fix_dot_entries(self) -> io::Result<()> {
        let Self { disk, start, .. } = self;
        let mut boot = [0; 40];
        disk.read_exact_at(&mut boot, start)?;
        let number = |at: usize| u64::from(u16::from_le_bytes([boot[at], boot[at + 1]]));
        let (sector, is_fat32) = (number(11), number(22) == 0);
        let table = if is_fat32 { number(36) | number(38) << 16 } else { number(22) };
        let (root, cluster) = (
            start + (number(14) + u64::from(boot[16]) * table) * sector,
            u64::from(boot[13]) * sector,
        );
        let after_root = root
            + if is_fat32 { cluster } else { (number(17) * ENTRY as u64).next_multiple_of(sector) };
        for depth in 1..=2 {
            let (at, mut entries) = (after_root + (depth - 1) * cluster, [[0; ENTRY]; 4]);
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
}

pub(crate) fn starts_as_program(file: &File) -> bool {
    let mut magic = [0; 2];
    file.read_exact_at(&mut magic, 0).is_ok() && magic == *b"MZ"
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

impl Slot<'_> {
    fn advance(
        &mut self,
        wanted: usize,
        io: impl FnOnce(usize, u64) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let room = self.size.saturating_sub(self.at).min(wanted as u64);
        let done = io(room as usize, self.start.saturating_add(self.at))?;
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
            SeekFrom::End(by) => self.size.checked_add_signed(by),
            SeekFrom::Current(by) => self.at.checked_add_signed(by),
        };
        self.at = at.filter(|at| *at <= self.size).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}
