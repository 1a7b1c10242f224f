//! Where this node is with its updates. The worker, the trial's monitor and the report all go by this one value.

use std::sync::Arc;

use hearth_model::artifact::Digest;
use hearth_model::update::UpdateState;
use hearth_proto::v1;
use hearth_supervisor::Latest;
use tokio::sync::{OnceCell, watch};

use super::trial::Verdict;
use crate::session::ReportPart;
use crate::state::{Account, Attempt, Disk, Slots, Trial, UpdateFile};

const NEVER_STARTED: &str = "the new version did not start: it crashed or hung at once, the firmware refused it, or the power failed";

#[derive(Clone)]
pub(crate) struct Updates {
    pub slots: Arc<dyn Slots>,
    pub progress: watch::Sender<Progress>,
    /// The worker's view of a trial. There is none while storage is closed.
    pub(super) verdict: Latest<Verdict>,
    disk: Disk,
    running: Arc<OnceCell<Option<Digest>>>,
    settled: Arc<OnceCell<bool>>,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Progress {
    pub(super) running: Option<Digest>,
    /// As it is on disk.
    pub(super) file: UpdateFile,
    /// Of the work before a trial, which is begun again after a restart.
    pub(super) step: Option<(Attempt, UpdateState, String)>,
}

impl ReportPart for Progress {
    fn write(&self, report: &mut v1::Report) {
        let UpdateFile { committed, trial, failed } = &self.file;
        let brief = |state: UpdateState, attempt: Attempt, reason: &str| v1::UpdateReport {
            id: attempt.id,
            attempt: attempt.number,
            state: state.to_string(),
            reason: reason.into(),
            log: Vec::new(),
        };
        report.digest = self.running.map(|digest| digest.to_string()).unwrap_or_default();
        report.committed_update = *committed;
        report.update = match (trial, &self.step, failed) {
            (Some(trial), step, _) => {
                let reason = step
                    .as_ref()
                    .filter(|step| step.1 == UpdateState::Trying)
                    .map_or("", |step| &step.2);
                Some(brief(UpdateState::Trying, trial.attempt, reason))
            }
            (None, Some((attempt, state, reason)), _) => Some(brief(*state, *attempt, reason)),
            (None, None, Some((attempt, Account { reason, log }))) => Some(v1::UpdateReport {
                log: log.clone(),
                ..brief(UpdateState::FellBack, *attempt, reason)
            }),
            (None, None, None) => None,
        };
    }
}

impl Updates {
    pub fn new(slots: Arc<dyn Slots>, disk: Disk) -> Self {
        let (progress, verdict, running, settled) = Default::default();
        Self { slots, progress, verdict, disk, running, settled }
    }

    /// The digest of what is running. With none, the node takes no updates.
    pub async fn running(&self) -> Option<Digest> {
        let find = async || {
            let digest = self.on_slots(|slots| Ok(slots.running_digest()?)).await;
            let digest = digest
                .inspect_err(|error| tracing::warn!("this node takes no updates: {error:#}"))
                .ok();
            self.progress.send_modify(|progress| progress.running = digest);
            digest
        };
        *self.running.get_or_init(find).await
    }

    /// Finds out, once, what has come of the last trial. Returns whether that may not have got as far as starting.
    pub async fn settle(&self) -> bool {
        let settle = async || {
            let settled = self.settle_once().await;
            settled
                .inspect_err(|error| tracing::warn!("cannot finish the last update: {error:#}"))
                .unwrap_or(true)
        };
        *self.settled.get_or_init(settle).await
    }

    async fn settle_once(&self) -> anyhow::Result<bool> {
        let file = self.disk.with(UpdateFile::read).await?;
        self.progress.send_modify(|progress| progress.file = file.clone());
        let Some(trial) = file.trial else { return Ok(false) };
        if self.running().await == Some(trial.digest) {
            if !self.on_slots(|slots| slots.is_trial()).await? {
                self.commit(trial.attempt.id).await?;
            }
            return Ok(false);
        }
        let seen = self.on_slots(|slots| slots.discard()).await;
        let seen = seen.inspect_err(|error| tracing::warn!("{error:#}")).ok().flatten();
        let has_started = trial.account.is_some();
        let account = seen
            .or(trial.account)
            .unwrap_or(Account { reason: NEVER_STARTED.into(), log: Vec::new() });
        self.fail(trial.attempt, account).await?;
        Ok(!has_started)
    }

    /// The trial that is running now, if any.
    pub fn is_on_trial(&self) -> bool {
        self.trial().is_some()
    }

    pub(super) fn trial(&self) -> Option<Trial> {
        let progress = self.progress.borrow();
        progress.file.trial.clone().filter(|trial| Some(trial.digest) == progress.running)
    }

    pub(super) fn show(&self, step: Option<(Attempt, UpdateState, String)>) {
        self.progress.send_if_modified(|progress| {
            std::mem::replace(&mut progress.step, step) != progress.step
        });
    }

    pub(super) async fn commit(&self, id: u64) -> anyhow::Result<()> {
        self.on_slots(|slots| slots.commit()).await?;
        self.note_commit(id).await
    }

    pub(super) async fn note_commit(&self, id: u64) -> anyhow::Result<()> {
        self.change(move |file| {
            *file = UpdateFile { committed: id.max(file.committed), trial: None, failed: None }
        })
        .await
    }

    pub(super) async fn fail(&self, attempt: Attempt, account: Account) -> anyhow::Result<()> {
        tracing::warn!(
            "the update has failed, and this node keeps its version: {}",
            account.reason
        );
        self.change(move |file| (file.trial, file.failed) = (None, Some((attempt, account)))).await
    }

    /// The step that was being shown is over, unless a trial goes on.
    pub(super) async fn change(
        &self,
        change: impl FnOnce(&mut UpdateFile) + Send + 'static,
    ) -> anyhow::Result<()> {
        let progress = self.progress.clone();
        let write = move |layout: &_| {
            let mut file = progress.borrow().file.clone();
            change(&mut file);
            file.write(layout)?;
            progress.send_modify(|progress| {
                progress.step.take_if(|_| file.trial.is_none());
                progress.file = file;
            });
            Ok(())
        };
        self.disk.with(write).await
    }

    /// Not in the disk's turn: writing a slot can take a minute, and must not hold up a renewal.
    pub(super) async fn on_slots<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Slots) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let (slots, turn) = (self.slots.clone(), TURN.lock().await);
        tokio::task::spawn_blocking(move || (work(&*slots), turn).0).await?
    }
}
