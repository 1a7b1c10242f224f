//! Chooses the next step from the current members towards the wanted members.
//!
//! After a power cut at any step, the voters can still unlock each other. A member's stage only moves forward, and
//! etcd never reuses a member's id. So if a former leader takes a step late, the records still allow that step.

use std::time::Duration;

use hearth_model::{NodeId, Refusal, Stage};
use jiff::Timestamp;

use super::members::{Alive, is_wanted, names, voters};
use super::nodes;
use crate::records::*;
use crate::store::{EtcdMember, State, Txn};

/// More would only make each write slower.
const MAX_MEMBERS: usize = 9;
const LONGEST_PAUSE: Duration = Duration::from_mins(10);

/// What the records do not say.
pub(crate) struct View {
    pub etcd: Vec<EtcdMember>,
    pub alive: Alive,
    /// A member that has had long enough to become a voter.
    pub overdue: Option<NodeId>,
    pub now: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    Admit(NodeId),
    Advance(NodeId, Stage),
    /// Sends away a member that has not become a voter.
    Evict(NodeId, &'static str),
    /// Takes a member that is out of etcd out of the roster.
    Forget(NodeId),
    RaiseLevel(u32),
    AddLearner(NodeId),
    /// These three have etcd's own ids.
    Promote(u64),
    HandOver(u64),
    Remove(u64),
    Wait,
}

/// The step, and words for what is going on. `None` means that all is as it should be.
pub(crate) fn next(state: &State, view: &View) -> Option<(Step, String)> {
    let plan =
        Plan { state, view, generation: state.single::<ClusterRecord>().ok()?.roster_generation };
    (plan.catch_up().or_else(|| plan.send_away()).or_else(|| plan.shrink()))
        .or_else(|| plan.grow())
        .or_else(|| plan.admit())
        .or_else(|| plan.await_confirmation(voters(state)))
        .or_else(|| plan.raise_level())
}

/// Takes a step that changes records. The others are calls to etcd.
pub(crate) fn record(txn: &mut Txn, step: &Step, now: Timestamp) -> Result<(), Refusal> {
    let cluster = txn.single::<ClusterRecord>()?;
    let generation = cluster.roster_generation + 1;
    let advance = |txn: &mut Txn, id, stage| {
        txn.get::<MemberRecord>(id)
            .map(|member| txn.put(id, &MemberRecord { stage, ..member.clone() }))
    };
    match step {
        Step::Admit(id) => {
            txn.get::<NodeRecord>(id);
            txn.put(
                id,
                &MemberRecord {
                    stage: Stage::Joining,
                    since: generation,
                    roster_confirmed: 0,
                    format_level: 0,
                    ..Default::default()
                },
            );
        }
        Step::Advance(id, stage) => {
            advance(txn, id, *stage);
            if *stage == Stage::Voter {
                txn.delete::<EvictionRecord>(id);
            }
        }
        Step::Evict(id, cause) => {
            advance(txn, id, Stage::Leaving);
            let count =
                txn.get::<EvictionRecord>(id).map_or(0, |earlier| earlier.count).saturating_add(1);
            txn.put(id, &EvictionRecord { count, time: now, cause: (*cause).into() });
        }
        Step::Forget(id) => {
            let is_final = txn.get::<MemberRecord>(id).is_some_and(|member| member.decommission);
            txn.delete::<MemberRecord>(id);
            if let Some(node) = txn.get::<NodeRecord>(id) {
                let node = NodeRecord { left_roster: Some(generation), ..node.clone() };
                txn.put(id, &if is_final { nodes::decommissioned(node) } else { node });
            }
        }
        Step::RaiseLevel(level) => {
            txn.put(&Only, &FormatRecord { level: *level });
            return Ok(());
        }
        _ => return Ok(()),
    }
    txn.put(&Only, &ClusterRecord { roster_generation: generation, ..cluster.clone() });
    Ok(())
}

struct Plan<'a> {
    state: &'a State,
    view: &'a View,
    generation: u64,
}

