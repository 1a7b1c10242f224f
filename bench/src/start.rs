//! A new cluster and one real worker: how soon they are up, and what they use at rest.

use anyhow::ensure;
use hearth_launcher::Stop;

use crate::cluster::{Cluster, boot};
use crate::floors::BareEtcd;
use crate::report::Report;
use crate::usage::{Process, cpu_percent};
use crate::{Bench, SHORT_REPEATS, millis};

pub async fn measure(bench: &Bench, report: &mut Report) -> anyhow::Result<()> {
    for _ in 0..SHORT_REPEATS {
        report.add("bootstrap_ms", millis(Cluster::found(bench).await?.1));
        report.add("floor_bootstrap_ms", millis(BareEtcd::start(bench, 1).await?.1));
    }
    let (mut cluster, _) = Cluster::found(bench).await?;
    bench.settle().await;
    let [curator, etcd] = cluster.first_member()?;
    report.add("member_with_etcd_mib", curator.resident_mib()? + etcd.resident_mib()?);

    let kinds = [
        (&["--tpm", "none"][..], "plain_join_ms", "plain_join_curator_cpu_ms"),
        (&[], "attested_join_ms", "attested_join_curator_cpu_ms"),
    ];
    for (flags, time_name, cpu_name) in kinds {
        let worker = cluster.add_machine("join.toml")?;
        boot(&worker, flags).await?;
        for _ in 0..SHORT_REPEATS {
            worker.daemon().stop(Stop::Gently)?;
            let before = curator.cpu()?;
            report.add(time_name, millis(boot(&worker, flags).await?));
            report.add(cpu_name, millis(curator.cpu()? - before));
        }
        let node = cluster.owner.json(&format!("node describe {}", worker.name()))?;
        ensure!(
            node["attested"] == flags.is_empty(),
            "{time_name} is of another kind of join: {node}"
        );
    }

    let worker = Process::of(&cluster.machines[2].daemon())?;
    bench.settle().await;
    report.add("worker_idle_cpu_percent", cpu_percent([worker], bench.idle).await?[0]);
    report.add("worker_mib", worker.resident_mib()?);
    Ok(())
}
