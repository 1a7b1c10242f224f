//! Kubernetes' records. Its own objects are in an etcd of its own.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use hearth_model::artifact::{ArtifactName, Digest};
use hearth_model::kubernetes::{KubernetesState, Networks, Version};
use hearth_model::{NodeId, PodCidr};
use hearth_pki::Bytes;
use hearth_pki::kubernetes::Keys;
use serde::{Deserialize, Serialize};

use super::Reach;

/// There while Kubernetes is enabled.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KubernetesRecord {
    /// A later `enable` has a higher one.
    pub id: u64,
    /// In an upgrade, the one that it goes to.
    pub bundle: Bundle,
    pub networks: Networks,
    pub drain_timeout: Duration,
    pub keys: Keys,
    pub images: BTreeSet<ArtifactName>,
    /// Those of its etcd, as the leader has last recorded them.
    pub voters: BTreeSet<NodeId>,
    pub learners: BTreeSet<NodeId>,
    /// The controller that is to make etcd's first data, until there is a voter.
    pub founder: Option<NodeId>,
    /// In a restore, the artifact that the founder begins with.
    pub first_data: Option<ArtifactName>,
    pub upgrade: Option<Upgrade>,
}

/// A node removes its part of a cluster only on this record's word, and never because a record is absent.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KubernetesEndRecord {
    /// Every cluster up to this one is disabled.
    pub id: u64,
}

/// A node's place in Kubernetes. It stays the same until the node has left, also through a restore.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KubernetesNodeRecord {
    pub name: String,
    pub pod_cidr: PodCidr,
    /// These two are what the node has last said.
    pub address: Option<Ipv4Addr>,
    pub wireguard_key: Option<Bytes>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Bundle {
    pub artifact: ArtifactName,
    pub digest: Digest,
    pub versions: BundleVersions,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct BundleVersions {
    pub kubernetes: Version,
    pub etcd: Version,
}

/// What a node can run of Kubernetes, in the order of an upgrade.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Part {
    Etcd,
    Controller,
    Worker,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Upgrade {
    pub from: Bundle,
    pub batch: Option<u32>,
    pub progress: Progress,
    /// The unfinished upgrades that this one has replaced, the earliest first, each with how far it had got.
    pub replaced: Vec<(Bundle, Progress)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub part: Part,
    pub reach: Reach,
    pub wave: BTreeSet<NodeId>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KubernetesReport {
    pub cluster_id: u64,
    pub state: KubernetesState,
    pub reason: Option<String>,
    pub wants_etcd_data: bool,
    pub has_pods: bool,
    /// For each [`Part`] that is working, the digest of its bundle.
    pub working: [Option<Digest>; 3],
    pub images: BTreeSet<Digest>,
    /// The step of a rotation for which its programs were started.
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub rotation_step: u64,
}

impl Part {
    pub const ALL: [Self; 3] = [Self::Etcd, Self::Controller, Self::Worker];
}

impl Progress {
    pub fn has_reached(&self, part: Part, node: NodeId) -> bool {
        (part, Reach::UpTo(node)) <= (self.part, self.reach)
    }
}

impl KubernetesRecord {
    pub fn is_etcd_member(&self, id: NodeId) -> bool {
        self.voters.contains(&id) || self.learners.contains(&id)
    }

    /// The one that a node is to run a part from now.
    pub fn bundle_for(&self, part: Part, node: NodeId) -> &Bundle {
        let Some(Upgrade { from, progress, replaced, .. }) = &self.upgrade else {
            return &self.bundle;
        };
        // A wave that was under way changes at once, since it may be what has failed.
        let was_in_wave =
            replaced.iter().any(|(_, old)| old.part == part && old.wave.contains(&node));
        if was_in_wave || progress.has_reached(part, node) {
            return &self.bundle;
        }
        replaced
            .iter()
            .rfind(|(_, old)| old.has_reached(part, node))
            .map_or(from, |(bundle, _)| bundle)
    }

    pub fn bundles(&self) -> impl Iterator<Item = &Bundle> {
        let earlier = self.upgrade.iter().flat_map(|upgrade| {
            upgrade.replaced.iter().map(|(bundle, _)| bundle).chain([&upgrade.from])
        });
        earlier.chain([&self.bundle])
    }
}
