//! What a node needs before its storage is open.

use std::sync::Arc;

use hearth_model::{Address, ClusterId, Domain, Labels, NodeId, StorageMode, Ticket, TpmUsage};
use hearth_nodefile::NodeFile;
use hearth_pki::succession::Anchor;
use hearth_pki::tls::Trust;
use hearth_pki::{Bytes, CaBundle, ClusterUnlockKey, NodeUnlockKey, PrivateKey, RecoveryPublicKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Roster;
use crate::config::{BootstrapCluster, BootstrapData, BootstrapNode};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Configuration {
    #[serde(flatten)]
    pub identity: Identity,
    pub join_key: PrivateKey,
    pub node_unlock_key: NodeUnlockKey,
    /// There once the node has replaced its unlock keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wrapped_key: Option<super::disk_key::WrappedKey>,
    pub storage: StorageMode,
    pub tpm_usage: TpmUsage,
    /// The TPM's P-256 endorsement key, as a `TPMT_PUBLIC`.
    pub endorsement_key: Option<Bytes>,
    /// Whom the recovery envelope is for. A node that registers learns it when it commits.
    pub recovery_key: Option<RecoveryPublicKey>,
    /// The addresses that the node was first given.
    pub endpoints: Vec<Address>,
    /// Only on a member.
    pub roster: Option<Roster>,
    /// Only until enrolment is finished.
    pub intent: Option<Intent>,
    /// While there is one, the key is also sealed to the TPM in any boot state.
    #[serde(default)]
    pub permit: Option<Permit>,
    /// The id of the last that was used, so that it is not taken up again.
    #[serde(default)]
    pub spent_permit: u64,
    /// On an image: PCR 4 just before the firmware loads the system, in a boot that is no trial. It is sealed,
    /// because whoever could change it could have the node sealed for a boot loader of their own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usual_boot: Option<hearth_attest::PcrValue>,
}

impl Configuration {
    /// That of a node with these keys, which is yet to enrol in this way.
    pub fn with_intent(
        identity: Identity,
        node: BootstrapNode,
        storage: StorageMode,
        way: Way,
    ) -> Self {
        Self {
            identity,
            join_key: node.join_key,
            node_unlock_key: node.node_unlock_key,
            wrapped_key: None,
            storage,
            tpm_usage: node.tpm_usage,
            endorsement_key: None,
            recovery_key: None,
            endpoints: Vec::new(),
            roster: None,
            permit: None,
            spent_permit: 0,
            usual_boot: None,
            intent: Some(Intent {
                node_key: node.private_key,
                cluster_unlock_key: node.cluster_unlock_key,
                labels: node.labels,
                way,
            }),
        }
    }

    /// What a bootstrap that a crash has interrupted was making. The stored format spreads it over several fields.
    pub fn unfinished_bootstrap(&self) -> Option<BootstrapData> {
        let intent = self.intent.clone()?;
        let Way::Bootstrap(cluster) = intent.way else { return None };
        let node = BootstrapNode {
            private_key: intent.node_key,
            cluster_unlock_key: intent.cluster_unlock_key,
            node_unlock_key: self.node_unlock_key.clone(),
            join_key: self.join_key.clone(),
            tpm_usage: self.tpm_usage,
            labels: intent.labels,
        };
        Some(BootstrapData::new(node, *cluster))
    }
}

/// The node may come up once under changed PCRs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Permit {
    pub id: u64,
    /// By this machine's clock.
    pub expires: Timestamp,
}

impl Permit {
    /// The id of one that `hearthd recover` has given. The cluster has no say in it.
    pub const RECOVERY: u64 = u64::MAX;
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub node_id: NodeId,
    pub cluster_id: ClusterId,
    pub domain: Domain,
    /// Empty on a first node until it has made the CA.
    pub ca_bundle: CaBundle,
    /// There once the node has seen a succession. Its CAs are those above, which an earlier release reads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub anchor: Option<Arc<Anchor>>,
}

impl Identity {
    /// What the node checks a curator against.
    pub fn trust(&self) -> Trust {
        self.anchor.clone().map_or_else(|| Trust::Bundle(self.ca_bundle.clone()), Trust::Anchor)
    }

    pub fn trust_in(&mut self, anchor: Arc<Anchor>) {
        (self.ca_bundle, self.anchor) = (anchor.cas(), Some(anchor));
    }

    /// Whether a node file is for another cluster. It has not been used, and will be after a reset.
    pub fn is_foreign(&self, file: &NodeFile) -> bool {
        let pins = self
            .anchor
            .as_ref()
            .map_or_else(|| self.ca_bundle.pins(), |anchor| anchor.known_pins());
        matches!(&file.way, hearth_nodefile::Way::Register(table) if !table.ca_pins.iter().any(|pin| pins.contains(pin)))
    }
}

/// An enrolment that has begun, with all that is needed to finish it after a crash.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Intent {
    pub node_key: PrivateKey,
    pub cluster_unlock_key: ClusterUnlockKey,
    pub labels: Labels,
    pub way: Way,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Way {
    Bootstrap(Box<BootstrapCluster>),
    Register { token: Option<Ticket> },
}
