//! The rollout of a service through a simulated fleet.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::rules::resource::Request;
use crate::rules::rollout::{advance, describe};
use crate::rules::tests::apply;
use crate::rules::{resource, services};
use crate::sessions::peers::{self, PeerLists};
use hearth_model::service::Service;

const NODES: u8 = 6;

/// Nodes that match one service. A command that starts with `bad` fails.
struct Fleet {
    state: State,
    name: ServiceName,
    curator: NodeId,
}

fn id(number: u8) -> NodeId {
    NodeId::from_bytes([number; 16])
}

impl Fleet {
    fn new() -> Self {
        let mut state = crate::store::golden().0;
        let curator = *state.all::<MemberRecord>().next().unwrap().0;
        let mut node = state.get::<NodeRecord>(&curator).unwrap().clone();
        (node.labels, node.claimed_labels) = ("fleet=".parse().unwrap(), Default::default());
        let status = StatusRecord::new("10.0.0.1".parse().unwrap(), Timestamp::MIN);
        for id in (0..NODES).map(id) {
            apply(&mut state, |txn| Ok((txn.put(&id, &node), txn.put(&id, &status)))).unwrap();
        }
        let mut fleet = Self { state, name: "web".parse().unwrap(), curator };
        (0..NODES).for_each(|number| fleet.connect(number, true));
        fleet
    }

    fn change(&mut self, rule: impl FnOnce(&mut Txn, &ServiceName)) {
        let rule = |txn: &mut Txn| {
            rule(txn, &self.name);
            Ok(())
        };
        apply(&mut self.state, rule).unwrap();
    }

    fn connect(&mut self, number: u8, is_here: bool) {
        let presence_id = PresenceId { node: id(number), curator: self.curator };
        self.change(|txn, _| match is_here {
            true => _ = txn.put(&presence_id, &PresenceRecord::default()),
            false => txn.delete::<PresenceRecord>(&presence_id),
        });
    }

    fn declare(&mut self, command: &str) {
        self.declare_for("fleet", command);
    }

    fn declare_for(&mut self, selector: &str, command: &str) {
        let mut service = Service::new(vec![command.into()]);
        (service.selector, service.batch) = (selector.parse().ok(), Some(2));
        self.change(|txn, name| {
            _ = resource::apply::<ServiceRecord>(txn, name, &service, Request::by_admin()).unwrap()
        });
    }

    fn label(&mut self, number: u8, labels: &str) {
        let mut node = self.state.get::<NodeRecord>(&id(number)).unwrap().clone();
        node.labels = labels.parse().unwrap();
        self.change(|txn, _| _ = txn.put(&id(number), &node));
    }

    fn status(&self, number: u8) -> StatusRecord {
        self.state.get::<StatusRecord>(&id(number)).unwrap().clone()
    }

    /// Records what a connected node says, as its curator does.
    fn report(&mut self, number: u8, mut status: StatusRecord) {
        if self.state.is_present(id(number)) {
            status.taken = services::taken(&self.state, id(number), &status);
            self.change(|txn, _| _ = txn.put(&id(number), &status));
        }
    }

    /// A daemon that has just started reports no service.
    fn restart(&mut self, number: u8) {
        let old = self.status(number);
        self.report(
            number,
            StatusRecord { services: BTreeMap::new(), instance: old.instance + 1, ..old },
        );
    }

    fn record(&self) -> &ServiceRecord {
        self.state.get(&self.name).unwrap()
    }

    fn assigned(&self, number: u8) -> Option<&Revision> {
        let node = self.state.get(&id(number)).unwrap();
        assigned(&self.state, &self.name, self.record(), id(number), node)
    }

    fn commands(&self) -> String {
        let command = |number| self.assigned(number).map_or("-", |one| &one.service.command[0]);
        (0..NODES).map(command).collect::<Vec<_>>().join(" ")
    }

