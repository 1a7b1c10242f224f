//! The monitor of a trial: it commits the new version once that has been healthy for long enough, or falls back.
//!
//! Its path in the tree is `root.update`. It is no worker, because it must act when storage never opens.

use std::time::Duration;

use hearth_model::update::UpdateState;
use hearth_model::{format_duration, one_line};
use hearth_supervisor::{Context, Tree};
use tokio::time::{Instant, sleep};

use super::Updates;
use crate::state::{Account, Trial};
use crate::status::StatusBoard;

pub(super) const LOOK: Duration = Duration::from_millis(250);
/// How often the account on disk is brought up to date, for a trial that ends with no warning.
const NOTE_INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_RECONNECTION: Duration = Duration::from_secs(30);
const LOG_LINES: usize = 20;

/// What the worker makes of the new version at this moment.
#[derive(Clone, PartialEq)]
pub(super) enum Verdict {
    Healthy,
    Unhealthy(String),
    Disconnected(String),
    /// The cluster no longer wants it.
    Withdrawn,
}

impl Trial {
    /// After this, the trial is ended from outside. The monitor has decided before then, if it is running at all.
    pub(super) fn limit(&self) -> Duration {
        let own = self.fall_back_after + self.healthy_after;
        own + own / 10 + Duration::from_secs(15)
    }
}

pub(crate) async fn run(
    (updates, status, tree, started): (Updates, StatusBoard, Tree, Instant),
    context: Context,
) -> anyhow::Result<()> {
    updates.settle().await;
    updates.running().await;
    let Some(trial) = updates.trial() else {
        if updates.on_slots(|slots| slots.is_trial()).await? {
            updates.slots.restart("this version cannot read the record of its own trial");
        }
        return Ok(());
    };
    context.healthy();
    tracing::info!("trying the update to {}", trial.digest);
    let (mut healthy_since, mut last_look, mut noted) = (None::<Instant>, started, None::<Instant>);
    let reason = loop {
        let verdict = updates.verdict.get();
        // A curator's restart is not this version's fault, and must not undo an hour of health.
        let is_excused =
            matches!(verdict, Some(Verdict::Disconnected(_))) && healthy_since.is_some();
        if is_excused && last_look.elapsed() < LONGEST_RECONNECTION.min(trial.healthy_after / 4) {
            sleep(LOOK).await;
            continue;
        }
        last_look = Instant::now();
        let problem = match verdict {
            Some(Verdict::Healthy) => None,
            Some(Verdict::Unhealthy(problem) | Verdict::Disconnected(problem)) => Some(problem),
            Some(Verdict::Withdrawn) => {
                break "the update was cancelled, or replaced by another".into();
            }
            None => {
                let status = status.current();
                let reason = status.reason.map(|reason| format!(": {reason}"));
                Some(format!("the node is {}{}", status.phase, reason.unwrap_or_default()))
            }
        };
        healthy_since = problem.is_none().then(|| healthy_since.unwrap_or_else(Instant::now));
        if healthy_since.is_some_and(|since| since.elapsed() >= trial.healthy_after) {
            return commit(&updates, &trial).await;
        }
        if let Some(problem) =
            problem.as_ref().filter(|_| started.elapsed() >= trial.fall_back_after)
        {
            let limit = format_duration(trial.fall_back_after);
            break format!("the new version was not healthy within {limit}: {problem}");
        }
        if noted.is_none_or(|time| time.elapsed() > NOTE_INTERVAL) {
            let state = problem.as_deref().unwrap_or("it was healthy");
            note(
                &updates,
                &tree,
                format!(
                    "the new version stopped, hung or lost power in its trial; before that, {state}"
                ),
            )
            .await;
            updates.show(Some((trial.attempt, UpdateState::Trying, problem.unwrap_or_default())));
            noted = Some(Instant::now());
        }
        sleep(LOOK).await;
    };
    note(&updates, &tree, reason.clone()).await;
    updates.slots.restart(&reason);
    Ok(())
}

async fn commit(updates: &Updates, trial: &Trial) -> anyhow::Result<()> {
    updates.commit(trial.attempt.id).await?;
    tracing::info!("the update to {} is committed", trial.digest);
    Ok(())
}

/// A disk that takes no writes must not keep the node from falling back.
async fn note(updates: &Updates, tree: &Tree, reason: String) {
    // The file is not encrypted, and a service's output may hold anything.
    let mut lines = tree.logs("root");
    lines.retain(|line| !line.is_quiet && !line.path.starts_with("root.roles.services."));
    let last = lines.iter().skip(lines.len().saturating_sub(LOG_LINES));
    let log = last.map(|line| one_line(&format!("{} {}: {}", line.level, line.path, line.message)));
    let account = Some(Account { reason, log: log.collect() });
    if updates.trial().is_some_and(|trial| trial.account != account) {
        let written = updates.change(|file| {
            file.trial.iter_mut().for_each(move |trial| trial.account = account.clone())
        });
        if let Err(error) = written.await {
            tracing::debug!("{error:#}");
        }
    }
}
