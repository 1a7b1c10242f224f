//! The control groups that a killed daemon has left. Under systemd, that removes them.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// For the services' processes to go.
const PATIENCE: Duration = Duration::from_secs(5);

/// The daemon must have been in this process's own groups.
pub(crate) fn remove_groups(state_dir: &Path) {
    let (Ok(dir), Ok(groups)) =
        (state_dir.metadata(), procfs::process::Process::myself().and_then(|own| own.cgroups()))
    else {
        return;
    };
    let start = Instant::now();
    for group in groups {
        let own = Path::new("/sys/fs/cgroup")
            .join(group.controllers.join(","))
            .join(group.pathname.trim_start_matches('/'));
        let all = own.join(format!("hearth-{}-{}", dir.dev(), dir.ino()));
        while all.exists() && start.elapsed() < PATIENCE {
            hearth_files::list(&all)
                .iter()
                .flatten()
                .chain([&all])
                .for_each(|path| drop(std::fs::remove_dir(path)));
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
