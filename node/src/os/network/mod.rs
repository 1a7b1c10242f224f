//! Brings the network up: by the node file's `[network]`, and by DHCP for what that leaves out. The kernel
//! takes IPv6 addresses from routers' advertisements by itself.

mod devices;
mod dhcp;
mod dhcp_message;
mod dhcp_socket;
mod link;
pub(super) mod trial;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::Context as _;
use dhcp::Dhcp;
pub(super) use dhcp::{Lease, LeaseId};
use futures_util::{FutureExt, Stream, StreamExt};
use hearth_nodefile::{Addressing, Device, Interface, Network};
use hearth_supervisor::{Context, runnable};
use ipnet::IpNet;
pub(super) use link::Link;
use link::Netlink;
pub(crate) use link::ask;
use rtnetlink::MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route};
use tokio::time::{Instant, sleep_until};

use super::Platform;
use crate::state::use_proxy;
use crate::status::Topic;

/// A link and a lease take a moment, which is not worth a word.
const QUIET: Duration = Duration::from_secs(10);
const RESOLVER: &str = "/etc/resolv.conf";

/// Reads `disk` and `network`; writes `addresses` and `applied_network`.
pub(super) async fn run(platform: Platform, context: Context) -> anyhow::Result<()> {
    let groups = [rtnetlink::MulticastGroup::Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route];
    let (connection, handle, mut events) = rtnetlink::new_multicast_connection(&groups)?;
    let netlink = Netlink::new(handle);
    let manage = async {
        netlink.bring_up(link::LOOPBACK).await?;
        platform.disk.wait().await;
        // Routes over a card that has lost its link then give way to those over another.
        for family in ["ipv4", "ipv6"] {
            let _ = std::fs::write(
                format!("/proc/sys/net/{family}/conf/all/ignore_routes_with_linkdown"),
                "1",
            );
        }
        let (mut wanted, mut first_card) = (platform.network.subscribe(), None);
        loop {
            let settings = wanted.borrow_and_update().clone();
            devices::start_afresh(&netlink, &settings).await?;
            use_proxy(&settings);
            let (active, broken) = Default::default();
            let mut manager = Manager {
                platform: platform.clone(),
                netlink: netlink.clone(),
                context: context.clone(),
                plan: settings.plan(),
                settings,
                active,
                broken,
                first_card,
            };
            tokio::select! {
                Err(error) = manager.follow(&mut events) => return Err(error),
                changed = wanted.changed() => changed?,
            }
            manager.run_only(BTreeMap::new()).await?;
            first_card = manager.first_card;
        }
    };
    tokio::select! {
        () = connection => anyhow::bail!("netlink has closed"),
        outcome = manage => outcome,
    }
}

/// Keeps the interfaces as one set of settings wants them, while cards and links come and go.
struct Manager {
    platform: Platform,
    netlink: Netlink,
    context: Context,
    settings: Network,
    plan: Vec<Interface>,
    /// Each has a child that gives it addresses.
    active: BTreeSet<Link>,
    /// What the kernel has refused, with its error. It is not asked again, and the others must not suffer for it.
    broken: BTreeMap<String, String>,
    /// The one that has got the addresses for having a link first. Later settings must not choose another.
    first_card: Option<Link>,
}

impl Manager {
    async fn follow(&mut self, events: &mut (impl Stream + Unpin)) -> anyhow::Result<Infallible> {
        let (platform, started) = (&self.platform.clone(), Instant::now());
        let mut leases = platform.leases.subscribe();
        loop {
            let wanted =
                if self.plan.is_empty() { self.use_cards().await } else { self.use_plan().await };
            self.run_only(wanted).await?;
            let addresses = self.netlink.addresses(&self.active).await?;
            let cards =
                Link::cards(self.settings.interface.as_deref().filter(|_| self.plan.is_empty()));
            set_names(platform, &self.settings, cards.first())?;
            let is_late = started.elapsed() >= QUIET;
            let problem = (addresses.is_empty() && is_late).then(|| self.describe(&cards));
            platform.status.note(Topic::Platform, problem);
            platform.addresses.send_replace(addresses);
            if platform.applied_network.send_replace(self.settings.clone()) != self.settings
                && let Some(node) = platform.node.get()
            {
                node.cluster.doubts.send_replace(());
            }
            self.context.healthy();
            tokio::select! {
                event = events.next() => drop(event.context("netlink has closed")?),
                _ = leases.changed() => {}
                () = sleep_until(started + QUIET), if !is_late => {}
            }
            while let Some(Some(_)) = events.next().now_or_never() {}
        }
    }

    /// With no table for an interface: DHCP on every card, or the addresses on one.
    async fn use_cards(&mut self) -> BTreeMap<Link, Addressing> {
        let (cards, own) =
            (Link::cards(self.settings.interface.as_deref()), self.settings.addressing());
        for card in &cards {
            self.bring_up(card, own.mtu).await;
        }
        let connected = cards.into_iter().filter(Link::has_carrier);
        let wanted: Vec<_> = match (own.addresses.is_empty(), self.active.is_empty()) {
            // A cable that comes back may lead to another network, so DHCP begins again.
            (true, _) => connected.collect(),
            (false, true) if self.settings.interface.is_some() => connected.take(1).collect(),
            (false, true) => {
                self.first_card = self.first_card.take().or(connected.min());
                self.first_card.iter().cloned().collect()
            }
            (false, false) => self.active.iter().cloned().collect(),
        };
        wanted.into_iter().map(|link| (link, own.clone())).collect()
    }

