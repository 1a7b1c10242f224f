//! Decides whether this member's copy of the store may be served. The curator runs only while the copy may be served.
//!
//! Raft misses two faults. The first is a disk that is rolled back far enough to form its own quorum. The roster's
//! generation shows that fault. The second is a record that has changed on disk, since each member judges a
//! transaction by its own copy. Comparing hashes shows that fault. The checks run before the curator starts, and
//! repeat while it runs.

mod learner;
mod verdict;

use std::cmp::Ordering;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use hearth_curator::{Digest, Etcd, StoreKeys};
use hearth_model::{NodeId, Refusal};
use hearth_proto::v1::{DigestReply, DigestRequest};
use hearth_supervisor::{Context, Published};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use verdict::{Answer, Replica, Verdict, judge};

use super::member::{LearnerCopy, Member};
use crate::net::peers::DigestJob;
use crate::state::StoreFault;
use crate::status::Topic;

/// How often the members' revisions are compared, which costs next to nothing.
const INTERVAL: Duration = Duration::from_secs(5);
/// Hashes are compared again after this many times as long as one took to make, within the longest pause.
const HASH_SHARE: u32 = 500;
/// A debug build hashes so slowly that its pause would always be minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(if cfg!(debug_assertions) { 15 } else { 600 });
/// A wait for the others is not worth a word until then.
const QUIET: Duration = Duration::from_secs(3);
/// One for each of the other members, and as many that wait.
const MAX_JOBS: usize = 8;

struct Checker {
    member: Member,
    etcd: Etcd,
    keys: StoreKeys,
    clearance: Mutex<Option<Published<()>>>,
    /// With its revision, and when it was finished.
    last_digest: tokio::sync::Mutex<Option<(i64, Instant, Digest)>>,
}

pub(super) async fn run(member: Member, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let (etcd, _socket) = member.state.etcd.wait().await;
    let (sender, jobs) = mpsc::channel(MAX_JOBS);
    let _published = member.peers.digest_jobs.publish(sender);
    let (keys, clearance, last_digest) = (member.store()?.keys, Mutex::default(), None.into());
    let checker = Checker { keys, member, etcd, clearance, last_digest };
    let answer = ReceiverStream::new(jobs).for_each_concurrent(MAX_JOBS, |job| checker.answer(job));
    let (never, ()) = tokio::join!(checker.run().boxed(), answer.boxed());
    match never {}
}

impl Checker {
    async fn run(&self) -> Infallible {
        if self.fault().is_none() {
            let fault = self.find_fault().await;
            self.clear(false);
            // The next start would find the fault again.
            if let Err(error) = self.member.record_fault(fault).await {
                tracing::warn!("{error}");
            }
        }
        // A leader would send its copy to whoever falls behind, and its curator changes the members.
        loop {
            let others = self.etcd.voters().await.unwrap_or_default();
            self.step_down(others).await;
            sleep(Duration::from_millis(500)).await;
        }
    }

