//! What a node needs before its storage is open.

use hearth_model::{Address, ClusterId, Domain, Labels, NodeId, StorageMode, Ticket, TpmUsage};
use hearth_nodefile::NodeFile;
use hearth_pki::{Bytes, CaBundle, ClusterUnlockKey, NodeUnlockKey, PrivateKey, RecoveryPublicKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Roster;
use crate::BootstrapCluster;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Configuration {
    #[serde(flatten)]
    pub identity: Identity,
    pub join_key: PrivateKey,
    pub node_unlock_key: NodeUnlockKey,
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
}

impl Identity {
    /// Whether a node file is for another cluster. It has not been used, and will be after a reset.
    pub fn is_foreign(&self, file: &NodeFile) -> bool {
        let pins = self.ca_bundle.pins();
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
