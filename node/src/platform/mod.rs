//! What lies under the node where Hearth is the operating system.
//!
//! ```text
//! root.platform.console     shows the status and the log, on each of the kernel's consoles
//! root.platform.devices     loads the modules for the hardware that is found
//! root.platform.power       watches the power button
//! root.platform.disk        finds the boot disk, gives it its partitions, and mounts it
//! root.platform.network     addresses, routes, DNS and the host name; a child for each interface
//! root.platform.time        from NTP, or else from the cluster
//! root.platform.node-file   erases the node file once the node is up
//! ```

mod console;
mod devices;
mod disk;
pub(crate) mod efi;
mod network;
mod node_file;
mod partitions;
mod power;
mod time;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

pub use console::Console;
use hearth_model::{Phase, Power};
use hearth_supervisor::{Context, Supervisor, Tree, runnable};
use ipnet::IpNet;
use tokio::sync::{SetOnce, watch};
use tokio::time::{sleep, timeout};

use crate::disk::Layout;
use crate::{Daemon, Options, StatusBoard};

/// The boot loader, the system, and a command line from outside it.
const WITHOUT_SECURE_BOOT: &[u8] = &[4, 11, 12];
/// How long the node's start waits for a lease and then for NTP, if it can do without them.
const PATIENCE: Duration = Duration::from_secs(10);
/// A member may be the very curator that has yet to answer the order to go down.
const LAST_REPLY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Platform(Arc<Shared>);

/// Each value has one writer, named here.
pub(crate) struct Shared {
    layout: Layout,
    status: StatusBoard,
    console: Console,
    /// `devices`: counts its searches for hardware.
    searches: watch::Sender<u64>,
    /// `disk`.
    disk: SetOnce<disk::BootDisk>,
    /// `network`: those that other machines can reach.
    addresses: watch::Sender<Vec<IpNet>>,
    /// `network`'s children, each under its interface's index.
    leases: watch::Sender<BTreeMap<u32, network::Lease>>,
    /// `time`: NTP has had its first try.
    time_tried: SetOnce<()>,
    /// `root`.
    daemon: SetOnce<Daemon>,
    /// Whoever is first.
    power: SetOnce<Power>,
}

/// Runs a node as the machine's operating system, until it is to go down. The kernel's own file systems
/// must be mounted. The state directory is where its partition gets mounted.
pub async fn run_machine(
    options: Options,
    console: Console,
    signal: impl Future<Output = Power>,
) -> Power {
    let supervisor = Supervisor::new();
    let platform = Platform(Arc::new(Shared {
        layout: Layout::new(&options.state_dir),
        status: StatusBoard::new(supervisor.tree()),
        console,
        searches: Default::default(),
        disk: SetOnce::new(),
        addresses: Default::default(),
        leases: Default::default(),
        time_tried: SetOnce::new(),
        daemon: SetOnce::new(),
        power: SetOnce::new(),
    }));
    let end = async {
        tokio::select! {
            power = signal => platform.go_down(power, "of a signal"),
            _ = platform.power.wait() => sleep(LAST_REPLY).await,
        }
        *platform.power.wait().await
    };
    let state = (platform.clone(), options, supervisor.tree());
    supervisor.run(runnable(&state, root), end).await
}

async fn root(
    (platform, mut options, tree): (Platform, Options, Tree),
    context: Context,
) -> anyhow::Result<()> {
    context.spawn("platform", runnable(&platform, run))?;
    let disk = platform.disk.wait().await;
    options.data_device = Some(disk.data.clone());
    options.node_file = Some(node_file::path());
    options.name = options.name.or(disk.network.hostname.clone());
    options.advertise = options.advertise.or(disk.network.advertise.clone());
    options.platform = Some(platform.clone());

    let has_addresses = || !platform.addresses.borrow().is_empty();
    let is_set_up = || !disk.network.addresses.is_empty() || !platform.leases.borrow().is_empty();
    let _ = timeout(PATIENCE, platform.addresses_until(|| has_addresses() && is_set_up())).await;
    // A new node enrols under the name and the address that the network gives it.
    if !platform.layout.sealed().exists() {
        platform.addresses_until(has_addresses).await;
    }
    let _ = timeout(PATIENCE, platform.time_tried.wait()).await;

    let daemon = crate::Shared::new(options, platform.status.clone(), tree)?;
    let _ = platform.daemon.set(daemon.clone());
    crate::root(daemon, context.clone()).await?;
    context.healthy();
    platform.status.wait_for(|status| status.phase == Phase::Running).await;
    let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    tracing::info!("up {}.{:02} s after the kernel", uptime.tv_sec, uptime.tv_nsec / 10_000_000);
    Ok(())
}

async fn run(platform: Platform, context: Context) -> anyhow::Result<()> {
    context.spawn("console", runnable(&platform, console::run))?;
    context.spawn("devices", runnable(&platform, devices::run))?;
    context.spawn("power", runnable(&platform, power::run))?;
    context.spawn("disk", runnable(&platform, disk::run))?;
    context.spawn("network", runnable(&platform, network::run))?;
    context.spawn("time", runnable(&platform, time::run))?;
    context.spawn("node-file", runnable(&platform, node_file::erase))?;
    Ok(())
}

impl Platform {
    /// The PCRs that the node seals to, whichever the cluster asks for. With Secure Boot off, PCR 7 is
    /// the same for any system that boots.
    pub fn boot_pcrs(&self) -> &[u8] {
        if self.disk.get().is_some_and(|disk| disk.secure_boot) { &[] } else { WITHOUT_SECURE_BOOT }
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
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl std::fmt::Debug for Platform {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Platform")
    }
}

/// The text of a file in sysfs.
fn attribute(path: impl AsRef<std::path::Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().into())
}

/// A directory's entries; none if it cannot be read, as when a device has just gone.
fn entries(dir: impl AsRef<std::path::Path>) -> Vec<std::path::PathBuf> {
    hearth_files::list(dir.as_ref()).unwrap_or_default()
}
