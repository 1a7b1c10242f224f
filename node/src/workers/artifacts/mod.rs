//! Keeps the artifacts that the node is assigned on its disk, and removes the others.
//!
//! This file decides what is done when. [`fetch`] completes one artifact from the [`source`]s, [`scrub`] looks for
//! damage, [`collect`] removes, and [`share`] serves the site's other nodes. With no artifact, no timer is set.

mod collect;
mod fetch;
mod scrub;
mod share;
mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, select_all};
use hearth_artifact::{Part, Reserve, Store, blocking};
use hearth_model::artifact::Digest;
use hearth_model::{Address, ArtifactContents, Reason, Refusal};
use hearth_proto::convert::list_to_wire;
use hearth_proto::v1;
use hearth_supervisor::{Backoff, Context, Latest};
pub(crate) use share::{Sharing, service};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use self::collect::Collector;
use self::fetch::{Fetch, Tally};
use crate::session::{Assignment, Inbox, ReportPart};
use crate::state::Storage;

/// So a small artifact does not wait for a large one.
const FETCHES_AT_ONCE: usize = 2;
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(8);
const SCRUB_INTERVAL: Duration = Duration::from_hours(24);
/// Any reader can say that a copy is damaged, so it cannot have the copy checked more often than this.
const LEAST_SCRUB_INTERVAL: Duration = Duration::from_secs(5);

/// How each assigned artifact is doing.
pub(crate) type ArtifactStatuses = watch::Sender<BTreeMap<Digest, ArtifactStatus>>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ArtifactStatus {
    Fetching,
    /// The fetch is tried again.
    Failing(String),
    Ready(PathBuf),
}

/// Opens the running system or program. An update has most of its chunks.
pub(crate) type Seed = Arc<dyn Fn() -> std::io::Result<Box<dyn Read + Send>> + Send + Sync>;

/// The whole artifacts on the disk, assigned or not.
#[derive(Default, PartialEq)]
pub(crate) struct Held(BTreeSet<Digest>);

#[derive(Clone)]
pub(crate) struct AssignedArtifacts {
    artifacts: BTreeMap<Digest, ArtifactContents>,
    reserve: Reserve,
    curators: Vec<Address>,
}

#[derive(Clone)]
pub(super) struct Artifacts {
    pub inbox: Inbox<AssignedArtifacts>,
    pub store: Store,
    pub storage: Storage,
    pub seed: Option<Seed>,
    /// These are the worker's outputs.
    pub statuses: ArtifactStatuses,
    pub held: watch::Sender<Held>,
    pub sharing: Latest<Sharing>,
}

impl From<&Assignment> for AssignedArtifacts {
    fn from(Assignment { message, .. }: &Assignment) -> Self {
        let known =
            message.artifacts.iter().filter_map(|wire| ArtifactContents::try_from(wire).ok());
        Self {
            artifacts: known.map(|contents| (contents.digest, contents)).collect(),
            reserve: if message.roster_generation == 0 { Reserve::Worker } else { Reserve::Member },
            curators: message.curators.iter().filter_map(|address| address.parse().ok()).collect(),
        }
    }
}

impl ReportPart for Held {
    fn write(&self, report: &mut v1::Report) {
        report.artifacts = list_to_wire(&self.0);
    }
}

impl ReportPart for BTreeMap<Digest, ArtifactStatus> {
    fn write(&self, report: &mut v1::Report) {
        let error = |(digest, status): (&Digest, &ArtifactStatus)| match status {
            ArtifactStatus::Failing(error) => Some((digest.to_string(), error.clone())),
            _ => None,
        };
        report.artifact_errors = self.iter().filter_map(error).collect();
    }
}

pub(super) async fn run(worker: Artifacts, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let _sharing = worker.sharing.publish(Sharing::new(&worker));
    let (mut inbox, mut changes) = (worker.inbox.clone(), worker.store.changes());
    worker.statuses.send_if_modified(|all| !std::mem::take(all).is_empty());
    // Before the first assignment, so that the first report has what is on the disk.
    worker.survey().await?;
    // The last assignment, which outlasts the connection.
    let mut assigned = inbox.wait().await.1;
    let (mut schedule, mut collector) = (Schedule::default(), Collector::default());
    loop {
        changes.mark_unchanged();
        let files = worker.survey().await?;
        schedule.update(&worker, &assigned, &files);
        collector.update(&files, &assigned, schedule.needs_old_chunks(&assigned));
        let due = schedule.start_work(&worker, assigned.reserve);
        let collection = collector.next_due();
        tokio::select! {
            () = inbox.changed() => if let Some((_, new)) = inbox.current() {
                assigned = new;
            },
            _ = changes.changed() => {}
            (digest, outcome) = schedule.next_outcome() => schedule.note(&worker, digest, outcome),
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            () = sleep_until(collection.unwrap_or_else(Instant::now)), if collection.is_some() => {
                collector.collect(&worker).await;
            }
        }
    }
}

impl Artifacts {
    /// Lists the disk, and reports what is whole.
    async fn survey(&self) -> Result<BTreeMap<Digest, bool>, Refusal> {
        let store = self.store.clone();
        let files = blocking(move || store.list()).await?;
        let held = Held(
            files.iter().filter(|(_, is_whole)| **is_whole).map(|(digest, _)| *digest).collect(),
        );
        self.held.send_if_modified(|old| std::mem::replace(old, held) != *old);
        Ok(files)
    }

    /// Returns whether that is a change.
    fn set_status(&self, digest: Digest, status: ArtifactStatus) -> bool {
        self.statuses.send_if_modified(|all| all.insert(digest, status.clone()) != Some(status))
    }
}

