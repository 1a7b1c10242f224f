//! Updates the node's own software: stages the assigned version, and restarts into it when it is the node's turn.
//!
//! In the trial that follows, this worker only judges whether the node is healthy. [`trial`] acts on that.

mod progress;
mod seals;
#[cfg(test)]
mod tests;
pub(crate) mod trial;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use hearth_curator::Curator;
use hearth_model::artifact::Digest;
use hearth_model::service::ServiceState;
use hearth_model::update::{UpdateState, Window};
use hearth_model::{Invalid, ServiceName, one_line};
use hearth_proto::convert::duration_from_wire;
use hearth_supervisor::{Context, Latest};
use jiff::Timestamp;
pub(crate) use progress::Updates;
use tokio::time::{Instant, sleep};
use trial::Verdict;

use super::artifacts::{ArtifactStatus, ArtifactStatuses};
use super::kubernetes::Kubernetes;
use super::services::ServiceStatuses;
use crate::session::{Assignment, Inbox};
use crate::state::{Account, Attempt, Storage, Trial};
use crate::status::StatusBoard;
use crate::tpm::TpmSource;

/// After a step that has failed, and while the window is closed.
const RETRY: Duration = Duration::from_secs(10);
/// No curator allows more.
const LONGEST_TRIAL: Duration = Duration::from_hours(48);
/// Among a trial's earlier problems, the subject of one with Kubernetes.
const KUBERNETES: &str = "Kubernetes";

pub(super) struct Assigned {
    order: Option<Order>,
    services: BTreeSet<ServiceName>,
    is_member: bool,
    curator_time: Option<(Timestamp, Instant)>,
}

struct Order {
    attempt: Attempt,
    digest: Digest,
    may_try: bool,
    window: Option<Window>,
    healthy_after: Duration,
    fall_back_after: Duration,
}

impl From<&Assignment> for Assigned {
    fn from(Assignment { message, curator_time, .. }: &Assignment) -> Self {
        let order = message.update.as_ref().and_then(|order| {
            Some(Order {
                attempt: Attempt { id: order.id, number: order.attempt },
                digest: order.digest.parse().ok()?,
                may_try: order.may_try,
                // The curator has given the turn within the window, even if this release does not know its zone.
                window: order.window.parse().ok(),
                healthy_after: duration_from_wire(order.healthy_after).ok()?.min(LONGEST_TRIAL),
                fall_back_after: duration_from_wire(order.fall_back_after).ok()?.min(LONGEST_TRIAL),
            })
        });
        let services = message.services.keys().filter_map(|name| name.parse().ok()).collect();
        Self {
            order,
            services,
            is_member: message.roster_generation != 0,
            curator_time: *curator_time,
        }
    }
}

impl Assigned {
    /// By the curator's clock.
    fn now(&self) -> Timestamp {
        self.curator_time
            .and_then(|(time, read)| time.checked_add(read.elapsed()).ok())
            .unwrap_or_else(Timestamp::now)
    }

    fn is_turn_for(&self, attempt: Attempt) -> bool {
        self.order.as_ref().is_some_and(|order| {
            order.attempt == attempt
                && order.may_try
                && order.window.as_ref().is_none_or(|window| window.is_open(self.now()))
        })
    }
}

#[derive(Clone)]
pub(super) struct Updater {
    pub inbox: Inbox<Assigned>,
    pub updates: Updates,
    pub status: StatusBoard,
    pub storage: Storage,
    /// There on an image, whose boot state an update changes.
    pub tpm: Option<TpmSource>,
    pub artifacts: ArtifactStatuses,
    pub services: ServiceStatuses,
    pub curator: Latest<Curator>,
    pub kubernetes: Kubernetes,
}

