//! The ways to an address: each that DNS gives for it, or for its proxy.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hearth_model::{Address, ProxyUrl, Reason, Refusal, short_list};
use tokio::net::TcpStream;

use crate::proxy;
use crate::queue::Timers;

/// An attempt's head start over the next, so that a silent one costs little.
const HEAD_START: Duration = Duration::from_millis(250);
/// As many as can be tried within a dial's deadline. The next dial draws others.
const MAX_ROUTES: usize = 24;
const ROUTES_NAMED: usize = 3;

#[derive(Clone)]
pub(crate) struct Route {
    pub to: Address,
    pub first_hop: SocketAddr,
    pub proxy: Option<ProxyUrl>,
}

impl Route {
    pub async fn connect(&self) -> Result<TcpStream, Refusal> {
        let tcp = TcpStream::connect(self.first_hop).await.map_err(unavailable)?;
        tcp.set_nodelay(true).map_err(unavailable)?;
        match &self.proxy {
            Some(url) => Box::pin(proxy::tunnel(tcp, url, &self.to)).await,
            None => Ok(tcp),
        }
    }
}

/// Makes an attempt by each route, until one works. A name may have addresses that are dead, that this machine has no
/// route to, or at which something else answers, so an attempt is the whole handshake.
pub(crate) async fn by_any<T, Attempt: Future<Output = Result<T, Refusal>>>(
    to: &Address,
    proxy: Option<ProxyUrl>,
    timers: &Timers,
    attempt: impl Fn(Route) -> Attempt,
) -> Result<T, Refusal> {
    let attempts = async {
        let hops = resolve(proxy.as_ref().map_or(to, ProxyUrl::address)).await?;
        let route = |first_hop| Route { to: to.clone(), first_hop, proxy: proxy.clone() };
        race(hops, timers, |hop| attempt(route(hop))).await.map_err(summarise)
    };
    attempts.await.map_err(|refusal| match &proxy {
        Some(proxy) => {
            Refusal::new(refusal.reason, format!("through the proxy {proxy}: {refusal}"))
        }
        None => refusal,
    })
}

/// The first attempt that works, or else every failure. They start in order, each a moment after the last.
pub(crate) async fn race<Item: Copy, T, Attempt: Future<Output = Result<T, Refusal>>>(
    items: Vec<Item>,
    timers: &Timers,
    attempt: impl Fn(Item) -> Attempt,
) -> Result<T, Vec<(Item, Refusal)>> {
    let (mut waiting, mut running, mut failures) =
        (items.into_iter(), FuturesUnordered::new(), Vec::new());
    loop {
        if let Some(item) = waiting.next() {
            running
                .push(futures_util::FutureExt::map(attempt(item), move |outcome| (item, outcome)));
        }
        tokio::select! {
            biased;
            next = running.next() => match next {
                Some((_, Ok(value))) => return Ok(value),
                Some((item, Err(refusal))) => failures.push((item, refusal)),
                None => return Err(failures),
            },
            () = timers.sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}

/// The addresses of a host that are worth a try.
pub async fn resolve(address: &Address) -> Result<Vec<SocketAddr>, Refusal> {
    if let Some(ip) = address.ip() {
        return Ok(vec![(ip, address.port()).into()]);
    }
    let found = tokio::net::lookup_host((address.host(), address.port())).await;
    let found = order(found.map_err(unavailable)?.collect());
    Some(found).filter(|found| !found.is_empty()).ok_or_else(|| {
        unavailable(format_args!(
            "DNS gives {} no address that a machine can have; a filter may block the name",
            address.host()
        ))
    })
}

/// The two families take turns. Within each the order is random, so that one name spreads its callers over the
/// curators, and one that cannot serve is not tried first for ever.
fn order(mut found: Vec<SocketAddr>) -> Vec<SocketAddr> {
    // Linux takes the unspecified address for this machine.
    found.retain(|one| !one.ip().to_canonical().is_unspecified() && !one.ip().is_multicast());
    let prefers_v6 = found.first().is_some_and(SocketAddr::is_ipv6);
    found.sort();
    found.dedup();
    fastrand::shuffle(&mut found);
    let (first, second): (Vec<_>, Vec<_>) =
        found.into_iter().partition(|one| one.is_ipv6() == prefers_v6);
    let turns = (0..MAX_ROUTES).flat_map(|index| [first.get(index), second.get(index)]);
    turns.flatten().copied().take(MAX_ROUTES).collect()
}

/// What a curator has said counts for more than a silence.
fn summarise(mut failures: Vec<(SocketAddr, Refusal)>) -> Refusal {
    failures.sort_by_key(|(hop, refusal)| (refusal.reason == Reason::Unavailable, *hop));
    let Some((_, first)) = failures.first() else { return unavailable("it has no address") };
    if failures.iter().all(|(_, refusal)| refusal.message == first.message) {
        return first.clone();
    }
    let agree = failures.iter().all(|(_, refusal)| refusal.reason == first.reason);
    let each = failures.iter().map(|(hop, refusal)| format!("({}) {refusal}", hop.ip()));
    Refusal::new(
        if agree { first.reason } else { Reason::Unavailable },
        short_list(each, ROUTES_NAMED),
    )
}

pub(crate) fn unavailable(cause: impl std::fmt::Display) -> Refusal {
    Refusal::new(Reason::Unavailable, cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_addresses_of_one_family_do_not_crowd_out_the_other() {
        let v6 = (1..200).map(|number| format!("[fd00::{number}]:1"));
        let rest =
            ["0.0.0.0:1", "[::]:1", "224.0.0.1:1", "10.0.0.1:1", "10.0.0.1:1"].map(String::from);
        let found = order(v6.chain(rest).map(|text| text.parse().unwrap()).collect());
        assert_eq!((found.len(), found[1].to_string()), (MAX_ROUTES, "10.0.0.1:1".into()));
        assert_eq!(found.iter().filter(|one| one.is_ipv4()).count(), 1);
    }
}
