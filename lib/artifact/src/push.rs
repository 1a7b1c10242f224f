//! The receiving end of a push. The sender keeps no state: it asks what is needed next, and sends that.

use std::ops::Range;
use std::time::Duration;

use hearth_model::{ArtifactContents, Reason, Refusal};

use crate::{Hashing, Opened, Reserve, Store, lock};

const MAX_RANGES: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
pub enum PushStep {
    /// Send the manifest from this offset.
    Manifest(u64),
    /// Send these bytes to the store's [`Partial`](crate::Partial). More may be missing.
    Chunks(Vec<Range<u64>>),
    /// The store is reading its disk. Ask again.
    Busy,
    Whole,
}

impl Store {
    /// Takes a push one step further. `manifest` is a piece of the manifest at `offset`, or is empty.
    pub fn push(
        &self,
        contents: &ArtifactContents,
        offset: u64,
        manifest: &[u8],
    ) -> Result<PushStep, Refusal> {
        let partial = match self.open(contents, Reserve::Member)? {
            Opened::Whole => return Ok(PushStep::Whole),
            Opened::NeedsManifest => {
                let next = self.receive_manifest(contents, offset, manifest)?;
                return Ok(next.map_or(PushStep::Busy, PushStep::Manifest));
            }
            Opened::Partial(partial) => partial,
        };
        if !partial.search()? {
            return Ok(PushStep::Busy);
        }
        let after = |last: &Range<u64>| partial.missing(last.end, u64::MAX);
        let missing = std::iter::successors(partial.missing(0, u64::MAX), after);
        let missing: Vec<_> = missing.take(MAX_RANGES).collect();
        if !missing.is_empty() {
            return Ok(PushStep::Chunks(missing));
        }
        if !partial.copy_repeats()? || !partial.is_whole() {
            return Ok(PushStep::Busy);
        }
        // Everyone else trusts the manifest, so this is the one check that its chunks make up the digest.
        let mut slot = lock(&partial.hashing);
        let hashing = match &mut *slot {
            Some(hashing) => hashing,
            None => slot.insert(Hashing::open(&partial.path)?),
        };
        match hashing.step()? {
            None => Ok(PushStep::Busy),
            Some(digest) if digest == contents.digest => {
                self.finish(&partial).map(|()| PushStep::Whole)
            }
            Some(digest) => {
                self.remove(&contents.digest, Duration::ZERO)?;
                let message =
                    format!("the bytes have the digest {digest}, not {}", contents.digest);
                Err(Refusal::new(Reason::InvalidInput, message))
            }
        }
    }
}
