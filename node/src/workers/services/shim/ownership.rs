//! Giving a service's data to its user, and nothing that is mounted below it.

use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};

use super::identity::Identity;

/// The top comes last, so that one that is interrupted is done again. It follows no link, and enters no mount below.
pub(super) fn hand_over(path: &Path, to: &Identity) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    if found.is_dir() {
        let entries: Vec<_> = fs::read_dir(path)?.collect::<Result<_, _>>()?;
        for inner in entries.iter().map(fs::DirEntry::path) {
            if is_mount(&inner, found.dev())? {
                super::say(format_args!(
                    "{} is another mount, and keeps its owner",
                    inner.display()
                ));
            } else {
                hand_over(&inner, to)?;
            }
        }
    }
    lchown(path, Some(to.uid.as_raw()), Some(to.gid.as_raw()))
}

/// A bind mount has the device of its source, so only the kernel's own mark shows it. Linux has that since 5.8.
fn is_mount(path: &Path, parent_device: u64) -> io::Result<bool> {
    // A share whose server is down must not be asked.
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    let found = rustix::fs::statx(CWD, path, flags, StatxFlags::empty())?;
    Ok(if found.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT) {
        found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
    } else {
        rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor) != parent_device
    })
}
