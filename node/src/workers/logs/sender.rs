//! Sends the log to a curator while the cluster has a `log_url`. The lines wait in a bounded queue while none takes them.

use std::sync::Arc;
use std::time::Duration;

use hearth_proto::MAX_LOG_BATCH_BYTES;
use hearth_proto::convert::duration_from_wire;
use hearth_proto::v1::SendLogsRequest;
use hearth_supervisor::{Backoff, Context, StopSignal, Tree};
use tokio::time::{sleep, timeout};

use super::queue::LineQueue;
use crate::session::{Assignment, Inbox};

/// Lets a burst of lines go as one call.
const GATHER: Duration = Duration::from_secs(1);
/// How long the last lines may hold up a stop.
const LAST_CALLS: Duration = Duration::from_secs(1);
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
    let stop = context.stop_signal();
    context.healthy();
    loop {
        tokio::select! {
            () = becomes(&mut inbox, true) => {}
            () = stop.raised() => return Ok(()),
        }
        let (tap, calls) = (queue.fill_from(&tree), inbox.clone());
        tokio::select! {
            () = becomes(&mut inbox, false) => drop((tap, queue.take_all())),
            () = Box::pin(send(calls, &queue, &stop)) => return Ok(()),
            () = async { stop.raised().await; sleep(LAST_CALLS).await } => return Ok(()),
        }
    }
}

/// Only a curator's word counts, so the queue keeps filling while the node has no curator.
async fn becomes(inbox: &mut Inbox<SendsLogs>, wanted: bool) {
    while inbox.wait().await.1.0 != wanted {
        inbox.changed().await;
    }
}

/// Returns once the node is stopping, and the queue is empty.
async fn send(mut inbox: Inbox<SendsLogs>, queue: &LineQueue, stop: &StopSignal) {
    loop {
        let request = SendLogsRequest { lines: queue.take(MAX_LOG_BATCH_BYTES) };
        if request.lines.is_empty() {
            tokio::select! {
                biased;
                () = queue.filled() => drop(timeout(GATHER, stop.raised()).await),
                () = stop.raised() => return,
            }
            continue;
        }
        let mut backoff = Backoff::new(GATHER, LONGEST_PAUSE);
        loop {
            let client = inbox.wait().await.0.client;
            let call = client.call("SendLogs", async |curator| {
                curator.diagnostics().send_logs(request.clone()).await
            });
            let reply = call.await.unwrap_or_default();
            let pause = duration_from_wire(reply.pause).unwrap_or_default();
            if reply.is_taken {
                _ = timeout(pause, stop.raised()).await;
                break;
            }
            sleep(backoff.next_delay().max(pause)).await;
        }
    }
}
