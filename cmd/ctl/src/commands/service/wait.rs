//! `ctl service apply --wait`: follows a rollout until it finishes, halts or times out.

use std::time::Duration;

use hearth_model::service::ServiceState;
use hearth_model::{Reason, ServiceName, format_duration};
use hearth_proto::v1::{ApplyServiceResponse, Placement, Service};
use hearth_terminal::{Failure, note};
use tokio::time::{Instant, sleep};

use crate::client::{Globals, Pace, Session, services};

/// The least time between two notes of what is being waited for, and before the first.
const NOTE_PAUSE: Duration = Duration::from_secs(2);

/// How long a curator waits for an absent node before it passes the node over.
const ABSENCE: Duration = Duration::from_secs(30);
/// A node may start a service a few times before the service stays up, or the rollout halts.
const STARTS: u32 = 4;
const OPEN_END: Duration = Duration::from_hours(24);

pub async fn for_rollout(
    session: &Session,
    name: &ServiceName,
    service: &hearth_model::service::Service,
    applied: &ApplyServiceResponse,
    globals: &Globals,
) -> Result<(), Failure> {
    let start_limit = service.probe.as_ref().map(|probe| probe.start_limit()).unwrap_or_default();
    let usual = service.stop_timeout
        + (service.healthy_after + start_limit) * STARTS
        + ABSENCE
        + globals.timeout;
    // No one can say how long a download takes, or a job with no deadline.
    let usual = match &service.job {
        Some(job) if !job.deadline.is_zero() && service.artifacts().next().is_none() => {
            usual + job.deadline
        }
        None if service.artifacts().next().is_none() => usual,
        _ => OPEN_END,
    };
    let limit = globals.given_timeout().unwrap_or(usual);
    let mut progress = Progress::new(limit, globals.timeout, Instant::now());
    let (start, mut noted) = (Instant::now(), (String::new(), Instant::now()));
    let mut pace = Pace::new(start);
    loop {
        let service = services::list(session, Some(name), false).await?.pop().unwrap_or_default();
        let Some(missing) = progress.judge(applied, &service, Instant::now())? else {
            return Ok(());
        };
        let missing = with_detail(missing, applied, &service);
        if !missing.is_empty() && missing != noted.0 && noted.1.elapsed() > NOTE_PAUSE {
            note(format_args!("{name}: {missing}"));
            noted = (missing, Instant::now());
        }
        sleep(pace.next_pause(
            start.elapsed(),
            limit.saturating_sub(progress.last_advance.elapsed()),
            Instant::now(),
        ))
        .await;
    }
}

/// Adds how far the rollout has got, and what holds a node up.
fn with_detail(missing: String, applied: &ApplyServiceResponse, service: &Service) -> String {
    let done = service.nodes.iter().filter(|node| is_done(node, applied)).count();
    let held_up =
        service.nodes.iter().find(|node| node.state == "starting" && !node.last_error.is_empty());
    let why = held_up
        .map(|node| format!("; on {}, {}", node.node_name, node.last_error))
        .unwrap_or_default();
    hearth_model::printable(&format!("{done} of {} nodes; {missing}{why}", service.nodes.len()))
}

fn is_done(node: &Placement, applied: &ApplyServiceResponse) -> bool {
    is_good(node) && node.revision == applied.revision
}

fn is_good(node: &Placement) -> bool {
    node.state.parse().is_ok_and(ServiceState::is_good)
}

struct Progress {
    /// For each batch.
    limit: Duration,
    /// For a node that fails after the rollout is complete, which no halt will report.
    failure_limit: Duration,
    most_done: usize,
    last_advance: Instant,
    failing_since: Option<Instant>,
}

impl Progress {
    fn new(limit: Duration, failure_limit: Duration, now: Instant) -> Self {
        Self { limit, failure_limit, most_done: 0, last_advance: now, failing_since: None }
    }

