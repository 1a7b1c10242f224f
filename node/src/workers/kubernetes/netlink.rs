//! The interfaces and routes that pods need.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::Context as _;
use futures_util::TryStreamExt;
use ipnet::{IpNet, Ipv4Net};
use rtnetlink::packet_route::link::LinkAttribute;
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use rtnetlink::{LinkUnspec, LinkVeth, LinkWireguard, RouteMessageBuilder};
use tokio::task::JoinSet;

use crate::os::ask_kernel as ask;

/// Marks the routes that are Hearth's. No routing daemon is known to use this number.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(78);

pub(super) struct Netlink {
    handle: rtnetlink::Handle,
    _connection: JoinSet<()>,
}

#[derive(Clone, Copy)]
pub(super) enum Hop {
    Gateway(Ipv4Addr),
    Interface(u32),
}

impl Netlink {
    pub fn open() -> anyhow::Result<Self> {
        let ((connection, handle, _), mut task) = (rtnetlink::new_connection()?, JoinSet::new());
        task.spawn(connection);
        Ok(Self { handle, _connection: task })
    }

    /// Of the interface that has an address.
    pub async fn mtu_at(&self, address: Ipv4Addr) -> anyhow::Result<u32> {
        let find = self.handle.address().get().set_address_filter(address.into()).execute();
        let found: Vec<_> = ask("list the addresses", find.try_collect()).await?;
        let index = found.first().map(|message| message.header.index).with_context(|| {
            format!("the node's address {address} is on none of its interfaces, and Kubernetes does not work through NAT")
        })?;
        let links: Vec<_> = ask(
            "read an interface",
            self.handle.link().get().match_index(index).execute().try_collect(),
        )
        .await?;
        let mtu = |attribute: &LinkAttribute| {
            if let LinkAttribute::Mtu(mtu) = attribute { Some(*mtu) } else { None }
        };
        links
            .iter()
            .flat_map(|link| &link.attributes)
            .find_map(mtu)
            .context("an interface has no MTU")
    }

    pub async fn index_of(&self, name: &str) -> Option<u32> {
        let links: Vec<_> = ask(
            "read an interface",
            self.handle.link().get().match_name(name).execute().try_collect(),
        )
        .await
        .ok()?;
        Some(links.first()?.header.index)
    }

    pub async fn try_veth(&self) -> anyhow::Result<()> {
        const NAME: &str = "hearth-check";
        self.remove_link(NAME).await?;
        ask(
            "make a veth pair",
            self.handle.link().add(LinkVeth::new(NAME, "hearth-check2").build()).execute(),
        )
        .await?;
        self.remove_link(NAME).await
    }

    pub async fn add_wireguard(&self, name: &str) -> anyhow::Result<()> {
        ask(
            "make a WireGuard interface",
            self.handle.link().add(LinkWireguard::new(name).build()).execute(),
        )
        .await
    }

    pub async fn bring_up(&self, index: u32, mtu: u32, address: Ipv4Addr) -> anyhow::Result<()> {
        ask(
            "add an address",
            self.handle.address().add(index, address.into(), 32).replace().execute(),
        )
        .await?;
        ask(
            "bring an interface up",
            self.handle
                .link()
                .set(LinkUnspec::new_with_index(index).mtu(mtu).up().build())
                .execute(),
        )
        .await
    }

    pub async fn remove_link(&self, name: &str) -> anyhow::Result<()> {
        match self.index_of(name).await {
            Some(index) => {
                ask("remove an interface", self.handle.link().del(index).execute()).await
            }
            None => Ok(()),
        }
    }

    /// Removes the interfaces that lead to nothing but one of these addresses.
    pub async fn remove_links_to(&self, addresses: &[Ipv4Addr]) -> anyhow::Result<()> {
        for route in self.routes().await? {
            let is_pods = route.header.scope == RouteScope::Host
                && destination(&route)
                    .is_some_and(|to| to.prefix_len() == 32 && addresses.contains(&to.addr()));
            for attribute in route
                .attributes
                .iter()
                .filter(|_| is_pods && route.header.kind == RouteType::Unicast)
            {
                if let RouteAttribute::Oif(index) = attribute {
                    // It fails if the link has just gone by itself.
                    drop(
                        ask("remove an interface", self.handle.link().del(*index).execute()).await,
                    );
                }
            }
        }
        Ok(())
    }

    /// Where the routes that are not Hearth's lead.
    pub async fn destinations(&self) -> anyhow::Result<Vec<IpNet>> {
        let routes = self.routes().await?;
        Ok(routes
            .iter()
            .filter(|route| route.header.protocol != PROTOCOL)
            .filter_map(destination)
            .map(Into::into)
            .collect())
    }

    /// Makes these Hearth's routes. One that the kernel refuses keeps no other from being set.
    pub async fn set_routes(&self, wanted: &BTreeMap<Ipv4Net, Hop>) -> anyhow::Result<()> {
        for route in self.routes().await? {
            if route.header.protocol == PROTOCOL
                && destination(&route).is_none_or(|to| !wanted.contains_key(&to))
            {
                ask("remove a route", self.handle.route().del(route).execute()).await?;
            }
        }
        let mut outcome = Ok(());
        for (to, hop) in wanted {
            let route = RouteMessageBuilder::<Ipv4Addr>::new()
                .protocol(PROTOCOL)
                .destination_prefix(to.addr(), to.prefix_len());
            let (route, what) = match *hop {
                Hop::Gateway(gateway) => (
                    route.gateway(gateway),
                    format!(
                        "add a route to {to} by {gateway}; with plain routes, all nodes must be on one link"
                    ),
                ),
                Hop::Interface(index) => (
                    route.output_interface(index).scope(RouteScope::Link),
                    format!("add a route to {to}"),
                ),
            };
            outcome = outcome
                .and(ask(&what, self.handle.route().add(route.build()).replace().execute()).await);
        }
        outcome
    }

    async fn routes(&self) -> anyhow::Result<Vec<RouteMessage>> {
        ask(
            "list the routes",
            self.handle
                .route()
                .get(RouteMessageBuilder::<Ipv4Addr>::new().build())
                .execute()
                .try_collect(),
        )
        .await
    }
}

fn destination(route: &RouteMessage) -> Option<Ipv4Net> {
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(RouteAddress::Inet(address)) => {
            Ipv4Net::new(*address, route.header.destination_prefix_length).ok()
        }
        _ => None,
    })
}
