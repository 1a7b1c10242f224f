//! An image's slots: the disk's first two partitions.
//!
//! The committed system is always partition 1, the EFI partition. A commit swaps where on the disk the two
//! partitions lie, in one write of the partition table. So the disk alone says which system boots, and firmware
//! that forgets its variables changes nothing. A trial boots partition 2 by `BootNext`.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use gptman::GPTPartitionEntry;
use hearth_artifact::digest_of_stream;
use hearth_image::Slot;
use hearth_model::artifact::Digest;
use hearth_model::image::{MIB, SLOT_BYTES, SYSTEM_A, SYSTEM_B};
use hearth_model::{Invalid, Power};
use rustix::fs::Advice;
use rustix::mount::UnmountFlags;

use super::{Platform, efi, node_file, partitions, trial, watchdog};
use crate::state::{Account, Slots};

/// Has where the running system lies. After a commit, the partition table no longer shows that.
const BOOTED: &str = "/run/booted-slot";

pub(crate) struct ImageSlots {
    platform: Platform,
    device: PathBuf,
}

impl ImageSlots {
    pub async fn of(platform: &Platform) -> Self {
        Self { platform: platform.clone(), device: platform.disk.wait().await.device.clone() }
    }

    /// The disk, its committed slot and its spare one.
    fn open(&self) -> anyhow::Result<(File, Place, Place)> {
        let disk = File::options().read(true).write(true).open(&self.device)?;
        let table = partitions::read(disk.try_clone()?)?;
        let slots = partitions::find(&table, SYSTEM_A).zip(partitions::find(&table, SYSTEM_B));
        let (committed, spare) =
            slots.with_context(|| format!("{} lacks a slot", self.device.display()))?;
        let [committed, spare] = [committed, spare]
            .map(|entry| Place { entry: entry.clone(), sector: table.sector_size });
        let mut starts = [start(&committed), start(&spare)];
        starts.sort();
        // Or a write to a slot could land on the node's state.
        ensure!(
            starts == [MIB, MIB + SLOT_BYTES],
            "the slots of {} have been moved",
            self.device.display()
        );
        Ok((disk, committed, spare))
    }

    fn booted(&self) -> anyhow::Result<u64> {
        if let Some(known) = hearth_files::read(BOOTED.as_ref())? {
            return Ok(str::from_utf8(&known)?.parse()?);
        }
        let (_, committed, spare) = self.open()?;
        // A boot stub that has failed leaves its partition's name for the next one, so that alone shows nothing.
        let is_spare = trial::is_this_boot()
            && efi::boot_partition() == Some(spare.entry.unique_partition_guid);
        let booted = start(if is_spare { &spare } else { &committed });
        hearth_files::replace(BOOTED.as_ref(), booted.to_string().as_bytes())?;
        Ok(booted)
    }
}

impl Slots for ImageSlots {
    fn open_running(&self) -> io::Result<Box<dyn Read + Send>> {
        let booted = self.booted().map_err(io::Error::other)?;
        Ok(Box::new(Cursor::new(Slot::at(&File::open(&self.device)?, booted).read_system()?)))
    }

    fn is_trial(&self) -> anyhow::Result<bool> {
        Ok(self.booted()? != start(&self.open()?.1))
    }

    fn stage(&self, file: &Path, _: Digest) -> anyhow::Result<()> {
        let (disk, _, spare) = self.open()?;
        let has_booted_spare = efi::boot_partition() == Some(spare.entry.unique_partition_guid)
            && !trial::is_this_boot();
        ensure!(
            !has_booted_spare && !self.is_trial()?,
            "the machine has booted its spare slot, which may be its only good system; reboot the node, and check its disk"
        );
        ensure!(
            file.metadata()?.len() < SLOT_BYTES,
            Invalid::new("the system is too large for a slot")
        );
        let system = std::fs::read(file)?;
        let hashes =
            hearth_image::measure(&system).map_err(|error| Invalid::new(error.to_string()))?;
        ensure!(hashes.is_some(), Invalid::new("it is not the system of a Hearth image"));
        Slot::at(&disk, start(&spare))
            .with_sector(spare.sector)
            .write_system(&system)
            .context("cannot write the spare slot")?;
        Ok(disk.sync_data()?)
    }

    fn arm(&self, digest: Digest, limit: Duration) -> anyhow::Result<()> {
        let (disk, _, spare) = self.open()?;
        // So that it is read from the disk itself.
        rustix::fs::fadvise(&disk, start(&spare), SLOT_BYTES.try_into().ok(), Advice::DontNeed)?;
        let found = Slot::at(&disk, start(&spare))
            .read_system()
            .and_then(|system| digest_of_stream(&*system));
        ensure!(
            found.ok() == Some(digest),
            "the spare slot is not as it was written; check the disk"
        );
        efi::set_trial(&spare.entry, limit).context("cannot set BootNext in the firmware")?;
        watchdog::start_for_reboot();
        Ok(())
    }

    fn commit(&self) -> anyhow::Result<()> {
        if self.is_trial()? {
            // What is mounted there becomes the spare slot, which the next update overwrites.
            let _ = rustix::mount::unmount(node_file::DIR, UnmountFlags::DETACH);
            partitions::swap_slots(self.open()?.0).context("cannot write the partition table")?;
        }
        hearth_faults::point(format_args!("update: slots switched"));
        if trial::is_this_boot() {
            trial::note_commit();
        }
        efi::clear_trial();
        Ok(())
    }

    fn discard(&self) -> anyhow::Result<Option<Account>> {
        watchdog::stop_all();
        efi::clear_trial();
        let (disk, _, spare) = self.open()?;
        // Firmware that cannot load the first slot tries the second.
        if !self.is_trial()? {
            Slot::at(&disk, start(&spare)).erase()?;
            disk.sync_data()?;
        }
        Ok(None)
    }

    fn restart(&self, because: &str) {
        self.platform.go_down(Power::Reboot, because);
    }
}

/// A slot's entry in the partition table, and the bytes in each sector that it counts.
struct Place {
    entry: GPTPartitionEntry,
    sector: u64,
}

fn start(slot: &Place) -> u64 {
    slot.entry.starting_lba.saturating_mul(slot.sector)
}
