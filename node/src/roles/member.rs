//! What a member runs: etcd, and on top of it a curator.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};
use hearth_curator::{Curator, Etcd, FirstNode, Founding, Settings};
use hearth_model::{NodeId, Reason, Refusal};
use hearth_supervisor::{Context, Group, Latest, runnable};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::{Unlocked, backups, integrity};
use crate::disk::{EtcdNote, Layout, SocketPath, StoreAccess, StoreFault};
use crate::etcd::{self, Launch, Start, version};
use crate::status::Topic;
use crate::{BootstrapData, Daemon, peers, recover};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// An election is over by then, and is not worth a word.
const QUIET: Duration = Duration::from_secs(3);
/// How long etcd may be silent before it is restarted: once it has served, and while it catches up.
const HUNG: Duration = Duration::from_secs(20);
const HUNG_AT_START: Duration = Duration::from_mins(2);
/// This many failures, with no run this long between them, put etcd's data under suspicion.
const DAMAGE_FAILURES: u32 = 3;
const GOOD_RUN: Duration = Duration::from_mins(1);
/// How the etcd of a removed member ends.
const CLEAN_EXIT: &str = "(exit status: 0)";

#[derive(Clone)]
pub(super) struct Member {
    pub daemon: Daemon,
    pub unlocked: Unlocked,
    pub condition: watch::Sender<Condition>,
    /// Written by `etcd`, once that answers.
    pub etcd: Latest<(Etcd, Arc<SocketPath>)>,
    /// Written by `integrity`: there while this copy of the store may be served.
    pub cleared: Latest<()>,
}

/// What is known of this spell as a member, beyond what is on disk.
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
    pub fn new(daemon: Daemon, unlocked: Unlocked) -> Self {
        let (condition, etcd, cleared) = Default::default();
        Self { daemon, unlocked, condition, etcd, cleared }
    }

    /// They stop together when etcd fails. The curator's own runnables can fail without it.
    pub fn group(&self, has_peers: bool) -> Group {
        Group::new()
            .with("etcd", runnable(&(self.clone(), has_peers), run_etcd))
            .with("integrity", runnable(self, integrity::run))
            .with("curator", runnable(self, run_curator))
            .with("backups", runnable(&self.daemon, backups::run))
            .with("summons", runnable(&self.daemon, peers::summon))
    }

    pub fn note(&self, change: impl FnOnce(&mut Condition)) {
        self.condition.send_if_modified(|condition| {
            let before = condition.clone();
            change(condition);
            *condition != before
        });
    }
}

async fn run_etcd((member, has_peers): (Member, bool), context: Context) -> anyhow::Result<()> {
    let outcome = member.run_etcd(has_peers, &context).await;
    member
        .daemon
        .status
        .note(Topic::Etcd, outcome.as_ref().err().map(|error| format!("{error:#}")));
    outcome
}

/// Reads `etcd`, `cleared` and `bound`; its children write `curator`.
async fn run_curator(member: Member, context: Context) -> anyhow::Result<()> {
    let ((etcd, socket), storage) = (member.etcd.wait().await, &member.unlocked.storage);
    if let Some(data) = &member.unlocked.bootstrap
        && storage.configuration().intent.is_some()
    {
        member.bootstrap(&etcd, data.clone()).await?;
    }
    let id = storage.configuration().identity.node_id;
    let mut settings =
        Settings::new(id, storage.vault().node_key, member.store()?.keys, socket.path());
    let daemon = member.daemon.clone();
    settings.is_linked = Arc::new(move |id| daemon.peers.is_linked(id));
    context.healthy();
    loop {
        member.cleared.wait().await;
        context.spawn_group(Curator::group(settings.clone(), member.daemon.curator.clone()))?;
        let mut cleared = member.cleared.subscribe();
        tokio::select! {
            _ = cleared.wait_for(Option::is_none) => {}
            never = name_damaged_records(&member.daemon) => match never {},
        }
        context.stop_child("store").await;
    }
}

/// Reads `curator`.
async fn name_damaged_records(daemon: &Daemon) -> Infallible {
    let mut curators = daemon.curator.subscribe();
    loop {
        let curator = curators.borrow_and_update().clone();
        let changed = curator.as_ref().map(Curator::changed);
        let paths = curator.map(|curator| curator.damaged_records()).unwrap_or_default();
        let words = paths.first().map(|first| match paths.len() {
            1 => format!("the record {first} is damaged; see `ctl cluster repair`"),
            count => {
                format!("{count} records are damaged, such as {first}; see `ctl cluster repair`")
            }
        });
        daemon.status.note(Topic::Records, words);
        tokio::select! {
            Some(()) = futures_util::future::OptionFuture::from(changed) => {}
            _ = curators.changed() => {}
        }
    }
}

