//! The rules against an in-process cache, with random histories.

use hearth_model::{
    AdmissionPolicy, NodeId, NodeState, Reason, Refusal, StorageMode, Ticket, Token, TokenTerms,
    TpmUsage, UserRole,
};
use hearth_pki::{ClusterUnlockKey, PrivateKey, SecretKey};
use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::ages::Ages;
use super::{enrolment, nodes, tokens};
use crate::records::{Concern, NodeRecord, Record, TokenRecord, TrustId, TrustRecord, Trusted};
use crate::store::{State, Txn};

const USES: u32 = 3;
const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// Runs a rule, and applies what it writes.
pub(super) fn apply<T>(
    state: &mut State,
    rule: impl FnOnce(&mut Txn) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let mut txn = Txn::new(state);
    let outcome = rule(&mut txn)?;
    for (path, put) in txn.into_plan().writes {
        state.apply(&path, 1, put.as_ref().map(|put| put.json.as_slice())).unwrap();
    }
    Ok(outcome)
}

/// The golden store, with one more token that lasts an hour.
fn cluster() -> (State, Token) {
    let (mut state, mut policy) = (crate::store::golden().0, AdmissionPolicy::default());
    policy.uses = Some(USES);
    let terms = TokenTerms::new(std::time::Duration::from_hours(1), policy, String::new());
    let token = hearth_pki::generate_token();
    apply(&mut state, |txn| tokens::create(txn, &token, &terms, UserRole::Admin, START)).unwrap();
    (state, token)
}

fn applicant(number: u8, token: &Token) -> enrolment::Applicant {
    enrolment::Applicant {
        join_key: PrivateKey::from_seed(&[number; 32]).public(),
        node_key: PrivateKey::from_seed(&[!number; 32]).public(),
        ticket: Some(Ok(Ticket::Token(token.clone()))),
        name: "node".parse().unwrap(),
        address: "10.0.0.1".parse().unwrap(),
        labels: Default::default(),
        tpm_usage: TpmUsage::NotPresent,
        storage: StorageMode::Secrets,
        proof: Err(hearth_model::Invalid::new("it has shown no quote")),
        inventory: None,
    }
}

#[test]
fn only_so_many_may_wait_for_approval() {
    let (mut state, token) = cluster();
    let register = |state: &mut State, number| {
        apply(state, |txn| enrolment::register(txn, &applicant(number, &token), START))
    };
    register(&mut state, 1).unwrap();
    let id = applicant(1, &token).join_key.node_id();
    let waiting =
        state.all::<NodeRecord>().filter(|(_, node)| node.state == NodeState::New).count();
    let copy = serde_json::to_vec(state.get::<NodeRecord>(&id).unwrap()).unwrap();
    for number in waiting..enrolment::MAX_PENDING {
        let path = NodeRecord::path(&NodeId::from_bytes((number as u128).to_be_bytes()));
        state.apply(&path, 1, Some(&copy)).unwrap();
    }
    assert_eq!(register(&mut state, 2).unwrap_err().reason, Reason::LimitReached);
    assert_eq!(register(&mut state, 1), Ok(NodeState::New));
    apply(&mut state, |txn| nodes::approve(txn, id, START)).unwrap();
    assert_eq!(register(&mut state, 2), Ok(NodeState::New));
    assert_eq!(register(&mut state, 3).unwrap_err().reason, Reason::LimitReached);
    let second = applicant(2, &token).join_key.node_id();
    state.apply(&NodeRecord::path(&second), 1, None).unwrap();
    assert_eq!(register(&mut state, 3), Ok(NodeState::New));
}

