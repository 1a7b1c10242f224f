//! `ctl node recover` and `ctl node reset`: an image recovers itself, for a caller who proves the recovery key.
//!
//! `service` checks the caller and takes one order. The runnable here then stops the node, carries the order out, and
//! reboots. The listener drops its connections when the node stops, so the caller fetches the outcome on a new one.

mod order;
mod service;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use hearth_model::{NodeId, Phase, Power};
use hearth_pki::{Bytes, PrivateKey, RecoveryPublicKey, SecretKey, fingerprint};
use hearth_proto::v1::RecoveryOutcome;
use hearth_supervisor::{Context, Latest};
use order::Order;
use tokio::sync::{Mutex, Notify, SetOnce, oneshot};

use crate::config::Options;
use crate::net::Port;
use crate::os::Platform;
use crate::state::{Disk, FileError, Layout, RecoveryAccess, Seal, SealedFile};
use crate::status::StatusBoard;

/// The root's children that use storage or write the state directory, in the order in which they stop.
const NODE: [&str; 4] = ["roles", "rescue", "enrolment", "peers"];
/// How long the reboot waits for a caller who may have gone.
const OUTCOME_KEPT: Duration = Duration::from_mins(1);
const SAVE_RETRY: Duration = Duration::from_secs(10);
/// As a main thread has, where `hearthd recover` does the same work.
const STACK_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub(crate) struct RemoteRecovery {
    pub options: Arc<Options>,
    pub disk: Disk,
    pub status: StatusBoard,
    pub seal: Latest<Seal>,
    pub port: Port,
    pub platform: Platform,
    pub job: Arc<Job>,
}

/// The one recovery that a boot can have.
pub(crate) struct Job {
    /// Each connection's challenge is derived from it.
    challenge_secret: SecretKey,
    /// Held while an order arrives, so that only one backup is in memory. The runnable takes the order out.
    order: Mutex<Option<Order>>,
    /// Set when an order is accepted.
    ticket: SetOnce<SecretKey>,
    outcome: SetOnce<RecoveryOutcome>,
    outcome_fetched: Notify,
}

impl Default for Job {
    fn default() -> Self {
        Self {
            challenge_secret: SecretKey::generate(),
            order: Mutex::default(),
            ticket: SetOnce::new(),
            outcome: SetOnce::new(),
            outcome_fetched: Notify::new(),
        }
    }
}

/// A stopped node must not stay stopped, even after a panic.
struct RebootOnDrop(Platform);

impl Drop for RebootOnDrop {
    fn drop(&mut self) {
        self.0.go_down(Power::Reboot, "the recovery is over");
    }
}

/// `root` is the runnable whose children are the node.
pub(crate) async fn run(
    (remote, root): (RemoteRecovery, Context),
    context: Context,
) -> anyhow::Result<()> {
    context.healthy();
    tokio::select! {
        never = remote.follow_recovery_key() => match never {},
        never = remote.show_fingerprint() => match never {},
        _ = remote.job.ticket.wait() => {}
    }
    let _reboot = RebootOnDrop(remote.platform.clone());
    let order = remote.job.order.lock().await.take().context("the order is lost")?;
    let what = order.describe();
    tracing::warn!("the holder of the recovery key has ordered {what}");
    for name in NODE {
        root.stop_child(name).await;
    }
    remote.status.enter(Phase::Starting, Some(format!("stopped for {what}")));
    // A write of the stopped node's may still be under way.
    remote.disk.with(|_| ()).await;

    let outcome = carry_out(&remote, order, &context).await.unwrap_or_else(|error| {
        tracing::error!("{what} has failed: {error:#}");
        RecoveryOutcome { failure: format!("{error:#}"), ..Default::default() }
    });
    if outcome.failure.is_empty() {
        tracing::info!("{what} is done");
    }
    let _ = remote.job.outcome.set(outcome);
    let _ = tokio::time::timeout(OUTCOME_KEPT, remote.job.outcome_fetched.notified()).await;
    Ok(())
}

