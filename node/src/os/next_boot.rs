//! What has changed since the boot that will move PCR 7 at the next one: a Secure Boot list, or shim.
//!
//! An ordinary upgrade of a daemon's operating system can replace either.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hearth_attest::EventLog;
use hearth_model::image::guid_bytes;

use super::efi;

/// Where distributions mount the EFI partition.
const EFI_MOUNTS: [&str; 3] = ["/boot/efi", "/efi", "/boot"];

/// The files that the firmware has measured in this boot.
pub(crate) struct MeasuredFiles(Vec<MeasuredFile>);

struct MeasuredFile {
    path: PathBuf,
    name: String,
    measured: Measured,
    /// Its size and time when it was last read, and whether it differed. Reading a variable calls the firmware.
    last: Option<((u64, Option<SystemTime>), bool)>,
}

enum Measured {
    Variable(Vec<u8>),
    Program([u8; 32]),
}

impl MeasuredFiles {
    pub fn of(log: &EventLog) -> Self {
        let file = |path, name, measured| MeasuredFile { path, name, measured, last: None };
        let lists = log
            .secure_boot_variables()
            .filter(|variable| ["PK", "KEK", "db", "dbx"].contains(&variable.name.as_str()));
        let lists = lists.filter_map(|list| {
            // Turning a GUID's bytes round twice gives it back.
            let guid = guid_bytes(u128::from_be_bytes(list.vendor.try_into().ok()?));
            let parts = [0..4, 4..6, 6..8, 8..10, 10..16]
                .map(|part| data_encoding::HEXLOWER.encode(&guid[part]));
            let path = Path::new(efi::DIR).join(format!("{}-{}", list.name, parts.join("-")));
            Some(file(
                path,
                format!("the `{}` list", list.name),
                Measured::Variable(list.value.into()),
            ))
        });
        // Shim measures its own lists. Another boot loader leaves PCR 7 alone.
        let is_shim = |path: &str| {
            ["shim", "bootx64", "bootaa64"].iter().any(|name| path.to_lowercase().contains(name))
        };
        let shim =
            log.first_program().filter(|(path, _)| is_shim(path)).and_then(|(path, hash)| {
                let path = EFI_MOUNTS
                    .iter()
                    .map(|dir| Path::new(dir).join(&path))
                    .find(|path| path.is_file())?;
                Some(file(path, "shim".into(), Measured::Program(hash)))
            });
        Self(lists.chain(shim).collect())
    }

    /// The names of those that are no longer as they were measured. It blocks.
    pub fn changed(&mut self) -> Vec<String> {
        self.0.iter_mut().filter_map(|file| file.differs()?.then(|| file.name.clone())).collect()
    }
}

impl MeasuredFile {
    fn differs(&mut self) -> Option<bool> {
        let metadata = self.path.metadata().ok()?;
        let stamp = (metadata.len(), metadata.modified().ok());
        if self.last.is_none_or(|(last, _)| last != stamp) {
            let contents = std::fs::read(&self.path).ok()?;
            let differs = match &self.measured {
                // The first four bytes are the variable's attributes.
                Measured::Variable(value) => contents.get(4..)? != value,
                Measured::Program(hash) => hearth_image::authenticode(contents)? != *hash,
            };
            self.last = Some((stamp, differs));
        }
        Some(self.last?.1)
    }
}

/// For a node that is sealed to PCR 7.
pub(crate) fn warning(changed: &[String]) -> Option<String> {
    (!changed.is_empty()).then(|| {
        format!(
            "the next boot may lock this node, because {} changed since the last; before you reboot, run `ctl node reseal NODE --next-boot`",
            changed.join(" and ")
        )
    })
}