impl Plan<'_> {
    /// Brings the records up to what etcd has done.
    fn catch_up(&self) -> Option<(Step, String)> {
        let is_stray = |one: &&EtcdMember| {
            one.node.is_none_or(|id| self.state.get::<MemberRecord>(&id).is_none())
        };
        if let Some(stray) = self.view.etcd.iter().filter(is_stray).find(|one| !one.voter) {
            return Some((
                Step::Remove(stray.id),
                "removing a learner that is not in the roster".into(),
            ));
        }
        self.members().find_map(|(id, member)| {
            let stage = match (member.stage, self.in_etcd(id).map(|one| one.voter)) {
                (Stage::Joining, Some(_)) => Stage::Learner,
                (Stage::Learner, Some(true)) => Stage::Voter,
                (Stage::Learner | Stage::Voter, None) => Stage::Leaving,
                _ => return None,
            };
            Some((Step::Advance(id, stage), format!("{} is now {stage}", self.state.name(&id))))
        })
    }

    fn send_away(&self) -> Option<(Step, String)> {
        self.members().find_map(|(id, member)| {
            let is_wanted = self.state.get::<NodeRecord>(&id).is_some_and(is_wanted);
            let step = match member.stage {
                Stage::Leaving => return None,
                Stage::Voter if is_wanted && !member.rejoin => return None,
                Stage::Voter
                    if !voters(self.state)
                        .any(|other| other != id && self.view.alive.contains(&other)) =>
                {
                    return None;
                }
                Stage::Voter => Step::Advance(id, Stage::Leaving),
                _ if !is_wanted => Step::Advance(id, Stage::Leaving),
                _ if member.rejoin => Step::Evict(id, "its etcd is not running"),
                _ if self.view.overdue == Some(id) => {
                    Step::Evict(id, "it did not catch up in time")
                }
                _ => return None,
            };
            Some((step, format!("{} will leave", self.state.name(&id))))
        })
    }

    fn shrink(&self) -> Option<(Step, String)> {
        let leaving =
            self.members().filter(|(_, member)| member.stage == Stage::Leaving).map(|(id, _)| id);
        // The dead go first: each one's going makes the quorum easier.
        let id = leaving.min_by_key(|id| self.view.alive.contains(id))?;
        let name = self.state.name(&id);
        // The last voter must have its own key on disk before the other goes.
        if voters(self.state).count() == 1
            && let Some(wait) = self.await_confirmation(voters(self.state))
        {
            return Some(wait);
        }
        let Some(member) = self.in_etcd(id) else {
            return Some((Step::Forget(id), format!("{name} is out of etcd")));
        };
        let others = self.view.etcd.iter().filter(|one| one.voter && one.id != member.id);
        let (up, down): (Vec<_>, Vec<_>) =
            others.filter_map(|one| one.node).partition(|id| self.view.alive.contains(id));
        let next_leader =
            voters(self.state).find(|id| up.contains(id)).and_then(|id| self.in_etcd(id));
        Some(match next_leader {
            Some(next_leader) if member.leader => {
                (Step::HandOver(next_leader.id), format!("{name} is handing over its leadership"))
            }
            Some(_) if !member.voter || up.len() > down.len() => {
                (Step::Remove(member.id), format!("removing {name} from etcd"))
            }
            _ => (
                Step::Wait,
                format!(
                    "{name} cannot leave while {} is down; bring that member back, or decommission it",
                    names(self.state, down)
                ),
            ),
        })
    }

    fn grow(&self) -> Option<(Step, String)> {
        let (id, _) = self
            .members()
            .find(|(_, member)| matches!(member.stage, Stage::Joining | Stage::Learner))?;
        let name = self.state.name(&id);
        self.await_confirmation(voters(self.state).chain([id])).or(Some(match self.in_etcd(id) {
            None => (Step::AddLearner(id), format!("adding {name} as a learner")),
            Some(member) if self.view.alive.contains(&id) => {
                (Step::Promote(member.id), format!("{name} is catching up"))
            }
            Some(_) => (Step::Wait, format!("the learner {name} is down")),
        }))
    }

    fn admit(&self) -> Option<(Step, String)> {
        let waiting = self
            .state
            .all::<NodeRecord>()
            .filter(|(id, node)| is_wanted(node) && self.state.get::<MemberRecord>(id).is_none());
        let evictions =
            |id| self.state.get::<EvictionRecord>(id).map_or(0, |eviction| eviction.count);
        let (id, blocker) = (waiting.map(|(id, _)| (id, self.blocker(*id))))
            .min_by_key(|(id, blocker)| (blocker.is_some(), evictions(id), self.state.name(id)))?;
        let name = self.state.name(id);
        let down: Vec<_> = voters(self.state).filter(|id| !self.view.alive.contains(id)).collect();
        let blocker = blocker
            .or((self.members().count() >= MAX_MEMBERS)
                .then(|| format!("a cluster has at most {MAX_MEMBERS} members")))
            .or((!down.is_empty()).then(|| {
                format!(
                    "{} is down; bring that member back, or decommission it",
                    names(self.state, down)
                )
            }));
        Some(match blocker {
            Some(why) => (Step::Wait, format!("{name} cannot become a member yet: {why}")),
            None => (Step::Admit(*id), format!("{name} will become a member")),
        })
    }

    fn blocker(&self, id: NodeId) -> Option<String> {
        if !self.state.is_present(id) {
            return Some("it is not connected".into());
        }
        let has_rotated = self.state.get::<RotationRecord>(&Only).is_some();
        if !super::services::can_keep(self.state, id)
            || has_rotated && super::rotation::progress::is_too_old(self.state, id)
        {
            return Some("its release does not know all that the cluster uses; update it".into());
        }
        let eviction = self.state.get::<EvictionRecord>(&id)?;
        let pause = Duration::from_secs(4u64.saturating_pow(eviction.count)).min(LONGEST_PAUSE);
        (self.view.now.duration_since(eviction.time).unsigned_abs() < pause)
            .then(|| format!("it was evicted, because {}, and will be tried again", eviction.cause))
    }

    fn await_confirmation(&self, needed: impl Iterator<Item = NodeId>) -> Option<(Step, String)> {
        let is_behind = |id: &NodeId| {
            self.state
                .get::<MemberRecord>(id)
                .is_some_and(|member| member.roster_confirmed < self.generation)
        };
        let behind: Vec<_> = needed.filter(is_behind).collect();
        (!behind.is_empty()).then(|| {
            (Step::Wait, format!("waiting for {} to confirm the roster", names(self.state, behind)))
        })
    }

    fn raise_level(&self) -> Option<(Step, String)> {
        let served = self.members().map(|(_, member)| member.format_level).min()?;
        (served > self.state.single::<FormatRecord>().ok()?.level).then(|| {
            (Step::RaiseLevel(served), format!("raising the store's format level to {served}"))
        })
    }

    fn members(&self) -> impl Iterator<Item = (NodeId, &MemberRecord)> {
        self.state.all::<MemberRecord>().map(|(id, member)| (*id, member))
    }

    fn in_etcd(&self, id: NodeId) -> Option<&EtcdMember> {
        self.view.etcd.iter().find(|member| member.node == Some(id))
    }
}
