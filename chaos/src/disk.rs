//! A machine's disk: a small file system in memory, mounted at its state directory.
//!
//! For true power cuts it is ext4 on a loop device. The image lies in a tmpfs at the same path, under the
//! ext4. So nothing here ever reaches a file system of the real machine, not even between two mounts.
//! `mount -o loop` sets autoclear, so the device is freed with the campaign's mount namespace.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use hearth_launcher::shell;
use rustix::fs::{FallocateFlags, fallocate, major, statvfs};
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};
use rustix::mount::{UnmountFlags, unmount};

use crate::history::lock;
use crate::pause;

/// The file that fills a disk.
pub const BALLAST: &str = "ballast";

const SIZE_MIB: u64 = 500;

/// Each service's mount namespace has a copy of every machine's mounts. Only below a shared mount does an unmount
/// reach those copies. Otherwise they would keep the ext4 alive through a power cut.
const TMPFS: &str = r#"mkdir -p "$1"; mount -t tmpfs -o "size=$(($2 + 12))m,mode=700" tmpfs "$1"
    mount --make-shared "$1""#;
const FORMAT: &str =
    r#"mkfs.ext4 -q -b 4096 -m 0 -E lazy_itable_init=1,lazy_journal_init=1 "$1/image" "$2"M"#;
/// `mount` would use a loop device that is still attached, and so give back the ext4 that was shut down.
const IS_DETACHED: &str = r#"devices=$(losetup -j "$1/image"); [ -z "$devices" ]"#;
/// By default ext4 commits every 5 s, and flushes a file that is renamed. Both would hide a missing `fsync`.
const MOUNT: &str = r#"mount -t ext4 -o loop,commit=600,noauto_da_alloc,noinit_itable,errors=continue "$1/image" "$1"
    chmod 700 "$1"; sync "$1""#;

const LOOP_MAJOR: u32 = 7;
const EXT4_IOC_SHUTDOWN: Opcode = opcode::read::<u32>(b'X', 125);
const EXT4_GOING_FLAGS_NOLOGFLUSH: u32 = 2;
const PATIENCE: Duration = Duration::from_mins(1);

pub struct Disk {
    path: PathBuf,
    is_loop_device: bool,
    size_mib: u64,
    /// Held while the file system is away, and by whatever must not find it so.
    mount: Mutex<()>,
}

impl Disk {
    /// Whether this user can make such a disk here. It tries, in a mount namespace that ends at once.
    pub fn try_loop_device() -> anyhow::Result<()> {
        let script = format!("PATH=$PATH:/usr/sbin:/sbin\n{TMPFS}\n{FORMAT}\n{MOUNT}");
        let size = SIZE_MIB.to_string();
        let output = Command::new("unshare")
            .args(["-m", "sh", "-ec", &script, "sh", "/run", &size])
            .output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", errors.lines().next().unwrap_or_default());
        Ok(())
    }

    pub fn new(path: PathBuf, is_loop_device: bool, extra_mib: u64) -> anyhow::Result<Self> {
        let disk =
            Self { path, is_loop_device, size_mib: SIZE_MIB + extra_mib, mount: Mutex::default() };
        disk.run(TMPFS)?;
        if is_loop_device {
            disk.run(FORMAT)?;
            patiently(|| disk.run(MOUNT))?;
        }
        Ok(disk)
    }

    /// Drops all that is not synced, if it is a loop device. Returns whether a write of its own was lost,
    /// which it is unless something has just synced every file system.
    pub fn cut_power(&self) -> anyhow::Result<bool> {
        if !self.is_loop_device {
            return Ok(false);
        }
        let (_turn, sample) = (lock(&self.mount), self.path.join("unsynced"));
        // The disk may be full.
        let is_written = std::fs::write(&sample, "sample").is_ok();
        self.shut_down()?;
        // Another thread may be reading a file here, or have forked while it did.
        patiently(|| Ok(unmount(&self.path, UnmountFlags::empty())?))?;
        patiently(|| self.run(IS_DETACHED))?;
        patiently(|| self.run(MOUNT))?;
        let is_kept = std::fs::read(&sample).is_ok_and(|bytes| bytes == b"sample");
        let _ = std::fs::remove_file(sample);
        Ok(is_written && !is_kept)
    }

    /// Has ext4 stop writing at one instant, with its journal and its dirty pages as they are. That is how
    /// the kernel's own tests cut the power; a copy of the image would be of many instants.
    #[allow(unsafe_code)]
    fn shut_down(&self) -> anyhow::Result<()> {
        let root = File::open(&self.path)?;
        let (device, outer) = (root.metadata()?.dev(), self.path.join("..").metadata()?.dev());
        ensure!(
            major(device) == LOOP_MAJOR && device != outer,
            "{} is not on the campaign's loop device",
            self.path.display()
        );
        // SAFETY: this request reads one `u32`, and writes nothing.
        unsafe { ioctl(&root, Setter::<EXT4_IOC_SHUTDOWN, u32>::new(EXT4_GOING_FLAGS_NOLOGFLUSH)) }
            .context("cannot shut the file system down")
    }

    /// Takes all the room that is free.
    pub fn fill(&self) -> anyhow::Result<()> {
        let _turn = lock(&self.mount);
        let ballast = File::options().create(true).append(true).open(self.path.join(BALLAST))?;
        let disk = statvfs(&self.path)?;
        let mut blocks = disk.f_bavail;
        // What is free may change meanwhile, and ext4 needs some of it for itself.
        while blocks > 0 {
            let end = ballast.metadata()?.len();
            match fallocate(&ballast, FallocateFlags::empty(), end, blocks * disk.f_frsize) {
                Ok(()) => blocks = statvfs(&self.path)?.f_bavail,
                Err(_) => blocks /= 2,
            }
        }
        Ok(ballast.sync_all()?)
    }

    pub fn make_room(&self) -> anyhow::Result<()> {
        let _turn = lock(&self.mount);
        std::fs::remove_file(self.path.join(BALLAST))?;
        // Or the next power cut would bring it back.
        Ok(File::open(&self.path)?.sync_all()?)
    }

    fn run(&self, script: &str) -> anyhow::Result<()> {
        shell(script, &[self.path.as_os_str(), self.size_mib.to_string().as_ref()])
    }
}

/// Loop devices belong to the whole machine, so another program may take the one that was found free.
fn patiently(step: impl Fn() -> anyhow::Result<()>) -> anyhow::Result<()> {
    let start = Instant::now();
    while let Err(error) = step() {
        if start.elapsed() > PATIENCE {
            return Err(error);
        }
        pause(20);
    }
    Ok(())
}
