//! DHCP on one interface, for IPv4 and IPv6. A lease is not given back, so that the node has the same address after
//! a reboot.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use hearth_model::{Address, Domain, NodeName};
use hearth_nodefile::Addressing;
use hearth_supervisor::Backoff;
use ipnet::IpNet;
use mozim::{DhcpV6Client, DhcpV6Config, DhcpV6Mode, DhcpV6State};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::dhcp_message::{self as message, ACK, DISCOVER, Question, REQUEST, Reply};
use super::dhcp_socket::exchange;
use super::{Link, Netlink};
use crate::os::Platform;

/// Below this, IPv6 stops.
const MIN_MTU: u16 = 1280;
const NTP_PORT: u16 = 123;
const REQUESTING: Duration = Duration::from_secs(15);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(3);

/// What a server has said besides the address. Its text is checked, since it goes into files.
#[derive(Clone, PartialEq)]
pub(crate) struct Lease {
    pub host_name: Option<NodeName>,
    pub domain: Option<Domain>,
    pub dns: Vec<IpAddr>,
    pub ntp: Vec<Address>,
}

/// IPv4's leases sort first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LeaseId {
    pub is_ipv6: bool,
    pub link: u32,
}

pub(super) struct Dhcp<'a> {
    pub platform: &'a Platform,
    pub netlink: &'a Netlink,
    pub link: &'a Link,
    /// Its MTU wins over a server's, and its routes are added to a server's.
    pub own: &'a Addressing,
}

impl Dhcp<'_> {
    pub async fn run(&self) -> anyhow::Result<Infallible> {
        // Most networks have no DHCP for IPv6, and nothing that goes wrong with it may cost the IPv4 address.
        let ipv6 = async {
            let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(5));
            loop {
                let Err(error) = self.run_ipv6().await;
                tracing::debug!("no DHCP for IPv6 yet: {error:#}");
                sleep(backoff.next_delay()).await;
            }
        };
        tokio::select! {
            outcome = self.run_ipv4() => outcome,
            never = ipv6 => never,
        }
    }

    async fn run_ipv4(&self) -> anyhow::Result<Infallible> {
        let (link, everyone) = (self.link, Ipv4Addr::BROADCAST);
        loop {
            let discover = Question {
                kind: DISCOVER,
                id: fastrand::u32(..),
                mac: link.present_mac()?,
                offer: None,
                held: None,
            };
            let offer = exchange(link, discover, everyone).await?;
            let request = Question { kind: REQUEST, offer: Some(&offer), ..discover };
            let mut reply =
                timeout(REQUESTING, exchange(link, request, everyone)).await.ok().transpose()?;
            let mut held = None;
            while let Some(lease) = reply.filter(|reply| reply.kind() == Some(ACK)) {
                let (address, server) = (lease.own_address(), lease.server().unwrap_or(everyone));
                self.apply(&lease).await?;
                if held.replace(address) != Some(address) {
                    tracing::info!("{} has {address}, from the DHCP server {server}", link.name);
                }
                let Some(times) = lease.times() else { return std::future::pending().await };
                let [renewal, rebinding, end] = times.map(|time| Instant::now() + time);
                let renew = Question {
                    kind: REQUEST,
                    id: fastrand::u32(..),
                    held: Some(lease.address),
                    ..discover
                };
                sleep_until(renewal).await;
                reply = match timeout_at(rebinding, exchange(link, renew, server)).await {
                    Ok(reply) => Some(reply?),
                    Err(_) => {
                        timeout_at(end, exchange(link, renew, everyone)).await.ok().transpose()?
                    }
                };
            }
            if held.is_some() {
                tracing::warn!("{} has lost its lease", link.name);
                self.note(false, None);
                self.netlink.keep_only(link, None).await?;
            } else {
                tracing::warn!(
                    "a DHCP server has offered {} an address, but does not grant it",
                    link.name
                );
                sleep(PAUSE_AFTER_REFUSAL).await;
            }
        }
    }

    async fn apply(&self, lease: &Reply) -> anyhow::Result<()> {
        let (Self { netlink, link, own, .. }, address) = (self, IpNet::from(lease.own_address()));
        let told = Lease {
            host_name: lease.text(message::HOST_NAME).and_then(|name| name.parse().ok()),
            domain: lease.text(message::DOMAIN).and_then(|name| name.parse().ok()),
            dns: lease.addresses(message::DNS).map(IpAddr::from).collect(),
            ntp: lease
                .addresses(message::NTP)
                .map(|ip| SocketAddr::from((ip, NTP_PORT)).into())
                .collect(),
        };
        self.note(false, Some(told));
        netlink.keep_only(link, Some(address)).await?;
        netlink.add_address(link, address, Some(lease.lease_time())).await?;

        // An option that the kernel refuses does not cost the address.
        let mut outcomes = Vec::new();
        if let Some(mtu) = lease.mtu().filter(|mtu| *mtu >= MIN_MTU && own.mtu.is_none()) {
            outcomes.push(netlink.set_mtu(link, mtu).await);
        }
        for (to, router) in lease.routes() {
            outcomes.push(
                netlink
                    .add_route(
                        link,
                        to.into(),
                        Some(IpAddr::from(router)).filter(|ip| !ip.is_unspecified()),
                    )
                    .await,
            );
        }
        for route in own.routes.iter().filter(|route| route.to.addr().is_ipv4()) {
            outcomes.push(netlink.add_route(link, route.to, route.via).await);
        }
        outcomes.into_iter().filter_map(Result::err).for_each(|error| tracing::warn!("{error:#}"));
        Ok(())
    }

    /// The routes come from routers' advertisements, which the kernel reads.
    async fn run_ipv6(&self) -> anyhow::Result<Infallible> {
        let Self { netlink, link, .. } = self;
        let mut config = DhcpV6Config::new(&link.name, DhcpV6Mode::NonTemporaryAddresses);
        config.set_iface_index(link.index).set_link_local_ip(netlink.link_local(link).await?);
        config.set_duid_by_iface_mac(&link.present_mac()?);
        let (mut client, mut held) = (DhcpV6Client::init(config, None).await?, None);
        loop {
            match client.run().await? {
                DhcpV6State::Done(lease) => {
                    let told = Lease {
                        host_name: None,
                        domain: lease.domain_list.first().and_then(|name| name.parse().ok()),
                        dns: lease.dns_srvs.iter().copied().map(IpAddr::from).collect(),
                        ntp: lease
                            .ntp_srvs
                            .iter()
                            .flat_map(|server| Address::parse_with_port(server, NTP_PORT))
                            .collect(),
                    };
                    self.note(true, Some(told));
                    // The kernel takes an earlier address away when its time is up.
                    netlink
                        .add_address(
                            link,
                            IpAddr::from(lease.address).into(),
                            Some(lease.valid_time_sec),
                        )
                        .await?;
                    if held.replace(lease.address) != Some(lease.address) {
                        tracing::info!("{} has {}, from DHCP for IPv6", link.name, lease.address);
                    }
                }
                DhcpV6State::Solicit if held.take().is_some() => self.note(true, None),
                _ => {}
            }
        }
    }

    fn note(&self, is_ipv6: bool, lease: Option<Lease>) {
        let id = LeaseId { is_ipv6, link: self.link.index };
        self.platform.leases.send_if_modified(|all| match lease {
            Some(lease) => all.insert(id, lease.clone()) != Some(lease),
            None => all.remove(&id).is_some(),
        });
    }
}
