//! What the firmware and the boot stub have left in EFI variables.

use hearth_model::image::guid_bytes;
use rustix::mount::MountFlags;

const DIR: &str = "/sys/firmware/efi/efivars";
const GLOBAL: &str = "8be4df61-93ca-11d2-aa0d-00e098032b8c";
const LOADER: &str = "4a67b082-0a4c-41cf-b6c7-440b29bb8c4f";

/// A machine that was not booted by UEFI has none.
pub(super) fn mount() {
    if let Err(error) = rustix::mount::mount("efivarfs", DIR, "efivarfs", MountFlags::RDONLY, None)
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

/// The first four bytes are the variable's attributes.
fn read(name: &str, vendor: &str) -> Option<Vec<u8>> {
    Some(std::fs::read(format!("{DIR}/{name}-{vendor}")).ok()?.get(4..)?.into())
}
