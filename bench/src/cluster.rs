//! A cluster of real `hearthd`, etcd and swtpm processes, gone when it is dropped.

use std::process::Command;
use std::time::{Duration, Instant};

use hearth_launcher::{Machine, Network, Owner, Stop, sibling};
use hearth_model::Phase;
use hearth_node::StatusStream;
use tempfile::TempDir;

use crate::usage::Process;
use crate::{Bench, HUGE_PAGES, PATIENCE, until};

pub struct Cluster {
    pub owner: Owner,
    pub machines: Vec<Machine>,
    network: Network,
    dir: TempDir,
}

impl Cluster {
    /// One member, and the time from its daemon's start until `ctl takeownership` had returned.
    pub async fn found(bench: &Bench) -> anyhow::Result<(Self, Duration)> {
        let dir = bench.scratch()?;
        let owner = Owner::new(&dir.path().join("owner"))?;
        let mut cluster = Self { owner, machines: Vec::new(), network: Network::claim()?, dir };
        cluster.owner.text("init --out first.toml")?;
        let first = cluster.add_machine("first.toml")?;
        let start = Instant::now();
        first.daemon().start(hearthd(&first)?)?;
        cluster.owner.text(&format!("takeownership --endpoint {}", first.address()))?;
        let time = start.elapsed();
        running(&first).await?;
        cluster.owner.text("token create --auto-approve --out join.toml")?;
        Ok((cluster, time))
    }

    /// A blank machine that is off, but for its TPM.
    pub fn add_machine(&mut self, node_file: &str) -> anyhow::Result<Machine> {
        let number = (self.machines.len() + 1).try_into()?;
        let machine = Machine::new(self.dir.path(), self.network.base(), number);
        self.machines.push(machine.clone());
        machine.start_tpm()?;
        machine.give_node_file(&std::fs::read(self.owner.file(node_file))?)?;
        Ok(machine)
    }

    /// The first member's `hearthd` and etcd.
    pub fn first_member(&self) -> anyhow::Result<[Process; 2]> {
        Ok([Process::of(&self.machines[0].daemon())?, Process::etcd_of(&self.machines[0])?])
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.machines.iter().for_each(|machine| drop(machine.stop(Stop::AtOnce)));
    }
}

/// Starts a machine's daemon, and returns the time until it was running.
pub async fn boot(machine: &Machine, flags: &[&str]) -> anyhow::Result<Duration> {
    let (mut run, start) = (hearthd(machine)?, Instant::now());
    run.args(flags);
    machine.daemon().start(run)?;
    running(machine).await?;
    Ok(start.elapsed())
}

/// Starts a machine's daemon as an ordinary user. This namespace has no user to give a service but its root, and
/// only a daemon that is not root runs services as itself.
pub async fn boot_unprivileged(machine: &Machine) -> anyhow::Result<()> {
    let (run, mut unshare) = (hearthd(machine)?, Command::new("unshare"));
    unshare
        .args(["--map-user=1000", "--map-group=1000"])
        .arg(run.get_program())
        .args(run.get_args());
    for (name, value) in run.get_envs() {
        match value {
            Some(value) => unshare.env(name, value),
            None => unshare.env_remove(name),
        };
    }
    machine.daemon().start(unshare)?;
    running(machine).await
}

fn hearthd(machine: &Machine) -> anyhow::Result<Command> {
    let mut run = machine.run_command(&sibling("hearthd")?);
    run.env_remove(HUGE_PAGES);
    Ok(run)
}

async fn running(machine: &Machine) -> anyhow::Result<()> {
    let mut statuses =
        until("hearthd", async || Ok(StatusStream::connect(&machine.state_dir()).await?)).await?;
    while tokio::time::timeout(PATIENCE, statuses.next()).await??.phase != Phase::Running {}
    Ok(())
}
