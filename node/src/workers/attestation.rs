//! Has a curator check the node's TPM again, while the node is not attested.

use std::sync::Arc;
use std::time::Duration;

use hearth_supervisor::Context;
use tokio::time::{Instant, sleep_until};

use crate::config::Options;
use crate::enrolment::evidence::Attester;
use crate::session::{Assignment, Inbox};
use crate::state::Storage;

/// How often it tries with no news, in case the TPM has had a passing fault.
const RETRY: Duration = Duration::from_mins(5);
/// After a call that has failed. With no pause, the next try would end each new connection.
const RETRY_CALL: Duration = Duration::from_secs(10);

/// Changes when another check might pass where the last did not. It is empty if none is needed.
pub(super) struct ReasonToCheck(String);

impl From<&Assignment> for ReasonToCheck {
    fn from(assignment: &Assignment) -> Self {
        Self(assignment.message.attest.clone())
    }
}

pub(super) async fn run(
    (mut inbox, storage, options): (Inbox<ReasonToCheck>, Storage, Arc<Options>),
    context: Context,
) -> anyhow::Result<()> {
    context.healthy();
    let (mut answered, mut retry_at) = (String::new(), None);
    loop {
        let (connection, ReasonToCheck(reason)) = inbox.wait().await;
        retry_at = (!reason.is_empty()).then(|| retry_at.unwrap_or(Instant::now() + RETRY));
        let attester = Attester::of(&storage.configuration(), &options);
        let Some(due) = retry_at.filter(|_| attester.has_tpm()) else {
            inbox.changed().await;
            continue;
        };
        if reason == answered {
            tokio::select! {
                () = sleep_until(due) => {}
                () = inbox.changed() => continue,
            }
        }
        (answered, retry_at) = (reason, None);
        if let Err(refusal) = Box::pin(attester.attest(connection.client.target())).await {
            retry_at = Some(Instant::now() + RETRY_CALL);
            connection.fail(refusal);
            inbox.changed().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use hearth_model::{Reason, TpmUsage};
    use hearth_proto::v1;
    use hearth_supervisor::runnable;

    use super::*;
    use crate::session::testing::{TestSession, run_worker};
    use crate::state::testing::TestNode;

    #[tokio::test]
    async fn a_reason_to_check_brings_a_call_and_its_failure_ends_the_connection() {
        let (node, mut session) = (TestNode::new().await, TestSession::default());
        node.storage.reseal(|it| it.tpm_usage = TpmUsage::PresentAndUsed).await.unwrap();
        // With no curator to give a challenge, it is never opened.
        let options = Options { tpm: "/no/tpm".parse().unwrap(), ..Options::clone(&node.options) };
        let state = (session.inbox(), node.storage.clone(), Arc::new(options));
        run_worker(runnable(&state, run), async |_| {
            let asking = v1::Assignment { attest: "new policy".into(), ..Default::default() };
            let mut failures = session.assign(asking.clone());
            assert_eq!(failures.recv().await.unwrap().reason, Reason::Unavailable);
            // The next connection gets another try, but not at once.
            tokio::time::pause();
            let (failed, mut failures) = (Instant::now(), session.assign(asking));
            failures.recv().await.unwrap();
            assert!(failed.elapsed() > Duration::ZERO);
        })
        .await;
    }
}
