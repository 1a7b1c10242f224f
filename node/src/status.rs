//! What the node is doing and why, and the local socket that tells it.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use anyhow::Context as _;
use hearth_model::{CaPin, NodeId, Phase};
use hearth_supervisor::{Context, State, Tree};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::Daemon;
use crate::disk::{Layout, SocketPath};

const SOCKET: &str = "status.sock";
const MAX_READERS: usize = 64;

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
    reasons: BTreeMap<Topic, String>,
}

/// What a reason is about, the most pressing first. Each has one writer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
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
    Directory,
    Backup,
    Clock,
    Time,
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
    pub(crate) fn standing_note(&self) -> Option<String> {
        let notes = self.notes.borrow();
        let mut standing =
            notes.reasons.range(Topic::ReadOnly..).filter(|(topic, _)| **topic != Topic::Presence);
        standing.next().map(|(_, reason)| reason.clone())
    }

    /// Resolves when the standing note is another than this one.
    pub(crate) async fn note_differs(&self, from: &Option<String>) {
        let mut notes = self.notes.subscribe();
        while self.standing_note() == *from && notes.changed().await.is_ok() {}
    }

    /// Forgets the problems of a node that is no longer running.
    pub(crate) fn clear_notes(&self) {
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

/// Sends each reader the status as a line of JSON, and another at each change.
pub(crate) async fn serve(daemon: Daemon, context: Context) -> anyhow::Result<()> {
    let run_dir = daemon.disk.layout().run();
    // The state directory's lock shows that whoever made an old socket is gone.
    hearth_files::remove(&run_dir.join(SOCKET))?;
    let listener = (SocketPath::new(&run_dir, SOCKET)
        .and_then(|socket| UnixListener::bind(socket.path())))
    .with_context(|| format!("cannot listen on {}", run_dir.join(SOCKET).display()))?;
    context.healthy();
    let mut readers = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if readers.len() < MAX_READERS => match accepted {
                Ok((reader, _)) => drop(readers.spawn(tell(daemon.status.clone(), reader))),
                Err(_) => tokio::time::sleep(crate::listener::ACCEPT_PAUSE).await,
            },
            Some(_) = readers.join_next() => {}
        }
    }
}

async fn tell(board: StatusBoard, mut reader: UnixStream) -> io::Result<()> {
    let mut status = board.current();
    loop {
        reader.write_all(format!("{}\n", serde_json::to_string(&status)?).as_bytes()).await?;
        status = tokio::select! {
            next = board.wait_for(|next| *next != status) => next,
            _ = reader.read_u8() => return Ok(()),
        };
    }
}

/// The status of the daemon that has a state directory, from outside it.
pub struct StatusStream(Lines<BufReader<UnixStream>>);

impl StatusStream {
    pub async fn connect(state_dir: &Path) -> io::Result<Self> {
        let socket = SocketPath::new(&Layout::new(state_dir).run(), SOCKET)?;
        Ok(Self(BufReader::new(UnixStream::connect(socket.path()).await?).lines()))
    }

    /// The status now, on the first call; after that, its next change.
    pub async fn next(&mut self) -> io::Result<Status> {
        let line = self.0.next_line().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(serde_json::from_str(&line)?)
    }
}
