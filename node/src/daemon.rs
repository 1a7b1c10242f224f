//! The wiring: makes each value that the runnables share, and gives each runnable only those that it needs.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hearth_model::{Invalid, Phase, Power};
use hearth_supervisor::{Context, Latest, Runnable, Supervisor, Tree, runnable};
use tokio::sync::SetOnce;

use crate::config::Options;
use crate::enrolment::rescue::{self, Rescue};
use crate::enrolment::site::Site;
use crate::net::listener::{self, Listener};
use crate::net::peers::{self, PeerServer};
use crate::net::{Calls, Peers, Port};
use crate::observe::checks::{self, Checks};
use crate::observe::metrics::{self, Metrics};
use crate::os::{self, Console, Platform, StartedNode};
use crate::recover::remote::{self, RemoteRecovery};
use crate::state::{Disk, Error, KnownCluster, Layout, Offline, Programs, SharedDirectory};
use crate::status::StatusBoard;
use crate::workers::{self, Launcher, Outputs, ReadMetrics, Updates};
use crate::{enrolment, observe};

/// A member may be the very curator that has yet to answer the order to go down.
const LAST_REPLY: Duration = Duration::from_secs(1);

/// A node that has its state directory to itself, and has not started yet.
pub struct Node {
    supervisor: Supervisor,
    status: StatusBoard,
    bound: Latest<SocketAddr>,
    unusable: Arc<SetOnce<Invalid>>,
    root: Box<SpawnChildren>,
}

type SpawnChildren = dyn Fn(&Context) -> anyhow::Result<()> + Send + Sync;

impl Node {
    /// Makes the state directory if need be, and locks it.
    pub fn new(options: Options) -> Result<Self, Error> {
        Self::open(options, None)
    }

    /// A node that takes updates of its program. The caller must do as [`Programs`] says, which `hearthd` does.
    pub fn with_programs(options: Options, programs: Programs) -> Result<Self, Error> {
        Self::open(options, Some(programs))
    }

    fn open(options: Options, programs: Option<Programs>) -> Result<Self, Error> {
        let (supervisor, disk) = (Supervisor::new(), Disk::open(&options)?);
        // Another node in this process may have set one.
        if disk.layout().network().exists() {
            crate::state::use_proxy(&disk.layout().load_network());
        }
        let status = StatusBoard::new(supervisor.tree());
        let updates = programs.map(|programs| Updates::new(Arc::new(programs), disk.clone()));
        let core = Core { updates, ..Core::new(options, disk, status, supervisor.tree(), None) };
        Ok(Self::with_root(supervisor, core, Core::spawn_all))
    }

    pub(crate) fn with_root(
        supervisor: Supervisor,
        core: Core,
        root: fn(&Core, &Context) -> anyhow::Result<()>,
    ) -> Self {
        let enrolment::Handles { status, port, unusable, .. } = core.enrolment.clone();
        let root = Box::new(move |context: &Context| root(&core, context));
        Self { supervisor, status, bound: port.bound, unusable, root }
    }

    pub fn status(&self) -> StatusBoard {
        self.status.clone()
    }

    /// Resolves to where the node listens, once it does.
    pub fn address(&self) -> impl Future<Output = SocketAddr> + use<> {
        let bound = self.bound.clone();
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
                cause = self.unusable.wait() => Err(Error::FirstBoot(cause.clone())),
            }
        };
        let root = move |context| std::future::ready((self.root)(&context));
        self.supervisor.run(root, end).await
    }
}

/// Runs a node as the machine's operating system, until it is to go down. The kernel's own file systems
/// must be mounted. The state directory is where its partition gets mounted.
pub async fn run_machine(
    options: Options,
    console: Console,
    signal: impl Future<Output = Power>,
) -> Power {
    let supervisor = Supervisor::new();
    let status = StatusBoard::new(supervisor.tree());
    let platform = Platform::new(Layout::new(&options.state_dir), status.clone(), console);
    let end = async {
        tokio::select! {
            power = signal => platform.go_down(power, "of a signal"),
            _ = platform.power.wait() => tokio::time::sleep(LAST_REPLY).await,
        }
        *platform.power.wait().await
    };
    let state = (platform.clone(), options, status, supervisor.tree());
    supervisor.run(runnable(&state, boot_machine), end).await
}

async fn boot_machine(
    (platform, options, status, tree): (Platform, Options, StatusBoard, Tree),
    context: Context,
) -> anyhow::Result<()> {
    context.spawn("platform", runnable(&platform, os::run))?;
    let options = platform.ready(options).await;
    let disk = Disk::open(&options)?;
    let updates = Updates::new(Arc::new(os::ImageSlots::of(&platform).await), disk.clone());
    // Only when the boot entry has gone, so that this cannot happen twice.
    let had_trial = os::efi::has_trial();
    if updates.settle().await && had_trial && !os::efi::has_trial() && !os::trial::is_this_boot() {
        // The firmware may have gone on to this system in the same boot, with the failed attempt in PCR 4.
        updates.slots.restart("a trial that has not started may have changed the boot state");
        return Ok(());
    }
    let core = Core::new(options, disk, status.clone(), tree, Some(platform.clone()));
    let core = Core { updates: Some(updates), ..core };
    let enrolment::Handles { options, disk, cluster, .. } = core.enrolment.clone();
    let curator = core.outputs.curator.clone();
    let _ = platform.node.set(StartedNode { options, disk, cluster, curator });
    core.spawn_all(&context)?;
    context.healthy();
    status.wait_for(|status| status.phase == Phase::Running).await;
    let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    tracing::info!("up {}.{:02} s after the kernel", uptime.tv_sec, uptime.tv_nsec / 10_000_000);
    Ok(())
}

