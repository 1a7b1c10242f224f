//! A service's processes. Only the keeper's own children are signalled: their ids cannot be another's
//! until it has reaped them, and their children become its own when they end.

use std::collections::HashSet;
use std::process::Command;

use anyhow::Context as _;
use hearth_model::service::ReloadSignal;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process};

pub(super) struct Family {
    /// The process that was started, and how it has ended.
    head: (Pid, Option<WaitStatus>),
    /// Those that have had their SIGTERM.
    warned: HashSet<Pid>,
}

impl Family {
    pub fn start(mut command: Command) -> anyhow::Result<Self> {
        rustix::process::set_child_subreaper(Some(getpid()))?;
        hearth_supervisor::die_with_parent(&mut command);
        let child = command.spawn();
        let child =
            child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self { head: (Pid::from_child(&child), None), warned: HashSet::new() })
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

    pub fn reload(&self, signal: Option<ReloadSignal>) {
        let signal = match signal.filter(|_| !self.has_ended()) {
            Some(ReloadSignal::Hup) => Signal::HUP,
            Some(ReloadSignal::Usr1) => Signal::USR1,
            Some(ReloadSignal::Usr2) => Signal::USR2,
            _ => return,
        };
        let _ = kill_process(self.head.0, signal);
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
