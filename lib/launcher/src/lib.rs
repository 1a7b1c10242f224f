//! Simulated machines on loopback, for the demo cluster, the tests and the benchmark.
//!
//! A machine is a directory, an address of its own in 127.0.0.0/8, a swtpm and a `hearthd`. With an
//! address each, all can use the same ports, and none has to look for a free one. Everything blocks.

mod cgroups;
mod isolation;
mod owner;
mod process;
mod sandbox;
mod swtpm;
mod vm;

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
pub use hearth_files::find_program;
pub use isolation::{isolate, isolate_as_root, shell};
pub use owner::{Owner, sibling};
pub use process::{Service, Stop};
pub use sandbox::Sandbox;
pub use vm::{Firmware, Vm};

/// Not the default port, which a real node on this machine may have on every address.
pub const PORT: u16 = 17835;
/// swtpm's control channel has the next one.
pub const TPM_PORT: u16 = 12321;
/// The host numbers that a network has for machines start at 1 and end here.
pub const MAX_MACHINES: u8 = 250;

const TPM_START: Duration = Duration::from_secs(20);

/// A /24 of loopback that no other launcher takes while this value lives.
pub struct Network {
    base: Ipv4Addr,
    _claim: UdpSocket,
}

impl Network {
    pub fn claim() -> anyhow::Result<Self> {
        let attempt = || {
            let base = Ipv4Addr::new(127, fastrand::u8(1..=254), fastrand::u8(..), 0);
            let claim = UdpSocket::bind((base, PORT))?;
            TcpListener::bind((host(base, 1), PORT)).map(|_| Self { base, _claim: claim })
        };
        let claimed = (1..16).find_map(|_| attempt().ok()).map_or_else(attempt, Ok);
        claimed.with_context(|| format!("cannot listen on port {PORT} of a loopback address"))
    }

    /// Its lowest address, for [`Machine::new`].
    pub fn base(&self) -> Ipv4Addr {
        self.base
    }
}

#[derive(Clone, Debug)]
pub struct Machine {
    name: String,
    dir: PathBuf,
    ip: Ipv4Addr,
    is_virtual: bool,
}

impl Machine {
    /// `node-NUMBER`, with a directory of that name in `parent`. Nothing is made or started.
    pub fn new(parent: &Path, network: Ipv4Addr, number: u8) -> Self {
        let name = format!("node-{number}");
        Self { dir: parent.join(&name), name, ip: host(network, number), is_virtual: false }
    }

    /// The same as a [`Vm`]. Its port is forwarded from 127.0.0.1, the one address of the host's that
    /// QEMU lets its guests reach.
    pub fn into_virtual(self) -> Self {
        Self { is_virtual: true, ..self }
    }

    pub fn vm(&self) -> Option<Vm> {
        self.is_virtual.then(|| Vm::new(&self.dir))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn state_dir(&self) -> PathBuf {
        self.dir.join("state")
    }

    pub fn address(&self) -> SocketAddr {
        let [.., network, number] = self.ip.octets().map(u16::from);
        if self.is_virtual {
            // Below the ports that the kernel hands out.
            return (Ipv4Addr::LOCALHOST, 20_000 + network % 48 * 256 + number).into();
        }
        (self.ip, PORT).into()
    }

    pub fn tcti(&self) -> String {
        format!("swtpm:host={},port={TPM_PORT}", self.ip)
    }

    pub fn tpm(&self) -> Service {
        Service::new(&self.dir, "swtpm")
    }

    pub fn daemon(&self) -> Service {
        self.vm().map_or_else(|| Service::new(&self.dir, "hearthd"), |vm| vm.qemu())
    }

    /// Leaves a node file where the daemon finds it, and erases it once the node is up.
    pub fn give_node_file(&self, contents: &[u8]) -> Result<(), hearth_files::Error> {
        let boot = self.state_dir().join("boot");
        hearth_files::create_dir(&boot)?;
        hearth_files::replace(&boot.join("node.toml"), contents)
    }

    /// Whether it has no identity: it is new, or has been reset.
    pub fn is_blank(&self) -> bool {
        !self.vm().map_or_else(|| self.state_dir().join("boot/sealed"), |vm| vm.disk()).exists()
    }

    /// Powers the TPM on unless it is on, and returns once it answers.
    pub fn start_tpm(&self) -> anyhow::Result<()> {
        if self.tpm().is_running() {
            return Ok(());
        }
        let mut swtpm = swtpm::command(&self.dir)?;
        swtpm.args(["--flags", "not-need-init,startup-clear"]);
        for (channel, port) in [("--server", TPM_PORT), ("--ctrl", TPM_PORT + 1)] {
            // Not by listening: a child that another thread forks would keep the port until its exec.
            let is_free = TcpStream::connect((self.ip, port)).is_err();
            ensure!(is_free, "swtpm cannot listen on {}:{port}, which is in use", self.ip);
            swtpm.arg(channel).arg(format!("type=tcp,bindaddr={},port={port}", self.ip));
        }
        let mut child = self.tpm().start(swtpm)?;
        let deadline = Instant::now() + TPM_START;
        while [TPM_PORT, TPM_PORT + 1]
            .iter()
            .any(|port| TcpStream::connect((self.ip, *port)).is_err())
        {
            if let Some(status) = child.try_wait()? {
                bail!("swtpm ended ({status}): {}", self.tpm().last_line());
            }
            ensure!(Instant::now() < deadline, "swtpm does not answer on {}", self.ip);
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// `hearthd run` for this machine. Its settings are variables, so that a flag overrides one.
    pub fn run_command(&self, hearthd: &Path) -> Command {
        let mut command = self.command(hearthd);
        command.arg("run").env("HEARTH_NAME", &self.name).env("HEARTH_TPM", self.tcti());
        command.env("HEARTH_LISTEN", self.address().to_string());
        command
    }

    /// `hearthd` for this machine's state directory, free of the variables meant for a real node.
    pub fn command(&self, hearthd: &Path) -> Command {
        let mut command = Command::new(hearthd);
        for (name, _) in std::env::vars_os() {
            let is_shared = name == "HEARTH_ETCD" || name == "HEARTH_LOG_LEVEL";
            if name.as_encoded_bytes().starts_with(b"HEARTH_") && !is_shared {
                command.env_remove(name);
            }
        }
        command.arg("--state-dir").arg(self.state_dir());
        command
    }

    /// Stops the daemon and then the TPM. Returns whether either was running.
    pub fn stop(&self, how: Stop) -> anyhow::Result<bool> {
        if let Some(vm) = self.vm() {
            return vm.stop(how);
        }
        let was_running = self.daemon().stop(how)? | self.tpm().stop(how)?;
        cgroups::remove_groups(&self.state_dir());
        Ok(was_running)
    }
}

fn host(network: Ipv4Addr, number: u8) -> Ipv4Addr {
    let [_, second, third, _] = network.octets();
    Ipv4Addr::new(127, second, third, number)
}
