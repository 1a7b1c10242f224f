//! Counts the failed attempts of unknown callers, by address.
//!
//! Past the limit, an attempt that the cache would refuse is refused at once, and costs etcd nothing. An attempt that
//! the cache would accept continues. So machines that share an address cannot lock each other out.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use hearth_model::{Reason, Refusal};

use super::{Authorizer, Peer};
use crate::store::{Txn, lock};

const LIMIT: u32 = 1200;
const WINDOW: Duration = Duration::from_mins(1);
const MAX_ADDRESSES: usize = 65_536;

#[derive(Default)]
pub(crate) struct Failures {
    /// When the first of these was.
    since: Option<Instant>,
    counts: HashMap<IpAddr, u32>,
}

/// What counts as one address: whoever has one in IPv6 has its /64.
pub fn network_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

impl Failures {
    pub fn count(&mut self, address: IpAddr, now: Instant) {
        if !self.is_current(now) {
            *self = Self { since: Some(now), counts: HashMap::new() };
        }
        let network = network_of(address);
        if self.counts.len() < MAX_ADDRESSES || self.counts.contains_key(&network) {
            self.counts
                .entry(network)
                .and_modify(|count| *count = count.saturating_add(1))
                .or_insert(1);
        }
    }

    fn is_over(&self, address: IpAddr, now: Instant) -> bool {
        self.is_current(now) && self.counts.get(&network_of(address)) >= Some(&LIMIT)
    }

    fn is_current(&self, now: Instant) -> bool {
        self.since.is_some_and(|since| now.duration_since(since) < WINDOW)
    }
}

impl Authorizer {
    /// Refuses a stranger whose address is past the limit, if the rule fails on the cache. That may be a
    /// moment old, so the reason is never one that a node acts on.
    pub(crate) fn screen<T>(
        &self,
        peer: &Peer,
        rule: impl FnOnce(&mut Txn) -> Result<T, Refusal>,
    ) -> Result<(), Refusal> {
        let address = peer.address.ip();
        if !lock(&self.failures).is_over(address, Instant::now()) {
            return Ok(());
        }
        let state = self.store.cached();
        match rule(&mut Txn::new(&state)) {
            Err(refusal) if peer.is_stranger(&state) => {
                let message = format!(
                    "{address} is past its limit of {LIMIT} failed attempts a minute, and this attempt failed too: {refusal}"
                );
                Err(Refusal::new(Reason::LimitReached, message))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_over_for_the_rest_of_the_minute_and_alone() {
        let (mut failures, start) = (Failures::default(), Instant::now());
        let [flooder, neighbour, other] =
            ["2001:db8::1", "2001:db8::2", "2001:db8:0:1::1"].map(|text| text.parse().unwrap());
        (1..LIMIT).for_each(|_| failures.count(flooder, start));
        assert!(!failures.is_over(flooder, start));
        failures.count(neighbour, start + WINDOW / 2);
        assert!(failures.is_over(flooder, start + WINDOW / 2) && !failures.is_over(other, start));
        assert!(!failures.is_over(flooder, start + WINDOW));
        (0..100_000).for_each(|n| failures.count(u32::to_be_bytes(n).into(), start + WINDOW));
        assert_eq!(failures.counts.len(), MAX_ADDRESSES);
    }
}
