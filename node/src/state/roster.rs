//! The roster: every member's join key and unlock key, as a member keeps them in its sealed configuration.
//!
//! `workers::consensus` saves each new roster. `net::peers` uses it to recognize and unlock the other members.

use hearth_model::{Address, Invalid, NodeId, RosterVersion};
use hearth_pki::{ClusterUnlockKey, PublicKey};
use hearth_proto::v1;
use serde::{Deserialize, Serialize};

/// The members, as one of them knows them. It is what lets them open each other with no curator.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Roster {
    #[serde(default = "first")]
    pub epoch: u64,
    pub generation: u64,
    pub members: Vec<RosterEntry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RosterEntry {
    pub node_id: NodeId,
    pub join_key: PublicKey,
    /// A member has every other member's, and its own only while it is the sole voter.
    pub cluster_unlock_key: Option<ClusterUnlockKey>,
    /// These two are as they were when the roster was saved.
    pub name: Option<String>,
    pub address: Option<Address>,
}

/// The epoch, and the roster generation, in which a cluster is made.
pub(super) fn first() -> u64 {
    1
}

impl Roster {
    /// That of a new cluster.
    pub fn sole(join_key: PublicKey, own_key: ClusterUnlockKey) -> Self {
        let entry = RosterEntry {
            node_id: join_key.node_id(),
            join_key,
            cluster_unlock_key: Some(own_key),
            name: None,
            address: None,
        };
        Self { epoch: first(), generation: first(), members: vec![entry] }
    }

    pub fn from_wire(membership: &v1::Membership) -> Result<Self, Invalid> {
        let entry = |wire: &v1::RosterEntry| {
            let key = Some(wire.cluster_unlock_key.as_slice()).filter(|key| !key.is_empty());
            Ok(RosterEntry {
                node_id: wire.node_id.parse()?,
                join_key: wire.join_key.as_slice().try_into()?,
                cluster_unlock_key: key.map(TryInto::try_into).transpose()?.map(ClusterUnlockKey),
                name: Some(wire.name.clone()),
                address: wire.address.parse().ok(),
            })
        };
        let members = membership.roster.iter().map(entry).collect::<Result<_, Invalid>>()?;
        Ok(Self { epoch: membership.epoch, generation: membership.generation, members })
    }

    pub fn version(&self) -> RosterVersion {
        RosterVersion { epoch: self.epoch, generation: self.generation }
    }

    pub fn is_sole(&self) -> bool {
        self.members.len() == 1
    }

    pub fn key_of(&self, id: NodeId) -> Option<&ClusterUnlockKey> {
        self.members.iter().find(|member| member.node_id == id)?.cluster_unlock_key.as_ref()
    }

    pub fn with_join_key(&self, key: &PublicKey) -> Option<&RosterEntry> {
        self.members.iter().find(|member| member.join_key == *key)
    }

    pub fn others(&self, own: NodeId) -> impl Iterator<Item = &RosterEntry> {
        self.members.iter().filter(move |member| member.node_id != own)
    }
}

impl std::fmt::Display for RosterEntry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.name {
            Some(name) => write!(f, "{name} ({})", self.node_id),
            None => self.node_id.fmt(f),
        }
    }
}
