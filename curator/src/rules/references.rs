//! Which node a user means by an id, a name or a prefix of an id.
//!
//! A node chooses its own name, so a name must never take the place of another node's id.

use std::collections::{HashMap, HashSet};

use hearth_model::{NodeId, NodeState, Reason, Refusal, Selector, printable};

use super::scope;
use crate::records::{HostRecord, NodeRecord, TombstoneRecord};
use crate::store::State;

/// Of those that have the name, and as many again of those that have the prefix.
/// A shorter name, such as `db`, starts some node's id by chance in any large cluster, and so wins.
const SHORTEST_RIVAL_PREFIX: usize = 5;
const CANDIDATES_LISTED: usize = 10;

type Candidate<'a> = (&'a NodeId, &'a NodeRecord);

/// A node outside the caller's `scope` is as one that does not exist.
pub(crate) fn resolve(state: &State, scope: &Selector, reference: &str) -> Result<NodeId, Refusal> {
    Resolver::new(state, scope, [reference]).resolve(reference)
}

/// Resolves many references with one pass over the nodes.
struct Resolver<'a> {
    state: &'a State,
    scope: &'a Selector,
    /// For each reference that is not an id, the nodes that have it as their name.
    named: HashMap<&'a str, Vec<Candidate<'a>>>,
}

impl<'a> Resolver<'a> {
    fn new(
        state: &'a State,
        scope: &'a Selector,
        references: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let names = references.into_iter().filter(|text| known_id(state, text).is_none());
        let mut named: HashMap<_, Vec<_>> = names.map(|name| (name, Vec::new())).collect();
        if !named.is_empty() {
            for (id, node) in state.all::<NodeRecord>().filter(|(_, node)| scope::has(scope, node))
            {
                if let Some(namesakes) = named.get_mut(node.name.as_str()) {
                    namesakes.push((id, node));
                }
            }
        }
        Self { state, scope, named }
    }

    /// `reference` is one of those that the resolver was made with.
    fn resolve(&self, reference: &str) -> Result<NodeId, Refusal> {
        if reference.is_empty() {
            return Err(Refusal::new(Reason::InvalidInput, "a node's id or name cannot be empty"));
        }
        let mut named = self.named.get(reference).cloned().unwrap_or_default();
        let is_live = |(_, node): &Candidate| node.state != NodeState::Decommissioned;
        if named.iter().any(is_live) {
            named.retain(is_live);
        }
        let is_short_name = !named.is_empty() && reference.len() < SHORTEST_RIVAL_PREFIX;
        let prefixed: Vec<_> = with_prefix(self.state, reference)
            .take_while(|_| !is_short_name)
            .filter(|(_, node)| scope::has(self.scope, node))
            .filter(|(id, _)| named.binary_search_by_key(id, |(other, _)| *other).is_err())
            .collect();
        let reference = printable(reference);
        match (named.as_slice(), prefixed.as_slice()) {
            ([(id, _)], []) | ([], [(id, _)]) => Ok(**id),
            ([], []) => Err(Refusal::new(
                Reason::NotFound,
                format!("there is no node {reference}; see `ctl node list`"),
            )),
            _ => {
                let listed = [&named, &prefixed]
                    .into_iter()
                    .flat_map(|found| found.iter().take(CANDIDATES_LISTED))
                    .map(|(id, node)| format!("{id} ({}, {})", node.name, node.state));
                let message = format!(
                    "{reference} could be any of {} nodes; give the id of one: {}",
                    named.len() + prefixed.len(),
                    listed.collect::<Vec<_>>().join(", ")
                );
                Err(Refusal::new(Reason::Ambiguous, message))
            }
        }
    }
}

/// The nodes that these references stand for, each once. `otherwise` may answer for one that is not found.
pub(crate) fn resolve_all(
    state: &State,
    scope: &Selector,
    references: &[String],
    otherwise: impl Fn(&str) -> Option<NodeId>,
) -> Result<Vec<NodeId>, Refusal> {
    let mut seen = HashSet::new();
    let distinct: Vec<_> =
        references.iter().map(String::as_str).filter(|text| seen.insert(*text)).collect();
    let resolver = Resolver::new(state, scope, distinct.iter().copied());
    let resolve = |text| {
        resolver
            .resolve(text)
            .or_else(|refusal| otherwise(text).filter(|_| scope.is_empty()).ok_or(refusal))
    };
    let mut ids = distinct.iter().copied().map(resolve).collect::<Result<Vec<_>, _>>()?;
    let mut seen = HashSet::new();
    ids.retain(|id| seen.insert(*id));
    Ok(ids)
}

