//! What a member runs: etcd, and on top of it a curator.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};
use hearth_curator::{Curator, Etcd, Settings};
use hearth_model::{NodeId, Reason, Refusal};
use hearth_supervisor::{Context, Group, Latest, runnable};
use tokio::sync::{SetOnce, watch};
use tokio::time::{Instant, sleep};

use super::{backups, integrity, summons};
use crate::config::Options;
use crate::etcd::{self, CLEAN_EXIT, Launch, Start, may_be_damage, offline, version};
use crate::net::Peers;
use crate::state::{EtcdNote, KnownCluster, Layout, SocketPath, Storage, StoreAccess, StoreFault};
use crate::status::{StatusBoard, Topic};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// An election is over by then, and is not worth a word.
const QUIET: Duration = Duration::from_secs(3);
/// How long etcd may be silent before it is restarted: once it has served, and while it catches up.
const HUNG: Duration = Duration::from_secs(20);
const HUNG_AT_START: Duration = Duration::from_mins(2);
/// This many failures, with no run this long between them, put etcd's data under suspicion.
const DAMAGE_FAILURES: u32 = 3;
const GOOD_RUN: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub(crate) struct Member {
    pub artifacts: hearth_artifact::Store,
    pub options: Arc<Options>,
    pub status: StatusBoard,
    pub storage: Storage,
    pub cluster: KnownCluster,
    pub peers: Arc<Peers>,
    /// There while the node has a session with a curator.
    pub connected: Latest<()>,
    /// Published by `curator`'s children.
    pub curator: Latest<Curator>,
    pub state: MemberState,
}

/// What a member's runnables tell each other.
#[derive(Clone, Default)]
pub(crate) struct MemberState {
    pub(super) condition: watch::Sender<Condition>,
    /// Written by `etcd`, once that answers.
    pub(super) etcd: Latest<(Etcd, Arc<SocketPath>)>,
    /// Written by `integrity`: there while this copy of the store may be served.
    pub(super) cleared: Latest<()>,
    /// Set once the cluster's first records are written.
    has_records: Arc<SetOnce<()>>,
}

/// What is known of this membership, beyond what is on disk.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Condition {
    /// etcd's members, once they have made room for this one as a learner.
    pub joins: Option<Vec<NodeId>>,
    /// etcd's data is missing or damaged.
    pub is_lost: bool,
    pub fault: Option<StoreFault>,
    pub learner: LearnerCopy,
    has_answered: bool,
    failures: u32,
    /// How often in a row etcd has ended in good order, unasked.
    clean_exits: u32,
}

impl Condition {
    /// Whether the other members' etcds turn this one away. On a voter, its data is from an earlier membership.
    pub fn is_removed(&self) -> bool {
        self.clean_exits >= DAMAGE_FAILURES
    }
}

/// How a learner's copy of the store compares with the voters'.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum LearnerCopy {
    #[default]
    Unchecked,
    Matches,
    Differs,
}

impl Member {
    /// Lets the curator start, whenever etcd runs.
    pub fn start_curator(&self) {
        // It may have been let already.
        let _ = self.state.has_records.set(());
    }

    /// They stop together when etcd fails. The curator's own runnables can fail without it.
    pub fn group(&self, has_peers: bool) -> Group {
        let backups = (self.curator.clone(), self.storage.disk().clone(), self.status.clone());
        Group::new()
            .with("etcd", runnable(&(self.clone(), has_peers), run_etcd))
            .with("integrity", runnable(self, integrity::run))
            .with("curator", runnable(self, run_curator))
            .with("backups", runnable(&backups, backups::run))
            .with(
                "summons",
                runnable(&(self.curator.clone(), self.cluster.directory.clone()), summons::run),
            )
    }

    /// It is in memory even if the disk will not have it.
    pub(super) async fn record_fault(&self, fault: StoreFault) -> anyhow::Result<()> {
        let save = move |layout: &Layout| EtcdNote::change(layout, |note| note.fault = Some(fault));
        let saved = self.storage.disk().with(save).await;
        self.note(|condition| condition.fault = Some(fault));
        Ok(saved?)
    }

