//! The firmware's variables: what it and the boot stub have left there, and the boot entries that Hearth makes.
//!
//! A load option is put together here: the crates for that bring a command-line tool's dependencies.

use std::io;
use std::time::Duration;

use gptman::GPTPartitionEntry;
use hearth_model::image::{SYSTEM_A, SYSTEM_B, guid_bytes};
use rustix::mount::MountFlags;

pub(super) const DIR: &str = "/sys/firmware/efi/efivars";
const GLOBAL: &str = "8be4df61-93ca-11d2-aa0d-00e098032b8c";
const LOADER: &str = "4a67b082-0a4c-41cf-b6c7-440b29bb8c4f";

/// The number of the trial's boot entry. It is never in `BootOrder`.
const TRIAL: u16 = 0x4ea7;
/// The number of the entry that an installer makes for the disk.
const INSTALLED: u16 = 0x4ea8;
/// How the trial's description starts. The seconds that the trial may take follow.
const TRIAL_NAME: &str = "Hearth trial ";
/// Non-volatile, and readable both before and after the boot.
const LASTING: u32 = 7;
const ACTIVE: u32 = 1;

/// A machine that was not booted by UEFI has none.
pub(super) fn mount() {
    if read("BootCurrent", GLOBAL).is_none()
        && let Err(error) =
            rustix::mount::mount("efivarfs", DIR, "efivarfs", MountFlags::empty(), None)
    {
        tracing::debug!("cannot mount the EFI variables: {error}");
    }
}

/// In doubt it is off, which seals to more.
pub(crate) fn has_secure_boot() -> bool {
    read("SecureBoot", GLOBAL) == Some(vec![1]) && read("SetupMode", GLOBAL) != Some(vec![1])
}

/// The GUID of the partition that the system was loaded from.
pub(super) fn boot_partition() -> Option<[u8; 16]> {
    let text = read("LoaderDevicePartUUID", LOADER)?;
    let text = encoding_rs::UTF_16LE.decode(&text).0.replace(['-', '\0'], "");
    u128::from_str_radix(&text, 16).ok().map(guid_bytes)
}

/// Has the firmware boot this partition next, and only once.
pub(super) fn set_trial(slot: &GPTPartitionEntry, limit: Duration) -> io::Result<()> {
    write(
        &format!("Boot{TRIAL:04X}"),
        &load_option(SYSTEM_B.number, slot, &format!("{TRIAL_NAME}{}", limit.as_secs())),
    )?;
    write("BootNext", &TRIAL.to_le_bytes())
}

/// Has the firmware boot a disk's first slot: next, and from then on unless something else resets the order.
pub(super) fn boot_from(slot: &GPTPartitionEntry) -> io::Result<()> {
    let own = INSTALLED.to_le_bytes();
    write(&format!("Boot{INSTALLED:04X}"), &load_option(SYSTEM_A.number, slot, "Hearth"))?;
    let order = read("BootOrder", GLOBAL).unwrap_or_default();
    let others = order.as_chunks::<2>().0.iter().filter(|number| **number != own);
    if let Err(error) =
        write("BootOrder", &[&own].into_iter().chain(others).flatten().copied().collect::<Vec<_>>())
    {
        tracing::warn!("cannot put the disk first in the boot order: {error}");
    }
    write("BootNext", &own)
}

/// Whether an installer has been at work on this machine.
pub(super) fn has_installed() -> bool {
    read(&format!("Boot{INSTALLED:04X}"), GLOBAL).is_some()
}

/// Neither variable need exist.
pub(super) fn clear_trial() {
    if read("BootNext", GLOBAL) == Some(TRIAL.to_le_bytes().into()) {
        let _ = std::fs::remove_file(format!("{DIR}/BootNext-{GLOBAL}"));
    }
    let _ = std::fs::remove_file(format!("{DIR}/Boot{TRIAL:04X}-{GLOBAL}"));
}

pub(crate) fn has_trial() -> bool {
    read(&format!("Boot{TRIAL:04X}"), GLOBAL).is_some()
}

/// The time that this boot has, if it is a trial.
pub(super) fn running_trial() -> Option<Duration> {
    read("BootCurrent", GLOBAL).filter(|number| *number == TRIAL.to_le_bytes())?;
    limit_in(&read(&format!("Boot{TRIAL:04X}"), GLOBAL)?)
}

/// An `EFI_LOAD_OPTION`, whose device path names a partition and a file in it.
fn load_option(number: u32, slot: &GPTPartitionEntry, name: &str) -> Vec<u8> {
    let text = |text: &str| -> Vec<u8> {
        text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect()
    };
    let node =
        |kind: [u8; 2], body: &[u8]| [&kind, &(body.len() as u16 + 4).to_le_bytes(), body].concat();
    let partition = [
        &number.to_le_bytes()[..],
        &slot.starting_lba.to_le_bytes(),
        &slot.size().unwrap_or_default().to_le_bytes(),
        &slot.unique_partition_guid,
        // In a GPT, and named by its GUID.
        &[2, 2],
    ];
    let path = [
        node([4, 1], &partition.concat()),
        node([4, 4], &text(hearth_image::SYSTEM_PATH)),
        node([0x7f, 0xff], &[]),
    ]
    .concat();
    let name = text(name);
    [&ACTIVE.to_le_bytes()[..], &(path.len() as u16).to_le_bytes(), &name, &path].concat()
}

fn limit_in(option: &[u8]) -> Option<Duration> {
    let text = encoding_rs::UTF_16LE.decode(option.get(6..)?).0;
    Some(Duration::from_secs(text.split('\0').next()?.strip_prefix(TRIAL_NAME)?.parse().ok()?))
}

/// efivarfs takes a variable only in one write.
fn write(name: &str, value: &[u8]) -> io::Result<()> {
    let mut file = std::fs::File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(format!("{DIR}/{name}-{GLOBAL}"))?;
    io::Write::write_all(&mut file, &[&LASTING.to_le_bytes(), value].concat())
}

/// The first four bytes are the variable's attributes.
fn read(name: &str, vendor: &str) -> Option<Vec<u8>> {
    Some(std::fs::read(format!("{DIR}/{name}-{vendor}")).ok()?.get(4..)?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_load_options() {
        let option = |seconds: u64| {
            load_option(
                SYSTEM_B.number,
                &GPTPartitionEntry::empty(),
                &format!("{TRIAL_NAME}{seconds}"),
            )
        };
        hearth_fuzz::fuzz(&[option(600)], |bytes| {
            let Some(limit) = limit_in(bytes) else { return false };
            assert_eq!(limit_in(&option(limit.as_secs())), Some(limit));
            true
        });
    }
}
