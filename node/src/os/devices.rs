//! Loads the modules for the hardware that is there, and for any that comes later.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::FutureExt;
use hearth_supervisor::Context;
use rtnetlink::sys::protocols::NETLINK_KOBJECT_UEVENT;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, SocketAddr, TokioSocket};

use super::{Platform, attribute, entries};
use crate::state::tools::MODPROBE;

/// No device asks for these.
const ALWAYS: &[&str] = &["efivarfs", "evdev", "dm-crypt", "dm-integrity"];
/// Events come in bursts.
const SETTLE: Duration = Duration::from_millis(20);

/// Writes `searches`.
pub(super) async fn run(platform: Platform, context: Context) -> anyhow::Result<()> {
    // An event only says that it is time to look again, so none can be missed.
    let mut events = TokioSocket::new(NETLINK_KOBJECT_UEVENT)?;
    events.socket_mut().bind(&SocketAddr::new(0, 1))?;
    let mut tried = BTreeSet::new();
    loop {
        let mut new = tokio::task::spawn_blocking(aliases).await?;
        new.retain(|alias| tried.insert(alias.clone()));
        if !new.is_empty() {
            // It fails for each device that has no module, and most have none.
            match MODPROBE.with(["--quiet", "--all", "--"]).with(new).run().await {
                Err(error) if error.code.is_none() => return Err(error.into()),
                _ => continue,
            }
        }
        platform.searches.send_modify(|count| *count += 1);
        context.healthy();
        let _ = events.recv_from_full().await;
        tokio::time::sleep(SETTLE).await;
        while let Some(Ok(_)) = events.recv_from_full().now_or_never() {}
    }
}

fn aliases() -> Vec<String> {
    let devices = entries("/sys/bus").into_iter().flat_map(|bus| entries(bus.join("devices")));
    // Some buses, such as MMC, have no file for it.
    let in_event = |device: &std::path::Path| {
        attribute(device.join("uevent"))?
            .lines()
            .find_map(|line| Some(line.strip_prefix("MODALIAS=")?.to_owned()))
    };
    let found = devices
        .filter_map(|device| attribute(device.join("modalias")).or_else(|| in_event(&device)));
    ALWAYS.iter().map(ToString::to_string).chain(found).filter(|alias| !alias.is_empty()).collect()
}
