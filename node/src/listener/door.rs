//! Who may hold a connection, and how many. `docs/performance.md` has these numbers.
//!
//! A connection is silent, then a handshake, and then a stranger's or a known caller's. Each kind has its own
//! share of the process's files, so that no flood of one kind keeps out another, etcd or the disk.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_model::{Reason, Refusal};
use rustix::process::{Resource, getrlimit};
use tokio::time::Instant;

use super::lock;
use super::quota::Quota;
use super::room::{Place, Room};

/// The most of each kind but the last.
const ROOM: usize = 4096;
const GRACE: Duration = Duration::from_secs(5);
/// A client speaks as soon as it has connected.
const SILENT_GRACE: Duration = Duration::from_millis(100);
/// A caller's further connections count as strangers'.
const CONNECTIONS_PER_CALLER: usize = 256;
/// For etcd's tunnels, services and the disk.
const SPARE_FILES: usize = 512;
const WARNING_INTERVAL: Duration = Duration::from_mins(1);

pub(super) struct Door {
    /// Also has those that are being told of a refusal.
    pub silent: Arc<Room>,
    pub handshakes: Arc<Room>,
    strangers: Arc<Room>,
    seats: usize,
    seated: Mutex<Seated>,
    warned: Mutex<HashMap<&'static str, Instant>>,
}

#[derive(Default)]
struct Seated {
    count: usize,
    callers: HashMap<Arc<str>, (usize, Arc<Quota>)>,
}

/// What a connection counts against, once its handshake is over.
pub(super) enum Standing {
    Known(Seat),
    Stranger { _place: Place, quota: Arc<Quota> },
    Refused { _place: Place, why: Refusal },
}

pub(super) struct Seat {
    door: Arc<Door>,
    caller: Arc<str>,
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
            silent: Room::new(room, SILENT_GRACE),
            handshakes: Room::new(room, GRACE),
            strangers: Room::new(room, GRACE),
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
        caller: Option<&str>,
    ) -> Option<Standing> {
        if let Some(seat) = caller.and_then(|caller| self.seat(caller)) {
            return Some(Standing::Known(seat));
        }
        let Ok(place) = self.strangers.enter(from, &handshake.eviction) else {
            let limit = match caller {
                None => format!(
                    "{} connections from callers that it does not know",
                    self.strangers.capacity
                ),
                Some(_) => format!(
                    "{} connections, or of {CONNECTIONS_PER_CALLER} from one caller",
                    self.seats
                ),
            };
            self.warn(
                "strangers",
                format_args!("refusing {from}: this node is at its limit of {limit}"),
            );
            let message = format!("the node that was called is at its limit of {limit}; try again");
            let place = self.silent.enter(from, &handshake.eviction).ok()?;
            return Some(Standing::Refused {
                _place: place,
                why: Refusal::new(Reason::Unavailable, message),
            });
        };
        Some(Standing::Stranger { _place: place, quota: Quota::for_stranger() })
    }

    pub fn seat(self: &Arc<Self>, caller: &str) -> Option<Seat> {
        let mut seated = lock(&self.seated);
        if seated.count >= self.seats {
            let words = format_args!(
                "this curator holds {} connections, which is all that its limit on open files allows; raise that \
                 limit, or add members",
                self.seats
            );
            self.warn("seats", words);
            return None;
        }
        let caller = Arc::<str>::from(caller);
        let (count, quota) =
            seated.callers.entry(caller.clone()).or_insert_with(|| (0, Quota::for_caller()));
        if *count >= CONNECTIONS_PER_CALLER {
            return None;
        }
        *count += 1;
        let quota = quota.clone();
        seated.count += 1;
        Some(Seat { door: self.clone(), caller, quota })
    }

    /// For when something else has used up the files.
    pub fn clear_out(&self) {
        [&self.silent, &self.handshakes, &self.strangers]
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
        let seats: Vec<_> = (0..1000).filter_map(|_| door.seat("node:a")).collect();
        assert!(seats.len() == CONNECTIONS_PER_CALLER && door.seat("node:b").is_some());
        drop(seats);
        let seated = lock(&door.seated);
        assert!(seated.count == 0 && seated.callers.is_empty());
    }
}
