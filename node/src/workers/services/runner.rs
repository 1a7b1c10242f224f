//! One service on this node, and its status. A service's exit is its runnable's failure, so the tree restarts it.

use std::sync::Arc;
use std::time::Duration;

use hearth_model::service::{Job, JobRun, OnFailure, ServiceState};
use hearth_model::{Refusal, ServiceName, one_line};
use hearth_supervisor::Context;
use jiff::Timestamp;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

use super::held::{Held, Revision, Saved};
use super::job::JobRecord;
use super::process::End;
use super::provision::Provision;
use super::{AssignedServices, ServiceStatus, Services};

/// How long a restart waits for a new revision or certificate.
const CATCH_UP: Duration = Duration::from_secs(5);
/// How often a job that waits reads the wall clock. No timer follows that when it is set.
const CLOCK_CHECK: Duration = Duration::from_secs(10);

/// What outlasts a restart.
pub(super) struct Runner {
    pub worker: Services,
    pub name: ServiceName,
    pub provision: Provision,
    /// While the probe fails, and has not failed often enough for a restart.
    pub probe_failure: Option<String>,
    /// What was last started, or reloaded.
    started: Option<Held>,
    /// The last that has worked here. The node can go back to it with no curator.
    good: Option<Held>,
    /// What is on disk for a boot with no curator.
    saved: Option<Saved>,
    state: ServiceState,
    last_error: Option<String>,
    /// Since it last stayed up.
    failures: u32,
    /// Why the cluster gives it nothing.
    refusal: Option<String>,
    /// Why it has gone back from a revision.
    rejection: Option<String>,
    runs: Vec<JobRun>,
}

pub(super) async fn run(runner: Arc<Mutex<Runner>>, context: Context) -> anyhow::Result<()> {
    let mut runner = runner.lock().await;
    // A process that ends at once would interrupt the fetching of its successor, time after time.
    let _ = timeout(CATCH_UP, runner.fetch_while(Provision::can_catch_up)).await;
    runner.fetch_while(|provision| provision.held().is_none()).await;
    while let Some(held) = runner.provision.held().cloned() {
        runner.take_up(&held);
        let end = match &held.revision.service.job {
            Some(job) => runner.run_job(&held, job, &context).await,
            None => {
                runner.save_and_publish().await;
                runner.run_process(&held, &context).await
            }
        };
        let is_stopped = context.stop_signal_with(held.revision.service.stop_timeout).is_raised();
        if matches!(end.inspect_err(|error| runner.fail(error))?, End::Stopped) || is_stopped {
            break;
        }
    }
    Ok(())
}

impl Runner {
    pub fn new(
        worker: &Services,
        name: &ServiceName,
        wanted: watch::Receiver<AssignedServices>,
        saved: Option<Saved>,
    ) -> Self {
        let mut provision = Provision::new(worker, name, wanted);
        saved.iter().for_each(|saved| provision.restore(saved.held.clone()));
        Self {
            worker: worker.clone(),
            name: name.clone(),
            provision,
            probe_failure: None,
            started: None,
            good: None,
            saved,
            state: ServiceState::Starting,
            last_error: None,
            failures: 0,
            refusal: None,
            rejection: None,
            runs: Vec::new(),
        }
    }

