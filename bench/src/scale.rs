//! Five members, and more simulated workers than one process may open files for.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use hearth_launcher::Stop;
use hearth_terminal::note;

use crate::cluster::{Cluster, boot};
use crate::machines::Machines;
use crate::report::Report;
use crate::usage::{self, Process};
use crate::{Bench, HUGE_PAGES, PATIENCE, millis, services};

const MEMBERS: usize = 5;
/// A simulated worker with a service has three files open.
const SIMULATORS: usize = 10;
/// The workers have spread when no member has more than this many times its share.
const EVEN: f64 = 1.1;
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

pub async fn measure(bench: &Bench, report: &mut Report) -> anyhow::Result<()> {
    let (mut cluster, _) = Cluster::found(bench).await?;
    for _ in 1..MEMBERS {
        boot(&cluster.add_machine("join.toml")?, &[]).await?;
    }
    cluster.owner.text("node role add consensus node-2 node-3 node-4 node-5")?;
    cluster.owner.text("cluster wait --voters 5 --timeout 2m")?;
    cluster.owner.text("node label -l !member member=yes")?;
    cluster
        .owner
        .text(&format!("link limit all -l !member --heartbeat {}", bench.scale_heartbeat))?;
    cluster.owner.text("token create --auto-approve --label till=yes --out tills.toml")?;
    cluster.owner.text("token create --auto-approve --out others.toml")?;
    let cluster = &cluster;
    let with_tills = SIMULATORS * usize::from(bench.scale_rollout) / 10;
    let file =
        |index| cluster.owner.file(if index < with_tills { "tills.toml" } else { "others.toml" });
    let mut simulators = (0..SIMULATORS)
        .map(|index| Simulator::start(&file(index)))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let each = usize::from(bench.nodes) * MEMBERS / SIMULATORS;
    let nodes = each * SIMULATORS;
    // A run is long, so one that fails still shows how far it got.
    let mut add = |name, value: f64| {
        note(format_args!("{name}: {value:.1}"));
        report.add(name, value);
    };

    let start = Instant::now();
    let step = bench.batch().div_ceil(SIMULATORS);
    for registered in (0..each).step_by(step) {
        tell(&mut simulators, &format!("add {}", step.min(each - registered)))?;
    }
    wait_healthy(cluster, nodes + MEMBERS).await?;
    add("scale_registrations_per_s", nodes as f64 / start.elapsed().as_secs_f64());
    wait_spread(cluster, nodes).await?;
    add("scale_largest_share", largest_share(cluster, nodes)?);

    tell(&mut simulators, "off")?;
    wait_healthy(cluster, MEMBERS).await?;
    cluster.owner.text("cluster configure --set certificate_lifetime=25h")?;
    let start = Instant::now();
    tell(&mut simulators, "add 0")?;
    wait_healthy(cluster, nodes + MEMBERS).await?;
    add("scale_storm_s", start.elapsed().as_secs_f64());

    bench.settle().await;
    let processes = cluster.first_member()?;
    let [curator_percent, _] = usage::cpu_percent(processes, bench.idle / 3).await?;
    add("scale_curator_idle_percent", curator_percent);
    add("scale_curator_mib", processes[0].resident_mib()?);
    add("scale_etcd_mib", processes[1].resident_mib()?);
    let start = Instant::now();
    cluster.owner.text("node list --timeout 2m")?;
    add("scale_node_list_ms", millis(start.elapsed()));
    add("scale_rollout_s", services::roll_out(cluster, "till", each * with_tills, 1)?);

    let (lost, start) = (&cluster.machines[MEMBERS - 1], Instant::now());
    Process::etcd_of(lost)?.kill()?;
    lost.daemon().stop(Stop::AtOnce)?;
    // Until its lease has ended, its workers still count as healthy.
    wait(|| {
        Ok(healthy(cluster)? == nodes + MEMBERS - 1
            && connections(cluster)?.iter().sum::<usize>() >= nodes)
    })
    .await?;
    add("scale_member_loss_s", start.elapsed().as_secs_f64());
    Ok(())
}

fn healthy(cluster: &Cluster) -> anyhow::Result<usize> {
    Ok(cluster.owner.json("cluster status")?["healthy_nodes"].as_u64().context("no count")?
        as usize)
}

async fn wait_healthy(cluster: &Cluster, count: usize) -> anyhow::Result<()> {
    wait(|| Ok(healthy(cluster)? == count))
        .await
        .with_context(|| format!("{count} nodes are not healthy"))
}

async fn wait_spread(cluster: &Cluster, nodes: usize) -> anyhow::Result<()> {
    // Chance alone makes a small fleet's shares uneven.
    let most = EVEN + 10.0 / (nodes as f64).sqrt();
    wait(|| Ok(largest_share(cluster, nodes)? < most)).await.context("the workers have not spread")
}

/// It looks seldom, since each look is a pass over the fleet.
async fn wait(holds: impl Fn() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    let start = Instant::now();
    loop {
        let look = Instant::now();
        match holds() {
            Ok(true) => return Ok(()),
            outcome => ensure!(start.elapsed() < PATIENCE, "gave up waiting: {outcome:?}"),
        }
        tokio::time::sleep(LOOK_INTERVAL.max(2 * look.elapsed())).await;
    }
}

/// The connections of the busiest member, over an even share.
fn largest_share(cluster: &Cluster, nodes: usize) -> anyhow::Result<f64> {
    Ok(connections(cluster)?.into_iter().max().unwrap_or(0) as f64 * MEMBERS as f64 / nodes as f64)
}

/// Those that each member has accepted, and still has.
fn connections(cluster: &Cluster) -> anyhow::Result<Vec<usize>> {
    let open = procfs::net::tcp()?;
    let at = |address| {
        open.iter()
            .filter(|one| {
                one.local_address == address && one.state == procfs::net::TcpState::Established
            })
            .count()
    };
    Ok(cluster.machines.iter().map(|member| at(member.address())).collect())
}

/// This program again, running [`simulate`].
struct Simulator(Child);

impl Simulator {
    fn start(node_file: &Path) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--simulate").arg(node_file).stdin(Stdio::piped()).stdout(Stdio::piped());
        // They would add to the memory, which is what limits the fleet here.
        Ok(Self(command.env_remove(HUGE_PAGES).spawn()?))
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}

/// Gives each the same order, and waits until all have carried it out.
fn tell(simulators: &mut [Simulator], order: &str) -> anyhow::Result<()> {
    for Simulator(child) in simulators.iter_mut() {
        writeln!(child.stdin.as_mut().context("no input")?, "{order}")?;
    }
    for Simulator(child) in simulators {
        let answer = BufReader::new(child.stdout.as_mut().context("no output")?).lines().next();
        answer.with_context(|| format!("a simulator has failed at `{order}`"))??;
    }
    Ok(())
}

/// Answers each line of its input with one: `add N` adds so many machines and boots all that are off, and `off` stops all.
pub async fn simulate(node_file: &Path) -> anyhow::Result<()> {
    let (file, mut machines) = (std::fs::read(node_file)?, Machines::default());
    let prefix = format!("simulated-{}", std::process::id());
    for order in std::io::stdin().lines() {
        match order?.strip_prefix("add ") {
            Some(count) => {
                machines.add(count.parse()?, &prefix, &file).await?;
                machines.boot().await?;
            }
            None => machines.power_off().await?,
        }
        hearth_terminal::print("done");
    }
    Ok(())
}
