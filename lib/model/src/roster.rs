//! The version of the list of members. A client uses it to detect a curator whose disk is an old copy.

use serde::{Deserialize, Serialize};

/// How far a cluster's list of members has come. Of two, the higher is the later.
///
/// A disk that is put back can make a quorum only of an earlier list, so this is what gives it away. A
/// revision would not do: such a disk goes on counting its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RosterVersion {
    pub epoch: u64,
    pub generation: u64,
}

impl RosterVersion {
    /// Whether this is the default, which is before every roster.
    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }
}