    /// Does one run if that is due, or else waits for the time or for news.
    async fn run_job(&mut self, held: &Held, job: &Job, context: &Context) -> anyhow::Result<End> {
        context.healthy();
        let (storage, now) = (self.worker.storage.clone(), Timestamp::now());
        let path = storage.disk().layout().job(&self.name);
        let stored: Option<JobRecord> = storage.read_private(path.clone()).await?;
        let mut record = stored.clone().unwrap_or_default();
        let due = record.next_run(&held.revision, job, now);
        if due.is_some_and(|due| due <= now) {
            self.runs = record.runs.iter().take(JobRun::KEPT).cloned().collect();
            (self.state, self.last_error) = (record.begin(&held.revision, job, now), None);
            storage.write_private(path.clone(), record.clone()).await?;
            self.save_and_publish().await;
            let start = Instant::now();
            let outcome = match self.run_process(held, context).await {
                Ok(End::Stopped) => return Ok(End::Stopped),
                outcome => outcome.map(drop).map_err(|error| one_line(&format!("{error:#}"))),
            };
            record.finish(outcome.clone(), start.elapsed(), Timestamp::now());
            // Before the log, which must not tell of a result that a crash would still lose.
            storage.write_private(path, record).await?;
            match outcome {
                Ok(()) => tracing::info!("the run has succeeded"),
                Err(error) => tracing::warn!("the run has failed: {error}"),
            }
            return Ok(End::Replaced);
        }
        if stored.as_ref() != Some(&record) {
            storage.write_private(path, record.clone()).await?;
        }
        self.runs = record.runs.iter().take(JobRun::KEPT).cloned().collect();
        (self.state, self.last_error) = record.state(&held.revision, job);
        self.save_and_publish().await;
        let stop = context.stop_signal_with(held.revision.service.stop_timeout);
        let time = async {
            while due.is_none_or(|due| (now..due).contains(&Timestamp::now())) {
                let left = due.map(|due| due.duration_since(Timestamp::now()).unsigned_abs());
                sleep(left.map_or(Duration::MAX, |left| left.min(CLOCK_CHECK))).await;
            }
        };
        tokio::select! {
            () = stop.raised() => return Ok(End::Stopped),
            news = self.provision.news() => self.note(news),
            () = time => {}
        }
        Ok(End::Replaced)
    }

    /// Returns whether it runs differently from the last, and so has yet to show that it works.
    pub fn take_up(&mut self, held: &Held) -> bool {
        let is_new = !self.is_started(&held.revision);
        self.started = Some(held.clone());
        if is_new {
            (self.state, self.last_error, self.failures, self.probe_failure) =
                (ServiceState::Starting, None, 0, None);
        } else if self.state == ServiceState::Running {
            self.good = Some(held.clone());
        }
        is_new
    }

    /// Whether the process can go on for a revision, once it has been given the files.
    pub fn can_keep_process(&self, revision: &Revision, has_ended: bool) -> bool {
        let Some(started) = &self.started else { return false };
        let mut without_files = revision.clone();
        // One that is failing may be about to end again, and the new files would get the blame.
        if revision.service.reload_signal.is_some()
            && !has_ended
            && self.state != ServiceState::Failing
        {
            let old = &started.revision.service;
            (without_files.service.files, without_files.service.secrets) =
                (old.files.clone(), old.secrets.clone());
        }
        self.is_started(&without_files)
    }

    fn is_started(&self, revision: &Revision) -> bool {
        let started = self.started.as_ref().map(|held| &held.revision);
        started.is_some_and(|started| {
            started.runs_like(revision) && (!revision.is_order || revision.id == started.id)
        })
    }

    pub fn settle(&mut self, state: ServiceState) {
        (self.state, self.failures, self.good) = (state, 0, self.started.clone());
    }

    async fn fetch_while(&mut self, is_lacking: fn(&Provision) -> bool) {
        while is_lacking(&self.provision) {
            self.publish();
            let news = self.provision.news().await;
            self.note(news);
        }
    }

    pub fn note(&mut self, news: Result<(), Refusal>) {
        let refusal = news.err().map(|refusal| refusal.message);
        if let Some(words) = refusal.as_ref().filter(|_| self.refusal.is_none()) {
            tracing::warn!("{words}");
        }
        // Only what was refused can end a refusal, and not a step on the way to it.
        if refusal.is_some() || self.provision.is_current() {
            self.refusal = refusal;
        }
    }

    pub fn show_failure(&mut self, error: &anyhow::Error) {
        (self.state, self.probe_failure) = (ServiceState::Failing, None);
        // Each new text is a write to the store, and a program's last words often have the time in them.
        if self.failures.saturating_add(1).is_power_of_two() {
            self.last_error = Some(one_line(&format!("{error:#}")));
        }
        self.publish();
    }

