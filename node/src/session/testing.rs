//! Running one worker with no daemon: the test gives the assignments, and no curator answers a call.

use std::sync::Arc;
use std::time::Duration;

use hearth_client::{Client, Target};
use hearth_model::Refusal;
use hearth_pki::tls::Trust;
use hearth_proto::v1;
use hearth_supervisor::{Published, Runnable, Supervisor, Tree};
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{Assignment, Assignments, Connection, Inbox};

/// It only keeps a broken test from hanging.
const TEST_TIMEOUT: Duration = Duration::from_mins(2);

#[derive(Default)]
pub(crate) struct TestSession {
    assignments: Assignments,
    published: Option<Published<(Connection, Arc<Assignment>)>>,
}

impl TestSession {
    pub fn inbox<Part: for<'a> From<&'a Assignment>>(&self) -> Inbox<Part> {
        Inbox::new(&self.assignments)
    }

    /// Returns where the failures of the worker's calls go.
    pub fn assign(&mut self, message: v1::Assignment) -> mpsc::Receiver<Refusal> {
        self.assign_at(message, Timestamp::now())
    }

    /// From a curator whose clock says `time`.
    pub fn assign_at(
        &mut self,
        message: v1::Assignment,
        time: Timestamp,
    ) -> mpsc::Receiver<Refusal> {
        let client = Client::new(Target::new(Vec::new(), Trust::Pins(Vec::new())));
        let (failures, failed) = mpsc::channel(1);
        let (curator_time, address) = (Some((time, Instant::now())), "127.0.0.1".parse().unwrap());
        let assignment = Arc::new(Assignment { message, curator_time, address });
        self.published = None;
        self.published =
            Some(self.assignments.publish((Connection { client, failures }, assignment)));
        failed
    }
}

/// Runs a worker as the root of a tree, until the test is done.
pub(crate) async fn run_worker(worker: impl Runnable, test: impl AsyncFnOnce(Tree)) {
    let supervisor = Supervisor::new();
    let test = tokio::time::timeout(TEST_TIMEOUT, test(supervisor.tree()));
    supervisor.run(worker, test).await.expect("the worker never did it");
}

pub(crate) async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