    pub(super) fn note(&self, change: impl FnOnce(&mut Condition)) {
        self.state.condition.send_if_modified(|condition| {
            let before = condition.clone();
            change(condition);
            *condition != before
        });
    }
}

async fn run_etcd((member, has_peers): (Member, bool), context: Context) -> anyhow::Result<()> {
    let outcome = member.run_etcd(has_peers, &context).await;
    member.status.note(Topic::Etcd, outcome.as_ref().err().map(|error| format!("{error:#}")));
    outcome
}

async fn run_curator(member: Member, context: Context) -> anyhow::Result<()> {
    member.state.has_records.wait().await;
    let ((_, socket), storage) = (member.state.etcd.wait().await, &member.storage);
    let id = storage.configuration().identity.node_id;
    let mut settings =
        Settings::new(id, storage.vault().node_key, member.store()?.keys, socket.path());
    settings.artifacts = Some(member.artifacts.clone());
    let peers = member.peers.clone();
    settings.is_linked = Arc::new(move |id| peers.is_linked(id));
    context.healthy();
    loop {
        member.state.cleared.wait().await;
        context.spawn_group(Curator::group(settings.clone(), member.curator.clone()))?;
        let mut cleared = member.state.cleared.subscribe();
        tokio::select! {
            _ = cleared.wait_for(Option::is_none) => {}
            never = follow_curator(&member) => match never {},
        }
        context.stop_child("store").await;
    }
}

/// Names the damaged records, and keeps the vault's store keys up to date.
async fn follow_curator(member: &Member) -> Infallible {
    let mut curators = member.curator.subscribe();
    loop {
        let curator = curators.borrow_and_update().clone();
        let changed = curator.as_ref().map(Curator::changed);
        if let Some(curator) = &curator {
            member.save_store_keys(curator).await;
        }
        let paths = curator.map(|curator| curator.damaged_records()).unwrap_or_default();
        let words = paths.first().map(|first| match paths.len() {
            1 => format!("the record {first} is damaged; see `ctl cluster repair`"),
            count => {
                format!("{count} records are damaged, such as {first}; see `ctl cluster repair`")
            }
        });
        member.status.note(Topic::Records, words);
        tokio::select! {
            Some(()) = futures_util::future::OptionFuture::from(changed) => {}
            _ = curators.changed() => {}
        }
    }
}

impl Member {
    async fn run_etcd(&self, has_peers: bool, context: &Context) -> anyhow::Result<()> {
        let own = self.clone();
        // In the disk's turn, so that `created` is read after any write of it that was under way.
        let (launch, socket) =
            self.storage.disk().with(move |layout| own.prepare(layout, has_peers)).await?;
        let too_old = self.check_version(&launch).await?;
        hearth_faults::point(format_args!("etcd: about to start"));
        let started = Instant::now();
        let error = tokio::select! {
            biased;
            ended = launch.process().run(context) => match ended {
                Ok(()) => return Ok(()),
                Err(error) => error,
            },
            Err(error) = self.watch_over(Arc::new(socket), context) => error,
        };
        // An older etcd may run until the whole cluster has the newer, so only its failing shows that.
        let error = match too_old {
            Some(words)
                if !self.state.condition.borrow().has_answered
                    && may_be_damage(&format!("{error:#}")) =>
            {
                error.context(words)
            }
            _ => error,
        };
        let words = format!("{error:#}");
        let counts = may_be_damage(&words);
        self.note(|condition| {
            let was_good = condition.has_answered && started.elapsed() > GOOD_RUN;
            condition.failures = if counts && !was_good { condition.failures + 1 } else { 0 };
            let is_clean = words.contains(CLEAN_EXIT) && !was_good;
            condition.clean_exits = if is_clean { condition.clean_exits + 1 } else { 0 };
            condition.has_answered = false;
        });
        let is_suspect = self.state.condition.borrow().failures >= DAMAGE_FAILURES;
        let is_lost = is_suspect && offline::etcd_works(&self.options, &self.storage).await;
        self.note(|condition| condition.is_lost = is_lost);
        Err(if is_lost {
            anyhow!("{} ({words})", self.describe_loss("seems damaged"))
        } else {
            error
        })
    }

