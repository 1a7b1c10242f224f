//! Who may hold connections, and how many. `docs/performance.md` has these numbers.
//!
//! A connection first waits in the queue, and then does its handshake. After that it belongs to an unknown caller or
//! a known caller. Each kind has its own share of the process's open files. So a flood of one kind cannot block
//! another kind, etcd or the disk.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_curator::CallerKind;
use hearth_model::{Reason, Refusal};
use rustix::process::{Resource, getrlimit};
use tokio::time::Instant;

use super::lock;
use super::pool::{ConnectionPool, ConnectionSlot};
use super::quota::{Pool, Quota};
use super::reads::Reads;
use super::turns::Turns;

/// The most of each kind but the last.
const POOL_SIZE: usize = 4096;
const GRACE: Duration = Duration::from_secs(5);
/// A client speaks as soon as it has connected. Nothing is accepted while the queue is full and all are in grace.
const QUEUE_GRACE: Duration = Duration::from_millis(100);
/// A caller's further connections count as strangers'.
const CONNECTIONS_PER_CALLER: usize = 256;
const CONNECTIONS_PER_APPLICANT: usize = 2;
/// For etcd's tunnels, services and the disk.
const SPARE_FILES: usize = 512;
const WARNING_INTERVAL: Duration = Duration::from_mins(1);

pub(super) struct Acceptor {
    /// Those that are silent, wait their turn for a handshake, or are being told of a refusal.
    pub queue: Arc<ConnectionPool>,
    pub handshakes: Arc<ConnectionPool>,
    pub reads: Reads,
    pub turns: Turns,
    strangers: Arc<ConnectionPool>,
    /// What strangers and applicants may send beyond their own small allowances.
    pool: Arc<Pool>,
    caller_slots: usize,
    known: Mutex<Callers>,
    warned: Mutex<HashMap<&'static str, Instant>>,
}

#[derive(Default)]
struct Callers {
    count: usize,
    callers: HashMap<CallerKind, (usize, Arc<Quota>)>,
}

/// What a connection counts against, once its handshake is over.
pub(super) enum Admission {
    Known(CallerSlot),
    Stranger { _slot: ConnectionSlot, quota: Arc<Quota> },
    Refused { _slot: ConnectionSlot, why: Refusal },
}

pub(super) struct CallerSlot {
    acceptor: Arc<Acceptor>,
    caller: CallerKind,
    quota: Arc<Quota>,
}

impl Acceptor {
    pub fn new() -> Arc<Self> {
        let files = getrlimit(Resource::Nofile).current.and_then(|files| files.try_into().ok());
        Self::with_files(files.unwrap_or(usize::MAX))
    }

    fn with_files(files: usize) -> Arc<Self> {
        let connections = files - SPARE_FILES.min(files / 2);
        let pool_size = (connections / 10).clamp(1, POOL_SIZE);
        Arc::new(Self {
            queue: ConnectionPool::new(pool_size, QUEUE_GRACE),
            handshakes: ConnectionPool::new(pool_size, GRACE),
            strangers: ConnectionPool::new(pool_size, GRACE),
            reads: Reads::default(),
            turns: Turns::default(),
            pool: Arc::default(),
            caller_slots: connections.saturating_sub(3 * pool_size),
            known: Mutex::default(),
            warned: Mutex::default(),
        })
    }

    /// `caller` is who the cluster knows the other end as. `None` if there is no room even to refuse it.
    pub fn admit(
        self: &Arc<Self>,
        handshake: ConnectionSlot,
        from: IpAddr,
        caller: Option<&CallerKind>,
    ) -> Option<Admission> {
        if let Some(caller_slot) = caller.and_then(|caller| self.caller_slot(caller)) {
            return Some(Admission::Known(caller_slot));
        }
        let Ok(slot) = self.strangers.enter(from, &handshake.eviction) else {
            let limit = match caller {
                Some(CallerKind::Trusted(_)) => format!(
                    "{} connections, or of {CONNECTIONS_PER_CALLER} from one caller",
                    self.caller_slots
                ),
                _ => format!(
                    "{} connections from callers that it does not know",
                    self.strangers.capacity
                ),
            };
            self.warn(
                "strangers",
                format_args!("refusing {from}: this node is at its limit of {limit}"),
            );
            let message = format!("the node that was called is at its limit of {limit}; try again");
            let slot = self.queue.enter(from, &handshake.eviction).ok()?;
            return Some(Admission::Refused {
                _slot: slot,
                why: Refusal::new(Reason::Unavailable, message),
            });
        };
        Some(Admission::Stranger { _slot: slot, quota: Quota::for_stranger(&self.pool) })
    }

