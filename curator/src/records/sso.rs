//! Single sign-on: the people who have logged in through the provider, and what their groups are granted.

use std::collections::{BTreeMap, BTreeSet};

use hearth_model::oidc::GroupName;
use hearth_model::{Rights, UserName};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Author;

/// Every grant. It is one record, so that one read makes a transaction depend on all of them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct GroupGrantsRecord {
    pub grants: BTreeMap<GroupName, GroupGrant>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GroupGrant {
    #[serde(flatten)]
    pub rights: Rights,
    pub granted: Timestamp,
    pub made_by: Author,
}

/// A person, under the name of their first login. It has no rights: those follow from the grants.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SsoUserRecord {
    pub issuer: String,
    pub subject: String,
    pub membership: GroupMembership,
    /// When the provider issued the token that last changed `membership`.
    pub membership_issued: Timestamp,
    /// The person's certificates are good only if they carry this. It rises with each change of `membership`, so a
    /// certificate never has more groups than the token that it was given for.
    pub certificate_generation: u64,
    /// Of the credentials that the person makes. It rises when they are readmitted.
    pub generation: u64,
    /// Their first login, or when they were readmitted.
    pub admitted: Timestamp,
    pub revoked: Option<Timestamp>,
    /// As for an invited user.
    pub kept_generation: Option<u64>,
}

/// A person's groups, and the settings by which they were read.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct GroupMembership {
    pub client_id: String,
    pub claim: String,
    pub groups: BTreeSet<GroupName>,
}

/// Gives each issuer and subject one name, so that a new name at the provider does not escape a revocation.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SsoSubjectRecord {
    pub name: UserName,
}
