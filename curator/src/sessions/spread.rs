//! Spreads the workers over the curators. Each has its own order of their addresses, and keeps to the first that serves.

use std::time::Duration;

use hearth_model::{Address, LinkLimits, NodeId};

use crate::records::{ClusterRecord, MemberRecord, NodeRecord, Only};
use crate::rules::links::{self, Uplink};
use crate::store::State;

/// A smaller fleet is no load for one curator, and each move costs a handshake.
const LEAST_FLEET: usize = 32;
/// The workers that return to a curator take about a second for each so many nodes of the fleet.
const NODES_PER_SECOND: usize = 100;
const SHORTEST_RETURN: Duration = Duration::from_secs(8);

/// The addresses for one node, and the time within which it is to return to the first, if at all.
pub(super) fn directory(
    state: &State,
    id: NodeId,
    limits: &LinkLimits,
) -> (Vec<Address>, Option<Duration>) {
    let (mut addresses, fleet) = (state.directory(), state.all::<NodeRecord>().len());
    let is_member = state.get::<MemberRecord>(&id).is_some();
    if is_member || addresses.len() < 2 || fleet < LEAST_FLEET && !limits.has_cap() {
        return (addresses, None);
    }
    let key = match limits.has_cap().then(|| links::uplink(state, id)) {
        Some(Uplink::Site(site)) => site,
        _ => id.to_string(),
    };
    // The owner's own addresses stay before the members'.
    let configured =
        state.get::<ClusterRecord>(&Only).map_or(0, |cluster| cluster.config.endpoints.len());
    let (first, rest) = addresses.split_at_mut(configured);
    [first, rest].into_iter().for_each(|part| order(part, &key));
    (addresses, Some(time_to_return(fleet, limits)))
}

fn time_to_return(fleet: usize, limits: &LinkLimits) -> Duration {
    // In steps, so that a new node seldom changes another's assignment.
    let for_fleet = Duration::from_secs((fleet / NODES_PER_SECOND).next_power_of_two() as u64);
    let for_link = limits.heartbeat.unwrap_or_default() * 4;
    for_fleet.max(for_link).max(SHORTEST_RETURN)
}

/// Rendezvous hashing: a curator that comes or goes moves only its own share, and that evenly.
fn order(addresses: &mut [Address], key: &str) {
    addresses
        .sort_by_cached_key(|address| hearth_pki::sha256(format!("{key} {address}").as_bytes()));
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_larger_fleet_returns_to_a_curator_no_faster() {
        let seconds = |fleet| time_to_return(fleet, &LinkLimits::default()).as_secs();
        assert_eq!([32, 800, 10_000, 50_000].map(seconds), [8, 8, 128, 512]);
    }

    #[test]
    fn shares_are_even_and_a_lost_curator_moves_only_its_own() {
        let all: Vec<Address> =
            (1..=5).map(|number| format!("10.0.0.{number}").parse().unwrap()).collect();
        let first = |addresses: &[Address], node: u32| {
            let mut addresses = addresses.to_vec();
            order(&mut addresses, &node.to_string());
            addresses.remove(0)
        };
        let mut moves = BTreeMap::new();
        for node in 0..10_000 {
            *moves.entry((first(&all, node), first(&all[1..], node))).or_insert(0) += 1;
        }
        assert_eq!(moves.len(), 8);
        for ((from, to), count) in moves {
            let expected = if from == to { 1850..2150 } else { 425..575 };
            assert!(
                expected.contains(&count) && (from == to || from == all[0]),
                "{from} {to} {count}"
            );
        }
    }
}
