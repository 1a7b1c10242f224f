//! The cluster's CA, the successions that lead to it, and the rotation that replaces it.

use std::collections::BTreeSet;

use hearth_model::NodeId;
use hearth_pki::succession::{Position, Succession};
use hearth_pki::{Authority, CaBundle};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Reach;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AuthorityRecord {
    pub signer: Authority,
    /// Starts with the signer's certificate.
    pub bundle: CaBundle,
    /// In a rotation: the CA that is trusted, and does not sign yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<Authority>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct SuccessionRecord(pub Succession);

/// The latest rotation. It stays when it is complete, for the nodes that were away.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RotationRecord {
    /// The first is 1.
    pub number: u64,
    pub request_id: u64,
    pub started: Timestamp,
    /// The number of the latest rotation that has refused the old CA at once, or 0.
    pub last_compromise: u64,
    pub stage: RotationStage,
    pub batch: u32,
    /// These two are of this stage.
    pub reach: Reach,
    pub wave: BTreeSet<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum RotationStage {
    /// Both CAs are trusted, and the old one signs.
    Trusting,
    /// The new one signs. Nodes replace their certificates and their unlock keys.
    Signing,
    /// The old one is refused. Nodes drop it, and the records are encrypted again.
    Retiring,
    Complete,
}

/// When a node has replaced its unlock key.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct UnlockKeyVersion {
    pub epoch: u64,
    pub rotation: u64,
}

/// What a node says of the CAs. A release that cannot follow a succession says nothing.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct TrustReport {
    /// These two are of the last succession that it has on disk.
    pub version: u64,
    pub position: Position,
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub keeps_old_key: bool,
    /// The steps for which its running services have their files.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub service_steps: BTreeSet<u64>,
}

impl AuthorityRecord {
    pub fn new(signer: Authority) -> Self {
        Self { bundle: signer.certificate().clone().into(), signer, next: None }
    }

    /// The CA that the last succession names.
    pub fn newest(&self) -> &Authority {
        self.next.as_ref().unwrap_or(&self.signer)
    }
}

impl RotationRecord {
    pub fn is_compromised(&self) -> bool {
        self.last_compromise == self.number
    }
}

impl RotationStage {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Trusting => "trusting",
            Self::Signing => "signing",
            Self::Retiring => "retiring",
            Self::Complete => "complete",
        }
    }
}
