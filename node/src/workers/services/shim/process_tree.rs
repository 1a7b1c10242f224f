//! A service's processes. The shim signals only its own children, because their ids cannot be reused until the shim
//! has reaped them. When a child ends, the child's children become the shim's.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use hearth_model::service::ReloadSignal;
use procfs::process::{Process, all_processes};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process};
use tokio::net::unix::pipe;
use tokio::sync::oneshot;

const LONGEST_START: Duration = Duration::from_secs(30);

pub(super) struct ProcessTree {
    /// The process that was started, and how it has ended.
    head: (Pid, Option<WaitStatus>),
    /// Those that have had their SIGTERM.
    warned: HashSet<Pid>,
    started: Instant,
    /// A new process joins the service's control groups through these.
    cgroups: Arc<[File]>,
    /// The probe's command, until it has been reaped.
    probe: Option<(Pid, oneshot::Sender<WaitStatus>)>,
    /// If the head is a container's runtime: the file with the program's id, and the signal that stops the program.
    container: Option<(PathBuf, Signal)>,
}

/// A probe's command that has been started.
pub(super) struct ProbeProcess {
    pub output: pipe::Receiver,
    pub exit: oneshot::Receiver<WaitStatus>,
}

impl ProcessTree {
    pub fn start(command: Command, cgroups: Arc<[File]>) -> anyhow::Result<Self> {
        rustix::process::set_child_subreaper(Some(getpid()))?;
        Ok(Self {
            head: (spawn(command, &cgroups)?, None),
            warned: HashSet::new(),
            started: Instant::now(),
            cgroups,
            probe: None,
            container: None,
        })
    }

    /// Says that the head is a container's runtime, which passes signals on to the program.
    pub fn stands_for(&mut self, pid_file: PathBuf, stop_signal: Signal) {
        self.container = Some((pid_file, stop_signal));
    }

    /// The last one is killed, if it has not ended.
    pub fn start_probe(&mut self, mut command: Command) -> anyhow::Result<ProbeProcess> {
        if let Some((late, _)) = self.probe.take() {
            let _ = rustix::process::kill_process_group(late, Signal::KILL);
        }
        let ((output, input), (sender, exit)) = (std::io::pipe()?, oneshot::channel());
        command.stdout(input.try_clone()?).stderr(input).process_group(0);
        self.probe = Some((spawn(command, &self.cgroups)?, sender));
        Ok(ProbeProcess { output: pipe::Receiver::from_owned_fd(output.into())?, exit })
    }

    /// Returns whether any process is left.
    pub fn reap(&mut self) -> bool {
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.head.0 => {
                    _ = self.head.1.get_or_insert(status)
                }
                Ok(Some((pid, status))) => {
                    if let Some((_, exit)) = self.probe.take_if(|(probe, _)| *probe == pid) {
                        let _ = exit.send(status);
                    }
                }
                Err(Errno::INTR) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    pub fn has_ended(&self) -> bool {
        self.head.1.is_some()
    }

    /// Returns false if it is too early: the signal ends a program that has yet to set its handler.
    pub fn reload(&self, signal: ReloadSignal, start: Duration) -> bool {
        let signal = match signal {
            _ if self.has_ended() => return true,
            ReloadSignal::Usr1 => Signal::USR1,
            ReloadSignal::Usr2 => Signal::USR2,
            _ => Signal::HUP,
        };
        let age = self.started.elapsed();
        // Some runtimes catch every signal from the first instant, so that alone shows nothing.
        let is_ready = age >= LONGEST_START || age >= start && self.catches(signal);
        if is_ready {
            let _ = kill_process(self.head.0, signal);
        }
        is_ready
    }

    /// While the head is there, it is left to stop the others.
    pub fn end(&mut self, signal: Signal) {
        for pid in if self.has_ended() { children() } else { vec![self.head.0] } {
            if signal == Signal::KILL || self.warned.insert(pid) {
                let own =
                    self.container.as_ref().filter(|_| signal != Signal::KILL && !self.has_ended());
                let _ = kill_process(pid, own.map_or(signal, |(_, own)| *own));
            }
        }
    }

    /// The head's, as a shell gives it.
    pub fn exit_code(&self) -> i32 {
        let code = |status: WaitStatus| {
            status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
        };
        self.head.1.and_then(code).unwrap_or(1)
    }

    /// Logs the signal that has killed the head, if one has.
    pub fn tell_signal(&self) {
        if let Some(signal) = self.head.1.and_then(WaitStatus::terminating_signal) {
            super::say(format_args!("killed by signal {signal}"));
        }
    }

    /// Whether the program has a handler for a signal.
    fn catches(&self, signal: Signal) -> bool {
        let inner = self
            .container
            .as_ref()
            .and_then(|(file, _)| std::fs::read_to_string(file).ok()?.parse().ok());
        let stat =
            Process::new(inner.unwrap_or(self.head.0.as_raw_pid())).and_then(|head| head.stat());
        stat.is_ok_and(|stat| stat.sigcatch & 1 << (signal.as_raw() - 1) != 0)
    }
}

/// The child joins the control groups before its program starts, so none of its own children can miss them.
#[expect(unsafe_code, reason = "it can be done only between fork and exec")]
fn spawn(mut command: Command, cgroups: &Arc<[File]>) -> anyhow::Result<Pid> {
    let cgroups = cgroups.clone();
    let join =
        move || cgroups.iter().try_for_each(|group| Ok(rustix::io::write(group, b"0").map(drop)?));
    // SAFETY: the closure makes system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(join) };
    hearth_supervisor::die_with_parent(&mut command);
    hearth_supervisor::inherit_only_stdio(&mut command);
    let child = command
        .spawn()
        .with_context(|| format!("cannot start {}", command.get_program().display()))?;
    Ok(Pid::from_child(&child))
}

fn children() -> Vec<Pid> {
    let all = all_processes().into_iter().flatten().filter_map(|one| one.ok()?.stat().ok());
    let own = all.filter(|stat| stat.ppid == getpid().as_raw_pid());
    own.filter_map(|stat| Pid::from_raw(stat.pid)).collect()
}
