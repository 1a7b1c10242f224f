//! Finds and reads the files, and finds every error that needs no cluster.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use hearth_model::{PodCidr, Reason, printable};
use hearth_nodefile::{Document, Located, Sources, Spec};
use hearth_pki::AgeKeys;
use hearth_proto::{MAX_DOCUMENT_BYTES, MAX_DOCUMENTS, too_many_documents, v1};
use hearth_terminal::Failure;
use walkdir::{DirEntry, WalkDir};

const STANDARD_INPUT: &str = "/dev/stdin";

pub struct Files {
    documents: Vec<(PathBuf, Located)>,
}

/// The documents as a curator gets them. They are within the limits of one call.
#[derive(Default)]
struct Wire {
    documents: Vec<v1::Document>,
    bytes: usize,
}

impl Files {
    /// Also gives the documents as a curator gets them. With no `keys`, a secret from a variable or from age is not opened.
    pub fn load(
        paths: &[PathBuf],
        keys: Option<&AgeKeys>,
    ) -> Result<(Self, Vec<v1::Document>), Failure> {
        let (mut errors, mut read, mut named) = (Vec::new(), Vec::new(), HashSet::new());
        let mut wire = Wire::default();
        for (path, real) in find(paths, &mut errors)? {
            let dir = path
                .parent()
                .filter(|_| path != Path::new(STANDARD_INPUT))
                .unwrap_or(Path::new(""));
            let mut sources = Sources::new(dir, keys);
            let outcome = Document::load(&path, &mut sources);
            // Many small files can each name a large one, so the limits are checked before the next is read.
            outcome.iter().flatten().try_for_each(|one| wire.add(&one.document))?;
            named.extend(
                sources
                    .files
                    .iter()
                    .filter_map(|file| file.canonicalize().ok())
                    .filter(|file| *file != real),
            );
            read.push((path, real, outcome));
        }
        let mut files = Self { documents: Vec::new() };
        // A service's own configuration may be a .toml file too. A document that is named so still counts, or it would be pruned.
        read.retain(|(_, real, outcome)| outcome.is_ok() || !named.contains(real));
        for (path, _, outcome) in read {
            match outcome {
                Ok(found) => {
                    files.documents.extend(found.into_iter().map(|one| (path.clone(), one)))
                }
                Err(found) => errors.extend(found.iter().map(|error| error.to_string_in(&path))),
            }
        }
        errors.extend(files.twins().into_iter().chain(files.overlaps()));
        match (errors.is_empty(), files.documents.is_empty()) {
            (true, false) => Ok((files, wire.documents)),
            // To prune by a wrong or empty directory would delete everything.
            (true, true) => Err(Failure::invalid("there are no documents; they are .toml files")),
            (false, _) => Err(report(Reason::InvalidInput, errors)),
        }
    }

    pub fn documents(&self) -> impl ExactSizeIterator<Item = &Document> {
        self.documents.iter().map(|(_, located)| &located.document)
    }

    pub fn path(&self, place: usize) -> Option<String> {
        self.documents.get(place).map(|(path, _)| path.display().to_string())
    }

    /// `FILE:LINE`, of a key if the document has it.
    pub fn position(&self, place: usize, key: &str) -> Option<String> {
        let (path, located) = self.documents.get(place)?;
        let line = located.line_of(key).map(|line| format!(":{line}")).unwrap_or_default();
        Some(format!("{}{line}", path.display()))
    }

    /// What two documents declare, or a key that two Hosts have.
    fn twins(&self) -> Vec<String> {
        let (mut first, mut errors) = (HashMap::new(), Vec::new());
        for (place, document) in self.documents().enumerate() {
            let own = ("name", format!("the {} {}", document.kind(), document.id()));
            let key = match &document.spec {
                Spec::Host(host) => Some(("public_key", format!("the key {}", host.public_key))),
                _ => None,
            };
            for (key, what) in [own].into_iter().chain(key) {
                match first.entry(what) {
                    Entry::Vacant(entry) => _ = entry.insert(place),
                    Entry::Occupied(entry) => {
                        errors.push(self.clash(
                            key,
                            place,
                            *entry.get(),
                            &format!("{} is also", entry.key()),
                        ));
                        break;
                    }
                }
            }
        }
        errors
    }

