//! When a job is to run on this node, and how its last runs have ended.
//!
//! The record is written before a run begins. So a crash can cut a run short, and never makes it happen twice.

use std::time::Duration;

use hearth_model::artifact::Digest;
use hearth_model::service::{Job, JobRun, ServiceState};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::held::Revision;
use crate::state::Private;

/// A clock that goes back by less repeats no run. One that goes back by more was wrong, and is not waited for.
const LONGEST_STEP_BACK: Duration = Duration::from_hours(3);
const CUT_SHORT: &str = "the node stopped during the run";

/// A job's file in `data/jobs/`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct JobRecord {
    /// The latest first.
    pub runs: Vec<JobRun>,
    /// The declaration that the next two are about.
    declaration: Option<Digest>,
    /// The error of its last run, or `Ok` if that has succeeded.
    outcome: Option<Result<(), String>>,
    /// Every time of its schedule up to this one has had its run.
    handled: Timestamp,
    /// The last declaration that has succeeded. A return to it is no reason to run again.
    succeeded: Option<Digest>,
    /// The id of the last revision that was an order to run.
    order: u64,
    /// The id of the revision under which the last run began.
    revision: u64,
}

impl Private for JobRecord {
    const KIND: &str = "job";
}

impl JobRecord {
    /// Takes in the present declaration and the time. Returns when the next run is due.
    pub fn next_run(
        &mut self,
        revision: &Revision,
        job: &Job,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let declaration = Some(hearth_artifact::digest_of(
            &serde_json::to_vec(&revision.essence()).unwrap_or_default(),
        ));
        if self.declaration != declaration {
            // A time that was missed counts for the new declaration too, if that has the same time.
            self.handled = if self.declaration.is_none() {
                now
            } else {
                self.handled.max(now - Duration::from_mins(1))
            };
            (self.declaration, self.outcome) =
                (declaration, (self.succeeded == declaration).then_some(Ok(())));
        }
        if self.handled > now + LONGEST_STEP_BACK {
            self.handled = now;
        }
        match () {
            () if self.is_ordered(revision) => Some(now),
            () if job.is_once() => self.outcome.is_none().then_some(now),
            () => job.next_after(self.handled),
        }
    }

    /// Returns the state during the run. A rollout waits for a run that its revision has caused.
    pub fn begin(&mut self, revision: &Revision, job: &Job, now: Timestamp) -> ServiceState {
        let state = if self.is_ordered(revision) || job.is_once() {
            ServiceState::Starting
        } else {
            ServiceState::Running
        };
        self.runs.insert(0, JobRun { started: now, seconds: 0, error: Some(CUT_SHORT.into()) });
        self.runs.truncate(JobRun::KEPT + 1);
        (self.outcome, self.handled) = (Some(Err(CUT_SHORT.into())), self.handled.max(now));
        self.revision = revision.id;
        self.order = if revision.is_order { revision.id } else { self.order };
        state
    }

    /// The times that have passed during the run get no run of their own.
    pub fn finish(&mut self, outcome: Result<(), String>, took: Duration, now: Timestamp) {
        if let Some(run) = self.runs.first_mut() {
            (run.seconds, run.error) = (took.as_secs(), outcome.clone().err());
        }
        self.succeeded = if outcome.is_ok() {
            self.declaration
        } else {
            self.succeeded.filter(|old| Some(*old) != self.declaration)
        };
        (self.outcome, self.handled) = (Some(outcome), self.handled.max(now));
    }

    /// Between runs.
    pub fn state(&self, revision: &Revision, job: &Job) -> (ServiceState, Option<String>) {
        match &self.outcome {
            // Last night's failure must not halt a change that is for another site.
            Some(Err(error)) if revision.id != self.revision && !job.is_once() => {
                (ServiceState::Scheduled, Some(error.clone()))
            }
            Some(Err(error)) => (ServiceState::Failing, Some(error.clone())),
            _ if job.is_once() => (ServiceState::Succeeded, None),
            _ => (ServiceState::Scheduled, None),
        }
    }

    fn is_ordered(&self, revision: &Revision) -> bool {
        revision.is_order && revision.id != self.order
    }
}

#[cfg(test)]
mod tests {
    use hearth_model::service::Service;

    use super::*;

    fn revision(schedule: &str, command: &str) -> Revision {
        let mut service = Service::new(vec![command.into()]);
        service.job = Some(Job::new(schedule.parse().unwrap()));
        Revision { id: 1, variant: 0, service, is_order: false, artifact: None, image: None }
    }

    /// Looks at a day and a time of January, and runs the job for some minutes if it is due.
    fn has_run(record: &mut JobRecord, revision: &Revision, time: &str, minutes: u64) -> bool {
        let (now, job) =
            (format!("2027-01-{time}Z").parse().unwrap(), revision.service.job.as_ref().unwrap());
        let is_due = record.next_run(revision, job, now).is_some_and(|due| due <= now);
        if is_due {
            let (took, is_good) =
                (Duration::from_mins(minutes), revision.service.command[0] != "false");
            record.begin(revision, job, now);
            record.finish(is_good.then_some(()).ok_or("failed".into()), took, now + took);
        }
        is_due
    }

    #[test]
    fn missed_times_give_one_run_and_times_during_a_run_give_none() {
        let (mut record, hourly) = (JobRecord::default(), revision("0 * * * *", "true"));
        let looks = [
            ("01T10:30", false),
            ("01T11:00", true),
            ("01T11:59", false),
            ("05T08:20", true),
            ("05T08:30", false),
        ];
        looks.into_iter().for_each(|(time, runs)| {
            assert_eq!(has_run(&mut record, &hourly, time, 0), runs, "{time}")
        });
        assert!(has_run(&mut record, &hourly, "05T09:00", 150));
        assert!(
            !has_run(&mut record, &hourly, "05T11:31", 0)
                && has_run(&mut record, &hourly, "05T12:00", 0)
        );
    }

    #[test]
    fn a_clock_that_goes_back_repeats_no_run_and_stops_none_for_long() {
        let (mut record, hourly) = (JobRecord::default(), revision("0 * * * *", "true"));
        let looks = [
            ("20T10:30", false),
            ("20T11:00", true),
            ("20T10:59", false),
            ("20T11:00", false),
            ("02T10:30", false),
            ("02T11:00", true),
        ];
        looks.into_iter().for_each(|(time, runs)| {
            assert_eq!(has_run(&mut record, &hourly, time, 0), runs, "{time}")
        });
    }

    #[test]
    fn a_failed_run_counts_only_against_the_revision_that_it_ran_under() {
        let (mut record, failed) = (JobRecord::default(), revision("0 * * * *", "false"));
        assert!(
            !has_run(&mut record, &failed, "01T10:30", 0)
                && has_run(&mut record, &failed, "01T11:00", 0)
        );
        let states = [1, 2].map(|id| {
            record.state(&Revision { id, ..failed.clone() }, failed.service.job.as_ref().unwrap())
        });
        assert_eq!(
            states,
            [ServiceState::Failing, ServiceState::Scheduled]
                .map(|state| (state, Some("failed".into())))
        );
    }

    #[test]
    fn once_means_once_for_a_declaration_and_once_for_an_order() {
        let (mut record, good, bad) =
            (JobRecord::default(), revision("once", "true"), revision("once", "false"));
        let order = Revision { id: 2, is_order: true, ..good.clone() };
        let runs = [&good, &good, &bad, &bad, &good, &order, &order]
            .map(|one| has_run(&mut record, one, "01T10:00", 0));
        assert_eq!(runs, [true, false, true, false, false, true, false]);
    }
}
