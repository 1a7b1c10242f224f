//! Takes the steps that `rules::plan` chooses for a change of members.
//!
//! Only the curator on the etcd leader acts, so there is no second election. It checks only while a change is
//! pending.

use std::sync::Arc;
use std::time::Duration;

use hearth_model::{NodeId, Reason, Refusal, Stage};
use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use crate::audit::{AuditEvent, Target};
use crate::records::{ClusterRecord, MemberRecord, NodeRecord};
use crate::rules::members::{self, Alive};
use crate::rules::plan::{self, Step, View};
use crate::store::{State, Store, Txn};

/// How long a new member has to become a voter: while its etcd is silent, and while it is heard from.
const SILENT_DEADLINE: Duration = Duration::from_secs(30);
const DEADLINE: Duration = Duration::from_mins(10);

/// The members as this one sees them: the records, etcd's own list, and who is heard from.
pub(crate) struct Members {
    pub store: Store,
    pub node_id: NodeId,
    pub is_linked: Arc<dyn Fn(NodeId) -> bool + Send + Sync>,
}

impl Members {
    pub(crate) fn alive(&self, state: &State) -> Alive {
        let members = state.all::<MemberRecord>().map(|(id, _)| *id);
        members.filter(|id| *id == self.node_id || (self.is_linked)(*id)).collect()
    }

    /// etcd's members, as they were at some time after this call began. The cache is as current.
    pub(crate) async fn view(&self) -> Result<View, Refusal> {
        self.store.sync().await?;
        let etcd = self
            .store
            .etcd()
            .members()
            .await
            .map_err(|refusal| Refusal::new(Reason::Unavailable, refusal.message))?;
        Ok(View {
            etcd,
            alive: self.alive(&self.store.cached()),
            overdue: None,
            now: Timestamp::now(),
        })
    }
}

pub(crate) async fn run(members: &Members) -> anyhow::Result<()> {
    let changes = members.store.changes().clone();
    let (mut everyone, mut nodes) = (changes.subscribe(None), changes.node_feed());
    let mut reconciler =
        Reconciler { members, newcomer: None, last_step: String::new(), last_failure: None };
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
                // The next step looks at all nodes, which makes up for the rest of the feed too.
                if id.is_err() {
                    nodes = nodes.resubscribe();
                }
                let state = members.store.cached();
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

struct Reconciler<'a> {
    members: &'a Members,
    /// The member that is yet to vote, the generation in which it came in, and when that was seen.
    newcomer: Option<(NodeId, u64, Instant)>,
    last_step: String,
    /// Why etcd did not take the last step. It is logged once, however often the step is tried.
    last_failure: Option<String>,
}

impl Reconciler<'_> {
    /// Returns whether anything is pending.
    async fn step(&mut self) -> Result<bool, Refusal> {
        let store = self.members.store.clone();
        let generation = store.cached().single::<ClusterRecord>()?.roster_generation;
        let mut view = self.members.view().await?;
        view.overdue = self.overdue(&store.cached(), &view.alive);
        let leads = view
            .etcd
            .iter()
            .any(|member| member.leader && member.node == Some(self.members.node_id));
        if !leads {
            return Ok(plan::next(&store.cached(), &view).is_some());
        }
        let decide = |txn: &mut Txn| {
            // Records that have moved on since must not be judged by the older list of etcd's members.
            if members::guard(txn)?.roster_generation != generation {
                return Ok(Some((Step::Wait, self.last_step.clone())));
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
                    AuditEvent::by_cluster(action).record(txn, &target);
                }
            }
            Ok(next)
        };
        let Some((step, words)) = store.transact(decide).await? else { return Ok(false) };
        if words != self.last_step {
            tracing::info!("{words}");
            self.last_step = words;
        }
        let outcome = match step {
            Step::AddLearner(id) => store.etcd().add_learner(id).await,
            Step::Promote(member) => store.etcd().promote(member).await,
            Step::HandOver(member) => store.etcd().hand_over(member).await,
            Step::Remove(member) => store.etcd().remove(member).await,
            Step::Wait => return Ok(true),
            _ => Ok(()),
        };
        let failure =
            outcome.as_ref().err().map(|refusal| format!("{}: {refusal}", self.last_step));
        if let Some(failure) = failure.as_ref().filter(|_| failure != self.last_failure) {
            tracing::info!("{failure}");
        }
        self.last_failure = failure;
        outcome?;
        hearth_faults::point(format_args!("membership {generation}: {}", self.last_step));
        Ok(true)
    }

    fn overdue(&mut self, state: &State, alive: &Alive) -> Option<NodeId> {
        let (id, member) = state
            .all::<MemberRecord>()
            .find(|(_, member)| matches!(member.stage, Stage::Joining | Stage::Learner))?;
        self.newcomer.take_if(|(known, since, _)| (*known, *since) != (*id, member.since));
        let (.., seen) = self.newcomer.get_or_insert((*id, member.since, Instant::now()));
        (seen.elapsed() > if alive.contains(id) { DEADLINE } else { SILENT_DEADLINE })
            .then_some(*id)
    }
}
