//! What a machine must know of an artifact in order to fetch and verify its bytes.

use crate::Invalid;
use crate::artifact::{ArtifactKind, Digest};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArtifactContents {
    pub digest: Digest,
    pub size: u64,
    pub kind: ArtifactKind,
    /// The manifest lists the digests of the chunks.
    pub manifest_digest: Digest,
    pub manifest_size: u64,
}

impl ArtifactContents {
    pub const MAX_SIZE: u64 = 16 << 30;

    pub fn check_size(size: u64) -> Result<(), Invalid> {
        if size > Self::MAX_SIZE {
            return Err(Invalid::new("an artifact is at most 16 GiB; split it into several"));
        }
        Ok(())
    }

    /// Checks the sizes, on which a machine's use of memory and disk depends.
    pub fn check(&self) -> Result<(), Invalid> {
        Self::check_size(self.size)?;
        // A manifest has 40 bytes for each chunk, and only the last chunk is under 16 KiB.
        if !(1..=self.size / 400 + 64).contains(&self.manifest_size) {
            return Err(Invalid::new("the manifest's size does not fit the artifact's"));
        }
        Ok(())
    }
}
