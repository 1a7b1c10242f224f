//! Ends every pod, with no help from the kubelet or containerd: either may be what has failed. This blocks.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use procfs::process::{Process, all_processes};
use rustix::mount::UnmountFlags;
use rustix::process::{Pid, Signal, kill_process};

use super::machine::run_file;

/// Under the run directory: containerd's socket, its tasks, and the pods' network namespaces and addresses.
pub(super) const STATE: &str = "containerd";
const SHIM_GROUP: &str = "hearth-shims";
const DEADLINE: Duration = Duration::from_secs(10);

pub(super) fn containerd_socket() -> String {
    run_file(STATE).join("containerd.sock").display().to_string()
}

/// Makes a control group for the shims, and returns its name, or none. When systemd stops the daemon, it kills what is
/// left in the daemon's group.
pub(super) fn make_shim_group() -> String {
    let top = Path::new("/sys/fs/cgroup");
    let hierarchy =
        if top.join("cgroup.controllers").exists() { top.into() } else { top.join("systemd") };
    let is_made = hierarchy.join("cgroup.procs").exists()
        && std::fs::create_dir_all(hierarchy.join(SHIM_GROUP)).is_ok();
    if is_made { format!("/{SHIM_GROUP}") } else { String::new() }
}

/// Then unmounts these directories, and all that is below them.
pub(super) fn end(dirs: &[PathBuf]) -> anyhow::Result<()> {
    kill_shims()?;
    let mounts =
        Process::myself().and_then(|own| own.mountinfo()).context("cannot list the mounts")?;
    for mount in mounts.0.iter().rev() {
        if dirs.iter().any(|dir| mount.mount_point.starts_with(dir)) {
            // A share that does not answer must not hold this up. One that has gone with its parent is no error.
            let _ = rustix::mount::unmount(&mount.mount_point, UnmountFlags::DETACH);
        } else if mount.fs_type.starts_with("cgroup") {
            ["kubepods", SHIM_GROUP]
                .iter()
                .for_each(|name| remove_groups(&mount.mount_point.join(name)));
        }
    }
    Ok(())
}

/// A shim adopts the orphans of its containers, so one with no children has nothing left.
fn kill_shims() -> anyhow::Result<()> {
    let (socket, start) = (containerd_socket(), Instant::now());
    let is_shim = |process: &Process| {
        let is_own = |words: Vec<String>| {
            words.first().is_some_and(|program| program.contains("containerd-shim"))
                && words.contains(&socket)
        };
        process.uid().is_ok_and(|uid| uid == 0) && process.cmdline().is_ok_and(is_own)
    };
    loop {
        let living =
            all_processes()?.flatten().filter_map(|process| Some((process.stat().ok()?, process)));
        let living: Vec<_> = living
            .filter(|(stat, _)| stat.state != 'Z')
            .map(|(stat, process)| (stat.pid, stat.ppid, is_shim(&process)))
            .collect();
        let shims: BTreeSet<_> =
            living.iter().filter(|(_, _, is_shim)| *is_shim).map(|(pid, ..)| *pid).collect();
        let children: BTreeSet<_> = living
            .iter()
            .filter(|(_, parent, _)| shims.contains(parent))
            .map(|(pid, ..)| *pid)
            .collect();
        if shims.is_empty() {
            return Ok(());
        }
        ensure!(
            start.elapsed() < DEADLINE,
            "some processes of the pods do not end, even on SIGKILL"
        );
        for pid in
            if children.is_empty() { shims } else { children }.into_iter().filter_map(Pid::from_raw)
        {
            // It fails if the process has just ended.
            let _ = kill_process(pid, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The kernel refuses to remove a group that has a process.
fn remove_groups(dir: &Path) {
    hearth_files::list(dir)
        .iter()
        .flatten()
        .filter(|path| path.is_dir())
        .for_each(|path| remove_groups(path));
    let _ = std::fs::remove_dir(dir);
}
