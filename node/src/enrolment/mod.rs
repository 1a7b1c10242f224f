//! The three ways into a cluster: bootstrap, register and join.
//!
//! Each step is tried until it works, and can be repeated after a crash. While one does not work, the
//! status says why.

mod first_boot;
mod register;
mod unlock;

use std::time::Duration;

use hearth_client::Client;
use hearth_model::{Invalid, Phase, Reason, Refusal, StorageMode};
use hearth_nodefile::NodeFile;
use hearth_supervisor::{Backoff, Context, Published, Snapshot, State};
use tokio::sync::mpsc;

use crate::Daemon;
use crate::disk::{Configuration, Seal, Sealed, SealedFile, Storage};
use crate::rescue::Plight;
use crate::roles::{self, Remains};
use crate::tpm::TpmError;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(4);

/// Why a step did not work.
enum Setback {
    /// Wait in this phase, and try again.
    Stuck(Phase, String),
    /// A blank machine that cannot start at all.
    Unusable(Invalid),
}

impl Setback {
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

struct Enrolment {
    daemon: Daemon,
    /// The node file as it was last read.
    file: Option<NodeFile>,
    /// Calls with the join key. It is kept between tries, to spare the curator handshakes.
    client: Option<Client>,
    backoff: Backoff,
    rescue: Option<Rescue>,
}

/// A standing offer to be unlocked.
struct Rescue {
    /// Why the node is locked. The offer is made anew when this changes.
    cause: String,
    _plight: Published<Plight>,
    arrivals: mpsc::Receiver<Sealed>,
    arrived: Option<Sealed>,
}

/// Reads `bound`; writes `plight`, `seal` and `unlocked`.
pub(crate) async fn run(daemon: Daemon, context: Context) -> anyhow::Result<()> {
    let (stop, mut opened) = (context.stop_signal(), None);
    let outcome = tokio::select! {
        outcome = enrol(&daemon, &context, &mut opened) => outcome,
        () = stop.raised() => Ok(()),
    };
    if let Some(seal) = opened {
        roles_stopped(&daemon).await;
        close_volume(&seal).await;
    }
    outcome
}

async fn enrol(
    daemon: &Daemon,
    context: &Context,
    opened: &mut Option<Seal>,
) -> anyhow::Result<()> {
    let backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
    let mut enrolment =
        Enrolment { daemon: daemon.clone(), file: None, client: None, backoff, rescue: None };
    let seal = loop {
        match enrolment.open().await {
            Ok(seal) => break seal,
            Err(setback) => enrolment.wait(setback).await,
        }
    };
    enrolment.rescue = None;
    // A daemon that was killed has left it open.
    close_volume(opened.insert(seal.clone())).await;
    let _published = daemon.seal.publish(seal.clone());
    daemon.status.identify(seal.configuration().identity.node_id);
    daemon.status.enter(seal.configuration().phase(), None);
    context.healthy();
    enrolment.backoff.reset();
    loop {
        let unlocked = match enrolment.unlock(&seal).await {
            Ok(unlocked) => unlocked,
            Err(setback) => {
                enrolment.part(&setback, &seal, None).await?;
                enrolment.wait(setback).await;
                continue;
            }
        };
        daemon.status.enter(seal.configuration().phase(), None);
        let published = daemon.unlocked.publish(unlocked.clone());
        let setback = Setback::refused(Phase::Joining)(unlocked.dismissal().await);
        drop(published);
        roles_stopped(daemon).await;
        enrolment.part(&setback, &seal, Some(&unlocked.storage)).await?;
        drop(unlocked);
        enrolment.backoff.reset();
        enrolment.wait(setback).await;
    }
}

async fn roles_stopped(daemon: &Daemon) {
    let is_running =
        |one: &Snapshot| one.path.starts_with("root.roles.") && one.state != State::Stopped;
    daemon.tree.wait_for(|all| !all.iter().any(is_running)).await;
}

/// If it cannot be closed, the next opening says so.
async fn close_volume(seal: &Seal) {
    if let Err(error) = seal.close_volume().await {
        tracing::warn!("{error:#}");
    }
}

impl Enrolment {
    async fn open(&mut self) -> Result<Seal, Setback> {
        let (sealed, daemon) = (self.open_configuration().await?, &self.daemon);
        daemon.directory.load(&daemon.disk).await.map_err(Setback::stuck(Phase::Locked))?;
        daemon.directory.change(|directory| {
            directory.add(&daemon.options.endpoints);
            sealed.configuration.roster.iter().for_each(|own| directory.see_roster(own.version()));
        });
        Ok(Seal::new(&daemon.disk, sealed))
    }

