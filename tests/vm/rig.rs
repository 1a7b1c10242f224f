//! A lab in a network of its own, with a DHCP server and virtual machines.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Deref;
use std::path::Path;
use std::process::Command;
use std::sync::{PoisonError, RwLock};

use hearth_launcher::{Firmware, Service, Stop, Vm};
use serde_json::Value;

use crate::harness::*;

/// The test's own end of the switch.
pub const GATEWAY: &str = "10.9.0.1";

pub struct Rig(Lab);

impl Deref for Rig {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.0
    }
}

static CORES: RwLock<()> = RwLock::new(());

/// Whatever the test starts ends with its namespaces.
pub fn with_rig(test: impl FnOnce(&Rig)) {
    let _shared = CORES.read().unwrap_or_else(PoisonError::into_inner);
    in_own_namespaces(|| test(&Rig(Lab::new())));
}

/// As [`with_rig`], while no other test runs. Several members under emulation need every core to keep their quorum.
pub fn with_rig_alone(test: impl FnOnce(&Rig)) {
    let _all = CORES.write().unwrap_or_else(PoisonError::into_inner);
    in_own_namespaces(|| test(&Rig(Lab::new())));
}

impl Rig {
    pub fn serve(&self, name: &str, arguments: &str) -> Service {
        let (service, mut command) = (Service::new(&self.path(""), name), Command::new(name));
        command.args(arguments.split_whitespace()).current_dir(self.path(""));
        drop(service.start(command).unwrap());
        service
    }

    /// DHCP and DNS. Guest N is `vm-N` at 10.9.0.1N, and `curator.test` is the gateway's IPv6 address.
    pub fn dnsmasq(&self, more: &str) -> Service {
        self.sh("ip address add fd09::1/64 dev switch nodad");
        let hosts =
            [1, 2, 3, 4].map(|n| format!("--dhcp-host={},vm-{n},10.9.0.1{n}", mac(n))).join(" ");
        let flags = "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --no-ping --leasefile-ro \
                     --dhcp-range=10.9.0.0,static,2m --local=/test/ --host-record=curator.test,fd09::1";
        self.serve("dnsmasq", &format!("{flags} {hosts} {more}"))
    }

    /// A cluster whose first node is a daemon at the gateway, which is quicker than a guest.
    pub fn cluster_at_gateway(&self) -> Host {
        let (first, file) = (self.host(), self.init(""));
        let flags = ["--listen", "[::]:7835", "--advertise", GATEWAY, "--config"];
        first.start_with(|run| run.args(flags).arg(file));
        self.json(&format!("takeownership --endpoint {GATEWAY} --timeout 90s"));
        first
    }

    /// `ctl image build`, with the kernel that `./dev test-vm` has named.
    pub fn build_command(&self, flags: &str) -> Command {
        let mut ctl = self.ctl_command(&format!("-o json image build {flags}"));
        ctl.envs(["HEARTH_KERNEL", "HEARTH_MODULES"].map(|name| (name, variable(name))));
        ctl
    }

    #[track_caller]
    pub fn build(&self, flags: &str) -> Value {
        run(&mut self.build_command(flags)).succeeds().json()
    }

    /// Debian's published test key, which its firmware trusts, as flags for `build`.
    pub fn signing_flags(&self) -> &str {
        self.sh("openssl rsa -passin pass:snakeoil -in /usr/share/ovmf/PkKek-1-snakeoil.key -out db.key");
        "--sign-key db.key --sign-cert /usr/share/ovmf/PkKek-1-snakeoil.pem"
    }

    /// A machine that is off, with this image written to its disk of 1 GiB.
    pub fn guest(&self, number: u8, image: &str) -> Guest {
        self.guest_with_disk(number, image, "1G")
    }

    pub fn guest_with_disk(&self, number: u8, image: &str, size: &str) -> Guest {
        let name = format!("vm-{number}");
        self.sh(&format!(
            "mkdir {name}; cp {image} {name}/disk.img; truncate -s {size} {name}/disk.img
             ip tuntap add {name} mode tap; ip link set {name} master switch up"
        ));
        Guest { vm: Vm::new(&self.path(&name)), name, number }
    }

    pub fn configure(&self, guest: &Guest, node_file: &Path) {
        let mut ctl = self.ctl_command("image configure");
        run(ctl.arg(guest.disk()).arg("--config").arg(node_file)).succeeds();
    }

