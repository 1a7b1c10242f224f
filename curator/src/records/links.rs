//! A link policy's record.

use hearth_model::{LinkLimits, Selector};
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct LinkRecord {
    pub selector: Selector,
    pub limits: LinkLimits,
}
