//! Applies an image's layers to a tree in memory. Nothing is made on disk, so no entry can lead outside.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use tar::{EntryType, Header};

use super::{CONFIG, ROOT};
use crate::archive::{Limits, MAX_HEADER_BYTES, MAX_PATH_BYTES, Metered, check_limits};

/// A name that starts so removes the rest of the name from the lower layers.
const WHITEOUT: &[u8] = b".wh.";
/// This one removes all that the lower layers have in its directory.
const OPAQUE: &[u8] = b".wh..wh..opq";
const MAX_LINKS_FOLLOWED: usize = 40;
const MAX_TEXT_BYTES: u64 = 256 << 10;

pub(super) struct Tree {
    /// No path passes through a link. A directory's entries follow it.
    nodes: BTreeMap<PathBuf, Node>,
    /// The files' contents, one after the other.
    spool: File,
    limits: Limits,
    bytes: u64,
    entries: usize,
    layer: usize,
}

#[derive(Clone)]
struct Node {
    kind: Kind,
    mode: u32,
    owner: (u64, u64),
    modified: u64,
    /// The last that has made it, or anything in it.
    layer: usize,
}

#[derive(Clone)]
enum Kind {
    Directory,
    /// Hard links have the same offset.
    File {
        offset: u64,
        size: u64,
    },
    Symlink(PathBuf),
}

impl Tree {
    pub fn new(spool: File, limits: Limits) -> Self {
        Self {
            nodes: [(PathBuf::new(), Node::directory(0))].into(),
            spool,
            limits,
            bytes: 0,
            entries: 0,
            layer: 0,
        }
    }

    pub fn add_layer(&mut self, source: Box<dyn Read + '_>) -> io::Result<()> {
        self.layer += 1;
        let allowance = Cell::new(MAX_HEADER_BYTES);
        let mut archive = tar::Archive::new(Metered { source, allowance: &allowance });
        let mut is_last_whole = false;
        for entry in archive.entries()? {
            let mut entry = match entry {
                // `umoci insert` ends a layer with its last file's last byte, and every runtime takes that.
                Err(error) if is_last_whole && allowance.get() == MAX_HEADER_BYTES => {
                    return if archive.into_inner().read(&mut [0])? == 0 {
                        Ok(())
                    } else {
                        Err(error)
                    };
                }
                entry => entry?,
            };
            (self.entries, self.bytes) =
                (self.entries + 1, self.bytes.saturating_add(entry.size()));
            check_limits(self.limits, self.bytes, self.entries).map_err(io::Error::other)?;
            allowance.set(entry.size() + MAX_HEADER_BYTES);
            let name = entry.path()?.into_owned();
            self.add(&name, &mut entry).map_err(|error| {
                io::Error::other(format!(
                    "{}: {error}",
                    hearth_model::one_line(&name.to_string_lossy())
                ))
            })?;
            io::copy(&mut entry, &mut io::sink())?;
            is_last_whole = allowance.replace(MAX_HEADER_BYTES) == MAX_HEADER_BYTES;
        }
        Ok(())
    }

