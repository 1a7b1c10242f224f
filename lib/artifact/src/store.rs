//! The artifacts on one disk. Each is a file that is named by its digest, and a manifest beside it.
//!
//! A file has its plain name only after all its chunks were verified and flushed. Until then, and again once it is
//! found damaged, its name ends in `.part`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hearth_model::artifact::Digest;
use hearth_model::{ArtifactContents, Reason, Refusal};
use tokio::sync::watch;

use crate::hashing::digest_of;
use crate::partial::{Partial, Parts};
use crate::{MAX_PIECE_BYTES, Manifest, Reserve, failed, from_files, lock, space};

const WHOLE: &str = "";
const PART: &str = ".part";
const MANIFEST: &str = ".manifest";
const MANIFEST_PART: &str = ".manifest.part";
const DIGEST_PREFIX: &str = "sha256:";
/// Each has its manifest in memory. One that is closed for another's sake is only searched again.
const MAX_OPEN: usize = 16;

/// Clones share it. Its directory is made when the first artifact comes.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    dir: PathBuf,
    /// Also held while a file is made, renamed or removed.
    state: Mutex<State>,
    /// The artifacts that may be damaged. It is also sent when the list of files changes.
    suspects: watch::Sender<BTreeSet<Digest>>,
    arrivals: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    open: BTreeMap<Digest, Arc<Partial>>,
    last_used: BTreeMap<Digest, Instant>,
}

pub enum Opened {
    Whole,
    /// Give it to [`Store::receive_manifest`], and open the artifact again.
    NeedsManifest,
    Partial(Arc<Partial>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Manifest,
    Bytes,
}

impl Store {
    pub fn new(dir: PathBuf) -> Self {
        let (state, suspects, arrivals) = Default::default();
        Self(Arc::new(Shared { dir, state, suspects, arrivals }))
    }

    /// Where a part of a whole artifact is.
    pub fn path(&self, digest: &Digest, part: Part) -> PathBuf {
        self.file(digest, if part == Part::Manifest { MANIFEST } else { WHOLE })
    }

    /// Every artifact that has a file, with whether it is whole.
    pub fn list(&self) -> Result<BTreeMap<Digest, bool>, Refusal> {
        let _state = lock(&self.0.state);
        let digests = self.digests()?.into_iter();
        let is_whole =
            |digest| [WHOLE, MANIFEST].iter().all(|end| self.file(&digest, end).exists());
        Ok(digests.map(|digest| (digest, is_whole(digest))).collect())
    }

    /// Changes when [`Self::list`] or [`Self::take_suspects`] may have news.
    pub fn changes(&self) -> watch::Receiver<BTreeSet<Digest>> {
        self.0.suspects.subscribe()
    }

    /// Changes when [`Self::read`] may have more to give.
    pub fn arrivals(&self) -> watch::Receiver<()> {
        self.0.arrivals.subscribe()
    }