    async fn find_fault(&self) -> StoreFault {
        let Member { status, cluster, .. } = &self.member;
        let mut directory = cluster.directory.subscribe();
        let (mut hash_due, mut last_sound) = (Instant::now(), Instant::now());
        tokio::select! {
            () = self.etcd.serving() => {}
            never = self.check_as_learner() => match never {},
        }
        self.member.note(|condition| condition.learner = LearnerCopy::Matches);
        loop {
            let seen = directory.borrow_and_update().roster;
            let round = async {
                // It was committed before this read began, so any copy of the real store has it.
                let own = self.etcd.roster_version(&self.keys).await?;
                if own.is_some_and(|own| own.epoch == seen.epoch && own < seen) {
                    // A diverged copy misses changes too. That member keeps its vote, and a stale one must not.
                    let verdict = self.compare(true).await?.0;
                    return Ok::<_, Refusal>(Some(verdict).filter(|it| *it != Verdict::Sound));
                }
                let is_due = !self.is_cleared() || Instant::now() >= hash_due;
                if !is_due && self.compare(false).await?.0 == Verdict::Sound {
                    return Ok(Some(Verdict::Sound));
                }
                // A hash that fails for overload must not be tried again at once.
                hash_due = Instant::now() + LONGEST_PAUSE / 10;
                let (verdict, cost) = self.compare(true).await?;
                // Each member's round has all the others hash too, so the rounds must not fall together.
                let pause = (cost * HASH_SHARE).min(LONGEST_PAUSE);
                hash_due = Instant::now() + pause.mul_f64(1.0 - fastrand::f64() / 2.0);
                Ok(Some(verdict))
            };
            let outcome = tokio::select! {
                outcome = round => outcome,
                // A slow member must not hold up that news.
                () = cluster.directory.roster_after(seen) => continue,
            };
            let mut warning = None;
            let wait = match outcome {
                Ok(None) => return StoreFault::Stale,
                Ok(Some(Verdict::Diverged)) => return StoreFault::Diverged,
                Ok(Some(Verdict::Sound)) => None,
                Ok(Some(Verdict::Contested(others))) => {
                    warning = Some(self.describe_dispute(&others, "serves meanwhile"));
                    hash_due = Instant::now();
                    None
                }
                Ok(Some(Verdict::Disputed(others, yields))) => {
                    self.clear(false);
                    if yields {
                        self.step_down(others.clone()).await;
                    }
                    Some(self.describe_dispute(&others, "does not serve for now"))
                }
                Ok(Some(Verdict::Unheard)) => Some(
                    "this member waits to compare its copy of the store with the other members' copies".into(),
                ),
                // That etcd does not serve is for its own runnable to say.
                Err(_) => {
                    sleep(pause_since(last_sound)).await;
                    continue;
                }
            };
            if wait.is_some() {
                status.note(Topic::Store, wait.filter(|_| last_sound.elapsed() > QUIET));
                sleep(pause_since(last_sound)).await;
                continue;
            }
            status.note(Topic::Store, warning);
            self.clear(true);
            let is_sole = cluster.roster().is_none_or(|roster| roster.is_sole());
            let pause = if is_sole { Duration::MAX } else { INTERVAL };
            let _ = timeout(pause, cluster.directory.roster_after(seen)).await;
            last_sound = Instant::now();
        }
    }

    /// Asks the other voters. Returns the verdict, and how long this member's own hash took. With no hashes,
    /// anything but full agreement is disputed, and only calls for a round with them.
    async fn compare(&self, wants_hash: bool) -> Result<(Verdict, Duration), Refusal> {
        if self.member.cluster.roster().is_none_or(|roster| roster.is_sole()) {
            return Ok((Verdict::Sound, Duration::ZERO));
        }
        let (revision, voters) = (self.etcd.latest_revision().await?, self.etcd.voters().await?);
        let request = DigestRequest { revision, wants_hash };
        let mut asked = FuturesUnordered::new();
        for id in voters.iter().filter(|id| **id != self.id()) {
            asked.push(self.ask(*id, request).boxed());
        }

        let (started, mut answers) = (Instant::now(), Vec::new());
        let own = async {
            match wants_hash && voters.len() > 1 {
                true => self.digest(revision).await.map(Some),
                false => Ok(None),
            }
        };
        // The others hash meanwhile.
        let mut own = Box::pin(own);
        let digest = loop {
            tokio::select! {
                digest = &mut own => break digest?,
                Some(answer) = asked.next() => answers.extend(answer),
            }
        };
        let cost = started.elapsed();
        let own = Replica {
            progress: Ordering::Equal,
            hash: digest.map(|digest| digest.hash.into()).unwrap_or_default(),
            damaged: digest.map_or(0, |digest| digest.damaged),
            verified: self.is_cleared(),
        };
        let count_alike = |answers: &[Answer]| {
            answers
                .iter()
                .filter(|(_, copy)| copy.as_ref().is_some_and(|it| it.is_like(&own)))
                .count()
        };
        // Once a majority agrees, a member that is away is not waited for.
        while count_alike(&answers) < voters.len() / 2
            && let Some(answer) = asked.next().await
        {
            answers.extend(answer);
        }
        let verdict = match judge(&own, &answers, voters.len()) {
            Verdict::Diverged if !wants_hash => Verdict::Disputed(Vec::new(), false),
            verdict => verdict,
        };
        Ok((verdict, cost))
    }

    async fn ask(&self, id: NodeId, request: DigestRequest) -> Option<Answer> {
        let own = request.revision;
        let answer = self.ask_once(id, own, request).await;
        if answer.is_some() || !request.wants_hash {
            return answer;
        }
        // A copy that has missed changes may be at a revision that the other has compacted, and so cannot hash. That
        // the other is further on says enough. A hash of its latest revision then counts its damaged records.
        let is_ahead = |(_, copy): &Answer| copy.as_ref().is_some_and(|it| it.progress.is_gt());
        let ask =
            |wants_hash| self.ask_once(id, own, DigestRequest { revision: i64::MAX, wants_hash });
        ask(false).await.filter(is_ahead)?;
        ask(true).await.filter(is_ahead)
    }

