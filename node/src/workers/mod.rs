//! What a node does for the cluster while its storage is open. Its path in the tree is `root.roles`.
//!
//! A worker is a runnable with its part of the assignment, its part of the report, and only the handles that it
//! needs. This file is the only place that knows them all.

pub(crate) mod artifacts;
mod attestation;
mod boot_state;
mod certificate;
mod consensus;
mod files;
mod inventory;
mod kubernetes;
mod logs;
mod offline;
mod power;
mod sealing;
mod services;
mod trust;
mod update;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use consensus::latest_backup;
use hearth_curator::Curator;
use hearth_model::TpmUsage;
use hearth_pki::tls::Credential;
use hearth_supervisor::{Context, Latest, Runnable, Tree, runnable};
pub(crate) use logs::{LineQueue, ReadMetrics, StoredLog};
pub use services::enable_services;
pub(crate) use services::{Launcher, ServiceStatuses};
use tokio::sync::watch;
pub(crate) use update::Updates;
pub(crate) use update::trial::run as monitor_trial;

use crate::config::Options;
use crate::enrolment::Unlocked;
use crate::net::{Peers, Port};
use crate::os::Platform;
use crate::session::{self, Assignments, Inbox, NodeCertificate, Report, Session};
use crate::state::{EventLogs, KnownCluster, Offline, Storage};
use crate::status::StatusBoard;

/// A smaller step of the wall clock harms no certificate and no permit.
pub(crate) const LEAST_CLOCK_STEP: Duration = Duration::from_mins(1);

/// What the session and the workers are made from. No worker sees this.
pub(crate) struct Wiring {
    pub options: Arc<Options>,
    pub status: StatusBoard,
    pub tree: Tree,
    pub cluster: KnownCluster,
    pub port: Port,
    pub peers: Arc<Peers>,
    pub platform: Option<Platform>,
    /// There if the node can update its own software.
    pub updates: Option<Updates>,
    /// Tells this run of the daemon from another, such as a clone's.
    pub instance: u64,
    pub unlocked: Latest<Unlocked>,
    /// Changes when the wall clock is stepped.
    pub clock_steps: watch::Sender<()>,
    /// Only then can stored files go bad, and is there room for artifacts and for etcd.
    pub has_real_disk: bool,
    pub launcher: Launcher,
    pub offline: Offline,
    /// A simulated node has none.
    pub metrics: Option<ReadMetrics>,
    pub outputs: Outputs,
}

/// What the rest of the daemon learns from the session and the workers.
#[derive(Clone, Default)]
pub(crate) struct Outputs {
    pub storage: Latest<Storage>,
    pub connected: Latest<()>,
    pub credential: Latest<Credential>,
    pub curator: Latest<Curator>,
    pub services: ServiceStatuses,
    pub artifacts: artifacts::ArtifactStatuses,
    pub sharing: Latest<artifacts::Sharing>,
    pub stored_log: Arc<StoredLog>,
    /// For `log_url`.
    pub unsent_lines: Arc<LineQueue>,
}

pub(crate) async fn run(wiring: Arc<Wiring>, context: Context) -> anyhow::Result<()> {
    context.healthy();
    // So that the first report is whole.
    if let Some(updates) = &wiring.updates {
        updates.settle().await;
        updates.running().await;
    }
    let mut changes = wiring.unlocked.subscribe();
    loop {
        let (mut children, mut storage) = (Children { context: &context, names: Vec::new() }, None);
        if let Some(unlocked) = changes.borrow_and_update().clone() {
            storage = Some(wiring.outputs.storage.publish(unlocked.storage.clone()));
            wiring.start(unlocked, &mut children)?;
        }
        changes.changed().await?;
        drop(storage);
        for name in children.names.into_iter().rev() {
            context.stop_child(name).await;
        }
        wiring.status.clear_notes();
    }
}

/// The children, in the order of their starts. They stop in the reverse order.
struct Children<'a> {
    context: &'a Context,
    names: Vec<&'static str>,
}

impl Children<'_> {
    fn start(&mut self, name: &'static str, worker: impl Runnable) -> anyhow::Result<()> {
        self.names.push(name);
        Ok(self.context.spawn(name, worker)?)
    }
}

