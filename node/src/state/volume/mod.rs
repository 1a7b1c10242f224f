//! `data/` as a LUKS2 volume, through cryptsetup.

mod contents;

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail, ensure};
use contents::Contents;
pub(crate) use contents::{begins_at, clear_unused};
use hearth_model::{NodeId, StorageMode};
use hearth_pki::SecretKey;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::state::storage::WrongKey;
use crate::state::tools::{self, Tool};

const CIPHER: &str = "aes-xts-plain64";
/// LUKS2 takes 16 MiB, and etcd's log 128 MiB.
pub(crate) const MIN_BYTES: u64 = 256 << 20;
/// dm-integrity has every sector written once. This is slower than any disk that works.
const SLOWEST_BYTES_A_SECOND: u64 = 1 << 20;
/// cryptsetup's exit code for a key that opens no slot.
const WRONG_KEY: i32 = 2;

/// The block device that `--data-device` names.
#[derive(Clone)]
pub(crate) struct Device(pub PathBuf);

/// One node's volume, which may be yet to be made.
pub(crate) struct Volume {
    pub device: Device,
    pub node: NodeId,
    pub mode: StorageMode,
    pub mount_point: PathBuf,
}

impl Device {
    /// Checks that a new node could make its volume here.
    pub async fn check_fit(&self) -> anyhow::Result<()> {
        match self.contents().await? {
            Contents::Blank => {}
            contents => return Err(self.occupied(contents)),
        }
        let (path, size) = (self.0.display(), self.size().await?);
        ensure!(self.0.metadata()?.file_type().is_block_device(), "{path} is not a block device");
        ensure!(size >= MIN_BYTES, "{path} is too small; a volume needs {} MiB", MIN_BYTES >> 20);
        self.write(|_| Ok(())).await?;
        File::open("/dev/mapper/control").context(
            "cannot open /dev/mapper/control; a volume needs root, and a kernel with dm-crypt",
        )?;
        tools::CRYPTSETUP.with(["--version"]).run().await?;
        Ok(tools::MKE2FS.with(["-V"]).run().await.map(drop)?)
    }

    /// The node whose volume it has, finished or not.
    pub async fn owner(&self) -> anyhow::Result<Option<NodeId>> {
        Ok(self.contents().await?.node())
    }

    /// Makes it blank if it has a volume: this node's, or with `None` an unfinished one. Returns whether it had one.
    pub async fn wipe(&self, node: Option<NodeId>, mount_point: &Path) -> anyhow::Result<bool> {
        let contents = self.contents().await?;
        let Some(owner) = contents.node() else {
            ensure!(
                contents == Contents::Blank,
                "{} holds no volume of this release of Hearth, so nothing is wiped; check --data-device",
                self.0.display()
            );
            return Ok(false);
        };
        if node.map_or(contents == Contents::Volume(owner), |node| node != owner) {
            let state =
                node.map_or("names no node".into(), |node| format!("belongs to node {node}"));
            bail!(
                "{} holds the volume of node {owner}, and the state directory {state}, so nothing is wiped; \
                 check --state-dir and --data-device, or confirm with --volume-of {owner}",
                self.0.display()
            );
        }
        self.close(mount_point).await?;
        self.write(move |device| contents::wipe(device, owner)).await.map(|()| true)
    }

    /// Makes it blank, whatever it holds.
    pub async fn wipe_any(&self, mount_point: &Path) -> anyhow::Result<()> {
        // The mark of a wipe in progress names a node, and any will do.
        let owner = self
            .owner()
            .await?
            .unwrap_or_else(|| hearth_pki::PrivateKey::generate().public().node_id());
        self.close(mount_point).await?;
        self.write(move |device| contents::wipe(device, owner)).await
    }

