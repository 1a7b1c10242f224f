//! What the store holds: the types of the records, and the list of their kinds. Nothing here does I/O.
//!
//! `docs/formats.md` describes the records, and `golden/` pins them.

mod admission;
mod artifacts;
mod audit;
mod authority;
mod documents;
mod kubernetes;
mod links;
mod offline;
mod remote;
mod rollout;
mod services;
mod sso;
mod tables;
mod tpm;
mod updates;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use hearth_attest::PcrValues;
use hearth_model::artifact::{ArtifactName, Digest};
use hearth_model::service::ServiceState;
use hearth_model::update::UpdateState;
use hearth_model::{
    Address, ClusterConfig, ClusterId, Invalid, Labels, NodeId, NodeName, NodeState, PolicyName,
    Power, RegistrationName, Role, ServiceName, Stage, StorageMode, TokenId, TpmUsage, UserName,
};
use hearth_pki::succession::Position;
use hearth_pki::{ClaimSecret, ClusterUnlockKey, PublicKey, RecoveryPublicKey, Validity};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) use self::admission::*;
pub(crate) use self::artifacts::*;
pub(crate) use self::audit::*;
pub(crate) use self::authority::*;
pub(crate) use self::documents::*;
pub(crate) use self::kubernetes::*;
pub(crate) use self::links::*;
pub(crate) use self::offline::*;
pub(crate) use self::remote::*;
pub(crate) use self::rollout::*;
pub(crate) use self::services::*;
pub(crate) use self::sso::*;
pub(crate) use self::tables::{Concern, Record, Table, encode, split_path};
use self::tables::{decode, tables};
pub(crate) use self::tpm::*;
pub(crate) use self::updates::*;

/// The highest format level that this release can serve.
pub const FORMAT_LEVEL: u32 = hearth_backup::FORMAT_LEVEL;

