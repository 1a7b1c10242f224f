//! Where a node fetches an artifact from, so that a site's uplink carries one copy.
//!
//! The site's nodes that need the artifact form a tree. Each fetches from its parent while the parent is still
//! fetching, and only the root asks a member. A parent always comes earlier in one fixed order. So no nodes wait for
//! each other in a circle, even if they have given up different neighbours.

use std::collections::BTreeSet;

use hearth_model::artifact::Digest;
use hearth_model::{Health, NodeId};

use super::artifacts::{holds, is_assigned, is_member};
use crate::records::*;
use crate::store::State;

const CHILDREN: usize = 3;
/// How many others a root asks for what they have so far. One of them may have been the root before it came.
const EARLIER_ROOTS: usize = 2;
const MAX_HOLDERS: usize = 8;

#[derive(Debug, PartialEq)]
pub(crate) struct Neighbour {
    pub id: NodeId,
    /// Whether to wait for the chunks that it lacks so far.
    pub is_upstream: bool,
}

/// A label that the node gave itself counts, since a neighbour is trusted for nothing.
pub(crate) fn site_of(state: &State, id: NodeId) -> Option<&str> {
    let label = &state.get::<ClusterRecord>(&Only)?.config.site_label;
    state.get::<NodeRecord>(&id)?.labels.get(label)
}

/// The node to try next. `random` spreads the load over the nodes that have the whole artifact.
pub(crate) fn neighbour(
    state: &State,
    id: NodeId,
    digest: &Digest,
    avoid: &BTreeSet<NodeId>,
    random: usize,
) -> Option<Neighbour> {
    let others = healthy_others(state, id, state.nodes_at(site_of(state, id)?));
    let (holders, mut fetching): (Vec<_>, Vec<_>) =
        others.partition(|other| holds(state, *other, digest));
    let holders: Vec<_> = holders.into_iter().filter(|other| !avoid.contains(other)).collect();
    if !holders.is_empty() {
        return Some(Neighbour { id: holders[random % holders.len()], is_upstream: false });
    }
    // A push waits for the members, so a member waits for no one.
    if is_member(state, id) {
        return None;
    }
    fetching.retain(|other| is_assigned(state, *other, digest));
    let rank = |node: NodeId| (!is_member(state, node), node);
    fetching.sort_by_key(|other| rank(*other));
    let (earlier, later) =
        fetching.split_at(fetching.partition_point(|other| rank(*other) < rank(id)));
    choose(earlier, later, avoid)
}

/// Workers anywhere that have the artifact, from which members can get it back.
pub(crate) fn holders(state: &State, id: NodeId, digest: &Digest, random: usize) -> Vec<NodeId> {
    let others = healthy_others(state, id, state.all()).filter(|other| !is_member(state, *other));
    let mut holders: Vec<_> = others.filter(|other| holds(state, *other, digest)).collect();
    let first = random % holders.len().max(1);
    holders.rotate_left(first);
    holders.truncate(MAX_HOLDERS);
    holders
}

fn choose(earlier: &[NodeId], later: &[NodeId], avoid: &BTreeSet<NodeId>) -> Option<Neighbour> {
    let earlier: Vec<_> = earlier.iter().filter(|other| !avoid.contains(other)).collect();
    if let Some(last) = earlier.len().checked_sub(1) {
        return Some(Neighbour { id: *earlier[last / CHILDREN], is_upstream: true });
    }
    let other = later.iter().take(EARLIER_ROOTS).find(|other| !avoid.contains(other))?;
    Some(Neighbour { id: *other, is_upstream: false })
}

fn healthy_others<'a>(
    state: &State,
    id: NodeId,
    nodes: impl Iterator<Item = (&'a NodeId, &'a NodeRecord)>,
) -> impl Iterator<Item = NodeId> {
    nodes
        .filter(move |(other, node)| {
            **other != id && state.health(**other, node) == Health::Healthy
        })
        .map(|(other, _)| *other)
}

#[cfg(test)]
mod tests {
    use hearth_pki::PrivateKey;

    use super::*;

    #[test]
    fn a_site_has_one_root_also_after_it_has_given_one_up() {
        let mut site: Vec<_> = (0..10).map(|_| PrivateKey::generate().public().node_id()).collect();
        site.sort();
        let parents = |avoid: BTreeSet<NodeId>| -> Vec<_> {
            let parent = |at: usize| {
                choose(&site[..at], &site[at + 1..], &avoid).filter(|one| one.is_upstream)
            };
            let place = |parent: Neighbour| site.iter().position(|id| *id == parent.id).unwrap();
            (avoid.len()..site.len()).map(|at| parent(at).map(place)).collect()
        };
        let whole = parents(BTreeSet::new());
        assert_eq!(whole[0], None);
        assert_eq!(whole[1..], [0, 0, 0, 1, 1, 1, 2, 2, 2].map(Some));
        let healed = parents([site[0]].into());
        assert_eq!(healed[0], None);
        assert_eq!(healed[1..], [1, 1, 1, 2, 2, 2, 3, 3].map(Some));
    }
}
