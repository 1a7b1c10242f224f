//! A lab: one owner's contexts and some machines, all gone when the test ends.

mod dig;
mod disks;
mod host;
mod members;
mod ran;
mod runbook;
mod services;
mod simulated;
mod ssh;
mod thin_link;
mod tpm;
mod tpm_proxy;
mod updates;
mod users;
mod version;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub use dig::{bytes, disk_key};
pub use disks::Part;
use hearth_launcher::{Machine, Network, Stop};
pub use host::Host;
pub use ran::{Ran, Stream, run, wrapped};
pub use runbook::Runbook;
use serde_json::Value;
pub use services::{blocks, placements};
pub use simulated::Simulated;
pub use ssh::in_own_namespaces;
use tempfile::TempDir;
pub use thin_link::ThinLink;
pub use tpm_proxy::{CREATE_PRIMARY, GET_CAPABILITY, tpm_reply};
pub use version::{Version, released};

use crate::PATIENCE;

pub struct Lab {
    dir: TempDir,
    network: Network,
    machines: Mutex<Vec<Machine>>,
    ctl_version: Mutex<Version>,
    host_version: Mutex<Version>,
}

impl Lab {
    pub fn new() -> Self {
        // The space finds code that splits a path.
        let dir = tempfile::Builder::new().prefix("hearth lab ").tempdir().unwrap();
        Self {
            dir,
            network: Network::claim().unwrap(),
            machines: Mutex::default(),
            ctl_version: Mutex::default(),
            host_version: Mutex::default(),
        }
    }

    /// Chooses the `ctl` for later commands.
    pub fn use_ctl(&self, version: Version) {
        *self.ctl_version.lock().unwrap() = version;
    }

    /// Chooses the `hearthd` for machines that are made later.
    pub fn use_hearthd(&self, version: Version) {
        *self.host_version.lock().unwrap() = version;
    }

    /// A lab whose first node is running and owned. `flags` are those of `ctl init`.
    pub fn with_cluster(flags: &str) -> (Self, Host) {
        let lab = Self::new();
        let first = lab.host();
        first.start_from(&lab.init(flags));
        lab.take_ownership(&first);
        first.wait_phase("running");
        (lab, first)
    }

    /// A blank machine whose TPM is on.
    pub fn host(&self) -> Host {
        let host = self.host_off();
        host.start_tpm().unwrap();
        host
    }

    pub fn host_off(&self) -> Host {
        let mut machines = self.machines.lock().unwrap();
        let number = (machines.len() + 1).try_into().unwrap();
        machines.push(Machine::new(self.dir.path(), self.network.base(), number));
        let host = Host::new(machines.last().unwrap().clone());
        host.install(*self.host_version.lock().unwrap());
        host
    }

    /// A running worker.
    pub fn worker(&self) -> Host {
        let host = self.host();
        host.start_from(&self.token_file("--auto-approve"));
        host.wait_phase("running");
        host
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// A shell command in the lab's directory, which must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        run(Command::new("sh").args(["-ec", script]).current_dir(self.path(""))).succeeds().stdout
    }

    /// A file of the default context.
    pub fn context_file(&self, name: &str) -> PathBuf {
        self.path("contexts/default").join(name)
    }

    /// `ctl` with these words, in the lab's directory. Unless they say otherwise, it is as patient as the test.
    pub fn ctl_command(&self, words: &str) -> Command {
        let mut ctl = Command::new(self.ctl_version.lock().unwrap().program("ctl"));
        ctl.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        ctl.envs(std::env::var_os("HEARTH_ETCD").map(|etcd| ("HEARTH_ETCD", etcd)));
        ctl.env("HEARTH_CONFIG_DIR", self.path("contexts")).current_dir(self.dir.path());
        if !words.contains("--timeout") {
            ctl.arg(format!("--timeout={}s", PATIENCE.as_secs()));
        }
        ctl.args(words.split_whitespace());
        ctl
    }

    pub fn ctl(&self, words: &str) -> Ran {
        run(&mut self.ctl_command(words))
    }