    fn obey(&mut self, number: u8) {
        let report = self.assigned(number).map(|revision| {
            let is_bad = revision.service.command[0].starts_with("bad");
            let state = if is_bad { ServiceState::Failing } else { ServiceState::Running };
            (
                self.name.clone(),
                ServiceReport {
                    revision_id: revision.id,
                    state,
                    last_error: None,
                    runs: Vec::new(),
                },
            )
        });
        let status = StatusRecord { services: BTreeMap::from_iter(report), ..self.status(number) };
        self.report(number, status);
    }

    fn step(&mut self, is_gone: bool) {
        self.change(|txn, name| {
            _ = advance::<ServiceRecord>(txn, name, Timestamp::MIN, |_| is_gone)
        });
    }

    fn settle(&mut self, is_gone: bool) -> String {
        for _ in 0..NODES {
            self.step(is_gone);
            (0..NODES).for_each(|number| self.obey(number));
        }
        self.commands()
    }
}

#[test]
fn a_change_goes_in_waves_and_a_bad_one_no_further_than_the_first() {
    let mut fleet = Fleet::new();
    fleet.declare("a");
    fleet.step(false);
    fleet.step(false);
    assert_eq!(fleet.commands(), "a a - - - -");
    assert_eq!(fleet.settle(false), "a a a a a a");
    fleet.declare("bad");
    assert_eq!(fleet.settle(false), "bad bad a a a a");
    assert!(fleet.record().halted.is_some());
    fleet.declare("b");
    assert_eq!(fleet.commands(), "bad bad a a a a");
    assert_eq!(fleet.settle(false), "b b b b b b");
    assert!(fleet.record().earlier.is_empty() && !fleet.record().is_rolling());
}

#[test]
fn absent_nodes_are_passed_over_only_in_time_and_never_all() {
    let mut fleet = Fleet::new();
    (0..NODES).for_each(|number| fleet.connect(number, false));
    fleet.declare("a");
    assert_eq!(fleet.settle(true), "- - - - - -");
    [0, 1, 3, 4, 5].into_iter().for_each(|number| fleet.connect(number, true));
    assert_eq!(fleet.settle(false), "a a - - - -");
    assert_eq!(fleet.settle(true), "a a a a a a");
}

#[test]
fn a_node_that_is_lost_to_a_change_holds_it_up_until_it_is_applied_again() {
    let mut fleet = Fleet::new();
    fleet.declare("a");
    fleet.step(true);
    fleet.connect(1, false);
    assert_eq!(fleet.settle(true), "a a - - - -");
    assert!(
        describe(&fleet.state, &fleet.name, fleet.record(), Timestamp::MIN)
            .contains("apply the same file")
    );
    fleet.declare("a");
    assert_eq!(fleet.settle(true), "a a a a a a");
}

/// Revision `a` is complete, and `bad` has halted on nodes 2 and 3. Node 0 was away, and node 1 did not match.
fn halted_fleet() -> Fleet {
    let mut fleet = Fleet::new();
    fleet.label(1, "other=");
    fleet.declare("a");
    fleet.settle(false);
    fleet.connect(0, false);
    fleet.declare("bad");
    fleet.settle(true);
    assert!(fleet.record().halted.is_some());
    fleet
}

#[test]
fn a_halted_revision_reaches_no_node_that_returns_or_comes_to_match() {
    let mut fleet = halted_fleet();
    fleet.connect(0, true);
    fleet.restart(0);
    fleet.label(1, "fleet=");
    assert_eq!(fleet.settle(true), "a a bad bad a a");
    // Neither the same file while it still fails, nor a later revision that has yet to arrive, lets it go.
    for command in ["bad", "b"] {
        fleet.declare(command);
        assert_eq!(fleet.commands(), "a a bad bad a a");
    }
    assert_eq!(fleet.settle(true), "b b b b b b");
    assert!((0..NODES).all(|number| fleet.status(number).taken.is_empty()));
}

#[test]
fn a_first_revision_that_halts_leaves_other_nodes_without_the_service() {
    let mut fleet = Fleet::new();
    fleet.connect(0, false);
    fleet.declare("bad");
    fleet.step(true);
    // Node 2 is in the wave, and is lost before it has heard of it.
    fleet.connect(2, false);
    fleet.settle(true);
    [0, 2].into_iter().for_each(|number| fleet.connect(number, true));
    assert_eq!(fleet.settle(true), "- bad - - - -");
}

