//! What a process uses, as the kernel counts it.

use std::time::Duration;

use anyhow::Context as _;
use hearth_launcher::{Machine, Service};
use rustix::process::{Pid, Signal, kill_process};

#[derive(Clone, Copy)]
pub struct Process(Pid);

impl Process {
    pub fn of(service: &Service) -> anyhow::Result<Self> {
        service
            .pid()
            .map(Self)
            .with_context(|| format!("a program has ended: {}", service.last_line()))
    }

    pub fn etcd_of(member: &Machine) -> anyhow::Result<Self> {
        member.daemon().child().map(Self).with_context(|| format!("{} runs no etcd", member.name()))
    }

    pub fn own() -> Self {
        Self(rustix::process::getpid())
    }

    pub fn of_child(child: &std::process::Child) -> Self {
        Self(Pid::from_child(child))
    }

    /// Of all its threads, in user and kernel mode.
    pub fn cpu(self) -> anyhow::Result<Duration> {
        let clock =
            nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(self.0.as_raw_pid()))?;
        Ok(clock.now()?.into())
    }

    pub fn resident_mib(self) -> anyhow::Result<f64> {
        let status = procfs::process::Process::new(self.0.as_raw_pid())?.status()?;
        Ok(status.vmrss.context("a process has no memory")? as f64 / 1024.0)
    }

    /// The proportional set size of a daemon, and of its children that run the same program.
    pub fn proportional_mib_with_shims(self) -> anyhow::Result<f64> {
        let daemon = procfs::process::Process::new(self.0.as_raw_pid())?;
        let (program, mut bytes) = (daemon.exe()?, 0);
        for process in procfs::process::all_processes()?.flatten() {
            let is_child = process.stat().is_ok_and(|stat| stat.ppid == daemon.pid);
            if process.pid == daemon.pid || (is_child && process.exe()? == program) {
                let maps = process.smaps_rollup()?.memory_map_rollup;
                bytes += maps.iter().filter_map(|map| map.extension.map.get("Pss")).sum::<u64>();
            }
        }
        Ok(bytes as f64 / 1024.0 / 1024.0)
    }

    /// The most that was resident since its start, or since [`Self::reset_peak`].
    pub fn peak_mib(self) -> anyhow::Result<f64> {
        let status = procfs::process::Process::new(self.0.as_raw_pid())?.status()?;
        Ok(status.vmhwm.context("a process has no memory")? as f64 / 1024.0)
    }

    /// Returns what is resident now.
    pub fn reset_peak(self) -> anyhow::Result<f64> {
        std::fs::write(format!("/proc/{}/clear_refs", self.0.as_raw_pid()), "5")?;
        self.resident_mib()
    }

    pub fn kill(self) -> anyhow::Result<()> {
        Ok(kill_process(self.0, Signal::KILL)?)
    }
}

/// The share of one core that each process uses over a span, in percent.
pub async fn cpu_percent<const N: usize>(
    processes: [Process; N],
    span: Duration,
) -> anyhow::Result<[f64; N]> {
    let read = || processes.iter().map(|process| process.cpu()).collect::<anyhow::Result<Vec<_>>>();
    let before = read()?;
    tokio::time::sleep(span).await;
    let after = read()?;
    Ok(std::array::from_fn(|index| (after[index] - before[index]).div_duration_f64(span) * 100.0))
}

/// By all programs in this network namespace, so far.
pub fn connections_accepted() -> anyhow::Result<f64> {
    // procfs refuses this file unless it has UDP-Lite's counters, which newer kernels lack.
    let counters = std::fs::read_to_string("/proc/net/snmp")?;
    let mut tcp =
        counters.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    let found = tcp
        .next()
        .zip(tcp.next())
        .and_then(|(names, values)| names.zip(values).find(|(name, _)| *name == "PassiveOpens"));
    Ok(found.context("the kernel does not count connections")?.1.parse()?)
}
