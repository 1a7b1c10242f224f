//! Sends the log to a curator while the cluster has a `log_url`. The lines wait in a bounded queue while none takes them.

use std::sync::Arc;
use std::time::Duration;

use hearth_proto::MAX_LOG_BATCH_BYTES;
use hearth_proto::v1::SendLogsRequest;
use hearth_supervisor::{Backoff, Context, Tree};
use tokio::time::sleep;

use super::queue::LineQueue;
use crate::session::{Assignment, Inbox};

/// Lets a burst of lines go as one call.
const GATHER: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(in crate::workers) struct SendsLogs(bool);

impl From<&Assignment> for SendsLogs {
    fn from(assignment: &Assignment) -> Self {
        Self(assignment.message.sends_logs)
    }
}

pub(in crate::workers) async fn run(
    (mut inbox, queue, tree): (Inbox<SendsLogs>, Arc<LineQueue>, Tree),
    context: Context,
) -> anyhow::Result<()> {
    context.healthy();
    loop {
        becomes(&mut inbox, true).await;
        let (tap, calls) = (queue.fill_from(&tree), inbox.clone());
        tokio::select! {
            () = becomes(&mut inbox, false) => {}
            never = Box::pin(send(calls, &queue)) => match never {},
        }
        drop((tap, queue.take_all()));
    }
}

/// Only a curator's word counts, so the queue keeps filling while the node has no curator.
async fn becomes(inbox: &mut Inbox<SendsLogs>, wanted: bool) {
    while inbox.wait().await.1.0 != wanted {
        inbox.changed().await;
    }
}

async fn send(mut inbox: Inbox<SendsLogs>, queue: &LineQueue) -> std::convert::Infallible {
    loop {
        let request = SendLogsRequest { lines: queue.take(MAX_LOG_BATCH_BYTES) };
        if request.lines.is_empty() {
            queue.filled().await;
            sleep(GATHER).await;
            continue;
        }
        let mut backoff = Backoff::new(GATHER, LONGEST_PAUSE);
        loop {
            let client = inbox.wait().await.0.client;
            let call = client.call("SendLogs", async |curator| {
                curator.diagnostics().send_logs(request.clone()).await
            });
            if call.await.is_ok_and(|reply| reply.is_taken) {
                break;
            }
            sleep(backoff.next_delay()).await;
        }
    }
}
