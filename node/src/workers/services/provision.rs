//! Decides what one service needs from the cluster, and holds it.

use std::time::Duration;

use hearth_model::{Reason, Refusal, ServiceName};
use hearth_supervisor::Backoff;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::fetch::{Fetch, Progress};
use super::held::{Held, Revision};
use super::renewal::{Reading, Renewal};
use super::{AssignedServices, NodeFacts, Services, Wanted};

/// The service is about to be taken away, or the curators are.
const PASSING: [Reason; 4] =
    [Reason::NotFound, Reason::Unavailable, Reason::TimedOut, Reason::CertificateExpired];

/// It outlasts the curators, and with an offline grant the daemon too.
pub(super) struct Provision {
    worker: Services,
    name: ServiceName,
    wanted: watch::Receiver<AssignedServices>,
    held: Option<(Held, Renewal)>,
    /// A revision whose artifacts are on their way. The one that is held runs meanwhile.
    coming: Option<Revision>,
    /// Why those do not come.
    delay: Option<String>,
    /// The id and variant of a revision that the node has gone back from by itself.
    rejected: Option<(u64, u64)>,
    /// The id of the revision that was wanted at the last refusal.
    refused: Option<u64>,
    /// What the two tasks work for.
    followed: Option<Wanted>,
    /// Brings the wanted revision.
    arrival: Task,
    /// Keeps the held revision's certificate and peers fresh, however long the next revision takes.
    upkeep: Task,
}

/// At most one piece of work at a time, with a pause after a failure.
struct Task {
    running: JoinSet<Result<Progress, Refusal>>,
    backoff: Backoff,
    next_try: Instant,
}

impl Provision {
    pub fn new(
        worker: &Services,
        name: &ServiceName,
        wanted: watch::Receiver<AssignedServices>,
    ) -> Self {
        Self {
            worker: worker.clone(),
            name: name.clone(),
            wanted,
            held: None,
            coming: None,
            delay: None,
            rejected: None,
            refused: None,
            followed: None,
            arrival: Task::new(),
            upkeep: Task::new(),
        }
    }

    pub fn held(&self) -> Option<&Held> {
        self.held.as_ref().map(|(held, _)| held)
    }

    /// Takes what the node had earlier. Its certificate is renewed as soon as there is a curator.
    pub fn restore(&mut self, mut held: Held) {
        self.upkeep.stop();
        held.unpacked = self.worker.unpacker.claim_for(&held.revision);
        self.held = Renewal::new(&held.certificate, Duration::ZERO, Reading::now())
            .ok()
            .map(|renewal| (held, renewal));
    }

    /// Holds `former` in place of the present revision, for as long as the cluster wants that one.
    pub fn go_back(&mut self, former: Held) {
        self.rejected = self.held().map(|held| (held.revision.id, held.revision.variant));
        self.restore(former);
    }

    pub fn rejected(&self) -> Option<u64> {
        self.rejected
            .filter(|rejected| Some(*rejected) == self.wanted().map(Wanted::revision))
            .map(|(id, _)| id)
    }

    pub fn was_refused(&self, revision_id: u64) -> bool {
        self.refused == Some(revision_id)
    }

    pub fn delay(&self) -> Option<&String> {
        self.delay.as_ref()
    }

    pub fn node(&self) -> NodeFacts {
        self.wanted.borrow().node.clone()
    }

    pub fn has_offline_grant(&self) -> bool {
        self.wanted.borrow().has_offline_grant
    }

    /// Whether a curator is there, and has something newer.
    pub fn can_catch_up(&self) -> bool {
        let is_due = self.current().is_none_or(|(_, renewal)| renewal.is_past_half_life());
        is_due && self.wanted().is_some() && self.worker.inbox.is_connected()
    }

    pub fn wanted_revision(&self) -> Option<u64> {
        self.wanted().map(|wanted| wanted.revision_id)
    }

    /// Whether it holds the revision that the cluster wants, or has given that up.
    pub fn is_current(&self) -> bool {
        self.current().is_some()
    }

    /// The step of a rotation that it has all it needs for, or 0.
    pub fn rotation_step(&self) -> u64 {
        self.wanted()
            .filter(|_| !self.has_outdated_issuer())
            .map_or(0, |wanted| wanted.rotation_step)
    }

    fn has_outdated_issuer(&self) -> bool {
        let issuers = &self.wanted.borrow().issuers;
        self.held().is_some_and(|held| {
            !issuers.is_empty() && !issuers.contains(&held.certificate.issuer_id())
        })
    }

    fn wanted(&self) -> Option<Wanted> {
        self.wanted.borrow().services.get(&self.name).copied()
    }

    fn is_wanted(&self, revision: &Revision) -> bool {
        self.wanted().is_some_and(|wanted| wanted.revision() == (revision.id, revision.variant))
    }

