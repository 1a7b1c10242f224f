//! What makes a cluster. It comes from the node file or from a library's caller, `enrolment` seals it as the
//! node's intent, and `workers::consensus` makes the cluster from it.

use std::collections::BTreeSet;

use hearth_curator::FirstNode;
use hearth_model::{Address, ClusterConfig, Labels, NodeName, Role, StorageMode, TpmUsage};
use hearth_pki::{
    ClaimSecret, ClusterUnlockKey, NodeUnlockKey, PrivateKey, PublicKey, RecoveryPublicKey,
    SecretKey,
};
use serde::{Deserialize, Serialize};

/// Everything that the role server needs to make a cluster with this node as its first.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BootstrapData {
    pub node: BootstrapNode,
    pub cluster: BootstrapCluster,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BootstrapNode {
    /// The key of the node's certificates.
    pub private_key: PrivateKey,
    pub cluster_unlock_key: ClusterUnlockKey,
    pub node_unlock_key: NodeUnlockKey,
    /// The node's id is derived from it.
    pub join_key: PrivateKey,
    /// Must be what the cluster's TPM mode gives on this machine.
    pub tpm_usage: TpmUsage,
    pub labels: Labels,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BootstrapCluster {
    /// Whoever has its private half can take ownership.
    pub initial_owner_key: PublicKey,
    pub recovery_public_key: RecoveryPublicKey,
    pub claim_secret: ClaimSecret,
    pub configuration: ClusterConfig,
    /// The first node's, besides `consensus`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub first_roles: BTreeSet<Role>,
}

impl BootstrapData {
    pub fn new(node: BootstrapNode, cluster: BootstrapCluster) -> Self {
        Self { node, cluster }
    }
}

impl BootstrapNode {
    /// A node with fresh keys.
    pub fn generate(tpm_usage: TpmUsage, labels: Labels) -> Self {
        Self {
            private_key: PrivateKey::generate(),
            cluster_unlock_key: ClusterUnlockKey(SecretKey::generate()),
            node_unlock_key: NodeUnlockKey(SecretKey::generate()),
            join_key: PrivateKey::generate(),
            tpm_usage,
            labels,
        }
    }

    /// What the cluster's records get of this node: no private key but the cluster's half of the disk key.
    pub(crate) fn to_first_node(
        &self,
        name: NodeName,
        address: Address,
        storage: StorageMode,
    ) -> FirstNode {
        FirstNode {
            name,
            address,
            join_key: self.join_key.public(),
            node_key: self.private_key.public(),
            cluster_unlock_key: self.cluster_unlock_key.clone(),
            labels: self.labels.clone(),
            roles: BTreeSet::new(),
            tpm_usage: self.tpm_usage,
            storage,
        }
    }
}

impl BootstrapCluster {
    pub fn new(
        initial_owner_key: PublicKey,
        recovery_public_key: RecoveryPublicKey,
        claim_secret: ClaimSecret,
        configuration: ClusterConfig,
    ) -> Self {
        Self {
            initial_owner_key,
            recovery_public_key,
            claim_secret,
            configuration,
            first_roles: BTreeSet::new(),
        }
    }
}
