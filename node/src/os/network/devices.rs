//! Makes the bonds and VLANs that `[network]` asks for, and undoes what earlier settings have made.

use anyhow::Context as _;
use hearth_nodefile::{BondMode, Device, Interface, Network};
use rtnetlink::packet_route::link::{BondLacpRate, BondMode as Mode, BondXmitHashPolicy};
use rtnetlink::{LinkBond, LinkUnspec, LinkVlan};

use super::link::{Link, Netlink, ask, parse_mac};

/// Has the settings that the interfaces were set up by. It outlasts a restart of `hearthd`, as they do.
const APPLIED: &str = "/run/hearth-network";
const USUAL_MTU: u16 = 1500;
/// How often a bond looks at its cards' links, in milliseconds.
const LINK_CHECK: u32 = 100;

/// Takes every address, route, bond and VLAN away, unless they were made for the same interfaces as these.
pub(super) async fn start_afresh(netlink: &Netlink, settings: &Network) -> anyhow::Result<()> {
    let wanted =
        format!("{:?}", (&settings.interface, settings.addressing(), &settings.interfaces));
    let applied = hearth_files::read(APPLIED.as_ref())?;
    if applied.is_some_and(|applied| *applied != wanted.as_bytes()) {
        // A bond takes its VLANs along, so they are listed anew each time.
        while let Some(link) = Link::made().pop() {
            ask("remove an interface", netlink.handle.link().del(link.index).execute()).await?;
        }
        for card in Link::cards(None) {
            let change = || LinkUnspec::new_with_index(card.index);
            ask("reset a card", netlink.handle.link().set(change().down().build()).execute())
                .await?;
            // A virtual card may allow only less.
            drop(netlink.set_mtu(&card, USUAL_MTU).await);
            // The kernel has dropped those for IPv6.
            netlink.keep_only(&card, None).await?;
        }
    }
    Ok(hearth_files::replace(APPLIED.as_ref(), wanted.as_bytes())?)
}

/// Makes a bond or a VLAN that is missing, once any of what carries it is there.
pub(super) async fn make(netlink: &Netlink, interface: &Interface) -> anyhow::Result<()> {
    let (name, links) = (&interface.name, netlink.handle.link());
    let carriers: Vec<_> =
        interface.device.carriers().iter().filter_map(|name| Link::find(name)).collect();
    let Some(first) = carriers.first() else { return Ok(()) };
    if Link::find(name).is_none() {
        let message = match &interface.device {
            Device::Vlan { id, .. } => {
                // It would have its carrier's MTU, which may be large for another VLAN's sake.
                let mtu = first.mtu().unwrap_or(USUAL_MTU).min(USUAL_MTU);
                LinkVlan::new(name, first.index, *id).mtu(mtu.into()).build()
            }
            Device::Bond { mode, links } => {
                // So that DHCP knows the machine by one address, whichever card is found first.
                let mac = links.first().and_then(|link| parse_mac(link)).or(parse_mac(&first.mac));
                let bond = LinkBond::new(name)
                    .miimon(LINK_CHECK)
                    .address(mac.context("a card has no MAC address")?.into());
                match mode {
                    BondMode::Lacp => bond
                        .mode(Mode::Ieee8023Ad)
                        .ad_lacp_rate(BondLacpRate::Fast)
                        .xmit_hash_policy(BondXmitHashPolicy::Layer23),
                    _ => bond.mode(Mode::ActiveBackup),
                }
                .build()
            }
            _ => return Ok(()),
        };
        ask(&format!("make {name}"), links.add(message).execute()).await?;
    }
    Ok(())
}

pub(super) async fn join(netlink: &Netlink, bond: &Link, card: &Link) -> anyhow::Result<()> {
    // A card must be down to join, and the bond brings it up.
    let change = || LinkUnspec::new_with_index(card.index);
    for change in [change().down(), change().controller(bond.index)] {
        ask(&format!("join {}", bond.name), netlink.handle.link().set(change.build()).execute())
            .await?;
    }
    Ok(())
}
