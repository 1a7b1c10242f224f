//! DHCP for IPv4 on one interface.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use hearth_model::{Domain, NodeName};
use hearth_supervisor::Context;
use ipnet::IpNet;
use mozim::{DhcpV4Client, DhcpV4Config, DhcpV4Lease, DhcpV4State};

use super::{Link, Netlink};
use crate::os::Platform;

/// Below this, IPv6 stops.
const MIN_MTU: u16 = 1280;
/// mozim would ask for an offered address for ever, even after the server has refused it.
const REQUESTING: Duration = Duration::from_secs(15);

/// What a server has said besides the address. Its text is checked, since it goes into files.
#[derive(Clone, PartialEq)]
pub(crate) struct Lease {
    pub host_name: Option<NodeName>,
    pub domain: Option<Domain>,
    pub dns: Vec<Ipv4Addr>,
    pub ntp: Vec<Ipv4Addr>,
}

/// Takes a lease and renews it. It is not given back, so that the node has the same address after a reboot.
pub(super) async fn run(
    platform: &Platform,
    netlink: &Netlink,
    link: &Link,
    context: &Context,
) -> anyhow::Result<()> {
    let mut config = DhcpV4Config::new(&link.name);
    config.set_iface_index(link.index).set_iface_mac(&link.mac)?.use_mac_as_client_id();
    let (mut client, mut held) = (DhcpV4Client::init(config, None).await?, None);
    context.healthy();
    let mut time_limit = Duration::MAX;
    loop {
        let state = tokio::time::timeout(time_limit, client.run()).await.unwrap_or_else(|_| {
            tracing::warn!(
                "a DHCP server has offered {} an address, but does not grant it",
                link.name
            );
            client.clean_up();
            Ok(DhcpV4State::InitReboot)
        })?;
        time_limit = if state == DhcpV4State::Selecting { REQUESTING } else { Duration::MAX };
        match state {
            DhcpV4State::Done(lease) => {
                let address = IpNet::new(lease.yiaddr.into(), lease.prefix_length())?;
                let told = Lease::of(&lease);
                platform
                    .leases
                    .send_if_modified(|all| all.insert(link.index, told.clone()) != Some(told));
                apply(netlink, link, address, &lease).await?;
                if held.replace(address) != Some(address) {
                    tracing::info!(
                        "{} has {address}, from the DHCP server {}",
                        link.name,
                        lease.srv_id
                    );
                }
            }
            DhcpV4State::InitReboot if held.take().is_some() => {
                tracing::warn!("{} has lost its lease", link.name);
                platform.leases.send_modify(|all| drop(all.remove(&link.index)));
                netlink.keep_only(link, None).await?;
            }
            _ => {}
        }
    }
}

async fn apply(
    netlink: &Netlink,
    link: &Link,
    address: IpNet,
    lease: &DhcpV4Lease,
) -> anyhow::Result<()> {
    netlink.keep_only(link, Some(address)).await?;
    netlink.add_address(link, address, Some(lease.lease_time_sec)).await?;

    // An option that the kernel refuses does not cost the address.
    let mut outcomes = Vec::new();
    if let Some(mtu) = lease.mtu.filter(|mtu| *mtu >= MIN_MTU) {
        outcomes.push(netlink.set_mtu(link, mtu).await);
    }
    // RFC 3442: these take the place of the router option.
    for route in lease.classless_routes.iter().flatten() {
        if let Ok(to) = IpNet::new(route.destination.into(), route.prefix_length) {
            outcomes.push(netlink.add_route(link, Some(to), route.router.into()).await);
        }
    }
    if let (None, Some(router)) = (&lease.classless_routes, lease.gateways.iter().flatten().next())
    {
        outcomes.push(netlink.add_route(link, None, IpAddr::from(*router)).await);
    }
    outcomes.into_iter().filter_map(Result::err).for_each(|error| tracing::warn!("{error:#}"));
    Ok(())
}

impl Lease {
    fn of(lease: &DhcpV4Lease) -> Self {
        Self {
            host_name: lease.host_name.as_ref().and_then(|name| name.parse().ok()),
            domain: lease.domain_name.as_ref().and_then(|name| name.parse().ok()),
            dns: lease.dns_srvs.clone().unwrap_or_default(),
            ntp: lease.ntp_srvs.clone().unwrap_or_default(),
        }
    }
}
