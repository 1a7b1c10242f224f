//! A learner is promoted only once its copy of the store matches a voter's.
//!
//! etcd may fill a learner by replaying the log. If a sole member has judged a transaction by a damaged
//! record, the replay gives another store, and two such learners would outvote the member.

use std::convert::Infallible;

use futures_util::future::join_all;
use hearth_model::NodeId;
use hearth_proto::v1::DigestRequest;
use tokio::time::{Instant, sleep};

use super::{Checker, pause_since};
use crate::status::Topic;
use crate::workers::consensus::member::LearnerCopy;

impl Checker {
    pub(super) async fn check_as_learner(&self) -> Infallible {
        let started = Instant::now();
        loop {
            let condition = self.member.state.condition.borrow().clone();
            if condition.joins.is_some() && condition.learner != LearnerCopy::Matches {
                self.compare_as_learner().await;
            }
            sleep(pause_since(started)).await;
        }
    }

    async fn compare_as_learner(&self) {
        let Some(roster) = self.member.cluster.roster() else { return };
        let others: Vec<_> = roster.others(self.id()).map(|member| member.node_id).collect();
        let mut asked = Vec::new();
        for id in others {
            asked.push(self.compare_with(id));
        }
        let outcomes = join_all(asked).await;
        let has = |outcome| outcomes.contains(&Some(outcome));
        let copy = if has(Some(true)) || outcomes.iter().all(|outcome| *outcome == Some(None)) {
            LearnerCopy::Matches
        } else if has(Some(false)) {
            LearnerCopy::Differs
        } else {
            return;
        };
        self.member.note(|condition| condition.learner = copy);
        let words = "this learner's copy of the store differs from the voters' copies, so the learner is not \
            promoted. A voter's disk has changed a record. See the runbook \"Members disagree\"";
        let problem = (copy == LearnerCopy::Differs).then(|| words.into());
        self.member.status.note(Topic::Store, problem);
    }

    /// Whether the two copies are alike, or `Some(None)` if the voter abstains. `None` if it is too early to say.
    async fn compare_with(&self, id: NodeId) -> Option<Option<bool>> {
        let ask = |request| self.member.peers.ask_digest(id, request);
        let theirs = ask(DigestRequest::default()).await.ok()?;
        if theirs.abstains {
            return Some(None);
        }
        let revision = self.etcd.local_revision().await.ok()?.min(theirs.revision);
        let (own, reply) = tokio::join!(
            self.etcd.digest(&self.keys, revision),
            ask(DigestRequest { revision, wants_hash: true })
        );
        let is_alike = reply.ok().filter(|reply| !reply.abstains)?.hash == own.ok()?.hash;
        (!is_alike || revision == theirs.revision).then_some(Some(is_alike))
    }
}
