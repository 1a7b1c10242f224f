//! Tar archives, plain or compressed with gzip or zstd.
//!
//! [`check`] and [`unpack`] read an archive by the same rules, so what a push accepts, a node can unpack.

mod pack;
mod rules;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use hearth_model::{Invalid, Refusal, printable};
pub use pack::pack;
use rules::Tree;
pub(crate) use rules::{Item, Links, MAX_PATH_BYTES, check_limits};

use crate::failed;

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const ZSTD_MAGIC: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];
const BLOCK_BYTES: u64 = 4096;
const TAR_MAGIC_AT: usize = 257;
/// For the headers of one entry. The tar crate reads a long name into memory, whatever its size.
pub(crate) const MAX_HEADER_BYTES: u64 = 1 << 20;

/// The most that an archive may expand to.
#[derive(Clone, Copy)]
pub struct Limits {
    pub bytes: u64,
    /// Files, directories and links.
    pub entries: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { bytes: hearth_model::ArtifactContents::MAX_SIZE, entries: 500_000 }
    }
}

/// Whether a stream starts as a tar archive does.
pub fn is_archive(source: impl Read) -> bool {
    let mut block = [0; 512];
    decompress(source).and_then(|mut plain| plain.read_exact(&mut block)).is_ok()
        && block[TAR_MAGIC_AT..].starts_with(b"ustar")
}

/// Refuses an archive that [`unpack`] would refuse.
pub fn check(source: impl Read, limits: Limits) -> Result<(), Refusal> {
    read(source, limits, Links::Inside, |_, _, _, _| Ok(()))
}

/// About how much of a disk the archive takes when it is unpacked.
pub fn unpacked_size(source: impl Read, limits: Limits) -> Result<u64, Refusal> {
    let mut blocks = 0;
    read(source, limits, Links::Anywhere, |_, _, _, data| {
        blocks += io::copy(data, &mut io::sink()).unwrap_or(0) / BLOCK_BYTES + 1;
        Ok(())
    })?;
    Ok(blocks * BLOCK_BYTES)
}

/// Makes the directory `to`, and fills it. Owners, times and all rights but "executable" are dropped. Nothing is
/// flushed. After an error, the caller removes the directory.
pub fn unpack(source: impl Read, to: &Path, limits: Limits) -> Result<(), Refusal> {
    make_dir(to).map_err(failed("create", to))?;
    read(source, limits, Links::Inside, |path, item, _, data| {
        let path = to.join(path);
        make(to, &path, item, data).map(drop).map_err(failed("unpack", &path))
    })
}

/// Makes an item at a path below `top`, for everyone to read whatever the umask is. Returns it if it is a file.
pub(crate) fn make(
    top: &Path,
    path: &Path,
    item: &Item,
    data: &mut dyn Read,
) -> io::Result<Option<File>> {
    match item {
        Item::Directory => make_dir(path)?,
        Item::Symlink(target) => std::os::unix::fs::symlink(target, path)?,
        Item::HardLink(target) => std::fs::hard_link(top.join(target), path)?,
        Item::File { is_executable, replaces } => {
            if *replaces {
                std::fs::remove_file(path)?;
            }
            let mut file = File::create_new(path)?;
            io::copy(data, &mut file)?;
            file.set_permissions(Permissions::from_mode(if *is_executable {
                0o755
            } else {
                0o644
            }))?;
            return Ok(Some(file));
        }
    }
    Ok(None)
}

/// Makes the directory `to`, with one file in it.
pub fn unpack_file(
    mut source: impl Read,
    to: &Path,
    name: &str,
    is_executable: bool,
) -> Result<(), Refusal> {
    let file = Item::File { is_executable, replaces: false };
    make_dir(to)
        .and_then(|()| make(to, &to.join(name), &file, &mut source))
        .map(drop)
        .map_err(failed("unpack into", to))
}

pub(crate) fn make_dir(path: &Path) -> io::Result<()> {
    std::fs::create_dir(path)?;
    std::fs::set_permissions(path, Permissions::from_mode(0o755))
}

/// Gives `take` each item that the rules allow, after its parent directory.
pub(crate) fn read(
    source: impl Read,
    limits: Limits,
    links: Links,
    mut take: impl FnMut(&Path, &Item, &tar::Header, &mut dyn Read) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let damaged = |error: io::Error| {
        Invalid::new(format!("the archive is damaged: {}", printable(&error.to_string())))
    };
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let plain = Metered { source: decompress(source).map_err(damaged)?, allowance: &allowance };
    let (mut archive, mut tree) = (tar::Archive::new(plain), Tree::new(limits, links));
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let (items, size, header) = (tree.add(&entry)?, entry.size(), entry.header().clone());
        allowance.set(size.saturating_add(MAX_HEADER_BYTES));
        let mut data = entry.by_ref().take(size);
        items.iter().try_for_each(|(path, item)| take(path, item, &header, &mut data))?;
        io::copy(&mut data, &mut io::sink()).map_err(damaged)?;
        if data.limit() > 0 {
            return Err(damaged(io::ErrorKind::UnexpectedEof.into()).into());
        }
        allowance.set(MAX_HEADER_BYTES);
    }
    // A compressed stream has its checksum at the end.
    let mut padding = archive.into_inner().source.take(MAX_HEADER_BYTES);
    Ok(io::copy(&mut padding, &mut io::sink()).map(drop).map_err(damaged)?)
}

pub(crate) fn decompress<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut source = BufReader::with_capacity(64 << 10, source);
    Ok(match source.fill_buf()? {
        start if start.starts_with(GZIP_MAGIC) => {
            Box::new(flate2::bufread::MultiGzDecoder::new(source))
        }
        start if start.starts_with(ZSTD_MAGIC) => Box::new(zstd::Decoder::with_buffer(source)?),
        _ => Box::new(source),
    })
}

/// Fails once it has given its allowance.
pub(crate) struct Metered<'a> {
    pub source: Box<dyn Read + 'a>,
    pub allowance: &'a Cell<u64>,
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance
            .set(left.ok_or_else(|| io::Error::other("an entry's header is over 1 MiB"))?);
        Ok(count)
    }
}
