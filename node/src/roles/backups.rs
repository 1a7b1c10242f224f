//! A member's scheduled backups.

use std::path::Path;
use std::time::{Duration, SystemTime};

use hearth_curator::Curator;
use hearth_model::{Reason, Refusal};
use hearth_supervisor::Context;
use tokio::time::{Instant, sleep};

use crate::Daemon;
use crate::disk::Layout;
use crate::status::Topic;

/// The longest that a member with no backup goes without one, and the pause after a failure.
const SOON: Duration = Duration::from_mins(1);

/// Reads `curator`.
pub(super) async fn run(daemon: Daemon, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let (mut curators, started) = (daemon.curator.subscribe(), Instant::now());
    loop {
        let curator = daemon.curator.wait().await;
        curators.mark_unchanged();
        let changed = curator.changed();
        let outcome = take_if_due(&daemon, curator, started).await;
        let is_passing = |error: &&anyhow::Error| {
            error
                .downcast_ref()
                .is_some_and(|refusal: &Refusal| refusal.reason == Reason::Unavailable)
        };
        let problem = outcome.as_ref().err().filter(|error| !is_passing(error));
        daemon.status.note(
            Topic::Backup,
            problem.map(|error| format!("the scheduled backup failed: {error:#}")),
        );
        tokio::select! {
            () = sleep(outcome.unwrap_or(SOON)) => {}
            () = changed => {}
            _ = curators.changed() => {}
        }
    }
}

/// Returns how long it is until the next is due.
async fn take_if_due(
    daemon: &Daemon,
    curator: Curator,
    started: Instant,
) -> anyhow::Result<Duration> {
    let (id, config) = curator.cluster()?;
    let (interval, count) = (config.backup_interval, config.backup_count as usize);
    if interval.is_zero() {
        return Ok(Duration::MAX);
    }
    let newest = daemon.disk.with(move |layout| prune(&layout.backups(id), count)).await?;
    let wait = match newest {
        // One that is dated in the future shows that the clock has gone back.
        Some(time) => time.elapsed().map_or(Duration::ZERO, |age| interval.saturating_sub(age)),
        None => interval.min(SOON).saturating_sub(started.elapsed()),
    };
    if !wait.is_zero() {
        return Ok(wait);
    }
    let (summary, file) = curator.back_up().await?;
    let save = move |layout: &Layout| {
        hearth_files::create_dir(&layout.backups(id))?;
        hearth_files::replace(&layout.backup(&summary), &file)?;
        prune(&layout.backups(id), count)
    };
    daemon.disk.with(save).await?;
    Ok(interval)
}

/// When the latest scheduled backup was written.
pub(crate) fn latest(dir: &Path) -> Option<SystemTime> {
    let files = hearth_files::list(dir).ok()?;
    files.iter().rfind(|path| is_scheduled(path))?.metadata().and_then(|file| file.modified()).ok()
}

/// Removes all but the latest `count`, and returns when the latest was written.
fn prune(dir: &Path, count: usize) -> Result<Option<SystemTime>, hearth_files::Error> {
    let (leftovers, mut files): (Vec<_>, Vec<_>) =
        hearth_files::list(dir)?.into_iter().partition(|path| hearth_files::is_temporary(path));
    files.retain(|path| is_scheduled(path));
    for path in leftovers.iter().chain(files.iter().rev().skip(count)) {
        hearth_files::remove(path)?;
    }
    Ok(latest(dir))
}

/// Whether it is named as `Layout::backup` names them. Whatever else is there is someone's own.
fn is_scheduled(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.replace(|c: char| c.is_ascii_digit(), "") == "--TZ.age"
}
