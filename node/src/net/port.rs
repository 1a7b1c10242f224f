//! Where the node's port is, as the node itself and as other machines reach it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use hearth_model::{Address, DEFAULT_PORT};
use hearth_supervisor::Latest;

use crate::config::Options;
use crate::os::Platform;

#[derive(Clone)]
pub(crate) struct Port {
    /// The listener publishes it.
    pub bound: Latest<SocketAddr>,
    advertise: Option<Address>,
    platform: Option<Platform>,
}

impl Port {
    pub fn new(options: &Options, platform: Option<Platform>) -> Self {
        Self { bound: Latest::default(), advertise: options.advertise.clone(), platform }
    }

    /// Where others can reach the node, once it listens.
    pub async fn address(&self) -> Address {
        self.advertised(self.bound.wait().await)
    }

    pub fn address_now(&self) -> Option<Address> {
        self.bound.get().map(|bound| self.advertised(bound))
    }

    /// Where the node reaches its own port.
    pub async fn local_address(&self) -> Address {
        let mut bound = self.bound.wait().await;
        if bound.ip().is_unspecified() {
            bound.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        bound.into()
    }

    /// Resolves to the address when it is another than this. Only a platform tells of a change.
    pub async fn moved_from(&self, old: &Address) -> Address {
        let Some(platform) = &self.platform else { return std::future::pending().await };
        let bound = self.bound.wait().await;
        platform.addresses_until(|| self.advertised(bound) != *old).await;
        self.advertised(bound)
    }

    /// Where others can reach a node whose port is `bound`.
    pub fn advertised(&self, bound: SocketAddr) -> Address {
        if let Some(address) = &self.advertise {
            return address.clone();
        }
        if !bound.ip().is_unspecified() {
            return bound.into();
        }
        // Documentation addresses, which only a default route covers.
        let (v4, v6) =
            (Ipv4Addr::new(203, 0, 113, 1), Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1));
        let source = route_source(Ipv4Addr::UNSPECIFIED.into(), v4.into()).or_else(|| {
            route_source(Ipv6Addr::UNSPECIFIED.into(), v6.into()).filter(|_| bound.is_ipv6())
        });
        let source = source.or_else(|| self.platform.as_ref()?.first_address()).unwrap_or_else(|| {
            static WARNING: std::sync::Once = std::sync::Once::new();
            WARNING.call_once(|| {
                tracing::warn!("there is no default route, so this node advertises loopback; name its address with --advertise");
            });
            Ipv4Addr::LOCALHOST.into()
        });
        SocketAddr::new(source, bound.port()).into()
    }
}

/// Connecting a UDP socket asks the kernel for a route, and sends nothing.
fn route_source(any: IpAddr, towards: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((towards, DEFAULT_PORT)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