#[test]
fn a_node_keeps_a_halted_revision_through_a_restart_and_the_rollout_can_go_on() {
    let mut fleet = halted_fleet();
    // An earlier release's curator drops the field, and writes the report.
    let status = StatusRecord { taken: BTreeMap::new(), ..fleet.status(3) };
    fleet.change(|txn, _| _ = txn.put(&id(3), &status));
    assert_eq!(fleet.commands(), "a - bad bad a a");
    [2, 3, 2, 3].into_iter().for_each(|number| fleet.restart(number));
    assert_eq!(fleet.commands(), "a - bad bad a a");
    fleet.declare("bad");
    assert!(fleet.record().is_rolling());
}

#[test]
fn a_halted_selector_stops_no_further_node_and_starts_none() {
    let mut fleet = Fleet::new();
    fleet.declare("a");
    fleet.settle(false);
    fleet.label(2, "fleet=,new=");
    fleet.connect(0, false);
    fleet.declare_for("new", "bad");
    fleet.settle(true);
    fleet.connect(0, true);
    [0, 1].into_iter().for_each(|number| fleet.restart(number));
    assert_eq!(fleet.settle(true), "a - bad a a a");
    fleet.label(1, "fleet=,new=");
    assert_eq!(fleet.settle(true), "a a bad a a a");
}

#[test]
fn reports_of_a_number_that_is_used_again_count_for_nothing() {
    let mut fleet = Fleet::new();
    fleet.declare("a");
    fleet.settle(false);
    let backup = fleet.record().clone();
    for (lost, is_deleted) in [("b", false), ("bad", false), ("b", true)] {
        fleet.declare(lost);
        fleet.settle(false);
        fleet.change(|txn, name| match is_deleted {
            true => _ = resource::delete::<ServiceRecord>(txn, name, Request::by_admin()),
            false => _ = txn.put(name, &backup),
        });
        fleet.declare("c");
        (0..NODES).for_each(|_| fleet.step(false));
        assert_eq!(fleet.commands(), if is_deleted { "c c - - - -" } else { "c c a a a a" });
        assert_eq!(fleet.settle(false), "c c c c c c");
        fleet.change(|txn, name| _ = txn.put(name, &backup));
        assert_eq!(fleet.settle(false), "a a a a a a");
    }
}

#[test]
fn what_a_node_has_taken_is_stored_as_it_was() {
    let stored = include_str!("../../../golden/status-1-taken.json");
    let status: StatusRecord = serde_json::from_str(stored).unwrap();
    assert!(
        status.taken.into_values().eq([Taken::Stopped(7), Taken::Started(8584859581493238965)])
    );
}

proptest! {
    #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_halted_revision_goes_no_further_no_node_goes_back_and_all_end_on_the_last(
        steps in prop::collection::vec((0..NODES, 0..12u8), 0..100),
    ) {
        let mut fleet = Fleet::new();
        fleet.declare("first");
        fleet.settle(false);
        // The revision that each node last ran, and those that have halted and not gone on since.
        let (mut ran, mut halted) = ([1; NODES as usize], BTreeSet::new());
        for (number, action) in steps {
            match action {
                0 => fleet.declare(&format!("good-{number}")),
                1 => fleet.declare(&format!("bad-{number}")),
                2..=3 => fleet.connect(number, action == 2),
                4..=7 if fleet.state.is_present(id(number)) => {
                    ran[usize::from(number)] = fleet.assigned(number).unwrap().number;
                    fleet.obey(number);
                }
                8 => fleet.restart(number),
                _ => fleet.step(action == 9),
            }
            let record = fleet.record();
            match record.halted {
                Some(_) => halted.insert(record.newest.number),
                None => halted.remove(&record.newest.number),
            };
            for (node, last) in (0..).zip(ran) {
                let now = fleet.assigned(node).unwrap().number;
                prop_assert!(now == last || !halted.contains(&now));
                prop_assert!(now >= last || record.revisions().all(|one| one.number != last));
            }
            prop_assert!(record.wave.len() <= 2 && record.earlier.len() <= 3);
        }
        (0..NODES).for_each(|number| fleet.connect(number, true));
        fleet.declare("z");
        prop_assert_eq!(fleet.settle(false), "z z z z z z");
    }
}