// Each kind: its table, its type and id, its place under /hearth/, and whom a change must wake.
tables! {
    format: FormatRecord [Only] at "format" concerns |_| Concern::NoOne;
    cluster: ClusterRecord [Only] at "cluster" concerns |_| Concern::Everyone;
    authority: AuthorityRecord [Only] at "authority" concerns |_| Concern::Everyone;
    successions: SuccessionRecord [Position] at "successions" concerns |_| Concern::Everyone;
    rotation: RotationRecord [Only] at "rotation" concerns |_| Concern::Everyone;
    owner: OwnerRecord [Only] at "owner" concerns |_| Concern::Everyone;
    members: MemberRecord [NodeId] at "members" concerns |_| Concern::Everyone;
    nodes: NodeRecord [NodeId] at "nodes" concerns |id| Concern::Node(*id);
    status: StatusRecord [NodeId] at "status" concerns |id| Concern::Node(*id);
    inventories: InventoryRecord [NodeId] at "inventories" concerns |_| Concern::NoOne;
    tombstones: TombstoneRecord [NodeId] at "tombstones" concerns |id| Concern::Node(*id);
    presence: PresenceRecord [PresenceId] at "presence" concerns |id| Concern::Node(id.node);
    evictions: EvictionRecord [NodeId] at "evictions" concerns |id| Concern::Node(*id);
    upkeep: UpkeepRecord [Only] at "upkeep" concerns |_| Concern::NoOne;
    tokens: TokenRecord [TokenId] at "tokens" concerns |_| Concern::NoOne;
    registrations: RegistrationRecord [RegistrationName] at "registrations" concerns |_| Concern::NoOne;
    hosts: HostRecord [NodeId] at "hosts" concerns |id| Concern::Node(*id);
    host_serial: HostSerialRecord [Only] at "host-serial" concerns |_| Concern::NoOne;
    users: UserRecord [UserName] at "users" concerns |_| Concern::Everyone;
    sso_users: SsoUserRecord [UserName] at "sso-users" concerns |_| Concern::Everyone;
    sso_subjects: SsoSubjectRecord [Digest] at "sso-subjects" concerns |_| Concern::NoOne;
    group_grants: GroupGrantsRecord [Only] at "group-grants" concerns |_| Concern::Everyone;
    audit: AuditRecord [AuditId] at "audit" concerns |id| Concern::Audit(*id);
    refusals: RefusalRecord [AuditId] at "refusals" concerns |id| Concern::Audit(*id);
    attestations: AttestationRecord [NodeId] at "attestations" concerns |id| Concern::Node(*id);
    trust: TrustRecord [TrustId] at "trust" concerns |_| Concern::Everyone;
    policies: PolicyRecord [PolicyName] at "policies" concerns |_| Concern::Everyone;
    permits: PermitRecord [NodeId] at "permits" concerns |id| Concern::Node(*id);
    locks: LockRecord [NodeId] at "locks" concerns |id| Concern::Node(*id);
    services: ServiceRecord [ServiceName] at "services" concerns |_| Concern::Everyone;
    service_history: ServiceHistoryRecord [ServiceName] at "service-history" concerns |_| Concern::NoOne;
    service_authority: ServiceAuthorityRecord [Only] at "service-authority" concerns |_| Concern::Everyone;
    offline: OfflineRecord [PolicyName] at "offline" concerns |_| Concern::Everyone;
    links: LinkRecord [PolicyName] at "links" concerns |_| Concern::Everyone;
    artifacts: ArtifactRecord [ArtifactName] at "artifacts" concerns |_| Concern::Everyone;
    updates: UpdateRecord [ArtifactName] at "updates" concerns |_| Concern::Everyone;
    kubernetes: KubernetesRecord [Only] at "kubernetes" concerns |_| Concern::Everyone;
    kubernetes_end: KubernetesEndRecord [Only] at "kubernetes-end" concerns |_| Concern::Everyone;
    kubernetes_nodes: KubernetesNodeRecord [NodeId] at "kubernetes-nodes" concerns |id| Concern::Node(*id);
    last_backup: LastBackupRecord [Only] at "last-backup" concerns |_| Concern::NoOne;
    remote_backup: RemoteBackupRecord [Only] at "remote-backup" concerns |_| Concern::NoOne;
    audit_cursor: AuditCursorRecord [Only] at "audit-cursor" concerns |_| Concern::NoOne;
    apply_lock: ApplyLockRecord [Only] at "apply-lock" concerns |_| Concern::NoOne;
    last_apply: LastApplyRecord [Only] at "last-apply" concerns |_| Concern::NoOne;
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FormatRecord {
    pub level: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ClusterRecord {
    pub id: ClusterId,
    /// Rises with each restore.
    pub epoch: u64,
    /// Rises with each change of members.
    pub roster_generation: u64,
    pub created: Timestamp,
    pub config: ClusterConfig,
    /// If this epoch began with a restore: the time of the data that was restored.
    #[serde(default)]
    pub restored: Option<Timestamp>,
    /// And the epoch of that data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_epoch: Option<u64>,
}

impl ClusterRecord {
    pub fn roster_version(&self) -> hearth_model::RosterVersion {
        hearth_model::RosterVersion { epoch: self.epoch, generation: self.roster_generation }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OwnerRecord {
    pub key: PublicKey,
    /// The owner's certificates are good only if they carry this.
    pub generation: u64,
    pub claim_secret: ClaimSecret,
    pub recovery_key: RecoveryPublicKey,
    /// When the owner key was last replaced.
    #[serde(default)]
    pub rotated: Option<Timestamp>,
}

/// What the cluster has decided about a node.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    pub name: NodeName,
    pub state: NodeState,
    pub suspended: bool,
    pub join_key: PublicKey,
    pub node_key: PublicKey,
    /// There exactly while the node is up.
    pub cluster_unlock_key: Option<ClusterUnlockKey>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub unlock_key_version: UnlockKeyVersion,
    /// The latest first: its earlier keys, for a disk that is put back, and those that a restore has worked out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_unlock_keys: Vec<ClusterUnlockKey>,
    pub labels: Labels,
    /// The keys of the labels that no token or user has granted.
    pub claimed_labels: BTreeSet<String>,
    /// They take effect once the node is up.
    pub roles: BTreeSet<Role>,
    pub tpm_usage: TpmUsage,
    pub storage: StorageMode,
    /// The token that it spent a use of.
    pub token: Option<TokenId>,
    #[serde(default)]
    pub registration: Option<RegistrationName>,
    pub registered: Timestamp,
    /// The dates of its latest certificate, from which that certificate can be made again.
    pub certificate: Option<Validity>,
    /// The first roster generation that did not have it, if it was ever a member.
    #[serde(default)]
    pub left_roster: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub power: Option<PowerOrder>,
}

impl NodeRecord {
    /// The labels that a token, a Host or a user has given it.
    pub fn granted_labels(&self) -> Cow<'_, Labels> {
        let mut granted = Cow::Borrowed(&self.labels);
        self.claimed_labels.iter().for_each(|key| granted.to_mut().remove(key));
        granted
    }

    /// The id of its unlock key, if that is no longer its first.
    pub fn replaced_key_id(&self) -> Option<[u8; 8]> {
        let key = self.cluster_unlock_key.as_ref();
        key.filter(|_| !is_default(&self.unlock_key_version)).map(|key| key.0.id())
    }
}

/// It is for one run of the daemon, so a node that has obeyed it never does so again.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct PowerOrder {
    pub action: Power,
    pub instance: u64,
}

/// What a node has said of itself.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StatusRecord {
    pub address: Address,
    pub version: Option<String>,
    pub reason: Option<String>,
    /// When it last came or went; a heartbeat writes nothing.
    pub last_seen: Timestamp,
    /// Whom its recovery envelope is for.
    #[serde(default)]
    pub recovery_key: Option<RecoveryPublicKey>,
    /// The run of the daemon that has said this.
    #[serde(default)]
    pub instance: u64,
    #[serde(default)]
    pub sealed_pcrs: PcrValues,
    /// The permit to reseal that it has on disk, or 0.
    #[serde(default)]
    pub permit: u64,
    /// Whether Hearth is its operating system.
    #[serde(default)]
    pub image: bool,
    #[serde(default)]
    pub secure_boot: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub software: Option<SoftwareReport>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub services: BTreeMap<ServiceName, ServiceReport>,
    /// Worked out by the curator. Unlike `services`, it outlasts a restart of the node.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub taken: BTreeMap<ServiceName, Taken>,
    /// The whole artifacts on its disk.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub artifacts: BTreeSet<Digest>,
    /// Why it cannot fetch others.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub artifact_errors: BTreeMap<Digest, String>,
    /// Which keys of a service it knows. It is 0 also if its curator runs release 0.1.0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub service_level: u32,
    /// Of the offline grant that it has on disk, or 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub offline_version: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<KubernetesReport>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trust: Option<TrustReport>,
}

