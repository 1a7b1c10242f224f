//! The time of a rollout, and the memory that Hearth spends on each running service.

use std::time::Instant;

use hearth_launcher::Stop;

use crate::Bench;
use crate::cluster::{Cluster, boot_unprivileged};
use crate::fleet::Fleet;
use crate::report::Report;
use crate::usage::Process;

const SERVICES_IN_CLUSTER: usize = 1000;
const SERVICES_ON_NODE: usize = 200;

pub async fn measure(bench: &Bench, report: &mut Report) -> anyhow::Result<()> {
    let (mut fleet, nodes) = (Fleet::new(bench).await?, usize::from(bench.nodes) / 10);
    fleet.register(nodes).await?;
    fleet.cluster.owner.text("node label node-1 member=yes")?;
    let roll_out = |version| roll_out(&fleet.cluster, "!member", nodes, version);
    roll_out(1)?;
    report.add("service_rollout", roll_out(2)?);
    for number in 1..SERVICES_IN_CLUSTER {
        apply(
            &fleet.cluster,
            &format!("name = 's{number}'\nselector = 'site=s{number}'\ncommand = ['other']"),
            "",
        )?;
    }
    report.add("rollout_of_1000_services_s", roll_out(3)?);
    drop(fleet);

    let (cluster, _) = Cluster::found(bench).await?;
    let member = &cluster.machines[0];
    member.daemon().stop(Stop::AtOnce)?;
    boot_unprivileged(member).await?;
    bench.settle().await;
    let daemon = Process::of(&member.daemon())?;
    let before = daemon.proportional_mib_with_shims()?;
    for number in 0..SERVICES_ON_NODE {
        let file = format!(
            "name = 's{number}'\nselector = ''\nhealthy_after = '0s'\ncommand = ['sleep', '1d']"
        );
        apply(&cluster, &file, "")?;
    }
    crate::until("the services", async || {
        let listed = cluster.owner.text("service list")?;
        anyhow::ensure!(listed.matches(" running ").count() == SERVICES_ON_NODE, "{listed}");
        Ok(())
    })
    .await?;
    bench.settle().await;
    report.add(
        "service_mib",
        (daemon.proportional_mib_with_shims()? - before) / SERVICES_ON_NODE as f64,
    );
    Ok(())
}

/// The seconds that a service takes to reach the workers, in ten batches, or in batches of the largest size.
pub fn roll_out(
    cluster: &Cluster,
    selector: &str,
    nodes: usize,
    version: u32,
) -> anyhow::Result<f64> {
    let file = format!(
        "name = 'till'\nselector = '{selector}'\nbatch = {}\nhealthy_after = '0s'\ncommand = ['till-{version}']",
        nodes.div_ceil(10).min(1000)
    );
    let start = Instant::now();
    apply(cluster, &file, "--wait").map(|()| start.elapsed().as_secs_f64())
}

fn apply(cluster: &Cluster, file: &str, flags: &str) -> anyhow::Result<()> {
    std::fs::write(cluster.owner.file("service.toml"), file)?;
    cluster.owner.text(&format!("service apply service.toml --timeout 10m {flags}")).map(drop)
}