    fn prepare(&self, layout: &Layout, has_peers: bool) -> anyhow::Result<(Launch, SocketPath)> {
        let (options, configuration) = (&self.options, self.storage.configuration());
        // Before anything is moved aside.
        etcd::find(options.etcd.as_deref())?;
        layout.check_etcd_disk()?;
        let joins = self.state.condition.borrow().joins.clone();
        let start = match joins {
            _ if self.store()?.created && layout.has_etcd_log()? => Start::Resume,
            _ if self.store()?.created => {
                self.note(|condition| condition.is_lost = true);
                bail!(self.describe_loss("is missing"));
            }
            Some(members) => Start::Join(members),
            None if configuration.intent.is_some() => {
                Start::New(configuration.identity.cluster_id.to_string())
            }
            None => bail!("this node has neither etcd's data nor members to join"),
        };
        if !matches!(start, Start::Resume) {
            // Cut off in its first start, etcd can leave a log from which it never finds a leader.
            layout.move_etcd_aside(false)?;
        }
        let id = configuration.identity.node_id;
        let launch = Launch { has_peers, ..Launch::new(options, layout, id, start)? };
        Ok(launch.prepare().map(|socket| (launch, socket))?)
    }

    /// Refuses an etcd that must not be started on this data. Returns words for one that may be too old for it.
    async fn check_version(&self, launch: &Launch) -> anyhow::Result<Option<String>> {
        // A new cluster has nothing to lose, and is not kept waiting.
        if matches!(launch.start, Start::New(_)) {
            return Ok(None);
        }
        let Some(own) = version::of_program(&launch.program).await else { return Ok(None) };
        etcd::check_version(&own)?;
        let ran = self.storage.disk().with(EtcdNote::read).await?.etcd_version;
        if !version::is_3_6_or_later(&own) {
            let later = ran.filter(|ran| version::is_earlier_series(&own, ran));
            return Ok(later.map(|ran| version::too_old(&own, &ran)));
        }
        let has_stepped = match &ran {
            Some(ran) => version::is_3_6_or_later(ran),
            None => self.storage.disk().with(version::was_written_by_3_6).await,
        };
        if !has_stepped {
            let has_data = matches!(launch.start, Start::Resume);
            let mut members = Vec::from_iter(has_data.then(|| ("this member".into(), ran)));
            let mut others = self.cluster.roster().map(|roster| roster.members).unwrap_or_default();
            others.retain(|member| member.node_id != launch.node_id);
            for member in others {
                members
                    .push((member.to_string(), self.peers.ask_etcd_version(member.node_id).await));
            }
            version::check_step_to_3_6(&own, &members)?;
        }
        Ok(None)
    }