pub(super) async fn run(mut worker: Updater, context: Context) -> anyhow::Result<()> {
    let Some(running) = worker.updates.running().await else { return Ok(()) };
    context.healthy();
    let mut published = None;
    while let Some(trial) = worker.updates.trial() {
        let verdict = worker.judge(&trial);
        worker.updates.verdict.publish_in(&mut published, verdict);
        sleep(trial::LOOK).await;
    }
    if worker.updates.on_slots(|slots| slots.is_trial()).await? {
        // Nothing says what this trial is for, so the monitor is ending it.
        return Ok(());
    }
    seals::prune(&worker.storage, running, false).await?;
    let (mut artifacts, mut staged) = (worker.artifacts.subscribe(), None);
    loop {
        let (_, assigned) = worker.inbox.wait().await;
        artifacts.mark_unchanged();
        let (mut is_waiting, was_staged) = (false, staged);
        match assigned.order.as_ref().filter(|order| !worker.has_finished(order.attempt)) {
            None => worker.updates.show(None),
            Some(order) => match worker.advance(order, &assigned, running, &mut staged).await {
                Ok(None) => {}
                Ok(Some((state, reason))) => {
                    is_waiting = !reason.is_empty();
                    worker.updates.show(Some((order.attempt, state, reason)));
                }
                // The node is going down.
                Err(Stop::Armed) => return Ok(()),
                Err(Stop::Failed(error)) => {
                    let account =
                        Account { reason: one_line(&format!("{error:#}")), log: Vec::new() };
                    worker.updates.fail(order.attempt, account).await?;
                    worker.updates.on_slots(|slots| slots.discard()).await?;
                    seals::prune(&worker.storage, running, false).await?;
                    staged = None;
                }
            },
        }
        // Staging takes a while, so the order is read again before the next step.
        if staged.is_some() && staged != was_staged {
            continue;
        }
        tokio::select! {
            () = worker.inbox.changed() => {}
            _ = artifacts.changed() => {}
            () = sleep(RETRY), if is_waiting => {}
        }
    }
}

/// Why work on an order ends.
enum Stop {
    Armed,
    Failed(anyhow::Error),
}

impl Updater {
    fn has_finished(&self, attempt: Attempt) -> bool {
        let file = &self.updates.progress.borrow().file;
        file.committed >= attempt.id
            || file.failed.as_ref().is_some_and(|(failed, _)| *failed == attempt)
    }

    /// Takes the steps that can be taken now. Returns the state that is then to be shown, with its reason.
    async fn advance(
        &mut self,
        order: &Order,
        assigned: &Assigned,
        running: Digest,
        staged: &mut Option<Digest>,
    ) -> Result<Option<(UpdateState, String)>, Stop> {
        let held = |state, error: anyhow::Error| Ok(Some((state, format!("{error:#}"))));
        if order.digest == running {
            let noted = self.updates.note_commit(order.attempt.id).await;
            return noted.map_or_else(|error| held(UpdateState::Waiting, error), |()| Ok(None));
        }
        let file = match self.artifacts.borrow().get(&order.digest) {
            None => return Ok(None),
            Some(ArtifactStatus::Fetching) => {
                return Ok(Some((UpdateState::Downloading, String::new())));
            }
            Some(ArtifactStatus::Failing(why)) => {
                return Ok(Some((UpdateState::Downloading, why.clone())));
            }
            Some(ArtifactStatus::Ready(file)) => file.clone(),
        };
        if *staged != Some(order.digest) {
            *staged = None;
            self.updates.show(Some((order.attempt, UpdateState::Downloading, String::new())));
            match self.stage(file, order.digest, running).await {
                Err(error) if error.is::<Invalid>() => return Err(Stop::Failed(error)),
                Err(error) => return held(UpdateState::Downloading, error),
                Ok(()) => *staged = Some(order.digest),
            }
            return Ok(Some((UpdateState::Staged, String::new())));
        }
        let closed = order.window.as_ref().filter(|window| !window.is_open(assigned.now()));
        let reason = match closed {
            _ if !order.may_try => String::new(),
            Some(window) => format!("waiting for the window {window}"),
            // A trial that used the permit would seal the node to itself alone, and lock the old system out.
            None if self.tpm.is_some() && self.storage.configuration().permit.is_some() => {
                "it has a permit to reseal; reboot it, or cancel the permit".into()
            }
            None => match self.arm(order, file).await {
                Ok(true) => return Err(Stop::Armed),
                Ok(false) => "its turn has ended during its drain".into(),
                Err(error) => return Err(Stop::Failed(error)),
            },
        };
        Ok(Some((UpdateState::Staged, reason)))
    }

