//! Reads, writes, lists and locks files on the real disk.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use crate::{Error, MAX_SIZE};

const TEMPORARY_PREFIX: &str = ".hearth-tmp-";

/// Reads a file of at most [`MAX_SIZE`] bytes. `None` means that it is absent, and nothing else.
pub fn read(path: &Path) -> Result<Option<Zeroizing<Vec<u8>>>, Error> {
    let attempt = || {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        let mut contents = Zeroizing::new(Vec::with_capacity(size.min(MAX_SIZE) as usize + 1));
        // Pipes and devices have no size, so the read is bounded too.
        if size > MAX_SIZE || file.take(MAX_SIZE + 1).read_to_end(&mut contents)? as u64 > MAX_SIZE
        {
            return Err(io::Error::new(ErrorKind::FileTooLarge, "it is larger than 1 MiB"));
        }
        Ok(contents)
    };
    match attempt() {
        Ok(contents) => Ok(Some(contents)),
        // A link to nowhere is something that is unavailable, such as an unmounted disk.
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        Err(error) => Err(Error::at("read", path)(error)),
    }
}

/// Reads a file's first `length` bytes, and the rest only if those `fit`. A wrong path may be a whole disk, or endless.
pub fn read_if_it_starts_well(
    path: &Path,
    length: usize,
    fit: impl FnOnce(&[u8]) -> bool,
) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    (&mut file).take(length as u64).read_to_end(&mut bytes)?;
    if fit(&bytes) {
        file.read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

/// Replaces a file, mode 0600. After a crash it has its old contents or its new ones.
pub fn replace(path: &Path, contents: &[u8]) -> Result<(), Error> {
    replace_with(path, |mut file| file.write_all(contents))
}

/// Like [`replace`], for contents that are not in memory.
pub fn replace_with(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<(), Error> {
    write(path, fill, Existing::Replace).map_err(Error::at("write", path))
}

/// Like [`replace`], for a file that someone else has set up. It keeps its owner, its group and their
/// rights; everyone else gets none.
pub fn update(path: &Path, contents: &[u8]) -> Result<(), Error> {
    let like = path.metadata().map_err(Error::at("read", path))?;
    write(path, |mut file| file.write_all(contents), Existing::Resemble(&like))
        .map_err(Error::at("write", path))
}

/// Like [`replace`], but leaves an existing file alone. Returns whether it wrote.
pub fn create(path: &Path, contents: &[u8]) -> Result<bool, Error> {
    create_with(path, |mut file| file.write_all(contents))
}

/// Like [`create`], for contents that are not in memory.
pub fn create_with(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<bool, Error> {
    match write(path, fill, Existing::Refuse) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(Error::at("write", path)(error)),
    }
}

/// Checks that a file could be made at `path`, and leaves nothing behind.
pub fn check_writable(path: &Path) -> Result<(), Error> {
    if path.is_dir() {
        return Err(Error::at("write", path)(ErrorKind::IsADirectory.into()));
    }
    temporary_beside(path).map(drop).map_err(Error::at("write", path))
}

/// Makes a directory and its missing parents, mode 0700, durably.
pub fn create_dir(path: &Path) -> Result<(), Error> {
    if path.is_dir() {
        return Ok(());
    }
    create_dir(parent(path))?;
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if !path.is_dir() => Err(error),
        _ => sync_parent(path),
    }
    .map_err(Error::at("create", path))
}

/// Moves a file or a tree within its file system, durably.
pub fn rename(from: &Path, to: &Path) -> Result<(), Error> {
    fs::rename(from, to)
        .and_then(|()| sync_parent(to))
        .and_then(|()| sync_parent(from))
        .map_err(Error::at("move", from))
}

/// A directory's entries, sorted; none if it is absent.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound && !dir.is_symlink() => {
            return Ok(Vec::new());
        }
        entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
    };
    let mut paths: Vec<PathBuf> = entries.map_err(Error::at("list", dir))?;
    paths.sort();
    Ok(paths)
}

