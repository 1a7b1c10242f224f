//! One member, and simulated workers by the thousand.

use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::cluster::Cluster;
use crate::machines::Machines;
use crate::report::Report;
use crate::usage::{self, Process, cpu_percent};
use crate::{Bench, SHORT_REPEATS, floors, millis, until};

pub async fn measure(bench: &Bench, report: &mut Report) -> anyhow::Result<()> {
    let (nodes, batch) = (usize::from(bench.nodes), bench.batch());
    let handshakes = floors::handshakes_per_second(2 * nodes).await?;
    let transactions = floors::transactions_per_second(bench, 4 * batch).await?;
    report.add("floor_handshakes_per_s", handshakes);
    report.add("floor_transactions_per_s", transactions);
    report.add("floor_registrations_per_s", 1.0 / (2.0 / handshakes + 2.0 / transactions));
    let cost = Fleet::new(bench).await?.register(batch).await?;
    report.add("registrations_per_s", batch as f64 / cost.time.as_secs_f64());
    report.add("registration_member_cpu_ms", cost.member_cpu_ms);
    report.add("registration_node_cpu_ms", cost.node_cpu_ms);

    let mut fleet = Fleet::new(bench).await?;
    let [curator, etcd] = fleet.cluster.first_member()?;
    let (empty_mib, step) = (curator.resident_mib()?, nodes / 10);
    fleet.register(step).await?;
    report.add("small_registration_cpu_ms", fleet.register(step).await?.member_cpu_ms);
    while let missing @ 1.. = nodes - fleet.machines.count() {
        fleet.register(missing.min(batch)).await?;
    }

    fleet.power_off().await?;
    // With another lifetime, no node can be given the certificate that it had, as after a long cut.
    fleet.cluster.owner.text("cluster configure --set certificate_lifetime=25h")?;
    let before = usage::connections_accepted()?;
    let cost = fleet.boot().await?;
    report.add("storm_s", cost.time.as_secs_f64());
    report.add("storm_member_cpu_ms", cost.member_cpu_ms);
    report.add("storm_node_cpu_ms", cost.node_cpu_ms);
    report.add(
        "storm_connections_per_node",
        (usage::connections_accepted()? - before) / nodes as f64,
    );
    report.add("floor_storm_s", 2.0 * nodes as f64 / handshakes);

    bench.settle().await;
    let before = floors::raft_index(&fleet.cluster.machines[0]).await?;
    let [curator_percent, etcd_percent] = cpu_percent([curator, etcd], bench.idle).await?;
    let writes = floors::raft_index(&fleet.cluster.machines[0]).await? - before;
    report.add("idle_writes", writes as f64 * 60.0 / bench.idle.as_secs_f64());
    report.add("curator_idle_cpu_percent", curator_percent);
    report.add("etcd_idle_cpu_percent", etcd_percent);
    report.add("kib_per_node", (curator.resident_mib()? - empty_mib) * 1024.0 / nodes as f64);

    for _ in 0..SHORT_REPEATS {
        let start = Instant::now();
        let table = fleet.cluster.owner.text("node list")?;
        report.add("node_list_ms", millis(start.elapsed()));
        ensure!(
            table.matches(" healthy ").count() == nodes + 1,
            "not every node is listed as healthy"
        );
    }
    report.add("large_registration_cpu_ms", fleet.register(step).await?.member_cpu_ms);

    // It comes last, since a node that enrols afterwards also replaces its key. The fleet is a tenth larger by now.
    let start = Instant::now();
    let rotation = fleet.cluster.owner.json("ca rotate --wait --timeout 10m")?;
    report.add(
        "rotation_s",
        start.elapsed().as_secs_f64() * nodes as f64 / fleet.machines.count() as f64,
    );
    // A node that is passed over would make it quick.
    let is_left = |node: &serde_json::Value| node["state"] != "keeps-old-key";
    ensure!(
        rotation["nodes_behind"].as_array().is_some_and(|all| !all.iter().any(is_left)),
        "not every node has followed"
    );
    Ok(())
}

/// Of machines that boot at once.
pub struct Cost {
    /// Until the cluster had all as healthy.
    time: Duration,
    /// What the curator and etcd together spend on each.
    member_cpu_ms: f64,
    /// What each spends itself. A real node brings its own cores for that.
    node_cpu_ms: f64,
}

pub struct Fleet {
    machines: Machines,
    pub cluster: Cluster,
}

impl Fleet {
    pub async fn new(bench: &Bench) -> anyhow::Result<Self> {
        Ok(Self { machines: Machines::default(), cluster: Cluster::found(bench).await?.0 })
    }

    /// Boots so many blank machines at once.
    pub async fn register(&mut self, count: usize) -> anyhow::Result<Cost> {
        let file = std::fs::read(self.cluster.owner.file("join.toml"))?;
        self.machines.add(count, "simulated", &file).await?;
        self.boot().await
    }

    /// Boots the machines that are off.
    async fn boot(&mut self) -> anyhow::Result<Cost> {
        let [curator, etcd] = self.cluster.first_member()?;
        let cpu = || anyhow::Ok((curator.cpu()? + etcd.cpu()?, Process::own().cpu()?));
        let (before, start) = (cpu()?, Instant::now());
        let count = self.machines.boot().await? as f64;
        self.wait_healthy(self.machines.count()).await?;
        let (time, after) = (start.elapsed(), cpu()?);
        Ok(Cost {
            time,
            member_cpu_ms: millis(after.0 - before.0) / count,
            node_cpu_ms: millis(after.1 - before.1) / count,
        })
    }

    async fn power_off(&mut self) -> anyhow::Result<()> {
        self.machines.power_off().await?;
        self.wait_healthy(0).await
    }

    async fn wait_healthy(&self, workers: usize) -> anyhow::Result<()> {
        until("the nodes' health", async || {
            let healthy = &self.cluster.owner.json("cluster status")?["healthy_nodes"];
            ensure!(*healthy == workers + 1, "{healthy} are healthy, not {}", workers + 1);
            Ok(())
        })
        .await
    }
}
