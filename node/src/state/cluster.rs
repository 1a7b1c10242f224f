//! What this node knows about its cluster without a curator: its own roster, checked against its directory.

use hearth_supervisor::Latest;

use super::{Roster, Seal, SharedDirectory};

#[derive(Clone)]
pub(crate) struct KnownCluster {
    /// `enrolment` publishes it, once the configuration is open and the directory has been read.
    pub seal: Latest<Seal>,
    /// Whoever learns of a curator or an epoch changes it.
    pub directory: SharedDirectory,
    /// The session publishes it, while a link policy gives the node one.
    pub heartbeat: Latest<std::time::Duration>,
    /// Whoever has a reason to think that the link is gone changes it. With a slow heartbeat, the session then looks.
    pub doubts: tokio::sync::watch::Sender<()>,
}

impl KnownCluster {
    /// The roster, unless this node is no member, or has seen a later epoch than the roster's.
    pub fn roster(&self) -> Option<Roster> {
        let roster = self.seal.get()?.configuration().roster?;
        (roster.epoch >= self.directory.get().epoch).then_some(roster)
    }

    /// Whether this node is the sole member, and has heard of no later roster.
    pub fn is_alone(&self) -> bool {
        let seen = self.directory.get().roster;
        self.roster().is_some_and(|roster| roster.is_sole() && roster.version() >= seen)
    }

    /// Whether this node is a sole member that has heard of a later roster. A sole member makes every roster
    /// itself, so its disk has been put back.
    pub fn was_alone_earlier(&self) -> bool {
        self.roster().is_some_and(|roster| roster.is_sole()) && !self.is_alone()
    }
}
