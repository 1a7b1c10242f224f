//! The keys that give an interface its addresses and routes. `[network]` has them, and so has each table within it.

use std::net::{IpAddr, Ipv4Addr};

use hearth_model::Invalid;
use ipnet::IpNet;
use toml_edit::{InlineTable, Value};

use super::{many, one, tables, value};
use crate::Error;
use crate::document::{Fields, Item};
use crate::value::{list, text};

/// Below 1,280, IPv6 stops.
const MTUS: std::ops::RangeInclusive<u16> = 1280..=9216;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Addressing {
    /// With any of these there is no DHCP.
    pub addresses: Vec<IpNet>,
    pub gateways: Vec<IpAddr>,
    pub routes: Vec<Route>,
    pub mtu: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    pub to: IpNet,
    /// `None` for a range that is on the link itself.
    pub via: Option<IpAddr>,
}

impl Addressing {
    pub(super) fn read(table: &Item, fields: &Fields) -> Result<Self, Error> {
        let own = Self {
            addresses: many(fields, "addresses", own_address)?,
            gateways: many(fields, "gateways", ip)?,
            routes: tables(fields, "routes")?.iter().map(Route::read).collect::<Result<_, _>>()?,
            mtu: one(fields, "mtu", |text| {
                let rule = || {
                    Invalid::new(format!("write a number from {} to {}", MTUS.start(), MTUS.end()))
                };
                text.parse().ok().filter(|mtu| MTUS.contains(mtu)).ok_or_else(rule)
            })?,
        };
        for (index, gateway) in own.gateways.iter().enumerate() {
            let (kind, is_v4) =
                (if gateway.is_ipv4() { "IPv4" } else { "IPv6" }, gateway.is_ipv4());
            let fault = if !own.addresses.iter().any(|own| own.addr().is_ipv4() == is_v4) {
                format!("an {kind} gateway needs an {kind} address under addresses")
            } else if gateway.is_loopback()
                || own.addresses.iter().any(|own| own.addr() == *gateway)
            {
                format!("{gateway} is this machine itself; give the router's address")
            } else if own.gateways[..index].iter().any(|other| other.is_ipv4() == is_v4) {
                format!("give only one {kind} gateway")
            } else {
                continue;
            };
            return Err(fields.get("gateways").unwrap_or(table).error(fault));
        }
        Ok(own)
    }

    /// Whether it has more than an MTU.
    pub(super) fn is_given(&self) -> bool {
        !self.addresses.is_empty() || !self.routes.is_empty()
    }

    pub(super) fn values(&self) -> [(&'static str, Option<Value>); 4] {
        let route = |route: &Route| {
            let via = route.via.map(|via| ("via", text(via)));
            Value::from(InlineTable::from_iter([("to", text(route.to))].into_iter().chain(via)))
        };
        [
            ("addresses", Some(list(&self.addresses))),
            ("gateways", Some(list(&self.gateways))),
            ("routes", Some(self.routes.iter().map(route).collect())),
            ("mtu", self.mtu.map(|mtu| i64::from(mtu).into())),
        ]
    }
}

impl Route {
    fn read(table: &Item) -> Result<Self, Error> {
        const EXAMPLE: &str = r#"write a route as { to = "10.1.0.0/16", via = "10.0.0.254" }"#;
        if !table.is_table() {
            return Err(table.error(EXAMPLE));
        }
        let fields = table.fields(&["to", "via"], |_| None)?;
        let to = value(fields.require("to", EXAMPLE)?, |text| match text.parse::<IpNet>() {
            Ok(range) if range == range.trunc() => Ok(range),
            Ok(range) => {
                Err(Invalid::new(format!("it has host bits set; did you mean {}?", range.trunc())))
            }
            Err(_) => Err(Invalid::new("write a network and its length, such as 10.1.0.0/16")),
        })?;
        let via = one(&fields, "via", ip)?;
        if via.is_some_and(|via| via.is_ipv4() != to.addr().is_ipv4()) {
            return Err(table.error("to and via must both be IPv4, or both IPv6"));
        }
        Ok(Self { to, via })
    }
}

fn own_address(text: &str) -> Result<IpNet, Invalid> {
    let net: IpNet = text.parse().map_err(|_| {
        Invalid::new("write an address with its prefix length, such as 10.0.0.5/24 or fd00::5/64")
    })?;
    let is_range = matches!(net, IpNet::V4(net)
        if net.prefix_len() < 31 && [net.network(), net.broadcast()].contains(&net.addr()));
    let is_local = matches!(net, IpNet::V6(net) if net.addr().is_unicast_link_local());
    if is_range || is_local || net.addr().is_loopback() || !is_unicast(net.addr()) {
        return Err(Invalid::new(format!("{net} is not an address that a node can have")));
    }
    Ok(net)
}

pub(super) fn ip(text: &str) -> Result<IpAddr, Invalid> {
    (text.parse().ok().filter(|address| is_unicast(*address)))
        .ok_or_else(|| Invalid::new("write one machine's IP address, with no length and no port"))
}

fn is_unicast(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address != Ipv4Addr::BROADCAST
}
