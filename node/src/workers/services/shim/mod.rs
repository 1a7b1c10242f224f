//! The shim: the process between the daemon and one service.
//!
//! The shim is this program, started again. It sets up the service's view of the machine and the service's user. It
//! then adopts the service's orphans, so that no orphan outlives the service.
//!
//! The shim's standard input is a socket that brings [`Order`]s. The socket closes however the daemon ends, and the
//! shim then kills the service. In the other direction, the shim sends [`Event`]s.

mod container;
mod identity;
mod ownership;
mod probe;
mod process_tree;
mod view;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use container::Container;
pub(super) use container::{CONTAINER_ARTIFACT_DIR, CONTAINER_DATA_DIR, CONTAINER_RUN_DIR};
use hearth_model::service::{Account, Probe, ReloadSignal, Secret};
use identity::Identity;
use probe::Prober;
use process_tree::ProcessTree;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};
use view::View;
use zeroize::Zeroizing;

const NAME: &str = "hearth-keeper";
/// As a shell exits when it cannot run a command.
const CANNOT_START: i32 = 126;
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const LOOK_AGAIN: Duration = Duration::from_millis(50);

/// In the run directory: the lines that the service finds at the start of `/etc/hosts`.
pub(super) const HOSTS: &str = "peers/hosts";
/// When the machine runs out of memory, the kernel kills a service before `hearthd` or etcd.
const OOM_SCORE_ADJUSTMENT: &str = "500";

static IS_AVAILABLE: AtomicBool = AtomicBool::new(false);

/// One line of JSON each. Both ends are the same program, so there is no version.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Start(Box<Plan>, Files),
    /// Changes the files, and sends the reload signal.
    Update(Update),
    Stop,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    /// The program has started, or has been signalled a new revision.
    Confirmed,
    Probed(Result<(), String>),
    /// The program has ended with this code. Other processes may be left.
    Ended(i32),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Update {
    pub changed: Files,
    pub removed: Vec<String>,
    /// Whether the daemon is to hear when the signal has been sent, and judge the program's health from then.
    pub is_new_revision: bool,
}

/// By their paths in the run directory.
pub(crate) type Files = BTreeMap<String, Secret>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// More variables. A change of these is no reason to start again.
    pub facts: BTreeMap<String, String>,
    pub user: Option<Account>,
    pub may_be_root: bool,
    #[serde(default)]
    pub unprivileged: bool,
    pub state_dir: PathBuf,
    pub data_dir: PathBuf,
    pub run_dir: PathBuf,
    pub reload_signal: Option<ReloadSignal>,
    /// How long its start may take. A change of this is no reason to start again either.
    pub healthy_after: Duration,
    pub stop_timeout: Duration,
    pub probe: Option<Probe>,
    /// Whether the files have [`HOSTS`].
    pub has_hosts: bool,
    /// The unpacked artifact, and where the service sees it.
    pub artifact: Option<(PathBuf, PathBuf)>,
    /// The unpacked image, and a directory for what the container writes.
    pub image: Option<(PathBuf, PathBuf)>,
    /// The `cgroup.procs` of each of the service's control groups.
    pub cgroups: Vec<PathBuf>,
}

/// A node runs each service under a copy of its own program. So a program whose nodes are to run services
/// calls this first in `main`, before there is any thread; in such a copy it does not return.
pub fn enable_services() {
    if std::env::args_os().next().is_none_or(|name| name != NAME) {
        return IS_AVAILABLE.store(true, Ordering::Relaxed);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(keep()));
    std::process::exit(outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        CANNOT_START
    }))
}

pub(crate) fn command(service: &str) -> anyhow::Result<Command> {
    ensure!(
        IS_AVAILABLE.load(Ordering::Relaxed),
        "this node's program runs no services, because it does not call hearth_node::enable_services"
    );
    // This is the running program even after an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(NAME).arg(service).env_clear().current_dir("/");
    Ok(command)
}