    /// Unmounts it, and takes its key out of the kernel. This also clears up after a daemon that was killed.
    async fn close(&self, mount_point: &Path) -> anyhow::Result<()> {
        let number = self.0.metadata()?.rdev();
        let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
        while let Some(name) = topmost_mapping(format!("/sys/dev/block/{major}:{minor}").as_ref()) {
            ensure!(
                name.starts_with("hearth-") || name.starts_with("temporary-cryptsetup-"),
                "{} is open as /dev/mapper/{name}; close that mapping",
                self.0.display()
            );
            let at = mount_point.to_owned();
            let unmount = move || rustix::mount::unmount(at, UnmountFlags::empty());
            match tokio::task::spawn_blocking(unmount).await? {
                Ok(()) | Err(Errno::INVAL | Errno::NOENT) => {}
                Err(error) => bail!("cannot unmount {}: {error}", mount_point.display()),
            }
            tools::CRYPTSETUP.with(["close", &name]).run().await?;
        }
        Ok(())
    }

    fn occupied(&self, contents: Contents) -> anyhow::Error {
        let path = self.0.display();
        match contents {
            Contents::Blank => anyhow!(
                "{path} is blank, and this node's volume is never made again; attach the node's own disk again, \
                 or wipe the node with `hearthd reset`"
            ),
            Contents::Volume(node) | Contents::Unfinished(node) => anyhow!(
                "{path} holds the volume of node {node}, and was not changed; use the device with that node's state \
                 directory, or wipe it with `hearthd reset --data-device {path} --volume-of {node}`"
            ),
            Contents::Newer => {
                anyhow!("{path} holds a volume that is newer than this release; upgrade hearthd")
            }
            Contents::Other => anyhow!(
                "{path} holds something other than a Hearth volume, and is never formatted; check \
                 --data-device. A device is blank once its first and last MiB are zeros"
            ),
        }
    }

    async fn contents(&self) -> anyhow::Result<Contents> {
        self.access("read", File::options().read(true).clone(), Contents::of).await
    }

    async fn size(&self) -> anyhow::Result<u64> {
        self.access("read", File::options().read(true).clone(), contents::size).await
    }

    /// This fails while the device is mounted or mapped.
    async fn write(
        &self,
        work: impl FnOnce(&File) -> io::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(OFlags::EXCL.bits().cast_signed());
        self.access("write to", options, work).await
    }

    async fn access<T: Send + 'static>(
        &self,
        verb: &str,
        options: std::fs::OpenOptions,
        work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let path = self.0.clone();
        let done = tokio::task::spawn_blocking(move || work(&options.open(path)?)).await?;
        done.with_context(|| format!("cannot {verb} the data device {}", self.0.display()))
    }
}

impl Volume {
    /// Checks, without the key, that it is there.
    pub async fn check(&self) -> anyhow::Result<()> {
        match self.device.contents().await? {
            Contents::Volume(node) if node == self.node => Ok(()),
            contents => Err(self.device.occupied(contents)),
        }
    }

    /// Makes it unless it is there. What was interrupted is begun again.
    pub async fn make(&self, key: &SecretKey) -> anyhow::Result<()> {
        match self.device.contents().await? {
            Contents::Blank => {}
            Contents::Unfinished(node) if node == self.node => self.close().await?,
            _ => return self.check().await,
        }
        let (node, size) = (self.node, self.device.size().await?);
        tracing::info!("making the {} volume on {}", self.mode, self.device.0.display());
        self.device.write(move |device| contents::claim(device, node)).await?;

        // The key is random, so stretching it would gain nothing.
        let mut format = self.labelled("luksFormat", contents::UNFINISHED).with_key(key);
        format = format.with(["--type=luks2", "--pbkdf=pbkdf2", "--pbkdf-force-iterations=1000"]);
        format = format.with(["--cipher", CIPHER, "--key-size=512"]);
        if self.mode == StorageMode::Authenticated {
            tracing::info!("this writes all of the device's {} MiB once", size >> 20);
            format = format.with(["--integrity=hmac-sha256"]);
            format = format.with(size.is_multiple_of(4096).then_some("--sector-size=4096"));
        }
        let time_limit = Duration::from_secs(size / SLOWEST_BYTES_A_SECOND);
        format.allow(time_limit).run().await?;
        hearth_faults::point(format_args!("volume: formatted"));
        self.device.write(contents::release).await?;

        self.map(key).await?;
        hearth_faults::point(format_args!("volume: mapped"));
        tools::make_ext4(&self.mapped(), 0, "hearth-data").allow(time_limit).run().await?;
        self.close().await?;
        hearth_faults::point(format_args!("volume: file system made"));
        self.labelled("config", contents::FINISHED).run().await?;
        hearth_faults::point(format_args!("volume: finished"));
        Ok(())
    }

