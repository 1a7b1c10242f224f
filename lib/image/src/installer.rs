//! An installer: one UEFI program that has a system and a node file inside, and writes them to a disk.
//!
//! So it needs no driver for the stick, the virtual drive or the network that it has come from.

use std::ffi::OsStr;
use std::fs::File;

use hearth_model::image::MIB;

use crate::programs;
use crate::slot::Slot;

/// Where a running installer has them.
pub const INSTALLER_SYSTEM: &str = "/install/system.efi";
pub const INSTALLER_NODE_FILE: &str = "/install/node.toml";
/// The name of its ISO 9660 volume.
pub const INSTALLER_LABEL: &str = "HEARTH_INSTALLER";

/// FAT16 needs 4,085 clusters.
const LEAST_BYTES: u64 = 40 * MIB;

#[non_exhaustive]
pub struct Installer {
    /// It has the node file's secret.
    pub bytes: Vec<u8>,
}

impl Installer {
    /// An image that boots both from a CD drive, by El Torito, and from a stick, by its partition table.
    pub async fn to_iso(&self) -> anyhow::Result<File> {
        let dir = tempfile::tempdir()?;
        let [partition, empty, iso] =
            ["efi.img", "empty", "hearth.iso"].map(|name| dir.path().join(name));
        let (file, size) = (
            File::create_new(&partition)?,
            (self.bytes.len() as u64 + 2 * MIB).next_multiple_of(MIB).max(LEAST_BYTES),
        );
        file.set_len(size)?;
        Slot::whole(&file, size).write_system(&self.bytes)?;
        std::fs::create_dir(&empty)?;
        // No time of day goes in.
        let flags = "-no_rc -report_about SORRY -as mkisofs --modification-date=1980010100000000 --set_all_file_dates 1980010100000000 \
                     --gpt_disk_guid modification-date -partition_offset 16 -appended_part_as_gpt \
                     -e --interval:appended_partition_2:all:: -no-emul-boot -append_partition 2 0xef";
        let rest = [
            partition.as_os_str(),
            "-V".as_ref(),
            INSTALLER_LABEL.as_ref(),
            "-o".as_ref(),
            iso.as_os_str(),
            empty.as_os_str(),
        ];
        programs::run("xorriso", "xorriso", flags.split_whitespace().map(OsStr::new).chain(rest))
            .await?;
        Ok(File::open(iso)?)
    }
}
