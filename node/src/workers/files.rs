//! Checks the files that are read only at a boot or in an emergency, and writes them again from memory.
//! A running node can still do that, and one that has rebooted cannot.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use hearth_supervisor::Context;
use tokio::time::{Instant, sleep};

use crate::state::{Layout, SharedDirectory, Storage};
use crate::status::{StatusBoard, Topic};

/// How often it looks for a sign that a file has been written or removed.
const QUICK_CHECK: Duration = Duration::from_secs(5);
/// A file that seems untouched is read this often. The disk itself can change one with no trace.
const FULL_CHECK: Duration = Duration::from_hours(1);

pub(super) async fn run(
    (storage, directory, status): (Storage, SharedDirectory, StatusBoard),
    context: Context,
) -> anyhow::Result<()> {
    context.healthy();
    let (disks, mut checked) = (storage.disk().with(disks).await, None);
    loop {
        let traces = storage.disk().with(traces).await;
        let is_current =
            |(seen, time): &(_, Instant)| *seen == traces && time.elapsed() < FULL_CHECK;
        if !checked.as_ref().is_some_and(is_current) {
            let outcome = repair(&storage, &directory, disks.clone()).await;
            checked = outcome.is_ok().then(|| (traces, Instant::now()));
            let describe = |error| format!("a stored file is missing or damaged: {error:#}");
            status.note(Topic::Files, outcome.err().map(describe));
        }
        sleep(QUICK_CHECK).await;
    }
}

async fn repair(
    storage: &Storage,
    directory: &SharedDirectory,
    opened: Disks,
) -> anyhow::Result<()> {
    let own = storage.clone();
    let repair = move |layout: &Layout| {
        // Or keys would be written to whatever lies under a disk that has been unmounted.
        for ((dir, now), (_, before)) in disks(layout).into_iter().zip(opened) {
            ensure!(
                now.is_some() && now == before,
                "{} is no longer on its original disk; mount that disk again",
                dir.display()
            );
        }
        files(layout).iter().for_each(|file| forget_cached(file));
        own.repair(layout)
    };
    let mut repaired = storage.disk().with(repair).await?;
    repaired.extend(directory.repair().await?);
    for path in repaired {
        tracing::warn!(
            "{} was missing, damaged or out of date, and has been written again; check the disk",
            path.display()
        );
    }
    Ok(())
}

/// Each directory, with its device.
type Disks = [(PathBuf, Option<u64>); 2];

fn disks(layout: &Layout) -> Disks {
    [layout.boot(), layout.data()].map(|dir| {
        let device = dir.metadata().ok().map(|found| found.dev());
        (dir, device)
    })
}

fn files(layout: &Layout) -> [PathBuf; 4] {
    [layout.sealed(), layout.envelope(), layout.vault(), layout.directory()]
}

/// What a write to each file changes.
fn traces(layout: &Layout) -> [Option<(u64, i64, i64)>; 4] {
    files(layout)
        .map(|path| path.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec())))
}

/// Has the next read of a file go to the disk, and not to the kernel's cache.
pub(super) fn forget_cached(path: &Path) {
    if let Ok(file) = File::open(path) {
        // It is only advice, and a read from the cache is still a check.
        let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
    }
}

#[cfg(test)]
mod tests {
    use hearth_supervisor::runnable;

    use super::*;
    use crate::session::testing::{run_worker, until};
    use crate::state::testing::TestNode;

    #[tokio::test]
    async fn a_damaged_vault_and_a_missing_envelope_are_written_again() {
        let node = TestNode::new().await;
        let layout = node.storage.disk().layout();
        std::fs::write(layout.vault(), "damaged").unwrap();
        std::fs::remove_file(layout.envelope()).unwrap();
        let state = (node.storage.clone(), node.cluster.directory.clone(), node.status.clone());
        run_worker(runnable(&state, run), async |_| {
            until(|| std::fs::read(layout.vault()).unwrap().starts_with(b"hearth vault 1")).await;
            assert!(layout.envelope().exists());
        })
        .await;
    }
}