/// Returns the code to exit with.
async fn keep() -> anyhow::Result<i32> {
    // Killed along with the daemon, it would leave the service's children behind.
    rustix::process::set_parent_process_death_signal(None)?;
    // hearthd's allocator turns them off to stay small, and a service would inherit that.
    let _ = rustix::thread::disable_transparent_huge_pages(false);
    rustix::thread::set_name(c"hearth-keeper")?;
    let input = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    input.set_nonblocking(true)?;
    let (input, mut events) = UnixStream::from_std(input)?.into_split();
    let mut orders = BufReader::new(input).lines();
    let Some(Order::Start(plan, files)) = next(&mut orders).await else {
        bail!("only hearthd starts a shim");
    };
    let _ = std::fs::write("/proc/self/oom_score_adj", OOM_SCORE_ADJUSTMENT);
    // The kernel judges a write to these by who has opened them.
    let cgroups = plan.cgroups.iter().map(|path| std::fs::File::options().write(true).open(path));
    let cgroups = cgroups.collect::<Result<_, _>>().context("cannot open its control group")?;
    let image = plan
        .image
        .as_ref()
        .map(|(dir, _)| hearth_artifact::container::Config::read(dir))
        .transpose()?;
    let identity = match &image {
        _ if plan.unprivileged => Identity::unprivileged(image.is_some(), &plan.data_dir)?,
        Some(image) => Identity::in_image(plan.user.as_ref(), image)?,
        None => Identity::find(plan.user.as_ref())?,
    };
    ensure!(
        plan.may_be_root || !identity.is_root(),
        "this node runs no service as root; give the service another user, or start the node with --root-services true"
    );
    let view = View::enter(&plan, &identity)?;
    // The runtime needs root to make a container, and itself changes to the user.
    let container = image.map(|image| Container::prepare(&plan, image, &identity)).transpose()?;
    if container.is_none() {
        identity.assume()?;
    }
    identity.act(|| view.write(&files))?;
    drop(files);
    let command = |words: &[String], is_probe| match &container {
        Some(container) if is_probe => container.exec(words),
        Some(container) => Ok(container.run()),
        None => program(words, &plan, &identity),
    };

    let (mut exits, mut terminate) =
        (signal(SignalKind::child())?, signal(SignalKind::terminate())?);
    // The service shares this process group, and may signal the whole of it.
    for kind in [
        SignalKind::hangup,
        SignalKind::interrupt,
        SignalKind::quit,
        SignalKind::user_defined1,
        SignalKind::user_defined2,
    ] {
        drop(signal(kind())?);
    }
    let mut processes = ProcessTree::start(command(&plan.command, false)?, cgroups)?;
    if let Some(container) = &container {
        processes.stands_for(container.pid_file(), container.stop_signal());
    }
    tell(&mut events, &Event::Confirmed).await;
    let (mut prober, mut has_told_end) = (Prober::new(plan.probe.clone()), false);
    // When whatever is left is killed. It is set once the service is to stop, or has ended.
    let (mut deadline, mut is_connected) = (None::<Instant>, true);
    let stopping = |deadline: Option<_>| deadline.or(Some(Instant::now() + plan.stop_timeout));
    let (mut reload, mut revisions_to_confirm) = (None, 0);
    while processes.reap() {
        reload.take_if(|signal| processes.reload(*signal, plan.healthy_after));
        if processes.has_ended() {
            deadline = stopping(deadline);
            if !std::mem::replace(&mut has_told_end, true) {
                tell(&mut events, &Event::Ended(processes.exit_code())).await;
            }
        } else if reload.is_none() {
            for _ in 0..std::mem::take(&mut revisions_to_confirm) {
                tell(&mut events, &Event::Confirmed).await;
                prober = Prober::new(plan.probe.clone());
            }
        }
        let is_late = deadline.is_some_and(|deadline| deadline <= Instant::now());
        if deadline.is_some() {
            processes.end(if is_late { Signal::KILL } else { Signal::TERM });
        }
        deadline = tokio::select! {
            _ = exits.recv() => deadline,
            // No signal says that an orphan has been adopted, or that a program is ready.
            () = sleep(LOOK_AGAIN), if deadline.is_some() || reload.is_some() => deadline,
            _ = terminate.recv() => stopping(deadline),
            answer = prober.next(|words| processes.start_probe(command(words, true)?)), if deadline.is_none() => {
                tell(&mut events, &Event::Probed(answer)).await;
                deadline
            }
            order = next(&mut orders), if is_connected => match order {
                Some(Order::Update(update)) => match identity.act(|| view.update(&update)) {
                    Ok(()) => {
                        revisions_to_confirm += usize::from(update.is_new_revision);
                        reload = plan.reload_signal;
                        deadline
                    }
                    Err(error) => {
                        say(format_args!("{error:#}"));
                        stopping(deadline)
                    }
                },
                Some(_) => stopping(deadline),
                None => {
                    is_connected = false;
                    Some(Instant::now())
                }
            },
        };
    }
    if !has_told_end {
        tell(&mut events, &Event::Ended(processes.exit_code())).await;
    }
    processes.tell_signal();
    Ok(processes.exit_code())
}

/// A daemon that does not listen must not keep the shim from stopping the service.
async fn tell(events: &mut OwnedWriteHalf, event: &Event) {
    let line = format!("{}\n", serde_json::json!(event));
    let _ = tokio::time::timeout(Duration::from_secs(1), events.write_all(line.as_bytes())).await;
}

async fn next(orders: &mut Lines<BufReader<OwnedReadHalf>>) -> Option<Order> {
    serde_json::from_str(&Zeroizing::new(orders.next_line().await.ok()??)).ok()
}

fn program(words: &[String], plan: &Plan, identity: &Identity) -> anyhow::Result<Command> {
    let (program, arguments) = words.split_first().context("there is no command")?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir(&plan.data_dir).stdin(Stdio::null());
    command.env("PATH", PATH).env("HOME", &plan.data_dir).env("USER", &identity.name);
    command.envs(&plan.environment).envs(&plan.facts);
    Ok(command)
}

/// Into the service's log. With the daemon gone, no one reads that.
fn say(words: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{words}");
}
