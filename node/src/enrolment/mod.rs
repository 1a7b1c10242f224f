//! The three ways into a cluster: bootstrap, register and join.
//!
//! Each step is tried until it works, and can be repeated after a crash. While one does not work, the
//! status says why.

mod certificate;
pub(crate) mod evidence;
mod first_boot;
mod introduction;
mod register;
pub(crate) mod rescue;
pub(crate) mod site;
mod unlock;
mod unlocked;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use certificate::{HeldCertificate, renewal_delay};
use hearth_client::Client;
use hearth_model::{Invalid, Phase, Reason, Refusal, StorageMode};
use hearth_nodefile::NodeFile;
use hearth_supervisor::{Backoff, Context, Latest, Published, Snapshot, State, Tree};
pub use introduction::{Introduction, introduce};
use rescue::UnsealFailure;
use tokio::sync::{SetOnce, mpsc};
pub(crate) use unlocked::Unlocked;

use crate::config::{BootstrapData, Options};
use crate::etcd::superseded;
use crate::net::{Peers, Port};
use crate::state::{
    Configuration, Disk, KnownCluster, Offline, OldData, Seal, Sealed, SealedFile, Storage,
};
use crate::status::StatusBoard;
use crate::tpm::TpmError;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(4);

/// Why a step did not work.
enum EnrolmentError {
    /// Wait in this phase, and try again.
    Stuck(Phase, String),
    /// A blank machine that cannot start at all.
    Unusable(Invalid),
}

impl EnrolmentError {
    /// For `map_err`.
    fn stuck<E: Into<anyhow::Error>>(phase: Phase) -> impl Fn(E) -> Self {
        move |error| Self::Stuck(phase, format!("{:#}", error.into()))
    }

    /// For `map_err`, on a call to the cluster. Only a curator's own word decommissions a node.
    fn refused(phase: Phase) -> impl Fn(Refusal) -> Self {
        move |refusal| match refusal.reason {
            Reason::Decommissioned => Self::Stuck(Phase::Decommissioned, refusal.message),
            _ => Self::Stuck(phase, refusal.message),
        }
    }
}

/// What enrolment reads, and what it publishes.
#[derive(Clone)]
pub(crate) struct Handles {
    pub options: Arc<Options>,
    pub disk: Disk,
    pub status: StatusBoard,
    /// Shows when the workers have stopped.
    pub tree: Tree,
    pub port: Port,
    pub peers: Arc<Peers>,
    /// Its seal is published here.
    pub cluster: KnownCluster,
    pub offline: Offline,
    /// There while the TPM will not unseal the configuration.
    pub unseal_failure: Latest<UnsealFailure>,
    /// There while storage is open.
    pub unlocked: Latest<Unlocked>,
    /// Ends the daemon.
    pub unusable: Arc<SetOnce<Invalid>>,
}

struct Enrolment {
    node: Handles,
    /// From the first boot of a first node. After a crash, the sealed intent has it.
    bootstrap: Option<BootstrapData>,
    /// The node file as it was last read.
    file: Option<NodeFile>,
    /// Calls with the join key. It is kept between tries, to spare the curator handshakes.
    client: Option<Client>,
    backoff: Backoff,
    rescue: Option<Rescue>,
    /// Whether this boot has been counted against an offline grant.
    is_charged: bool,
}

/// An open offer to be unlocked.
struct Rescue {
    /// Why the node is locked. The offer is made anew when this changes.
    cause: String,
    _failure: Published<UnsealFailure>,
    arrivals: mpsc::Receiver<Sealed>,
    arrived: Option<Sealed>,
}

pub(crate) async fn run(node: Handles, context: Context) -> anyhow::Result<()> {
    let (stop, mut opened) = (context.stop_signal(), None);
    let outcome = tokio::select! {
        outcome = enrol(&node, &context, &mut opened) => outcome,
        () = stop.raised() => Ok(()),
    };
    if let Some(seal) = opened {
        workers_stopped(&node).await;
        close_volume(&seal).await;
    }
    outcome
}