    /// Publishes etcd once it answers, says when it has no quorum, and keeps its database in shape.
    async fn watch_over(
        &self,
        socket: Arc<SocketPath>,
        context: &Context,
    ) -> anyhow::Result<Infallible> {
        hearth_faults::point(format_args!("etcd: starting"));
        let etcd =
            Etcd::at(&socket.path()).await?.with_data_dir(&self.storage.disk().layout().etcd());
        let (mut published, mut served, mut answered) = (None, Instant::now(), Instant::now());
        loop {
            let refusal = match etcd.status().await {
                Ok(status) => {
                    if published.is_none() {
                        etcd::check_version(&status.version)?;
                        hearth_faults::point(format_args!("etcd: ready"));
                        self.mark_created().await?;
                        published = Some(self.state.etcd.publish((etcd.clone(), socket.clone())));
                        context.healthy();
                        self.note_version(status.version.clone()).await;
                    }
                    let maintained = hearth_curator::maintain_etcd(
                        &etcd,
                        &status,
                        self.options.etcd_quota,
                        self.curator.get(),
                    )
                    .await;
                    let problem =
                        maintained.err().filter(|refusal| refusal.reason == Reason::Conflict);
                    self.status.note(Topic::Etcd, problem.as_ref().map(ToString::to_string));
                    sleep(CHECK_INTERVAL * if problem.is_some() { 10 } else { 1 }).await;
                    (served, answered) = (Instant::now(), Instant::now());
                    continue;
                }
                Err(refusal) => refusal,
            };
            // Before it has a quorum, a starting etcd answers nothing, and is not to blame for that.
            let is_at_fault =
                published.is_some() || self.store()?.created && self.connected.get().is_some();
            if refusal.reason != Reason::TimedOut || !is_at_fault {
                answered = Instant::now();
            }
            if answered.elapsed() > if published.is_some() { HUNG } else { HUNG_AT_START } {
                bail!("etcd has stopped answering, and is started again");
            }
            if served.elapsed() > QUIET {
                self.status.note(Topic::Etcd, Some(self.describe_silence(&refusal)));
            }
            sleep((served.elapsed() / 20).clamp(Duration::from_millis(2), CHECK_INTERVAL / 4))
                .await;
        }
    }

    /// etcd has them too, so a disk that will not take them stops nothing.
    async fn save_store_keys(&self, curator: &Curator) {
        let keys = curator.store_keys();
        if self.storage.store().is_some_and(|store| store.keys.is_replaced_by(&keys)) {
            let save = |vault: &mut crate::state::Vault| {
                if let Some(store) = &mut vault.store {
                    store.keys = keys;
                }
            };
            if let Err(error) = self.storage.change_vault(save).await {
                tracing::warn!("{error}");
            }
        }
    }

    async fn mark_created(&self) -> anyhow::Result<()> {
        if !self.store()?.created {
            let mark = |vault: &mut crate::state::Vault| {
                vault.store.iter_mut().for_each(|store| store.created = true)
            };
            self.storage.change_vault(mark).await?;
        }
        self.note(|condition| condition.has_answered = true);
        Ok(())
    }

    /// A disk that will not have the note stops nothing.
    async fn note_version(&self, version: String) {
        self.peers.etcd_version.send_replace(Some(version.clone()));
        let save =
            |layout: &Layout| EtcdNote::change(layout, |note| note.etcd_version = Some(version));
        if let Err(error) = self.storage.disk().with(save).await {
            tracing::warn!("{error}");
        }
    }

    fn describe_silence(&self, refusal: &Refusal) -> String {
        let Some(roster) = self.cluster.roster().filter(|roster| !roster.is_sole()) else {
            return format!(
                "etcd does not answer; check whether the disk of {} is full, slow or failing",
                self.storage.disk().layout().etcd().display()
            );
        };
        let others = roster.others(self.storage.configuration().identity.node_id);
        let silent: Vec<_> = others
            .filter(|member| !self.peers.is_linked(member.node_id))
            .map(ToString::to_string)
            .collect();
        if silent.is_empty() {
            return refusal.to_string();
        }
        format!(
            "this member has no quorum, and waits for {}; start those members, fix the network, or give a new \
             address with --endpoint",
            silent.join(", ")
        )
    }

    fn describe_loss(&self, fault: &str) -> String {
        let layout = self.storage.disk().layout();
        if self.cluster.roster().is_some_and(|roster| roster.is_sole()) {
            return etcd::lost_store(layout, fault);
        }
        format!(
            "etcd's data in {} {fault}, so this member asks to be added again as a learner. The other members need a \
             quorum to add it",
            layout.etcd().display()
        )
    }

    pub fn store(&self) -> anyhow::Result<StoreAccess> {
        self.storage.store().context("the vault has no store key")
    }
}