    /// What is still to be waited for, if anything.
    fn judge(
        &mut self,
        applied: &ApplyServiceResponse,
        service: &Service,
        now: Instant,
    ) -> Result<Option<String>, Failure> {
        // `rollback` waits for the revision before one that was taken back.
        let is_going_back = service.rolled_back && applied.revision < service.revision;
        let rollout = if is_going_back { "complete" } else { &service.rollout };
        if !is_going_back && !is_same_revision(applied, service) {
            let message = format!(
                "revision {} is no longer the newest: another has been applied, or a backup restored; see `ctl \
                 service list`",
                applied.revision
            );
            return Err(Failure::new(Reason::Conflict, message));
        }
        let done = service.nodes.iter().filter(|node| is_done(node, applied)).count();
        if done > self.most_done {
            (self.most_done, self.last_advance) = (done, now);
        }
        let failing = service.nodes.iter().find(|node| node.state == "failing");
        let failing = failing.filter(|_| rollout == "complete");
        let is_behind = |node: &&Placement| {
            !is_good(node)
                && node.state != "unreachable"
                && !(is_going_back && node.state == "waiting")
        };
        let missing = match (rollout, failing.or(service.nodes.iter().find(is_behind))) {
            ("halted", _) => {
                return Err(Failure::failed(format_args!(
                    "the rollout has halted: {}",
                    service.reason
                )));
            }
            ("complete", None) => return Ok(None),
            ("complete", Some(node)) => {
                format!("the service is {} on {}", node.state, node.node_name)
            }
            _ => service.reason.clone(),
        };
        self.failing_since = failing.map(|_| self.failing_since.unwrap_or(now));
        let give_up = |limit, more: &str| {
            let message = format!("gave up after {}: {missing}{more}", format_duration(limit));
            Err(Failure::new(Reason::TimedOut, message))
        };
        if let Some((node, since)) = failing.zip(self.failing_since)
            && now - since >= self.failure_limit
        {
            return give_up(self.failure_limit, &format!(": {}", node.last_error));
        }
        if now - self.last_advance >= self.limit {
            return give_up(self.limit, "; the rollout continues by itself");
        }
        Ok(Some(missing))
    }
}

/// A number is used again after a restore or a deletion, but a curator of an earlier release gives no id.
fn is_same_revision(applied: &ApplyServiceResponse, service: &Service) -> bool {
    let ids = [applied.revision_id, service.revision_id];
    applied.revision == service.revision && (ids[0] == ids[1] || ids.contains(&0))
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: Duration = Duration::from_secs(30);
    const APPLIED: ApplyServiceResponse =
        ApplyServiceResponse { changed: true, revision: 2, nodes: 2, revision_id: 77 };

    fn service(rollout: &str, states: [&str; 2]) -> Service {
        let node =
            |state: &str| Placement { state: state.into(), revision: 2, ..Default::default() };
        let nodes = states.map(node).into();
        Service {
            revision: 2,
            revision_id: 77,
            rollout: rollout.into(),
            nodes,
            ..Default::default()
        }
    }

    /// How a wait ends that sees each service at its second.
    fn outcome(limit: Option<Duration>, looks: &[(u64, Service)]) -> Result<bool, Reason> {
        let start = Instant::now();
        let mut progress = Progress::new(limit.unwrap_or(Duration::MAX), USUAL, start);
        looks.iter().try_fold(false, |_, (second, service)| {
            let missing = progress.judge(&APPLIED, service, start + Duration::from_secs(*second));
            missing.map(|missing| missing.is_none()).map_err(|failure| failure.reason())
        })
    }

    #[test]
    fn the_limit_is_for_each_batch() {
        let looks = |batch: u64| {
            [
                (batch - 1, service("rolling", ["starting", "waiting"])),
                (batch, service("rolling", ["running", "waiting"])),
                (batch * 2 - 1, service("rolling", ["running", "starting"])),
                (batch * 2, service("complete", ["running", "running"])),
            ]
        };
        assert_eq!(outcome(None, &looks(7200)), Ok(true));
        assert_eq!(outcome(Some(USUAL), &looks(29)), Ok(true));
        assert_eq!(outcome(Some(USUAL), &looks(31)), Err(Reason::TimedOut));
    }

    #[test]
    fn a_node_that_keeps_failing_after_the_rollout_ends_the_wait() {
        let failing = service("complete", ["starting", "failing"]);
        assert_eq!(outcome(None, &[(100, failing.clone()), (129, failing.clone())]), Ok(false));
        assert_eq!(outcome(None, &[(100, failing.clone()), (130, failing)]), Err(Reason::TimedOut));
    }

    #[test]
    fn the_success_of_another_revision_is_not_this_ones() {
        for (revision, revision_id, expected) in [
            (1, 0, Err(Reason::Conflict)),
            (3, 78, Err(Reason::Conflict)),
            (2, 78, Err(Reason::Conflict)),
            (2, 0, Ok(true)),
        ] {
            let seen = Service { revision, revision_id, ..service("complete", ["running"; 2]) };
            assert_eq!(outcome(None, &[(0, seen)]), expected);
        }
    }
}
