//! The slowest write of a sole member whose services write output as fast as they can.

use std::time::{Duration, Instant};

use hearth_launcher::Stop;

use crate::cluster::{Cluster, boot_unprivileged};
use crate::report::Report;
use crate::{Bench, millis};

/// Short lines, one line that never ends, and bytes that are not text.
const FLOODS: [&str; 4] = ["yes", "yes >&2", "cat /dev/zero", "cat /dev/urandom"];
/// Several of the periods in which the log has an allowance.
const SPAN: Duration = Duration::from_secs(5);

pub async fn measure(bench: &Bench, report: &mut Report) -> anyhow::Result<()> {
    let (cluster, _) = Cluster::found(bench).await?;
    cluster.machines[0].daemon().stop(Stop::AtOnce)?;
    boot_unprivileged(&cluster.machines[0]).await?;
    report.add("quiet_write_ms", millis(slowest_write(&cluster)?));
    for (number, flood) in FLOODS.iter().enumerate() {
        let file = format!(
            "name = 'flood-{number}'\nselector = ''\nhealthy_after = '0s'\n\
             command = ['sh', '-c', 'exec {flood}']"
        );
        std::fs::write(cluster.owner.file("flood.toml"), file)?;
        cluster.owner.text("service apply flood.toml --wait --timeout 5m")?;
    }
    report.add("flooded_write_ms", millis(slowest_write(&cluster)?));
    Ok(())
}

fn slowest_write(cluster: &Cluster) -> anyhow::Result<Duration> {
    let (first, mut slowest) = (Instant::now(), Duration::ZERO);
    while first.elapsed() < SPAN {
        let start = Instant::now();
        cluster.owner.text(&format!("node label node-1 at={}", first.elapsed().as_micros()))?;
        slowest = slowest.max(start.elapsed());
    }
    Ok(slowest)
}