    /// The start of a file, or nothing.
    pub fn text(&self, path: &str) -> io::Result<String> {
        let mut bytes = Vec::new();
        if let Some(Kind::File { offset, size }) =
            self.nodes.get(&self.resolve(path.as_ref())?).map(|node| &node.kind)
        {
            self.contents(*offset, MAX_TEXT_BYTES.min(*size))?.read_to_end(&mut bytes)?;
        }
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    pub fn write(&self, config: &[u8], to: impl Write) -> io::Result<()> {
        let (mut archive, mut first_names) = (tar::Builder::new(to), HashMap::new());
        let plain = Node { mode: 0o644, ..Node::directory(0) };
        archive.append_data(
            &mut plain.header(EntryType::Regular, config.len() as u64),
            CONFIG,
            config,
        )?;
        for (path, node) in &self.nodes {
            let path = Path::new(ROOT).join(path);
            match &node.kind {
                Kind::Directory => archive.append_data(
                    &mut node.header(EntryType::Directory, 0),
                    &path,
                    io::empty(),
                )?,
                Kind::Symlink(target) => {
                    archive.append_link(&mut node.header(EntryType::Symlink, 0), &path, target)?
                }
                Kind::File { offset, size } => match first_names.get(offset) {
                    Some(first) => {
                        archive.append_link(&mut node.header(EntryType::Link, 0), &path, first)?
                    }
                    None => {
                        archive.append_data(
                            &mut node.header(EntryType::Regular, *size),
                            &path,
                            self.contents(*offset, *size)?,
                        )?;
                        first_names.insert(*offset, path);
                    }
                },
            }
        }
        archive.into_inner()?.flush()
    }

    fn add(&mut self, name: &Path, entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
        let (Some(parent), Some(last)) = (name.parent(), name.file_name()) else { return Ok(()) };
        let (parent, header) = (self.resolve(parent)?, entry.header().clone());
        if let Some(hidden) = last.as_bytes().strip_prefix(WHITEOUT) {
            let is_opaque = last.as_bytes() == OPAQUE;
            if is_opaque {
                self.make_parents(&parent)?;
            }
            let top = if is_opaque { parent } else { parent.join(OsStr::from_bytes(hidden)) };
            if !top.as_os_str().is_empty() || is_opaque {
                self.remove(&top, self.layer);
            }
            return Ok(());
        }
        let path = parent.join(last);
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        if path.as_os_str().len().max(target.as_os_str().len()) + ROOT.len() >= MAX_PATH_BYTES {
            return Err(io::Error::other("its name is too long"));
        }
        let node = |kind| {
            let owner = (header.uid().unwrap_or(0), header.gid().unwrap_or(0));
            Ok::<_, io::Error>(Node {
                kind,
                mode: header.mode()?,
                owner,
                modified: header.mtime().unwrap_or(0),
                layer: self.layer,
            })
        };
        let node = match header.entry_type() {
            EntryType::Directory => Some(node(Kind::Directory)?),
            EntryType::Symlink => Some(node(Kind::Symlink(target))?),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                // The byte between two files gives an empty one an offset of its own.
                let offset = (&self.spool).seek(SeekFrom::Current(1))?;
                let size = io::copy(entry, &mut &self.spool)?;
                if size < entry.size() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                Some(node(Kind::File { offset, size })?)
            }
            EntryType::Link => {
                let within = self.resolve(target.parent().unwrap_or(&target))?;
                let other = target.file_name().and_then(|last| self.nodes.get(&within.join(last)));
                let other = other.filter(|other| !matches!(other.kind, Kind::Directory));
                Some(Node {
                    layer: self.layer,
                    ..other.ok_or_else(|| io::Error::other("it is a hard link to no file"))?.clone()
                })
            }
            EntryType::XGlobalHeader => return Ok(()),
            // The runtime makes the devices that a service may have.
            _ => None,
        };
        let is_directory =
            |node: Option<&Node>| matches!(node, Some(Node { kind: Kind::Directory, .. }));
        if !(is_directory(node.as_ref()) && is_directory(self.nodes.get(&path))) {
            self.remove(&path, usize::MAX);
        }
        self.make_parents(&parent)?;
        self.nodes.extend(node.map(|node| (path, node)));
        Ok(())
    }

    /// Removes what the layers before this one have at a path, and below it.
    fn remove(&mut self, top: &Path, before_layer: usize) {
        let below =
            self.nodes.range(top.to_owned()..).take_while(|(path, _)| path.starts_with(top));
        let old: Vec<_> = below
            .filter(|(_, node)| node.layer < before_layer)
            .map(|(path, _)| path.clone())
            .collect();
        old.iter().for_each(|path| drop(self.nodes.remove(path)));
    }

    fn make_parents(&mut self, parent: &Path) -> io::Result<()> {
        for path in parent.ancestors() {
            self.entries += usize::from(!self.nodes.contains_key(path));
            let node = self.nodes.entry(path.into()).or_insert(Node::directory(0));
            if !matches!(node.kind, Kind::Directory) {
                return Err(io::Error::other("its path passes through a file"));
            }
            if std::mem::replace(&mut node.layer, self.layer) == self.layer {
                break;
            }
        }
        Ok(())
    }

    /// Where a path leads in the image, as the kernel would follow it with the image as its root.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let (mut reached, mut waiting, mut links) =
            (PathBuf::new(), Vec::from_iter(path.components().rev()), 0);
        while let Some(part) = waiting.pop() {
            match part {
                Component::RootDir => reached.clear(),
                Component::ParentDir => _ = reached.pop(),
                Component::Normal(name) => reached.push(name),
                _ => {}
            }
            if let Some(Kind::Symlink(target)) = self.nodes.get(&reached).map(|node| &node.kind) {
                reached.pop();
                waiting.extend(target.components().rev());
                links += 1;
            }
            if links > MAX_LINKS_FOLLOWED || reached.as_os_str().len() > MAX_PATH_BYTES {
                return Err(io::Error::other("its path is too long, or has a loop of links"));
            }
        }
        Ok(reached)
    }

    fn contents(&self, offset: u64, size: u64) -> io::Result<impl Read> {
        (&self.spool).seek(SeekFrom::Start(offset))?;
        Ok((&self.spool).take(size))
    }
}

impl Node {
    fn directory(layer: usize) -> Self {
        Self { kind: Kind::Directory, mode: 0o755, owner: (0, 0), modified: 0, layer }
    }

    fn header(&self, kind: EntryType, size: u64) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(self.mode);
        header.set_uid(self.owner.0);
        header.set_gid(self.owner.1);
        header.set_mtime(self.modified);
        header
    }
}
