//! What a service sees of the node's state directory: its own data, and its files in memory.
//!
//! A service that is not root gets a mount namespace that hides the rest of that directory. Root could undo the
//! hiding, and a kubelet must mount for the whole machine. So a root service keeps the machine's namespace.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use nix::sched::CloneFlags;
use nix::unistd::Uid;
use rustix::fs::Mode;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};

use super::identity::Identity;
use super::ownership::hand_over;
use super::{Files, Plan, Update};

const RUN_DIR_SIZE: &str = "16m";

pub(super) struct View {
    run_dir: PathBuf,
    /// A killed daemon's shim may still be clearing up when the next one starts.
    _turn: File,
}

impl View {
    pub fn enter(plan: &Plan, identity: &Identity) -> anyhow::Result<Self> {
        hearth_files::create_dir(&plan.data_dir)?;
        hearth_files::create_dir(&plan.run_dir)?;
        let turn = File::create(plan.run_dir.with_extension("lock"))?;
        turn.lock()?;
        let view = Self { run_dir: plan.run_dir.clone(), _turn: turn };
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
        if !identity.is_root() {
            hide(plan, identity).context(
                "cannot hide the node's keys from the service; hearthd needs CAP_SYS_ADMIN, or permission to make user namespaces",
            )?;
        }
        let options =
            format!("size={RUN_DIR_SIZE},mode=700,uid={},gid={}", identity.uid, identity.gid);
        mount_memory(&plan.run_dir, &options)
            .with_context(|| format!("cannot mount a tmpfs at {}", plan.run_dir.display()))?;
        Ok(view)
    }

    /// Each file is replaced in one step.
    pub fn write(&self, files: &Files) -> anyhow::Result<()> {
        hearth_files::create_dir(&self.run_dir.join("secrets"))?;
        for (name, contents) in files {
            hearth_files::replace(&self.run_dir.join(name), &contents.0)?;
        }
        Ok(())
    }

    pub fn update(&self, update: &Update) -> anyhow::Result<()> {
        self.write(&update.changed)?;
        for name in &update.removed {
            hearth_files::remove(&self.run_dir.join(name))?;
        }
        Ok(())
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

fn hide(plan: &Plan, identity: &Identity) -> anyhow::Result<()> {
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
    for dir in elsewhere.iter().map(PathBuf::as_path).chain([cover]).filter(|dir| dir.exists()) {
        mount_memory(dir, "size=64k,mode=755")?;
    }
    for dir in [&plan.data_dir, &plan.run_dir] {
        fs::create_dir_all(dir)?;
    }
    rustix::mount::mount_bind_recursive(
        format!("/proc/self/fd/{}", data.as_raw_fd()),
        &plan.data_dir,
    )?;
    Ok(fs::set_permissions(cover, Permissions::from_mode(0o555))?)
}

fn mount_memory(at: &Path, options: &str) -> anyhow::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    Ok(rustix::mount::mount("hearth", at, "tmpfs", flags, CString::new(options)?.as_c_str())?)
}
