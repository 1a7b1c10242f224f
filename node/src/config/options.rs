//! The options of a node. They never change while it runs.

use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use hearth_model::{Address, DEFAULT_PORT, Labels, NodeName, Pcrs};

use super::BootstrapData;
use crate::tpm::TpmSource;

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
    /// The firmware's event log. `None` means the kernel's, if the TPM is a device.
    pub tpm_event_log: Option<PathBuf>,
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
    /// Whether a member also serves every node's metrics there, and a list of the nodes.
    pub metrics_fleet: bool,
    /// Whether a service may run as root. `None` means yes for a daemon, and no on an image: there, whoever
    /// holds the machine could enrol it in a cluster of their own, and have a service unseal its former keys.
    pub root_services: Option<bool>,
    /// Whether Hearth is the operating system.
    pub(crate) is_image: bool,
    /// The PCRs that the node seals to, whichever the cluster asks for.
    pub(crate) boot_pcrs: &'static [u8],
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
            tpm_event_log: None,
            data_device: None,
            metrics_listen: None,
            metrics_fleet: false,
            root_services: None,
            is_image: false,
            boot_pcrs: &[],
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

    /// The PCRs to seal to in a cluster that asks for these.
    pub(crate) fn pcrs(&self, asked: &Pcrs) -> Pcrs {
        asked.and(self.boot_pcrs)
    }
}
