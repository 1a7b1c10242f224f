//! What a service sees of the node's state directory: its own data, and its files in memory.
//!
//! A service that is not root gets a mount namespace that hides the rest of that directory. Root could undo the
//! hiding, and a kubelet must mount for the whole machine. So a root service keeps the machine's namespace, unless
//! it needs mounts of its own.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use hearth_model::service::PEERS_DIR;
use nix::sched::CloneFlags;
use nix::unistd::Uid;
use rustix::fs::{Mode, OFlags, StatVfsMountFlags};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};

use super::identity::Identity;
use super::ownership::hand_over;
use super::{Files, HOSTS, Plan, Update};

pub(super) const ETC_HOSTS: &str = "/etc/hosts";
const RUN_DIR_SIZE: &str = "16m";

pub(super) struct View {
    run_dir: PathBuf,
    /// Its tmpfs. The path may lead through directories that the service's user cannot enter.
    mounted: Option<File>,
    /// The machine's own `/etc/hosts`, which follows the lines for the service's peers.
    machine_hosts: Vec<u8>,
    /// A killed daemon's shim may still be clearing up when the next one starts.
    _turn: File,
}

impl View {
    pub fn enter(plan: &Plan, identity: &Identity) -> anyhow::Result<Self> {
        hearth_files::create_dir(&plan.data_dir)?;
        hearth_files::create_dir(&plan.run_dir)?;
        let turn = File::create(plan.run_dir.with_extension("lock"))?;
        turn.lock()?;
        let machine_hosts =
            if plan.has_hosts { fs::read(ETC_HOSTS).unwrap_or_default() } else { Vec::new() };
        let mut view =
            Self { run_dir: plan.run_dir.clone(), mounted: None, machine_hosts, _turn: turn };
        view.unmount();
        let owner = plan.data_dir.metadata()?;
        if Uid::effective().is_root()
            && (owner.uid(), owner.gid()) != (identity.uid.as_raw(), identity.gid.as_raw())
        {
            // The directory itself may be a link to a disk of the operator's.
            hand_over(&plan.data_dir.canonicalize()?, identity).with_context(|| {
                format!("cannot give {} to {}", plan.data_dir.display(), identity.name)
            })?;
        }
        rustix::process::umask(Mode::from_raw_mode(0o022));
        if !identity.is_root() || plan.artifact.is_some() || plan.image.is_some() || plan.has_hosts
        {
            isolate(plan, identity).context(
                "cannot hide the node's keys from the service; hearthd needs CAP_SYS_ADMIN, or permission to make user namespaces",
            )?;
        }
        let options =
            format!("size={RUN_DIR_SIZE},mode=700,uid={},gid={}", identity.uid, identity.gid);
        mount_memory(&plan.run_dir, &options)
            .with_context(|| format!("cannot mount a tmpfs at {}", plan.run_dir.display()))?;
        let top = PathBuf::from(path_of(view.mounted.insert(File::open(&plan.run_dir)?)));
        identity.act(|| Ok(hearth_files::create_dir(&top.join("secrets"))?))?;
        if plan.has_hosts {
            let hosts = top.join(HOSTS);
            identity.act(|| {
                fs::create_dir(top.join(PEERS_DIR))?;
                Ok(fs::write(&hosts, "")?)
            })?;
            if plan.image.is_none() {
                rustix::mount::mount_bind(&hosts, ETC_HOSTS)
                    .with_context(|| format!("cannot give it an {ETC_HOSTS} of its own"))?;
            }
        }
        Ok(view)
    }

    /// Each file is replaced in one step.
    pub fn write(&self, files: &Files) -> anyhow::Result<()> {
        for (name, contents) in files {
            let (_dir, path) = self.locate(name)?;
            if name == HOSTS {
                overwrite(&path, [&contents.0[..], &self.machine_hosts].concat())?;
            } else {
                hearth_files::replace(&path, &contents.0)?;
            }
        }
        Ok(())
    }

    pub fn update(&self, update: &Update) -> anyhow::Result<()> {
        self.write(&update.changed)?;
        for name in &update.removed {
            let (_dir, path) = self.locate(name)?;
            hearth_files::remove(&path)?;
        }
        Ok(())
    }

