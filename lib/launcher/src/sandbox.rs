//! A machine in namespaces of its own, in which a kubelet can run. It needs root, and a bridge named `switch` in a
//! network and a mount namespace that the caller has made.

use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use rustix::process::Pid;

use crate::cgroups;
use crate::process::{Service, Stop};

const TIME_TO_START: Duration = Duration::from_mins(1);

#[derive(Clone, Debug)]
pub struct Sandbox {
    dir: PathBuf,
    ip: Ipv4Addr,
}

impl Sandbox {
    /// Nothing is made or started. The bridge must have the first address of `ip`'s /24.
    pub fn new(dir: &Path, ip: Ipv4Addr) -> Self {
        Self { dir: dir.into(), ip }
    }

    pub fn ip(&self) -> Ipv4Addr {
        self.ip
    }

    /// Its log is that of the daemon.
    pub fn service(&self) -> Service {
        Service::new(&self.dir, "hearthd")
    }

    /// Switches it on, and returns once it has started `daemon`. It keeps that running, as an init system would.
    pub fn start(&self, daemon: &Command) -> anyhow::Result<()> {
        let script = self.dir.join("sandbox.sh");
        hearth_files::create_dir(&self.dir)?;
        hearth_files::replace(&script, include_bytes!("sandbox.sh"))?;
        let mut command = Command::new("sh");
        command
            .arg(script)
            .arg(&self.dir)
            .arg(self.ip.to_string())
            .arg(daemon.get_program())
            .args(daemon.get_args());
        for (name, value) in daemon.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command.env("HEARTH_SANDBOX", self.group()?);
        drop(self.service().start(command)?);
        let start = Instant::now();
        while self.init().is_none() {
            let service = self.service();
            ensure!(
                service.is_running() && start.elapsed() < TIME_TO_START,
                "the machine does not start: {}",
                service.last_line()
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    /// Until the script has made the machine, its child is some other program, outside the namespaces.
    fn init(&self) -> Option<Pid> {
        let has_started =
            |pid: &Pid| Path::new(&format!("/proc/{pid}/root/run/command.pid")).exists();
        self.service().child().filter(has_started)
    }

    /// A shell command that runs inside it.
    pub fn shell(&self, script: &str) -> anyhow::Result<Command> {
        let init = self.init().context("the machine is off")?;
        let mut command = Command::new("nsenter");
        command.args(["--all", "--target", &init.to_string(), "sh", "-ec", script]);
        Ok(command)
    }

    /// Returns whether it was on.
    pub fn cut_power(&self) -> anyhow::Result<bool> {
        let was_on = self.service().stop(Stop::AtOnce)?;
        self.group().iter().for_each(|name| cgroups::remove_named(name));
        Ok(was_on)
    }

    fn group(&self) -> std::io::Result<String> {
        self.dir.metadata().map(|dir| format!("hearth-sandbox-{}-{}", dir.dev(), dir.ino()))
    }
}