    pub fn describe(&self, guest: &Guest) -> Value {
        self.json(&format!("node describe {} --timeout 5m", guest.name))
    }

    pub fn luks_dump(&self, guest: &Guest) -> String {
        std::fs::write(self.path("volume"), guest.partition(4)).unwrap();
        self.sh("cryptsetup luksDump volume; rm volume")
    }
}

pub struct Guest {
    vm: Vm,
    pub name: String,
    number: u8,
}

impl Deref for Guest {
    type Target = Vm;

    fn deref(&self) -> &Vm {
        &self.vm
    }
}

impl Guest {
    pub fn address(&self) -> String {
        format!("10.9.0.1{}", self.number)
    }

    pub fn boot(&self) {
        self.boot_with(&Firmware::Uefi, "");
    }

    /// The console begins afresh. `more` are flags for QEMU.
    pub fn boot_with(&self, firmware: &Firmware, more: &str) {
        hearth_files::remove(self.qemu().log_file()).unwrap();
        let nic = format!(
            "tap,ifname={},script=no,downscript=no,id=first,model=virtio-net-pci,mac={}",
            self.name,
            mac(self.number)
        );
        let flags: Vec<_> =
            format!("-nic {nic} {more}").split_whitespace().map(Into::into).collect();
        self.start(firmware, &flags).unwrap();
    }

    pub fn cut_power(&self) {
        assert!(self.stop(Stop::AtOnce).unwrap());
    }

    #[track_caller]
    pub fn wait_phase(&self, phase: &str) {
        eventually(|| self.field("Phase"), |seen| seen.as_deref() == Some(phase));
    }

    /// Waits for a line of the console that has all of these words.
    #[track_caller]
    pub fn wait_line(&self, parts: &[&str]) {
        let is_it = |line: &str| parts.iter().all(|part| line.contains(part));
        eventually(|| (parts, self.console().lines().any(is_it)), |(_, is_there)| *is_there);
    }

    /// Waits until it has unmounted everything, and switched itself off.
    #[track_caller]
    pub fn wait_off(&self) {
        eventually(|| self.qemu().is_running(), |is_on| !is_on);
        let console = self.console();
        assert!(
            console.contains("hearth: ready for the poweroff")
                && !console.contains("cannot unmount")
        );
    }

    /// Where a partition begins and how long it is, as sfdisk reads the table.
    pub fn extent(&self, number: usize) -> (u64, u64) {
        let table = run(Command::new("sfdisk").arg("--json").arg(self.disk())).succeeds().json();
        let bytes =
            |key| table["partitiontable"]["partitions"][number - 1][key].as_u64().unwrap() * 512;
        (bytes("start"), bytes("size"))
    }

    pub fn partition(&self, number: usize) -> Vec<u8> {
        let ((start, length), mut disk) = (self.extent(number), File::open(self.disk()).unwrap());
        let mut bytes = vec![0; length.try_into().unwrap()];
        disk.seek(SeekFrom::Start(start)).and_then(|_| disk.read_exact(&mut bytes)).unwrap();
        bytes
    }

    /// Whether the raw disk has this text anywhere.
    pub fn shows(&self, text: &str) -> bool {
        let found = run(Command::new("grep")
            .env("LC_ALL", "C")
            .args(["-aqzF", "-e", text])
            .arg(self.disk()));
        assert!(matches!(found.code, Some(0 | 1)), "{found:?}");
        found.code == Some(0)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let console = self.console();
            let is_news = |line: &&str| {
                !line.is_empty() && !line.contains(":   ") || line.starts_with("Reason")
            };
            let lines: Vec<_> =
                console.lines().filter(is_news).map(hearth_model::printable).collect();
            eprintln!("--- {}\n{}", self.name, lines[lines.len().saturating_sub(40)..].join("\n"));
        }
        self.stop(Stop::AtOnce).unwrap();
    }
}

/// The value of a key in a node file.
pub fn value_in(file: &Path, key: &str) -> String {
    let text = std::fs::read_to_string(file).unwrap();
    let line = text.lines().find(|line| line.starts_with(&format!("{key} = ")));
    line.unwrap().split('"').nth(1).unwrap().into()
}

fn mac(number: u8) -> String {
    format!("52:54:00:00:00:0{number}")
}
