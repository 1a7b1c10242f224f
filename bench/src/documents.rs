//! What `ctl apply` costs when nothing has changed.

use std::time::Instant;

use hearth_pki::PrivateKey;

use crate::cluster::Cluster;
use crate::report::Report;
use crate::{Bench, floors};

const DOCUMENTS: u32 = 5000;

pub async fn measure(bench: &Bench, report: &mut Report) -> anyhow::Result<()> {
    let (cluster, _) = Cluster::found(bench).await?;
    let dir = cluster.owner.file("repo");
    std::fs::create_dir(&dir)?;
    for number in 0..DOCUMENTS {
        let keys = match number % 10 {
            0 => "kind = 'service'\nselector = 'absent'\ncommand = ['true']\nsecrets.pin = '1234'"
                .into(),
            1 => "kind = 'registration'\nlabels.site = 'a'".into(),
            _ => format!(
                "kind = 'host'\npublic_key = '{}'\npod_cidrs = ['10.{}.{}.0/24']\nlabels.site = 'a'",
                PrivateKey::generate().public(),
                number / 256,
                number % 256
            ),
        };
        std::fs::write(
            dir.join(format!("{number}.toml")),
            format!("name = 'n-{number}'\n{keys}\n"),
        )?;
    }
    let apply = || {
        let start = Instant::now();
        cluster.owner.text("apply repo --prune --timeout 5m").map(|_| start.elapsed().as_secs_f64())
    };
    report.add("first_apply_5000", apply()?);
    bench.settle().await;
    let before = floors::raft_index(&cluster.machines[0]).await?;
    report.add("apply_5000", apply()?);
    report.add(
        "apply_5000_writes",
        (floors::raft_index(&cluster.machines[0]).await? - before) as f64,
    );
    Ok(())
}
