use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Mutex;

use hearth_launcher::{Machine, Stop};
use rustix::process::{Signal, kill_process};
use serde_json::Value;

use super::{PATIENCE, Ran, Version, eventually, files_under, processes_in, run, text};

/// A machine in a lab.
pub struct Host {
    machine: Machine,
    version: Mutex<Version>,
}

impl Deref for Host {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl Host {
    pub fn new(machine: Machine) -> Self {
        Self { machine, version: Mutex::default() }
    }

    /// Replaces its `hearthd`. A daemon that is running stays as it is.
    pub fn install(&self, version: Version) {
        *self.version.lock().unwrap() = version;
    }

    pub fn program(&self) -> PathBuf {
        self.version.lock().unwrap().program("hearthd")
    }

    /// `hearthd run`, to be adjusted and then given to [`Self::spawn`].
    pub fn run(&self) -> Command {
        let mut command = self.run_command(&self.program());
        command.env("CACHE_DIRECTORY", env!("CARGO_TARGET_TMPDIR"));
        command
    }

    pub fn spawn(&self, command: Command) -> Child {
        assert!(!self.daemon().is_running(), "{} is already running", self.name());
        self.daemon().start(command).unwrap()
    }

    pub fn start_with(&self, adjust: impl FnOnce(&mut Command) -> &mut Command) {
        let mut command = self.run();
        adjust(&mut command);
        drop(self.spawn(command));
    }

    pub fn start(&self) {
        self.start_with(|run| run);
    }

    pub fn start_from(&self, node_file: &Path) {
        self.start_with(|run| run.arg("--config").arg(node_file));
    }

    /// `kill -9`, which must take etcd along.
    pub fn kill(&self) {
        self.daemon().stop(Stop::AtOnce).unwrap();
        eventually(|| processes_in(&self.state_dir()), Vec::is_empty);
    }

    /// Waits until the daemon has died at a crash point.
    #[track_caller]
    pub fn wait_dead(&self, point: &str) {
        eventually(|| (point, self.daemon().is_running()), |(_, is_running)| !is_running);
    }

    /// Kills the daemon and the TPM, and powers the TPM on again.
    pub fn cut_power(&self) {
        self.kill();
        self.tpm().stop(Stop::AtOnce).unwrap();
        self.start_tpm().unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.daemon().pid().unwrap(), signal).unwrap();
    }

    pub fn hearthd(&self, words: &str) -> Ran {
        run(self.command(&self.program()).args(words.split_whitespace()))
    }

    pub fn status(&self) -> Value {
        self.hearthd("status -o json").json()
    }

    #[track_caller]
    pub fn wait_phase(&self, phase: &str) -> Value {
        self.hearthd(&format!("status -o json --wait {phase} --timeout 90s")).succeeds().json()
    }

    /// Waits for a reason that has these words, and returns the status.
    #[track_caller]
    pub fn wait_reason(&self, parts: &[&str]) -> Value {
        eventually(
            || self.status(),
            |status| parts.iter().all(|part| text(&status["reason"]).contains(part)),
        )
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.daemon().log_file()).unwrap()).into()
    }

    pub fn file(&self, path: &str) -> PathBuf {
        self.state_dir().join(path)
    }

    /// The JSON in one of the node's framed files, if the file is there.
    pub fn stored(&self, path: &str) -> Option<Value> {
        let contents = std::fs::read_to_string(self.file(path)).ok()?;
        Some(serde_json::from_str(contents.split_once('\n').unwrap().1).unwrap())
    }

    /// The hash of every stored file, but for the log, which a running node adds to at any time.
    pub fn fingerprint(&self) -> BTreeMap<PathBuf, String> {
        let hash =
            |path: PathBuf| (path.clone(), hearth_pki::sha256_hex(&std::fs::read(path).unwrap()));
        files_under(&self.state_dir())
            .into_iter()
            .filter(|path| !path.starts_with(self.file("data/logs")))
            .map(hash)
            .collect()
    }

    /// One of tpm2-tools, on this machine's TPM and in its directory.
    #[track_caller]
    pub fn tpm2(&self, words: &str) -> String {
        let tool = |words: &str| {
            run(Command::new("tpm2")
                .current_dir(self.dir())
                .env("TPM2TOOLS_TCTI", self.tcti())
                .args(words.split_whitespace()))
            .succeeds()
            .stdout
        };
        // swtpm has no resource manager, and keeps what a tool or a killed daemon has loaded.
        // A live daemon's objects are in use, and come and go while they are listed.
        if !self.daemon().is_running() {
            tool("flushcontext -t");
        }
        tool(words)
    }

    /// `etcdctl` on this member's etcd.
    pub fn etcdctl_command(&self, words: &str) -> Command {
        let mut etcdctl = Command::new("etcdctl");
        etcdctl
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .current_dir(self.file("run/etcd"));
        etcdctl.args(["--endpoints=unix://client:0", "-w=json"]).args(words.split_whitespace());
        etcdctl
    }

    #[track_caller]
    pub fn etcdctl(&self, words: &str) -> Value {
        let timeouts =
            ["dial", "command"].map(|of| format!("--{of}-timeout={}s", PATIENCE.as_secs()));
        run(self.etcdctl_command(words).args(timeouts)).succeeds().json()
    }

    /// Waits until it is running, with nothing to complain of.
    #[track_caller]
    pub fn wait_well(&self) {
        eventually(
            || self.status(),
            |status| status["phase"] == "running" && status["reason"].is_null(),
        );
    }

    /// Waits until it has erased what it had as a member.
    #[track_caller]
    pub fn wait_erased(&self) {
        eventually(|| (self.file("data/etcd").exists(), self.status()), |(is_there, _)| !is_there);
    }
}
