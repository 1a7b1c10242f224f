//! Renews the node's certificate, and says when the node's clock and the curator's are too far apart for one.

use std::time::Duration;

use hearth_client::{Client, describe_clocks};
use hearth_model::Refusal;
use hearth_proto::convert::{duration_from_wire, time_from_wire};
use hearth_proto::v1::GetInfoRequest;
use hearth_supervisor::Context;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::session::{Assignment, Inbox, NodeCertificate, RECHECK};
use crate::status::{StatusBoard, Topic};

/// The curator's time is a moment old when it arrives, so clocks just at the limit draw no warning.
const CLOCK_SLACK: Duration = Duration::from_secs(30);

/// The curator's clock, and when that was read.
type Reading = (Timestamp, Instant);

pub(super) struct Assigned {
    lifetime: Option<Duration>,
    curator_time: Option<Reading>,
    /// Unless it is empty, a certificate from any other CA is renewed.
    issuers: Vec<u64>,
}

impl From<&Assignment> for Assigned {
    fn from(assignment: &Assignment) -> Self {
        let lifetime = duration_from_wire(assignment.message.certificate_lifetime).ok();
        let issuers =
            assignment.message.trust.iter().flat_map(|trust| trust.issuers.clone()).collect();
        Self { lifetime, curator_time: assignment.curator_time, issuers }
    }
}

#[derive(Clone)]
pub(super) struct Renewal {
    pub inbox: Inbox<Assigned>,
    pub certificate: NodeCertificate,
    pub status: StatusBoard,
    pub clock_leeway: Duration,
    pub clock_steps: watch::Receiver<()>,
}

pub(super) async fn run(mut worker: Renewal, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let (mut lifetime, mut is_due, mut reading) = (None, false, None::<Reading>);
    let mut issuers = Vec::new();
    loop {
        if !worker.inbox.is_connected() {
            (lifetime, issuers) = Default::default();
        }
        let (connection, assigned) = worker.inbox.wait().await;
        reading = reading.into_iter().chain(assigned.curator_time).max_by_key(|(_, read)| *read);
        let clocks = worker.compare_clocks(reading);
        // A member's own curator has dated the certificate by the clock that was wrong.
        is_due |= clocks.is_none() && worker.status.has(Topic::Clock);
        worker.status.note(Topic::Clock, clocks.clone());
        let Some(held) = worker.certificate.get() else {
            worker.inbox.changed().await;
            continue;
        };
        // Once for each change: the curator that answers may still have the old lifetime.
        is_due |= std::mem::replace(&mut lifetime, assigned.lifetime) != lifetime
            && lifetime.is_some_and(|wanted| wanted != held.lifetime);
        is_due |= std::mem::replace(&mut issuers, assigned.issuers) != issuers
            && !issuers.is_empty()
            && !issuers.contains(&held.certificate.issuer_id());
        tokio::select! {
            () = sleep_until(if is_due { Instant::now() } else { held.renew_at }) => {
                is_due = false;
                if let Err(refusal) = Box::pin(worker.renew(&connection.client)).await {
                    connection.fail(refusal);
                    worker.inbox.changed().await;
                    (lifetime, issuers) = Default::default();
                    continue;
                }
                if worker.compare_clocks(reading).is_some() {
                    reading = read_clock(&connection.client).await.or(reading);
                }
            }
            () = sleep(RECHECK), if clocks.is_some() => {
                reading = read_clock(&connection.client).await.or(reading);
            }
            Ok(()) = worker.clock_steps.changed() => is_due = true,
            () = worker.inbox.changed() => {}
        }
    }
}

impl Renewal {
    async fn renew(&self, client: &Client) -> Result<(), Refusal> {
        let renewed = self.certificate.renew(client).await?;
        tracing::debug!("renewed the node's certificate");
        client.retarget(|target| target.credential = Some(renewed.credential));
        self.certificate.save().await;
        Ok(())
    }

    /// Says so if they are too far apart.
    fn compare_clocks(&self, reading: Option<Reading>) -> Option<String> {
        let (now, limit) = (Timestamp::now(), self.clock_leeway.saturating_add(CLOCK_SLACK));
        let theirs = reading.and_then(|(time, read)| time.checked_add(read.elapsed()).ok());
        let theirs = theirs.filter(|theirs| now.duration_since(*theirs).unsigned_abs() > limit);
        theirs.map(|theirs| format!("a clock is wrong: {}", describe_clocks(now, theirs)))
    }
}

/// If the curator's clock has been stepped since the last assignment, nothing else says so.
async fn read_clock(client: &Client) -> Option<Reading> {
    let ask =
        client.call("GetInfo", async |curator| curator.cluster().get_info(GetInfoRequest {}).await);
    let info = timeout(RECHECK, Box::pin(ask)).await.ok()?.ok()?;
    Some((time_from_wire(info.time)?, Instant::now()))
}

#[cfg(test)]
mod tests {
    use hearth_model::{Domain, Reason};
    use hearth_pki::{Authority, Subject, Validity};
    use hearth_proto::convert::duration_to_wire;
    use hearth_proto::v1;
    use hearth_supervisor::runnable;

    use super::*;
    use crate::enrolment::HeldCertificate;
    use crate::session::testing::{TestSession, run_worker, until};
    use crate::state::testing::TestNode;

    const DAY: Duration = Duration::from_hours(24);

    #[tokio::test]
    async fn a_wrong_clock_is_named_and_a_new_lifetime_brings_a_renewal() {
        let (node, mut session) = (TestNode::new().await, TestSession::default());
        let (key, domain) = (node.storage.vault().node_key, Domain::default());
        let subject = Subject::Node(key.public().node_id());
        let validity = Validity::starting(Timestamp::now(), DAY);
        let issued =
            Authority::generate(&domain).unwrap().issue(&domain, &subject, &key.public(), validity);
        let wire = v1::NodeCertificate {
            der: issued.unwrap().der().into(),
            renew_after: Some(duration_to_wire(DAY / 2)),
        };
        let certificate =
            NodeCertificate::new(node.storage.clone(), node.status.clone(), Default::default());
        certificate.set(Some(HeldCertificate::receive(Some(wire), &key).unwrap()));
        let worker = Renewal {
            inbox: session.inbox(),
            certificate,
            status: node.status.clone(),
            clock_leeway: Duration::ZERO,
            clock_steps: watch::channel(()).1,
        };
        let lasting = |lifetime| v1::Assignment {
            certificate_lifetime: Some(duration_to_wire(lifetime)),
            ..Default::default()
        };
        run_worker(runnable(&worker, run), async |_| {
            let mut failures = session.assign_at(lasting(DAY), Timestamp::now() + DAY);
            until(|| node.status.has(Topic::Clock)).await;
            assert!(failures.try_recv().is_err(), "it has asked for a certificate");
            // A renewal that has failed is tried again on the next connection.
            for _ in 0..2 {
                let mut failures = session.assign_at(lasting(DAY / 2), Timestamp::now() + DAY);
                assert_eq!(failures.recv().await.unwrap().reason, Reason::Unavailable);
            }
        })
        .await;
    }
}