    /// Closes the volume. A node that learns that it is decommissioned first erases what it had as a
    /// member, and destroys the volume's key slot.
    async fn part(
        &self,
        setback: &Setback,
        seal: &Seal,
        storage: Option<&Storage>,
    ) -> anyhow::Result<()> {
        if let Setback::Stuck(Phase::Decommissioned, _) = setback {
            if let Some(storage) = storage.filter(|_| roles::was_alone_earlier(&self.daemon)) {
                roles::superseded::save(&self.daemon, storage).await?;
            }
            roles::erase_membership(seal, storage, Remains::Erase).await?;
            if let Ok(Some(volume)) = seal.volume() {
                volume.destroy_key_slot().await?;
            }
        }
        close_volume(seal).await;
        Ok(())
    }

    /// Unseals the configuration or, on a blank machine, makes it.
    async fn open_configuration(&mut self) -> Result<Sealed, Setback> {
        let daemon = self.daemon.clone();
        // It stands again only if this try fails in the same way.
        let mut rescue = self.rescue.take();
        if let Some(sealed) = rescue.as_mut().and_then(|rescue| rescue.arrived.take()) {
            return Ok(sealed);
        }
        let Some(file) =
            daemon.disk.with(SealedFile::find).await.map_err(Setback::stuck(Phase::Locked))?
        else {
            return self.first_boot().await;
        };
        daemon.status.identify(file.node_id());
        let opened = file.open(daemon.disk.layout(), &daemon.options.tpm).await;
        if let Err(error) = &opened
            && let Some(TpmError::PcrsChanged(_) | TpmError::Different) = error.downcast_ref()
        {
            let cause = format!("{error:#}");
            let same = rescue.filter(|rescue| rescue.cause == cause);
            self.rescue = same.or_else(|| self.offer_rescue(&file, cause));
        }
        let sealed = opened.map_err(Setback::stuck(Phase::Locked))?;
        if daemon.disk.device.is_some() && sealed.configuration.storage == StorageMode::Secrets {
            tracing::warn!(
                "this node enrolled with storage \"secrets\", and does not use --data-device; to change that, \
                 decommission it and enrol it anew"
            );
        }
        if daemon.options.node_file.is_some() && daemon.options.platform.is_none() {
            tracing::info!(
                "this node already has a cluster, {}; no node file changes that",
                sealed.configuration.identity.cluster_id
            );
        }
        Ok(sealed)
    }

    fn offer_rescue(&self, file: &SealedFile, cause: String) -> Option<Rescue> {
        let ((identity, to), (rescued, arrivals)) = (file.header(), mpsc::channel(1));
        let plight = Plight {
            identity: identity.clone(),
            sealed_pcrs: to?.pcrs.clone(),
            tpm: self.daemon.options.tpm.find()?.clone(),
            rescued,
        };
        Some(Rescue { cause, _plight: self.daemon.plight.publish(plight), arrivals, arrived: None })
    }

    /// Reads the node file, afresh if it can, so that a mended one takes effect with no restart.
    async fn node_file(&mut self) -> Result<NodeFile, hearth_nodefile::Error> {
        let path = self.node_file_path();
        match &self.file {
            // A pipe can be read only once.
            Some(known) if !path.is_file() => Ok(known.clone()),
            known => {
                let read = self.daemon.disk.with(move |_| NodeFile::load(&path)).await;
                let file = read.or_else(|error| {
                    let known = known.clone();
                    known
                        .inspect(|_| tracing::warn!("keeping the node file as it was: {error}"))
                        .ok_or(error)
                })?;
                Ok(self.file.insert(file).clone())
            }
        }
    }

    fn node_file_path(&self) -> std::path::PathBuf {
        self.daemon
            .options
            .node_file
            .clone()
            .unwrap_or_else(|| self.daemon.disk.layout().node_file())
    }

    /// Shows the setback, and returns when it is time for another try.
    async fn wait(&mut self, setback: Setback) {
        let setback = match setback {
            // An operating system has nowhere to exit to.
            Setback::Unusable(cause) if self.daemon.options.platform.is_some() => {
                Setback::Stuck(Phase::Starting, cause.to_string())
            }
            setback => setback,
        };
        match setback {
            Setback::Stuck(phase, reason) => {
                self.daemon.status.enter(phase, Some(reason));
                if phase != Phase::Decommissioned {
                    // Word of a curator is worth a try at once.
                    let mut directory = self.daemon.directory.subscribe();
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
            Setback::Unusable(cause) => drop(self.daemon.unusable.set(cause)),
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
