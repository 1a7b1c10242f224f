//! A virtual machine under QEMU, with a swtpm. Its files are in one directory, and its serial console
//! is QEMU's log.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use hearth_files::find_program;
use procfs::{CpuInfo, Current};

use crate::process::{Service, Stop};
use crate::swtpm;

const FIRMWARE: &str = "/usr/share/OVMF";
const START: Duration = Duration::from_secs(60);
/// How long a guest has to obey the power button.
const SHUTDOWN: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Debug)]
pub struct Vm(PathBuf);

/// How a virtual machine boots.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Firmware {
    Uefi,
    /// With Debian's published test key, `/usr/share/ovmf/PkKek-1-snakeoil.pem`, as the one to trust.
    SecureBoot,
    /// None: QEMU loads these itself, and nothing is measured.
    Direct {
        kernel: PathBuf,
        initrd: PathBuf,
        command_line: String,
    },
}

impl Vm {
    /// Nothing is made or started.
    pub fn new(dir: &Path) -> Self {
        Self(dir.into())
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn disk(&self) -> PathBuf {
        self.0.join("disk.img")
    }

    pub fn qemu(&self) -> Service {
        Service::new(&self.0, "console")
    }

    /// Switches it on. `more` are QEMU's flags for the rest of it, such as its network; a path in one
    /// starts from its directory.
    pub fn start(&self, firmware: &Firmware, more: &[String]) -> anyhow::Result<()> {
        let program = find_program("qemu-system-x86_64").context(
            "there is no qemu-system-x86_64 on PATH; install it (in Debian, qemu-system-x86)",
        )?;
        let mut qemu = Command::new(program);
        // QEMU splits its options at commas, and a socket's path is short, so all paths are relative.
        let flags = "-nodefaults -display none -vga std -m 1024 -serial stdio -device virtio-rng-pci \
                     -qmp unix:qmp.sock,server=on,wait=off -chardev socket,id=tpm,path=tpm/tpm.sock \
                     -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis,tpmdev=tpm \
                     -drive if=none,id=disk,format=raw,file=disk.img -device virtio-blk-pci,drive=disk,bootindex=1";
        qemu.current_dir(&self.0).args(flags.split(' '));
        qemu.args(if has_kvm() {
            ["-accel", "kvm", "-cpu", "host"]
        } else {
            ["-accel", "tcg", "-cpu", "max"]
        });
        match firmware {
            Firmware::Uefi => self.add_flash(qemu.args(["-machine", "q35"]), "", "")?,
            Firmware::SecureBoot => {
                qemu.args(["-machine", "q35,smm=on"]);
                qemu.args(["-global", "driver=cfi.pflash01,property=secure,value=on"]);
                self.add_flash(&mut qemu, ".secboot", ".snakeoil")?;
            }
            Firmware::Direct { kernel, initrd, command_line } => {
                qemu.args(["-machine", "q35", "-append", command_line]);
                qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(initrd);
            }
        }
        qemu.args(more);

        self.stop(Stop::AtOnce)?;
        let mut tpm = swtpm::command(&self.0)?;
        if hearth_files::list(&self.0.join("tpm"))?.is_empty() {
            // The firmware hashes the whole system once for each bank, and swtpm by itself has four.
            let mut setup = Command::new("swtpm_setup");
            setup.current_dir(self.0.join("tpm")).args([
                "--tpm2",
                "--tpmstate",
                ".",
                "--pcr-banks",
                "sha256",
            ]);
            let made =
                setup.output().context("cannot run swtpm_setup; in Debian it is in swtpm-tools")?;
            ensure!(
                made.status.success(),
                "swtpm_setup failed: {}",
                String::from_utf8_lossy(&made.stderr)
            );
        }
        tpm.args(["--ctrl", "type=unixio,path=tpm.sock", "--terminate"]);
        launch(&self.tpm(), tpm, &self.0.join("tpm/tpm.sock"), || Ok(()))?;
        launch(&self.qemu(), qemu, &self.0.join("qmp.sock"), || {
            self.ask(r#"{"execute":"query-status"}"#)
        })
    }

    pub fn press_power_button(&self) -> anyhow::Result<()> {
        self.ask(r#"{"execute":"system_powerdown"}"#)
    }

    /// Gently is by the power button, and at once is a power cut. Returns whether it was on.
    pub fn stop(&self, how: Stop) -> anyhow::Result<bool> {
        let (was_on, deadline) = (self.qemu().is_running(), Instant::now() + SHUTDOWN);
        // A guest that is still booting misses the first press.
        while how == Stop::Gently && Instant::now() < deadline && self.press_power_button().is_ok()
        {
            std::thread::sleep(POLL * 25);
        }
        self.qemu().stop(Stop::AtOnce)?;
        self.tpm().stop(Stop::AtOnce).map(|_| was_on)
    }

    /// All that its serial console has shown.
    pub fn console(&self) -> String {
        let log = std::fs::read(self.qemu().log_file()).unwrap_or_default();
        String::from_utf8_lossy(&log).replace('\r', "")
    }

    /// The value that the console last showed for a field, such as `Phase`.
    pub fn field(&self, name: &str) -> Option<String> {
        let value =
            |line: &str| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned());
        // The last line may be half written.
        self.console().rsplit('\n').skip(1).find_map(value).filter(|value| value != "-")
    }

    /// Connects to a socket in its directory, however long that path is.
    pub fn connect(&self, socket: &str) -> std::io::Result<UnixStream> {
        let dir = File::open(&self.0)?;
        UnixStream::connect(format!("/proc/self/fd/{}/{socket}", dir.as_raw_fd()))
    }

    /// Has QEMU carry out a command of its monitor protocol, given as JSON.
    pub fn ask(&self, command: &str) -> anyhow::Result<()> {
        let mut monitor = self.connect("qmp.sock")?;
        monitor.set_read_timeout(Some(START))?;
        writeln!(monitor, "{{\"execute\":\"qmp_capabilities\"}}\n{command}")?;
        let is_reply =
            |line: &String| line.starts_with("{\"return\"") || line.starts_with("{\"error\"");
        let reply = BufReader::new(monitor).lines().map_while(Result::ok).filter(is_reply).nth(1);
        let reply = reply.context("QEMU does not answer")?;
        ensure!(reply.starts_with("{\"return\""), "QEMU refuses: {reply}");
        Ok(())
    }

    fn tpm(&self) -> Service {
        Service::new(&self.0, "swtpm")
    }

    /// The firmware, and a copy of its variables that lasts from boot to boot.
    fn add_flash(&self, qemu: &mut Command, code: &str, variables: &str) -> anyhow::Result<()> {
        let own = format!("variables{variables}.fd");
        if !self.0.join(&own).exists() {
            let template = format!("{FIRMWARE}/OVMF_VARS_4M{variables}.fd");
            std::fs::copy(&template, self.0.join(&own))
                .with_context(|| format!("cannot copy {template}; in Debian it is in ovmf"))?;
        }
        let code =
            format!("if=pflash,format=raw,readonly=on,file={FIRMWARE}/OVMF_CODE_4M{code}.fd");
        qemu.args(["-drive", &code, "-drive", &format!("if=pflash,format=raw,file={own}")]);
        Ok(())
    }
}

/// Starts a program, and returns once it has made its socket and answers.
fn launch(
    service: &Service,
    command: Command,
    socket: &Path,
    answers: impl Fn() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    hearth_files::remove(socket)?;
    let program = command.get_program().display().to_string();
    let (mut child, deadline) = (service.start(command)?, Instant::now() + START);
    while !socket.exists() || answers().is_err() {
        ensure!(child.try_wait()?.is_none(), "{program} has ended: {}", service.last_line());
        ensure!(Instant::now() < deadline, "{program} does not answer");
        std::thread::sleep(POLL);
    }
    Ok(())
}

/// Some hosts that are guests themselves have `/dev/kvm`, and hang whatever uses it.
fn has_kvm() -> bool {
    let can_virtualise = |cpu: CpuInfo| {
        cpu.flags(0).into_iter().flatten().any(|flag| flag == "vmx" || flag == "svm")
    };
    cfg!(target_arch = "x86_64")
        && CpuInfo::current().is_ok_and(can_virtualise)
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
