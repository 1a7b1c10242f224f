//! A bounded number of connections that no one has vouched for, shared fairly between addresses.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_curator::network_of;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::lock;

pub(super) struct Room {
    pub capacity: usize,
    /// How long a connection is safe from those that come after it. Without it, a fleet that comes all at
    /// once would push each other out, and none get through.
    grace: Duration,
    occupants: Mutex<Occupants>,
    vacancy: Notify,
}

#[derive(Default)]
struct Occupants {
    /// By number, so the oldest first.
    all: BTreeMap<u64, (IpAddr, Instant, Eviction)>,
    by_network: HashMap<IpAddr, BTreeSet<u64>>,
    by_count: BTreeSet<(usize, IpAddr)>,
    numbers_given: u64,
}

/// Tells one connection to end.
#[derive(Clone, Default)]
pub(crate) struct Eviction(Arc<Notify>);

/// Counts against a room until dropped.
pub(crate) struct Place {
    room: Arc<Room>,
    number: u64,
    pub eviction: Eviction,
}

impl Room {
    pub fn new(capacity: usize, grace: Duration) -> Arc<Self> {
        Arc::new(Self { capacity, grace, occupants: Mutex::default(), vacancy: Notify::new() })
    }

    /// Takes a place, another's if need be. If none can be had yet, says when one can.
    pub fn enter(self: &Arc<Self>, from: IpAddr, eviction: &Eviction) -> Result<Place, Instant> {
        let (mut occupants, network, now) =
            (lock(&self.occupants), network_of(from), Instant::now());
        if occupants.all.len() >= self.capacity {
            let own = occupants.by_network.get(&network).map_or(0, BTreeSet::len);
            let crowd = occupants.by_count.last().filter(|(count, _)| *count > self.capacity / 4);
            let oldest = match crowd {
                Some((_, crowded)) => occupants.by_network[crowded].first(),
                None => occupants.all.keys().next(),
            };
            let oldest = *oldest.ok_or(now + self.grace)?;
            let safe_until = occupants.all[&oldest].1 + self.grace;
            if safe_until > now && crowd.is_none_or(|(count, _)| own >= count / 2) {
                return Err(safe_until);
            }
            occupants.remove(oldest).into_iter().for_each(|eviction| eviction.0.notify_one());
        }
        occupants.numbers_given += 1;
        let number = occupants.numbers_given;
        occupants.all.insert(number, (network, now, eviction.clone()));
        occupants.change(network, |numbers| numbers.insert(number));
        Ok(Place { room: self.clone(), number, eviction: eviction.clone() })
    }

    /// Waits for a place, which comes free within the grace.
    pub async fn wait_to_enter(self: &Arc<Self>, from: IpAddr, eviction: &Eviction) -> Place {
        loop {
            match self.enter(from, eviction) {
                Ok(place) => return place,
                Err(time) => drop(timeout_at(time, self.vacancy.notified()).await),
            }
        }
    }

    /// Moves a connection in. It keeps its old place while it waits.
    pub async fn take_over(self: &Arc<Self>, place: Place, from: IpAddr) -> Place {
        self.wait_to_enter(from, &place.eviction).await
    }

    /// Ends the connections that are past their grace.
    pub fn clear_out(&self) {
        let mut occupants = lock(&self.occupants);
        while let Some((&number, (_, since, _))) = occupants.all.first_key_value()
            && since.elapsed() > self.grace
        {
            occupants.remove(number).into_iter().for_each(|eviction| eviction.0.notify_one());
        }
    }
}

impl Occupants {
    fn remove(&mut self, number: u64) -> Option<Eviction> {
        let (network, _, eviction) = self.all.remove(&number)?;
        self.change(network, |numbers| numbers.remove(&number));
        Some(eviction)
    }

    fn change(&mut self, network: IpAddr, change: impl FnOnce(&mut BTreeSet<u64>) -> bool) {
        let mut numbers = self.by_network.remove(&network).unwrap_or_default();
        self.by_count.remove(&(numbers.len(), network));
        change(&mut numbers);
        if !numbers.is_empty() {
            self.by_count.insert((numbers.len(), network));
            self.by_network.insert(network, numbers);
        }
    }
}

impl Eviction {
    /// Gives `None` if the connection is evicted first.
    pub async fn cuts_short<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.0.notified() => None,
            done = work => Some(done),
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.room.occupants).remove(self.number);
        self.room.vacancy.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(5);

    fn enter(room: &Arc<Room>, host: u8) -> Option<Place> {
        room.enter([127, 0, 0, host].into(), &Eviction::default()).ok()
    }

    async fn evicted(places: &[Place]) -> Vec<usize> {
        let mut gone = Vec::new();
        for (index, place) in places.iter().enumerate() {
            gone.extend(place.eviction.cuts_short(async {}).await.is_none().then_some(index));
        }
        gone
    }

    #[tokio::test(start_paused = true)]
    async fn the_oldest_goes_but_not_before_its_time() {
        let room = Room::new(8, GRACE);
        let mut places: Vec<_> = (0..8).map(|host| enter(&room, host).unwrap()).collect();
        assert!(enter(&room, 9).is_none());
        places.remove(3);
        places.extend(enter(&room, 9));
        let start = Instant::now();
        let _waited = room.wait_to_enter([127, 0, 0, 10].into(), &Eviction::default()).await;
        assert_eq!((start.elapsed(), evicted(&places).await), (GRACE, vec![0]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_crowd_from_one_address_pushes_out_only_its_own_and_yields_to_others() {
        let room = Room::new(8, GRACE);
        let places: Vec<_> =
            [1, 2, 2, 2, 2, 2, 2, 2].map(|host| enter(&room, host).unwrap()).into();
        assert!(enter(&room, 2).is_none());
        let _other = enter(&room, 3).unwrap();
        tokio::time::advance(GRACE).await;
        let _later = enter(&room, 2).unwrap();
        assert_eq!(evicted(&places).await, [1, 2]);
        drop((places, _other, _later));
        let left = lock(&room.occupants);
        assert!(left.all.is_empty() && left.by_network.is_empty() && left.by_count.is_empty());
    }
}