    /// A command with a short `--timeout` must give up with these words. On a busy machine its time
    /// can run out before it has heard the cause, and then it is run again.
    #[track_caller]
    pub fn gives_up(&self, words: &str, cause: &str) -> Ran {
        let attempt = || self.ctl(words).fails(1, &[]);
        eventually(attempt, |ran| ran.stderr.contains(cause))
    }

    /// The result of a `ctl` command that must succeed.
    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        self.ctl(&format!("-o json {words}")).succeeds().json()
    }

    pub fn init(&self, flags: &str) -> PathBuf {
        self.json(&format!("init --force --out first.toml {flags}"));
        self.path("first.toml")
    }

    #[track_caller]
    pub fn take_ownership(&self, host: &Host) -> Value {
        self.json(&format!("takeownership --endpoint {}", host.address()))
    }

    /// A node file with a new token. `flags` are those of `ctl token create`.
    pub fn token_file(&self, flags: &str) -> PathBuf {
        let name = format!("token-{}.toml", hearth_pki::generate_token().id());
        self.json(&format!("token create --out {name} {flags}"));
        self.path(&name)
    }

    pub fn nodes(&self) -> Vec<Value> {
        serde_json::from_value(self.json("node list")).unwrap()
    }

    #[track_caller]
    pub fn node(&self, host: &Host) -> Value {
        self.json(&format!("node describe {}", host.name()))
    }

    #[track_caller]
    pub fn wait_health(&self, host: &Host, health: &str) -> Value {
        eventually(|| self.node(host), |node| node["health"] == health)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for machine in self.machines.get_mut().unwrap() {
            if std::thread::panicking() && machine.daemon().log_file().exists() {
                let log = Host::new(machine.clone()).log();
                let lines: Vec<_> = log.lines().collect();
                let tail = lines[lines.len().saturating_sub(20)..].join("\n");
                eprintln!("--- {}\n{tail}", machine.name());
            }
            machine.stop(Stop::AtOnce).unwrap();
        }
    }
}

/// Looks until a condition holds, and returns what it saw then.
#[track_caller]
pub fn eventually<T: std::fmt::Debug>(
    mut look: impl FnMut() -> T,
    holds: impl Fn(&T) -> bool,
) -> T {
    let start = Instant::now();
    loop {
        let seen = look();
        if holds(&seen) {
            return seen;
        }
        assert!(start.elapsed() < PATIENCE, "the condition never held; last seen: {seen:#?}");
        std::thread::sleep(
            (start.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_millis(250)),
        );
    }
}

/// A program in `HEARTH_PROGRAMS`, or else one that Cargo has built beside this test.
pub fn program(name: &str) -> PathBuf {
    let beside = || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    let path = std::env::var_os("HEARTH_PROGRAMS").map_or_else(beside, PathBuf::from).join(name);
    assert!(path.is_file(), "{} is not built; run `./dev test`", path.display());
    path
}

/// A path that `./dev` gives the tests.
pub fn variable(name: &str) -> PathBuf {
    std::env::var_os(name)
        .unwrap_or_else(|| panic!("{name} is not set; run the tests with `./dev`"))
        .into()
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    // The work blocks while it runs programs, and its connections must answer pings meanwhile.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    // The work may be a whole test, and not one wait.
    runtime.block_on(async { tokio::time::timeout(PATIENCE * 5, work).await.unwrap() })
}

/// Every regular file under a directory.
pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    let each = |path: PathBuf| if path.is_dir() { files_under(&path) } else { vec![path] };
    entries.flat_map(each).filter(|path| path.is_file()).collect()
}

/// The command lines of the live processes that work in a directory or name it.
pub fn processes_in(dir: &Path) -> Vec<String> {
    let describe = |process: PathBuf| {
        let line = String::from_utf8_lossy(&std::fs::read(process.join("cmdline")).ok()?)
            .replace('\0', " ");
        let is_inside = process.join("cwd").read_link().ok()?.starts_with(dir);
        (is_inside || line.contains(dir.to_str()?)).then_some(line)
    };
    std::fs::read_dir("/proc").unwrap().filter_map(|entry| describe(entry.ok()?.path())).collect()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}
