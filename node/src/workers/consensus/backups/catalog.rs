//! The list of a member's backups, in the order in which it wrote them, each with its hash.
//!
//! Neither a backup's time nor its revision gives that order, since both can go back. The hash is the
//! only check that a node can make, since it cannot open a backup. The file is as `sha256sum` writes it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use hearth_files::Error;
use hearth_pki::sha256_hex;

use crate::workers::files::forget_cached;

const FILE: &str = "SHA256SUMS";
const SCHEDULED: &str = "--TZ.age";
const SUPERSEDED: &str = "--TZ.superseded.age";
const DAMAGED: &str = "--TZ.damaged";

pub(super) struct Catalog {
    dir: PathBuf,
    /// The oldest first.
    entries: Vec<Entry>,
}

struct Entry {
    name: String,
    /// `None` until a backup that the list did not have has been read.
    hash: Option<String>,
}

/// What each backup has now, by name: its hash, or `None` if the disk cannot read it.
pub(super) type Hashes = BTreeMap<String, Option<String>>;

impl Catalog {
    /// Backups that are not listed come last, by name. So a list that is lost is made again.
    pub fn read(dir: &Path) -> Result<Self, Error> {
        let text = hearth_files::read(&dir.join(FILE)).ok().flatten().unwrap_or_default();
        let mut unlisted: BTreeSet<_> = names(dir)?.into_iter().collect();
        unlisted.retain(|name| [SCHEDULED, SUPERSEDED].contains(&pattern(name).as_str()));
        let mut entries: Vec<_> = (String::from_utf8_lossy(&text).lines())
            .filter_map(|line| {
                let (hash, name) = line.split_once("  ")?;
                Some(Entry { name: unlisted.take(name)?, hash: Some(hash.into()) })
            })
            .collect();
        entries.extend(unlisted.into_iter().map(|name| Entry { name, hash: None }));
        Ok(Self { dir: dir.into(), entries })
    }

    /// The scheduled backup that was written last.
    pub fn latest(&self) -> Option<PathBuf> {
        self.scheduled().next_back().map(|name| self.dir.join(name))
    }

    /// Reads every backup from the disk.
    pub fn hash_all(&self) -> Hashes {
        let hash = |Entry { name, .. }: &Entry| {
            let path = self.dir.join(name);
            forget_cached(&path);
            match std::fs::read(&path) {
                Ok(contents) => Some((name.clone(), Some(sha256_hex(&contents)))),
                Err(error)
                    if error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error()) =>
                {
                    Some((name.clone(), None))
                }
                // That says nothing of its contents.
                Err(_) => None,
            }
        };
        self.entries.iter().filter_map(hash).collect()
    }

    /// Renames each backup that has changed, and returns where those are now. They are not deleted,
    /// since the list may be what is damaged.
    pub fn set_aside_damaged(&mut self, hashes: &Hashes) -> Result<Vec<PathBuf>, Error> {
        let is_damaged = |entry: &mut Entry| match hashes.get(&entry.name) {
            Some(Some(found)) => entry.hash.get_or_insert_with(|| found.clone()) != found,
            Some(None) => true,
            None => false,
        };
        let set_aside = |entry: Entry| {
            let path = self.dir.join(entry.name);
            let aside = path.with_extension("damaged");
            std::fs::rename(&path, &aside).map_err(Error::at("move aside", &path)).map(|()| aside)
        };
        self.entries.extract_if(.., is_damaged).map(set_aside).collect()
    }

    /// Writes a backup.
    pub fn add(&mut self, path: &Path, contents: &[u8]) -> Result<(), Error> {
        hearth_files::create_dir(&self.dir)?;
        hearth_files::replace(path, contents)?;
        let name = name_of(path);
        self.entries.retain(|entry| entry.name != name);
        self.entries.push(Entry { name, hash: Some(sha256_hex(contents)) });
        Ok(())
    }

    /// Keeps the last `count` scheduled backups, and as many damaged ones. If the store has gone back,
    /// the backup that is furthest on stays too: it may have the only copy of what was lost.
    pub fn prune(&mut self, count: usize) -> Result<(), Error> {
        let mut kept: BTreeSet<_> = self.scheduled().rev().take(count).cloned().collect();
        let furthest = self.scheduled().max_by(|one, other| progress(one).cmp(progress(other)));
        let is_alone = |name: &&String| kept.iter().all(|kept| progress(kept) != progress(name));
        let furthest = furthest.filter(is_alone).cloned();
        kept.extend(furthest);
        let is_old =
            |entry: &mut Entry| pattern(&entry.name) == SCHEDULED && !kept.contains(&entry.name);
        let old: Vec<_> = self.entries.extract_if(.., is_old).map(|entry| entry.name).collect();

        let names = names(&self.dir)?;
        let damaged = names.iter().rev().filter(|name| pattern(name) == DAMAGED).skip(count);
        let leftovers = names.iter().filter(|name| hearth_files::is_temporary(Path::new(name)));
        for name in leftovers.chain(damaged).chain(&old) {
            hearth_files::remove(&self.dir.join(name))?;
        }
        Ok(())
    }

    /// Writes the list, if it has changed.
    pub fn save(&self) -> Result<(), Error> {
        let line = |entry: &Entry| Some(format!("{}  {}\n", entry.hash.as_ref()?, entry.name));
        let (path, text): (_, String) =
            (self.dir.join(FILE), self.entries.iter().filter_map(line).collect());
        let saved = hearth_files::read(&path).ok().map(Option::unwrap_or_default);
        if saved.is_some_and(|saved| **saved == *text.as_bytes()) {
            return Ok(());
        }
        hearth_files::replace(&path, text.as_bytes())
    }

    fn scheduled(&self) -> impl DoubleEndedIterator<Item = &String> {
        self.entries.iter().map(|entry| &entry.name).filter(|name| pattern(name) == SCHEDULED)
    }
}

