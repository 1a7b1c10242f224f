//! Why a call or a command failed: a stable code for programs, and a message for people.

use crate::Invalid;
use crate::text::named_enum;

named_enum! {
    /// Why something was refused, for programs. It is the `code` of a JSON error.
    Reason, "a reason" {
        InvalidInput = "invalid-input",
        NotFound = "not-found",
        Ambiguous = "ambiguous",
        /// The thing is not in a state that allows this.
        Conflict = "conflict",
        /// The method is not for this kind of caller.
        NotAllowed = "not-allowed",
        CertificateExpired = "certificate-expired",
        /// The cluster has no record of this key. Never a reason to destroy anything.
        UnknownKey = "unknown-key",
        Suspended = "suspended",
        Decommissioned = "decommissioned",
        /// The user, or this certificate of theirs, has been revoked.
        Revoked = "revoked",
        TokenInvalid = "token-invalid",
        TokenExpired = "token-expired",
        TokenSpent = "token-spent",
        TokenRevoked = "token-revoked",
        PolicyForbids = "policy-forbids",
        AttestationFailed = "attestation-failed",
        /// The change would keep nodes from getting their unlock keys. It can be forced.
        WouldLockOut = "would-lock-out",
        /// The other end did not prove that it is a curator of the expected cluster.
        Untrusted = "untrusted",
        ClockSkew = "clock-skew",
        /// One of the cluster's limits stands in the way, and the message names it.
        LimitReached = "limit-reached",
        /// Nothing is known to be wrong with the request; another try may work.
        Unavailable = "unavailable",
        TimedOut = "timed-out",
        Failed = "failed",
    }
}

/// A "no", with a reason for programs and a message for people.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
}

impl Refusal {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    /// Whether the other end has given no verdict, so that another try may work.
    pub fn is_unanswered(&self) -> bool {
        matches!(self.reason, Reason::Unavailable | Reason::TimedOut)
    }
}

impl From<Invalid> for Refusal {
    fn from(invalid: Invalid) -> Self {
        Self::new(Reason::InvalidInput, invalid.to_string())
    }
}
