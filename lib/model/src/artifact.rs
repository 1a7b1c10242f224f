//! Artifacts: the named, immutable bytes that a cluster ships to its nodes.

use std::fmt;
use std::str::FromStr;

use data_encoding::{HEXLOWER, HEXLOWER_PERMISSIVE};
use serde::{Deserialize, Serialize};

pub use crate::name::ArtifactName;
use crate::text::{named_enum, quoted};
use crate::{Invalid, serde_as_text};

named_enum! {
    /// What an artifact's bytes are.
    ArtifactKind, "a kind of artifact" {
        File = "file",
        /// A tar archive. A directory is pushed as one.
        Archive = "archive",
        /// The system of a Hearth image.
        Image = "image",
        /// An executable file, such as `hearthd`.
        Program = "program",
        /// An OCI image, as one tar archive of its configuration and its root.
        Container = "container",
    }
}

/// A SHA-256 hash. Its text is `sha256:` and 64 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub [u8; 32]);

/// What a boot of an image's system measures into the TPM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SystemHashes {
    /// The Authenticode hashes of the whole system and of the kernel in it. The firmware extends PCR 4 by them.
    pub image: Digest,
    pub kernel: Digest,
    /// The value of PCR 11.
    pub pcr11: Digest,
}

impl FromStr for Digest {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let bytes = (text.trim().strip_prefix("sha256:"))
            .and_then(|hex| HEXLOWER_PERMISSIVE.decode(hex.as_bytes()).ok()?.try_into().ok());
        bytes.map(Self).ok_or_else(|| {
            Invalid::new(format!(
                "{} is not a digest: write sha256: and 64 hex digits",
                quoted(text)
            ))
        })
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("sha256:{}", HEXLOWER.encode(&self.0)))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

serde_as_text!(Digest);
