//! An artifact that is not whole yet. A chunk counts as present only after it has matched the manifest.
//!
//! The order of work is [`Partial::search`] on this disk, [`Partial::write`] for what is still missing, and
//! [`Partial::copy_repeats`]. Nothing records the progress on disk: after a restart, the search finds it again.

use std::fs::File;
use std::io::{BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use hearth_model::artifact::Digest;
use hearth_model::{ArtifactContents, Reason, Refusal};
use tokio::sync::watch;

use crate::hashing::{Hashing, digest_of};
use crate::manifest::{ENTRY_BYTES, HEADER, MAX_CHUNK_BYTES, Manifest, split_entry};
use crate::{MAX_PIECE_BYTES, Reserve, STEP, failed, lock};

/// A flush of etcd's log can wait behind all unwritten data on the disk, so there is never much.
const FLUSH_BYTES: u64 = 16 << 20;

pub struct Partial {
    pub(crate) contents: ArtifactContents,
    pub(crate) path: PathBuf,
    pub(crate) file: File,
    /// The check of the whole, which only a push needs.
    pub(crate) hashing: Mutex<Option<Hashing>>,
    reserve: Option<Reserve>,
    manifest: Manifest,
    /// The index of the first chunk with each digest, sorted by digest.
    by_digest: Vec<u32>,
    chunks: Mutex<Vec<Chunk>>,
    search: Mutex<Search>,
    is_seeded: AtomicBool,
    written: AtomicU64,
    arrivals: watch::Sender<()>,
}

#[derive(Clone, Copy, PartialEq)]
enum Chunk {
    Missing,
    /// Missing, and the same as an earlier chunk. It is copied, and never fetched.
    Repeat,
    Present,
}

struct Search {
    /// The chunks of its own file that are yet to be checked.
    own: Range<usize>,
    /// The manifest and the bytes of each other artifact.
    others: Vec<(PathBuf, PathBuf)>,
    current: Option<Donor>,
}

/// Another artifact, whose manifest is read an entry at a time. It may be damaged.
struct Donor {
    manifest: BufReader<File>,
    file: File,
    offset: u64,
}

/// What a [`Partial`] is made from.
pub(crate) struct Parts {
    pub contents: ArtifactContents,
    pub manifest: Manifest,
    pub path: PathBuf,
    pub file: File,
    /// What to check while writing, if the file's space could not be taken first.
    pub reserve: Option<Reserve>,
    /// Whether the file may have chunks already.
    pub is_resumed: bool,
    pub others: Vec<(PathBuf, PathBuf)>,
    pub arrivals: watch::Sender<()>,
}

impl Partial {
    pub(crate) fn new(parts: Parts) -> Self {
        let Parts { contents, manifest, path, file, reserve, is_resumed, others, arrivals } = parts;
        let mut by_digest: Vec<u32> = (0..).take(manifest.count()).collect();
        by_digest.sort_unstable_by_key(|index| (manifest.digest(*index as usize), *index));
        by_digest.dedup_by_key(|index| manifest.digest(*index as usize));
        let mut chunks = vec![Chunk::Repeat; manifest.count()];
        by_digest.iter().for_each(|index| chunks[*index as usize] = Chunk::Missing);
        let own = 0..if is_resumed { manifest.count() } else { 0 };
        Self {
            contents,
            path,
            file,
            reserve,
            hashing: Mutex::default(),
            manifest,
            by_digest,
            chunks: Mutex::new(chunks),
            search: Mutex::new(Search { own, others, current: None }),
            is_seeded: AtomicBool::new(false),
            written: AtomicU64::new(0),
            arrivals,
        }
    }

    /// Looks for chunks on this disk for a moment. Returns whether the search is over.
    pub fn search(&self) -> Result<bool, Refusal> {
        let (mut search, start) = (lock(&self.search), Instant::now());
        while start.elapsed() < STEP {
            if let Some(index) = search.own.next() {
                if self.read_chunk(index).is_some() {
                    self.mark(index..index + 1);
                }
            } else if let Some(donor) = &mut search.current {
                match donor.next_entry() {
                    Some((range, digest)) if self.wanted(&digest).is_some() => {
                        read_range(&donor.file, range).map_or(Ok(()), |bytes| self.offer(&bytes))?
                    }
                    Some(_) => {}
                    None => search.current = None,
                }
            } else if let Some(paths) = search.others.pop() {
                search.current = Donor::open(paths);
            } else {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// True only once, so that a caller reads its own source of chunks once, however often it tries to fetch.
    pub fn claim_seeding(&self) -> bool {
        !self.is_seeded.swap(true, Ordering::Relaxed)
    }

    /// Takes a chunk from anywhere, if the artifact lacks it.
    pub fn offer(&self, chunk: &[u8]) -> Result<(), Refusal> {
        let index = self.wanted(&digest_of(chunk));
        index.map_or(Ok(()), |index| self.store(index..index + 1, chunk))
    }

    /// The first missing chunks from an offset on, if they are together: at least one, and more up to `most` bytes.
    pub fn missing(&self, from: u64, most: u64) -> Option<Range<u64>> {
        let chunks = lock(&self.chunks);
        let is_missing = |index: &usize| chunks[*index] == Chunk::Missing;
        let first = (self.manifest.index_at(from)..chunks.len()).find(is_missing)?;
        let start = self.manifest.range(first).start;
        let fits = |index: &usize| self.manifest.range(*index).end - start <= most;
        let more = (first + 1..chunks.len()).take_while(|index| is_missing(index) && fits(index));
        Some(start..self.manifest.range(more.last().unwrap_or(first)).end)
    }

    /// Takes whole chunks at their offset. It keeps those before the first wrong one, which is `InvalidInput`.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Refusal> {
        let first = self.manifest.index_at(offset);
        let (mut next, mut good) = (first, 0);
        while next < self.manifest.count()
            && let range = self.manifest.range(next)
            && range.start == offset + good as u64
            && let Some(chunk) = bytes[good..].get(..(range.end - range.start) as usize)
            && digest_of(chunk) == self.manifest.digest(next)
        {
            (next, good) = (next + 1, good + chunk.len());
        }
        if good > 0 {
            self.store(first..next, &bytes[..good])?;
        }
        if good < bytes.len() {
            let at = offset.saturating_add(good as u64);
            let message = format!("the chunk at byte {at} does not match the manifest");
            return Err(Refusal::new(Reason::InvalidInput, message));
        }
        Ok(())
    }

    /// Copies repeated chunks for a moment. Returns whether none is left to copy.
    pub fn copy_repeats(&self) -> Result<bool, Refusal> {
        let start = Instant::now();
        let next = |from: usize| {
            Some(from + lock(&self.chunks)[from..].iter().position(|one| *one == Chunk::Repeat)?)
        };
        let mut from = 0;
        while let Some(index) = next(from) {
            match self.first_with(&self.manifest.digest(index)).and_then(|at| self.read_chunk(at)) {
                Some(bytes) => self.store(index..index + 1, &bytes)?,
                None => lock(&self.chunks)[index] = Chunk::Missing,
            }
            if start.elapsed() > STEP {
                return Ok(false);
            }
            from = index + 1;
        }
        Ok(true)
    }

    pub fn is_whole(&self) -> bool {
        lock(&self.chunks).iter().all(|chunk| *chunk == Chunk::Present)
    }

    /// The start of a range that is present.
    pub(crate) fn present(&self, range: Range<u64>) -> Range<u64> {
        let chunks = lock(&self.chunks);
        let present = (self.manifest.index_at(range.start)..chunks.len()).take_while(|index| {
            chunks[*index] == Chunk::Present && self.manifest.range(*index).start < range.end
        });
        let end = present.last().map_or(range.start, |index| self.manifest.range(index).end);
        range.start..end.min(range.end)
    }

    fn first_with(&self, digest: &Digest) -> Option<usize> {
        let key = |index: &u32| self.manifest.digest(*index as usize);
        Some(self.by_digest[self.by_digest.binary_search_by_key(digest, key).ok()?] as usize)
    }

    fn wanted(&self, digest: &Digest) -> Option<usize> {
        self.first_with(digest).filter(|index| lock(&self.chunks)[*index] == Chunk::Missing)
    }

    /// `None` if it is wrong or unreadable.
    fn read_chunk(&self, index: usize) -> Option<Vec<u8>> {
        let bytes = read_range(&self.file, self.manifest.range(index));
        bytes.filter(|bytes| digest_of(bytes) == self.manifest.digest(index))
    }

    fn store(&self, indices: Range<usize>, bytes: &[u8]) -> Result<(), Refusal> {
        let offset = self.manifest.range(indices.start).start;
        if let Some((reserve, dir)) = self.reserve.zip(self.path.parent()) {
            reserve.check(dir, MAX_PIECE_BYTES)?;
        }
        self.file.write_all_at(bytes, offset).map_err(failed("write", &self.path))?;
        self.mark(indices);
        let before = self.written.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        if before / FLUSH_BYTES != (before + bytes.len() as u64) / FLUSH_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    /// The kernel reports a lost write only once, and does not say which. So after one, no chunk counts.
    pub(crate) fn flush(&self) -> Result<(), Refusal> {
        self.file.sync_data().map_err(|error| {
            lock(&self.chunks).fill(Chunk::Missing);
            failed("write", &self.path)(error)
        })
    }

    fn mark(&self, indices: Range<usize>) {
        lock(&self.chunks)[indices].fill(Chunk::Present);
        self.arrivals.send_replace(());
    }
}

impl Donor {
    fn open((manifest, file): (PathBuf, PathBuf)) -> Option<Self> {
        let (mut manifest, mut header) = (BufReader::new(File::open(manifest).ok()?), *HEADER);
        manifest.read_exact(&mut header).ok().filter(|()| header == *HEADER)?;
        Some(Self { manifest, file: File::open(file).ok()?, offset: 0 })
    }

    fn next_entry(&mut self) -> Option<(Range<u64>, Digest)> {
        let mut entry = [0; ENTRY_BYTES];
        self.manifest.read_exact(&mut entry).ok()?;
        let (end, digest) = split_entry(&entry);
        Some((std::mem::replace(&mut self.offset, end)..end, digest))
    }
}

fn read_range(file: &File, range: Range<u64>) -> Option<Vec<u8>> {
    let length = range.end.checked_sub(range.start)?;
    let mut bytes = vec![0; usize::try_from(length).ok().filter(|n| *n <= MAX_CHUNK_BYTES)?];
    file.read_exact_at(&mut bytes, range.start).ok().map(|()| bytes)
}
