//! Builds a disk image whose operating system is Hearth, without root, for x86-64 with UEFI.
//!
//! A [`Recipe`] gives a [`System`]: one unified kernel image, with the programs of this machine and the
//! libraries that they need. No time, owner or random number goes in, so the same files give the same bytes.

mod disk;
mod extract;
mod input;
mod modules;
mod programs;
mod root;
mod slot;
mod uki;

use std::path::PathBuf;

use anyhow::{Context as _, ensure};
pub use disk::{check_image, put_node_file};
pub use extract::read_system;
use hearth_model::image::{MIB, SLOT_BYTES};
use input::read;
pub use programs::libraries_of;
use root::Root;
pub use slot::{SYSTEM_PATH, Slot};
pub use uki::{System, measure};

/// systemd's boot stub, which measures the image's parts into PCR 11.
pub const DEFAULT_STUB: &str = "/usr/lib/systemd/boot/efi/linuxx64.efi.stub";
/// A kernel that locks up must reboot, and a watchdog must outlast the reboot into an update.
const COMMAND_LINE: &str = "console=tty0 console=ttyS0,115200 quiet panic=10 softlockup_panic=1 nmi_watchdog=panic watchdog.stop_on_reboot=0";
/// The kernel's limit is 2,048 bytes, with the part above.
const MAX_COMMAND_LINE: usize = 1900;
/// The rest of the slot is for the file system and the node file.
const MAX_SYSTEM_BYTES: u64 = SLOT_BYTES - 8 * MIB;

/// What goes into a system.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recipe {
    pub kernel: PathBuf,
    /// The kernel's own, such as `/lib/modules/VERSION`.
    pub modules: PathBuf,
    /// To add to those for disks, network cards and TPMs.
    pub extra_modules: Vec<String>,
    pub hearthd: PathBuf,
    pub etcd: PathBuf,
    /// For services. Each goes into `/usr/bin`, with its libraries.
    pub extra_programs: Vec<PathBuf>,
    pub stub: PathBuf,
    /// To add to the kernel's command line.
    pub command_line: String,
    /// The text of `/etc/hosts`.
    pub hosts: String,
    /// A key and its certificate, in PEM, for Secure Boot.
    pub signer: Option<(PathBuf, PathBuf)>,
}

/// A step of the build, and the bytes of it that are done and to do.
pub type Progress<'a> = &'a dyn Fn(&str, u64, u64);

impl Recipe {
    pub fn new(kernel: PathBuf, modules: PathBuf, hearthd: PathBuf, etcd: PathBuf) -> Self {
        Self {
            kernel,
            modules,
            extra_modules: Vec::new(),
            hearthd,
            etcd,
            extra_programs: Vec::new(),
            stub: DEFAULT_STUB.into(),
            command_line: String::new(),
            hosts: "127.0.0.1 localhost\n::1 localhost\n".into(),
            signer: None,
        }
    }

    /// This blocks for seconds at a time.
    pub async fn build(&self, progress: Progress<'_>) -> anyhow::Result<System> {
        let extra = self.command_line.trim();
        ensure!(
            extra.len() <= MAX_COMMAND_LINE && extra.bytes().all(|c| (b' '..=b'~').contains(&c)),
            "a command line is one line of at most {MAX_COMMAND_LINE} ASCII characters"
        );
        let stub = read(&self.stub).and_then(uki::Stub::parse).with_context(|| {
            format!(
                "cannot use the boot stub {}; in Debian it is in systemd-boot-efi",
                self.stub.display()
            )
        })?;
        let kernel = read(&self.kernel)?;
        let kernel_version = uki::kernel_version(&kernel).with_context(|| {
            format!("{} is not an x86-64 Linux kernel that UEFI can boot", self.kernel.display())
        })?;
        for file in self.signer.iter().flat_map(|(key, certificate)| [key, certificate]) {
            read(file)?;
        }

        let mut root = Root::skeleton();
        root.file("etc/hosts", self.hosts.clone().into());
        progress("Finding modules", 0, 1);
        modules::add(&mut root, &self.modules, &kernel_version, &self.extra_modules).await?;
        progress("Finding programs", 0, 1);
        programs::add_extra(&mut root, &self.extra_programs).await?;
        programs::add(&mut root, &self.hearthd, &self.etcd).await?;
        let initrd = root.pack(|done, all| progress("Compressing", done, all))?;

        let os_release = root::os_release();
        let command_line = format!("{COMMAND_LINE} {extra}");
        let parts = uki::Parts {
            kernel: &kernel,
            os_release: os_release.as_bytes(),
            command_line: command_line.trim_end().as_bytes(),
            initrd: &initrd,
        };
        let size = (kernel.len() + initrd.len()) as u64;
        ensure!(
            size <= MAX_SYSTEM_BYTES,
            "the system has {} MiB, and its slot has room for {}; use a kernel with fewer modules",
            size / MIB,
            MAX_SYSTEM_BYTES / MIB
        );
        let mut bytes = stub.with(&parts)?;
        if let Some((key, certificate)) = &self.signer {
            progress("Signing", 0, 1);
            bytes = programs::sign(&bytes, key, certificate).await?;
        }
        Ok(System {
            bytes,
            pcr11: data_encoding::HEXLOWER.encode(&stub.pcr11(&parts).0),
            kernel_version,
        })
    }
}