    pub async fn open(&self, key: &SecretKey) -> anyhow::Result<()> {
        self.check().await?;
        self.close().await?;
        self.map(key).await?;
        hearth_files::create_dir(&self.mount_point)?;
        let (from, at) = (self.mapped(), self.mount_point.clone());
        let mount = move || {
            let flags = MountFlags::NODEV | MountFlags::NOSUID;
            rustix::mount::mount(from, &at, "ext4", flags, c"errors=remount-ro")?;
            rustix::fs::chmod(at, rustix::fs::Mode::RWXU)
        };
        tokio::task::spawn_blocking(mount).await?.with_context(|| {
            format!(
                "the volume on {} opens, but cannot be mounted; the kernel's log says why",
                self.device.0.display()
            )
        })
    }

    pub async fn close(&self) -> anyhow::Result<()> {
        if self.is_there().await { self.device.close(&self.mount_point).await } else { Ok(()) }
    }

    /// After this no key opens it.
    pub async fn destroy_key_slot(&self) -> anyhow::Result<()> {
        if self.is_there().await {
            self.cryptsetup("erase").run().await?;
            tracing::warn!(
                "the key slot of the volume on {} is destroyed",
                self.device.0.display()
            );
        }
        Ok(())
    }

    async fn is_there(&self) -> bool {
        self.device.contents().await.is_ok_and(|contents| contents.node() == Some(self.node))
    }

    async fn map(&self, key: &SecretKey) -> anyhow::Result<()> {
        let path = self.device.0.display();
        let open = self.cryptsetup("open").with([self.name()]).with_key(key).run().await;
        if open.as_ref().is_err_and(|error| error.code == Some(WRONG_KEY)) {
            bail!(WrongKey(format!(
                "the volume on {path} does not open with this node's keys, and was not changed"
            )));
        }
        open?;
        // LUKS2 does not authenticate its header, so whoever had the disk could have weakened the cipher.
        let status = tools::CRYPTSETUP.with(["status", &self.name()]).run().await?;
        let has = |words| status.lines().any(|line| line.split_whitespace().eq::<[_; 2]>(words));
        let needs_integrity = self.mode == StorageMode::Authenticated;
        if !has(["cipher:", CIPHER]) || needs_integrity && !has(["integrity:", "hmac(sha256)"]) {
            self.close().await?;
            bail!("the header of the volume on {path} has been altered: it is not {}", self.mode);
        }
        Ok(())
    }

    fn cryptsetup(&self, action: &str) -> Tool {
        tools::CRYPTSETUP.with(["--batch-mode", action]).with([&self.device.0])
    }

    fn labelled(&self, action: &str, label: &str) -> Tool {
        self.cryptsetup(action).with(["--label", label, "--subsystem", &self.node.to_string()])
    }

    fn name(&self) -> String {
        format!("hearth-{}", self.node)
    }

    fn mapped(&self) -> PathBuf {
        Path::new("/dev/mapper").join(self.name())
    }
}

/// The name of the last in the stack of mappings on a device, given its directory in sysfs.
fn topmost_mapping(device: &Path) -> Option<String> {
    let holder = hearth_files::list(&device.join("holders")).ok()?.into_iter().next()?;
    topmost_mapping(&holder)
        .or_else(|| Some(std::fs::read_to_string(holder.join("dm/name")).ok()?.trim().into()))
}