    /// `own` is this member's revision, from before the call.
    async fn ask_once(&self, id: NodeId, own: i64, request: DigestRequest) -> Option<Answer> {
        let reply = self.member.peers.ask_digest(id, request).await.ok()?;
        if reply.abstains {
            return Some((id, None));
        }
        // Its read came between two of this member's, so a copy of the same store gives a revision between them.
        let progress = match reply.revision {
            theirs if theirs < own => Ordering::Less,
            theirs if theirs > self.etcd.latest_revision().await.ok()? => Ordering::Greater,
            _ => Ordering::Equal,
        };
        let DigestReply { hash, damaged, verified, .. } = reply;
        Some((id, Some(Replica { progress, hash, damaged, verified })))
    }

    async fn answer(&self, (request, reply): DigestJob) {
        let answer = async {
            if self.fault().is_some() {
                return Ok(DigestReply { abstains: true, ..Default::default() });
            }
            let (revision, verified) = (self.etcd.latest_revision().await?, self.is_cleared());
            let mut answer = DigestReply { revision, verified, ..Default::default() };
            if request.wants_hash {
                let at = request.revision.min(revision);
                let Digest { hash, damaged } = self.digest(at).await?;
                answer.damaged = damaged;
                if at == request.revision {
                    answer.hash = hash.into();
                }
            }
            Ok::<_, Refusal>(answer)
        };
        // With no reply, the caller asks again.
        if let Ok(answer) = answer.await {
            let _ = reply.send(answer);
        }
    }

    /// One at a time, which leaves etcd time for its leases. Members that start together ask for the same revision.
    async fn digest(&self, revision: i64) -> Result<Digest, Refusal> {
        let (asked, mut last) = (Instant::now(), self.last_digest.lock().await);
        match *last {
            Some((of, finished, digest)) if of == revision && finished > asked => Ok(digest),
            _ => {
                let digest = self.etcd.digest(&self.keys, revision).await?;
                *last = Some((revision, Instant::now(), digest));
                Ok(digest)
            }
        }
    }

    async fn step_down(&self, mut successors: Vec<NodeId>) {
        successors.retain(|id| self.member.peers.is_linked(*id));
        if let Err(refusal) = self.etcd.step_down(&successors).await {
            tracing::debug!("{refusal}");
        }
    }

    fn describe_dispute(&self, others: &[NodeId], effect: &str) -> String {
        let roster = self.member.cluster.roster();
        let members = roster.iter().flat_map(|roster| &roster.members);
        let names: Vec<_> = members
            .filter(|member| others.contains(&member.node_id))
            .map(ToString::to_string)
            .collect();
        format!(
            "this member's copy of the store differs from the copy on {}. No majority shows which copy is right, and \
             this member {effect}; start or upgrade the other members. If there are none, see the runbook \
             \"Members disagree\"",
            names.join(" and ")
        )
    }

    fn clear(&self, is_cleared: bool) {
        let mut clearance = self.clearance.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        if is_cleared != clearance.is_some() {
            *clearance = is_cleared.then(|| self.member.state.cleared.publish(()));
        }
    }

    fn is_cleared(&self) -> bool {
        self.member.state.cleared.get().is_some()
    }

    fn fault(&self) -> Option<StoreFault> {
        self.member.state.condition.borrow().fault
    }

    fn id(&self) -> NodeId {
        self.member.storage.configuration().identity.node_id
    }
}

fn pause_since(start: Instant) -> Duration {
    (start.elapsed() / 10).clamp(Duration::from_millis(20), INTERVAL / 2)
}

impl StoreFault {
    pub(super) fn describe(self) -> String {
        let what = match self {
            Self::Stale => "is from before a change of members, so its disk may be an old copy",
            Self::Diverged => "differs from the other members' copies",
        };
        format!(
            "this member's copy of the store {what}. This member has stopped serving, and asks to be added again as \
             a learner. The other members need a quorum to add it. If they have no quorum, see the runbook \
             \"Members disagree\""
        )
    }
}
