//! Files that only a simulated machine has.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

thread_local! {
    static IN_USE: RefCell<Option<Memory>> = const { RefCell::new(None) };
}

/// Takes the place of a disk for [`read`](crate::read), [`replace`](crate::replace),
/// [`remove`](crate::remove), [`list`](crate::list) and [`create_dir`](crate::create_dir).
#[derive(Default)]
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

    /// `None` unless one stands in.
    pub(crate) fn with<T>(work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        IN_USE.with_borrow_mut(|memory| memory.as_mut().map(work))
    }

    pub(crate) fn read(&self, path: &Path) -> Option<Zeroizing<Vec<u8>>> {
        self.0.get(path).cloned()
    }

    pub(crate) fn replace(&mut self, path: &Path, contents: &[u8]) {
        self.0.insert(path.into(), contents.to_vec().into());
    }

    pub(crate) fn remove(&mut self, path: &Path) -> bool {
        self.0.extract_if(.., |file, _| file.starts_with(path)).count() > 0
    }

    pub(crate) fn list(&self, dir: &Path) -> Vec<PathBuf> {
        let entry = |file: &PathBuf| Some(dir.join(file.strip_prefix(dir).ok()?.iter().next()?));
        let mut entries: Vec<_> = self.0.keys().filter_map(entry).collect();
        entries.dedup();
        entries
    }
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
