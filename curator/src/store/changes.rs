//! Wakes only the tasks that a change affects, so that a fleet's cost grows linearly.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use hearth_model::NodeId;
use tokio::sync::{broadcast, watch};

use super::lock;
use crate::records::{AuditId, Concern};

/// A reader of a feed who falls further behind than this must start again.
const FEED_DEPTH: usize = 4096;

pub(crate) struct Changes {
    everyone: watch::Sender<()>,
    by_node: Mutex<HashMap<NodeId, watch::Sender<()>>>,
    node_feed: broadcast::Sender<NodeId>,
    audit_feed: broadcast::Sender<AuditId>,
}

/// The changes that concern everyone, and one node if given.
pub(crate) struct Subscription {
    changes: Arc<Changes>,
    everyone: watch::Receiver<()>,
    node: Option<(NodeId, watch::Receiver<()>)>,
}

impl Changes {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            everyone: watch::Sender::new(()),
            by_node: Mutex::default(),
            node_feed: broadcast::Sender::new(FEED_DEPTH),
            audit_feed: broadcast::Sender::new(FEED_DEPTH),
        })
    }

    pub fn announce(&self, concern: Concern) {
        match concern {
            Concern::NoOne => {}
            Concern::Audit(id) => drop(self.audit_feed.send(id)),
            Concern::Everyone => self.everyone.send_replace(()),
            Concern::Wave(ids) => {
                let by_node = lock(&self.by_node);
                ids.iter().filter_map(|id| by_node.get(id)).for_each(|node| node.send_replace(()));
            }
            Concern::Node(id) => {
                if let Some(node) = lock(&self.by_node).get(&id) {
                    node.send_replace(());
                }
                // An error means only that no one is watching.
                let _ = self.node_feed.send(id);
            }
        }
    }

    pub fn subscribe(self: &Arc<Self>, node: Option<NodeId>) -> Subscription {
        let node = node.map(|id| (id, lock(&self.by_node).entry(id).or_default().subscribe()));
        Subscription { changes: self.clone(), everyone: self.everyone.subscribe(), node }
    }

    /// The id of each audit entry that is written or dropped.
    pub fn audit_feed(&self) -> broadcast::Receiver<AuditId> {
        self.audit_feed.subscribe()
    }

    /// The id of each node that changes.
    pub fn node_feed(&self) -> broadcast::Receiver<NodeId> {
        self.node_feed.subscribe()
    }
}

impl Subscription {
    /// Resolves if there has been a change since it last did, or since the subscription began.
    pub async fn changed(&mut self) {
        // The senders live in `self.changes`, so neither channel is ever closed.
        let _ = match &mut self.node {
            Some((_, node)) => tokio::select! {
                changed = node.changed() => changed,
                changed = self.everyone.changed() => changed,
            },
            None => self.everyone.changed().await,
        };
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some((id, receiver)) = self.node.take() {
            let mut by_node = lock(&self.changes.by_node);
            drop(receiver);
            if by_node.get(&id).is_some_and(watch::Sender::is_closed) {
                by_node.remove(&id);
            }
        }
    }
}
