//! Carries out the plan for the members.
//!
//! The curator whose etcd leads is the one that acts, so there is no second election. It looks only
//! while something is pending.

use std::time::Duration;

use hearth_model::{NodeId, Reason, Refusal, Stage};
use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use crate::Curator;
use crate::audit::{Deed, Target};
use crate::records::{ClusterRecord, MemberRecord, NodeRecord};
use crate::rules::members::{self, Alive};
use crate::rules::plan::{self, Step, View};
use crate::store::{State, Txn};

/// How long a new member has to become a voter: while its etcd is silent, and while it is heard from.
const SILENT_PATIENCE: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_mins(10);

impl Curator {
    pub(crate) fn alive(&self, state: &State) -> Alive {
        let members = state.all::<MemberRecord>().map(|(id, _)| *id);
        members
            .filter(|id| *id == self.0.settings.node_id || (self.0.settings.is_linked)(*id))
            .collect()
    }

    /// etcd's members, as they were at some time after this call began. The cache is as current.
    pub(crate) async fn view(&self) -> Result<View, Refusal> {
        self.store().sync().await?;
        let etcd = self
            .store()
            .etcd()
            .members()
            .await
            .map_err(|refusal| Refusal::new(Reason::Unavailable, refusal.message))?;
        Ok(View {
            etcd,
            alive: self.alive(&self.store().cached()),
            overdue: None,
            now: Timestamp::now(),
        })
    }
}

pub(crate) async fn run(curator: Curator) -> anyhow::Result<()> {
    let changes = curator.store().changes().clone();
    let (mut everyone, mut nodes) = (changes.subscribe(None), changes.node_feed());
    let mut reconciler = Reconciler {
        curator: curator.clone(),
        newcomer: None,
        last_words: String::new(),
        last_hitch: None,
    };
    let mut changed = Instant::now();
    loop {
        let is_pending = reconciler
            .step()
            .await
            .inspect_err(|refusal| tracing::debug!("{refusal}"))
            .unwrap_or(true);
        let news = async {
            loop {
                let id = tokio::select! {
                    () = everyone.changed() => return,
                    id = nodes.recv() => id,
                };
                let state = curator.store().cached();
                let matters = |id| {
                    state.get::<MemberRecord>(&id).is_some()
                        || state.get::<NodeRecord>(&id).is_some_and(members::is_wanted)
                };
                if id.map_or(true, matters) {
                    return;
                }
            }
        };
        let pause =
            (changed.elapsed() / 20).clamp(Duration::from_millis(50), Duration::from_secs(1));
        if timeout(if is_pending { pause } else { Duration::MAX }, news).await.is_ok() {
            changed = Instant::now();
        }
    }
}

struct Reconciler {
    curator: Curator,
    /// The member that is yet to vote, the generation in which it came in, and when that was seen.
    newcomer: Option<(NodeId, u64, Instant)>,
    last_words: String,
    /// Why etcd did not take the last step. It is logged once, however often the step is tried.
    last_hitch: Option<String>,
}

impl Reconciler {
    /// Returns whether anything is pending.
    async fn step(&mut self) -> Result<bool, Refusal> {
        let store = self.curator.store().clone();
        let generation = store.cached().single::<ClusterRecord>()?.roster_generation;
        let mut view = self.curator.view().await?;
        view.overdue = self.overdue(&store.cached(), &view.alive);
        let leads = view
            .etcd
            .iter()
            .any(|member| member.leader && member.node == Some(self.curator.0.settings.node_id));
        if !leads {
            return Ok(plan::next(&store.cached(), &view).is_some());
        }
        let decide = |txn: &mut Txn| {
            // Records that have moved on since must not be judged by the older list of etcd's members.
            if members::guard(txn)?.roster_generation != generation {
                return Ok(Some((Step::Wait, self.last_words.clone())));
            }
            let next = plan::next(txn.unguarded(), &view);
            if let Some((step, words)) = &next {
                plan::record(txn, step, view.now)?;
                if txn.has_writes() {
                    let (action, target) = match step {
                        Step::Admit(id)
                        | Step::Advance(id, _)
                        | Step::Evict(id, _)
                        | Step::Forget(id) => ("member.change", Target::node(txn.unguarded(), *id)),
                        _ => ("cluster.upgrade", Target::default()),
                    };
                    txn.describe(words);
                    Deed::by_cluster(action).record(txn, &target);
                }
            }
            Ok(next)
        };
        let Some((step, words)) = store.transact(decide).await? else { return Ok(false) };
        if words != self.last_words {
            tracing::info!("{words}");
            self.last_words = words;
        }
        let outcome = match step {
            Step::AddLearner(id) => store.etcd().add_learner(id).await,
            Step::Promote(member) => store.etcd().promote(member).await,
            Step::HandOver(member) => store.etcd().hand_over(member).await,
            Step::Remove(member) => store.etcd().remove(member).await,
            Step::Wait => return Ok(true),
            _ => Ok(()),
        };
        let hitch = outcome.as_ref().err().map(|refusal| format!("{}: {refusal}", self.last_words));
        if let Some(hitch) = hitch.as_ref().filter(|_| hitch != self.last_hitch) {
            tracing::info!("{hitch}");
        }
        self.last_hitch = hitch;
        outcome?;
        hearth_faults::point(format_args!("membership {generation}: {}", self.last_words));
        Ok(true)
    }

    fn overdue(&mut self, state: &State, alive: &Alive) -> Option<NodeId> {
        let (id, member) = state
            .all::<MemberRecord>()
            .find(|(_, member)| matches!(member.stage, Stage::Joining | Stage::Learner))?;
        self.newcomer.take_if(|(known, since, _)| (*known, *since) != (*id, member.since));
        let (.., seen) = self.newcomer.get_or_insert((*id, member.since, Instant::now()));
        (seen.elapsed() > if alive.contains(id) { PATIENCE } else { SILENT_PATIENCE })
            .then_some(*id)
    }
}