/// Looks for a program on `PATH` as a shell does, and then in the directories that only root has there.
pub fn find_program(name: impl AsRef<Path>) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
    };
    let (name, path) = (name.as_ref(), std::env::var_os("PATH").unwrap_or_default());
    let found = if name.components().count() > 1 {
        Some(name.into()).filter(is_program)
    } else {
        let dirs = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
        dirs.map(|dir| dir.join(name)).find(is_program)
    };
    std::path::absolute(found?).ok()
}

/// Whether this is what a crash left of a write. It never holds the only copy of anything.
pub fn is_temporary(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(TEMPORARY_PREFIX.as_bytes()))
}

/// Takes an exclusive lock on a directory until the handle is dropped or the process ends.
/// `None` means that another process has it.
pub fn try_lock(dir: &Path) -> Result<Option<File>, Error> {
    let handle = File::open(dir).map_err(Error::at("open", dir))?;
    match handle.try_lock() {
        Ok(()) => Ok(Some(handle)),
        Err(fs::TryLockError::WouldBlock) => Ok(None),
        Err(fs::TryLockError::Error(error)) => Err(Error::at("lock", dir)(error)),
    }
}

enum Existing<'a> {
    Refuse,
    Replace,
    Resemble(&'a fs::Metadata),
}

fn write(
    path: &Path,
    fill: impl FnOnce(&File) -> io::Result<()>,
    existing: Existing,
) -> io::Result<()> {
    let name = path.file_name().unwrap_or_default().display();
    hearth_faults::point(format_args!("write {name}: before"));
    let temporary = temporary_beside(path)?;
    if let Existing::Resemble(old) = existing {
        std::os::unix::fs::fchown(temporary.as_file(), Some(old.uid()), Some(old.gid()))?;
        temporary.as_file().set_permissions(Permissions::from_mode(old.mode() & 0o660))?;
    }
    fill(temporary.as_file())?;
    temporary.as_file().sync_all()?;
    hearth_faults::point(format_args!("write {name}: staged"));
    match existing {
        Existing::Refuse => temporary.persist_noclobber(path),
        _ => temporary.persist(path),
    }?;
    sync_parent(path)?;
    hearth_faults::point(format_args!("write {name}: after"));
    Ok(())
}

fn temporary_beside(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    let made = tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .permissions(Permissions::from_mode(0o600))
        .tempfile_in(parent(path));
    // The crate's error names the temporary file, which means nothing to a user.
    made.map_err(|error| error.kind().into())
}

pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_are_private_and_leave_nothing_beside_them() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        assert!(create(&path, b"one").unwrap());
        assert!(!create(&path, b"two").unwrap());
        assert_eq!(**read(&path).unwrap().unwrap(), *b"one");
        replace(&path, b"three").unwrap();
        assert_eq!(**read(&path).unwrap().unwrap(), *b"three");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(list(dir.path()).unwrap(), [path]);
    }

    #[test]
    fn absent_is_not_unavailable() {
        let dir = tempfile::tempdir().unwrap();
        assert!(read(&dir.path().join("absent")).unwrap().is_none());
        let link = dir.path().join("link");
        std::os::unix::fs::symlink("nowhere", &link).unwrap();
        assert!(read(&link).is_err());
        assert!(list(&link).is_err());
        assert!(read(dir.path()).is_err());
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert_eq!(read(Path::new("/dev/zero")).unwrap_err().kind(), ErrorKind::FileTooLarge);
    }

    #[test]
    fn a_lock_has_one_holder() {
        let dir = tempfile::tempdir().unwrap();
        let first = try_lock(dir.path()).unwrap();
        assert!(first.is_some() && try_lock(dir.path()).unwrap().is_none());
        drop(first);
        assert!(try_lock(dir.path()).unwrap().is_some());
    }
}