impl Fleet {
    fn declare_with_canaries(&mut self, command: &str) {
        let mut service = Service::new(vec![command.into()]);
        (service.selector, service.batch) = ("fleet".parse().ok(), Some(2));
        (service.canary, service.on_failure) = ("ring=first".parse().ok(), OnFailure::RollBack);
        self.change(|txn, name| {
            _ = resource::apply::<ServiceRecord>(txn, name, &service, Request::by_admin()).unwrap()
        });
    }

    /// Revision `a` is complete, and node 4 is the canary.
    fn with_canary() -> Self {
        let mut fleet = Self::new();
        let status = StatusRecord { service_level: 1, ..fleet.status(0) };
        for id in (0..NODES).map(id).chain([fleet.curator]) {
            fleet.change(|txn, _| _ = txn.put(&id, &status));
        }
        fleet.label(4, "fleet=,ring=first");
        fleet.declare_with_canaries("a");
        assert_eq!(fleet.settle(false), "a a a a a a");
        fleet
    }

    fn roll_back(&mut self, id: u64) {
        self.change(|txn, name| {
            _ = services::roll_back(txn, name, id, Request::by_admin()).unwrap()
        });
    }
}

#[test]
fn a_bad_revision_stops_at_the_canary_and_is_taken_back() {
    let mut fleet = Fleet::with_canary();
    for _ in ["applied", "applied again"] {
        fleet.declare_with_canaries("bad");
        fleet.step(false);
        assert_eq!(fleet.commands(), "a a a a bad a");
        assert_eq!(fleet.settle(false), "a a a a a a");
        assert!(fleet.record().is_rolled_back);
    }
    fleet.declare_with_canaries("b");
    assert_eq!(fleet.settle(false), "b b b b b b");
    // Neither an absent canary nor a second call stops a rollback, and the same call again changes nothing.
    fleet.connect(4, false);
    [7, 8].into_iter().for_each(|id| fleet.roll_back(id));
    assert_eq!(fleet.settle(true), "a a a a a a");
    fleet.roll_back(7);
    assert_eq!(fleet.settle(true), "a a a a a a");
}

#[test]
fn no_node_follows_a_canary_that_is_away_or_missing() {
    let mut fleet = Fleet::with_canary();
    fleet.connect(4, false);
    fleet.declare_with_canaries("b");
    assert_eq!(fleet.settle(true), "a a a a a a");
    fleet.label(4, "fleet=");
    assert_eq!(fleet.settle(true), "a a a a a a");
    assert!(
        describe(&fleet.state, &fleet.name, fleet.record(), Timestamp::MIN)
            .contains("must follow a canary")
    );
    fleet.label(5, "fleet=,ring=first");
    assert_eq!(fleet.settle(true), "b b b b b b");
}

#[test]
fn a_revision_with_no_canary_waits_for_none_whatever_it_inherits() {
    let mut fleet = Fleet::with_canary();
    fleet.declare("b");
    let mut record = fleet.record().clone();
    record.newest.reach = Reach::Canaries(id(4));
    fleet.change(|txn, name| _ = txn.put(name, &record));
    assert_eq!(fleet.settle(false), "b b b b b b");
}

#[test]
fn a_rollback_takes_an_unfinished_revision_back_at_once() {
    let mut fleet = Fleet::with_canary();
    fleet.declare_with_canaries("b");
    fleet.step(false);
    fleet.obey(4);
    fleet.step(false);
    assert_eq!(fleet.commands(), "b b a a b a");
    fleet.roll_back(7);
    assert_eq!(
        (fleet.commands(), fleet.settle(false)),
        ("a a a a a a".into(), "a a a a a a".into())
    );
}

