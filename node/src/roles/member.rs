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

use super::{Unlocked, backups};
use crate::disk::{Layout, SocketPath, StoreAccess};
use crate::etcd::{self, Launch, Start};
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

#[derive(Clone)]
pub(super) struct Member {
    pub daemon: Daemon,
    pub unlocked: Unlocked,
    pub condition: watch::Sender<Condition>,
    /// Written by `etcd`, once that answers.
    etcd: Latest<(Etcd, Arc<SocketPath>)>,
}

/// What is known of this spell as a member, beyond what is on disk.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Condition {
    /// etcd's members, once they have made room for this one as a learner.
    pub joins: Option<Vec<NodeId>>,
    /// etcd's data is missing or damaged.
    pub is_lost: bool,
    has_answered: bool,
    failures: u32,
}

impl Member {
    pub fn new(daemon: Daemon, unlocked: Unlocked) -> Self {
        Self { daemon, unlocked, condition: Default::default(), etcd: Latest::default() }
    }

    /// They stop together when etcd fails. The curator's own runnables can fail without it.
    pub fn group(&self, has_peers: bool) -> Group {
        Group::new()
            .with("etcd", runnable(&(self.clone(), has_peers), run_etcd))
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

/// Reads `etcd` and `bound`; its children write `curator`.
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
    Ok(context.spawn_group(Curator::group(settings, member.daemon.curator.clone()))?)
}

/// Being killed, ending in good order as a removed member does, and a full disk say nothing of etcd's data.
fn may_be_damage(failure: &str) -> bool {
    let failure = failure.to_lowercase();
    let other_causes =
        ["(signal:", "(exit status: 0)", "no space left on device", "disk quota exceeded"];
    !other_causes.iter().any(|cause| failure.contains(cause))
}

impl Member {
    async fn run_etcd(&self, has_peers: bool, context: &Context) -> anyhow::Result<()> {
        let own = self.clone();
        // In the disk's turn, so that `created` is read after any write of it that was under way.
        let (launch, socket) =
            self.daemon.disk.with(move |layout| own.prepare(layout, has_peers)).await?;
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
        let words = format!("{error:#}");
        let counts = may_be_damage(&words);
        self.note(|condition| {
            let was_good = condition.has_answered && started.elapsed() > GOOD_RUN;
            condition.failures = if counts && !was_good { condition.failures + 1 } else { 0 };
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
            hearth_files::remove(&layout.etcd())?;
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

    /// Publishes etcd once it answers, says when it has no quorum, and keeps its database in shape.
    async fn watch_over(
        &self,
        socket: Arc<SocketPath>,
        context: &Context,
    ) -> anyhow::Result<Infallible> {
        hearth_faults::point(format_args!("etcd: starting"));
        let (etcd, daemon) = (Etcd::at(&socket.path()).await?, &self.daemon);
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

    fn describe_silence(&self, refusal: &Refusal) -> String {
        let Some(roster) = self.daemon.roster().filter(|roster| !roster.is_sole()) else {
            let layout = self.daemon.disk.layout();
            return format!(
                "etcd does not answer: its disk is full or slow, or {}",
                etcd::lost_store(layout, "is damaged")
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
             address with --endpoint. If they are lost for good, run `hearthd recover --sole-member`",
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
             quorum of the others; without one, run `hearthd recover --sole-member` on one that is whole",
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

    fn store(&self) -> anyhow::Result<StoreAccess> {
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
