use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use hearth_model::{Address, DEFAULT_PORT, Labels, NodeName, Pcrs};

use crate::platform::Platform;
use crate::{BootstrapData, TpmSource};

/// How to run a node. The fields are the flags of `hearthd run`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    pub state_dir: PathBuf,
    /// `None` means `boot/node.toml` in the state directory.
    pub node_file: Option<PathBuf>,
    /// Takes the place of a node file on a blank machine. It never makes a second cluster.
    pub bootstrap: Option<BootstrapData>,
    pub listen: SocketAddr,
    /// `None` means the listening address if that is a specific one, else the default route's source.
    pub advertise: Option<Address>,
    /// `None` means the host name when the node enrols, and later the name that it has.
    pub name: Option<NodeName>,
    /// They win over the node file's, and count only when the node enrols.
    pub labels: Labels,
    pub tpm: TpmSource,
    /// The block device of the volume that is mounted at `data/`. A new node formats it if it is blank.
    pub data_device: Option<PathBuf>,
    /// Added to the directory.
    pub endpoints: Vec<Address>,
    /// `None` means `etcd` on `PATH`.
    pub etcd: Option<PathBuf>,
    /// The most bytes that etcd's database may have.
    pub etcd_quota: u64,
    /// How far outside its dates a curator's certificate is still accepted.
    pub clock_leeway: Duration,
    /// Where to serve metrics and health checks, in plain HTTP.
    pub metrics_listen: Option<SocketAddr>,
    /// Whether a service may run as root. `None` means yes for a daemon, and no on an image: there, whoever
    /// holds the machine could enrol it in a cluster of their own, and have a service unseal its former keys.
    pub root_services: Option<bool>,
    /// There if Hearth is the operating system.
    pub(crate) platform: Option<Platform>,
}

impl Options {
    pub fn new(state_dir: impl Into<PathBuf>) -> Self {
        Self {
            state_dir: state_dir.into(),
            node_file: None,
            bootstrap: None,
            listen: (Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into(),
            advertise: None,
            name: None,
            labels: Labels::default(),
            tpm: TpmSource::auto(),
            data_device: None,
            metrics_listen: None,
            root_services: None,
            platform: None,
            endpoints: Vec::new(),
            etcd: None,
            etcd_quota: 2 << 30,
            clock_leeway: hearth_client::DEFAULT_CLOCK_LEEWAY,
        }
    }

    pub(crate) fn name_to_enrol(&self) -> NodeName {
        let host_name = || rustix::system::uname().nodename().to_string_lossy().parse().ok();
        self.name
            .clone()
            .or_else(host_name)
            .unwrap_or_else(|| "node".parse().expect("it is a valid name"))
    }

    pub(crate) fn has_secure_boot(&self) -> bool {
        // Each read of a variable is a call into the firmware.
        static IS_ON: LazyLock<bool> = LazyLock::new(crate::platform::efi::has_secure_boot);
        *IS_ON
    }

    /// The PCRs to seal to in a cluster that asks for these.
    pub(crate) fn pcrs(&self, asked: &Pcrs) -> Pcrs {
        asked.and(self.platform.as_ref().map_or(&[], Platform::boot_pcrs))
    }

    /// Resolves when the advertised address is another than this. Only a platform tells of that.
    pub(crate) async fn moved(&self, bound: SocketAddr, from: &Address) {
        match &self.platform {
            Some(platform) => platform.addresses_until(|| self.advertised(bound) != *from).await,
            None => std::future::pending().await,
        }
    }

    /// Where others can reach a node whose port is `bound`.
    pub(crate) fn advertised(&self, bound: SocketAddr) -> Address {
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

/// Where a node reaches its own port.
pub(crate) fn own_address(bound: SocketAddr) -> Address {
    if bound.ip().is_unspecified() {
        SocketAddr::new(Ipv4Addr::LOCALHOST.into(), bound.port())
    } else {
        bound
    }
    .into()
}

/// Connecting a UDP socket asks the kernel for a route, and sends nothing.
fn route_source(any: IpAddr, towards: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((towards, DEFAULT_PORT)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
