//! Kubernetes with pods, by Hearth and by kubeadm. A kubelet needs real root, so `kubernetes.sh` measures this before
//! the benchmark enters its user namespace.

use std::process::{Command, Stdio};

use anyhow::{Context as _, ensure};
use hearth_terminal::note;

use crate::Bench;
use crate::report::Report;

/// Carries the samples into the namespace.
pub const SAMPLES: &str = "HEARTH_BENCH_PODS";
const NAMES: [&str; 6] = [
    "kubernetes_pod_ms",
    "peer_pod_ms",
    "kubernetes_join_ms",
    "peer_join_ms",
    "kubernetes_mib",
    "peer_node_mib",
];

/// Returns a line `NAME VALUE` for each sample.
pub fn measure(bench: &Bench) -> anyhow::Result<String> {
    if let Ok(samples) = std::env::var(SAMPLES) {
        return Ok(samples);
    }
    let programs = std::env::current_exe()?.with_file_name("");
    let dirs = bench.bundle.as_ref().zip(bench.kubernetes.as_ref());
    let (bundle, kubernetes) = dirs
        .context("the part `pods` needs --bundle and --kubernetes; or leave it out with --only")?;
    let mut samples = String::new();
    for round in 1..=bench.repeats {
        note(format_args!("Round {round} of {}: pods", bench.repeats));
        let (dir, mut script) = (
            bench.scratch()?,
            Command::new(if rustix::process::geteuid().is_root() { "env" } else { "sudo" }),
        );
        script
            .args(["sh", concat!(env!("CARGO_MANIFEST_DIR"), "/kubernetes.sh")])
            .arg(dir.path())
            .arg(&programs);
        script
            .args([std::path::absolute(bundle)?, std::path::absolute(kubernetes)?])
            .arg(bench.idle.as_secs().to_string());
        let output = script.stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "the measurement of pods has failed");
        samples += str::from_utf8(&output.stdout)?;
    }
    Ok(samples)
}

pub fn add(samples: &str, report: &mut Report) -> anyhow::Result<()> {
    for (name, value) in samples.lines().filter_map(|line| line.split_once(' ')) {
        report.add(
            NAMES
                .into_iter()
                .find(|known| *known == name)
                .context("a sample has an unknown name")?,
            value.parse()?,
        );
    }
    Ok(())
}