    fn overlaps(&self) -> Vec<String> {
        let mut ranges = Vec::<(&PodCidr, usize)>::new();
        for (place, document) in self.documents().enumerate() {
            if let Spec::Host(host) = &document.spec {
                ranges.extend(host.pod_cidrs.iter().map(|range| (range, place)));
            }
        }
        // A range sorts just before those inside it.
        ranges.sort();
        let mut errors = Vec::new();
        ranges.dedup_by(|(inner, place), (outer, other)| {
            let clash = || {
                self.clash(
                    "pod_cidrs",
                    *place,
                    *other,
                    &format!("the pod CIDR {inner} overlaps {outer}"),
                )
            };
            errors.extend(outer.overlaps(inner).then(clash));
            outer.overlaps(inner)
        });
        errors
    }

    fn clash(&self, key: &str, place: usize, other: usize, words: &str) -> String {
        let [own, other] =
            [place, other].map(|place| self.position(place, key).unwrap_or_default());
        format!("{own}: {words} at {other}")
    }
}

impl Wire {
    fn add(&mut self, document: &Document) -> Result<(), Failure> {
        let secrets =
            document.secrets().into_iter().map(|(slot, secret)| (slot, secret.0.to_vec()));
        let one = v1::Document { text: document.to_text(), secrets: secrets.collect() };
        self.bytes += one.text.len() + one.secrets.values().map(Vec::len).sum::<usize>();
        if self.bytes > MAX_DOCUMENT_BYTES || self.documents.len() == MAX_DOCUMENTS {
            return Err(too_many_documents().into());
        }
        self.documents.push(one);
        Ok(())
    }
}

/// One failure, with a line for each error.
pub fn report(reason: Reason, errors: Vec<String>) -> Failure {
    let lines: Vec<_> = errors.iter().map(|error| printable(error)).collect();
    match lines.as_slice() {
        [only] => Failure::new(reason, only),
        all => Failure::new(
            reason,
            format!("there are {} errors, and nothing was changed:\n{}", all.len(), all.join("\n")),
        ),
    }
}

/// Each file once and in order, with its real path.
fn find(paths: &[PathBuf], errors: &mut Vec<String>) -> Result<Vec<(PathBuf, PathBuf)>, Failure> {
    // Such as .git, and the files that editors and macOS leave about.
    let is_hidden = |entry: &DirEntry| {
        entry.depth() > 0 && entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let is_document = |entry: &DirEntry| {
        let is_toml =
            entry.path().extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml"));
        if entry.depth() == 0 {
            !entry.file_type().is_dir()
        } else {
            is_toml && entry.file_type().is_file()
        }
    };
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    for root in paths {
        let root = if root == Path::new("-") { Path::new(STANDARD_INPUT) } else { root };
        let walk = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
        for entry in walk.filter_entry(|entry| !is_hidden(entry)) {
            match entry {
                Ok(entry) if is_document(&entry) => {
                    let real = entry.path().canonicalize().unwrap_or(entry.path().into());
                    found.extend(seen.insert(real.clone()).then(|| (entry.into_path(), real)));
                }
                Ok(_) => {}
                // Emacs locks a file with a link that leads nowhere.
                Err(error)
                    if error.depth() > 0
                        && error
                            .path()
                            .and_then(Path::file_name)
                            .is_some_and(|name| name.as_encoded_bytes().starts_with(b".")) => {}
                Err(error) => {
                    let cause = error.io_error().map_or(error.to_string(), ToString::to_string);
                    errors.push(format!(
                        "cannot read {}: {cause}",
                        error.path().unwrap_or(root).display()
                    ));
                }
            }
            if found.len() > MAX_DOCUMENTS {
                return Err(too_many_documents().into());
            }
        }
    }
    Ok(found)
}
