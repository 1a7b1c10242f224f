//! The programs of a bundle, and running one as a runnable.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use hearth_model::kubernetes::{BUNDLE_INFO, BundleInfo};
use hearth_model::one_line;
use hearth_supervisor::{Context, Process};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};
use tracing::Level;

use super::machine::run_file;
use super::order::Part;

const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
/// The link to the bundle that was linked last. The network's programs come from there.
const TOOLS: &str = "tools";
const DEADLINE: Duration = Duration::from_mins(1);

/// A link to an unpacked bundle. Its path stays the same through an upgrade, since containerd's shims outlast that.
#[derive(Clone)]
pub(super) struct Programs(PathBuf);

impl Programs {
    pub fn link(part: Part, bundle: &Path) -> anyhow::Result<Self> {
        let info = hearth_files::read(&bundle.join(BUNDLE_INFO))?.unwrap_or_default();
        let info: BundleInfo =
            serde_json::from_slice(&info).context("the artifact is not a bundle")?;
        info.check_format()?;
        let (theirs, own) = (&info.architecture, std::env::consts::ARCH);
        ensure!(theirs == own, "the bundle is for {theirs}, and this machine is {own}");
        let (own, new) = (Self(run_file(&format!("{}-bundle", part.name()))), run_file("new-link"));
        for link in [&own.0, &run_file(TOOLS)] {
            hearth_files::remove(&new)?;
            std::os::unix::fs::symlink(bundle, &new)
                .map_err(hearth_files::Error::at("create", &new))?;
            hearth_files::rename(&new, link)?;
        }
        Ok(own)
    }

    /// `None` if no part has been started in this boot.
    pub fn tools() -> Option<Self> {
        Some(run_file(TOOLS)).filter(|link| link.exists()).map(Self)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.path("bin").join(name));
        command.env_clear().current_dir("/").env("LD_LIBRARY_PATH", self.path("lib"));
        command.env("PATH", format!("{}:{SYSTEM_PATH}", self.path("bin").display()));
        // Pods that are not root must be able to read the files that are made for them.
        hearth_supervisor::use_usual_umask(&mut command);
        command
    }

    /// Runs a program that must succeed, and returns its output.
    pub async fn output(&self, name: &str, arguments: &[&str]) -> anyhow::Result<String> {
        self.output_within(DEADLINE, name, arguments).await
    }

    pub async fn output_within(
        &self,
        deadline: Duration,
        name: &str,
        arguments: &[&str],
    ) -> anyhow::Result<String> {
        let mut command = self.command(name);
        command.args(arguments);
        let output = Process::new(command)
            .output(&[], deadline)
            .await
            .with_context(|| format!("cannot run {name}"))?;
        ensure!(
            output.status.success(),
            "{name} failed: {}",
            one_line(String::from_utf8_lossy(&output.stderr).trim())
        );
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }
}

/// Runs a program until the runnable is stopped. The runnable is healthy once `ready` resolves.
pub(super) async fn supervise(
    command: Command,
    ready: impl Future<Output = ()>,
    context: &Context,
) -> anyhow::Result<()> {
    let name =
        Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    let announce = async {
        ready.await;
        context.healthy();
        std::future::pending().await
    };
    tokio::select! {
        ended = Process::new(command).named(name).parse_lines(parse_line).quiet().run(context) => ended,
        never = announce => never,
    }
}

/// Asks until the answer is yes: quickly at first, and less often as it goes on.
pub(super) async fn until<Answer: Future<Output = bool>>(ask: impl Fn() -> Answer) {
    let start = Instant::now();
    while !ask().await {
        pause(start).await;
    }
}

pub(super) async fn pause(since: Instant) {
    sleep((since.elapsed() / 30).clamp(Duration::from_millis(25), Duration::from_secs(2))).await;
}

pub(super) async fn listening(port: u16) {
    until(|| async move { TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_ok() }).await;
}

/// These programs log an error for much that is routine. Only what ends one is an error here.
fn parse_line(line: &str) -> (Level, String) {
    let klog = line
        .split_once("] ")
        .filter(|(head, _)| head.as_bytes().get(1).is_some_and(u8::is_ascii_digit));
    let text = klog.map_or(line, |(_, text)| text);
    let is_last = ["Error: ", "error: ", "panic: ", "containerd: ", "\"command failed\""]
        .iter()
        .any(|start| text.starts_with(start));
    let level = match klog.and(line.chars().next()) {
        _ if is_last => Level::ERROR,
        Some('F') => Level::ERROR,
        Some('E' | 'W') => Level::WARN,
        None if line.contains(" level=error ") || line.contains(" level=warning ") => Level::WARN,
        _ => Level::INFO,
    };
    (level, text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_ends_a_program_is_an_error() {
        for (line, level, text) in [
            ("I1231 07:00:00.1 12 a.go:1] \"Started\"", Level::INFO, "\"Started\""),
            ("E1231 07:00:00.1 12 a.go:1] \"Failed to watch\"", Level::WARN, "\"Failed to watch\""),
            (
                "E1231 07:00:00.1 12 run.go:72] \"command failed\" err=\"x\"",
                Level::ERROR,
                "\"command failed\" err=\"x\"",
            ),
            ("Error: unknown flag: --x", Level::ERROR, "Error: unknown flag: --x"),
        ] {
            assert_eq!(parse_line(line), (level, text.into()));
        }
    }

    #[test]
    fn fuzz_log_lines() {
        let samples = ["E1231 07:00:00.1 12 a.go:1] Error: x", "time=1 level=warning msg=x"];
        hearth_fuzz::fuzz(&samples, |bytes| {
            let line = String::from_utf8_lossy(bytes);
            let (level, text) = parse_line(&line);
            assert!(line.ends_with(&text));
            level != Level::INFO
        });
    }
}
