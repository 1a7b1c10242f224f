//! An offline policy's record.

use std::time::Duration;

use hearth_model::Selector;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct OfflineRecord {
    pub selector: Selector,
    /// Since a node last heard a curator.
    pub limit: Duration,
    pub alone: bool,
}
