//! [`Memory`], for programs that were written against release 0.1. It needs the default feature `stand-in`, which
//! Hearth's own programs leave out: they pass a disk in.
#![allow(deprecated)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use crate::{Error, disk, removal};

thread_local! {
    static IN_USE: RefCell<Option<Memory>> = const { RefCell::new(None) };
}

/// Takes the place of a disk for [`read`], [`replace`], [`remove`], [`list`] and [`create_dir`].
#[derive(Default)]
#[deprecated(note = "pass the disk to the code that uses it")]
pub struct Memory(BTreeMap<PathBuf, Zeroizing<Vec<u8>>>);

impl Memory {
    /// Those functions use this memory, on this thread, while `work` runs.
    pub fn stand_in<T>(&mut self, work: impl FnOnce() -> T) -> T {
        struct Loan<'a>(&'a mut Memory);
        impl Drop for Loan<'_> {
            fn drop(&mut self) {
                *self.0 = IN_USE.take().unwrap_or_default();
            }
        }
        IN_USE.set(Some(std::mem::take(self)));
        let _loan = Loan(self);
        work()
    }

    fn with<T>(work: impl FnOnce(&mut Self) -> T) -> Option<Result<T, Error>> {
        IN_USE.with_borrow_mut(|memory| memory.as_mut().map(work).map(Ok))
    }
}

/// Reads a file of at most [`MAX_SIZE`](crate::MAX_SIZE) bytes. `None` means that it is absent, and nothing else.
pub fn read(path: &Path) -> Result<Option<Zeroizing<Vec<u8>>>, Error> {
    Memory::with(|memory| memory.0.get(path).cloned()).unwrap_or_else(|| disk::read(path))
}

/// Replaces a file, mode 0600. After a crash it has its old contents or its new ones.
pub fn replace(path: &Path, contents: &[u8]) -> Result<(), Error> {
    Memory::with(|memory| drop(memory.0.insert(path.into(), contents.to_vec().into())))
        .unwrap_or_else(|| disk::replace(path, contents))
}

/// Removes a file or a tree, durably. Returns whether it was there. A mount in the tree stays, and is an error.
pub fn remove(path: &Path) -> Result<bool, Error> {
    Memory::with(|memory| memory.0.extract_if(.., |file, _| file.starts_with(path)).count() > 0)
        .unwrap_or_else(|| removal::remove(path))
}

/// A directory's entries, sorted; none if it is absent.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    let entry = |file: &PathBuf| Some(dir.join(file.strip_prefix(dir).ok()?.iter().next()?));
    let mut entries = Memory::with(|memory| memory.0.keys().filter_map(entry).collect())
        .unwrap_or_else(|| disk::list(dir))?;
    entries.dedup();
    Ok(entries)
}

/// Makes a directory and its missing parents, mode 0700, durably.
pub fn create_dir(path: &Path) -> Result<(), Error> {
    Memory::with(|_| ()).unwrap_or_else(|| disk::create_dir(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_its_files_to_itself_and_only_stands_in_when_asked() {
        let (dir, mut memory) = (tempfile::tempdir().unwrap(), Memory::default());
        let (folder, file) = (dir.path().join("boot"), dir.path().join("boot/sealed"));
        memory.stand_in(|| crate::create_dir(&folder).and(crate::replace(&file, b"key"))).unwrap();
        assert!(crate::list(dir.path()).unwrap().is_empty());
        memory.stand_in(|| {
            assert_eq!(**crate::read(&file).unwrap().unwrap(), *b"key");
            assert_eq!(crate::list(dir.path()).unwrap(), std::slice::from_ref(&folder));
            assert!(crate::remove(&folder).unwrap() && crate::read(&file).unwrap().is_none());
        });
    }
}
