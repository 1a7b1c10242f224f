//! The credentials that let nodes and people in.

use std::collections::BTreeSet;
use std::time::Duration;

use hearth_model::{AdmissionPolicy, NodeName, PodCidr, Rights, UserName};
use hearth_pki::{PrivateKey, PublicKey, TokenHash};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The user who has made a credential, or has been shown its secret. A curator of an earlier release
/// records none, and drops it from a record that it rewrites.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Author {
    pub user: UserName,
    /// The user's at that time, since a name that is revoked can be invited again. The owner's is 0.
    pub generation: u64,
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub made_by: Option<Author>,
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
    /// How many rotations of the CA had begun when its key was made.
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub key_rotation: u64,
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
    /// Those who have been given a JWT of the present key.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub shown_to: BTreeSet<Author>,
}

/// One join key that needs no token. Its id is the node id of that key.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HostRecord {
    pub name: NodeName,
    pub join_key: PublicKey,
    pub policy: AdmissionPolicy,
    pub pod_cidrs: BTreeSet<PodCidr>,
    /// Whoever last changed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub made_by: Option<Author>,
}

/// Rises whenever a Host is applied, so that two at once cannot take the same name or range.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HostSerialRecord {
    pub serial: u64,
}

/// A named user. The record outlives a revocation, so that the generation never goes back.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct UserRecord {
    #[serde(flatten)]
    pub rights: Rights,
    /// The user's certificates are good only if they carry this.
    pub generation: u64,
    pub invitation: TokenHash,
    /// The latest first. They serve only to tell a holder that theirs was revoked.
    pub earlier_invitations: Vec<TokenHash>,
    pub invited: Timestamp,
    pub invited_by: UserName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inviter_generation: Option<u64>,
    pub invitation_expires: Timestamp,
    /// The key that the invitation was spent on.
    pub key: Option<PublicKey>,
    /// Those of the user's other computers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_keys: Vec<PublicKey>,
    /// Whoever has invited the latest of those. That invitation ends when they are revoked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub computer_inviter: Option<Author>,
    /// Those who have since changed the user's rights, or invited another computer.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub changed_by: BTreeSet<Author>,
    /// Those that were revoked. No invitation is ever spent on one.
    #[serde(default)]
    pub earlier_keys: Vec<PublicKey>,
    /// If it is to be shorter than the cluster's.
    pub certificate_seconds: Option<u64>,
    pub revoked: Option<Timestamp>,
    /// An admin has chosen to keep the credentials that the user made up to this generation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_generation: Option<u64>,
}

impl UserRecord {
    /// All that have logged in since the user was last revoked.
    pub fn keys(&self) -> impl Iterator<Item = PublicKey> {
        self.other_keys.iter().copied().chain(self.key)
    }

    pub fn has_key(&self, key: &PublicKey) -> bool {
        self.keys().any(|own| own == *key)
    }

    pub fn has_logged_in(&self) -> bool {
        self.keys().next().is_some()
    }

    pub fn certificate_lifetime(&self) -> Option<Duration> {
        self.certificate_seconds.map(Duration::from_secs)
    }
}
