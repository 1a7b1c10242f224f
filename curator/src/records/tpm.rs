//! What the cluster knows of nodes' TPMs, and what it accepts.

use std::fmt;
use std::str::FromStr;

use hearth_attest::{BootChanges, EkHash, PcrValues};
use hearth_model::artifact::{ArtifactName, SystemHashes};
use hearth_model::{AdmissionPolicy, Invalid, NodeId, PolicyName, Selector, serde_as_text};
use hearth_pki::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Author;

/// What a node's checks have shown. A check with the same result as the last writes nothing.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct AttestationRecord {
    pub hardware: Option<Hardware>,
    /// From the last quote that was verified, even if the values were refused.
    pub pcrs: Option<PcrValues>,
    pub pcrs_since: Option<Timestamp>,
    /// Why the last check did not verify, if it did not.
    pub unverified: Option<String>,
    /// Why the last check failed, for that or any other reason.
    pub failure: Option<String>,
    /// The systems that updates have given the node, the latest to boot first. Each passes the policy that it has
    /// passed while its update stood.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub updated: Vec<(PolicyName, SystemHashes)>,
    /// How `pcrs` differ from the values before them or, for a locked node, from its seal.
    #[serde(default, skip_serializing_if = "BootChanges::is_empty")]
    pub changes: BootChanges,
}

/// A TPM whose two keys have been proved to be in it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Hardware {
    pub ek_hash: EkHash,
    pub ek_kind: String,
    pub ek_issuer: Option<String>,
    /// A `TPMT_PUBLIC`.
    pub attestation_key: Bytes,
    /// Whether the trust list vouched for it, or was empty. No later change of the list undoes that.
    pub is_accepted: bool,
    pub trusted_by: Option<TrustId>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TrustRecord {
    pub added: Timestamp,
    pub subject: Trusted,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub made_by: Option<Author>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Trusted {
    Ca {
        certificate: Bytes,
        name: String,
    },
    /// With a policy it needs no token, until it has admitted one node.
    Ek {
        hash: EkHash,
        policy: Option<AdmissionPolicy>,
        admitted: Option<NodeId>,
    },
}

/// `ca-` or `ek-`, and 16 hex digits of a hash.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TrustId(String);

impl TrustId {
    pub fn of_ca(der: &[u8]) -> Self {
        Self(hearth_attest::ca_trust_id(der))
    }

    pub fn of_ek(hash: EkHash) -> Self {
        Self(hash.trust_id())
    }
}

impl FromStr for TrustId {
    type Err = Invalid;

    /// Takes an id, or an EK's hash.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().split_once('-') {
            Some(("ca" | "ek", hex))
                if hex.len() == 16 && hex.bytes().all(|c| c.is_ascii_hexdigit()) =>
            {
                Ok(Self(text.trim().to_ascii_lowercase()))
            }
            _ => text.parse().map(Self::of_ek).map_err(|_| {
                Invalid::new("give an id from `ctl attestation trust list`, or an EK's hash")
            }),
        }
    }
}

impl fmt::Display for TrustId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(TrustId);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct PolicyRecord {
    pub selector: Selector,
    pub pcrs: PcrValues,
    /// The image that PCRs 4 and 11 are from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact: Option<(ArtifactName, SystemHashes)>,
}

/// A node may come up once under changed PCRs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PermitRecord {
    pub id: u64,
    pub expires: Timestamp,
}

/// A locked node is connected to a curator. It is held by that curator's lease.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LockRecord {
    /// Random for each stream.
    pub stream: u64,
    pub lease: i64,
    pub envelope: Bytes,
    pub sealed_pcrs: PcrValues,
    /// On its way to the node: a credential's blob and seed, and the ciphertext.
    pub parcel: Option<[Bytes; 3]>,
}
