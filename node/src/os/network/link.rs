//! Ethernet interfaces, and their addresses and routes.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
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
pub(super) struct Link {
    pub index: u32,
    pub name: String,
    pub mac: String,
}

impl Link {
    /// Those that are hardware and, if one is asked for, have that name or MAC address.
    pub fn all(wanted: Option<&str>) -> Vec<Self> {
        let describe = |dir: std::path::PathBuf| {
            let is_card = attribute(dir.join("type"))? == "1" && dir.join("device").exists();
            let link = Self {
                index: attribute(dir.join("ifindex"))?.parse().ok()?,
                name: dir.file_name()?.to_str()?.into(),
                mac: attribute(dir.join("address"))?,
            };
            let is_wanted = wanted.is_none_or(|wanted| wanted == link.name || wanted == link.mac);
            (is_card && is_wanted).then_some(link)
        };
        let mut links: Vec<_> =
            entries("/sys/class/net").into_iter().filter_map(describe).collect();
        links.sort();
        links
    }

    /// The kernel tells of a carrier only once the interface is up.
    pub fn is_up(&self) -> bool {
        self.carrier().is_some()
    }

    pub fn has_carrier(&self) -> bool {
        self.carrier().as_deref() == Some("1")
    }

    fn carrier(&self) -> Option<String> {
        attribute(format!("/sys/class/net/{}/carrier", self.name))
    }
}

#[derive(Clone)]
pub(super) struct Netlink(rtnetlink::Handle, Arc<Mutex<()>>);

impl Netlink {
    pub fn new(handle: rtnetlink::Handle) -> Self {
        Self(handle, Arc::default())
    }

    pub async fn bring_up(&self, index: u32) -> anyhow::Result<()> {
        let change = LinkUnspec::new_with_index(index).up().build();
        ask("bring an interface up", self.0.link().set(change).execute()).await
    }

    pub async fn set_mtu(&self, link: &Link, mtu: u16) -> anyhow::Result<()> {
        let change = LinkUnspec::new_with_index(link.index).mtu(mtu.into()).build();
        ask("set the MTU", self.0.link().set(change).execute()).await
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
            self.0.address().add(link.index, address.addr(), address.prefix_len()).replace();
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
                ask("remove an address", self.0.address().del(message).execute()).await?;
            }
        }
        Ok(())
    }

    /// With no destination it is the default route, and with an unspecified gateway a direct one.
    pub async fn add_route(
        &self,
        link: &Link,
        to: Option<IpNet>,
        via: IpAddr,
    ) -> anyhow::Result<()> {
        let any = if via.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            IpAddr::from(Ipv6Addr::UNSPECIFIED)
        };
        let to = to.unwrap_or(IpNet::new(any, 0)?).trunc();
        let route = RouteMessageBuilder::<IpAddr>::new().output_interface(link.index);
        let route =
            route.priority(METRIC + link.index).destination_prefix(to.addr(), to.prefix_len())?;
        let route = match via {
            _ if via.is_unspecified() => route.scope(RouteScope::Link),
            // Hosting providers hand out single addresses, with a gateway outside them.
            _ => route.gateway(via)?.onlink(),
        };
        let add = self.0.route().add(route.build()).replace();
        ask(&format!("add a route to {to} by {via}"), add.execute()).await
    }

    async fn list(&self) -> anyhow::Result<Vec<AddressMessage>> {
        // A socket gives one listing at a time.
        let _turn = self.1.lock().await;
        ask("list the addresses", self.0.address().get().execute().try_collect()).await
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
