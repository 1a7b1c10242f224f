//! Checks the machine every few seconds, for two faults that raise no event: a disk that has become read-only, and a
//! clock that has been stepped. It writes nothing to the disk.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use hearth_curator::Curator;
use hearth_supervisor::{Context, Latest};
use jiff::Timestamp;
use rustix::fs::StatVfsMountFlags;
use tokio::sync::watch;

use crate::state::Layout;
use crate::status::{StatusBoard, Topic};
use crate::workers::LEAST_CLOCK_STEP;

const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Checks {
    pub layout: Layout,
    pub status: StatusBoard,
    pub curator: Latest<Curator>,
    /// Changed here, when the wall clock is stepped.
    pub clock_steps: watch::Sender<()>,
}

pub(crate) async fn run(checks: Checks, context: Context) -> anyhow::Result<()> {
    context.healthy();
    // Side by side, since a failing disk may not answer for a long time.
    tokio::select! {
        ended = watch_disks(&checks) => ended,
        ended = watch_clock(&checks) => ended,
    }
}

async fn watch_disks(checks: &Checks) -> anyhow::Result<()> {
    loop {
        let layout = checks.layout.clone();
        let found = tokio::task::spawn_blocking(move || first_read_only(&layout)).await?;
        let describe = |dir: PathBuf| {
            format!(
                "read-only disk: nothing can be saved in {}; look for a disk error in the kernel's log, \
                 repair the file system, and mount it read-write",
                dir.display()
            )
        };
        checks.status.note(Topic::ReadOnly, found.map(describe));
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Each of these directories may be a disk of its own.
fn first_read_only(layout: &Layout) -> Option<PathBuf> {
    let places = [
        (layout.boot(), layout.sealed()),
        (layout.data(), layout.vault()),
        (layout.etcd(), layout.etcd().join("member/snap/db")),
    ];
    places.into_iter().find(|(dir, file)| is_read_only(dir, file)).map(|(dir, _)| dir)
}

fn is_read_only(dir: &Path, file: &Path) -> bool {
    let has_flag =
        rustix::fs::statvfs(dir).is_ok_and(|disk| disk.f_flag.contains(StatVfsMountFlags::RDONLY));
    // Since Linux 6.12, ext4 sets no flag when an error stops its writes. From 6.15 it refuses to
    // open a file for writing.
    has_flag
        || (File::options().write(true).open(file))
            .is_err_and(|error| error.kind() == ErrorKind::ReadOnlyFilesystem)
}

async fn watch_clock(checks: &Checks) -> anyhow::Result<()> {
    loop {
        let (wall, monotonic) = (Timestamp::now(), Instant::now());
        tokio::time::sleep(INTERVAL).await;
        let passed = Timestamp::now().duration_since(wall);
        let step = passed.saturating_sub(monotonic.elapsed().try_into()?).unsigned_abs();
        if step >= LEAST_CLOCK_STEP {
            let step = hearth_model::format_duration(Duration::from_secs(step.as_secs()));
            tracing::warn!("this machine's clock has been stepped by {step}");
            checks.clock_steps.send_replace(());
        }
        let problem = checks.curator.get().and_then(|curator| curator.clock_problem());
        checks.status.note(Topic::MemberClock, problem);
    }
}
