//! Looks for the other members while one of them is not found, or while this member needs its unlock key. Otherwise
//! it is idle.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hearth_model::{Address, RosterVersion};
use hearth_pki::ClusterUnlockKey;
use hearth_proto::v1::PeerHello;
use tokio::time::{Instant, sleep_until};

use super::{LocalPeer, member_statement, wire};
use crate::state::Roster;

/// Between two rounds: after news, and with none.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(super) async fn run(local: &LocalPeer) -> anyhow::Result<()> {
    let peers = &local.peers;
    let (mut rosters, mut book) = (local.roster.clone(), peers.book.subscribe());
    let (mut wants, mut directory) = (peers.key_wanted.subscribe(), local.directory.subscribe());
    // A silent address holds up only its own next greeting.
    let (mut greetings, mut busy) = (FuturesUnordered::new(), BTreeSet::new());
    let (mut last_round, mut next_round) = (Instant::now(), Some(Instant::now()));
    loop {
        tokio::select! {
            Some(address) = greetings.next() => {
                busy.remove(&address);
                continue;
            }
            () = sleep_until(next_round.unwrap_or(last_round)), if next_round.is_some() => {
                (last_round, next_round) = (Instant::now(), None);
                let Some(roster) = local.roster() else { continue };
                for address in candidates(local, &roster) {
                    next_round = Some(last_round + LONGEST_PAUSE);
                    if busy.insert(address.clone()) {
                        greetings.push(greet(local, roster.clone(), address));
                    }
                }
                continue;
            }
            changed = rosters.changed() => {
                changed?;
                let is_member = |id: &_| local.roster().is_some_and(|roster| roster.members.iter().any(|member| member.node_id == *id));
                peers.book.send_modify(|book| {
                    for list in [&mut book.found, &mut book.claimed, &mut book.second_hand] {
                        list.retain(|id, _| is_member(id));
                    }
                });
            }
            _ = book.changed() => {}
            _ = wants.changed() => {}
            _ = directory.changed() => {}
        }
        next_round = Some(last_round + SHORTEST_PAUSE);
    }
}

/// The addresses that are worth a greeting now.
fn candidates(local: &LocalPeer, roster: &Roster) -> BTreeSet<Address> {
    let (peers, wants_key) = (&local.peers, local.peers.key_wanted.get().is_some());
    let given =
        peers.cluster.seal.get().map(|seal| seal.configuration().endpoints).unwrap_or_default();
    let known = local.directory.get().endpoints(&[], &given);
    let book = peers.book.borrow();
    if !wants_key && roster.others(local.id).all(|member| book.found.contains_key(&member.node_id))
    {
        return BTreeSet::new();
    }
    let saved = roster.others(local.id).filter_map(|member| member.address.as_ref());
    let all = saved
        .chain(book.found.values())
        .chain(book.claimed.values())
        .chain(book.second_hand.values())
        .chain(&known);
    let own = peers.port.address_now();
    let is_settled =
        |address: &Address| !wants_key && book.found.values().any(|found| found == address);
    all.filter(|address| !is_settled(address) && Some(*address) != own.as_ref()).cloned().collect()
}

async fn greet(local: &LocalPeer, roster: Arc<Roster>, address: Address) -> Address {
    let (peers, wanted) = (&local.peers, local.peers.key_wanted.get());
    let seen = RosterVersion { epoch: roster.epoch, generation: local.generation_in(roster.epoch) };
    let proof = local.store_keys().map(|keys| keys.vouch(&member_statement(local.id, seen)));
    let hello = PeerHello {
        epoch: seen.epoch,
        generation: seen.generation,
        member_proof: proof.unwrap_or_default(),
        addresses: local.addresses_to_tell(),
        wants_key: wanted.is_some(),
        ..Default::default()
    };
    let is_other_member = |key: &_| roster.others(local.id).any(|member| member.join_key == *key);
    let answer = wire::call(&address, &local.credential, is_other_member, &hello).await;
    let Ok(wire::Answer { key, reply, .. }) =
        answer.inspect_err(|error| tracing::trace!("no member at {address}: {error:#}"))
    else {
        return address;
    };
    let theirs = RosterVersion { epoch: reply.epoch, generation: reply.generation };
    if theirs > seen {
        local.hear_of(theirs, std::slice::from_ref(&address)).await;
    }
    if let Some(member) = roster.with_join_key(&key).filter(|_| reply.fellow) {
        local.note_addresses(member, &roster, &reply.addresses);
        peers
            .book
            .send_if_modified(|book| book.found.insert(member.node_id, address.clone()).is_none());
        if let (Some(wanted), Ok(key)) = (wanted, reply.cluster_unlock_key.as_slice().try_into()) {
            // The first key to come is enough.
            let _ = wanted.try_send(ClusterUnlockKey(key));
        }
    }
    address
}
