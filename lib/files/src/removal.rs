//! Removes directory trees. It follows no link and enters no mount, because those files belong to someone else.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use crate::Error;
use crate::disk::{parent, sync_parent};

/// Removes a file or a tree, durably. Returns whether it was there.
///
/// A mount in the tree stays, with the directories above it. The rest goes, and the error names the mount.
pub fn remove(path: &Path) -> Result<bool, Error> {
    if path.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
        return Ok(false);
    }
    match remove_around_mounts(path)?.first() {
        None => Ok(true),
        Some(mount) => {
            let words = format!("something is mounted at {}; unmount it", mount.display());
            Err(Error::at("remove", path)(io::Error::new(io::ErrorKind::ResourceBusy, words)))
        }
    }
}

/// Like [`remove`], but a mount is no error. Returns the mounts that it has left.
pub fn remove_around_mounts(path: &Path) -> Result<Vec<PathBuf>, Error> {
    let mut mounts = Vec::new();
    let mut open = Vec::from_iter(unlink(CWD, path.as_os_str(), path, &mut mounts)?);
    // By descriptors, since whoever owns the tree can swap a directory for a link meanwhile.
    while let Some(mut level) = open.pop() {
        match level.names.pop() {
            Some(name) => {
                let below = unlink(level.dir.as_fd(), &name, &level.path.join(&name), &mut mounts)?;
                open.push(level);
                open.extend(below);
            }
            None if mounts.len() > level.mounts_before => {
                rustix::fs::fsync(&level.dir).map_err(failed(&level.path))?;
            }
            None => {
                let above = open.last().map_or(CWD, |above| above.dir.as_fd());
                rustix::fs::unlinkat(above, &level.name, AtFlags::REMOVEDIR)
                    .map_err(failed(&level.path))?;
            }
        }
    }
    match sync_parent(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(Error::at("remove", path)(error))
        }
        _ => Ok(mounts),
    }
}

/// Whether a disk, a share or another directory is mounted here.
pub fn is_mount_point(path: &Path) -> bool {
    let is_root = rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|file| file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    // Kernels before 5.8 do not have that attribute.
    let devices = path.symlink_metadata().ok().zip(parent(path).metadata().ok());
    is_root || devices.is_some_and(|(own, above)| own.is_dir() && own.dev() != above.dev())
}

/// A directory that is being emptied.
struct Level {
    dir: OwnedFd,
    name: OsString,
    path: PathBuf,
    names: Vec<OsString>,
    mounts_before: usize,
}

/// Removes an entry, unless it is a mount or a directory with something in it. That directory is returned.
fn unlink(
    dir: BorrowedFd,
    name: &OsStr,
    path: &Path,
    mounts: &mut Vec<PathBuf>,
) -> Result<Option<Level>, Error> {
    let unlinked = match rustix::fs::unlinkat(dir, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => rustix::fs::unlinkat(dir, name, AtFlags::REMOVEDIR),
        unlinked => unlinked,
    };
    match unlinked {
        Ok(()) | Err(Errno::NOENT) => Ok(None),
        // The kernel looks for a mount before it looks whether a directory is empty.
        Err(Errno::BUSY) => {
            mounts.push(path.into());
            Ok(None)
        }
        Err(Errno::NOTEMPTY | Errno::EXIST) => {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let dir = rustix::fs::openat(dir, name, flags, Mode::empty()).map_err(failed(path))?;
            let names = names_in(&dir).map_err(failed(path))?;
            let mounts_before = mounts.len();
            Ok(Some(Level { dir, name: name.into(), path: path.into(), names, mounts_before }))
        }
        Err(errno) => Err(failed(path)(errno)),
    }
}

fn names_in(dir: &OwnedFd) -> Result<Vec<OsString>, Errno> {
    let mut names = Vec::new();
    for entry in Dir::read_from(dir)? {
        let name = OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned();
        if name != "." && name != ".." {
            names.push(name);
        }
    }
    Ok(names)
}

fn failed(path: &Path) -> impl FnOnce(Errno) -> Error {
    move |errno| Error::at("remove", path)(errno.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_goes_and_what_its_links_lead_to_stays() {
        let dir = tempfile::tempdir().unwrap();
        let (tree, other) = (dir.path().join("tree"), dir.path().join("other"));
        for path in [tree.join("a/b/c"), tree.join("empty"), other.clone()] {
            std::fs::create_dir_all(path).unwrap();
        }
        for path in [tree.join("a/file"), tree.join("a/b/c/file"), other.join("file")] {
            std::fs::write(path, "x").unwrap();
        }
        std::os::unix::fs::symlink(&other, tree.join("a/link")).unwrap();
        assert!(remove(&tree).unwrap());
        assert!(!remove(&tree).unwrap());
        assert_eq!(crate::list(dir.path()).unwrap(), std::slice::from_ref(&other));
        assert!(other.join("file").exists() && !is_mount_point(&other));
        assert!(is_mount_point(Path::new("/proc")));
    }
}
