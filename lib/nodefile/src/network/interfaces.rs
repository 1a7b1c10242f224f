//! `[[network.link]]`, `[[network.bond]]` and `[[network.vlan]]`, and what a machine is to make of them.

use hearth_model::Invalid;
use toml_edit::Value;

use super::{Addressing, Network, card, many, one, tables, value};
use crate::Error;
use crate::document::{Fields, Item};
use crate::value::{list, text};

const SHARED_KEYS: [&str; 6] = ["name", "addresses", "gateways", "routes", "mtu", "dhcp"];
/// The kernel's limit.
const MAX_NAME_BYTES: usize = 15;

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// What the other tables call it.
    pub name: String,
    pub device: Device,
    pub addressing: Addressing,
    /// `None` means yes, unless it has addresses or carries another interface.
    pub dhcp: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// By its MAC address, or the kernel's name.
    Card(String),
    Bond {
        mode: BondMode,
        links: Vec<String>,
    },
    Vlan {
        id: u16,
        link: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BondMode {
    ActiveBackup,
    Lacp,
}

impl Interface {
    /// Cards first and VLANs last, so that each comes after what carries it.
    pub(super) fn read_all(network: &Fields) -> Result<Vec<Self>, Error> {
        let mut all = Vec::<Self>::new();
        for (kind, own_keys) in
            [("link", &["mac"][..]), ("bond", &["mode", "links"]), ("vlan", &["id", "link"])]
        {
            for table in tables(network, kind)? {
                if !table.is_table() {
                    return Err(
                        table.error(format_args!("write [[network.{kind}]] on a line of its own"))
                    );
                }
                let fields = table.fields(&[own_keys, &SHARED_KEYS].concat(), crate::keys::home)?;
                let interface = Self::read(kind, &table, &fields)?;
                interface.check(&all).map_err(|why| table.error(why))?;
                all.push(interface);
            }
        }
        Ok(all)
    }

    fn read(kind: &str, table: &Item, fields: &Fields) -> Result<Self, Error> {
        let (device, usual_name) = match kind {
            "link" => {
                let mac = value(fields.require("mac", "give the card's MAC address")?, card)?;
                (Device::Card(mac.clone()), mac)
            }
            "bond" => {
                let mode = fields.require("mode", "write mode = \"active-backup\", or \"lacp\"")?;
                let mode = value(mode, |text| match text.to_lowercase().as_str() {
                    "active-backup" => Ok(BondMode::ActiveBackup),
                    "lacp" | "802.3ad" => Ok(BondMode::Lacp),
                    _ => Err(Invalid::new("write active-backup or lacp")),
                })?;
                (Device::Bond { mode, links: many(fields, "links", reference)? }, "bond0".into())
            }
            _ => {
                let id = value(fields.require("id", "give the VLAN's number")?, |text| {
                    let rule = || Invalid::new("write a number from 1 to 4094");
                    text.parse().ok().filter(|id| (1..=4094).contains(id)).ok_or_else(rule)
                })?;
                let link = value(
                    fields.require("link", "name the card or the bond that carries it")?,
                    reference,
                )?;
                (Device::Vlan { id, link }, format!("vlan{id}"))
            }
        };
        Ok(Self {
            name: one(fields, "name", name)?.unwrap_or(usual_name),
            device,
            addressing: Addressing::read(table, fields)?,
            dhcp: one(fields, "dhcp", |text| {
                text.parse().map_err(|_| Invalid::new("write true or false"))
            })?,
        })
    }

    fn check(&self, earlier: &[Self]) -> Result<(), String> {
        if earlier.iter().any(|other| other.name == self.name) {
            return Err(format!(
                "two tables have the name {}; give each a name of its own",
                self.name
            ));
        }
        if self.dhcp == Some(true) && !self.addressing.addresses.is_empty() {
            return Err("give either addresses or dhcp = true".into());
        }
        let carriers = self.device.carriers();
        for (index, link) in carriers.iter().enumerate() {
            let (found, is_bond) =
                (find(earlier, link), matches!(self.device, Device::Bond { .. }));
            let is_same = |other: &String| in_kernel(earlier, other) == in_kernel(earlier, link);
            let bonds = earlier.iter().filter(|other| matches!(other.device, Device::Bond { .. }));
            let is_bonded = bonds.flat_map(|bond| bond.device.carriers()).any(is_same);
            let fault = match found.map(|found| &found.device) {
                None if card(link).is_err() => {
                    "is no card's MAC address, and no table before this one has that name"
                }
                Some(Device::Vlan { .. }) => "is a VLAN, which carries nothing else",
                Some(Device::Bond { .. }) if is_bond => "is a bond itself",
                _ if is_bonded => "is in a bond already",
                _ if carriers[..index].iter().any(is_same) => "is listed twice",
                _ if is_bond
                    && found.is_some_and(|card| {
                        card.addressing.is_given() || card.dhcp == Some(true)
                    }) =>
                {
                    "has addresses of its own; give them to the bond"
                }
                _ => continue,
            };
            return Err(format!("{link} {fault}"));
        }
        match &self.device {
            Device::Bond { links, .. } if links.is_empty() => {
                Err("the bond has no links; list its cards' MAC addresses".into())
            }
            device if earlier.iter().any(|other| other.device == *device) => {
                Err("an earlier table is for the same interface".into())
            }
            _ => Ok(()),
        }
    }

    /// The name of its array of tables, and its values.
    pub(super) fn values(&self) -> (&'static str, Vec<(&'static str, Option<Value>)>) {
        let (kind, own) = match &self.device {
            Device::Card(mac) => ("link", vec![("mac", text(mac))]),
            Device::Bond { mode, links } => {
                let mode = if *mode == BondMode::Lacp { "lacp" } else { "active-backup" };
                ("bond", vec![("mode", text(mode)), ("links", list(links))])
            }
            Device::Vlan { id, link } => {
                ("vlan", vec![("id", i64::from(*id).into()), ("link", text(link))])
            }
        };
        let name = ("name", card(&self.name).is_err().then(|| text(&self.name)));
        let own = own.into_iter().map(|(key, value)| (key, Some(value)));
        let rest =
            self.addressing.values().into_iter().chain([("dhcp", self.dhcp.map(Value::from))]);
        (kind, [name].into_iter().chain(own).chain(rest).collect())
    }
}

