//! What keeps two applications of documents apart.

use hearth_model::UserName;
use serde::{Deserialize, Serialize};

/// The one application that is under way. It is held by a lease.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ApplyLockRecord {
    pub request_id: u64,
    pub user: UserName,
}

/// The last that has begun to make changes. A plan is good only while this stays as it was.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LastApplyRecord {
    pub request_id: u64,
    pub is_finished: bool,
}
