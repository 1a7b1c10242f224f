//! The entries of the audit log.

use std::fmt;
use std::str::FromStr;

use hearth_model::Invalid;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// One change, in the audit log.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AuditRecord {
    pub actor: String,
    pub address: Option<std::net::IpAddr>,
    pub action: String,
    pub target: String,
    pub target_name: Option<String>,
    pub detail: String,
    /// It is of a check that has failed.
    #[serde(default)]
    pub failed: bool,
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
