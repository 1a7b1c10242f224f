//! What the cluster wants of this node, and how each worker gets its part.

use std::marker::PhantomData;
use std::sync::Arc;

use hearth_client::Client;
use hearth_model::{Address, Refusal};
use hearth_proto::v1;
use hearth_supervisor::Latest;
use jiff::Timestamp;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

/// A worker never sees the whole. It names its part as a type that implements `From<&Assignment>`.
pub(crate) struct Assignment {
    pub message: v1::Assignment,
    /// The curator's clock, and when that was read.
    pub curator_time: Option<(Timestamp, Instant)>,
    /// Where others can reach the node.
    pub address: Address,
}

/// The session's connection, for a worker's own calls.
#[derive(Clone)]
pub(crate) struct Connection {
    /// Calls with the node's certificate.
    pub client: Client,
    pub(super) failures: mpsc::Sender<Refusal>,
}

impl Connection {
    /// Has the session treat a refused call as the end of this connection.
    pub fn fail(&self, refusal: Refusal) {
        // The first failure is enough, and a connection that has ended needs none.
        let _ = self.failures.try_send(refusal);
    }

    /// Resolves when the session has left it. A worker's stream would keep it open.
    pub async fn ended(&self) {
        self.failures.closed().await
    }
}

/// There while the node is connected and has an assignment.
pub(crate) type Assignments = Latest<(Connection, Arc<Assignment>)>;

/// One worker's part of each assignment.
pub(crate) struct Inbox<Part> {
    assignments: watch::Receiver<Option<(Connection, Arc<Assignment>)>>,
    part: PhantomData<fn() -> Part>,
}

impl<Part: for<'a> From<&'a Assignment>> Inbox<Part> {
    pub fn new(assignments: &Assignments) -> Self {
        Self { assignments: assignments.subscribe(), part: PhantomData }
    }

    /// `None` while the node has no curator.
    pub fn current(&mut self) -> Option<(Connection, Part)> {
        let (connection, assignment) = self.assignments.borrow_and_update().clone()?;
        Some((connection, Part::from(&assignment)))
    }

    /// As [`Self::current`], but waits for a curator.
    pub async fn wait(&mut self) -> (Connection, Part) {
        loop {
            if let Some(current) = self.current() {
                return current;
            }
            self.changed().await;
        }
    }

    pub fn is_connected(&self) -> bool {
        self.assignments.borrow().is_some()
    }

    /// Resolves when an assignment has come, or the connection has ended, since the last was read.
    pub async fn changed(&mut self) {
        if self.assignments.changed().await.is_err() {
            // The session has gone, so the worker is about to be stopped.
            std::future::pending().await
        }
    }
}

impl<Part> Clone for Inbox<Part> {
    fn clone(&self) -> Self {
        Self { assignments: self.assignments.clone(), part: PhantomData }
    }
}