    /// Finds an artifact, or makes room for it. A disk with no room is `LimitReached`.
    pub fn open(&self, contents: &ArtifactContents, reserve: Reserve) -> Result<Opened, Refusal> {
        let (mut state, digest) = (lock(&self.0.state), &contents.digest);
        let (whole, path) = (self.file(digest, WHOLE), self.file(digest, PART));
        state.last_used.entry(*digest).and_modify(|time| *time = Instant::now());
        match state.open.get(digest) {
            Some(open)
                if open.contents.manifest_digest == contents.manifest_digest && path.exists() =>
            {
                return Ok(Opened::Partial(open.clone()));
            }
            _ => drop(state.open.remove(digest)),
        }
        let manifest = load_manifest(&self.file(digest, MANIFEST), contents).ok();
        if manifest.is_some() && whole.metadata().is_ok_and(|file| file.len() == contents.size) {
            state.last_used.insert(*digest, Instant::now());
            return Ok(Opened::Whole);
        }
        self.demote(digest)?;
        hearth_files::create_dir(&self.0.dir).map_err(from_files)?;
        let taken = path.metadata().map(|file| file.blocks() * 512).ok();
        let needed = contents.size.saturating_sub(taken.unwrap_or(0));
        reserve
            .check(&self.0.dir, needed + manifest.as_ref().map_or(contents.manifest_size, |_| 0))?;
        let Some(manifest) = manifest else { return Ok(Opened::NeedsManifest) };

        let file = create(&path)?;
        let is_taken =
            space::allocate(&file, contents.size).map_err(failed("make room for", &path))?;
        let others = self.digests()?.into_iter().filter(|other| other != digest).map(|other| {
            let end = if self.file(&other, WHOLE).exists() { WHOLE } else { PART };
            (self.file(&other, MANIFEST), self.file(&other, end))
        });
        let partial = Arc::new(Partial::new(Parts {
            contents: *contents,
            manifest,
            path,
            file,
            reserve: (!is_taken).then_some(reserve),
            is_resumed: taken.is_some(),
            others: others.collect(),
            arrivals: self.0.arrivals.clone(),
        }));
        state.close_oldest();
        state.open.insert(*digest, partial.clone());
        state.last_used.insert(*digest, Instant::now());
        Ok(Opened::Partial(partial))
    }

    /// The artifact that [`Self::open`] has opened, unless it is finished or closed.
    pub fn partial(&self, digest: &Digest) -> Option<Arc<Partial>> {
        let mut state = lock(&self.0.state);
        state.last_used.entry(*digest).and_modify(|time| *time = Instant::now());
        state.open.get(digest).cloned()
    }

    /// Takes a piece of a manifest. Returns the offset of the next piece, or `None` once the manifest is whole. A
    /// wrong manifest is `InvalidInput`.
    pub fn receive_manifest(
        &self,
        contents: &ArtifactContents,
        offset: u64,
        piece: &[u8],
    ) -> Result<Option<u64>, Refusal> {
        let (mut state, path) = (lock(&self.0.state), self.file(&contents.digest, MANIFEST_PART));
        let end = offset.saturating_add(piece.len() as u64);
        if end > contents.manifest_size {
            return Err(Refusal::new(Reason::InvalidInput, "the manifest is too long"));
        }
        let length = path.metadata().map_or(0, |file| file.len());
        if piece.is_empty() || offset > length {
            return Ok(Some(0));
        }
        let file = create(&path)?;
        state.last_used.insert(contents.digest, Instant::now());
        if length == 0 {
            self.announce();
        }
        file.write_all_at(piece, offset).map_err(failed("write", &path))?;
        if end < contents.manifest_size {
            return Ok(Some(end));
        }
        file.set_len(end).and_then(|()| file.sync_data()).map_err(failed("write", &path))?;
        load_manifest(&path, contents)?;
        hearth_files::rename(&path, &self.file(&contents.digest, MANIFEST)).map_err(from_files)?;
        self.announce();
        Ok(None)
    }

    /// Gives a whole artifact its plain name. It is harmless to repeat.
    pub fn finish(&self, partial: &Arc<Partial>) -> Result<(), Refusal> {
        partial.flush()?;
        let (mut state, digest) = (lock(&self.0.state), &partial.contents.digest);
        let whole = self.file(digest, WHOLE);
        if partial.is_whole()
            && state.open.get(digest).is_some_and(|open| Arc::ptr_eq(open, partial))
        {
            state.open.remove(digest);
            hearth_files::rename(&partial.path, &whole).map_err(from_files)?;
            self.announce();
        }
        whole.metadata().map(drop).map_err(failed("finish", &whole))
    }

    /// As much of the start of a range as is here, up to [`MAX_PIECE_BYTES`]; perhaps nothing. The reader verifies
    /// it, and calls [`Self::suspect`] if it is wrong.
    pub fn read(&self, digest: &Digest, part: Part, range: Range<u64>) -> Vec<u8> {
        let end = range.end.min(range.start.saturating_add(MAX_PIECE_BYTES));
        let read = |file: &File, range: Range<u64>| {
            let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
            file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
        };
        let open = lock(&self.0.state).open.get(digest).filter(|_| part == Part::Bytes).cloned();
        let bytes = match open {
            Some(partial) => read(&partial.file, partial.present(range.start..end)),
            None => {
                File::open(self.path(digest, part)).and_then(|file| read(&file, range.start..end))
            }
        };
        bytes.inspect_err(|_| self.suspect(digest)).unwrap_or_default()
    }