    /// A path to one of the files, which is good while the directory is open. The service can put a link in place of
    /// a directory, and a container's link would lead into the machine's own files here.
    fn locate(&self, name: &str) -> anyhow::Result<(File, PathBuf)> {
        let (parent, file) = name.split_once('/').unwrap_or((".", name));
        let top = self.mounted.as_ref().context("the run directory is not mounted")?;
        let _ = rustix::fs::mkdirat(top, parent, Mode::RWXU);
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let dir = File::from(
            rustix::fs::openat(top, parent, flags, Mode::empty())
                .with_context(|| format!("cannot open {parent} in its run directory"))?,
        );
        let path = Path::new(&path_of(&dir)).join(file);
        Ok((dir, path))
    }

    /// It fails when there is nothing to do.
    fn unmount(&self) {
        let _ = rustix::mount::unmount(&self.run_dir, UnmountFlags::DETACH);
    }
}

impl Drop for View {
    fn drop(&mut self) {
        self.unmount();
    }
}

/// A mount shows one file and not a name, so the file stays. It is never shorter than what a reader is reading.
fn overwrite(path: &Path, mut contents: Vec<u8>) -> anyhow::Result<()> {
    let file = File::options()
        .write(true)
        .custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed())
        .open(path)?;
    contents.resize(contents.len().max(file.metadata()?.len().try_into()?), b'\n');
    Ok(file.write_all_at(&contents, 0)?)
}

fn isolate(plan: &Plan, identity: &Identity) -> anyhow::Result<()> {
    // A directory that the user cannot enter is covered too, which hides nothing more and clears the way.
    let is_shut = |dir: &&Path| dir.metadata().is_ok_and(|dir| !identity.can_enter(&dir));
    let above = plan.state_dir.ancestors().filter(|dir| dir.parent().is_some());
    let cover = above.filter(is_shut).last().unwrap_or(&plan.state_dir);
    // These may be links to other disks.
    let real = ["boot", "data", "run"].map(|dir| plan.state_dir.join(dir).canonicalize());
    let elsewhere: Vec<_> =
        real.into_iter().flatten().filter(|dir| !dir.starts_with(cover)).collect();
    if Uid::effective().is_root() {
        nix::sched::unshare(CloneFlags::CLONE_NEWNS)?;
    } else {
        nix::sched::unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{0} {0} 1", identity.uid))?;
        fs::write("/proc/self/gid_map", format!("{0} {0} 1", identity.gid))?;
    }
    rustix::mount::mount_change(
        "/",
        MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
    )?;
    let data = File::open(&plan.data_dir)?;
    let artifact = plan
        .artifact
        .as_ref()
        .map(|(dir, seen_at)| File::open(dir).map(|dir| (dir, seen_at)))
        .transpose()?;
    // A container sees only its own root.
    let hides = !identity.is_root() && plan.image.is_none();
    if hides {
        for dir in elsewhere.iter().map(PathBuf::as_path).chain([cover]).filter(|dir| dir.exists())
        {
            mount_memory(dir, "size=64k,mode=755")?;
        }
        for dir in [&plan.data_dir, &plan.run_dir] {
            fs::create_dir_all(dir)?;
        }
        rustix::mount::mount_bind_recursive(path_of(&data), &plan.data_dir)?;
    }
    if let Some((dir, seen_at)) = artifact {
        fs::create_dir_all(seen_at)?;
        rustix::mount::mount_bind(path_of(&dir), seen_at)?;
        // An image's state partition runs no programs, and only root may lift that.
        let keeps_noexec = !Uid::effective().is_root()
            && rustix::fs::fstatvfs(&dir)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
        let flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
        rustix::mount::mount_remount(
            seen_at,
            if keeps_noexec { flags | MountFlags::NOEXEC } else { flags },
            "",
        )?;
    }
    if hides {
        fs::set_permissions(cover, Permissions::from_mode(0o555))?;
    }
    Ok(())
}

/// It leads to the file even where a mount covers that, and has no character that mount options treat specially.
pub(super) fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

pub(super) fn mount_memory(at: &Path, options: &str) -> anyhow::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    Ok(rustix::mount::mount("hearth", at, "tmpfs", flags, CString::new(options)?.as_c_str())?)
}
