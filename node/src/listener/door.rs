//! Who may hold a connection, and how many. `docs/performance.md` has these numbers.
//!
//! A connection waits in the lobby, then is a handshake, and then a stranger's or a known caller's. Each kind has its own
//! share of the process's files, so that no flood of one kind keeps out another, etcd or the disk.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_curator::Acquaintance;
use hearth_model::{Reason, Refusal};
use rustix::process::{Resource, getrlimit};
use tokio::time::Instant;

use super::lock;
use super::quota::{Pool, Quota};
use super::room::{Place, Room};

/// The most of each kind but the last.
const ROOM: usize = 4096;
const GRACE: Duration = Duration::from_secs(5);
/// A client speaks as soon as it has connected. Nothing is accepted while the lobby is full and all are in grace.
const LOBBY_GRACE: Duration = Duration::from_millis(100);
/// A caller's further connections count as strangers'.
const CONNECTIONS_PER_CALLER: usize = 256;
const CONNECTIONS_PER_APPLICANT: usize = 2;
/// For etcd's tunnels, services and the disk.
const SPARE_FILES: usize = 512;
const WARNING_INTERVAL: Duration = Duration::from_mins(1);

pub(super) struct Door {
    /// Those that are silent, wait their turn for a handshake, or are being told of a refusal.
    pub lobby: Arc<Room>,
    pub handshakes: Arc<Room>,
    strangers: Arc<Room>,
    /// What strangers and applicants may send beyond their own small allowances.
    pool: Arc<Pool>,
    seats: usize,
    seated: Mutex<Seated>,
    warned: Mutex<HashMap<&'static str, Instant>>,
}

#[derive(Default)]
struct Seated {
    count: usize,
    callers: HashMap<Acquaintance, (usize, Arc<Quota>)>,
}

/// What a connection counts against, once its handshake is over.
pub(super) enum Standing {
    Known(Seat),
    Stranger { _place: Place, quota: Arc<Quota> },
    Refused { _place: Place, why: Refusal },
}

pub(super) struct Seat {
    door: Arc<Door>,
    caller: Acquaintance,
    quota: Arc<Quota>,
}

impl Door {
    pub fn new() -> Arc<Self> {
        let files = getrlimit(Resource::Nofile).current.and_then(|files| files.try_into().ok());
        Self::with_files(files.unwrap_or(usize::MAX))
    }

    fn with_files(files: usize) -> Arc<Self> {
        let connections = files - SPARE_FILES.min(files / 2);
        let room = (connections / 8).clamp(1, ROOM);
        Arc::new(Self {
            lobby: Room::new(room, LOBBY_GRACE),
            handshakes: Room::new(room, GRACE),
            strangers: Room::new(room, GRACE),
            pool: Arc::default(),
            seats: connections.saturating_sub(3 * room),
            seated: Mutex::default(),
            warned: Mutex::default(),
        })
    }

    /// `caller` is who the cluster knows the other end as. `None` if there is no room even to refuse it.
    pub fn admit(
        self: &Arc<Self>,
        handshake: Place,
        from: IpAddr,
        caller: Option<&Acquaintance>,
    ) -> Option<Standing> {
        if let Some(seat) = caller.and_then(|caller| self.seat(caller)) {
            return Some(Standing::Known(seat));
        }
        let Ok(place) = self.strangers.enter(from, &handshake.eviction) else {
            let limit = match caller {
                Some(Acquaintance::Trusted(_)) => format!(
                    "{} connections, or of {CONNECTIONS_PER_CALLER} from one caller",
                    self.seats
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
            let place = self.lobby.enter(from, &handshake.eviction).ok()?;
            return Some(Standing::Refused {
                _place: place,
                why: Refusal::new(Reason::Unavailable, message),
            });
        };
        Some(Standing::Stranger { _place: place, quota: Quota::for_stranger(&self.pool) })
    }

    pub fn seat(self: &Arc<Self>, caller: &Acquaintance) -> Option<Seat> {
        let (mut seated, is_trusted) =
            (lock(&self.seated), matches!(caller, Acquaintance::Trusted(_)));
        // Whoever has a token can make applicants by the thousand.
        if !is_trusted && seated.count >= self.seats / 2 {
            return None;
        }
        if seated.count >= self.seats {
            let words = format_args!(
                "this curator holds {} connections, which is all that its limit on open files allows; raise that \
                 limit, or add members",
                self.seats
            );
            self.warn("seats", words);
            return None;
        }
        let (count, quota) = seated.callers.entry(caller.clone()).or_insert_with(|| {
            (0, if is_trusted { Quota::for_caller() } else { Quota::for_stranger(&self.pool) })
        });
        if *count >= if is_trusted { CONNECTIONS_PER_CALLER } else { CONNECTIONS_PER_APPLICANT } {
            return None;
        }
        *count += 1;
        let quota = quota.clone();
        seated.count += 1;
        Some(Seat { door: self.clone(), caller: caller.clone(), quota })
    }

    /// For when something else has used up the files.
    pub fn clear_out(&self) {
        [&self.lobby, &self.handshakes, &self.strangers]
            .into_iter()
            .for_each(|room| room.clear_out());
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

impl Standing {
    /// Whether the cluster may yet come to know its caller better.
    pub fn can_rise(&self) -> bool {
        matches!(
            self,
            Self::Stranger { .. } | Self::Known(Seat { caller: Acquaintance::Applicant(_), .. })
        )
    }

    pub fn quota(&self) -> Result<&Arc<Quota>, Refusal> {
        match self {
            Self::Known(Seat { quota, .. }) | Self::Stranger { quota, .. } => Ok(quota),
            Self::Refused { why, .. } => Err(why.clone()),
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seated = lock(&self.door.seated);
        seated.count -= 1;
        match seated.callers.get_mut(&self.caller) {
            Some((count @ 2.., _)) => *count -= 1,
            _ => drop(seated.callers.remove(&self.caller)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_never_add_up_to_more_files_than_there_are() {
        let shares = |files| {
            let door = Door::with_files(files);
            (door.handshakes.capacity, door.strangers.capacity, door.seats)
        };
        assert_eq!(shares(256), (16, 16, 80));
        assert_eq!(shares(20_000), (2436, 2436, 12_180));
        assert_eq!(shares(524_288), (4096, 4096, 511_488));
    }

    #[test]
    fn one_caller_cannot_take_every_seat() {
        let door = Door::with_files(20_000);
        let seats: Vec<_> = (0..1000).filter_map(|_| door.seat(&trusted("a"))).collect();
        assert!(seats.len() == CONNECTIONS_PER_CALLER && door.seat(&trusted("b")).is_some());
        drop(seats);
        let seated = lock(&door.seated);
        assert!(seated.count == 0 && seated.callers.is_empty());
    }

    #[test]
    fn applicants_have_two_seats_each_and_leave_half_for_others() {
        let door = Door::with_files(256);
        let seat = |number: usize| door.seat(&Acquaintance::Applicant(number.to_string().into()));
        let first: Vec<_> = (0..10).filter_map(|_| seat(0)).collect();
        let others: Vec<_> = (1..100).filter_map(seat).collect();
        let rest: Vec<_> = (0..100).filter_map(|_| door.seat(&trusted("a"))).collect();
        assert_eq!([first.len(), others.len(), rest.len()], [2, 38, 40]);
    }

    fn trusted(name: &str) -> Acquaintance {
        Acquaintance::Trusted(name.into())
    }
}