    /// Asks for a check of an artifact.
    pub fn suspect(&self, digest: &Digest) {
        self.0.suspects.send_if_modified(|suspects| suspects.insert(*digest));
    }

    pub fn take_suspects(&self) -> BTreeSet<Digest> {
        let mut taken = BTreeSet::new();
        self.0.suspects.send_if_modified(|suspects| {
            taken = std::mem::take(suspects);
            false
        });
        taken
    }

    /// Makes a damaged artifact partial again. Its good chunks stay.
    pub fn mark_damaged(&self, digest: &Digest) -> Result<(), Refusal> {
        let _state = lock(&self.0.state);
        self.demote(digest)
    }

    /// Removes an artifact, unless it was opened or written within `idle`. Returns whether it has gone.
    pub fn remove(&self, digest: &Digest, idle: Duration) -> Result<bool, Refusal> {
        let mut state = lock(&self.0.state);
        if state.last_used.get(digest).is_some_and(|time| time.elapsed() < idle) {
            return Ok(false);
        }
        state.open.remove(digest);
        state.last_used.remove(digest);
        for end in [WHOLE, PART, MANIFEST, MANIFEST_PART] {
            hearth_files::remove(&self.file(digest, end)).map_err(from_files)?;
        }
        self.announce();
        Ok(true)
    }

    fn demote(&self, digest: &Digest) -> Result<(), Refusal> {
        match hearth_files::rename(&self.file(digest, WHOLE), &self.file(digest, PART)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            renamed => renamed.map(|()| self.announce()).map_err(from_files),
        }
    }

    fn announce(&self) {
        self.0.suspects.send_modify(|_| {});
        self.0.arrivals.send_replace(());
    }

    fn digests(&self) -> Result<BTreeSet<Digest>, Refusal> {
        let parse = |path: &PathBuf| {
            let hex = path.file_name()?.to_str()?.split('.').next()?;
            format!("{DIGEST_PREFIX}{hex}").parse().ok()
        };
        Ok(hearth_files::list(&self.0.dir).map_err(from_files)?.iter().filter_map(parse).collect())
    }

    fn file(&self, digest: &Digest, end: &str) -> PathBuf {
        self.0.dir.join(format!("{}{end}", digest.to_string().trim_start_matches(DIGEST_PREFIX)))
    }
}

impl State {
    fn close_oldest(&mut self) {
        let unused = self.open.iter().filter(|(_, open)| Arc::strong_count(open) == 1);
        let oldest =
            unused.map(|(digest, _)| *digest).min_by_key(|digest| self.last_used.get(digest));
        if let Some(oldest) = oldest.filter(|_| self.open.len() >= MAX_OPEN) {
            self.open.remove(&oldest);
        }
    }
}

fn create(path: &Path) -> Result<File, Refusal> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false).mode(0o600);
    options.open(path).map_err(failed("create", path))
}

fn load_manifest(path: &Path, contents: &ArtifactContents) -> Result<Manifest, Refusal> {
    let file = File::open(path).map_err(failed("open", path))?;
    let mut bytes = Vec::with_capacity(contents.manifest_size as usize + 1);
    file.take(contents.manifest_size + 1).read_to_end(&mut bytes).map_err(failed("read", path))?;
    let wrong = || Refusal::new(Reason::InvalidInput, "the manifest is not this artifact's");
    if digest_of(&bytes) != contents.manifest_digest {
        return Err(wrong());
    }
    Some(Manifest::parse(bytes)?).filter(|parsed| parsed.size() == contents.size).ok_or_else(wrong)
}