    async fn use_plan(&mut self) -> BTreeMap<Link, Addressing> {
        let (plan, mut wanted) = (self.plan.clone(), BTreeMap::new());
        let bonds = plan.iter().filter(|one| matches!(one.device, Device::Bond { .. }));
        let bonded: Vec<_> = bonds.flat_map(|bond| bond.device.carriers()).collect();
        for interface in Vec::from_iter(plan.iter().filter(|one| !bonded.contains(&&one.name))) {
            if !self.broken.contains_key(&interface.name)
                && let Err(error) = devices::make(&self.netlink, interface).await
            {
                self.note_broken(&interface.name, &error);
            }
            let Some(link) = Link::find(&interface.name) else { continue };
            if let Device::Bond { links, .. } = &interface.device {
                for card in Vec::from_iter(links.iter().filter_map(|name| Link::find(name))) {
                    if !card.is_bonded()
                        && !self.broken.contains_key(&card.name)
                        && let Err(error) = devices::join(&self.netlink, &link, &card).await
                    {
                        self.note_broken(&card.name, &error);
                    }
                }
            }
            self.bring_up(&link, interface.addressing.mtu).await;
            let is_static = !interface.addressing.addresses.is_empty();
            if is_static && link.is_up() || interface.dhcp == Some(true) && link.has_carrier() {
                wanted.insert(link, interface.addressing.clone());
            }
        }
        wanted
    }

    async fn bring_up(&mut self, link: &Link, mtu: Option<u16>) {
        let for_mtu = format!("the MTU of {}", link.name);
        if let Some(mtu) =
            mtu.filter(|mtu| link.mtu() != Some(*mtu) && !self.broken.contains_key(&for_mtu))
            && let Err(error) = self.netlink.set_mtu(link, mtu).await
        {
            self.note_broken(&for_mtu, &error);
        }
        // It fails if the driver finds no firmware.
        if !link.is_up()
            && !self.broken.contains_key(&link.name)
            && let Err(error) = self.netlink.bring_up(link.index).await
        {
            self.note_broken(&link.name, &error);
        }
    }

    fn note_broken(&mut self, name: &str, error: &anyhow::Error) {
        tracing::warn!("{name}: {error:#}");
        self.broken.insert(name.into(), format!("{error:#}"));
    }

    async fn run_only(&mut self, wanted: BTreeMap<Link, Addressing>) -> anyhow::Result<()> {
        // A dot would part the name of a child.
        let name = |link: &Link| link.name.replace('.', "-");
        for link in
            Vec::from_iter(self.active.iter().filter(|link| !wanted.contains_key(link)).cloned())
        {
            self.context.stop_child(&name(&link)).await;
            self.platform.leases.send_modify(|all| all.retain(|id, _| id.link != link.index));
            self.active.remove(&link);
        }
        for (link, own) in wanted {
            if self.active.insert(link.clone()) {
                let state = (self.platform.clone(), self.netlink.clone(), link.clone(), own);
                self.context.spawn(&name(&link), runnable(&state, configure))?;
            }
        }
        Ok(())
    }

    /// Why the machine has no address.
    fn describe(&self, cards: &[Link]) -> String {
        let names = |links: &mut dyn Iterator<Item = &Link>| {
            links.map(|link| format!("{} ({})", link.name, link.mac)).collect::<Vec<_>>().join(", ")
        };
        let (all, settings) = (Link::cards(None), &self.settings);
        let planned = self
            .plan
            .iter()
            .filter(|one| matches!(one.device, Device::Card(_)))
            .map(|one| &one.name);
        let missing = planned
            .chain(settings.interface.iter().filter(|_| self.plan.is_empty()))
            .find(|name| Link::find(name).is_none());
        let uses_dhcp = self.plan.iter().any(|one| one.dhcp == Some(true))
            || self.plan.is_empty() && settings.addresses.is_empty();
        let cause = match (missing, self.broken.first_key_value()) {
            _ if all.is_empty() => {
                "no network card is found; add its module with `ctl image build --module`".into()
            }
            (Some(wanted), _) => {
                format!(
                    "[network] names the interface {wanted}, and there is only {}",
                    names(&mut all.iter())
                )
            }
            _ if !cards.iter().any(Link::is_up) => format!(
                "{} does not start; if it needs firmware, add that with `ctl image build --firmware`",
                names(&mut cards.iter())
            ),
            (_, Some((name, error))) if !self.plan.is_empty() => format!("{name}: {error}"),
            _ if self.active.is_empty() => {
                format!("there is no link on {}; check the cable", names(&mut cards.iter()))
            }
            _ if uses_dhcp => format!(
                "no DHCP server answers on {}; start a DHCP server, or put addresses under [network] in the node file",
                names(&mut self.active.iter())
            ),
            _ => "the addresses in [network] cannot be set, or another machine has them".into(),
        };
        format!("this machine has no address: {cause}")
    }
}

async fn configure(
    (platform, netlink, link, own): (Platform, Netlink, Link, Addressing),
    context: Context,
) -> anyhow::Result<()> {
    for address in &own.addresses {
        netlink.add_address(&link, *address, None).await?;
        tracing::info!("{} has {address}, from [network]", link.name);
    }
    for gateway in &own.gateways {
        let any = if gateway.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            IpAddr::from(Ipv6Addr::UNSPECIFIED)
        };
        netlink.add_route(&link, IpNet::new(any, 0)?, Some(*gateway)).await?;
    }
    // A route for IPv4 goes when the address does, so DHCP adds those with each lease.
    for route in
        own.routes.iter().filter(|route| !own.addresses.is_empty() || route.to.addr().is_ipv6())
    {
        if let Err(error) = netlink.add_route(&link, route.to, route.via).await {
            tracing::warn!("{error:#}");
        }
    }
    if own.addresses.is_empty() {
        context.healthy();
        Dhcp { platform: &platform, netlink: &netlink, link: &link, own: &own }.run().await?;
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

    let offered = leases.values().flat_map(|lease| &lease.dns).copied();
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
