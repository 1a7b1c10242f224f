//! The unpacked artifacts that services and Kubernetes run from. Each is made from the node's own copy, and so needs no network.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use hearth_artifact::archive::{self, Limits};
use hearth_artifact::{Reserve, blocking, container};
use hearth_model::artifact::{ArtifactKind, Digest};
use hearth_model::{Invalid, Reason, Refusal};
use hearth_proto::v1::ServiceArtifact;
use serde::{Deserialize, Serialize};

use super::held::Revision;
use crate::state::locked;

/// What is to be unpacked.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Source {
    pub digest: Digest,
    kind: ArtifactKind,
    /// Of a single file.
    file_name: String,
}

/// A directory that stays for as long as this does.
pub(crate) type Unpacked = Arc<PathBuf>;

#[derive(Clone)]
pub(crate) struct Unpacker {
    dir: PathBuf,
    in_use: Arc<Mutex<BTreeMap<PathBuf, Weak<PathBuf>>>>,
    /// One piece of work at a time. It goes on even if its caller has gone.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Source {
    pub fn archive(digest: Digest) -> Self {
        Self { digest, kind: ArtifactKind::Archive, file_name: String::new() }
    }
}

impl TryFrom<ServiceArtifact> for Source {
    type Error = Invalid;

    fn try_from(wire: ServiceArtifact) -> Result<Self, Invalid> {
        let name = Path::new(&wire.file_name).file_name().and_then(|name| name.to_str());
        Ok(Self {
            digest: wire.digest.parse()?,
            kind: wire.kind.parse()?,
            file_name: name.unwrap_or("artifact").into(),
        })
    }
}

impl Unpacker {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, in_use: Arc::default(), turn: Arc::default() }
    }

    pub(super) fn claim_for(&self, revision: &Revision) -> [Option<Unpacked>; 2] {
        [&revision.artifact, &revision.image].map(|source| Some(self.claim(source.as_ref()?)))
    }

    /// The directory that is for an artifact. It exists only once it is whole.
    pub fn claim(&self, source: &Source) -> Unpacked {
        let name =
            hearth_pki::sha256_hex(format!("{} {}", source.digest, source.file_name).as_bytes());
        let (path, mut in_use) = (self.dir.join(&name[..32]), locked(&self.in_use));
        let claim =
            in_use.get(&path).and_then(Weak::upgrade).unwrap_or_else(|| path.clone().into());
        in_use.insert(path, Arc::downgrade(&claim));
        claim
    }

    pub async fn unpack(
        &self,
        source: &Source,
        file: PathBuf,
        reserve: Reserve,
    ) -> Result<(), Refusal> {
        let (to, source, turn) =
            (self.claim(source), source.clone(), self.turn.clone().lock_owned().await);
        blocking(move || {
            let (_turn, part) = (turn, to.with_extension("part"));
            if to.exists() {
                return Ok(());
            }
            let outcome = fill(&part, &source, &file, reserve)
                .and_then(|()| hearth_files::rename(&part, &to).map_err(failed));
            outcome.inspect_err(|_| drop(hearth_files::remove(&part)))
        })
        .await
    }

    /// Removes the directories that nothing claims.
    pub async fn sweep(&self) -> Result<(), Refusal> {
        if !self.dir.exists() {
            return Ok(());
        }
        let (this, turn) = (self.clone(), self.turn.clone().lock_owned().await);
        blocking(move || {
            let _turn = turn;
            for path in hearth_files::list(&this.dir).map_err(failed)? {
                let (mut in_use, old) = (locked(&this.in_use), path.with_extension("old"));
                in_use.retain(|_, claim| claim.strong_count() > 0);
                // It loses its name at once, so that no one takes half of it for the whole.
                if !in_use.contains_key(&path) {
                    std::fs::rename(&path, &old).map_err(failed)?;
                    drop(in_use);
                    hearth_files::remove(&old).map_err(failed)?;
                }
            }
            Ok(())
        })
        .await
    }
}

fn fill(dir: &Path, source: &Source, file: &Path, reserve: Reserve) -> Result<(), Refusal> {
    let (parent, limits) = (dir.parent().unwrap_or(dir), Limits::default());
    hearth_files::remove(dir).and_then(|_| hearth_files::create_dir(parent)).map_err(failed)?;
    let open = || File::open(file).map_err(failed);
    let size = match source.kind {
        ArtifactKind::Archive | ArtifactKind::Container => archive::unpacked_size(open()?, limits)?,
        _ => file.metadata().map_err(failed)?.len(),
    };
    reserve.check(parent, size)?;
    match source.kind {
        ArtifactKind::Archive => archive::unpack(open()?, dir, limits)?,
        ArtifactKind::Container => container::unpack(open()?, dir, limits)?,
        kind => {
            archive::unpack_file(open()?, dir, &source.file_name, kind == ArtifactKind::Program)?
        }
    }
    rustix::fs::syncfs(File::open(dir).map_err(failed)?).map_err(failed)
}

fn failed(error: impl ToString) -> Refusal {
    Refusal::new(Reason::Failed, error.to_string())
}
