//! Tests the plan against a simulated etcd and simulated disks, with random role changes, failures and delays.

use std::collections::{BTreeMap, BTreeSet};

use hearth_model::{NodeId, Role, Stage};
use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::plan::{self, Step, View};
use super::tests::apply;
use super::{members, nodes};
use crate::records::*;
use crate::store::{EtcdMember, State};

const NODES: usize = 6;
const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

struct World {
    state: State,
    ids: Vec<NodeId>,
    dead: BTreeSet<NodeId>,
    etcd: Vec<EtcdMember>,
    next_etcd_id: u64,
    /// The generation on each node's disk, and whose unlock keys it has there.
    disks: BTreeMap<NodeId, (u64, BTreeSet<NodeId>)>,
    /// Calls to etcd that a deposed leader has yet to make.
    late: Vec<Step>,
}

impl World {
    /// The golden store's member, and copies of it as workers.
    fn new() -> Self {
        let mut state = crate::store::golden().0;
        let first = members::voters(&state).next().unwrap();
        let worker = NodeRecord {
            roles: BTreeSet::new(),
            ..state.get::<NodeRecord>(&first).unwrap().clone()
        };
        let ids: Vec<_> = [first]
            .into_iter()
            .chain((1..NODES as u8).map(|byte| NodeId::from_bytes([byte; 16])))
            .collect();
        for id in &ids[1..] {
            apply(&mut state, |txn| Ok(txn.put(id, &worker))).unwrap();
        }
        let etcd = vec![EtcdMember { id: 1, node: Some(first), voter: true, leader: true }];
        let disks = [(first, (1, [first].into()))].into();
        Self { state, ids, dead: BTreeSet::new(), etcd, next_etcd_id: 2, disks, late: Vec::new() }
    }

    fn voters(&self) -> Vec<NodeId> {
        self.etcd.iter().filter(|member| member.voter).filter_map(|member| member.node).collect()
    }

    fn has_quorum(&self) -> bool {
        self.voters().iter().filter(|id| !self.dead.contains(id)).count() > self.voters().len() / 2
    }

    fn view(&self, overdue: Option<NodeId>) -> View {
        let alive = self.ids.iter().filter(|id| !self.dead.contains(id)).copied().collect();
        View {
            etcd: self.etcd.clone(),
            alive,
            overdue,
            now: NOW + jiff::SignedDuration::from_hours(1),
        }
    }

    fn wish(&mut self, id: NodeId, has: bool) {
        let alive = self.view(None).alive;
        let _refused = apply(&mut self.state, |txn| {
            members::check_departure(
                txn,
                if has { &[] } else { std::slice::from_ref(&id) },
                &alive,
            )?;
            nodes::set_role(txn, id, &Role::consensus(), has, NOW)
        });
    }

    fn save(&mut self, id: NodeId) {
        let generation = self.state.single::<ClusterRecord>().unwrap().roster_generation;
        let roster = self.state.all::<MemberRecord>().map(|(id, _)| *id);
        let held =
            roster.filter(|owner| members::key_held(&self.state, id, *owner).is_some()).collect();
        match self.state.get::<MemberRecord>(&id) {
            Some(_) => self.disks.insert(id, (generation, held)),
            None => self.disks.remove(&id),
        };
    }

    fn confirm(&mut self, id: NodeId) {
        if let (Some(member), Some((generation, _))) =
            (self.state.get::<MemberRecord>(&id), self.disks.get(&id))
        {
            let member =
                MemberRecord { roster_confirmed: *generation, format_level: 1, ..member.clone() };
            apply(&mut self.state, |txn| Ok(txn.put(&id, &member))).unwrap();
        }
    }

    /// Returns whether anything was pending.
    fn reconcile(&mut self, overdue: Option<NodeId>) -> bool {
        let curator = members::voters(&self.state).next().unwrap();
        for node in self.ids.clone() {
            apply(&mut self.state, |txn| {
                Ok(txn.put(&PresenceId { node, curator }, &PresenceRecord::default()))
            })
            .unwrap();
        }
        let Some((step, _)) = plan::next(&self.state, &self.view(overdue)) else { return false };
        apply(&mut self.state, |txn| plan::record(txn, &step, NOW)).unwrap();
        self.call_etcd(&step);
        self.late.push(step);
        true
    }

