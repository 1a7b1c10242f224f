//! What was done and seen, in order.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use serde::Serialize;

pub const FILE: &str = "history.jsonl";

/// Something that the cluster can show, such as `node ID` or `label ID KEY`.
pub type Fact = String;

/// The number of entries there were when a call began. Whatever is among them came before it.
pub type Moment = usize;

#[derive(Clone, Serialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Event {
    Fault {
        kind: &'static str,
        detail: String,
    },
    Healed {
        kind: &'static str,
        detail: String,
    },
    /// A member that a fault has harmed is a healthy voter again, so many seconds after the fault ended.
    Recovered {
        kind: &'static str,
        machine: String,
        seconds: f64,
    },
    /// In a power cut, a disk has dropped a write that was made to see whether it would.
    UnsyncedWriteLost {
        machine: String,
    },
    /// The cluster has said that this is so, and nothing will ever undo it.
    Acknowledged {
        fact: Fact,
    },
    /// Likewise, that it is so no more.
    Removed {
        fact: Fact,
    },
    /// A read of all facts, as its difference from the last.
    Survey {
        began: Moment,
        through: String,
        gained: BTreeSet<Fact>,
        lost: BTreeSet<Fact>,
    },
    /// The cluster has made a change, so its audit log must have this.
    Logged {
        fact: Fact,
    },
    /// A read of the whole audit log, as its difference from the last.
    Audit {
        began: Moment,
        through: String,
        gained: BTreeSet<Fact>,
        lost: BTreeSet<Fact>,
    },
    /// The cluster has said that a user is revoked.
    Revoked {
        user: String,
    },
    /// A user has called one machine, and has had an answer.
    UserCall {
        began: Moment,
        user: String,
        through: String,
        call: &'static str,
        is_served: bool,
    },
    /// These nodes are about to race for a token's uses.
    Token {
        id: String,
        uses: usize,
        contenders: Vec<String>,
    },
    /// The cluster is about to be asked to decommission a node.
    Doomed {
        node: String,
    },
    /// A node has asked for its unlock key, and has had an answer.
    Join {
        began: Moment,
        node: String,
        answer: Answer,
    },
    /// A worker with an offline policy has booted while it could reach no curator.
    OfflineBoot {
        machine: String,
        has_neighbour: bool,
        is_open: bool,
    },
    /// The cluster is about to be asked for an update, or for a revision of the service.
    Asked {
        subject: Subject,
        version: String,
    },
    /// The cluster has acknowledged the last such call.
    Started {
        subject: Subject,
        version: String,
    },
    /// A node has given up its trial of an update, and the owner has resumed the update.
    FellBack {
        machine: String,
        reason: String,
    },
    /// What a machine runs after a round, with one version for each process.
    Runs {
        subject: Subject,
        machine: String,
        is_selected: bool,
        versions: Vec<String>,
    },
    /// What a curator says that its cluster is.
    Identity {
        through: String,
        cluster: String,
        epoch: u64,
        ca: String,
    },
    /// With all faults healed, the cluster has not come to rest; or a daemon has crashed.
    Unwell {
        why: String,
    },
}

/// What the cluster takes through the nodes, version after version.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    Program,
    Service,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    /// The one that it committed.
    ItsKey,
    AnotherKey,
    Decommissioned,
    Refused(String),
}

#[derive(Clone, Serialize)]
pub struct Entry {
    /// Seconds since 1970, only to find the place in the daemons' logs.
    pub time: f64,
    #[serde(flatten)]
    pub event: Event,
}

pub struct History(Mutex<(Vec<Entry>, File)>);

impl History {
    pub fn new(dir: &Path) -> std::io::Result<Self> {
        Ok(Self(Mutex::new((Vec::new(), File::create(dir.join(FILE))?))))
    }

    pub fn now(&self) -> Moment {
        lock(&self.0).0.len()
    }

    pub fn record(&self, event: Event) {
        let (entries, file) = &mut *lock(&self.0);
        let entry = Entry {
            time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
            event,
        };
        // The checker goes by the memory, and the file is only for people.
        let _ = serde_json::to_string(&entry).map(|line| file.write_all((line + "\n").as_bytes()));
        entries.push(entry);
    }

    pub fn entries(&self) -> Vec<Entry> {
        lock(&self.0).0.clone()
    }
}

pub fn node(id: &str) -> Fact {
    format!("node {id}")
}

pub fn decommissioned(id: &str) -> Fact {
    format!("decommissioned {id}")
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
