//! A service's processes. Only the shim's own children are signalled: their ids cannot be another's
//! until it has reaped them, and their children become its own when they end.

use std::collections::HashSet;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use hearth_model::service::ReloadSignal;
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
        let status = std::fs::read(format!("/proc/{}/status", self.head.0)).unwrap_or_default();
        let mask = |line: &str| {
            let digits = line.strip_prefix("SigCgt:")?;
            u64::from_str_radix(digits.trim(), 16).ok()
        };
        let bit = 1 << (signal.as_raw() - 1);
        String::from_utf8_lossy(&status).lines().filter_map(mask).any(|mask| mask & bit != 0)
    }
}

fn children() -> Vec<Pid> {
    let own = getpid().to_string();
    let child = |entry: std::io::Result<std::fs::DirEntry>| {
        let entry = entry.ok()?;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // The program's name comes before, and may hold anything.
        (String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)? == own)
            .then_some(pid)
    };
    std::fs::read_dir("/proc").into_iter().flatten().filter_map(child).collect()
}
