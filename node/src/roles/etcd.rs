//! The etcd process.
//!
//! It listens only on Unix sockets in a private directory, and its URLs name members, not addresses.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, anyhow, ensure};
use hearth_supervisor::Process;
use tracing::Level;

use crate::disk::{Identity, Layout};

pub(super) const CLIENT_SOCKET: &str = "client:0";

/// A sole member spends most of its start waiting out one election timeout, and has no peer to lose.
const SOLE_TIMING: [&str; 2] = ["--heartbeat-interval=10", "--election-timeout=100"];

const INSTALL: &str = "install it (in Debian, etcd-server), or name it in HEARTH_ETCD";

pub(crate) fn lost_store(layout: &Layout) -> String {
    format!(
        "etcd's data in {} is missing, and a new cluster is never made in its place; put the data back",
        layout.etcd().display()
    )
}

pub(super) fn socket_dir(layout: &Layout) -> PathBuf {
    layout.run().join("etcd")
}

pub(super) fn find(named: Option<&Path>) -> anyhow::Result<PathBuf> {
    let is_program = |path: &Path| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    let name = named.unwrap_or(Path::new("etcd"));
    let found = if name.components().count() > 1 {
        Some(name.into())
            .filter(|path: &PathBuf| is_program(path))
            .ok_or_else(|| anyhow!("there is no etcd at {}", name.display()))
    } else {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let found =
            std::env::split_paths(&path).map(|dir| dir.join(name)).find(|path| is_program(path));
        found.ok_or_else(|| anyhow!("there is no {} on PATH", name.display()))
    };
    Ok(std::path::absolute(
        found.map_err(|error| anyhow!("{error}, and a consensus member needs it; {INSTALL}"))?,
    )?)
}

pub(super) fn process(program: &Path, layout: &Layout, identity: &Identity) -> Process {
    // Relative to the working directory: 3.4 takes no absolute path here.
    let (id, peer) = (identity.node_id, format!("unix://{}:0", identity.node_id));
    let mut command = Command::new(program);
    // An inherited HTTPS_PROXY breaks Unix URLs, and an ETCD_ variable clashes with its flag.
    command.env_clear().current_dir(socket_dir(layout));
    if cfg!(target_arch = "aarch64") {
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
    }
    command.arg("--data-dir").arg(layout.etcd()).args(SOLE_TIMING).args([
        &format!("--name={id}"),
        &format!("--listen-client-urls=unix://{CLIENT_SOCKET}"),
        &format!("--advertise-client-urls=unix://{CLIENT_SOCKET}"),
        &format!("--listen-peer-urls={peer}"),
        &format!("--initial-advertise-peer-urls={peer}"),
        &format!("--initial-cluster={id}={peer}"),
        &format!("--initial-cluster-token={}", identity.cluster_id),
        "--auto-compaction-retention=1h",
        "--enable-grpc-gateway=false",
        "--pre-vote",
        "--logger=zap",
        "--log-level=warn",
    ]);
    Process::new(command).parse_lines(parse_line)
}

/// Before 3.4.21 and 3.5.5, a sole member could confirm a write that a crash then lost.
pub(super) fn check_version(version: &str) -> anyhow::Result<()> {
    let numbers: Vec<u32> = version.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    let numbers = numbers
        .first_chunk::<3>()
        .with_context(|| format!("etcd gives its version as {version:?}"))?;
    ensure!(
        ([3, 4, 21]..[3, 5, 0]).contains(numbers) || *numbers >= [3, 5, 5],
        "etcd {version} can lose a confirmed write; install 3.4.21 or a later 3.4, or else 3.5.5 or later"
    );
    Ok(())
}

/// etcd's warnings are routine for the way that it runs here, so only its errors stand out.
fn parse_line(line: &str) -> (Level, String) {
    let Ok(serde_json::Value::Object(fields)) = serde_json::from_str(line) else {
        let is_crash = line.starts_with("panic")
            || line.starts_with("fatal")
            || line.starts_with("flag provided");
        return (if is_crash { Level::ERROR } else { Level::DEBUG }, line.into());
    };
    let field = |name| fields.get(name).and_then(|value| value.as_str());
    let message = field("msg").unwrap_or_default();
    let level = match field("level") {
        Some("debug" | "info" | "warn") => Level::DEBUG,
        _ => Level::ERROR,
    };
    (level, field("error").map_or(message.into(), |error| format!("{message}: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_versions_that_keep_confirmed_writes_pass() {
        for good in ["3.4.21", "3.4.23", "3.5.5", "3.5.16", "3.6.0-rc.1"] {
            assert!(check_version(good).is_ok(), "{good}");
        }
        for bad in ["3.3.27", "3.4.20", "3.5.0", "3.5.4", "unknown"] {
            assert!(check_version(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_fatal_line_keeps_its_cause() {
        let line =
            r#"{"level":"fatal","msg":"failed to create WAL","error":"no space left on device"}"#;
        assert_eq!(
            parse_line(line),
            (Level::ERROR, "failed to create WAL: no space left on device".into())
        );
    }
}
