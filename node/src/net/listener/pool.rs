//! A bounded number of connections from unknown callers, shared fairly between addresses.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_curator::network_of;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::lock;

pub(super) struct ConnectionPool {
    pub capacity: usize,
    /// How long a connection is safe from those that come after it. Without it, a fleet that comes all at
    /// once would push each other out, and none get through.
    grace: Duration,
    connections: Mutex<Connections>,
    vacancy: Notify,
}

#[derive(Default)]
struct Connections {
    /// By number, so the oldest first.
    all: BTreeMap<u64, (IpAddr, Instant, Eviction)>,
    by_network: HashMap<IpAddr, BTreeSet<u64>>,
    by_count: BTreeSet<(usize, IpAddr)>,
    numbers_given: u64,
}

/// Tells one connection to end.
#[derive(Clone, Default)]
pub(crate) struct Eviction(Arc<Notify>);

/// Counts against a pool until dropped.
pub(crate) struct ConnectionSlot {
    pool: Arc<ConnectionPool>,
    number: u64,
    pub eviction: Eviction,
}

impl ConnectionPool {
    pub fn new(capacity: usize, grace: Duration) -> Arc<Self> {
        Arc::new(Self { capacity, grace, connections: Mutex::default(), vacancy: Notify::new() })
    }

    /// Takes a slot, another's if need be. If none can be had yet, says when one can.
    pub fn enter(
        self: &Arc<Self>,
        from: IpAddr,
        eviction: &Eviction,
    ) -> Result<ConnectionSlot, Instant> {
        let (mut connections, network, now) =
            (lock(&self.connections), network_of(from), Instant::now());
        if connections.all.len() >= self.capacity {
            let own = connections.by_network.get(&network).map_or(0, BTreeSet::len);
            let crowd = connections.by_count.last().filter(|(count, _)| *count > self.capacity / 4);
            let oldest = match crowd {
                Some((_, crowded)) => connections.by_network[crowded].first(),
                None => connections.all.keys().next(),
            };
            let oldest = *oldest.ok_or(now + self.grace)?;
            let safe_until = connections.all[&oldest].1 + self.grace;
            if safe_until > now && crowd.is_none_or(|(count, _)| own >= count / 2) {
                return Err(safe_until);
            }
            connections.remove(oldest).into_iter().for_each(|eviction| eviction.0.notify_one());
        }
        connections.numbers_given += 1;
        let number = connections.numbers_given;
        connections.all.insert(number, (network, now, eviction.clone()));
        connections.change(network, |numbers| numbers.insert(number));
        Ok(ConnectionSlot { pool: self.clone(), number, eviction: eviction.clone() })
    }

    /// Waits for a slot, which comes free within the grace.
    pub async fn wait_to_enter(
        self: &Arc<Self>,
        from: IpAddr,
        eviction: &Eviction,
    ) -> ConnectionSlot {
        loop {
            match self.enter(from, eviction) {
                Ok(slot) => return slot,
                Err(time) => drop(timeout_at(time, self.vacancy.notified()).await),
            }
        }
    }

    /// Moves a connection in. It keeps its old slot while it waits.
    pub async fn take_over(self: &Arc<Self>, slot: ConnectionSlot, from: IpAddr) -> ConnectionSlot {
        self.wait_to_enter(from, &slot.eviction).await
    }

    /// Ends the connections that are past their grace.
    pub fn clear_out(&self) {
        let mut connections = lock(&self.connections);
        while let Some((&number, (_, since, _))) = connections.all.first_key_value()
            && since.elapsed() > self.grace
        {
            connections.remove(number).into_iter().for_each(|eviction| eviction.0.notify_one());
        }
    }
}

impl Connections {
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

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        lock(&self.pool.connections).remove(self.number);
        self.pool.vacancy.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(5);

    fn enter(pool: &Arc<ConnectionPool>, host: u8) -> Option<ConnectionSlot> {
        pool.enter([127, 0, 0, host].into(), &Eviction::default()).ok()
    }

    async fn evicted(slots: &[ConnectionSlot]) -> Vec<usize> {
        let mut gone = Vec::new();
        for (index, slot) in slots.iter().enumerate() {
            gone.extend(slot.eviction.cuts_short(async {}).await.is_none().then_some(index));
        }
        gone
    }

    #[tokio::test(start_paused = true)]
    async fn the_oldest_goes_but_not_before_its_time() {
        let pool = ConnectionPool::new(8, GRACE);
        let mut slots: Vec<_> = (0..8).map(|host| enter(&pool, host).unwrap()).collect();
        assert!(enter(&pool, 9).is_none());
        slots.remove(3);
        slots.extend(enter(&pool, 9));
        let start = Instant::now();
        let _waited = pool.wait_to_enter([127, 0, 0, 10].into(), &Eviction::default()).await;
        assert_eq!((start.elapsed(), evicted(&slots).await), (GRACE, vec![0]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_crowd_from_one_address_pushes_out_only_its_own_and_yields_to_others() {
        let pool = ConnectionPool::new(8, GRACE);
        let slots: Vec<_> = [1, 2, 2, 2, 2, 2, 2, 2].map(|host| enter(&pool, host).unwrap()).into();
        assert!(enter(&pool, 2).is_none());
        let _other = enter(&pool, 3).unwrap();
        tokio::time::advance(GRACE).await;
        let _later = enter(&pool, 2).unwrap();
        assert_eq!(evicted(&slots).await, [1, 2]);
        drop((slots, _other, _later));
        let left = lock(&pool.connections);
        assert!(left.all.is_empty() && left.by_network.is_empty() && left.by_count.is_empty());
    }
}
