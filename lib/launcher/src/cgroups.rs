//! The control groups that a killed daemon has left. Under systemd, that removes them.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// For the services' processes to go.
const PATIENCE: Duration = Duration::from_secs(5);

/// The daemon must have been in this process's own groups.
pub(crate) fn remove_groups(state_dir: &Path) {
    if let Ok(dir) = state_dir.metadata() {
        remove_named(&format!("hearth-{}-{}", dir.dev(), dir.ino()));
    }
}

/// Removes the group of this name, and all below it, from each of this process's own groups and from the top.
pub(crate) fn remove_named(name: &str) {
    let Ok(groups) = procfs::process::Process::myself().and_then(|own| own.cgroups()) else {
        return;
    };
    let (top, start) = (Path::new("/sys/fs/cgroup"), Instant::now());
    let own = |group: procfs::ProcessCGroup| {
        top.join(group.controllers.join(",").trim_start_matches("name="))
            .join(group.pathname.trim_start_matches('/'))
    };
    for all in groups.into_iter().map(own).chain([top.into()]).map(|parent| parent.join(name)) {
        while all.exists() && start.elapsed() < PATIENCE {
            remove_tree(&all);
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

fn remove_tree(group: &Path) {
    hearth_files::list(group)
        .iter()
        .flatten()
        .filter(|path| path.is_dir())
        .for_each(|path| remove_tree(path));
    // It fails while the group has a process.
    let _ = std::fs::remove_dir(group);
}
