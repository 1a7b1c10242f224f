//! Which entries an archive may have.
//!
//! No path passes through a link, so each entry's parents are real directories. A symbolic link may go up only at
//! the start of its target, and only through those parents. So no chain of links leads outside either.

use std::collections::HashMap;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use hearth_model::artifact::Digest;
use hearth_model::{Invalid, one_line};
use tar::EntryType;

use super::Limits;
use crate::digest_of;

pub(crate) const MAX_PATH_BYTES: usize = 2048;

/// Where a symbolic link may lead.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Links {
    Inside,
    /// For a container's root. Only the container follows those links, and for it every path is inside.
    Anywhere,
}

pub(crate) enum Item {
    Directory,
    File {
        is_executable: bool,
        replaces: bool,
    },
    Symlink(PathBuf),
    /// To a file, by its path in the archive.
    HardLink(PathBuf),
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Directory,
    File,
    Symlink,
}

/// What the archive has made so far.
pub(super) struct Tree {
    limits: Limits,
    links: Links,
    /// By the digest of the path, so that long paths take no more memory.
    kinds: HashMap<Digest, Kind>,
    bytes: u64,
    entries: usize,
}

impl Tree {
    pub fn new(limits: Limits, links: Links) -> Self {
        let kinds = [(key(Path::new("")), Kind::Directory)].into();
        Self { limits, links, kinds, bytes: 0, entries: 0 }
    }

    /// What to make for an entry: its missing parents, and then the entry itself.
    pub fn add(&mut self, entry: &tar::Entry<impl Read>) -> Result<Vec<(PathBuf, Item)>, Invalid> {
        let items = self.items(entry).map_err(|fault| {
            let name = one_line(&String::from_utf8_lossy(&entry.path_bytes()));
            Invalid::new(format!("the entry \"{name}\" {fault}; remove it, or change it"))
        })?;
        self.entries += items.len().max(1);
        self.bytes = self.bytes.saturating_add(entry.size());
        check_limits(self.limits, self.bytes, self.entries)?;
        for (path, item) in &items {
            let kind = match item {
                Item::Directory => Kind::Directory,
                Item::File { .. } | Item::HardLink(_) => Kind::File,
                Item::Symlink(_) => Kind::Symlink,
            };
            self.kinds.insert(key(path), kind);
        }
        Ok(items)
    }

    fn items(&self, entry: &tar::Entry<impl Read>) -> Result<Vec<(PathBuf, Item)>, &'static str> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(Vec::new());
        }
        let path = inside(as_path(&entry.path_bytes()))?;
        let target =
            || entry.link_name_bytes().map(|name| as_path(&name).to_owned()).unwrap_or_default();
        let item = match (kind, self.kind(&path)) {
            (EntryType::Directory, Some(Kind::Directory)) => return Ok(Vec::new()),
            (EntryType::Directory, None) => Item::Directory,
            (
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse,
                earlier @ (None | Some(Kind::File)),
            ) => Item::File {
                is_executable: entry.header().mode().is_ok_and(|mode| mode & 0o111 != 0),
                replaces: earlier.is_some(),
            },
            (_, Some(_)) => return Err("has the name of an earlier entry"),
            (EntryType::Symlink, None) if self.links == Links::Anywhere => Item::Symlink(target()),
            (EntryType::Symlink, None) => Item::Symlink(check_target(&path, target())?),
            (EntryType::Link, None) => {
                let file =
                    inside(&target()).ok().filter(|file| self.kind(file) == Some(Kind::File));
                Item::HardLink(file.ok_or("is a hard link to no earlier file of the archive")?)
            }
            _ => return Err("is a device, a pipe or another special file"),
        };
        let mut items = vec![(path.clone(), item)];
        for parent in path.ancestors().skip(1) {
            match self.kind(parent) {
                None => items.push((parent.into(), Item::Directory)),
                Some(Kind::Directory) => break,
                Some(_) => return Err("has a path through a link or a file"),
            }
        }
        items.reverse();
        Ok(items)
    }

    fn kind(&self, path: &Path) -> Option<Kind> {
        self.kinds.get(&key(path)).copied()
    }
}

pub(crate) fn check_limits(limits: Limits, bytes: u64, entries: usize) -> Result<(), Invalid> {
    let limit = if bytes > limits.bytes {
        format!("{} GiB", limits.bytes as f64 / f64::from(1 << 30))
    } else if entries > limits.entries {
        format!("{} entries", limits.entries)
    } else {
        return Ok(());
    };
    Err(Invalid::new(format!(
        "the files are over the limit of {limit}; split them into several artifacts"
    )))
}

/// The path in its plain form, if it stays in the directory.
fn inside(path: &Path) -> Result<PathBuf, &'static str> {
    check_name(path)?;
    let names =
        path.components().filter(|part| *part != Component::CurDir).map(|part| match part {
            Component::Normal(name) => Ok(name),
            _ => Err("would be outside the directory: its path is absolute, or has \"..\""),
        });
    names.collect()
}

fn check_target(link: &Path, target: PathBuf) -> Result<PathBuf, &'static str> {
    check_name(&target)?;
    let parts: Vec<_> = target.components().filter(|part| *part != Component::CurDir).collect();
    let ups = parts.iter().take_while(|part| **part == Component::ParentDir).count();
    let descends = parts[ups..].iter().all(|part| matches!(part, Component::Normal(_)));
    if !descends || ups >= link.components().count() || target.as_os_str().is_empty() {
        return Err("is a link that could lead outside the directory");
    }
    Ok(target)
}

fn check_name(path: &Path) -> Result<(), &'static str> {
    let bytes = path.as_os_str().as_bytes();
    if bytes.len() > MAX_PATH_BYTES
        || bytes.contains(&0)
        || path.iter().any(|name| name.len() > 255)
    {
        return Err("has a name that is too long, or not valid");
    }
    Ok(())
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(std::ffi::OsStr::from_bytes(bytes))
}

fn key(path: &Path) -> Digest {
    digest_of(path.as_os_str().as_bytes())
}
