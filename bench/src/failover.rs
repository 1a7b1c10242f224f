//! The time from killing the leader of three until a write is acknowledged again.

use std::time::{Duration, Instant};

use anyhow::Context as _;
use hearth_launcher::Stop;

use crate::cluster::{Cluster, boot};
use crate::floors::BareEtcd;
use crate::report::Report;
use crate::usage::Process;
use crate::{Bench, SHORT_REPEATS, millis};

/// For a member that has come back to be in step with the others.
const REST: Duration = Duration::from_secs(1);

pub async fn measure(bench: &Bench, report: &mut Report) -> anyhow::Result<()> {
    let (mut bare, _) = BareEtcd::start(bench, 3).await?;
    for _ in 0..SHORT_REPEATS {
        tokio::time::sleep(REST).await;
        report.add("floor_failover_ms", millis(bare.fail_over().await?));
    }
    drop(bare);

    let (mut cluster, _) = Cluster::found(bench).await?;
    for _ in 0..2 {
        boot(&cluster.add_machine("join.toml")?, &[]).await?;
    }
    let owner = &cluster.owner;
    owner.text("node role add consensus node-2 node-3")?;
    for round in 0..SHORT_REPEATS {
        owner.text("cluster wait --voters 3 --timeout 2m")?;
        tokio::time::sleep(REST).await;
        let status = owner.json("cluster status")?;
        let mut members = status["members"].as_array().into_iter().flatten();
        let name =
            &members.find(|member| member["leader"] == true).context("there is no leader")?["name"];
        let leader = cluster
            .machines
            .iter()
            .find(|machine| name == machine.name())
            .context("no such leader")?;
        let etcd = Process::etcd_of(leader)?;
        owner.text(&format!("node label node-1 before={round}"))?;

        let start = Instant::now();
        etcd.kill()?;
        leader.daemon().stop(Stop::AtOnce)?;
        owner.text(&format!("node label node-1 after={round}"))?;
        report.add("failover_ms", millis(start.elapsed()));
        boot(leader, &[]).await?;
    }
    Ok(())
}