#[test]
fn a_wave_wakes_only_its_own_nodes() {
    let mut fleet = Fleet::new();
    fleet.declare("a");
    let (mut record, path) = (fleet.record().clone(), ServiceRecord::path(&fleet.name));
    let mut write =
        |record: &ServiceRecord| fleet.state.apply(&path, 1 << 40, Some(&encode(record))).unwrap();
    (record.newest.reach, record.wave) = (Reach::UpTo(id(1)), [id(0), id(1)].into());
    assert!(write(&record) == Concern::Wave(record.wave.iter().copied().collect()));
    record.halted = Some(String::new());
    assert!(write(&record) == Concern::Everyone);
    assert_eq!(
        (
            fleet.state.services_since((1 << 40) - 1).count(),
            fleet.state.services_since(1 << 40).count()
        ),
        (1, 0)
    );
}

#[test]
fn the_search_for_a_wave_begins_where_the_last_ended_and_only_failing_nodes_are_checked() {
    let mut fleet = Fleet::with_canary();
    let queue = |fleet: &Fleet| -> Vec<_> {
        fleet.record().queue(&fleet.state, &fleet.name).map(|turn| turn.id).collect()
    };
    fleet.declare_with_canaries("b");
    for rest in [&[4, 0, 1, 2, 3, 5][..], &[0, 1, 2, 3, 5], &[2, 3, 5], &[5], &[]] {
        assert_eq!(queue(&fleet), rest.iter().copied().map(id).collect::<Vec<_>>());
        fleet.step(false);
        (0..NODES).for_each(|number| fleet.obey(number));
    }
    fleet.declare_with_canaries("bad");
    fleet.step(false);
    fleet.obey(4);
    let bad = fleet.record().newest.id;
    assert!(fleet.state.failing(bad).eq([id(4)]));
    fleet.settle(false);
    assert_eq!(fleet.state.failing(bad).count(), 0);
}

proptest! {
    #![proptest_config(Config { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn peer_lists_that_follow_single_nodes_are_those_that_a_new_curator_makes(
        steps in prop::collection::vec((0..NODES, 0..8u8), 0..40),
    ) {
        let mut fleet = Fleet::with_canary();
        let mut user = Service::new(vec!["user".into()]);
        user.uses = [fleet.name.clone()].into();
        let limit = std::time::Duration::from_secs(60);
        let policy = OfflineRecord { selector: "fleet".parse().unwrap(), alone: false, limit };
        fleet.change(|txn, _| {
            txn.put(&"shops".parse().unwrap(), &policy);
            resource::apply::<ServiceRecord>(txn, &"user".parse().unwrap(), &user, Request::by_admin()).unwrap();
        });
        let mut lists = PeerLists::of(&fleet.state);
        prop_assert_eq!(lists.peers(&fleet.state, id(0), &fleet.name).nodes.len(), usize::from(NODES));
        let site = fleet.state.single::<ClusterRecord>().unwrap().config.site_label.to_string();
        for (number, action) in steps {
            let before = PeerLists::of(&fleet.state);
            match action {
                0..=1 => fleet.connect(number, action == 0),
                2 => fleet.restart(number),
                3..=4 => fleet.obey(number),
                5..=6 => fleet.label(number, &format!("fleet=,{site}=s{action}")),
                _ => fleet.label(number, "other="),
            }
            let is_change = lists.refresh(&fleet.state, &[id(number)].into(), |_, _| false);
            prop_assert_eq!(&lists, &PeerLists::of(&fleet.state));
            prop_assert_eq!(is_change, lists != before);
            prop_assert!(!lists.refresh_all(&fleet.state, |_, _| false));
            for (site, nodes) in &peers::offline_sites(&fleet.state, |_| true) {
                prop_assert!(site.is_none() || *nodes == peers::offline_site(&fleet.state, *site));
                let sent = peers::offline_version(&fleet.state, nodes[0], &offline::neighbours(nodes, nodes[0]));
                prop_assert_eq!(lists.offline_version(nodes[0]), sent);
            }
        }
    }
}
