//! The installed `hearthd` as the launcher of the program that an update has given the node.
//!
//! A committed program takes the launcher's place. A trial runs as its child, so that the launcher can end it and
//! fall back, with or without systemd.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hearth_model::{format_duration, one_line};
use hearth_node::{DueProgram, Programs};
use hearth_terminal::{Failure, warn};
use rustix::process::{Pid, Signal, kill_process};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

/// Programs of every release give each other these, so they never change. The first has the launcher's path.
const LAUNCHER: &str = "HEARTH_LAUNCHER";
const IS_CHILD: &str = "HEARTH_LAUNCHER_WAITS";
/// By this exit code, a child asks its launcher to start again.
const RESTART: u8 = 80;

const LOOK: Duration = Duration::from_secs(1);
const LAST_LINES: usize = 20;
const LONGEST_LINE: u64 = 16 << 10;

pub struct Launch {
    pub programs: Programs,
    installed: PathBuf,
}

impl Launch {
    /// Returns only in the program that is to run the node. It must be called before any thread is started.
    pub fn find(state_dir: &Path) -> Result<Self, Failure> {
        let launcher = std::env::var_os(LAUNCHER).map(PathBuf::from);
        let installed =
            launcher.clone().map_or_else(std::env::current_exe, Ok).map_err(Failure::failed)?;
        let launch = Self { programs: Programs::new(state_dir, &installed), installed };
        if launcher.is_none()
            && let Err(error) = launch.run_due()
        {
            warn(format_args!("running the installed hearthd, and no update: {error}"));
        }
        Ok(launch)
    }

    /// Starts the launcher again. The node must have stopped.
    pub fn restart(&self) -> Failure {
        if std::env::var_os(IS_CHILD).is_some() {
            crate::exit_at_once(RESTART.into());
        }
        let error = with_own_arguments(&self.installed).env_remove(LAUNCHER).exec();
        Failure::failed(format_args!("cannot start {} again: {error}", self.installed.display()))
    }

    fn run_due(&self) -> io::Result<()> {
        let command = |program: &Path| {
            let mut command = with_own_arguments(program);
            command.env(LAUNCHER, &self.installed);
            command
        };
        let (program, limit) = match self.programs.take_due().map_err(io::Error::other)? {
            DueProgram::Committed(program) => return Err(command(&program).exec()),
            DueProgram::Trial(program, limit) => (program, limit),
            _ => return Ok(()),
        };
        let lines = Arc::default();
        let ended = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(
            |runtime| runtime.block_on(self.supervise(command(&program), &program, limit, &lines)),
        );
        let how = match ended {
            Ok(End::Stopped(status)) => exit_as(status),
            Ok(End::Exited(status)) if status.code() == Some(RESTART.into()) => None,
            Ok(End::Exited(status)) if self.programs.is_committed(&program) => exit_as(status),
            Ok(End::Exited(status)) => {
                Some(format!("the new version ended in its trial, with {status}"))
            }
            Ok(End::Late) => Some(format!(
                "the new version hung, and was killed after {}",
                format_duration(limit)
            )),
            Err(error) => Some(format!("the new version could not be started: {error}")),
        };
        let lines =
            Vec::from(std::mem::take(&mut *lines.lock().unwrap_or_else(|lock| lock.into_inner())));
        if let Some(Err(error)) = how.map(|how| self.programs.note_outcome(&how, &lines)) {
            warn(error);
        }
        Err(io::Error::other(self.restart().to_string()))
    }

    /// Waits for the child to end, even after it has been committed.
    async fn supervise(
        &self,
        mut command: Command,
        program: &Path,
        limit: Duration,
        lines: &Arc<Mutex<VecDeque<String>>>,
    ) -> io::Result<End> {
        let [mut terminate, mut interrupt, mut exits] = [
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
            signal(SignalKind::child())?,
        ];
        // systemd listens only to the process that it has started.
        command.env(IS_CHILD, "1").env_remove("NOTIFY_SOCKET").stderr(Stdio::piped());
        hearth_supervisor::die_with_parent(&mut command);
        let (mut child, start) = (command.spawn()?, Instant::now());
        let relay = relay_stderr(&mut child, lines.clone());
        let (mut is_stopping, mut is_committed) = (false, false);
        let end = loop {
            if let Some(status) = child.try_wait()? {
                break if is_stopping { End::Stopped(status) } else { End::Exited(status) };
            }
            is_committed = is_committed || self.programs.is_committed(program);
            if !is_committed && !is_stopping && start.elapsed() > limit {
                child.kill().and_then(|()| child.wait())?;
                break End::Late;
            }
            let state = if is_committed { "running an update" } else { "trying an update" };
            let _ = sd_notify::notify(&[
                NotifyState::Ready,
                NotifyState::Watchdog,
                NotifyState::Status(state),
            ]);
            tokio::select! {
                () = sleep(LOOK) => continue,
                _ = exits.recv() => continue,
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            is_stopping = true;
            kill_process(Pid::from_child(&child), Signal::TERM)?;
        };
        // A process that the child has left behind may keep the pipe open.
        let _ = tokio::time::timeout(LOOK, relay).await;
        Ok(end)
    }
}

enum End {
    Exited(ExitStatus),
    /// After a signal to the launcher.
    Stopped(ExitStatus),
    Late,
}

fn with_own_arguments(program: &Path) -> Command {
    let (mut command, mut arguments) = (Command::new(program), std::env::args_os());
    command.arg0(arguments.next().unwrap_or(OsString::from("hearthd"))).args(arguments);
    command
}

fn exit_as(status: ExitStatus) -> ! {
    crate::exit_at_once(status.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(1).into())
}

/// Passes the child's log on, and keeps its last lines. The result resolves at the log's end.
fn relay_stderr(
    child: &mut Child,
    lines: Arc<Mutex<VecDeque<String>>>,
) -> tokio::sync::oneshot::Receiver<()> {
    let ((done, ended), stderr) = (tokio::sync::oneshot::channel(), child.stderr.take());
    std::thread::spawn(move || {
        let (_done, Some(mut stderr), mut line) = (done, stderr.map(BufReader::new), Vec::new())
        else {
            return;
        };
        while let Ok(1..) = stderr.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line) {
            let _ = io::stderr().write_all(&line);
            let text = one_line(String::from_utf8_lossy(&line).trim_end());
            line.clear();
            // These lines go to a file that is not encrypted, and a service's output may hold anything.
            if let Ok(mut lines) = lines.lock()
                && !text.contains(" root.roles.services.")
            {
                lines.push_back(text);
                if lines.len() > LAST_LINES {
                    lines.pop_front();
                }
            }
        }
    });
    ended
}
