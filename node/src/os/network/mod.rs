//! Brings the network up: by the node file's `[network]`, and by DHCP for what that leaves out. The kernel
//! takes IPv6 addresses from routers' advertisements by itself.

mod dhcp;
mod link;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context as _;
pub(super) use dhcp::Lease;
use futures_util::{FutureExt, StreamExt};
use hearth_nodefile::Network;
use hearth_supervisor::{Context, runnable};
pub(crate) use link::ask;
use link::{Link, Netlink};
use rtnetlink::MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route};
use tokio::time::{Instant, sleep_until};

use super::Platform;
use crate::status::Topic;

/// A link and a lease take a moment, which is not worth a word.
const QUIET: Duration = Duration::from_secs(10);
const RESOLVER: &str = "/etc/resolv.conf";

/// Reads `disk`; writes `addresses`.
pub(super) async fn run(platform: Platform, context: Context) -> anyhow::Result<()> {
    let groups = [rtnetlink::MulticastGroup::Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route];
    let (connection, handle, mut events) = rtnetlink::new_multicast_connection(&groups)?;
    let netlink = Netlink::new(handle);
    let manage = async {
        netlink.bring_up(link::LOOPBACK).await?;
        let (settings, started) = (&platform.disk.wait().await.network, Instant::now());
        let (mut leases, mut active) = (platform.leases.subscribe(), BTreeSet::<Link>::new());
        let mut broken = BTreeSet::new();
        // Routes over a card that has lost its link then give way to those over another.
        for family in ["ipv4", "ipv6"] {
            let _ = std::fs::write(
                format!("/proc/sys/net/{family}/conf/all/ignore_routes_with_linkdown"),
                "1",
            );
        }
        loop {
            let links = Link::all(settings.interface.as_deref());
            for link in links.iter().filter(|link| !link.is_up()) {
                // As when its driver finds no firmware. The others must not suffer for it.
                if !broken.contains(link)
                    && let Err(error) = netlink.bring_up(link.index).await
                {
                    tracing::warn!("{}: {error:#}", link.name);
                    broken.insert(link.clone());
                }
            }
            let connected = links.iter().filter(|link| link.has_carrier()).cloned();
            let wanted: BTreeSet<_> = match (settings.addresses.is_empty(), active.is_empty()) {
                // A cable that comes back may lead to another network, so DHCP begins again.
                (true, _) => connected.collect(),
                (false, true) => connected.take(1).collect(),
                (false, false) => active.clone(),
            };
            for link in active.difference(&wanted) {
                context.stop_child(&link.name).await;
                platform.leases.send_modify(|all| drop(all.remove(&link.index)));
            }
            for link in wanted.difference(&active) {
                let state = (platform.clone(), netlink.clone(), link.clone());
                context.spawn(&link.name, runnable(&state, configure))?;
            }
            active = wanted;

            let addresses = netlink.addresses(&active).await?;
            set_names(&platform, settings, links.first())?;
            let is_late = started.elapsed() >= QUIET;
            let problem =
                (addresses.is_empty() && is_late).then(|| describe(settings, &links, &active));
            platform.status.note(Topic::Platform, problem);
            platform.addresses.send_replace(addresses);
            context.healthy();
            tokio::select! {
                event = events.next() => drop(event.context("netlink has closed")?),
                _ = leases.changed() => {}
                () = sleep_until(started + QUIET), if !is_late => {}
            }
            while let Some(Some(_)) = events.next().now_or_never() {}
        }
    };
    tokio::select! {
        () = connection => anyhow::bail!("netlink has closed"),
        outcome = manage => outcome,
    }
}

async fn configure(
    (platform, netlink, link): (Platform, Netlink, Link),
    context: Context,
) -> anyhow::Result<()> {
    let settings = &platform.disk.wait().await.network;
    if settings.addresses.is_empty() {
        return dhcp::run(&platform, &netlink, &link, &context).await;
    }
    for address in &settings.addresses {
        netlink.add_address(&link, *address, None).await?;
        tracing::info!("{} has {address}, from [network]", link.name);
    }
    for gateway in &settings.gateways {
        netlink.add_route(&link, None, *gateway).await?;
    }
    Ok(())
}

/// The host name, and the DNS servers.
fn set_names(platform: &Platform, settings: &Network, first: Option<&Link>) -> anyhow::Result<()> {
    let leases = platform.leases.borrow().clone();
    let offered = leases.values().find_map(|lease| lease.host_name.as_ref());
    let by_address = || Some(format!("hearth-{}", first?.mac.replace(':', "").get(6..)?));
    let name = settings.hostname.as_ref().or(offered).map(ToString::to_string).or_else(by_address);
    if let Some(name) = name {
        rustix::system::sethostname(&name.as_bytes()[..name.floor_char_boundary(64)])?;
    }

    let offered = leases.values().flat_map(|lease| &lease.dns).map(|server| IpAddr::from(*server));
    let servers = if settings.dns.is_empty() { offered.collect() } else { settings.dns.clone() };
    let search = leases.values().filter_map(|lease| lease.domain.as_ref()).take(1);
    let text: String = (servers.iter().map(|server| format!("nameserver {server}\n")))
        .chain(search.map(|domain| format!("search {domain}\n")))
        .collect();
    if std::fs::read_to_string(RESOLVER).ok().as_ref() != Some(&text) {
        hearth_files::replace(RESOLVER.as_ref(), text.as_bytes())?;
    }
    Ok(())
}

fn describe(settings: &Network, links: &[Link], active: &BTreeSet<Link>) -> String {
    let names = |links: Vec<&Link>| {
        links
            .iter()
            .map(|link| format!("{} ({})", link.name, link.mac))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let all = Link::all(None);
    let cause = match &settings.interface {
        _ if all.is_empty() => {
            "no network card is found; add its module with `ctl image build --module`".into()
        }
        Some(wanted) if links.is_empty() => {
            format!(
                "[network] names the interface {wanted}, and there is only {}",
                names(all.iter().collect())
            )
        }
        _ if !links.iter().any(Link::is_up) => {
            format!(
                "{} does not start; it may need firmware, which an image lacks",
                names(links.iter().collect())
            )
        }
        _ if active.is_empty() => {
            format!("there is no link on {}; check the cable", names(links.iter().collect()))
        }
        _ if settings.addresses.is_empty() => format!(
            "no DHCP server answers on {}; start a DHCP server, or put addresses under [network] in the node file",
            names(active.iter().collect())
        ),
        _ => "the addresses in [network] cannot be set, or another machine has them".into(),
    };
    format!("this machine has no address: {cause}")
}
