//! A service's processes. The shim signals only its own children, because their ids cannot be reused until the shim
//! has reaped them. When a child ends, the child's children become the shim's.

use std::collections::HashSet;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use hearth_model::service::ReloadSignal;
use procfs::process::{Process, all_processes};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process};

const LONGEST_START: Duration = Duration::from_secs(30);

pub(super) struct ProcessTree {
    /// The process that was started, and how it has ended.
    head: (Pid, Option<WaitStatus>),
    /// Those that have had their SIGTERM.
    warned: HashSet<Pid>,
    started: Instant,
}

impl ProcessTree {
    pub fn start(mut command: Command) -> anyhow::Result<Self> {
        rustix::process::set_child_subreaper(Some(getpid()))?;
        hearth_supervisor::die_with_parent(&mut command);
        hearth_supervisor::inherit_only_stdio(&mut command);
        let child = command.spawn();
        let child =
            child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self {
            head: (Pid::from_child(&child), None),
            warned: HashSet::new(),
            started: Instant::now(),
        })
    }

    /// Returns whether any process is left.
    pub fn reap(&mut self) -> bool {
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.head.0 => {
                    _ = self.head.1.get_or_insert(status)
                }
                Ok(Some(_)) | Err(Errno::INTR) => {}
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
                let _ = kill_process(pid, signal);
            }
        }
    }

    /// The head's, as a shell gives it.
    pub fn exit_code(&self) -> i32 {
        let Some(status) = self.head.1 else { return 1 };
        let Some(signal) = status.terminating_signal() else {
            return status.exit_status().unwrap_or(1);
        };
        super::say(format_args!("killed by signal {signal}"));
        128 + signal
    }

    /// Whether the head has a handler for a signal.
    fn catches(&self, signal: Signal) -> bool {
        let stat = Process::new(self.head.0.as_raw_pid()).and_then(|head| head.stat());
        stat.is_ok_and(|stat| stat.sigcatch & 1 << (signal.as_raw() - 1) != 0)
    }
}

fn children() -> Vec<Pid> {
    let all = all_processes().into_iter().flatten().filter_map(|one| one.ok()?.stat().ok());
    let own = all.filter(|stat| stat.ppid == getpid().as_raw_pid());
    own.filter_map(|stat| Pid::from_raw(stat.pid)).collect()
}
