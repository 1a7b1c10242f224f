//! Ethernet interfaces, and their addresses and routes.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use futures_util::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope, CacheInfo,
};
use rtnetlink::packet_route::route::RouteScope;
use rtnetlink::{LinkUnspec, RouteMessageBuilder};
use tokio::sync::Mutex;

use crate::os::{attribute, entries};

pub(super) const LOOPBACK: u32 = 1;
const DEADLINE: Duration = Duration::from_secs(30);
/// A route's metric is this plus its interface's index, so the first interface is preferred.
const METRIC: u32 = 100;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::os) struct Link {
    pub index: u32,
    pub name: String,
    /// A card's own, even while it has that of its bond.
    pub mac: String,
}

impl Link {
    /// Those that are hardware and, if one is asked for, have that name or MAC address.
    pub fn cards(wanted: Option<&str>) -> Vec<Self> {
        let mut cards = Self::list(|dir| dir.join("device").exists());
        cards.retain(|card| wanted.is_none_or(|wanted| wanted == card.name || wanted == card.mac));
        cards
    }

    /// The bonds and VLANs.
    pub fn made() -> Vec<Self> {
        let is_made = |line: &str| ["DEVTYPE=bond", "DEVTYPE=vlan"].contains(&line);
        Self::list(|dir| {
            attribute(dir.join("uevent")).is_some_and(|text| text.lines().any(is_made))
        })
    }

    pub fn find(name: &str) -> Option<Self> {
        let made = || Self::made().into_iter().find(|link| link.name == name);
        Self::cards(Some(name)).into_iter().next().or_else(made)
    }

    fn list(is_wanted: impl Fn(&Path) -> bool) -> Vec<Self> {
        let describe = |dir: std::path::PathBuf| {
            attribute(dir.join("type")).filter(|kind| kind == "1" && is_wanted(&dir))?;
            Some(Self {
                index: attribute(dir.join("ifindex"))?.parse().ok()?,
                name: dir.file_name()?.to_str()?.into(),
                mac: attribute(dir.join("bonding_slave/perm_hwaddr"))
                    .or_else(|| attribute(dir.join("address")))?,
            })
        };
        let mut links: Vec<_> =
            entries("/sys/class/net").into_iter().filter_map(describe).collect();
        links.sort();
        links
    }

    pub fn present_mac(&self) -> anyhow::Result<[u8; 6]> {
        self.read("address")
            .as_deref()
            .and_then(parse_mac)
            .with_context(|| format!("{} has gone", self.name))
    }

    pub fn is_bonded(&self) -> bool {
        self.read("bonding_slave/state").is_some()
    }

    pub fn mtu(&self) -> Option<u16> {
        self.read("mtu")?.parse().ok()
    }

    /// The kernel tells of a carrier only once the interface is up.
    pub fn is_up(&self) -> bool {
        self.read("carrier").is_some()
    }

    pub fn has_carrier(&self) -> bool {
        self.read("carrier").as_deref() == Some("1")
    }

    fn read(&self, file: &str) -> Option<String> {
        attribute(format!("/sys/class/net/{}/{file}", self.name))
    }
}

pub(super) fn parse_mac(text: &str) -> Option<[u8; 6]> {
    data_encoding::HEXLOWER.decode(text.replace(':', "").as_bytes()).ok()?.try_into().ok()
}

#[derive(Clone)]
pub(super) struct Netlink {
    pub handle: rtnetlink::Handle,
    /// A socket gives one listing at a time.
    listing: Arc<Mutex<()>>,
}

impl Netlink {
    pub fn new(handle: rtnetlink::Handle) -> Self {
        Self { handle, listing: Arc::default() }
    }

    pub async fn bring_up(&self, index: u32) -> anyhow::Result<()> {
        let change = LinkUnspec::new_with_index(index).up().build();
        ask("bring an interface up", self.handle.link().set(change).execute()).await
    }

    pub async fn set_mtu(&self, link: &Link, mtu: u16) -> anyhow::Result<()> {
        let change = LinkUnspec::new_with_index(link.index).mtu(mtu.into()).build();
        ask("set the MTU", self.handle.link().set(change).execute()).await
    }