/// The work blocks, so it gets a thread. The listener and the console go on meanwhile.
async fn carry_out(
    remote: &RemoteRecovery,
    order: Order,
    context: &Context,
) -> anyhow::Result<RecoveryOutcome> {
    let (done, outcome) = oneshot::channel();
    let (remote, context) = (remote.clone(), context.clone());
    let runtime = tokio::runtime::Handle::current();
    let time_limit = order.time_limit();
    let work = move || {
        let work = context.attribute(Box::pin(order.carry_out(&remote)));
        drop(done.send(runtime.block_on(work)));
    };
    std::thread::Builder::new().name("recovery".into()).stack_size(STACK_BYTES).spawn(work)?;
    let outcome = tokio::time::timeout(time_limit, outcome).await;
    outcome.context("the work does not finish")?.context("the work has panicked")?
}

impl RemoteRecovery {
    /// The key that a caller must prove. Nothing authenticates the file, so an open seal wins over it.
    async fn recovery_key(&self) -> Result<Option<RecoveryPublicKey>, FileError> {
        match self.seal.get().and_then(|seal| seal.configuration().recovery_key) {
            Some(key) => Ok(Some(key)),
            None => Ok(self.disk.with(RecoveryAccess::read).await?.map(|file| file.recovery_key)),
        }
    }

    /// `None` on a blank machine.
    async fn node_id(&self) -> Option<NodeId> {
        if let Some(seal) = self.seal.get() {
            return Some(seal.configuration().identity.node_id);
        }
        let in_header = |layout: &Layout| Some(SealedFile::read(layout).ok()??.node_id());
        match self.disk.with(in_header).await {
            Some(id) => Some(id),
            None => self.disk.device.as_ref()?.owner().await.ok()?,
        }
    }

    fn name(&self) -> String {
        self.status.name().unwrap_or_else(|| self.options.name_to_enrol().to_string())
    }

    /// Keeps the file up to date, for the day when the seal does not open.
    async fn follow_recovery_key(&self) -> Infallible {
        let mut seals = self.seal.subscribe();
        loop {
            seals.mark_unchanged();
            let seal = self.seal.wait().await;
            let mut changes = seal.subscribe();
            let is_running = self.status.current().phase == Phase::Running;
            let mut saved = Ok(());
            if let Some(key) = seal.configuration().recovery_key {
                let is_restoring = is_running.then_some(false);
                let save = move |layout: &Layout| RecoveryAccess::save(layout, key, is_restoring);
                saved = self.disk.with(save).await;
            }
            if let Err(error) = &saved {
                tracing::warn!(
                    "`ctl node recover` may not work while this node is locked: {error}"
                );
            }
            tokio::select! {
                _ = seals.changed() => {}
                _ = changes.changed() => {}
                () = self.status.reach(Phase::Running), if !is_running => {}
                () = tokio::time::sleep(SAVE_RETRY), if saved.is_err() => {}
            }
        }
    }

    /// Waits until the node is up or stuck, since the TPM does one thing at a time.
    async fn show_fingerprint(&self) -> Infallible {
        self.status.wait_for(|now| now.phase == Phase::Running || now.reason.is_some()).await;
        if !self.identify().await.is_known() {
            // A new node with no TPM has no key before it has enrolled.
            self.status.reach(Phase::Running).await;
            if let Ok(Some(key)) = self.recovery_key().await {
                let _ = self.disk.with(|layout| RecoveryAccess::save(layout, key, None)).await;
            }
            self.identify().await;
        }
        std::future::pending().await
    }

    /// Finds the machine's keys, and puts their fingerprint on the console.
    async fn identify(&self) -> MachineKeys {
        let mut endorsement_key = None;
        if let Some(tpm) = self.options.tpm.find() {
            endorsement_key = tpm.endorsement_key().await.ok();
        }
        let access = self.disk.with(RecoveryAccess::read).await.ok().flatten();
        let own_key = access.map(|access| access.machine_key);
        let shown = match &endorsement_key {
            Some(key) => Some(fingerprint(&key.0)),
            None => own_key.as_ref().map(|key| fingerprint(key.public().as_bytes())),
        };
        if let Some(shown) = shown
            && self.platform.fingerprint.send_replace(Some(shown.clone())).as_ref() != Some(&shown)
        {
            tracing::info!("this machine's fingerprint is {shown}");
        }
        MachineKeys { endorsement_key, own_key }
    }
}

/// The keys that stay with the machine, whichever node it is.
struct MachineKeys {
    endorsement_key: Option<Bytes>,
    own_key: Option<PrivateKey>,
}

impl MachineKeys {
    fn is_known(&self) -> bool {
        self.endorsement_key.is_some() || self.own_key.is_some()
    }
}
