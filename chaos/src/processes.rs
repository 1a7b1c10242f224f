//! The processes of one machine, as `/proc` shows them.
//!
//! The process that the campaign starts leads a session, and all that it starts stay in that session. It is not
//! always the daemon: once an update has been tried, it is the launcher, and the daemon is its child.

use std::ffi::OsStr;
use std::time::{Duration, Instant};

use anyhow::ensure;
use hearth_launcher::Machine;
use procfs::process::{Process, Task, all_processes};
use rustix::process::{Pid, Signal, kill_process};

use crate::pause;

/// A launcher gives this variable to the daemon that it waits for.
const IS_CHILD: &str = "HEARTH_LAUNCHER_WAITS";

pub struct Session {
    /// `None` if the machine was off.
    leader: Option<Pid>,
}

impl Session {
    pub fn of(machine: &Machine) -> Self {
        Self { leader: machine.daemon().pid() }
    }

    /// The `hearthd` that runs the node.
    pub fn daemon(&self) -> Option<Pid> {
        let leader = self.leader?;
        let is_child = |process: &Process| {
            process.stat().is_ok_and(|stat| stat.ppid == leader.as_raw_pid())
                && process.environ().is_ok_and(|all| all.contains_key(OsStr::new(IS_CHILD)))
        };
        self.find(is_child).or(Some(leader))
    }

    pub fn etcd(&self) -> Option<Pid> {
        self.find(|process| {
            process.cmdline().is_ok_and(|words| words.iter().any(|word| word == "--data-dir"))
        })
    }

    /// Does some work while every process stands still.
    pub fn while_paused(&self, work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        let mut paused = Vec::new();
        let outcome = self.pause_all(&mut paused).and_then(|()| work());
        paused.into_iter().for_each(|pid| _ = kill_process(pid, Signal::CONT));
        outcome
    }

    /// Waits for the processes that follow the leader's end. Until then they may hold the disk.
    pub fn wait_for_end(&self) -> anyhow::Result<()> {
        self.pids().into_iter().try_for_each(|pid| wait_for_state(pid, "ZX"))
    }

    /// A process may start another until it stands still, so this looks again until it finds no new one.
    fn pause_all(&self, paused: &mut Vec<Pid>) -> anyhow::Result<()> {
        let mut due: Vec<_> = self.leader.into_iter().collect();
        while !due.is_empty() {
            for pid in due {
                paused.push(pid);
                // It may have ended meanwhile.
                let _ = kill_process(pid, Signal::STOP);
                wait_for_state(pid, "TZX")?;
            }
            due = self.pids();
            due.retain(|pid| !paused.contains(pid));
        }
        Ok(())
    }

    fn find(&self, is_it: impl Fn(&Process) -> bool) -> Option<Pid> {
        let matches = |pid: &Pid| Process::new(pid.as_raw_pid()).is_ok_and(|one| is_it(&one));
        self.pids().into_iter().find(matches)
    }

    fn pids(&self) -> Vec<Pid> {
        let Some(leader) = self.leader else { return Vec::new() };
        let stats = all().filter_map(|process| process.stat().ok());
        let own = stats.filter(|stat| stat.session == leader.as_raw_pid());
        own.filter_map(|stat| Pid::from_raw(stat.pid)).collect()
    }
}

/// Those of every machine, and the campaign's own. Its PID namespace has no others.
pub fn all() -> impl Iterator<Item = Process> {
    all_processes().into_iter().flatten().flatten()
}

/// Waits until each thread of a process has gone, or is in one of these states of proc(5).
fn wait_for_state(pid: Pid, states: &str) -> anyhow::Result<()> {
    let is_there = |thread: Task| thread.stat().map_or(true, |stat| states.contains(stat.state));
    let tasks = || Process::new(pid.as_raw_pid()).and_then(|process| process.tasks());
    let threads = || tasks().into_iter().flatten().flatten();
    let start = Instant::now();
    while !threads().all(is_there) {
        ensure!(start.elapsed() < Duration::from_mins(1), "process {pid} does not stop");
        pause(2);
    }
    Ok(())
}