impl Device {
    pub fn carriers(&self) -> &[String] {
        match self {
            Self::Card(_) => &[],
            Self::Bond { links, .. } => links,
            Self::Vlan { link, .. } => std::slice::from_ref(link),
        }
    }
}

impl Network {
    /// The interfaces to set up, with nothing left to a default. Each comes after what carries it, and every name is
    /// a MAC address or the kernel's. Empty if the file has no table for an interface.
    pub fn plan(&self) -> Vec<Interface> {
        self.try_plan().unwrap_or_default()
    }

    pub(super) fn try_plan(&self) -> Result<Vec<Interface>, String> {
        let mut all = self.interfaces.clone();
        let named = all.iter().flat_map(|one| one.device.carriers()).chain(&self.interface);
        for name in Vec::from_iter(named.cloned()) {
            if find(&all, &name).is_none() {
                card(&name).map_err(|why| format!("interface: {why}, or the name of a table"))?;
                let device = Device::Card(name.clone());
                all.insert(
                    0,
                    Interface { name, device, addressing: Addressing::default(), dhcp: None },
                );
            }
        }
        if self.interfaces.is_empty() {
            return Ok(Vec::new());
        }
        let declared = all.clone();
        for one in &mut all {
            one.name = in_kernel(&declared, &one.name);
            match &mut one.device {
                Device::Card(_) => {}
                Device::Bond { links, .. } => {
                    links.iter_mut().for_each(|link| *link = in_kernel(&declared, link))
                }
                Device::Vlan { link, .. } => *link = in_kernel(&declared, link),
            }
        }
        let carriers: Vec<_> = all.iter().flat_map(|one| one.device.carriers()).cloned().collect();
        let (own, named) =
            (self.addressing(), self.interface.as_ref().map(|name| in_kernel(&declared, name)));
        let bonds = all.iter().filter(|one| matches!(one.device, Device::Bond { .. }));
        if bonds.flat_map(|bond| bond.device.carriers()).any(|link| Some(link) == named.as_ref()) {
            return Err("interface names a card that is in a bond; name the bond".into());
        }
        let is_main =
            |name: &String| named.as_ref().map_or(!carriers.contains(name), |named| named == name);
        if own.is_given() {
            match all.iter_mut().filter(|one| is_main(&one.name)).collect::<Vec<_>>().as_mut_slice() {
                [main] if !main.addressing.is_given() && (main.dhcp.is_none() || own.addresses.is_empty()) => {
                    main.addressing = Addressing { mtu: main.addressing.mtu, ..own.clone() };
                }
                _ => return Err("it is not clear which interface the addresses and routes are for; move them into that interface's table".into()),
            }
        }
        for index in (0..all.len()).rev() {
            let (one, carried) = all[index..].split_first_mut().expect("the index is within it");
            // A VLAN's packets must fit into what carries it.
            let carried =
                carried.iter().filter(|other| other.device.carriers().contains(&one.name));
            let needed = carried.filter_map(|other| other.addressing.mtu).max();
            let mtu = one.addressing.mtu.or(own.mtu);
            one.addressing.mtu = if mtu.is_some() {
                mtu.max(needed)
            } else {
                needed.filter(|needed| *needed > 1500)
            };
            let is_used = !carriers.contains(&one.name) || named.as_ref() == Some(&one.name);
            one.dhcp.get_or_insert(is_used && one.addressing.addresses.is_empty());
        }
        if !all.iter().any(|one| one.dhcp == Some(true) || !one.addressing.addresses.is_empty()) {
            return Err("no interface has addresses or DHCP".into());
        }
        Ok(all)
    }
}

fn find<'a>(all: &'a [Interface], name: &str) -> Option<&'a Interface> {
    all.iter()
        .find(|one| one.name == name || matches!(&one.device, Device::Card(mac) if mac == name))
}

fn in_kernel(all: &[Interface], name: &str) -> String {
    match find(all, name).map(|one| &one.device) {
        Some(Device::Card(mac)) => mac.clone(),
        _ => name.into(),
    }
}

/// A card, or a table by its name.
pub(super) fn reference(text: &str) -> Result<String, Invalid> {
    card(text).or_else(|not_a_card| name(text).map_err(|_| not_a_card))
}

fn name(text: &str) -> Result<String, Invalid> {
    let text = text.to_ascii_lowercase();
    let is_name = text.len() <= MAX_NAME_BYTES
        && text.starts_with(|c: char| c.is_ascii_lowercase())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && card(&text).is_err()
        && !["lo", "all", "default"].contains(&text.as_str());
    is_name.then_some(text).ok_or_else(|| {
        Invalid::new(format!("write up to {MAX_NAME_BYTES} letters, digits and dashes, such as bond0; eth0 and the like are the cards' names"))
    })
}
