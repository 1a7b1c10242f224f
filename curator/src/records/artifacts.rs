//! An artifact's record. Its bytes are on the members' disks.

use hearth_model::artifact::{ArtifactKind, Digest, SystemHashes};
use hearth_model::{ArtifactContents, Selector};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::BundleVersions;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ArtifactRecord {
    pub digest: Digest,
    pub size: u64,
    pub kind: ArtifactKind,
    pub manifest_digest: Digest,
    pub manifest_size: u64,
    /// There exactly for an image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub system: Option<SystemHashes>,
    /// The name that a single file had when it was pushed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file_name: Option<String>,
    /// There exactly for a bundle of Kubernetes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bundle: Option<BundleVersions>,
    /// There if a deployer has pushed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deployer_scope: Option<Selector>,
    pub pushed: Timestamp,
}

impl ArtifactRecord {
    pub fn new(contents: ArtifactContents, pushed: Timestamp) -> Self {
        let ArtifactContents { digest, size, kind, manifest_digest, manifest_size } = contents;
        let (system, file_name, bundle) = (None, None, None);
        Self {
            digest,
            size,
            kind,
            manifest_digest,
            manifest_size,
            system,
            file_name,
            bundle,
            deployer_scope: None,
            pushed,
        }
    }

    pub fn contents(&self) -> ArtifactContents {
        let Self { digest, size, kind, manifest_digest, manifest_size, .. } = *self;
        ArtifactContents { digest, size, kind, manifest_digest, manifest_size }
    }
}
