//! Builds a disk image whose operating system is Hearth, without root, for x86-64 with UEFI.
//!
//! A [`Recipe`] gives a [`System`]: one unified kernel image, with the programs of this machine and the
//! libraries that they need. No time, owner or random number goes in, so the same files give the same bytes.

mod disk;
mod extract;
mod firmware;
mod input;
mod installer;
mod modules;
mod programs;
mod root;
mod slot;
mod uki;

use std::path::PathBuf;

use anyhow::{Context as _, ensure};
pub use disk::{SECTOR_SIZES, check_image, install, put_node_file, read_table, replace_node_file};
pub use extract::read_system;
use hearth_model::image::{MIB, SLOT_BYTES};
use input::read;
pub use installer::{INSTALLER_LABEL, INSTALLER_NODE_FILE, INSTALLER_SYSTEM, Installer};
pub use programs::libraries_of;
use root::Root;
pub use slot::{SYSTEM_PATH, Slot};
pub use uki::{System, authenticode, measure};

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
    /// A directory such as `/lib/firmware`, for the files that the modules ask for.
    pub firmware: Option<PathBuf>,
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
            firmware: None,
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
        Ok(self.assemble(None, progress).await?.0)
    }

    /// Builds a system, and an installer that writes it and the node file to a disk.
    pub async fn build_installer(
        &self,
        node_file: &[u8],
        progress: Progress<'_>,
    ) -> anyhow::Result<(System, Installer)> {
        let (system, bytes) = self.assemble(Some(node_file), progress).await?;
        Ok((system, Installer { bytes }))
    }

    /// With no node file, the installer is empty.
    async fn assemble(
        &self,
        node_file: Option<&[u8]>,
        progress: Progress<'_>,
    ) -> anyhow::Result<(System, Vec<u8>)> {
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
        let modules =
            modules::add(&mut root, &self.modules, &kernel_version, &self.extra_modules).await?;
        let firmware = match &self.firmware {
            Some(dir) => firmware::add(&mut root, dir, &modules).await?,
            None => Vec::new(),
        };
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
            "the system has {} MiB, and its slot has room for {}; use a kernel with fewer modules, or fewer firmware files",
            size / MIB,
            MAX_SYSTEM_BYTES / MIB
        );
        let link = async |parts: &uki::Parts<'_>| {
            let bytes = stub.with(parts)?;
            let Some((key, certificate)) = &self.signer else { return Ok(bytes) };
            progress("Signing", 0, 1);
            programs::sign(&bytes, key, certificate).await
        };
        let (bytes, mut installer) = (link(&parts).await?, Vec::new());
        if let Some(node_file) = node_file {
            let mut more = Root::default();
            more.file(INSTALLER_SYSTEM, bytes.clone());
            more.file(INSTALLER_NODE_FILE, node_file.into());
            // The kernel unpacks one archive after another.
            let initrd =
                [initrd.as_slice(), &more.pack(|done, all| progress("Packing", done, all))?]
                    .concat();
            let os_release = os_release.replace(root::TAKES_UPDATES, root::IS_INSTALLER);
            installer =
                link(&uki::Parts { initrd: &initrd, os_release: os_release.as_bytes(), ..parts })
                    .await?;
        }
        let pcr11 = data_encoding::HEXLOWER.encode(&stub.pcr11(&parts).0);
        Ok((System { bytes, pcr11, kernel_version, firmware }, installer))
    }
}
