//! What the store holds. `docs/formats.md` describes it, and `golden/` pins it.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use hearth_model::{
    Address, AdmissionPolicy, ClusterConfig, ClusterId, Invalid, Labels, NodeId, NodeName,
    NodeState, PodCidr, RegistrationName, Role, Stage, StorageMode, TokenId, TpmUsage, UserName,
    UserRole,
};
use hearth_pki::{
    Authority, CaBundle, ClaimSecret, ClusterUnlockKey, PrivateKey, PublicKey, RecoveryPublicKey,
    TokenHash, Validity,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The highest format level that this release can serve.
pub const FORMAT_LEVEL: u32 = 1;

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
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AuthorityRecord {
    pub signer: Authority,
    /// Starts with the signer's certificate.
    pub bundle: CaBundle,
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

/// What is left of a deleted node, so that its join key stays refused.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TombstoneRecord {
    pub name: NodeName,
    pub deleted: Timestamp,
}

/// A token, or its tombstone once it has ended.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TokenRecord {
    pub hash: TokenHash,
    pub description: String,
    pub policy: AdmissionPolicy,
    /// Not counted for an unlimited token.
    pub used: u32,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
    /// Expiry is not written here: it follows from the time.
    pub ended: Option<TokenEnd>,
    /// Whether `ctl token refresh` has moved on from it.
    #[serde(default)]
    pub replaced: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct TokenEnd {
    pub cause: EndCause,
    pub time: Timestamp,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum EndCause {
    Expired,
    Spent,
    Revoked,
}

/// A registration, or what is left of a deleted one. Its JWT is signed afresh from these fields.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RegistrationRecord {
    /// `None` once it is deleted.
    pub key: Option<PrivateKey>,
    /// The latest first. They serve only to tell a JWT's holder that it was revoked.
    pub earlier_keys: Vec<PublicKey>,
    pub uri: String,
    pub description: String,
    pub policy: AdmissionPolicy,
    /// Not counted if its uses are unlimited.
    pub used: u32,
    pub created: Timestamp,
    /// These three are of the latest JWT.
    pub serial: u64,
    pub issued: Timestamp,
    pub expires: Option<Timestamp>,
}

/// One join key that needs no token. Its id is the node id of that key.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HostRecord {
    pub name: NodeName,
    pub join_key: PublicKey,
    pub policy: AdmissionPolicy,
    pub pod_cidrs: BTreeSet<PodCidr>,
}

/// Rises whenever a Host is applied, so that two at once cannot take the same name or range.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HostSerialRecord {
    pub serial: u64,
}

/// A named user. The record outlives a revocation, so that the generation never goes back.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct UserRecord {
    pub role: UserRole,
    /// The user's certificates are good only if they carry this.
    pub generation: u64,
    pub invitation: TokenHash,
    /// The latest first. They serve only to tell a holder that theirs was revoked.
    pub earlier_invitations: Vec<TokenHash>,
    pub invited: Timestamp,
    pub invited_by: UserName,
    pub invitation_expires: Timestamp,
    /// The key that the invitation was spent on.
    pub key: Option<PublicKey>,
    /// Those that were revoked. No invitation is ever spent on one.
    #[serde(default)]
    pub earlier_keys: Vec<PublicKey>,
    /// If it is to be shorter than the cluster's.
    pub certificate_seconds: Option<u64>,
    pub revoked: Option<Timestamp>,
}

impl UserRecord {
    pub fn certificate_lifetime(&self) -> Option<Duration> {
        self.certificate_seconds.map(Duration::from_secs)
    }
}

/// One change, in the audit log.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AuditRecord {
    pub actor: String,
    pub address: Option<std::net::IpAddr>,
    pub action: String,
    pub target: String,
    pub target_name: Option<String>,
    pub detail: String,
}

/// One refusal. They are kept apart from changes, so that no flood of them pushes a change out.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct RefusalRecord(pub AuditRecord);

/// `NANOSECONDS-RANDOM`, which sorts by time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AuditId {
    pub time: Timestamp,
    pub salt: u32,
}

impl fmt::Display for AuditId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:020}-{:08x}", self.time.as_nanosecond(), self.salt)
    }
}

impl FromStr for AuditId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let id = text.rsplit_once('-').and_then(|(time, salt)| {
            let time = Timestamp::from_nanosecond(time.parse().ok()?).ok()?;
            Some(Self { time, salt: u32::from_str_radix(salt, 16).ok()? })
        });
        id.ok_or_else(|| Invalid::new("it is not the id of an audit entry"))
    }
}

/// A node is connected to a curator. It is held by that curator's lease.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PresenceRecord {}

/// `NODE/CURATOR`. A curator is always present to itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Attendance {
    pub node: NodeId,
    pub curator: NodeId,
}

impl fmt::Display for Attendance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.node, self.curator)
    }
}

impl FromStr for Attendance {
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
