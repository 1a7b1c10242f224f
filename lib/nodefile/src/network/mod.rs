//! The `[network]` table. It is for a machine whose operating system is Hearth; a daemon takes only the proxy.

mod addressing;
mod interfaces;

use std::net::IpAddr;
use std::path::Path;
use std::str::FromStr;

pub use addressing::{Addressing, Route};
use hearth_model::{Address, Invalid, NodeName, ProxyUrl};
pub use interfaces::{BondMode, Device, Interface};
use ipnet::IpNet;
use toml_edit::Value;

use crate::document::{self, Fields, Item};
use crate::value::{lines, list, object, text};
use crate::{Error, keys};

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
    pub routes: Vec<Route>,
    /// For each interface that has none of its own.
    pub mtu: Option<u16>,
    /// The way to the curators, except to the names, addresses and ranges in `no_proxy`.
    pub proxy: Option<ProxyUrl>,
    pub no_proxy: Vec<String>,
    /// With any of these, a card that no table names is not used.
    pub interfaces: Vec<Interface>,
}

impl Network {
    /// Reads a file that has this table alone.
    pub fn load(path: &Path) -> Result<Self, Error> {
        document::load(path, "network file", Self::parse)
    }

    /// As [`Self::load`].
    pub fn parse(contents: &[u8]) -> Result<Self, Error> {
        Ok(Self::find(contents, &["version", "network"])?.unwrap_or_default())
    }

    /// Reads the table from a file that must have it, and may be a whole node file.
    pub fn load_table(path: &Path) -> Result<Self, Error> {
        let message = "the file has no [network] table; an empty table means DHCP";
        let missing = || Error { path: None, line: None, message: message.into() };
        document::load(path, "network file", |contents| {
            Self::find(contents, keys::TOP)?.ok_or_else(missing)
        })
    }

    /// The table's text, with its heading and the proxy's password.
    pub fn to_toml(&self) -> String {
        self.render(|proxy| proxy.expose().to_string())
    }

    /// Likewise, for showing.
    pub fn to_redacted_toml(&self) -> String {
        self.render(ToString::to_string)
    }

    /// It has no password.
    pub fn to_json(&self) -> serde_json::Value {
        let mut json = object(self.values(ToString::to_string));
        for (kind, values) in self.interfaces.iter().map(Interface::values) {
            let earlier = json[kind].as_array().cloned().unwrap_or_default();
            json[kind] = earlier.into_iter().chain([object(values)]).collect();
        }
        json
    }

    /// What the table itself gives an interface.
    pub fn addressing(&self) -> Addressing {
        let Self { addresses, gateways, routes, mtu, .. } = self.clone();
        Addressing { addresses, gateways, routes, mtu }
    }

    fn find(contents: &[u8], allowed: &[&str]) -> Result<Option<Self>, Error> {
        let text = document::decode(contents)?;
        let value = document::parse(&text)?;
        let root = Item::root(&text, &value);
        root.check_version("the network file")?;
        root.fields(allowed, keys::home)?.get("network").map(Self::read).transpose()
    }

    pub(crate) fn read(table: &Item) -> Result<Self, Error> {
        let fields = table.fields(keys::NETWORK, keys::home)?;
        let Addressing { addresses, gateways, routes, mtu } = Addressing::read(table, &fields)?;
        let interfaces = Interface::read_all(&fields)?;
        let exceptions = many(&fields, "no_proxy", |text| Ok(text.to_owned()))?.join(",");
        let network = Self {
            interface: one(
                &fields,
                "interface",
                if interfaces.is_empty() { card } else { interfaces::reference },
            )?,
            addresses,
            gateways,
            dns: many(&fields, "dns", addressing::ip)?,
            ntp: many(&fields, "ntp", |text| Address::parse_with_port(text, NTP_PORT))?,
            hostname: one(&fields, "hostname", NodeName::from_str)?,
            advertise: one(&fields, "advertise", |text| {
                text.parse().and_then(|address: Address| address.check_dialable().map(|()| address))
            })?,
            routes,
            mtu,
            proxy: one(&fields, "proxy", ProxyUrl::from_str)?,
            // People paste the value of NO_PROXY.
            no_proxy: exceptions
                .split([',', ' '])
                .filter(|one| !one.is_empty())
                .map(Into::into)
                .collect(),
            interfaces,
        };
        if let Some(list) = fields.get("no_proxy").filter(|_| network.no_proxy.len() > MAX_LISTED) {
            return Err(list.error(format_args!("list at most {MAX_LISTED} no_proxy")));
        }
        network.try_plan().map_err(|why| fields.get("interface").unwrap_or(table).error(why))?;
        Ok(network)
    }

    fn render(&self, show: fn(&ProxyUrl) -> String) -> String {
        let table = |(kind, values)| format!("\n[[network.{kind}]]\n{}", lines(values));
        let tables: String = self.interfaces.iter().map(Interface::values).map(table).collect();
        format!("[network]\n{}{tables}", lines(self.values(show)))
    }

    fn values(&self, show: fn(&ProxyUrl) -> String) -> Vec<(&'static str, Option<Value>)> {
        let rest = [
            ("dns", Some(list(&self.dns))),
            ("ntp", Some(list(&self.ntp))),
            ("hostname", self.hostname.as_ref().map(text)),
            ("advertise", self.advertise.as_ref().map(text)),
            ("proxy", self.proxy.as_ref().map(show).map(text)),
            ("no_proxy", Some(list(&self.no_proxy))),
        ];
        let interface = [("interface", self.interface.as_ref().map(text))];
        interface.into_iter().chain(self.addressing().values()).chain(rest).collect()
    }
}

type Parse<T> = fn(&str) -> Result<T, Invalid>;

fn one<T>(fields: &Fields, key: &str, parse: Parse<T>) -> Result<Option<T>, Error> {
    fields.get(key).map(|item| value(item, parse)).transpose()
}

fn many<T>(fields: &Fields, key: &str, parse: Parse<T>) -> Result<Vec<T>, Error> {
    tables(fields, key)?.iter().map(|item| value(item, parse)).collect()
}

/// The elements of a list, which are usually tables.
fn tables<'a>(fields: &Fields<'a>, key: &str) -> Result<Vec<Item<'a>>, Error> {
    let items = fields.get(key).map(Item::elements).unwrap_or_default();
    match items.get(MAX_LISTED) {
        Some(extra) => Err(extra.error(format_args!("list at most {MAX_LISTED} {key}"))),
        None => Ok(items),
    }
}

fn value<T>(item: &Item, parse: Parse<T>) -> Result<T, Error> {
    parse(item.scalar()?).map_err(|cause| item.invalid(cause))
}

/// A network card, by its MAC address or the kernel's name.
fn card(text: &str) -> Result<String, Invalid> {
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
