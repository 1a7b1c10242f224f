//! What the update of an image takes from the network.
//!
//! The machine that fetches is a second member. It runs the same worker as an image does, and needs no emulator.

use anyhow::Context as _;
use hearth_launcher::sibling;

use crate::Bench;
use crate::cluster::{Cluster, boot};
use crate::report::Report;
use crate::uplink::Uplink;

/// As in an image.
const ZSTD_LEVEL: i32 = 9;

pub async fn measure(bench: &Bench, report: &mut Report) -> anyhow::Result<()> {
    let (mut cluster, _) = Cluster::found(bench).await?;
    boot(&cluster.add_machine("join.toml")?, &[]).await?;
    let (owner, first) = (&cluster.owner, cluster.machines[0].address());
    owner.text("node role add consensus node-2")?;
    owner.text("cluster wait --voters 2 --timeout 2m")?;

    let [kernel, modules] = [&bench.kernel, &bench.modules].map(Option::as_ref);
    let (kernel, modules) = kernel.zip(modules).context("images need --kernel and --modules")?;
    std::os::unix::fs::symlink(std::path::absolute(kernel)?, owner.file("kernel"))?;
    std::os::unix::fs::symlink(std::path::absolute(modules)?, owner.file("modules"))?;
    // Returns the bytes that reach the second member. A push ends when both members have the artifact.
    let ship = |name: &str, program: &[u8], flags: &str| {
        std::fs::write(owner.file("till"), program)?;
        let mut build = owner.command(&format!(
            "image build --kernel kernel --modules modules --program ./till --out {name}.img {flags}"
        ));
        let built = build.envs(std::env::var_os("PATH").map(|path| ("PATH", path))).output()?;
        anyhow::ensure!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
        let uplink = Uplink::count(first)?;
        owner.text(&format!("artifact push {name} {name}.img --endpoint {first}"))?;
        uplink.bytes()
    };

    // Two programs with nothing in common when compressed, which is the worst case.
    let (old, new) = (std::fs::read(sibling("hearth-chaos")?)?, std::fs::read(sibling("ctl")?)?);
    report.add("whole_system_bytes", ship("first", &old, "")?);
    report.add("changed_program_bytes", ship("program", &new, "")?);
    report.add("packed_program_bytes", zstd::bulk::compress(&new, ZSTD_LEVEL)?.len() as f64);
    report.add("update_bytes_small", ship("words", &new, "--cmdline quiet")?);
    Ok(())
}