    fn call_etcd(&mut self, step: &Step) {
        match *step {
            Step::AddLearner(node)
                if self.etcd.iter().all(|member| member.voter && member.node != Some(node)) =>
            {
                self.etcd.push(EtcdMember {
                    id: self.next_etcd_id,
                    node: Some(node),
                    voter: false,
                    leader: false,
                });
                self.next_etcd_id += 1;
            }
            Step::Promote(id) => {
                self.etcd.iter_mut().for_each(|member| member.voter |= member.id == id)
            }
            Step::HandOver(id) => {
                self.etcd.iter_mut().for_each(|member| member.leader = member.id == id)
            }
            Step::Remove(id) => self.etcd.retain(|member| member.id != id),
            _ => {}
        }
    }

    /// Whether every majority of the voters could open all of its own, with no one else on.
    fn any_majority_opens(&self) -> bool {
        let voters = self.voters();
        let sets =
            (0..1u32 << voters.len()).filter(|set| set.count_ones() as usize > voters.len() / 2);
        let opens = |set: u32| {
            let on: Vec<_> = voters
                .iter()
                .enumerate()
                .filter(|(index, _)| set >> index & 1 == 1)
                .map(|(_, id)| id)
                .collect();
            on.iter().all(|id| {
                on.iter()
                    .any(|holder| self.disks.get(holder).is_some_and(|(_, held)| held.contains(id)))
            })
        };
        !voters.is_empty() && sets.into_iter().all(opens)
    }
}

proptest! {
    #![proptest_config(Config { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_power_cut_at_any_step_leaves_voters_that_open(steps in prop::collection::vec((0..NODES, 0..24u8), 100..400)) {
        let mut world = World::new();
        for (index, action) in steps {
            let (id, had_quorum) = (world.ids[index], world.has_quorum());
            let is_on = had_quorum && !world.dead.contains(&id);
            match action {
                0 => _ = world.dead.insert(id),
                1..=3 => _ = world.dead.remove(&id),
                4..=6 if had_quorum => world.wish(id, action != 6),
                7 if is_on => world.save(id),
                8 if is_on => world.confirm(id),
                9..=12 if had_quorum => {
                    for id in world.view(None).alive {
                        world.save(id);
                        world.confirm(id);
                    }
                }
                13 if had_quorum => {
                    let step = world.late.iter().rev().nth(index).cloned();
                    step.iter().for_each(|step| world.call_etcd(step));
                }
                14.. if had_quorum => _ = world.reconcile((action == 14).then_some(id)),
                _ => {}
            }
            prop_assert!(world.any_majority_opens());
            prop_assert!(action == 0 || !had_quorum || world.has_quorum(), "a step lost the quorum");
        }

        world.dead.clear();
        let settles = (0..200).any(|_| {
            for id in world.ids.clone() {
                world.save(id);
                world.confirm(id);
            }
            !world.reconcile(None)
        });
        let wanted = world.state.all::<NodeRecord>().filter(|(_, node)| members::is_wanted(node)).map(|(id, _)| *id);
        prop_assert!(settles && world.state.all::<MemberRecord>().all(|(_, member)| member.stage == Stage::Voter));
        prop_assert_eq!(world.voters().into_iter().collect::<BTreeSet<_>>(), wanted.collect::<BTreeSet<_>>());
        prop_assert!(world.disks.iter().all(|(id, (_, held))| held.contains(id) == (world.voters().len() == 1)));
    }
}

#[test]
fn the_format_level_rises_only_when_every_member_serves_the_next() {
    let mut world = World::new();
    let second = world.ids[1];
    world.wish(second, true);
    while world.reconcile(None) {
        for id in world.voters().into_iter().chain([second]) {
            world.save(id);
            world.confirm(id);
        }
    }
    for (id, level) in [(world.ids[0], 1), (second, 2)] {
        let member = MemberRecord {
            format_level: 2,
            ..world.state.get::<MemberRecord>(&id).unwrap().clone()
        };
        apply(&mut world.state, |txn| Ok(txn.put(&id, &member))).unwrap();
        world.reconcile(None);
        assert_eq!(world.state.single::<FormatRecord>().unwrap().level, level);
    }
}
