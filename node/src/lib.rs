//! A Hearth node: boot, enrolment, sealing, storage and roles, as one supervision tree.
//!
//! ```text
//! root.platform                 only where Hearth is the operating system; see `platform`
//! root.status                   answers `hearthd status`
//! root.checks                   looks for a read-only disk and a stepped clock
//! root.listener                 the node's one port
//! root.metrics                  with an address for them, metrics and health checks
//! root.peers                    traffic between members, on a thread of its own
//! root.enrolment                bootstraps, registers or joins, and opens storage
//! root.rescue                   while the TPM will not unseal, tells a curator so
//! root.roles                    the role server; runs the rest while storage is open
//! root.roles.presence           the standing connection to a curator; renews the certificate
//! root.roles.sealing            keeps the seal and the envelope as the cluster wants them
//! root.roles.files              checks the stored keys and the envelope, and writes them again
//! root.roles.services           a child for each service that is assigned
//! root.roles.consensus          keeps the roster; on a member, runs those below
//! root.roles.consensus.etcd
//! root.roles.consensus.integrity  says whether this copy of the store may be served
//! root.roles.consensus.curator
//! root.roles.consensus.backups
//! root.roles.consensus.summons  calls the nodes that may not know where the curators are
//! ```
//!
//! `examples/bootstrap.rs` makes a cluster from a [`BootstrapData`].

mod bootstrap;
mod checks;
mod disk;
mod enrolment;
mod etcd;
mod evidence;
mod introduction;
mod keeper;
mod listener;
mod metrics;
mod options;
mod peers;
mod platform;
mod recover;
mod rescue;
mod roles;
mod simulated;
mod status;
mod tools;
mod tpm;

use std::net::SocketAddr;
use std::sync::Arc;

pub use bootstrap::{BootstrapCluster, BootstrapData, BootstrapNode};
pub use disk::{Wiped, reset, reset_with_device, wipe, wipe_with_device};
use hearth_curator::Curator;
use hearth_model::Invalid;
use hearth_pki::tls::Credential;
use hearth_supervisor::{Context, Latest, Supervisor, Tree, runnable};
pub use introduction::{Introduction, introduce};
pub use keeper::enable_services;
pub use options::Options;
pub use platform::{Console, run_machine};
pub use recover::{NewEpoch, Recovered, Recovery, Restored};
pub use simulated::SimulatedMachine;
pub use status::{Status, StatusBoard, StatusStream};
use tokio::sync::{SetOnce, watch};
pub use tpm::TpmSource;

use crate::disk::{Disk, Seal, SharedDirectory};
use crate::peers::Peers;

/// Why a node ends by itself. For anything else it stays alive, keeps trying, and says why.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A blank machine has no usable node file, or that file's policy forbids the machine.
    #[error(transparent)]
    FirstBoot(Invalid),
    #[error("another hearthd is using {}; stop it, or choose another --state-dir", .0.display())]
    InUse(std::path::PathBuf),
    #[error("{0}")]
    Volume(String),
    #[error(transparent)]
    Disk(#[from] hearth_files::Error),
}

/// A node that has its state directory to itself, and has not started yet.
pub struct Node {
    daemon: Daemon,
    supervisor: Supervisor,
}

/// What the runnables share. Each value has one writer, named here.
struct Shared {
    options: Options,
    disk: Disk,
    status: StatusBoard,
    tree: Tree,
    /// Tells this run from another, such as a clone's.
    instance: u64,
    /// `listener`: where the port is bound.
    bound: Latest<SocketAddr>,
    /// `enrolment`: there once the configuration is open, and the directory read.
    seal: Latest<Seal>,
    /// `enrolment`: there while the TPM will not unseal it.
    plight: Latest<rescue::Plight>,
    /// Whoever learns of a curator or an epoch.
    directory: SharedDirectory,
    peers: Peers,
    /// `enrolment`: there while storage is open.
    unlocked: Latest<roles::Unlocked>,
    /// `enrolment`: ends the daemon.
    unusable: SetOnce<Invalid>,
    /// `roles.consensus.curator`.
    curator: Latest<Curator>,
    /// `roles.presence`: the node's certificate.
    credential: Latest<Credential>,
    /// `roles.presence`: its name in the cluster.
    name: Latest<String>,
    /// The children of `roles.services`.
    services: roles::services::Board,
    /// `checks`: changes when the wall clock is stepped.
    clock_steps: watch::Sender<()>,
    /// `listener`: there if anyone can ask for metrics.
    calls: Option<metrics::Calls>,
}

