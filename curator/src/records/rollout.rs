//! The progress of a rollout, as any kind of record stores it. `rules::rollout` advances it.

use hearth_model::NodeId;
use serde::{Deserialize, Serialize};

/// How far a revision has got. It goes through the nodes in the order of their ids, so one id says it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Reach {
    NoOne,
    /// Only the canaries, up to this one. They all come before any other node.
    Canaries(NodeId),
    UpTo(NodeId),
    Everyone,
}
