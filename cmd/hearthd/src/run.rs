//! `hearthd run`: runs the node until a signal stops it, and reports the node's status to systemd.
//!
//! On an image, `init` starts the same code as `hearthd machine`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::time::Duration;

use hearth_model::{Labels, Power, one_line};
use hearth_node::{Console, Node, Options, StatusBoard, run_machine};
use hearth_terminal::Failure;
use rustix::process::{Pid, Resource, getrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use crate::failure;
use crate::launch::Launch;
use crate::machine::{Machine, listen_address};

/// How long a write that is under way may hold up the exit. Interrupting a write loses nothing.
const LAST_WRITE: Duration = Duration::from_secs(5);
const METRICS_PORT: u16 = 7836;
/// As systemd allows a unit. The kernel starts init with a hard limit of 4,096.
const MACHINE_FILES: u64 = 524_288;

#[derive(clap::Args)]
pub struct Run {
    /// The node file; needed only until the node is up [default: STATE/boot/node.toml]
    #[arg(long, env = "HEARTH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// A label to enrol with; overrides the same label in the node file
    #[arg(long, env = "HEARTH_LABEL", value_name = "K=V", value_delimiter = ',')]
    label: Vec<String>,

    /// Serve /metrics, /healthz and /readyz here, in plain HTTP; the default port is 7836
    #[arg(long, env = "HEARTH_METRICS_LISTEN", value_name = "ADDR")]
    #[arg(value_parser = |text: &str| listen_address(text, METRICS_PORT))]
    metrics_listen: Option<SocketAddr>,

    /// On a member, also serve /nodes and every node's metrics there, for Prometheus
    #[arg(long, env = "HEARTH_METRICS_FLEET", requires = "metrics_listen")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    metrics_fleet: bool,

    /// Whether a service may run as root [default: true, and on an image false]
    #[arg(long, env = "HEARTH_ROOT_SERVICES", value_name = "BOOL", hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    root_services: Option<bool>,

    #[command(flatten)]
    machine: Machine,
}

impl Run {
    pub fn execute(self, state_dir: PathBuf) -> Result<(), Failure> {
        let launch = Launch::find(&std::path::absolute(&state_dir).map_err(Failure::invalid)?)?;
        self.machine.start_logging();
        let wants_restart = self.serve(state_dir, async |options, signal| {
            let node = Node::with_programs(options, launch.programs.clone()).map_err(failure)?;
            tokio::spawn(tell_systemd(node.answering(), node.status()));
            tokio::spawn(feed_watchdog(node.status()));
            let (mut signal, mut wants_restart) = (signal, false);
            let shutdown = async {
                tokio::select! {
                    _ = &mut signal => tracing::info!("stopping"),
                    () = launch.programs.restart_wanted() => wants_restart = true,
                }
            };
            node.run(shutdown).await.map_err(failure)?;
            // A signal that has come while the node was stopping must not be lost.
            Ok(wants_restart && tokio::time::timeout(Duration::ZERO, signal).await.is_err())
        })?;
        if wants_restart { Err(launch.restart()) } else { Ok(()) }
    }

    /// Runs as an image's operating system, and returns how the machine is to go down.
    pub fn execute_as_machine(self, state_dir: PathBuf) -> Result<Power, Failure> {
        if !rustix::process::getppid().is_some_and(Pid::is_init) || !Path::new("/init").is_symlink()
        {
            return Err(Failure::invalid(
                "only an image's init may run this command; use `hearthd run`",
            ));
        }
        let console = Console::default();
        self.machine.log_to_console(console.clone());
        allow_files(Some(MACHINE_FILES));
        self.serve(state_dir, async |options, signal| {
            Ok(run_machine(options, console, signal).await)
        })
    }

    fn serve<T>(
        self,
        state_dir: PathBuf,
        work: impl AsyncFnOnce(Options, Pin<Box<dyn Future<Output = Power>>>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut options = self.machine.into_options(state_dir)?;
        (options.node_file, options.labels) = (self.config, Labels::from_arguments(&self.label)?);
        (options.metrics_listen, options.root_services) = (self.metrics_listen, self.root_services);
        options.metrics_fleet = self.metrics_fleet;
        allow_files(getrlimit(Resource::Nofile).maximum);

        let runtime = tokio::runtime::Runtime::new().map_err(Failure::failed)?;
        let outcome = runtime.block_on(async {
            let mut terminate = signal(SignalKind::terminate()).map_err(Failure::failed)?;
            let mut interrupt = signal(SignalKind::interrupt()).map_err(Failure::failed)?;
            let signal = async move {
                tokio::select! {
                    _ = terminate.recv() => Power::Off,
                    _ = interrupt.recv() => Power::Reboot,
                }
            };
            work(options, Box::pin(signal)).await
        });
        runtime.shutdown_timeout(LAST_WRITE);
        crate::stderr_log::flush();
        outcome
    }
}

/// The unit is ready as soon as `hearthd status` answers: a node may wait for approval for days.
async fn tell_systemd(answering: impl Future<Output = ()>, board: StatusBoard) {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return;
    }
    answering.await;
    let mut status = board.current();
    loop {
        let reason = status.reason.as_ref().map(|reason| format!(": {}", one_line(reason)));
        let line = format!("{}{}", status.phase, reason.unwrap_or_default());
        let sent = tokio::task::spawn_blocking(move || {
            sd_notify::notify(&[NotifyState::Ready, NotifyState::Status(&line)])
        });
        if let Ok(Err(error)) = sent.await {
            tracing::warn!("cannot report to systemd: {error}");
        }
        status = board.wait_for(|next| *next != status).await;
    }
}

/// This stops when the runtime does, or the status can no longer be read. A node that is only stuck keeps
/// feeding it: a restart would not help, and would stop its services.
async fn feed_watchdog(board: StatusBoard) {
    let Some(watchdog_timeout) = sd_notify::watchdog_enabled() else { return };
    loop {
        board.current();
        let _ = tokio::task::spawn_blocking(|| sd_notify::notify(&[NotifyState::Watchdog])).await;
        tokio::time::sleep(watchdog_timeout / 4).await;
    }
}

/// A curator holds a connection for each node, and the usual soft limit is 1,024 files.
fn allow_files(maximum: Option<u64>) {
    if let Err(error) = hearth_supervisor::raise_file_limit(maximum) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}