/// Users are also shown the ids of nodes that are deleted, and of Hosts that have yet to register.
fn known_id(state: &State, reference: &str) -> Option<NodeId> {
    reference.parse().ok().filter(|id| {
        state.get::<NodeRecord>(id).is_some()
            || state.get::<TombstoneRecord>(id).is_some()
            || state.get::<HostRecord>(id).is_some()
    })
}

fn with_prefix<'a>(state: &'a State, prefix: &'a str) -> impl Iterator<Item = Candidate<'a>> {
    // An id has 26 characters, and '2' is the lowest that it can have.
    let lowest = format!("{prefix:2<26}").parse::<NodeId>().ok();
    (lowest.into_iter().flat_map(|lowest| state.table::<NodeRecord>().range(lowest..)))
        .map(|(id, (_, node))| (id, node))
        .take_while(move |(id, _)| id.as_str().starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::nodes;
    use crate::rules::tests::apply;

    const ONE: &str = "abcdefgh222222222222222222";
    const TWO: &str = "abzzzzzzzzzzzzzzzzzzzzzzzz";

    fn cluster(nodes: &[(&str, &str, NodeState)]) -> State {
        let golden = crate::store::golden().0;
        let (model, mut state) = (golden.all::<NodeRecord>().next().unwrap().1, State::default());
        for (id, name, node_state) in nodes {
            let node =
                NodeRecord { name: name.parse().unwrap(), state: *node_state, ..model.clone() };
            apply(&mut state, |txn| Ok(txn.put(&id.parse().unwrap(), &node))).unwrap();
        }
        state
    }

    fn found(state: &State, reference: &str) -> Result<String, Reason> {
        resolve(state, &Selector::default(), reference)
            .map(|id| id.to_string())
            .map_err(|refusal| refusal.reason)
    }

    #[test]
    fn a_name_that_starts_another_nodes_id_is_ambiguous_and_both_are_listed() {
        use NodeState::{Decommissioned, Up};
        for (one, two) in [(Up, Up), (Decommissioned, Up), (Up, Decommissioned)] {
            let state = cluster(&[(ONE, "db", one), (TWO, "abcdefgh", two)]);
            let refusal = resolve(&state, &Selector::default(), "abcdefgh").unwrap_err();
            assert_eq!(refusal.reason, Reason::Ambiguous);
            assert!(refusal.message.contains(ONE) && refusal.message.contains(TWO), "{refusal}");
            assert_eq!(found(&state, "ab"), Err(Reason::Ambiguous));
            for (reference, id) in [("db", ONE), ("abc", ONE), ("abz", TWO), (TWO, TWO)] {
                assert_eq!(found(&state, reference), Ok(id.into()));
            }
        }
        let state = cluster(&[(ONE, "db", Up), (TWO, "abcd", Up)]);
        assert_eq!(found(&state, "abcd"), Ok(TWO.into()), "a short name");
        let state = cluster(&[(ONE, "abcd", Up), (TWO, "abcd", Decommissioned)]);
        assert_eq!(found(&state, "abcd"), Ok(ONE.into()));
        for absent in ["abd", "é", &format!("{ONE}2")] {
            assert_eq!(found(&state, absent), Err(Reason::NotFound));
        }
    }

    #[test]
    fn a_whole_id_is_never_taken_for_a_name() {
        let mut state = cluster(&[(ONE, "db", NodeState::New), (TWO, ONE, NodeState::Up)]);
        assert_eq!(found(&state, ONE), Ok(ONE.into()));
        let both = resolve_all(
            &state,
            &Selector::default(),
            &[ONE, TWO, "db", TWO].map(String::from),
            |_| None,
        )
        .unwrap();
        assert_eq!(both, [ONE, TWO].map(|id| id.parse().unwrap()));
        apply(&mut state, |txn| nodes::delete(txn, both[0], jiff::Timestamp::MIN)).unwrap();
        assert_eq!(found(&state, ONE), Err(Reason::NotFound));
    }
}