/// The work on each assigned artifact.
#[derive(Default)]
struct Schedule(BTreeMap<Digest, Entry>);

struct Entry {
    contents: ArtifactContents,
    /// A ready artifact's work is a scrub, and any other's is a fetch.
    is_ready: bool,
    work: Option<BoxFuture<'static, Result<(), Refusal>>>,
    due: Instant,
    scrubbed: Option<Instant>,
    backoff: Backoff,
    is_disk_full: bool,
    /// Whether the last survey found it whole.
    is_whole: bool,
    tally: Arc<Tally>,
}

impl Entry {
    fn new(contents: ArtifactContents) -> Self {
        Self {
            contents,
            is_ready: false,
            work: None,
            due: Instant::now(),
            scrubbed: None,
            backoff: Backoff::new(FIRST_RETRY, LAST_RETRY),
            is_disk_full: false,
            is_whole: false,
            tally: Arc::default(),
        }
    }
}

impl Schedule {
    fn update(
        &mut self,
        worker: &Artifacts,
        assigned: &AssignedArtifacts,
        files: &BTreeMap<Digest, bool>,
    ) {
        self.0.retain(|digest, entry| assigned.artifacts.get(digest) == Some(&entry.contents));
        worker.statuses.send_if_modified(|all| {
            let before = all.len();
            all.retain(|digest, _| self.0.contains_key(digest));
            all.len() != before
        });
        let suspects = worker.store.take_suspects();
        for (digest, contents) in &assigned.artifacts {
            let is_whole = files.get(digest) == Some(&true);
            if self.0.get(digest).is_none_or(|entry| entry.is_ready && !is_whole) {
                self.0.insert(*digest, Entry::new(*contents));
                worker.set_status(*digest, ArtifactStatus::Fetching);
            }
            let Some(entry) = self.0.get_mut(digest) else { continue };
            // A push has brought it, so a retry need not wait.
            if !std::mem::replace(&mut entry.is_whole, is_whole) && is_whole && !entry.is_ready {
                entry.due = Instant::now();
            }
            if entry.is_ready && suspects.contains(digest) {
                let soonest =
                    entry.scrubbed.map_or_else(Instant::now, |last| last + LEAST_SCRUB_INTERVAL);
                entry.due = entry.due.min(soonest);
            }
        }
    }

    /// Starts what is due, as far as there is room. Returns when more will be due.
    fn start_work(&mut self, worker: &Artifacts, reserve: Reserve) -> Option<Instant> {
        // What is whole only needs a check. One check runs at a time, and never waits for a fetch.
        let is_check = |entry: &Entry| usize::from(entry.is_whole);
        let (mut room, now) = ([FETCHES_AT_ONCE, 1], Instant::now());
        for entry in self.0.values().filter(|entry| entry.work.is_some()) {
            room[is_check(entry)] = room[is_check(entry)].saturating_sub(1);
        }
        let mut idle: Vec<_> = self.0.values_mut().filter(|entry| entry.work.is_none()).collect();
        idle.sort_by_key(|entry| (entry.is_ready, entry.due));
        let mut next = None::<Instant>;
        for entry in idle {
            if entry.due > now {
                next = Some(next.map_or(entry.due, |next| next.min(entry.due)));
            } else if let Some(left) = room[is_check(entry)].checked_sub(1) {
                room[is_check(entry)] = left;
                let (worker, contents, tally) =
                    (worker.clone(), entry.contents, entry.tally.clone());
                entry.work = Some(if entry.is_ready {
                    (entry.scrubbed, entry.due) = (Some(now), now + SCRUB_INTERVAL);
                    Box::pin(async move { scrub::in_background(&worker.store, &contents).await })
                } else {
                    Box::pin(Fetch { worker, contents, reserve, tally }.run())
                });
            }
        }
        next
    }

    async fn next_outcome(&mut self) -> (Digest, Result<(), Refusal>) {
        let (digests, work): (Vec<Digest>, Vec<_>) = self
            .0
            .iter_mut()
            .filter_map(|(digest, entry)| Some((*digest, entry.work.as_mut()?)))
            .unzip();
        if work.is_empty() {
            return std::future::pending().await;
        }
        let (outcome, index, _) = select_all(work).await;
        (digests[index], outcome)
    }

    fn note(&mut self, worker: &Artifacts, digest: Digest, outcome: Result<(), Refusal>) {
        let Some(entry) = self.0.get_mut(&digest) else { return };
        entry.work = None;
        match outcome {
            Ok(()) if entry.is_ready => {}
            Err(refusal) if entry.is_ready => {
                tracing::warn!("cannot check the artifact {digest}: {refusal}")
            }
            Ok(()) => {
                (entry.is_ready, entry.due) = (true, Instant::now() + SCRUB_INTERVAL);
                worker.set_status(
                    digest,
                    ArtifactStatus::Ready(worker.store.path(&digest, Part::Bytes)),
                );
            }
            Err(refusal) => {
                entry.due = Instant::now() + entry.backoff.next_delay();
                entry.is_disk_full = refusal.reason == Reason::LimitReached;
                if worker.set_status(digest, ArtifactStatus::Failing(refusal.message.clone())) {
                    tracing::warn!("cannot fetch the artifact {digest}: {refusal}");
                }
            }
        }
    }

    /// Whether a worker's old artifacts are worth more as a source of chunks than as free space.
    fn needs_old_chunks(&self, assigned: &AssignedArtifacts) -> bool {
        let incomplete = || self.0.values().filter(|entry| !entry.is_ready);
        assigned.reserve == Reserve::Worker
            && incomplete().next().is_some()
            && !incomplete().any(|entry| entry.is_disk_full)
    }
}
