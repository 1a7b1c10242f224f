//! The two kinds of demo machine: a daemon on loopback, and a virtual machine that boots an image.

use std::path::{Path, PathBuf};

use hearth_files::find_program;
use hearth_image::Recipe;
use hearth_launcher::{Firmware, Machine};
use hearth_model::DEFAULT_PORT;
use hearth_nodefile::{Network, NodeFile, Way};
use hearth_terminal::{Failure, note};
use serde_json::{Value, json};

use super::demo::failed;
use crate::commands::image;
use crate::commands::programs::{find_etcd, find_hearthd};

const DISK_BYTES: u64 = 4 << 30;
/// In QEMU's own network, 10.0.2.2 is the host's 127.0.0.1. With this, `localhost:PORT` is the same
/// machine to the host and to every guest, and so can be a node's address.
const GUESTS_HOSTS: &str = "10.0.2.2 localhost\n";

#[derive(Clone, clap::Args)]
pub struct Kernel {
    /// With --vm: the kernel to boot [default: the newest in /boot]
    #[arg(long, env = "HEARTH_KERNEL", value_name = "PATH")]
    kernel: Option<PathBuf>,

    /// With --vm: its modules [default: its version's directory in /lib/modules]
    #[arg(long, env = "HEARTH_MODULES", value_name = "DIR")]
    modules: Option<PathBuf>,
}

/// Gives machines their node files, and starts them.
pub struct Starter {
    hearthd: PathBuf,
    etcd: PathBuf,
    kernel: Kernel,
    system: Option<hearth_image::System>,
}

impl Starter {
    pub fn new(kernel: Kernel) -> Result<Self, Failure> {
        let (hearthd, etcd) = (find_hearthd()?, find_etcd()?);
        find_program("swtpm").ok_or_else(|| {
            Failure::failed("there is no swtpm on PATH; install it (in Debian, swtpm)")
        })?;
        Ok(Self { hearthd, etcd, kernel, system: None })
    }

    /// A virtual machine gets a disk with the file on it. One that has a disk keeps what is on that.
    pub async fn give(&mut self, machine: &Machine, way: Way) -> Result<(), Failure> {
        let mut file = NodeFile::new(Default::default(), way);
        let Some(vm) = machine.vm() else {
            return Ok(machine.give_node_file(file.to_toml().as_bytes())?);
        };
        let mut network = Network::default();
        network.hostname = Some(machine.name().parse()?);
        network.advertise = Some(format!("localhost:{}", machine.address().port()).parse()?);
        file.network = Some(network);
        let (contents, disk) = (file.to_toml(), vm.disk());
        if vm.qemu().is_running() {
            return Ok(());
        }
        if disk.exists() {
            let opened = std::fs::File::options().read(true).write(true).open(&disk);
            let put =
                opened.and_then(|disk| hearth_image::put_node_file(&disk, contents.as_bytes()));
            return Ok(put.map(drop).map_err(hearth_files::Error::at("change", &disk))?);
        }
        let system = match self.system.take() {
            Some(system) => system,
            None => self.build().await?,
        };
        let system = self.system.insert(system);
        hearth_files::create_dir(vm.dir())?;
        let fill = |disk: &_| system.write_disk(disk, DISK_BYTES, Some(contents.as_bytes()));
        Ok(hearth_files::create_with(&disk, fill).map(drop)?)
    }

    /// Returns whether any was not running.
    pub fn start(&self, machines: &[Machine]) -> Result<bool, Failure> {
        let mut started = false;
        for machine in machines {
            let is_off = !machine.daemon().is_running();
            started |= is_off;
            match machine.vm() {
                Some(vm) if is_off => {
                    let nic = format!(
                        "user,model=virtio-net-pci,ipv6=off,hostfwd=tcp:{}-:{DEFAULT_PORT}",
                        machine.address()
                    );
                    vm.start(&Firmware::Uefi, &["-nic".into(), nic]).map_err(failed)?;
                }
                Some(_) => {}
                None => {
                    machine.start_tpm().map_err(failed)?;
                    if is_off {
                        // It is meant to outlive this process, so no one here waits for it.
                        let command = machine.run_command(&self.hearthd);
                        drop(machine.daemon().start(command).map_err(failed)?);
                    }
                }
            }
        }
        Ok(started)
    }

    async fn build(&self) -> Result<hearth_image::System, Failure> {
        let version_of = |kernel: &Path| {
            Some(kernel.file_name()?.to_str()?.strip_prefix("vmlinuz-")?.to_owned())
        };
        let newest = || {
            let kernels = hearth_files::list("/boot".as_ref()).ok()?.into_iter();
            let kernels = kernels.filter(|path| version_of(path).is_some());
            kernels.max_by_key(|path| path.metadata().and_then(|file| file.modified()).ok())
        };
        let kernel = self.kernel.kernel.clone().or_else(newest);
        let installed = || Some(Path::new("/lib/modules").join(version_of(kernel.as_ref()?)?));
        let modules = self.kernel.modules.clone().or_else(installed);
        let (kernel, modules) = kernel.zip(modules).ok_or_else(|| {
            Failure::invalid(
                "name a kernel with --kernel and --modules; `./dev up --vm` fetches one",
            )
        })?;
        note(format_args!("Building an image with {}", kernel.display()));
        let mut recipe = Recipe::new(kernel, modules, self.hearthd.clone(), self.etcd.clone());
        recipe.hosts = GUESTS_HOSTS.into();
        image::build(&recipe).await
    }
}

/// What `hearthd status -o json` says, or a virtual machine's console, if the node is running.
pub fn local_status(machine: &Machine) -> Option<Value> {
    if let Some(vm) = machine.vm() {
        let [phase, node_id, reason] = ["Phase", "Node", "Reason"].map(|name| vm.field(name));
        let status = json!({"phase": phase, "node_id": node_id, "reason": reason});
        return vm.qemu().is_running().then_some(status);
    }
    let mut status = machine.command(&find_hearthd().ok()?);
    let output = status.args(["status", "-o", "json", "--timeout", "2s"]).output().ok()?;
    serde_json::from_slice(&output.stdout).ok().filter(|_| output.status.success())
}
