//! The `[network]` table, for a machine whose operating system is Hearth.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::str::FromStr;

use hearth_model::{Address, Invalid, NodeName};
use ipnet::IpNet;
use toml_edit::Value;

use crate::Error;
use crate::document::{self, Fields, Item};
use crate::keys;
use crate::value::{list, text};

const NTP_PORT: u16 = 123;
const MAX_LISTED: usize = 16;

/// What is left out comes from DHCP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Network {
    /// A name or a MAC address, in lower case.
    pub interface: Option<String>,
    /// With any of these there is no DHCP.
    pub addresses: Vec<IpNet>,
    pub gateways: Vec<IpAddr>,
    pub dns: Vec<IpAddr>,
    pub ntp: Vec<Address>,
    pub hostname: Option<NodeName>,
    /// Where others reach the node, if not at its own address.
    pub advertise: Option<Address>,
}

impl Network {
    /// Reads a file that has this table alone.
    pub fn load(path: &Path) -> Result<Self, Error> {
        document::load(path, "network file", |contents| {
            let text = document::decode(contents)?;
            let value = document::parse(&text)?;
            let root = Item::root(&text, &value);
            root.check_version("the network file")?;
            let fields = root.fields(&["version", "network"], |_| None)?;
            Ok(fields.get("network").map(Self::read).transpose()?.unwrap_or_default())
        })
    }

    /// The table's text, with its heading.
    pub fn to_toml(&self) -> String {
        let lines = self.values().map(|(key, value)| format!("{key} = {value}\n"));
        format!("[network]\n{}", lines.collect::<String>())
    }

    pub(crate) fn to_json(&self) -> serde_json::Value {
        let plain = |value: &Value| serde_json::Value::from(value.as_str());
        let entry = |(key, value): (_, Value)| {
            (key, value.as_array().map_or(plain(&value), |all| all.iter().map(plain).collect()))
        };
        self.values().map(entry).collect()
    }

    pub(crate) fn read(table: &Item) -> Result<Self, Error> {
        let fields = table.fields(keys::NETWORK, keys::home)?;
        let network = Self {
            interface: one(&fields, "interface", interface)?,
            addresses: many(&fields, "addresses", own_address)?,
            gateways: many(&fields, "gateways", ip)?,
            dns: many(&fields, "dns", ip)?,
            ntp: many(&fields, "ntp", |text| Address::parse_with_port(text, NTP_PORT))?,
            hostname: one(&fields, "hostname", NodeName::from_str)?,
            advertise: one(&fields, "advertise", |text| {
                text.parse().and_then(|address: Address| address.check_dialable().map(|()| address))
            })?,
        };
        for (index, gateway) in network.gateways.iter().enumerate() {
            let (kind, is_v4) =
                (if gateway.is_ipv4() { "IPv4" } else { "IPv6" }, gateway.is_ipv4());
            let fault = if !network.addresses.iter().any(|own| own.addr().is_ipv4() == is_v4) {
                format!("an {kind} gateway needs an {kind} address under addresses")
            } else if gateway.is_loopback()
                || network.addresses.iter().any(|own| own.addr() == *gateway)
            {
                format!("{gateway} is this machine itself; give the router's address")
            } else if network.gateways[..index].iter().any(|other| other.is_ipv4() == is_v4) {
                format!("give only one {kind} gateway")
            } else {
                continue;
            };
            return Err(fields.get("gateways").unwrap_or(table).error(fault));
        }
        Ok(network)
    }

    fn values(&self) -> impl Iterator<Item = (&str, Value)> {
        let values = [
            ("interface", self.interface.as_ref().map(text)),
            ("addresses", Some(list(&self.addresses))),
            ("gateways", Some(list(&self.gateways))),
            ("dns", Some(list(&self.dns))),
            ("ntp", Some(list(&self.ntp))),
            ("hostname", self.hostname.as_ref().map(text)),
            ("advertise", self.advertise.as_ref().map(text)),
        ];
        let is_given = |value: &Value| value.as_array().is_none_or(|all| !all.is_empty());
        values.into_iter().filter_map(move |(key, value)| Some((key, value.filter(is_given)?)))
    }
}

type Parse<T> = fn(&str) -> Result<T, Invalid>;

fn one<T>(fields: &Fields, key: &str, parse: Parse<T>) -> Result<Option<T>, Error> {
    fields.get(key).map(|item| value(item, parse)).transpose()
}

fn many<T>(fields: &Fields, key: &str, parse: Parse<T>) -> Result<Vec<T>, Error> {
    let items = fields.get(key).map(Item::elements).unwrap_or_default();
    if let Some(extra) = items.get(MAX_LISTED) {
        return Err(extra.error(format_args!("list at most {MAX_LISTED} {key}")));
    }
    items.iter().map(|item| value(item, parse)).collect()
}

fn value<T>(item: &Item, parse: Parse<T>) -> Result<T, Error> {
    parse(item.scalar()?).map_err(|cause| item.invalid(cause))
}

fn interface(text: &str) -> Result<String, Invalid> {
    let text = text.to_ascii_lowercase();
    let octets: Vec<_> = text.split([':', '-']).collect();
    let is_octet = |part: &&str| part.len() == 2 && part.bytes().all(|c| c.is_ascii_hexdigit());
    if octets.len() == 6 && octets.iter().all(is_octet) {
        return Ok(octets.join(":"));
    }
    // There is no udev to give interfaces other names.
    match text.strip_prefix("eth").map(str::parse::<u8>) {
        Some(Ok(number)) => Ok(format!("eth{number}")),
        _ => Err(Invalid::new(
            "give a MAC address such as 52:54:00:12:34:56, or the kernel's name, such as eth0",
        )),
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

fn ip(text: &str) -> Result<IpAddr, Invalid> {
    (text.parse().ok().filter(|address| is_unicast(*address)))
        .ok_or_else(|| Invalid::new("write one machine's IP address, with no length and no port"))
}

fn is_unicast(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address != Ipv4Addr::BROADCAST
}