type Daemon = Arc<Shared>;

impl Shared {
    fn new(options: Options, status: StatusBoard, tree: Tree) -> Result<Daemon, Error> {
        Ok(Self::on(Disk::open(&options)?, options, status, tree))
    }

    fn on(disk: Disk, options: Options, status: StatusBoard, tree: Tree) -> Daemon {
        Arc::new(Self {
            disk,
            calls: options.metrics_listen.and_then(|_| metrics::Calls::new().ok()),
            services: Default::default(),
            clock_steps: Default::default(),
            options,
            status,
            bound: Latest::default(),
            tree,
            instance: fastrand::u64(1..),
            seal: Latest::default(),
            plight: Latest::default(),
            directory: SharedDirectory::default(),
            peers: Peers::default(),
            unlocked: Latest::default(),
            unusable: SetOnce::new(),
            curator: Latest::default(),
            credential: Latest::default(),
            name: Latest::default(),
        })
    }

    /// The roster, unless this node is no member, or has seen a later epoch than the roster's.
    fn roster(&self) -> Option<disk::Roster> {
        let roster = self.seal.get()?.configuration().roster?;
        (roster.epoch >= self.directory.get().epoch).then_some(roster)
    }

    /// Whether it is the sole member, and has heard of no later roster.
    fn is_alone(&self) -> bool {
        let seen = self.directory.get().roster;
        self.roster().is_some_and(|roster| roster.is_sole() && roster.version() >= seen)
    }

    /// A directory that cannot be written stops nothing.
    async fn save_directory(&self) {
        let saved = self.directory.save(&self.disk).await;
        self.status.note(status::Topic::Directory, saved.err().map(|error| error.to_string()));
    }
}

impl Node {
    /// Makes the state directory if need be, and locks it.
    pub fn new(options: Options) -> Result<Self, Error> {
        let supervisor = Supervisor::new();
        let daemon = Shared::new(options, StatusBoard::new(supervisor.tree()), supervisor.tree())?;
        Ok(Self { daemon, supervisor })
    }

    pub fn status(&self) -> StatusBoard {
        self.daemon.status.clone()
    }

    /// Resolves to where the node listens, once it does.
    pub fn address(&self) -> impl Future<Output = SocketAddr> + use<> {
        let bound = self.daemon.bound.clone();
        async move { bound.wait().await }
    }

    /// Resolves once `hearthd status` gets an answer.
    pub fn answering(&self) -> impl Future<Output = ()> + use<> {
        let tree = self.tree();
        async move { tree.wait_for(|all| all.iter().any(|one| one.is_healthy("root.status"))).await }
    }

    pub fn tree(&self) -> Tree {
        self.supervisor.tree()
    }

    /// Runs until `shutdown` resolves, and then stops the tree.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let end = async {
            tokio::select! {
                () = shutdown => Ok(()),
                cause = self.daemon.unusable.wait() => Err(Error::FirstBoot(cause.clone())),
            }
        };
        self.supervisor.run(runnable(&self.daemon, root), end).await
    }
}

async fn root(daemon: Daemon, context: Context) -> anyhow::Result<()> {
    if daemon.disk.is_simulated() {
        context.spawn("listener", runnable(&daemon, simulated::listen))?;
    } else {
        context.spawn("status", runnable(&daemon, status::serve))?;
        context.spawn("checks", runnable(&daemon, checks::run))?;
        context.spawn("listener", runnable(&daemon, listener::run))?;
        if daemon.options.metrics_listen.is_some() {
            context.spawn("metrics", runnable(&daemon, metrics::serve))?;
        }
        context.spawn("peers", runnable(&daemon, peers::run))?;
    }
    context.spawn("enrolment", runnable(&daemon, enrolment::run))?;
    context.spawn("rescue", runnable(&daemon, rescue::report))?;
    context.spawn("roles", runnable(&daemon, roles::run))?;
    Ok(())
}
