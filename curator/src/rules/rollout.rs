//! Taking a service's newest revision through the nodes, a wave at a time.

use hearth_model::service::{MAX_BATCH, ServiceState};
use hearth_model::{NodeId, NodeState, ServiceName};

use super::services::{assigned, reported, selects};
use crate::audit::{Deed, Target};
use crate::records::{NodeRecord, Reach, ServiceRecord};
use crate::store::{State, Txn};

const NODES_NAMED: usize = 5;

/// What a rollout does next.
#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// For these nodes to run the revision.
    WaitFor(Vec<NodeId>),
    /// For these to come back. A curator's restart leaves every node absent for a moment, and passing
    /// them over would give the change to all at once.
    WaitForReturn(Vec<NodeId>),
    Halt(String),
    Wave(Vec<NodeId>),
    Finish,
}

/// `is_gone` says whether a node has been absent for long enough to be passed over.
pub(crate) fn next(
    state: &State,
    name: &ServiceName,
    record: &ServiceRecord,
    is_gone: impl Fn(NodeId) -> bool,
) -> Step {
    let (newest, report) = (&record.newest, |id| reported(state, id, name));
    let concerned: Vec<_> = (state.all::<NodeRecord>())
        .filter(|(_, node)| node.state == NodeState::Up && !node.suspended)
        .filter(|(id, node)| selects(newest, node) || report(**id).is_some())
        .map(|(id, node)| (*id, assigned(record, *id, node).map(|revision| revision.id)))
        .collect();
    let is = |id, wanted| {
        report(id).filter(|report| (report.revision_id, report.state) == (newest.id, wanted))
    };
    let mut takers = concerned.iter().filter(|(_, revision)| *revision == Some(newest.id));
    if let Some((id, report)) =
        takers.find_map(|(id, _)| Some((id, is(*id, ServiceState::Failing)?)))
    {
        let error = report.last_error.as_deref().unwrap_or_default();
        return Step::Halt(format!(
            "revision {} fails on {}: {error}",
            newest.number,
            state.name(id)
        ));
    }
    let wave = concerned.iter().filter(|(id, _)| record.wave.contains(id));
    let unsettled: Vec<_> =
        wave.map(|(id, _)| *id).filter(|id| is(*id, ServiceState::Running).is_none()).collect();
    if !unsettled.is_empty() {
        return Step::WaitFor(unsettled);
    }

    let tenth = (concerned.len() / 10).clamp(1, MAX_BATCH as usize);
    let batch = newest.service.batch.map_or(tenth, |batch| batch as usize);
    let is_anyone_here = concerned.iter().any(|(id, _)| state.is_present(*id));
    let ahead = concerned.iter().map(|(id, _)| *id).filter(|id| Reach::UpTo(*id) > newest.reach);
    let (wave, absent): (Vec<_>, Vec<_>) = ahead
        .filter(|id| state.is_present(*id) || !is_gone(*id) || !is_anyone_here)
        .take(batch)
        .partition(|id| state.is_present(*id));
    match (wave.is_empty(), absent.is_empty()) {
        (_, false) => Step::WaitForReturn(absent),
        (false, true) => Step::Wave(wave),
        (true, true) => Step::Finish,
    }
}

/// Takes the next step, unless that is to wait.
pub(crate) fn advance(txn: &mut Txn, name: &ServiceName, is_gone: impl Fn(NodeId) -> bool) {
    let Some(old) = txn.get::<ServiceRecord>(name).filter(|record| record.is_rolling()) else {
        return;
    };
    let (reach, wave, halted) = match next(txn.unguarded(), name, old, is_gone) {
        Step::WaitFor(_) | Step::WaitForReturn(_) => return,
        Step::Halt(why) => {
            txn.describe(&why);
            Deed::by_cluster("service.halt").record_failure(txn, &Target::new(name));
            (old.newest.reach, old.wave.clone(), Some(why))
        }
        Step::Wave(nodes) => {
            let reach = nodes.last().map_or(old.newest.reach, |last| Reach::UpTo(*last));
            (reach, nodes.into_iter().collect(), None)
        }
        Step::Finish => {
            txn.describe(format_args!("revision {}", old.newest.number));
            Deed::by_cluster("service.rolled-out").record(txn, &Target::new(name));
            (Reach::Everyone, Default::default(), None)
        }
    };
    let mut record = ServiceRecord { wave, halted, ..old.clone() };
    record.newest.reach = reach;
    record.earlier.retain(|revision| revision.reach > reach);
    txn.put(name, &record);
}

