//! What lies under the node where Hearth is the operating system.
//!
//! ```text
//! root.platform.console     shows the status and the log, on each of the kernel's consoles
//! root.platform.devices     loads the modules for the hardware that is found
//! root.platform.power       watches the power button
//! root.platform.disk        finds the boot disk, gives it its partitions, and mounts it
//! root.platform.network     addresses, routes, DNS and the host name; a child for each interface
//! root.platform.network-trial  tries other settings, and goes back unless they are confirmed
//! root.platform.time        from NTP, or else from the cluster
//! root.platform.node-file   erases the node file once the node is up
//! ```

mod bmc;
mod console;
mod devices;
mod disk;
pub(crate) mod efi;
pub(crate) mod hardware;
pub(crate) mod inspect;
mod install;
pub(crate) mod kernel_log;
mod network;
pub(crate) mod next_boot;
mod node_file;
mod partitions;
mod power;
mod rtc;
mod slots;
pub(crate) mod time;
pub(crate) mod trial;
mod watchdog;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

pub use console::Console;
use hearth_curator::Curator;
use hearth_model::Power;
use hearth_nodefile::Network;
use hearth_supervisor::{Context, Latest, runnable};
use ipnet::IpNet;
pub(crate) use network::ask as ask_kernel;
pub(crate) use slots::ImageSlots;
use tokio::sync::{SetOnce, watch};
use tokio::time::timeout;

use crate::config::Options;
use crate::state::{Disk, KnownCluster, Layout};
use crate::status::StatusBoard;

/// The boot loader, the system, and a command line from outside it.
const WITHOUT_SECURE_BOOT: &[u8] = &[4, 11, 12];
/// How long the node's start waits for a lease and then for NTP, if it can do without them.
const START_TIMEOUT: Duration = Duration::from_secs(10);

/// The machine, as the rest of the node sees it.
#[derive(Clone)]
pub(crate) struct Platform(Arc<Machine>);

/// What the runnables above find out. Each value has one writer, named here.
pub(crate) struct Machine {
    layout: Layout,
    status: StatusBoard,
    console: Console,
    /// `devices`: counts its searches for hardware.
    searches: watch::Sender<u64>,
    /// `disk`.
    disk: SetOnce<disk::BootDisk>,
    /// `network`: those that other machines can reach.
    addresses: watch::Sender<Vec<IpNet>>,
    /// `disk`, and then `network-trial`: the settings to use.
    network: watch::Sender<Network>,
    /// `network`: the last that it has acted on.
    applied_network: watch::Sender<Network>,
    network_trials: network::trial::Trials,
    /// `network`'s children.
    leases: watch::Sender<BTreeMap<network::LeaseId, network::Lease>>,
    /// `time`: NTP has had its first try.
    time_tried: SetOnce<()>,
    /// `root`, once the node has started.
    pub node: SetOnce<StartedNode>,
    /// `root.recovery`: what `ctl node recover` knows this machine by.
    pub fingerprint: watch::Sender<Option<String>>,
    /// Whoever is first.
    pub power: SetOnce<Power>,
}

/// What `time` and `node-file` need of the node.
pub(crate) struct StartedNode {
    pub options: Arc<Options>,
    pub disk: Disk,
    pub cluster: KnownCluster,
    pub curator: Latest<Curator>,
}

pub(crate) async fn run(platform: Platform, context: Context) -> anyhow::Result<()> {
    context.spawn("console", runnable(&platform, console::run))?;
    context.spawn("devices", runnable(&platform, devices::run))?;
    context.spawn("power", runnable(&platform, power::run))?;
    context.spawn("disk", runnable(&platform, disk::run))?;
    context.spawn("network", runnable(&platform, network::run))?;
    context.spawn("network-trial", runnable(&platform, network::trial::run))?;
    context.spawn("time", runnable(&platform, time::run))?;
    context.spawn("node-file", runnable(&platform, node_file::erase))?;
    Ok(())
}

impl Platform {
    pub fn new(layout: Layout, status: StatusBoard, console: Console) -> Self {
        Self(Arc::new(Machine {
            layout,
            status,
            console,
            searches: Default::default(),
            disk: SetOnce::new(),
            addresses: Default::default(),
            network: Default::default(),
            applied_network: Default::default(),
            network_trials: Default::default(),
            leases: Default::default(),
            time_tried: SetOnce::new(),
            node: SetOnce::new(),
            fingerprint: Default::default(),
            power: SetOnce::new(),
        }))
    }

    /// Waits until the node can start, and adds to its options what the disk and the network say.
    pub async fn ready(&self, mut options: Options) -> Options {
        let disk = self.disk.wait().await;
        let network = self.network.borrow().clone();
        crate::state::use_proxy(&network);
        options.data_device = Some(disk.data.clone());
        // With none, enrolment takes the one that a reset has left, and removes it afterwards.
        options.node_file = (!self.layout.node_file().exists()).then(node_file::path);
        options.name = options.name.or(network.hostname.clone());
        options.advertise = options.advertise.or(network.advertise.clone());
        options.is_image = true;
        // With Secure Boot off, PCR 7 is the same for any system that boots.
        options.boot_pcrs = if disk.secure_boot { &[] } else { WITHOUT_SECURE_BOOT };

        let has_addresses = || !self.addresses.borrow().is_empty();
        let plan = network.plan();
        let is_static = if plan.is_empty() {
            !network.addresses.is_empty()
        } else {
            plan.iter().all(|one| one.dhcp != Some(true))
        };
        // Only a lease for IPv4 has a host name.
        let is_set_up = || is_static || self.leases.borrow().keys().any(|lease| !lease.is_ipv6);
        let _ =
            timeout(START_TIMEOUT, self.addresses_until(|| has_addresses() && is_set_up())).await;
        // A new node enrols under the name and the address that the network gives it.
        if !self.layout.sealed().exists() {
            self.addresses_until(has_addresses).await;
        }
        let _ = timeout(START_TIMEOUT, self.time_tried.wait()).await;
        options
    }

    /// The settings in use, and the addresses that they have given.
    pub fn network(&self) -> (Network, Vec<IpNet>) {
        (self.network.borrow().clone(), self.addresses.borrow().clone())
    }

    pub fn first_address(&self) -> Option<IpAddr> {
        self.addresses.borrow().first().map(IpNet::addr)
    }

    /// Resolves once a condition holds. It is looked at when an address or a route has changed.
    pub async fn addresses_until(&self, holds: impl Fn() -> bool) {
        let mut changes = self.addresses.subscribe();
        while !holds() && changes.changed().await.is_ok() {}
    }

    pub fn go_down(&self, power: Power, because: &str) {
        if self.power.set(power).is_ok() {
            tracing::info!("stopping for a {power}, because {because}");
        }
    }
}

impl Deref for Platform {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

/// What the firmware has measured into the TPM in this boot.
pub(crate) fn event_log() -> Result<Vec<u8>, hearth_files::Error> {
    let path = std::path::Path::new(crate::state::KERNELS_LOG);
    std::fs::read(path).map_err(hearth_files::Error::at("read", path))
}

/// The text of a file in sysfs.
fn attribute(path: impl AsRef<std::path::Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().into())
}

/// A directory's entries; none if it cannot be read, as when a device has just gone.
fn entries(dir: impl AsRef<std::path::Path>) -> Vec<std::path::PathBuf> {
    hearth_files::list(dir.as_ref()).unwrap_or_default()
}