/// What every node is wired from, a simulated one too. No runnable sees this.
pub(crate) struct Core {
    pub enrolment: enrolment::Handles,
    platform: Option<Platform>,
    updates: Option<Updates>,
    outputs: Outputs,
    clock_steps: tokio::sync::watch::Sender<()>,
}

impl Core {
    pub fn new(
        options: Options,
        disk: Disk,
        status: StatusBoard,
        tree: Tree,
        platform: Option<Platform>,
    ) -> Self {
        let directory = SharedDirectory::new(disk.clone(), status.clone());
        let cluster = KnownCluster {
            seal: Latest::default(),
            directory,
            heartbeat: Latest::default(),
            doubts: Default::default(),
        };
        let port = Port::new(&options, platform.clone());
        let enrolment = enrolment::Handles {
            options: Arc::new(options),
            offline: Offline::new(disk.clone()),
            peers: Peers::new(cluster.clone(), port.clone()),
            disk,
            status,
            tree,
            port,
            cluster,
            unseal_failure: Latest::default(),
            unlocked: Latest::default(),
            unusable: Arc::default(),
        };
        Self {
            enrolment,
            platform,
            updates: None,
            outputs: Outputs::default(),
            clock_steps: Default::default(),
        }
    }

    fn spawn_all(&self, context: &Context) -> anyhow::Result<()> {
        let enrolment::Handles { options, disk, status, tree, port, peers, cluster, .. } =
            self.enrolment.clone();
        let Outputs { storage, connected, credential, curator, services, sharing, .. } =
            self.outputs.clone();
        let layout = disk.layout().clone();
        let calls = options.metrics_listen.and_then(|_| Calls::new().ok());
        let recovery = self.platform.clone().map(|platform| RemoteRecovery {
            options: options.clone(),
            disk: disk.clone(),
            status: status.clone(),
            seal: cluster.seal.clone(),
            port: port.clone(),
            platform,
            job: Arc::default(),
        });
        let rescue = Rescue {
            options: options.clone(),
            disk,
            status: status.clone(),
            seal: cluster.seal.clone(),
            failure: self.enrolment.unseal_failure.clone(),
        };

        context
            .spawn("status", runnable(&(layout.clone(), status.clone()), observe::status::serve))?;
        let checks = Checks {
            layout: layout.clone(),
            status: status.clone(),
            curator: curator.clone(),
            clock_steps: self.clock_steps.clone(),
        };
        context.spawn("checks", runnable(&checks, checks::run))?;
        let site = Site {
            offline: self.enrolment.offline.clone(),
            cluster: cluster.clone(),
            peers: peers.clone(),
        };
        let mut listener = Listener {
            address: options.listen,
            port,
            curator: curator.clone(),
            credential,
            peers: peers.clone(),
            services: vec![
                rescue.clone().service(),
                site.service(),
                workers::artifacts::service(sharing),
            ],
            calls: calls.clone(),
        };
        listener
            .services
            .push(recovery.clone().map_or_else(RemoteRecovery::absent, RemoteRecovery::service));
        context.spawn("listener", runnable(&listener, listener::run))?;
        let server = PeerServer { peers, layout, curator, storage, connected };
        let PeerServer { peers, curator, storage, connected, .. } = server.clone();
        let metrics = Arc::new(Metrics {
            serves_fleet: options.metrics_fleet,
            status,
            tree,
            calls,
            cluster,
            peers,
            curator,
            storage,
            connected,
            services,
            unwritten_lines: self.outputs.stored_log.queue.clone(),
            unsent_lines: self.outputs.unsent_lines.clone(),
        });
        if let Some(address) = options.metrics_listen {
            context.spawn("metrics", runnable(&(metrics.clone(), address), metrics::serve))?;
        }
        context.spawn("peers", runnable(&server, peers::run))?;
        context.spawn("enrolment", runnable(&self.enrolment, enrolment::run))?;
        context.spawn("rescue", runnable(&rescue, rescue::report))?;
        if let Some(updates) = self.updates.clone() {
            let enrolment::Handles { status, tree, .. } = self.enrolment.clone();
            let state = (updates, status, tree, tokio::time::Instant::now());
            context.spawn("update", runnable(&state, workers::monitor_trial))?;
        }
        context
            .spawn("roles", self.workers(Some(Arc::new(move || metrics.read())), Launcher::REAL))?;
        if let Some(recovery) = recovery {
            context.spawn("recovery", runnable(&(recovery, context.clone()), remote::run))?;
        }
        Ok(())
    }

    /// Only a node with a real machine has `metrics`.
    pub fn workers(
        &self,
        metrics: Option<ReadMetrics>,
        launcher: Launcher,
    ) -> impl Runnable + use<> {
        let enrolment::Handles { options, status, tree, cluster, port, peers, unlocked, .. } =
            self.enrolment.clone();
        let wiring = workers::Wiring {
            options,
            status,
            tree,
            cluster,
            port,
            peers,
            unlocked,
            has_real_disk: metrics.is_some(),
            metrics,
            launcher,
            offline: self.enrolment.offline.clone(),
            platform: self.platform.clone(),
            updates: self.updates.clone(),
            instance: fastrand::u64(1..),
            clock_steps: self.clock_steps.clone(),
            outputs: self.outputs.clone(),
        };
        runnable(&Arc::new(wiring), workers::run)
    }
}