/// What a node has said of its machine. It is apart from the status, which is written at each connection.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct InventoryRecord {
    /// The message `Inventory`, encoded.
    encoded: hearth_pki::Bytes,
}

impl InventoryRecord {
    pub fn new(inventory: hearth_proto::v1::Inventory) -> Self {
        Self { encoded: hearth_pki::Bytes(prost::Message::encode_to_vec(&inventory.bounded())) }
    }

    pub fn decode(&self) -> Option<hearth_proto::v1::Inventory> {
        prost::Message::decode(self.encoded.0.as_slice()).ok()
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl StatusRecord {
    /// The ids of the revisions that fail on the node, and of an update from which it has fallen back.
    pub fn failures(&self) -> impl Iterator<Item = u64> {
        let services = self.services.values().filter(|one| one.state == ServiceState::Failing);
        let update = self.software.as_ref().and_then(|software| software.update.as_ref());
        let update = update.filter(|update| update.state == UpdateState::FellBack);
        services.map(|one| one.revision_id).chain(update.map(|update| update.id))
    }

    /// Of a node that has yet to report.
    pub fn new(address: Address, now: Timestamp) -> Self {
        Self {
            address,
            version: None,
            reason: None,
            last_seen: now,
            recovery_key: None,
            instance: 0,
            sealed_pcrs: PcrValues::default(),
            permit: 0,
            image: false,
            secure_boot: false,
            software: None,
            services: BTreeMap::new(),
            taken: BTreeMap::new(),
            artifacts: BTreeSet::new(),
            artifact_errors: BTreeMap::new(),
            service_level: 0,
            offline_version: 0,
            kubernetes: None,
            trust: None,
        }
    }
}

/// A node that is in the roster, as against one that only has the role. The defaults are those of a
/// cluster's first node.
#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct MemberRecord {
    /// The roster generation that it has on disk.
    pub roster_confirmed: u64,
    /// The highest format level that its release can serve.
    pub format_level: u32,
    pub stage: Stage,
    /// The roster generation in which it came in.
    pub since: u64,
    /// It has lost its data, and asks to be removed and added again.
    pub rejoin: bool,
    /// It is to be decommissioned as soon as it is out of etcd.
    pub decommission: bool,
}

impl Default for MemberRecord {
    fn default() -> Self {
        Self {
            roster_confirmed: 1,
            format_level: FORMAT_LEVEL,
            stage: Stage::Voter,
            since: 1,
            rejoin: false,
            decommission: false,
        }
    }
}

/// A node that has the role has failed to become a voter. Others get their turn before its next try.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct EvictionRecord {
    pub count: u32,
    pub time: Timestamp,
    pub cause: String,
}

/// The one member that may defragment now. It is held by a lease.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct UpkeepRecord {
    pub member: NodeId,
}

/// The last backup that a user has taken off the cluster.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LastBackupRecord {
    pub taken: Timestamp,
}

/// What is left of a deleted node, so that its join key stays refused.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TombstoneRecord {
    pub name: NodeName,
    pub deleted: Timestamp,
}

/// A node is connected to a curator. It is held by that curator's lease.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct PresenceRecord {
    /// Each run of a daemon that is connected as this node, with its address if it is a clone.
    #[serde(default)]
    pub instances: BTreeMap<u64, Option<Address>>,
}

/// `NODE/CURATOR`. A curator is always present to itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PresenceId {
    pub node: NodeId,
    pub curator: NodeId,
}

impl fmt::Display for PresenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.node, self.curator)
    }
}

impl FromStr for PresenceId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (node, curator) = text.split_once('/').unwrap_or((text, ""));
        Ok(Self { node: node.parse()?, curator: curator.parse()? })
    }
}

/// The id of a record of which there is one. It is empty.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Only;

impl fmt::Display for Only {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}

impl FromStr for Only {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.is_empty() { Ok(Self) } else { Err(Invalid::new("this kind of record has no id")) }
    }
}
