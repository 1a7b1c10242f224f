//! How the cost of `ctl host apply` grows with the number of Hosts.

use hearth_pki::PrivateKey;

use crate::cluster::Cluster;
use crate::report::Report;
use crate::{Bench, millis};

pub async fn measure(bench: &Bench, report: &mut Report) -> anyhow::Result<()> {
    for (name, count) in [("few_hosts_cpu_ms", 1500), ("many_hosts_cpu_ms", 6000)] {
        let (cluster, _) = Cluster::found(bench).await?;
        let host = |number: u32| {
            format!(
                "[[host]]\nname = 'h-{number}'\npublic_key = '{}'\npod_cidrs = ['10.{}.{}.0/24']\n",
                PrivateKey::generate().public(),
                number / 256,
                number % 256
            )
        };
        std::fs::write(cluster.owner.file("hosts.toml"), (0..count).map(host).collect::<String>())?;
        let [daemon, _] = cluster.first_member()?;
        let before = daemon.cpu()?;
        cluster.owner.text("host apply hosts.toml --timeout 5m")?;
        report.add(name, millis(daemon.cpu()? - before));
    }
    Ok(())
}
