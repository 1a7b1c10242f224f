//! Who holds a node's unlock key for a time with no curator: its fellow members, and its offline neighbours.

use hearth_model::NodeId;

use super::peers::{offline_site, offline_version};
use crate::records::{NodeRecord, StatusRecord};
use crate::rules::{offline, unlock_keys};
use crate::store::State;

/// The holders that may still have only an earlier key. The node itself can be one.
pub(crate) fn behind(state: &State, id: NodeId) -> Vec<NodeId> {
    let mut behind = unlock_keys::members_behind(state, id);
    let Some(node) =
        state.get::<NodeRecord>(&id).filter(|node| offline::grant(state, id, node).is_some())
    else {
        return behind;
    };
    let own = offline::site(state, node);
    let site = offline_site(state, own);
    let is_behind = |holder: &NodeId| {
        let wanted = offline_version(state, *holder, &offline::neighbours(&site, *holder));
        state.get::<StatusRecord>(holder).is_none_or(|status| status.offline_version != wanted)
    };
    behind.extend(offline::neighbours(&site, id).into_iter().chain([id]).filter(is_behind));
    behind
}