/// Being killed, ending in good order as a removed member does, a disk that is full or read-only, and the
/// wrong version say nothing of etcd's data.
pub(super) fn may_be_damage(failure: &str) -> bool {
    let failure = failure.to_lowercase();
    let other_causes = [
        "(signal:",
        CLEAN_EXIT,
        "no space left on device",
        "disk quota exceeded",
        "read-only file system",
        "permission denied",
        version::TOO_OLD,
    ];
    !other_causes.iter().any(|cause| failure.contains(cause))
}

impl Member {
    async fn run_etcd(&self, has_peers: bool, context: &Context) -> anyhow::Result<()> {
        let own = self.clone();
        // In the disk's turn, so that `created` is read after any write of it that was under way.
        let (launch, socket) =
            self.daemon.disk.with(move |layout| own.prepare(layout, has_peers)).await?;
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
                if !self.condition.borrow().has_answered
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
        let is_suspect = self.condition.borrow().failures >= DAMAGE_FAILURES;
        let is_lost =
            is_suspect && recover::etcd_works(&self.daemon.options, &self.unlocked.storage).await;
        self.note(|condition| condition.is_lost = is_lost);
        Err(if is_lost {
            anyhow!("{} ({words})", self.describe_loss("seems damaged"))
        } else {
            error
        })
    }