    fn fail(&mut self, error: &anyhow::Error) {
        self.show_failure(error);
        self.failures = self.failures.saturating_add(1);
        let (Some(failed), Some(good)) =
            (self.started.as_ref().map(|held| &held.revision), &self.good)
        else {
            return;
        };
        let is_still_held = self.provision.held().is_some_and(|held| held.revision.id == failed.id);
        let is_new = failed.id != good.revision.id && !failed.runs_like(&good.revision);
        if failed.service.on_failure == OnFailure::RollBack
            && failed.service.job.is_none()
            && is_new
            && is_still_held
        {
            tracing::warn!(
                "the new revision has failed, so this node goes back to the one that has worked"
            );
            self.rejection =
                Some(one_line(&format!("{error:#}; this node runs the former revision")));
            self.provision.go_back(good.clone());
            self.publish();
        }
    }

    /// With an offline grant, first brings the copy on disk up to date. That has a revision that works, if any has.
    pub async fn save_and_publish(&mut self) {
        let is_job = self.started.as_ref().is_some_and(|held| held.revision.service.job.is_some());
        let held = self.good.as_ref().filter(|_| !is_job).or(self.started.as_ref());
        let new = held.filter(|_| self.provision.has_offline_grant()).map(|held| {
            let mut new = Saved::new(self.provision.node(), held);
            // The revision that works may have last run many renewals ago.
            let has_same_type =
                |latest: &&Held| latest.revision.service.key_type == held.revision.service.key_type;
            if let Some(latest) = self.provision.held().filter(has_same_type) {
                (new.held.key, new.held.certificate) =
                    (latest.key.clone(), latest.certificate.clone());
            }
            new
        });
        match new {
            Some(new) if !self.saved.as_ref().is_some_and(|old| old.is_same(&new)) => {
                let path = self.worker.storage.disk().layout().offline_service(&self.name);
                let written = self.worker.storage.write_private(path, new.clone()).await;
                self.saved = written
                    .inspect_err(|error| {
                        tracing::warn!("it could not start with no curator: {error:#}")
                    })
                    .ok()
                    .map(|()| new);
            }
            Some(_) => {}
            None => self.saved = None,
        }
        self.publish();
    }

    pub fn publish(&self) {
        let held = self.provision.held();
        // A revision that has yet to be started has done nothing to be judged by.
        let is_started = held.is_some_and(|held| self.is_started(&held.revision));
        let notices = [
            self.refusal.as_ref(),
            self.provision.delay(),
            self.probe_failure.as_ref(),
            self.last_error.as_ref(),
        ];
        let mut status = ServiceStatus {
            revision_id: held.map_or(0, |held| held.revision.id),
            state: if is_started { self.state } else { ServiceState::Starting },
            last_error: notices.into_iter().flatten().next().cloned(),
            certificate: held.and_then(|held| held.certificate.validity()),
            runs: self.runs.clone(),
            rotation_step: self.provision.rotation_step(),
            is_current: self.provision.is_current(),
            is_saved: self.saved.as_ref().zip(held).is_some_and(|(saved, held)| {
                saved.held.revision.variant == held.revision.variant
                    && saved.held.certificate == held.certificate
            }),
        };
        if let Some(rejected) = self.provision.rejected() {
            (status.revision_id, status.state, status.last_error) =
                (rejected, ServiceState::Failing, self.rejection.clone());
        }
        // A revision that it cannot get has failed here, or the rollout would wait for good.
        if let Some(wanted) =
            self.provision.wanted_revision().filter(|id| *id != status.revision_id)
            && self.refusal.is_some()
            && self.provision.was_refused(wanted)
        {
            (status.revision_id, status.state) = (wanted, ServiceState::Failing);
        }
        let change = |all: &mut std::collections::BTreeMap<_, _>| {
            all.insert(self.name.clone(), status.clone()).is_none_or(|old| old != status)
        };
        self.worker.statuses.send_if_modified(change);
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.worker.statuses.send_modify(|all| drop(all.remove(&self.name)));
    }
}
