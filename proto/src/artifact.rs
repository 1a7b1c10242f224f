//! An artifact's contents and ranges, to and from the wire.

use std::ops::Range;

use hearth_model::{ArtifactContents, Invalid};

use crate::v1;

impl From<&ArtifactContents> for v1::ArtifactContents {
    fn from(contents: &ArtifactContents) -> Self {
        Self {
            digest: contents.digest.to_string(),
            size: contents.size,
            kind: contents.kind.to_string(),
            manifest_digest: contents.manifest_digest.to_string(),
            manifest_size: contents.manifest_size,
        }
    }
}

impl TryFrom<&v1::ArtifactContents> for ArtifactContents {
    type Error = Invalid;

    fn try_from(wire: &v1::ArtifactContents) -> Result<Self, Invalid> {
        let contents = Self {
            digest: wire.digest.parse()?,
            size: wire.size,
            kind: wire.kind.parse()?,
            manifest_digest: wire.manifest_digest.parse()?,
            manifest_size: wire.manifest_size,
        };
        contents.check().map(|()| contents)
    }
}

impl From<Range<u64>> for v1::ByteRange {
    fn from(range: Range<u64>) -> Self {
        Self { offset: range.start, length: range.end.saturating_sub(range.start) }
    }
}

impl From<v1::ByteRange> for Range<u64> {
    fn from(range: v1::ByteRange) -> Self {
        range.offset..range.offset.saturating_add(range.length)
    }
}