    pub fn caller_slot(self: &Arc<Self>, caller: &CallerKind) -> Option<CallerSlot> {
        let (mut known, is_trusted) = (lock(&self.known), matches!(caller, CallerKind::Trusted(_)));
        // Whoever has a token can make applicants by the thousand.
        if !is_trusted && known.count >= self.caller_slots / 2 {
            return None;
        }
        if known.count >= self.caller_slots {
            let words = format_args!(
                "this curator holds {} connections, which is all that its limit on open files allows; raise that \
                 limit, or add members",
                self.caller_slots
            );
            self.warn("caller_slots", words);
            return None;
        }
        let (count, quota) = known.callers.entry(caller.clone()).or_insert_with(|| {
            (0, if is_trusted { Quota::for_caller() } else { Quota::for_stranger(&self.pool) })
        });
        if *count >= if is_trusted { CONNECTIONS_PER_CALLER } else { CONNECTIONS_PER_APPLICANT } {
            return None;
        }
        *count += 1;
        let quota = quota.clone();
        known.count += 1;
        Some(CallerSlot { acceptor: self.clone(), caller: caller.clone(), quota })
    }

    /// Workers that wait for their turn borrow these.
    pub fn free_caller_slots(&self) -> usize {
        self.caller_slots.saturating_sub(lock(&self.known).count)
    }

    /// For when something else has used up the files.
    pub fn clear_out(&self) {
        [&self.queue, &self.handshakes, &self.strangers]
            .into_iter()
            .for_each(|pool| pool.clear_out());
    }

    /// A flood must not fill the log as well.
    pub fn warn(&self, topic: &'static str, words: std::fmt::Arguments<'_>) {
        let mut warned = lock(&self.warned);
        if warned.get(topic).is_none_or(|time| time.elapsed() > WARNING_INTERVAL) {
            warned.insert(topic, Instant::now());
            tracing::warn!("{words}");
        }
    }
}

impl Admission {
    /// Whether the cluster may yet come to know its caller better.
    pub fn may_become_known(&self) -> bool {
        matches!(
            self,
            Self::Stranger { .. }
                | Self::Known(CallerSlot { caller: CallerKind::Applicant(_), .. })
        )
    }

    pub fn quota(&self) -> Result<&Arc<Quota>, Refusal> {
        match self {
            Self::Known(CallerSlot { quota, .. }) | Self::Stranger { quota, .. } => Ok(quota),
            Self::Refused { why, .. } => Err(why.clone()),
        }
    }
}

impl Drop for CallerSlot {
    fn drop(&mut self) {
        let mut known = lock(&self.acceptor.known);
        known.count -= 1;
        match known.callers.get_mut(&self.caller) {
            Some((count @ 2.., _)) => *count -= 1,
            _ => drop(known.callers.remove(&self.caller)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_never_add_up_to_more_files_than_there_are() {
        let shares = |files| {
            let acceptor = Acceptor::with_files(files);
            (acceptor.handshakes.capacity, acceptor.strangers.capacity, acceptor.caller_slots)
        };
        assert_eq!(shares(256), (12, 12, 92));
        assert_eq!(shares(20_000), (1948, 1948, 13_644));
        assert_eq!(shares(524_288), (4096, 4096, 511_488));
    }

    #[test]
    fn one_caller_cannot_take_every_seat() {
        let acceptor = Acceptor::with_files(20_000);
        let caller_slots: Vec<_> =
            (0..1000).filter_map(|_| acceptor.caller_slot(&trusted("a"))).collect();
        assert!(
            caller_slots.len() == CONNECTIONS_PER_CALLER
                && acceptor.caller_slot(&trusted("b")).is_some()
        );
        drop(caller_slots);
        let known = lock(&acceptor.known);
        assert!(known.count == 0 && known.callers.is_empty());
    }

    #[test]
    fn applicants_have_two_seats_each_and_leave_half_for_others() {
        let acceptor = Acceptor::with_files(256);
        let caller_slot =
            |number: usize| acceptor.caller_slot(&CallerKind::Applicant(number.to_string().into()));
        let first: Vec<_> = (0..10).filter_map(|_| caller_slot(0)).collect();
        let others: Vec<_> = (1..100).filter_map(caller_slot).collect();
        let rest: Vec<_> = (0..100).filter_map(|_| acceptor.caller_slot(&trusted("a"))).collect();
        assert_eq!([first.len(), others.len(), rest.len()], [2, 44, 46]);
    }

    fn trusted(name: &str) -> CallerKind {
        CallerKind::Trusted(name.into())
    }
}