/// What a rollout that is under way is waiting for.
pub(crate) fn describe(state: &State, name: &ServiceName, record: &ServiceRecord) -> String {
    let names = |ids: &[NodeId]| {
        let named: Vec<_> = ids.iter().take(NODES_NAMED).map(|id| state.name(id)).collect();
        let more = ids.len().checked_sub(NODES_NAMED).filter(|more| *more > 0);
        named.join(", ") + &more.map(|more| format!(" and {more} more")).unwrap_or_default()
    };
    match next(state, name, record, |_| false) {
        Step::WaitFor(ids) if ids.iter().all(|id| !state.is_present(*id)) => format!(
            "waiting for {}, lost while taking the change; to go on without, apply the same file again",
            names(&ids)
        ),
        Step::WaitFor(ids) | Step::Wave(ids) => format!("waiting for {}", names(&ids)),
        Step::WaitForReturn(ids) => format!("waiting for {} to connect", names(&ids)),
        Step::Halt(_) | Step::Finish => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use hearth_model::service::Service;
    use jiff::Timestamp;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::records::*;
    use crate::rules::services;
    use crate::rules::tests::apply;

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
            let attendance = Attendance { node: id(number), curator: self.curator };
            self.change(|txn, _| match is_here {
                true => _ = txn.put(&attendance, &PresenceRecord::default()),
                false => txn.delete::<PresenceRecord>(&attendance),
            });
        }

        fn declare(&mut self, command: &str) {
            let mut service = Service::new(vec![command.into()]);
            (service.selector, service.batch) = ("fleet".parse().ok(), Some(2));
            self.change(|txn, name| {
                _ = services::apply(txn, name, &service, Timestamp::MIN).unwrap()
            });
        }

        fn record(&self) -> &ServiceRecord {
            self.state.get(&self.name).unwrap()
        }

        fn assigned(&self, number: u8) -> Option<&Revision> {
            assigned(self.record(), id(number), self.state.get(&id(number)).unwrap())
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
                    ServiceReport { revision_id: revision.id, state, last_error: None },
                )
            });
            let old = self.state.get::<StatusRecord>(&id(number)).unwrap().clone();
            let status = StatusRecord { services: BTreeMap::from_iter(report), ..old };
            if self.state.is_present(id(number)) {
                self.change(|txn, _| _ = txn.put(&id(number), &status));
            }
        }

        fn step(&mut self, is_gone: bool) {
            self.change(|txn, name| advance(txn, name, |_| is_gone));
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
            describe(&fleet.state, &fleet.name, fleet.record()).contains("apply the same file")
        );
        fleet.declare("a");
        assert_eq!(fleet.settle(true), "a a a a a a");
    }

    proptest! {
        #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_node_goes_back_or_loses_the_service_and_all_end_on_the_last(
            steps in prop::collection::vec((0..NODES, 0..10u8), 0..80),
        ) {
            let mut fleet = Fleet::new();
            fleet.declare("first");
            fleet.settle(false);
            let mut numbers = [1; NODES as usize];
            for (number, action) in steps {
                match action {
                    0 => fleet.declare(&format!("good-{number}")),
                    1 => fleet.declare(&format!("bad-{number}")),
                    2..=3 => fleet.connect(number, action == 2),
                    4..=6 => fleet.obey(number),
                    _ => fleet.step(action == 7),
                }
                for (node, last) in (0..).zip(&mut numbers) {
                    let now = fleet.assigned(node).unwrap().number;
                    prop_assert!(now >= std::mem::replace(last, now));
                }
                prop_assert!(fleet.record().wave.len() <= 2 && fleet.record().earlier.len() <= 3);
            }
            (0..NODES).for_each(|number| fleet.connect(number, true));
            fleet.declare("z");
            prop_assert_eq!(fleet.settle(false), "z z z z z z");
        }
    }
}