impl Wiring {
    fn start(&self, unlocked: Unlocked, children: &mut Children) -> anyhow::Result<()> {
        let Self { options, status, outputs, .. } = self;
        let (storage, assignments) = (&unlocked.storage, Assignments::default());
        let questions = Latest::default();
        let certificate =
            NodeCertificate::new(storage.clone(), status.clone(), outputs.credential.clone());
        certificate.set(unlocked.certificate.clone());

        // First, so that it stops last, and keeps the other workers' last lines.
        if self.has_real_disk {
            let state = (outputs.stored_log.clone(), storage.clone(), self.tree.clone());
            children.start("log-store", runnable(&state, logs::stored::run))?;
        }
        if options.is_image {
            children.start("kernel", runnable(&self.tree, logs::kernel::run))?;
        }

        let store = hearth_artifact::Store::new(storage.disk().layout().artifacts());
        if self.has_real_disk {
            let consensus = consensus::Consensus {
                inbox: Inbox::new(&assignments),
                bootstrap: unlocked.bootstrap.clone(),
                member: consensus::Member {
                    artifacts: store.clone(),
                    options: options.clone(),
                    status: status.clone(),
                    storage: storage.clone(),
                    cluster: self.cluster.clone(),
                    peers: self.peers.clone(),
                    connected: outputs.connected.clone(),
                    curator: outputs.curator.clone(),
                    state: Default::default(),
                },
                port: self.port.clone(),
            };
            children.start("consensus", runnable(&consensus, consensus::run))?;
        }

        let sealing = sealing::Sealing {
            inbox: Inbox::new(&assignments),
            options: options.clone(),
            status: status.clone(),
            storage: storage.clone(),
            clock_steps: self.clock_steps.subscribe(),
        };
        children.start("sealing", runnable(&sealing, sealing::run))?;

        let trust = trust::Trust {
            inbox: Inbox::new(&assignments),
            storage: storage.clone(),
            status: status.clone(),
            updates: self.updates.clone(),
            report: Default::default(),
            displaced: None,
        };
        children.start("trust", runnable(&trust, trust::run))?;

        let kubernetes = kubernetes::Kubernetes::new(storage.disk().layout());
        let machine = self.metrics.clone().map(|metrics| logs::Machine {
            log: outputs.stored_log.clone(),
            storage: storage.clone(),
            tpm: options.tpm.clone(),
            metrics,
        });
        let logs = logs::Logs {
            machine: machine.map(Arc::new),
            kubernetes: kubernetes.clone(),
            platform: self.platform.clone(),
            questions: questions.clone(),
            tree: self.tree.clone(),
            instance: self.instance,
        };
        children.start("logs", runnable(&logs, logs::run))?;

        let artifacts = artifacts::Artifacts {
            inbox: Inbox::new(&assignments),
            store,
            storage: storage.clone(),
            seed: self
                .updates
                .clone()
                .map(|updates| Arc::new(move || updates.slots.open_running()) as _),
            statuses: outputs.artifacts.clone(),
            held: Default::default(),
            sharing: outputs.sharing.clone(),
        };
        if self.has_real_disk {
            children.start("artifacts", runnable(&artifacts, artifacts::run))?;
        }

        let grant = offline::GrantKeeper {
            inbox: Inbox::new(&assignments),
            offline: self.offline.clone(),
            services: outputs.services.clone(),
            saved: Default::default(),
        };
        children.start("offline", runnable(&grant, offline::run))?;

        let inventory = watch::Sender::<inventory::Inventory>::default();
        if self.has_real_disk {
            children.start(
                "inventory",
                runnable(&(options.tpm.clone(), inventory.clone()), inventory::run),
            )?;
        }

        let report = Report::default()
            .with(inventory.subscribe())
            .with(kubernetes.report.subscribe())
            .with(grant.saved.subscribe())
            .with(trust.report.subscribe())
            .with(storage.seal().subscribe())
            .with(outputs.services.subscribe())
            .with(outputs.artifacts.subscribe())
            .with(artifacts.held.subscribe());
        let report = self
            .updates
            .iter()
            .fold(report, |report, updates| report.with(updates.progress.subscribe()));
        let session = Session {
            options: options.clone(),
            status: status.clone(),
            cluster: self.cluster.clone(),
            port: self.port.clone(),
            peers: self.peers.clone(),
            curator: outputs.curator.clone(),
            unlocked: unlocked.clone(),
            certificate: certificate.clone(),
            instance: self.instance,
            report: report.into(),
            assignments: assignments.clone(),
            connected: outputs.connected.clone(),
            questions,
        };
        children.start("presence", runnable(&Arc::new(session), session::run))?;

        // After the session, so that it stops while there is still a connection for the last lines.
        if self.has_real_disk {
            let state = (Inbox::new(&assignments), outputs.unsent_lines.clone(), self.tree.clone());
            children.start("log-sender", runnable(&state, logs::sender::run))?;
        }

        let renewal = certificate::Renewal {
            inbox: Inbox::new(&assignments),
            certificate,
            status: status.clone(),
            clock_leeway: options.clock_leeway,
            clock_steps: self.clock_steps.subscribe(),
        };
        children.start("certificate", runnable(&renewal, certificate::run))?;

        if storage.configuration().tpm_usage == TpmUsage::PresentAndUsed {
            let state = (Inbox::new(&assignments), storage.clone(), options.clone());
            children.start("attestation", runnable(&state, attestation::run))?;
            if EventLogs::path(options).is_some() {
                let worker = boot_state::BootState {
                    inbox: Inbox::new(&assignments),
                    options: options.clone(),
                    status: status.clone(),
                    storage: storage.clone(),
                };
                children.start("boot-state", runnable(&worker, boot_state::run))?;
            }
        }
        if let Some(platform) = self.platform.clone() {
            let state = (Inbox::new(&assignments), platform, self.instance, kubernetes.clone());
            children.start("power", runnable(&state, power::run))?;
        }
        if self.has_real_disk {
            let state = (storage.clone(), self.cluster.directory.clone(), status.clone());
            children.start("files", runnable(&state, files::run))?;
        }

        if let Some(updates) = self.updates.clone() {
            let updater = update::Updater {
                inbox: Inbox::new(&assignments),
                updates,
                status: status.clone(),
                storage: storage.clone(),
                tpm: options.is_image.then(|| options.tpm.clone()),
                artifacts: outputs.artifacts.clone(),
                services: outputs.services.clone(),
                curator: outputs.curator.clone(),
                kubernetes: kubernetes.clone(),
            };
            children.start("update", runnable(&updater, update::run))?;
        }

        let may_be_root = options.root_services.unwrap_or(!options.is_image);
        if self.has_real_disk {
            let (unlocked, platform, has_volume) =
                (self.unlocked.clone(), self.platform.clone(), storage.disk().device.is_some());
            let goes_down =
                move || platform.as_ref().is_some_and(|platform| platform.power.get().is_some());
            let worker = kubernetes::Worker {
                inbox: Inbox::new(&assignments),
                node_id: storage.configuration().identity.node_id,
                disk: storage.disk().clone(),
                status: status.clone(),
                tree: self.tree.clone(),
                peers: self.peers.clone(),
                artifacts: outputs.artifacts.clone(),
                may_be_root,
                is_image: options.is_image,
                etcd_quota: options.etcd_quota,
                takes_pods_along: Arc::new(move || {
                    unlocked.get().is_none() || has_volume || goes_down()
                }),
                output: kubernetes,
            };
            children.start("kubernetes", runnable(&worker, kubernetes::run))?;
        }

        let services = services::Services {
            inbox: Inbox::new(&assignments),
            storage: storage.clone(),
            may_be_root,
            is_offline: unlocked.is_offline,
            offline: self.offline.clone(),
            launcher: self.launcher,
            artifacts: outputs.artifacts.clone(),
            unpacker: services::Unpacker::new(storage.disk().layout().unpacked()),
            statuses: outputs.services.clone(),
        };
        children.start("services", runnable(&services, services::run))
    }
}