async fn enrol(node: &Handles, context: &Context, opened: &mut Option<Seal>) -> anyhow::Result<()> {
    let backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
    let mut enrolment = Enrolment {
        node: node.clone(),
        bootstrap: None,
        file: None,
        client: None,
        backoff,
        rescue: None,
        is_charged: false,
    };
    let seal = loop {
        match Box::pin(enrolment.open()).await {
            Ok(seal) => break seal,
            Err(error) => enrolment.wait(error).await,
        }
    };
    enrolment.rescue = None;
    // A daemon that was killed has left it open.
    close_volume(opened.insert(seal.clone())).await;
    node.offline.load(&seal.configuration()).await;
    let _published = node.cluster.seal.publish(seal.clone());
    node.status.identify(seal.configuration().identity.node_id);
    node.status.enter(seal.configuration().phase(), None);
    context.healthy();
    enrolment.backoff.reset();
    loop {
        let unlocked = match Box::pin(enrolment.unlock(&seal)).await {
            Ok(unlocked) => unlocked,
            Err(error) => {
                enrolment.close_storage(&error, &seal, None).await?;
                enrolment.wait(error).await;
                continue;
            }
        };
        let phase = if unlocked.is_offline { Phase::Running } else { seal.configuration().phase() };
        node.status.enter(phase, None);
        let published = node.unlocked.publish(unlocked.clone());
        let configuration = seal.configuration();
        let error = EnrolmentError::refused(Phase::Joining)(tokio::select! {
            refusal = unlocked.dismissal.wait() => refusal.clone(),
            refusal = Box::pin(site::withdrawal(&node.offline, &node.peers, &configuration.join_key)), if unlocked.is_offline => refusal,
        });
        drop(published);
        workers_stopped(node).await;
        node.offline.withdraw().await;
        enrolment.close_storage(&error, &seal, Some(&unlocked.storage)).await?;
        drop(unlocked);
        enrolment.backoff.reset();
        enrolment.wait(error).await;
    }
}

async fn workers_stopped(node: &Handles) {
    let is_running =
        |one: &Snapshot| one.path.starts_with("root.roles.") && one.state != State::Stopped;
    node.tree.wait_for(|all| !all.iter().any(is_running)).await;
}

/// If it cannot be closed, the next opening says so.
async fn close_volume(seal: &Seal) {
    if let Err(error) = seal.close_volume().await {
        tracing::warn!("{error:#}");
    }
}

impl Enrolment {
    async fn open(&mut self) -> Result<Seal, EnrolmentError> {
        let (sealed, node) = (self.open_configuration().await?, &self.node);
        node.cluster.directory.load().await.map_err(EnrolmentError::stuck(Phase::Locked))?;
        node.cluster.directory.change(|directory| {
            directory.add(&node.options.endpoints);
            sealed.configuration.roster.iter().for_each(|own| directory.see_roster(own.version()));
        });
        Ok(Seal::new(&node.disk, sealed))
    }

    /// Closes the volume. A node that learns that it is decommissioned first erases what it had as a
    /// member, and destroys the volume's key slot.
    async fn close_storage(
        &self,
        error: &EnrolmentError,
        seal: &Seal,
        storage: Option<&Storage>,
    ) -> anyhow::Result<()> {
        if let EnrolmentError::Stuck(Phase::Decommissioned, _) = error {
            if let Some(storage) = storage.filter(|_| self.node.cluster.was_alone_earlier()) {
                superseded::save(&self.node.options, storage).await?;
            }
            seal.erase_membership(storage, OldData::Erase).await?;
            if let Ok(Some(volume)) = seal.volume() {
                volume.destroy_key_slot().await?;
            }
        }
        close_volume(seal).await;
        Ok(())
    }

    /// Unseals the configuration or, on a blank machine, makes it.
    async fn open_configuration(&mut self) -> Result<Sealed, EnrolmentError> {
        let node = self.node.clone();
        // It stands again only if this try fails in the same way.
        let mut rescue = self.rescue.take();
        if let Some(sealed) = rescue.as_mut().and_then(|rescue| rescue.arrived.take()) {
            return Ok(sealed);
        }
        let Some(file) =
            node.disk.with(SealedFile::find).await.map_err(EnrolmentError::stuck(Phase::Locked))?
        else {
            return self.first_boot().await;
        };
        node.status.identify(file.node_id());
        let opened = match file.open(node.disk.layout(), &node.options.tpm).await {
            Err(error) => Err(rescue::explain(error, &file, &node.options).await),
            opened => opened,
        };
        // A permit or an unlock would seal the node to the trial alone, and lock the committed system out.
        let is_trial = node.options.is_image && crate::os::trial::is_uncommitted();
        if is_trial && opened.as_ref().is_ok_and(|sealed| sealed.provisional.is_some()) {
            return Err(EnrolmentError::Stuck(
                Phase::Locked,
                "the boot state is not the one that was predicted".into(),
            ));
        }
        if !is_trial
            && let Err(error) = &opened
            && let Some(TpmError::PcrsChanged(_) | TpmError::Different) = error.downcast_ref()
        {
            let cause = format!("{error:#}");
            let same = rescue.filter(|rescue| rescue.cause == cause);
            self.rescue = same.or_else(|| self.offer_rescue(&file, cause));
        }
        let sealed = opened.map_err(EnrolmentError::stuck(Phase::Locked))?;
        if node.disk.device.is_some() && sealed.configuration.storage == StorageMode::Secrets {
            tracing::warn!(
                "this node enrolled with storage \"secrets\", and does not use --data-device; to change its storage, \
                 decommission the node and enrol it again"
            );
        }
        if node.options.node_file.is_some() && !node.options.is_image {
            tracing::info!(
                "this node already has a cluster, {}; a node file cannot change its cluster",
                sealed.configuration.identity.cluster_id
            );
        }
        Ok(sealed)
    }

