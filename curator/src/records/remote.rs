//! How far backups and the audit log have been sent out of the cluster.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The last attempt to send a backup to `backup_url`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RemoteBackupRecord {
    pub url: String,
    /// A hash of the keys and the CA at the last upload, so that new ones are tried at once.
    pub settings: u64,
    /// When the last backup that has arrived there was taken.
    pub taken: Option<Timestamp>,
    pub problem: Option<String>,
}

/// `log_url` has every entry that was written up to this revision.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AuditCursorRecord {
    pub epoch: u64,
    pub revision: i64,
}
