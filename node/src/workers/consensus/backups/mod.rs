//! A member's scheduled backups.

mod catalog;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use catalog::Catalog;
use hearth_curator::Curator;
use hearth_model::{Reason, Refusal};
use hearth_supervisor::{Context, Latest};
use tokio::time::{Instant, sleep};

use crate::state::{Disk, Layout};
use crate::status::{StatusBoard, Topic};

/// The longest that a member with no backup goes without one, and the pause after a failure.
const SOON: Duration = Duration::from_mins(1);
const WITHOUT_KUBERNETES: &str = "without-kubernetes.age";
/// The longest between two checks of the backups that are kept.
const CHECK_INTERVAL: Duration = Duration::from_hours(24);

pub(super) async fn run(
    (curator, disk, status): (Latest<Curator>, Disk, StatusBoard),
    context: Context,
) -> anyhow::Result<()> {
    context.healthy();
    let mut curators = curator.subscribe();
    let mut schedule = Schedule { started: Instant::now(), latest: None, checked: None };
    loop {
        let curator = curator.wait().await;
        curators.mark_unchanged();
        let changed = curator.changed();
        let outcome = schedule.take_if_due(&disk, curator).await;
        let is_passing = |error: &&anyhow::Error| {
            error
                .downcast_ref()
                .is_some_and(|refusal: &Refusal| refusal.reason == Reason::Unavailable)
        };
        let problem = outcome.as_ref().err().filter(|error| !is_passing(error));
        status.note(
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

/// Goes by the monotonic clock, so that no step of the wall clock brings a backup on or holds one off.
struct Schedule {
    started: Instant,
    /// How old the latest backup was at some moment, if there is one.
    latest: Option<(Duration, Instant)>,
    checked: Option<Instant>,
}

impl Schedule {
    /// Returns how long it is until there is more to do.
    async fn take_if_due(&mut self, disk: &Disk, curator: Curator) -> anyhow::Result<Duration> {
        let (id, config) = curator.cluster()?;
        let (interval, count) = (config.backup_interval, config.backup_count as usize);
        let dir = disk.layout().backups(id);
        // Before each backup too, or a damaged one would keep its place at the cost of a good one.
        let is_stale = self.checked.is_none_or(|checked| checked.elapsed() >= CHECK_INTERVAL);
        if is_stale || self.wait(interval).is_zero() {
            self.check(disk, dir.clone()).await?;
        }
        if interval.is_zero() {
            return Ok(CHECK_INTERVAL);
        }
        let is_due = self.wait(interval).is_zero();
        let backup = if is_due { Some(curator.back_up().await?) } else { None };
        // It would push out those that have the record.
        if let Some(path) = backup.iter().flat_map(|(summary, _)| &summary.damaged_records).next() {
            anyhow::bail!(
                "{path} is damaged, so the earlier backups are kept, and no new backup is taken"
            );
        }
        // Likewise for Kubernetes' data. Hearth's own records are still kept current, in a file beside the others.
        if let Some((summary, file)) = &backup
            && let Some(problem) = &summary.kubernetes_problem
        {
            let (path, file) = (dir.join(WITHOUT_KUBERNETES), file.clone());
            disk.with(move |_| {
                hearth_files::create_dir(&dir).and_then(|()| hearth_files::replace(&path, &file))
            })
            .await?;
            anyhow::bail!(
                "{WITHOUT_KUBERNETES} has only Hearth's records, and the earlier backups are kept: {problem}"
            );
        }
        let save = move |layout: &Layout| {
            let mut catalog = Catalog::read(&dir)?;
            // First, as a lower count may be what makes room.
            catalog.prune(count)?;
            if let Some((summary, file)) = backup {
                catalog.add(&layout.backup(&summary), &file)?;
                catalog.prune(count)?;
            }
            catalog.save()
        };
        disk.with(save).await?;
        if is_due {
            self.latest = Some((Duration::ZERO, Instant::now()));
        }
        Ok(self.wait(interval).min(CHECK_INTERVAL))
    }

    fn wait(&self, interval: Duration) -> Duration {
        match self.latest {
            _ if interval.is_zero() => Duration::MAX,
            Some((age, seen)) => interval.saturating_sub(age).saturating_sub(seen.elapsed()),
            None => interval.min(SOON).saturating_sub(self.started.elapsed()),
        }
    }

    /// Reads every backup. If one is damaged, a new one is due at once.
    async fn check(&mut self, disk: &Disk, dir: PathBuf) -> anyhow::Result<()> {
        let to_read = dir.clone();
        // Outside the disk's turn, which it would hold for long.
        let hash = move || Catalog::read(&to_read).map(|catalog| catalog.hash_all());
        let hashes = tokio::task::spawn_blocking(hash).await??;
        let compare = move |_: &Layout| {
            let mut catalog = Catalog::read(&dir)?;
            let damaged = catalog.set_aside_damaged(&hashes)?;
            for path in &damaged {
                tracing::warn!(
                    "a backup is damaged, and is now {}; check the disk",
                    path.display()
                );
            }
            catalog.save().map(|()| (damaged.is_empty(), latest(&dir)))
        };
        let age = match disk.with(compare).await? {
            (false, _) => Some(Duration::MAX),
            (true, _) if self.checked.is_some() => None,
            // One that is dated in the future shows that the clock has gone back.
            (true, written) => written.map(|time| time.elapsed().unwrap_or(Duration::MAX)),
        };
        self.latest = age.map(|age| (age, Instant::now())).or(self.latest);
        self.checked = Some(Instant::now());
        Ok(())
    }
}

/// When the latest scheduled backup was written.
pub(crate) fn latest(dir: &Path) -> Option<SystemTime> {
    Catalog::read(dir).ok()?.latest()?.metadata().and_then(|file| file.modified()).ok()
}