    fn current(&self) -> Option<&(Held, Renewal)> {
        self.held
            .as_ref()
            .filter(|(held, _)| self.is_wanted(&held.revision) || self.rejected().is_some())
    }

    /// Resolves when something is new, or the cluster has refused. Dropping it loses nothing, and stops no work.
    pub async fn news(&mut self) -> Result<(), Refusal> {
        let (wanted, mut facts) = (self.wanted(), self.wanted.clone());
        self.follow(wanted);
        tokio::select! {
            Some(Ok(progress)) = self.arrival.running.join_next() => self.note_arrival(progress),
            Some(Ok(progress)) = self.upkeep.running.join_next() => self.note_upkeep(progress),
            Ok(()) = facts.changed() => {
                self.wanted = facts;
                Ok(())
            }
            else => std::future::pending().await,
        }
    }

    /// Stops the work that `wanted` has no use for, and starts what it needs.
    fn follow(&mut self, wanted: Option<Wanted>) {
        let last = std::mem::replace(&mut self.followed, wanted);
        if last.map(Wanted::revision) != wanted.map(Wanted::revision) {
            self.arrival.stop();
            (self.coming, self.delay) = (None, None);
        }
        if last != wanted {
            self.upkeep.stop();
        }
        self.rejected.take_if(|rejected| Some(*rejected) != wanted.map(Wanted::revision));
        let Some(wanted) = wanted else { return };
        if self.arrival.running.is_empty() && !self.is_current() {
            let (fetch, key) =
                (self.fetch(&self.arrival), self.held().map(|held| held.key.clone()));
            match self.coming.clone() {
                Some(revision) => {
                    self.arrival.running.spawn(fetch.prepare(revision, key, self.delay.clone()))
                }
                None => self.arrival.running.spawn(fetch.wanted_revision()),
            };
        }
        if let Some((held, mut renewal)) =
            self.held.as_ref().filter(|_| self.upkeep.running.is_empty()).cloned()
        {
            let fetch = self.fetch(&self.upkeep);
            if self.has_outdated_issuer() {
                renewal.make_due();
            }
            match wanted.has_other_peers(&held) {
                true => self.upkeep.running.spawn(fetch.refresh_peers(held, renewal)),
                false => self.upkeep.running.spawn(fetch.renew(held, renewal)),
            };
        }
    }

    fn fetch(&self, task: &Task) -> Fetch {
        let reserve = self.wanted.borrow().reserve;
        Fetch {
            worker: self.worker.clone(),
            name: self.name.clone(),
            reserve,
            next_try: task.next_try,
        }
    }

    fn note_arrival(&mut self, progress: Result<Progress, Refusal>) -> Result<(), Refusal> {
        match progress {
            Ok(Progress::Coming(revision)) if self.is_wanted(&revision) => {
                self.coming = Some(*revision)
            }
            Ok(Progress::Delayed(why)) => self.delay = why,
            Ok(Progress::Held(held, renewal)) => {
                (self.held, self.coming, self.delay) = (Some((*held, renewal)), None, None);
                self.arrival.backoff.reset();
                self.upkeep.stop();
                self.upkeep.pause();
            }
            Err(refusal) if !PASSING.contains(&refusal.reason) => {
                self.refused = self.wanted_revision();
                self.arrival.pause();
                return Err(refusal);
            }
            // This curator's assignment may lag behind what it has just answered.
            Ok(Progress::Coming(_)) | Err(_) => self.arrival.pause(),
        }
        Ok(())
    }

    fn note_upkeep(&mut self, progress: Result<Progress, Refusal>) -> Result<(), Refusal> {
        let outcome = match progress {
            Ok(Progress::Held(held, renewal)) => {
                // A stale assignment may name other peers for a long time.
                if !self.wanted().is_some_and(|wanted| wanted.has_other_peers(&held)) {
                    self.upkeep.backoff.reset();
                }
                self.held = Some((*held, renewal));
                Ok(())
            }
            Err(refusal) if !PASSING.contains(&refusal.reason) => Err(refusal),
            _ => Ok(()),
        };
        self.upkeep.pause();
        outcome
    }
}

impl Task {
    fn new() -> Self {
        let backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
        Self { running: JoinSet::new(), backoff, next_try: Instant::now() }
    }

    fn stop(&mut self) {
        self.running = JoinSet::new();
    }

    fn pause(&mut self) {
        self.next_try = Instant::now() + self.backoff.next_delay();
    }
}

impl Wanted {
    fn revision(self) -> (u64, u64) {
        (self.revision_id, self.variant)
    }

    fn has_other_peers(self, held: &Held) -> bool {
        !held.revision.service.uses.is_empty()
            && ![0, held.peers.version].contains(&self.peers_version)
    }
}