    fn offer_rescue(&self, file: &SealedFile, cause: String) -> Option<Rescue> {
        let ((identity, to), (rescued, arrivals)) = (file.header(), mpsc::channel(1));
        let failure = UnsealFailure {
            identity: identity.clone(),
            sealed_pcrs: to?.pcrs.clone(),
            tpm: self.node.options.tpm.find()?.clone(),
            rescued,
        };
        Some(Rescue {
            cause,
            _failure: self.node.unseal_failure.publish(failure),
            arrivals,
            arrived: None,
        })
    }

    /// Reads the node file, afresh if it can, so that a corrected file takes effect with no restart.
    async fn node_file(&mut self) -> Result<NodeFile, hearth_nodefile::Error> {
        let path = self.node_file_path();
        match &self.file {
            // A pipe can be read only once.
            Some(known) if !path.is_file() => Ok(known.clone()),
            known => {
                let read = self.node.disk.with(move |layout| layout.load_node_file(&path)).await;
                let file = read.or_else(|error| {
                    let known = known.clone();
                    known
                        .inspect(|_| tracing::warn!("keeping the node file as it was: {error}"))
                        .ok_or(error)
                })?;
                if self.file.as_ref() != Some(&file) {
                    self.take_proxy(&file).await;
                }
                Ok(self.file.insert(file).clone())
            }
        }
    }

    /// A daemon keeps the proxy of a node file that is for its cluster. An image's platform has the whole table.
    async fn take_proxy(&self, file: &NodeFile) {
        let seal = self.node.cluster.seal.get();
        let is_foreign = seal.is_some_and(|seal| seal.configuration().identity.is_foreign(file));
        let Some(network) =
            file.network.clone().filter(|_| !self.node.options.is_image && !is_foreign)
        else {
            return;
        };
        crate::state::use_proxy(&network);
        let save = move |layout: &crate::state::Layout| {
            let is_news = layout.load_network() != network
                && (network.proxy.is_some() || layout.network().exists());
            if is_news { layout.save_network(&network) } else { Ok(()) }
        };
        if let Err(error) = self.node.disk.with(save).await {
            tracing::warn!("the proxy will be forgotten at the next start: {error}");
        }
    }

    fn node_file_path(&self) -> std::path::PathBuf {
        self.node.options.node_file.clone().unwrap_or_else(|| self.node.disk.layout().node_file())
    }

    /// Shows the error, and returns when it is time for another try.
    async fn wait(&mut self, error: EnrolmentError) {
        let error = match error {
            // An operating system has nowhere to exit to.
            EnrolmentError::Unusable(cause) if self.node.options.is_image => {
                EnrolmentError::Stuck(Phase::Starting, cause.to_string())
            }
            error => error,
        };
        match error {
            EnrolmentError::Stuck(phase, reason) => {
                self.node.status.enter(phase, Some(reason));
                if phase != Phase::Decommissioned {
                    // Word of a curator is worth a try at once.
                    let mut directory = self.node.cluster.directory.subscribe();
                    let news = async {
                        match &mut self.rescue {
                            Some(rescue) => rescue.arrived = rescue.arrivals.recv().await,
                            None => drop(directory.changed().await),
                        }
                    };
                    let _ = tokio::time::timeout(self.backoff.next_delay(), news).await;
                    return;
                }
            }
            EnrolmentError::Unusable(cause) => drop(self.node.unusable.set(cause)),
        }
        self.client = None;
        std::future::pending().await
    }
}

impl Configuration {
    /// The phase of a node that has this configuration, and is not running yet.
    fn phase(&self) -> Phase {
        match (self.intent.is_some(), self.roster.is_some()) {
            (true, true) => Phase::Bootstrapping,
            (true, false) => Phase::Registering,
            (false, true) => Phase::Starting,
            (false, false) => Phase::Joining,
        }
    }
}
