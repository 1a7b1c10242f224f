//! The list of an artifact's chunks, and how a stream is cut into them. `docs/formats.md` has the format.

use std::io::{self, Read};
use std::ops::Range;

use aws_lc_rs::digest::{Context, SHA256};
use fastcdc::v2020::{FastCDC, Normalization};
use hearth_model::artifact::{ArtifactKind, Digest};
use hearth_model::{ArtifactContents, Invalid};

use crate::hashing::{digest_of, to_digest};

/// The last byte is the version.
pub(crate) const HEADER: &[u8; 16] = b"hearth-manifest\x01";
/// Where a chunk ends, and its digest.
pub(crate) const ENTRY_BYTES: usize = 8 + 32;

// These are part of the format: with other cuts, no chunk would be shared with an older artifact. A change costs
// about one chunk more than its own size, and the manifest costs a thousandth of the artifact.
const MIN_CHUNK_BYTES: usize = 16 << 10;
const USUAL_CHUNK_BYTES: usize = 32 << 10;
pub(crate) const MAX_CHUNK_BYTES: usize = 64 << 10;
const BUFFER_BYTES: usize = 16 * MAX_CHUNK_BYTES;

/// It is kept in its stored form, which is also the smallest.
pub struct Manifest(Vec<u8>);

impl Manifest {
    /// Reads a stream to its end. `progress` is told how many bytes have been read.
    pub fn build(
        source: impl Read,
        kind: ArtifactKind,
        mut progress: impl FnMut(u64),
    ) -> io::Result<(Self, ArtifactContents)> {
        let (mut chunker, mut whole) = (Chunker::new(source), Context::new(&SHA256));
        let (mut bytes, mut size) = (HEADER.to_vec(), 0);
        while let Some(chunk) = chunker.next_chunk()? {
            size += chunk.len() as u64;
            ArtifactContents::check_size(size).map_err(io::Error::other)?;
            whole.update(chunk);
            bytes.extend(size.to_be_bytes());
            bytes.extend(digest_of(chunk).0);
            progress(size);
        }
        let contents = ArtifactContents {
            digest: to_digest(whole.finish()),
            size,
            kind,
            manifest_digest: digest_of(&bytes),
            manifest_size: bytes.len() as u64,
        };
        Ok((Self(bytes), contents))
    }

    pub fn parse(bytes: Vec<u8>) -> Result<Self, Invalid> {
        let Some(entries) = bytes.strip_prefix(HEADER) else {
            return Err(Invalid::new("the manifest is not of version 1; upgrade hearthd"));
        };
        let is_whole = entries.len().is_multiple_of(ENTRY_BYTES);
        let manifest = Self(bytes);
        let is_chunk = |Range { start, end }| start < end && end - start <= MAX_CHUNK_BYTES as u64;
        if !is_whole || !(0..manifest.count()).all(|index| is_chunk(manifest.range(index))) {
            return Err(Invalid::new("the manifest is not a list of chunks"));
        }
        Ok(manifest)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The artifact's size.
    pub fn size(&self) -> u64 {
        self.entries().last().map_or(0, |entry| split_entry(entry).0)
    }

    /// The first whole chunks of a range: at least one, and more up to `most` bytes.
    pub fn piece(&self, range: &Range<u64>, most: u64) -> Option<Range<u64>> {
        let first = self.index_at(range.start);
        let last =
            self.index_at(range.end.min(range.start.saturating_add(most))).max(first + 1) - 1;
        (first < self.count() && !range.is_empty())
            .then(|| self.range(first).start..self.range(last).end)
    }

    pub(crate) fn count(&self) -> usize {
        self.entries().len()
    }

    /// The chunk that has this byte, or `count` past the end.
    pub(crate) fn index_at(&self, offset: u64) -> usize {
        self.entries().partition_point(|entry| split_entry(entry).0 <= offset)
    }

    pub(crate) fn range(&self, index: usize) -> Range<u64> {
        let end = |index: usize| split_entry(&self.entries()[index]).0;
        index.checked_sub(1).map_or(0, end)..end(index)
    }

    pub(crate) fn digest(&self, index: usize) -> Digest {
        split_entry(&self.entries()[index]).1
    }

    fn entries(&self) -> &[[u8; ENTRY_BYTES]] {
        self.0[HEADER.len()..].as_chunks().0
    }
}

pub(crate) fn split_entry(entry: &[u8; ENTRY_BYTES]) -> (u64, Digest) {
    let (end, digest) = entry.split_at(8);
    let end = u64::from_be_bytes(end.try_into().expect("it has 8 bytes"));
    (end, Digest(digest.try_into().expect("it has 32 bytes")))
}

/// Cuts a stream by its contents (FastCDC), so that an insertion moves only the nearest cuts.
pub struct Chunker<R> {
    source: R,
    buffer: Vec<u8>,
    used: usize,
}

impl<R: Read> Chunker<R> {
    pub fn new(source: R) -> Self {
        Self { source, buffer: Vec::with_capacity(BUFFER_BYTES), used: 0 }
    }

    pub fn next_chunk(&mut self) -> io::Result<Option<&[u8]>> {
        if self.buffer.len() - self.used < MAX_CHUNK_BYTES {
            self.buffer.drain(..std::mem::take(&mut self.used));
            let room = BUFFER_BYTES - self.buffer.len();
            self.source.by_ref().take(room as u64).read_to_end(&mut self.buffer)?;
        }
        let rest = &self.buffer[self.used..];
        let level = Normalization::Level2;
        let chunk =
            FastCDC::with_level(rest, MIN_CHUNK_BYTES, USUAL_CHUNK_BYTES, MAX_CHUNK_BYTES, level)
                .next()
                .map(|chunk| &rest[..chunk.length]);
        self.used += chunk.map_or(0, <[u8]>::len);
        Ok(chunk)
    }
}