fn names(dir: &Path) -> Result<Vec<String>, Error> {
    Ok(hearth_files::list(dir)?.iter().map(|path| name_of(path)).collect())
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// What is left of a name from `Layout::backup` without its digits. Any other file is someone's own.
fn pattern(name: &str) -> String {
    name.replace(|c: char| c.is_ascii_digit(), "")
}

/// The epoch and the revision, which sort as text.
fn progress(name: &str) -> &str {
    name.rsplit_once('-').map_or(name, |(progress, _)| progress)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(revision: u32, year: u32) -> String {
        format!("0001-{revision:012}-{year}0101T000000Z.age")
    }

    /// Writes each backup in turn, and returns those that are kept.
    fn keep_two(backups: &[(u32, u32)]) -> Vec<String> {
        let dir = tempfile::tempdir().unwrap();
        for (revision, year) in backups {
            let mut catalog = Catalog::read(dir.path()).unwrap();
            catalog.add(&dir.path().join(name(*revision, *year)), b"contents").unwrap();
            catalog.prune(2).and_then(|()| catalog.save()).unwrap();
        }
        Catalog::read(dir.path()).unwrap().scheduled().cloned().collect()
    }

    #[test]
    fn neither_a_time_nor_a_revision_decides_which_backup_is_the_oldest() {
        let ahead = [(7, 2040), (7, 2041), (7, 2030), (7, 2031)];
        assert_eq!(keep_two(&ahead), [name(7, 2030), name(7, 2031)]);
        let put_back = [(90, 2030), (99, 2031), (5, 2032), (6, 2033), (7, 2034)];
        assert_eq!(keep_two(&put_back), [name(99, 2031), name(6, 2033), name(7, 2034)]);
    }

    #[test]
    fn fuzz_the_stored_list() {
        let dir = tempfile::tempdir().unwrap();
        let on_disk = [name(5, 2030), name(9, 2030)];
        on_disk.iter().for_each(|name| std::fs::write(dir.path().join(name), "").unwrap());
        hearth_fuzz::fuzz(&[include_str!("../../../../golden/backups-1/SHA256SUMS")], |list| {
            std::fs::write(dir.path().join(FILE), list).unwrap();
            let catalog = Catalog::read(dir.path()).unwrap();
            let mut listed: Vec<_> = catalog.scheduled().cloned().collect();
            listed.sort();
            assert_eq!(listed, on_disk);
            catalog.entries.iter().any(|entry| entry.hash.is_some())
        });
    }

    #[test]
    fn the_stored_list_gives_the_order_and_finds_damage() {
        let dir = tempfile::tempdir().unwrap();
        let golden = include_str!("../../../../golden/backups-1/SHA256SUMS");
        std::fs::write(dir.path().join(FILE), golden).unwrap();
        for (revision, contents) in [(9, "first"), (5, "second")] {
            std::fs::write(dir.path().join(name(revision, 2030)), contents).unwrap();
        }
        let check = || {
            let mut catalog = Catalog::read(dir.path()).unwrap();
            let damaged = catalog.set_aside_damaged(&catalog.hash_all()).unwrap();
            catalog.save().unwrap();
            (name_of(&catalog.latest().unwrap()), damaged.len())
        };
        assert_eq!(check(), (name(5, 2030), 0));
        assert_eq!(std::fs::read_to_string(dir.path().join(FILE)).unwrap(), golden);

        // An earlier release lists nothing, so its backups are checked from when they are first read.
        let unlisted = dir.path().join(name(3, 2030));
        std::fs::write(&unlisted, "third").unwrap();
        assert_eq!(check(), (name(3, 2030), 0));
        std::fs::write(&unlisted, "thirD").unwrap();
        assert_eq!(check(), (name(5, 2030), 1));
        assert!(unlisted.with_extension("damaged").exists());
    }
}
