//! What the node is doing, and why. Every part notes its problems here; `observe` shows them, and `session`
//! reports the most pressing one.

use std::collections::BTreeMap;

use hearth_model::{CaPin, NodeId, Phase};
use hearth_supervisor::{Snapshot, State, Tree};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    pub phase: Phase,
    pub node_id: Option<NodeId>,
    /// What it waits for, or what is wrong.
    pub reason: Option<String>,
    /// Of its cluster's CA, once it has been running.
    #[serde(default)]
    pub ca_pin: Option<CaPin>,
}

/// A running node's status.
#[derive(Clone)]
pub struct StatusBoard {
    notes: watch::Sender<Notes>,
    tree: Tree,
}

#[derive(Clone, PartialEq)]
struct Notes {
    phase: Phase,
    node_id: Option<NodeId>,
    ca_pin: Option<CaPin>,
    name: Option<String>,
    reasons: BTreeMap<Topic, String>,
}

/// What a reason is about, the most pressing first. Each has one writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    /// It has no disk or no address.
    Platform,
    Enrolment,
    /// It comes before all that fails because of it.
    ReadOnly,
    Etcd,
    /// This member's copy of the store is wrong, or is yet to be shown right.
    Store,
    /// The other members' clocks contradict this one's.
    MemberClock,
    /// It has no curator. No curator needs to be told that.
    Presence,
    Roster,
    Records,
    Files,
    Vault,
    Seal,
    /// It is likely to lock at its next boot.
    NextBoot,
    Trust,
    Directory,
    Backup,
    Clock,
    Time,
    Kubernetes,
}

impl StatusBoard {
    pub fn current(&self) -> Status {
        let runnables = self.tree.snapshot();
        let failing = |path: &str| {
            // A service's failure is not the node's.
            let own = runnables.iter().filter(|one| !one.path.starts_with("root.roles.services."));
            let mut failing = own.filter(|one| one.failing && one.state != State::Stopped);
            failing.find(|one| one.path.starts_with(path))?.last_error.as_ref()
        };
        let notes = self.notes.borrow();
        // What the rest depends on comes first.
        let reason = (failing("root.platform.disk"))
            .or_else(|| failing("root.listener"))
            .or(notes.reasons.range(..=Topic::MemberClock).next().map(|(_, reason)| reason))
            .or_else(|| failing("root.roles.consensus"))
            .or_else(|| failing("root"))
            .or(notes.reasons.values().next());
        Status {
            phase: notes.phase,
            node_id: notes.node_id,
            reason: reason.cloned(),
            ca_pin: notes.ca_pin,
        }
    }

    /// Every problem of the node's own, by its topic or the path of the runnable that fails.
    pub(crate) fn problems(&self) -> BTreeMap<String, String> {
        let is_failing = |one: &Snapshot| {
            one.failing
                && one.state != State::Stopped
                && !one.path.starts_with("root.roles.services.")
        };
        let failing = self.tree.snapshot().into_iter().filter(is_failing);
        let notes = self.notes.borrow();
        let noted =
            notes.reasons.iter().map(|(topic, reason)| (format!("{topic:?}"), reason.clone()));
        failing.filter_map(|one| Some((one.path, one.last_error?))).chain(noted).collect()
    }

    /// The first status that meets a condition.
    pub async fn wait_for(&self, condition: impl Fn(&Status) -> bool) -> Status {
        let mut notes = self.notes.subscribe();
        loop {
            let status = self.current();
            if condition(&status) {
                return status;
            }
            tokio::select! {
                _ = notes.changed() => {}
                () = self.tree.wait_for(|_| self.current() != status) => {}
            }
        }
    }

    /// Resolves once the node is in a phase.
    pub async fn reach(&self, phase: Phase) {
        // The sender is in `self`, so the channel is open.
        drop(self.notes.subscribe().wait_for(|notes| notes.phase == phase).await);
    }

    pub(crate) fn new(tree: Tree) -> Self {
        Self {
            notes: watch::Sender::new(Notes {
                phase: Phase::Starting,
                node_id: None,
                ca_pin: None,
                name: None,
                reasons: BTreeMap::new(),
            }),
            tree,
        }
    }

    pub(crate) fn identify(&self, id: NodeId) {
        self.change(|notes| notes.node_id = Some(id));
    }

    pub(crate) fn trust(&self, ca_pin: Option<CaPin>) {
        self.change(|notes| notes.ca_pin = ca_pin);
    }

    /// The node's name in the cluster, while it is running.
    pub(crate) fn name(&self) -> Option<String> {
        self.notes.borrow().name.clone()
    }

    pub(crate) fn set_name(&self, name: Option<String>) {
        self.change(|notes| notes.name = name);
    }

    /// Moves to a phase, with what holds the node there if anything does.
    pub(crate) fn enter(&self, phase: Phase, reason: Option<String>) {
        let changed = self.change(|notes| {
            notes.phase = phase;
            notes.set(Topic::Enrolment, reason.clone());
        });
        match reason {
            Some(reason) if changed => tracing::warn!("{phase}: {reason}"),
            None if changed => tracing::info!("{phase}"),
            _ => {}
        }
    }

    /// Shows a phase that is being tried, unless the last try has left a reason: that stands until
    /// there is news, so that it does not flicker.
    pub(crate) fn attempt(&self, phase: Phase) {
        if !self.has(Topic::Enrolment) {
            self.enter(phase, None);
        }
    }

    /// Raises or clears a problem that does not stop the node.
    pub(crate) fn note(&self, topic: Topic, reason: Option<String>) {
        if let Some(reason) = reason.as_ref().filter(|_| !self.has(topic)) {
            tracing::warn!("{reason}");
        }
        self.change(|notes| notes.set(topic, reason));
    }

    pub(crate) fn has(&self, topic: Topic) -> bool {
        self.notes.borrow().reasons.contains_key(&topic)
    }

    /// The most pressing problem that does not stop the node.
    pub(crate) fn problem(&self) -> Option<String> {
        let notes = self.notes.borrow();
        let mut problems =
            notes.reasons.range(Topic::ReadOnly..).filter(|(topic, _)| **topic != Topic::Presence);
        problems.next().map(|(_, reason)| reason.clone())
    }

    /// Resolves when the [problem](Self::problem) is another than this one.
    pub(crate) async fn problem_differs(&self, from: &Option<String>) {
        let mut notes = self.notes.subscribe();
        while self.problem() == *from && notes.changed().await.is_ok() {}
    }

    /// Forgets the problems of a node that is no longer running.
    pub(crate) fn clear_notes(&self) {
        self.set_name(None);
        self.change(|notes| notes.reasons.retain(|topic, _| *topic <= Topic::ReadOnly));
    }

    fn change(&self, change: impl FnOnce(&mut Notes)) -> bool {
        self.notes.send_if_modified(|notes| {
            let before = notes.clone();
            change(notes);
            *notes != before
        })
    }
}

impl Notes {
    fn set(&mut self, topic: Topic, reason: Option<String>) {
        match reason {
            Some(reason) => self.reasons.insert(topic, reason),
            None => self.reasons.remove(&topic),
        };
    }
}
