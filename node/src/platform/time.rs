//! Sets the clock: from NTP, or else from a curator, and never to before the last time that was saved.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hearth_client::Target;
use hearth_model::{Address, Phase, format_time};
use hearth_nodefile::{NodeFile, Way};
use hearth_pki::tls::Trust;
use hearth_supervisor::{Backoff, Context};
use jiff::{SignedDuration, Timestamp};
use rustix::time::{ClockId, Timespec};
use tokio::time::timeout;

use super::{Platform, node_file};
use crate::Daemon;
use crate::disk::{Directory, SavedTime};
use crate::status::Topic;

const NTP_PORT: u16 = 123;
const NTP_DEADLINE: Duration = Duration::from_secs(3);
const INTERVAL: Duration = Duration::from_mins(15);
/// The clock is stepped, never slewed, so a smaller error is left alone.
const TOLERANCE: SignedDuration = SignedDuration::from_secs(1);

/// Reads `disk`, `leases` and `daemon`; writes `time_tried`.
pub(super) async fn run(platform: Platform, context: Context) -> anyhow::Result<()> {
    let listed = &platform.disk.wait().await.network.ntp;
    let saved = SavedTime::read(&platform.layout).inspect_err(|error| tracing::warn!("{error}"));
    let mut floor = saved.ok().flatten().map_or(Timestamp::UNIX_EPOCH, |saved| saved.time);
    // As after a boot with a dead battery.
    let mut is_wrong = Timestamp::now() < floor;
    if is_wrong {
        set(floor, "the last time that was saved")?;
    }
    context.healthy();
    let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(64));
    loop {
        platform.addresses_until(|| platform.first_address().is_some()).await;
        let mut leases = platform.leases.subscribe();
        let offered = |address| Address::from(SocketAddr::from((address, NTP_PORT)));
        let offered: Vec<_> =
            leases.borrow().values().flat_map(|lease| lease.ntp.clone()).map(offered).collect();
        let (daemon, phase) = (platform.daemon.get(), platform.status.current().phase);
        let mut answer = from_ntp(if listed.is_empty() { &offered } else { listed }).await;
        // Curators judge by their own clocks, and must not pull each other about.
        let follows = daemon.filter(|daemon| is_wrong || daemon.curator.get().is_none());
        if let (None, Some(daemon)) = (&answer, follows) {
            answer = from_cluster(daemon).await;
        }

        let mut is_settled =
            answer.is_none() && follows.is_none() && offered.len() + listed.len() == 0;
        let mut problem = None;
        if let Some((offset, source)) = answer {
            let time = Timestamp::now().checked_add(offset)?;
            if time < floor - TOLERANCE {
                problem = Some(format!(
                    "a time source is ignored: {source} is behind {}, which this node has saved; if it is \
                     right, remove boot/clock from the state partition",
                    format_time(floor)
                ));
            } else if offset.abs() > TOLERANCE {
                set(time, &source)?;
            } else if let Some(daemon) = daemon.filter(|_| is_well(&platform)) {
                daemon.disk.with(move |layout| SavedTime { time }.write(layout)).await?;
                (floor, is_wrong, is_settled) = (time, false, true);
                backoff.reset();
            }
        }
        platform.status.note(Topic::Time, problem);
        let _ = platform.time_tried.set(());
        let news = async {
            tokio::select! {
                _ = leases.changed() => {}
                _ = platform.daemon.wait(), if daemon.is_none() => {}
                _ = platform.status.wait_for(|status| status.phase != phase) => {}
            }
        };
        let _ = timeout(if is_settled { INTERVAL } else { backoff.next_delay() }, news).await;
    }
}

/// A time is saved only while the cluster agrees with it, so that one false answer does no lasting harm.
fn is_well(platform: &Platform) -> bool {
    let status = &platform.status;
    status.current().phase == Phase::Running
        && !status.has(Topic::Presence)
        && !status.has(Topic::Clock)
}

fn set(time: Timestamp, source: &str) -> anyhow::Result<()> {
    let spec = Timespec { tv_sec: time.as_second(), tv_nsec: time.subsec_nanosecond().into() };
    rustix::time::clock_settime(ClockId::Realtime, spec)?;
    tracing::info!("the clock is set to {}, by {source}", format_time(time));
    Ok(())
}

/// How far the clock is behind the first server that answers, and which that is.
async fn from_ntp(servers: &[Address]) -> Option<(SignedDuration, String)> {
    for server in servers {
        let ask = async {
            let address =
                tokio::net::lookup_host((server.host(), server.port())).await.ok()?.next()?;
            let mut client = rsntp::AsyncSntpClient::new();
            client.set_bind_address(match address {
                SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
                SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
            });
            let reply = client.synchronize(address).await;
            let reply = reply.inspect_err(|error| tracing::debug!("no time at {server}: {error}"));
            SignedDuration::try_from_secs_f64(reply.ok()?.clock_offset().as_secs_f64()).ok()
        };
        if let Ok(Some(offset)) = timeout(NTP_DEADLINE, ask).await {
            return Some((offset, format!("the NTP server {}", server.host())));
        }
    }
    None
}

/// Likewise for the curators, less this node's own.
async fn from_cluster(daemon: &Daemon) -> Option<(SignedDuration, String)> {
    let (target, own) = (cluster(daemon).await?, daemon.status.current().node_id);
    for address in &target.endpoints {
        match hearth_client::ask_time(&target, address).await {
            Ok((curator, time)) if Some(curator) != own => {
                return Some((
                    time.duration_since(Timestamp::now()),
                    format!("the curator at {address}"),
                ));
            }
            Ok(_) => {}
            Err(refusal) => tracing::debug!("no time at {address}: {refusal}"),
        }
    }
    None
}

/// The cluster by what the node has: its configuration, a locked one's header, or the node file.
async fn cluster(daemon: &Daemon) -> Option<Target> {
    let configuration = daemon.seal.get().map(|seal| seal.configuration());
    let known = configuration.map(|known| (known.identity, known.endpoints));
    let known = known.or_else(|| Some((daemon.plight.get()?.identity, Vec::new())));
    let Some((identity, given)) = known else {
        let Way::Register(table) = NodeFile::load(&node_file::path()).ok()?.way else {
            return None;
        };
        return Some(Target::new(table.endpoints, Trust::Pins(table.ca_pins)));
    };
    let directory = Directory::peek(daemon.disk.layout());
    let endpoints = directory.endpoints(&daemon.options.endpoints, &given);
    let mut target = Target::new(endpoints, Trust::Bundle(identity.ca_bundle));
    target.epoch = directory.epoch;
    Some(target)
}