    async fn stage(&self, file: PathBuf, digest: Digest, running: Digest) -> anyhow::Result<()> {
        self.updates.on_slots(move |slots| slots.stage(&file, digest)).await?;
        seals::prune(&self.storage, running, true).await?;
        hearth_faults::point(format_args!("update: staged"));
        tracing::info!("the update to {digest} is staged");
        Ok(())
    }

    /// Returns whether it was still the node's turn after its drain.
    async fn arm(&self, order: &Order, file: PathBuf) -> anyhow::Result<bool> {
        let Order { attempt, digest, healthy_after, fall_back_after, .. } = *order;
        let had_kubernetes_problem = self.kubernetes.why_not_ready().is_some();
        // Pods outlast the restart of a daemon, unless its volume closes then.
        let ends_pods = self.tpm.is_some() || self.storage.disk().device.is_some();
        let drained = if ends_pods { self.kubernetes.drain().await } else { None };
        // With no curator just now, the last order stands.
        if drained.is_some()
            && self.inbox.clone().current().is_some_and(|(_, now)| !now.is_turn_for(attempt))
        {
            return Ok(false);
        }
        if let Some(tpm) = &self.tpm {
            let sealed = seals::add(&self.updates, &self.storage, tpm, (file, digest)).await;
            sealed.map_err(|error| error.context("cannot seal for the new system"))?;
        }
        let failing_services = (self.services.borrow().iter())
            .filter(|(_, service)| service.state == ServiceState::Failing)
            .map(|(name, _)| name.clone())
            .collect();
        let problems = self
            .status
            .problems()
            .into_keys()
            .chain(had_kubernetes_problem.then(|| KUBERNETES.into()))
            .collect();
        let trial = Trial {
            attempt,
            digest,
            healthy_after,
            fall_back_after,
            failing_services,
            problems,
            account: None,
        };
        let limit = trial.limit();
        self.updates.change(|file| file.trial = Some(trial)).await?;
        self.updates.on_slots(move |slots| slots.arm(digest, limit)).await?;
        hearth_faults::point(format_args!("update: armed"));
        self.updates.slots.restart("an update is to be tried");
        // The node stays cordoned until the next system is ready.
        std::mem::forget(drained);
        Ok(true)
    }

    fn judge(&mut self, trial: &Trial) -> Verdict {
        let Some((_, assigned)) = self.inbox.current() else {
            let cause = self
                .status
                .current()
                .reason
                .map(|reason| format!(": {reason}"))
                .unwrap_or_default();
            return Verdict::Disconnected(format!("it reaches no curator{cause}"));
        };
        if assigned.order.is_none_or(|order| order.digest != trial.digest) {
            return Verdict::Withdrawn;
        }
        let services = self.services.borrow();
        let fault = |name: &ServiceName| match services.get(name) {
            Some(service) if service.state.is_good() => None,
            // Not its error, which quotes its output: this goes into the node's own log, and into `boot/`.
            Some(service) if service.last_error.is_some() => {
                Some(format!("the service {name} fails; see `ctl node logs --previous-boot`"))
            }
            _ => Some(format!("the service {name} is starting")),
        };
        let has_no_curator = assigned.is_member && self.curator.get().is_none();
        let mut problems = self.status.problems().into_iter();
        (problems.find(|(subject, _)| !trial.problems.contains(subject)).map(|(_, reason)| reason))
            .or_else(|| has_no_curator.then(|| "this member's curator is not serving".into()))
            .or_else(|| {
                self.kubernetes.why_not_ready().filter(|_| !trial.problems.contains(KUBERNETES))
            })
            .or_else(|| assigned.services.difference(&trial.failing_services).find_map(fault))
            .map_or(Verdict::Healthy, Verdict::Unhealthy)
    }
}
