//! Transfers of artifacts: their rate and memory, and what a site takes from its uplink.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use hearth_launcher::Machine;

use crate::cluster::{Cluster, boot};
use crate::report::Report;
use crate::uplink::Uplink;
use crate::usage::Process;
use crate::{Bench, floors, until};

const INPUT: &str = "input";
/// With this start, a file passes for `hearthd`, and its update does not halt.
const SCRIPT: &[u8] = b"#!/bin/sh\nexec echo hearthd 9\n";
const SITE_NODES: usize = 10;
const SITE_MIB: u32 = 64;

pub async fn measure(bench: &Bench, report: &mut Report) -> anyhow::Result<()> {
    let mut peaks = [0.0; 3];
    for (index, mib) in bench.artifact_mib.iter().enumerate() {
        let (cluster, nodes) = prepare(bench, 1, *mib).await?;
        let daemons = [cluster.first_member()?[0], Process::of(&nodes[0].daemon())?];
        let before = [daemons[0].reset_peak()?, daemons[1].reset_peak()?];
        let ctl = push(&cluster).await?;
        let time = fetch(&cluster, &nodes).await?;
        let extra = [ctl, daemons[0].peak_mib()? - before[0], daemons[1].peak_mib()? - before[1]];
        peaks = std::array::from_fn(|at| extra[at].max(peaks[at]));
        if index == 0 {
            let (from, to) = (cluster.owner.file(INPUT), cluster.owner.file("copy"));
            let floor = floors::copy_over_tls(&from, &to).await?;
            report.add("artifact_mib_per_s", f64::from(*mib) / time.as_secs_f64());
            report.add("floor_copy_mib_per_s", f64::from(*mib) / floor.as_secs_f64());
        }
    }
    let names = ["transfer_ctl_mib", "transfer_member_mib", "transfer_node_mib"];
    names.into_iter().zip(peaks).for_each(|(name, peak)| report.add(name, peak));
    report.add("transfer_mib", peaks.into_iter().fold(0.0, f64::max));

    let mib = bench.artifact_mib.iter().fold(SITE_MIB, |least, mib| least.min(*mib));
    let (cluster, nodes) = prepare(bench, SITE_NODES, mib).await?;
    push(&cluster).await?;
    let uplink = Uplink::count(cluster.machines[0].address())?;
    fetch(&cluster, &nodes).await?;
    report.add("site_copies", uplink.bytes()? / f64::from(mib) / f64::from(1 << 20));
    Ok(())
}

/// A member, the nodes of one site, and a program of random bytes.
async fn prepare(bench: &Bench, count: usize, mib: u32) -> anyhow::Result<(Cluster, Vec<Machine>)> {
    let (mut cluster, _) = Cluster::found(bench).await?;
    let mut nodes = Vec::new();
    for _ in 0..count {
        let node = cluster.add_machine("join.toml")?;
        boot(&node, &[]).await?;
        cluster.owner.text(&format!("node label {} topology.kubernetes.io/zone=a", node.name()))?;
        nodes.push(node);
    }
    let (mut file, mut block) = (File::create(cluster.owner.file(INPUT))?, vec![0; 1 << 20]);
    for _ in 0..mib {
        fastrand::fill(&mut block);
        file.write_all(&block)?;
    }
    file.write_all_at(SCRIPT, 0)?;
    file.sync_all()?;
    Ok((cluster, nodes))
}

/// Returns all the memory that `ctl` has used.
async fn push(cluster: &Cluster) -> anyhow::Result<f64> {
    let mut command = cluster.owner.command(&format!("artifact push bench {INPUT}"));
    let (mut ctl, mut peak) = (command.stdout(Stdio::null()).spawn()?, 0.0);
    let process = Process::of_child(&ctl);
    while ctl.try_wait()?.is_none() {
        peak = process.peak_mib().unwrap_or(peak);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    ensure!(ctl.wait()?.success(), "the push has failed");
    Ok(peak)
}

/// The time until each node has the artifact on disk. The update's window is closed, so none tries it.
async fn fetch(cluster: &Cluster, nodes: &[Machine]) -> anyhow::Result<Duration> {
    let listed = cluster.owner.json("artifact list")?;
    let name = listed[0]["digest"].as_str().and_then(|digest| digest.strip_prefix("sha256:"));
    let name = name.context("the artifact is not listed")?;
    let day = (jiff::Timestamp::now() + jiff::SignedDuration::from_hours(72)).strftime("%a");
    let mut update =
        cluster.owner.command("update start bench -l topology.kubernetes.io/zone=a --window");
    let start = Instant::now();
    let started = update.arg(format!("{day} 02:00-02:01 UTC")).output()?;
    ensure!(started.status.success(), "{}", String::from_utf8_lossy(&started.stderr));
    for node in nodes {
        let file = node.state_dir().join("data/artifacts").join(name);
        until("a node's fetch", async || Ok(file.metadata()?)).await?;
    }
    Ok(start.elapsed())
}
