//! The shim: the process between the daemon and one service.
//!
//! The shim is this program, started again. It sets up the service's view of the machine and the service's user. It
//! then adopts the service's orphans, so that no orphan outlives the service.
//!
//! The shim's standard input is a socket that brings [`Order`]s. The socket closes however the daemon ends, and the
//! shim then kills the service. In the other direction, the shim sends a byte when the program has started, and a
//! byte for each new revision that it has signalled. It closes that direction when the program has ended.

mod identity;
mod ownership;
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
use hearth_model::service::{Account, ReloadSignal, Secret};
use identity::Identity;
use process_tree::ProcessTree;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};
use view::View;
use zeroize::Zeroizing;

const NAME: &str = "hearth-keeper";
/// As a shell exits when it cannot run a command.
const CANNOT_START: i32 = 126;
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const LOOK_AGAIN: Duration = Duration::from_millis(50);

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
    pub state_dir: PathBuf,
    pub data_dir: PathBuf,
    pub run_dir: PathBuf,
    pub reload_signal: Option<ReloadSignal>,
    /// How long its start may take. A change of this is no reason to start again either.
    pub healthy_after: Duration,
    pub stop_timeout: Duration,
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
    let (input, mut confirmations) = UnixStream::from_std(input)?.into_split();
    let mut orders = BufReader::new(input).lines();
    let Some(Order::Start(plan, files)) = next(&mut orders).await else {
        bail!("only hearthd starts a shim");
    };
    let identity = Identity::find(plan.user.as_ref())?;
    ensure!(
        plan.may_be_root || !identity.is_root(),
        "this node runs no service as root; give the service another user, or start the node with --root-services true"
    );
    let view = View::enter(&plan, &identity)?;
    identity.assume()?;
    view.write(&files)?;
    drop(files);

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
    let mut processes = ProcessTree::start(program(&plan, &identity)?)?;
    let _ = confirmations.write_u8(1).await;
    // When whatever is left is killed. It is set once the service is to stop, or has ended.
    let (mut deadline, mut is_connected) = (None::<Instant>, true);
    let stopping = |deadline: Option<_>| deadline.or(Some(Instant::now() + plan.stop_timeout));
    let (mut reload, mut revisions_to_confirm) = (None, 0);
    while processes.reap() {
        reload.take_if(|signal| processes.reload(*signal, plan.healthy_after));
        if processes.has_ended() {
            deadline = stopping(deadline);
            let _ = confirmations.shutdown().await;
        } else if reload.is_none() {
            let _ =
                confirmations.write_all(&vec![1; std::mem::take(&mut revisions_to_confirm)]).await;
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
            order = next(&mut orders), if is_connected => match order {
                Some(Order::Update(update)) => match view.update(&update) {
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
    Ok(processes.exit_code())
}

async fn next(orders: &mut Lines<BufReader<OwnedReadHalf>>) -> Option<Order> {
    serde_json::from_str(&Zeroizing::new(orders.next_line().await.ok()??)).ok()
}

fn program(plan: &Plan, identity: &Identity) -> anyhow::Result<Command> {
    let (program, arguments) = plan.command.split_first().context("there is no command")?;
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