    fn prepare(&self, layout: &Layout, has_peers: bool) -> anyhow::Result<(Launch, SocketPath)> {
        let (options, configuration) =
            (&self.daemon.options, self.unlocked.storage.configuration());
        let program = etcd::find(options.etcd.as_deref())?;
        layout.check_etcd_disk()?;
        let joins = self.condition.borrow().joins.clone();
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
        let node_id = configuration.identity.node_id;
        let launch = Launch {
            program,
            data: layout.etcd(),
            layout: layout.clone(),
            node_id,
            quota: options.etcd_quota,
            has_peers,
            start,
        };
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
        let daemon = &self.daemon;
        let ran = daemon.disk.with(EtcdNote::read).await?.etcd_version;
        if !version::is_3_6_or_later(&own) {
            let later = ran.filter(|ran| version::is_earlier_series(&own, ran));
            return Ok(later.map(|ran| version::too_old(&own, &ran)));
        }
        let has_stepped = match &ran {
            Some(ran) => version::is_3_6_or_later(ran),
            None => daemon.disk.with(version::was_written_by_3_6).await,
        };
        if !has_stepped {
            let has_data = matches!(launch.start, Start::Resume);
            let mut members = Vec::from_iter(has_data.then(|| ("this member".into(), ran)));
            let mut others = daemon.roster().map(|roster| roster.members).unwrap_or_default();
            others.retain(|member| member.node_id != launch.node_id);
            for member in others {
                members.push((
                    member.to_string(),
                    peers::ask_etcd_version(daemon, member.node_id).await,
                ));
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
        let daemon = &self.daemon;
        let etcd = Etcd::at(&socket.path()).await?.with_data_dir(&daemon.disk.layout().etcd());
        let (mut published, mut served, mut answered) = (None, Instant::now(), Instant::now());
        loop {
            let refusal = match etcd.status().await {
                Ok(status) => {
                    if published.is_none() {
                        etcd::check_version(&status.version)?;
                        hearth_faults::point(format_args!("etcd: ready"));
                        self.mark_created().await?;
                        published = Some(self.etcd.publish((etcd.clone(), socket.clone())));
                        context.healthy();
                        self.note_version(status.version.clone()).await;
                    }
                    let tended = hearth_curator::tend(
                        &etcd,
                        &status,
                        daemon.options.etcd_quota,
                        daemon.curator.get(),
                    )
                    .await;
                    let problem = tended.err().filter(|refusal| refusal.reason == Reason::Conflict);
                    daemon.status.note(Topic::Etcd, problem.as_ref().map(ToString::to_string));
                    sleep(CHECK_INTERVAL * if problem.is_some() { 10 } else { 1 }).await;
                    (served, answered) = (Instant::now(), Instant::now());
                    continue;
                }
                Err(refusal) => refusal,
            };
            // Before it has a quorum, a starting etcd answers nothing, and is not to blame for that.
            let is_to_blame =
                published.is_some() || self.store()?.created && self.unlocked.link.get().is_some();
            if refusal.reason != Reason::TimedOut || !is_to_blame {
                answered = Instant::now();
            }
            if answered.elapsed() > if published.is_some() { HUNG } else { HUNG_AT_START } {
                bail!("etcd has stopped answering, and is started again");
            }
            if served.elapsed() > QUIET {
                daemon.status.note(Topic::Etcd, Some(self.describe_silence(&refusal)));
            }
            sleep((served.elapsed() / 20).clamp(Duration::from_millis(2), CHECK_INTERVAL / 4))
                .await;
        }
    }

    async fn mark_created(&self) -> anyhow::Result<()> {
        if !self.store()?.created {
            let mark = |vault: &mut crate::disk::Vault| {
                vault.store.iter_mut().for_each(|store| store.created = true)
            };
            self.unlocked.storage.change_vault(mark).await?;
        }
        self.note(|condition| condition.has_answered = true);
        Ok(())
    }

    /// A disk that will not have the note stops nothing.
    async fn note_version(&self, version: String) {
        self.daemon.peers.etcd_version.send_replace(Some(version.clone()));
        let save =
            |layout: &Layout| EtcdNote::change(layout, |note| note.etcd_version = Some(version));
        if let Err(error) = self.daemon.disk.with(save).await {
            tracing::warn!("{error}");
        }
    }

    fn describe_silence(&self, refusal: &Refusal) -> String {
        let Some(roster) = self.daemon.roster().filter(|roster| !roster.is_sole()) else {
            return format!(
                "etcd does not answer; see whether the disk of {} is full, slow or failing",
                self.daemon.disk.layout().etcd().display()
            );
        };
        let others = roster.others(self.unlocked.storage.configuration().identity.node_id);
        let silent: Vec<_> = others
            .filter(|member| !self.daemon.peers.is_linked(member.node_id))
            .map(ToString::to_string)
            .collect();
        if silent.is_empty() {
            return refusal.to_string();
        }
        format!(
            "this member has no quorum, and waits for {}; start them, mend the network, or give a new \
             address with --endpoint",
            silent.join(", ")
        )
    }

    fn describe_loss(&self, fault: &str) -> String {
        let layout = self.daemon.disk.layout();
        if self.daemon.roster().is_some_and(|roster| roster.is_sole()) {
            return etcd::lost_store(layout, fault);
        }
        format!(
            "etcd's data in {} {fault}, so this member asks to be added again as a learner. That needs a \
             quorum of the others",
            layout.etcd().display()
        )
    }

    /// Makes the cluster's records, saves the node's credentials, and seals the CA.
    async fn bootstrap(
        &self,
        etcd: &Etcd,
        BootstrapData { node, cluster }: BootstrapData,
    ) -> anyhow::Result<()> {
        let (options, storage) = (&self.daemon.options, &self.unlocked.storage);

        let configuration = storage.configuration();
        let founding = Founding {
            id: configuration.identity.cluster_id,
            config: cluster.configuration,
            owner_key: cluster.initial_owner_key,
            recovery_key: cluster.recovery_public_key,
            claim_secret: cluster.claim_secret,
            node: FirstNode {
                name: options.name_to_enrol(),
                address: options.advertised(self.daemon.bound.wait().await),
                join_key: node.join_key.public(),
                node_key: node.private_key.public(),
                cluster_unlock_key: node.cluster_unlock_key,
                labels: node.labels,
                tpm_usage: node.tpm_usage,
                storage: configuration.storage,
            },
        };
        let founded = founding.found(etcd, &self.store()?.keys).await?;
        for pin in founded.ca_bundle.pins() {
            tracing::info!("made cluster {}, whose CA has the pin {pin}", founding.id);
        }
        storage.save_certificate(founded.certificate).await?;
        storage
            .finish_enrolment(|configuration| configuration.identity.ca_bundle = founded.ca_bundle)
            .await
    }

    pub fn store(&self) -> anyhow::Result<StoreAccess> {
        self.unlocked.storage.vault().store.context("the vault has no store key")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failure_with_no_other_cause_puts_the_data_under_suspicion() {
        for innocent in [
            "etcd ended (signal: 9 (SIGKILL))",
            "etcd ended (exit status: 0): the member has been permanently removed from the cluster",
            "etcd ended (exit status: 1): failed to save Raft hard state and entries: no space left on device",
            "cannot create run/etcd: No space left on device (os error 28)",
        ] {
            assert!(!may_be_damage(innocent), "{innocent}");
        }
        assert!(may_be_damage(
            "etcd ended (exit status: 1): failed to read WAL: walpb: crc mismatch"
        ));
        assert!(may_be_damage("etcd has stopped answering, and is started again"));
    }
}