#[test]
fn a_listed_key_wakes_every_node_when_it_comes_or_goes_but_not_when_it_admits_one() {
    let (mut state, hash) = (State::default(), "ab".repeat(32).parse().unwrap());
    let path = TrustRecord::path(&TrustId::of_ek(hash));
    let listed = |admitted| {
        let subject = Trusted::Ek { hash, policy: None, admitted };
        serde_json::to_vec(&TrustRecord { added: START, subject, made_by: None }).ok()
    };
    let changes = [listed(None), listed(Some(NodeId::from_bytes([1; 16]))), listed(None), None];
    let wakes_all =
        changes.map(|json| state.apply(&path, 1, json.as_deref()).unwrap() == Concern::Everyone);
    assert_eq!(wakes_all, [true, false, true, true]);
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_history_keeps_the_promises(steps in prop::collection::vec((0..5u8, 0..12u8), 0..80)) {
        let (mut state, token) = cluster();
        let key = ClusterUnlockKey(SecretKey::generate());
        let (mut registered, mut approved, mut ended) = (Vec::<NodeId>::new(), Vec::new(), Vec::new());
        for (number, action) in steps {
            let applicant = applicant(number, &token);
            let id = applicant.join_key.node_id();
            let step = |txn: &mut Txn| match action {
                0..=2 => enrolment::register(txn, &applicant, START).map(drop),
                3..=4 => nodes::approve(txn, id, START).map(drop),
                5..=6 => enrolment::commit(txn, id, &key, START).map(drop),
                7 => nodes::suspend(txn, id, START).map(drop),
                8..=9 => nodes::resume(txn, id, START).map(drop),
                10 => nodes::decommission(txn, id, START).map(drop),
                _ => nodes::delete(txn, id, START).map(drop),
            };
            let outcome = apply(&mut state, step);
            let after = state.tables().dump();
            prop_assert_eq!(&apply(&mut state, step), &outcome, "a repeated call has the same answer");
            prop_assert_eq!(state.tables().dump(), after, "and changes nothing");
            match (action, outcome) {
                (0..=2, Ok(())) if !registered.contains(&id) => registered.push(id),
                (3..=4, Ok(())) => approved.push(id),
                (10.., Ok(())) => ended.push(id),
                _ => {}
            }

            let used = state.get::<TokenRecord>(&token.id()).unwrap().used;
            prop_assert!(used as usize == registered.len() && used <= USES);
            let node = state.get::<NodeRecord>(&id).cloned();
            let is_up = node.as_ref().is_some_and(|node| node.state == NodeState::Up);
            prop_assert_eq!(node.as_ref().is_some_and(|node| node.cluster_unlock_key.is_some()), is_up);
            prop_assert!(!is_up || approved.contains(&id) && !ended.contains(&id));
            let released = apply(&mut state, |txn| enrolment::join(txn, id, START)).is_ok();
            prop_assert_eq!(released, is_up && node.is_some_and(|node| !node.suspended));
        }
    }
}

#[test]
fn an_expired_token_says_so_for_thirty_days() {
    let (mut state, token) = cluster();
    for (hours, reason) in [
        (1, Reason::TokenExpired),
        (30 * 24, Reason::TokenExpired),
        (30 * 24 + 1, Reason::TokenInvalid),
    ] {
        let now = START + SignedDuration::from_hours(hours);
        apply(&mut state, |txn| Ok(tokens::sweep(txn, &Ages::agreed(now)))).unwrap();
        let refusal = apply(&mut state, |txn| enrolment::register(txn, &applicant(1, &token), now));
        assert_eq!(refusal.unwrap_err().reason, reason, "{hours}");
    }
}

#[test]
fn a_token_is_refreshed_from_half_its_life_on_unless_it_was_revoked() {
    let (mut state, old) = cluster();
    let terms = state.get::<TokenRecord>(&old.id()).unwrap().terms();
    let refresh = |state: &mut State, minutes: i64, recorded| {
        let (now, new) = (START + SignedDuration::from_mins(minutes), hearth_pki::generate_token());
        apply(state, |txn| Ok(tokens::sweep(txn, &Ages::agreed(now)))).unwrap();
        let outcome =
            apply(state, |txn| tokens::refresh(txn, [&old, &new], recorded, UserRole::Admin, now));
        outcome.map(|(changed, record)| (changed, record.terms())).map_err(|refusal| refusal.reason)
    };
    let (mut greedy, year) = (terms.clone(), 365 * 24 * 60);
    greedy.policy.roles.insert(hearth_model::Role::consensus());
    assert_eq!(refresh(&mut state, 29, None), Ok((false, terms.clone())));
    assert_eq!(refresh(&mut state, 30, Some(&greedy)), Ok((true, terms.clone())));
    assert_eq!(refresh(&mut state, year, Some(&terms)), Ok((true, terms.clone())));
    assert_eq!(refresh(&mut state, year, Some(&greedy)), Err(Reason::TokenInvalid));
    assert_eq!(refresh(&mut state, year, None), Err(Reason::TokenInvalid));

    // A token that makes members is remembered until it has been replaced.
    apply(&mut state, |txn| tokens::create(txn, &old, &greedy, UserRole::Admin, START)).unwrap();
    assert_eq!(refresh(&mut state, year, None), Ok((true, greedy.clone())));
    assert_eq!(refresh(&mut state, year, None), Err(Reason::TokenInvalid));

    apply(&mut state, |txn| tokens::create(txn, &old, &terms, UserRole::Admin, START)).unwrap();
    apply(&mut state, |txn| tokens::revoke(txn, &old.id(), &UserRole::Admin.into(), START))
        .unwrap();
    for minutes in [1, year] {
        assert_eq!(refresh(&mut state, minutes, Some(&terms)), Err(Reason::TokenRevoked));
    }
}
