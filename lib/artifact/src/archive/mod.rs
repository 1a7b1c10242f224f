//! Tar archives, plain or compressed with gzip or zstd.
//!
//! [`check`] and [`unpack`] read an archive by the same rules, so what a push accepts, a node can unpack.

mod pack;
mod rules;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::fs::{DirBuilder, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use hearth_model::{Invalid, Refusal, printable};
pub use pack::pack;
use rules::{Item, Tree};

use crate::failed;

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const ZSTD_MAGIC: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];
const TAR_MAGIC_AT: usize = 257;
/// For the headers of one entry. The tar crate reads a long name into memory, whatever its size.
const MAX_HEADER_BYTES: u64 = 1 << 20;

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
    read(source, limits, |_, _, _| Ok(()))
}

/// Makes the directory `to`, and fills it. Owners, times and all rights but "executable" are dropped. Nothing is
/// flushed. After an error, the caller removes the directory.
pub fn unpack(source: impl Read, to: &Path, limits: Limits) -> Result<(), Refusal> {
    let make_dir = |path: &Path| DirBuilder::new().mode(0o755).create(path);
    make_dir(to).map_err(failed("create", to))?;
    read(source, limits, |path, item, data| {
        let path = to.join(path);
        let made = match item {
            Item::Directory => make_dir(&path),
            Item::Symlink(target) => std::os::unix::fs::symlink(target, &path),
            Item::HardLink(target) => std::fs::hard_link(to.join(target), &path),
            Item::File { is_executable, replaces } => {
                if *replaces {
                    std::fs::remove_file(&path).map_err(failed("replace", &path))?;
                }
                let mode = if *is_executable { 0o755 } else { 0o644 };
                let file = File::options().write(true).create_new(true).mode(mode).open(&path);
                file.and_then(|mut file| io::copy(data, &mut file)).map(drop)
            }
        };
        made.map_err(failed("unpack", &path))
    })
}

/// Gives `take` each item that the rules allow, after its parent directory.
fn read(
    source: impl Read,
    limits: Limits,
    mut take: impl FnMut(&Path, &Item, &mut dyn Read) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let damaged = |error: io::Error| {
        Invalid::new(format!("the archive is damaged: {}", printable(&error.to_string())))
    };
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let plain = Metered { source: decompress(source).map_err(damaged)?, allowance: &allowance };
    let (mut archive, mut tree) = (tar::Archive::new(plain), Tree::new(limits));
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let (items, size) = (tree.add(&entry)?, entry.size());
        allowance.set(size.saturating_add(MAX_HEADER_BYTES));
        let mut data = entry.by_ref().take(size);
        items.iter().try_for_each(|(path, item)| take(path, item, &mut data))?;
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

fn decompress<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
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
struct Metered<'a> {
    source: Box<dyn Read + 'a>,
    allowance: &'a Cell<u64>,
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