    /// Those that other machines can reach: first those of the `preferred` interfaces, and IPv4 before IPv6.
    pub async fn addresses(&self, preferred: &BTreeSet<Link>) -> anyhow::Result<Vec<IpNet>> {
        let mut all = self.list().await?;
        all.retain(|AddressMessage { header, .. }| {
            header.scope == AddressScope::Universe
                && !header.flags.contains(AddressHeaderFlags::Tentative)
        });
        all.sort_by_key(|message| {
            let is_preferred = preferred.iter().any(|link| link.index == message.header.index);
            (!is_preferred, net(message).map(|net| net.addr().is_ipv6()))
        });
        Ok(all.iter().filter_map(net).collect())
    }

    /// With a lifetime, in seconds, the kernel takes it away in the end, whatever becomes of this process.
    pub async fn add_address(
        &self,
        link: &Link,
        address: IpNet,
        lifetime: Option<u32>,
    ) -> anyhow::Result<()> {
        let mut add =
            self.handle.address().add(link.index, address.addr(), address.prefix_len()).replace();
        if let Some(seconds) = lifetime {
            let mut times = CacheInfo::default();
            (times.ifa_valid, times.ifa_preferred) = (seconds, seconds);
            add.message_mut().attributes.push(AddressAttribute::CacheInfo(times));
        }
        ask(&format!("add the address {address}"), add.execute()).await
    }

    /// Takes an interface's other IPv4 addresses away.
    pub async fn keep_only(&self, link: &Link, kept: Option<IpNet>) -> anyhow::Result<()> {
        for message in self.list().await? {
            let is_other =
                net(&message).is_some_and(|net| net.addr().is_ipv4() && Some(net) != kept);
            if message.header.index == link.index && is_other {
                ask("remove an address", self.handle.address().del(message).execute()).await?;
            }
        }
        Ok(())
    }

    /// The address from which DHCP for IPv6 asks.
    pub async fn link_local(&self, link: &Link) -> anyhow::Result<Ipv6Addr> {
        let is_ready = |message: &&AddressMessage| {
            message.header.index == link.index
                && !message.header.flags.contains(AddressHeaderFlags::Tentative)
        };
        let found = self.list().await?.iter().filter(is_ready).filter_map(net).find_map(|net| {
            match net.addr() {
                IpAddr::V6(address) => address.is_unicast_link_local().then_some(address),
                IpAddr::V4(_) => None,
            }
        });
        found.with_context(|| format!("{} has no link-local address", link.name))
    }

    /// With no gateway, the range is on the link itself.
    pub async fn add_route(
        &self,
        link: &Link,
        to: IpNet,
        via: Option<IpAddr>,
    ) -> anyhow::Result<()> {
        let to = to.trunc();
        let route = RouteMessageBuilder::<IpAddr>::new().output_interface(link.index);
        let route =
            route.priority(METRIC + link.index).destination_prefix(to.addr(), to.prefix_len())?;
        let route = match via {
            None => route.scope(RouteScope::Link),
            // Hosting providers hand out single addresses, with a gateway outside them.
            Some(via) => route.gateway(via)?.onlink(),
        };
        let add = self.handle.route().add(route.build()).replace();
        ask(&format!("add a route to {to}"), add.execute()).await
    }

    async fn list(&self) -> anyhow::Result<Vec<AddressMessage>> {
        let _turn = self.listing.lock().await;
        ask("list the addresses", self.handle.address().get().execute().try_collect()).await
    }
}

fn net(message: &AddressMessage) -> Option<IpNet> {
    message.attributes.iter().find_map(|attribute| match attribute {
        AddressAttribute::Address(address) => IpNet::new(*address, message.header.prefix_len).ok(),
        _ => None,
    })
}

/// Gives a netlink request a deadline, and its error a subject.
pub(crate) async fn ask<T>(
    what: &str,
    request: impl Future<Output = Result<T, rtnetlink::Error>>,
) -> anyhow::Result<T> {
    let outcome = async { anyhow::Ok(tokio::time::timeout(DEADLINE, request).await??) };
    outcome.await.with_context(|| format!("cannot {what}"))
}
