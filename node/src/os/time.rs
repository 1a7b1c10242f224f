//! Sets the clock: from NTP, or else from a curator, and never to before the last time that was saved.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hearth_client::Target;
use hearth_model::{Address, DEFAULT_HEARTBEAT, Phase, format_time};
use hearth_nodefile::Way;
use hearth_pki::tls::Trust;
use hearth_supervisor::{Backoff, Context};
use jiff::{SignedDuration, Timestamp};
use rustix::time::{ClockId, Timespec};
use tokio::time::timeout;

use super::{Platform, StartedNode, node_file, rtc};
use crate::state::{Directory, SavedTime, SealedFile};
use crate::status::{Status, Topic};

const NTP_DEADLINE: Duration = Duration::from_secs(3);
/// Once a curator has answered, a silent one holds up the boot for only this long.
const LATE_ANSWER: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_mins(15);
const LONGEST_INTERVAL: Duration = Duration::from_hours(12);
/// The clock is stepped, never slewed, so a smaller error is left alone.
const TOLERANCE: SignedDuration = SignedDuration::from_secs(1);

/// Two sources this close confirm each other. Members with no NTP server drift apart.
const AGREEMENT: SignedDuration = SignedDuration::from_mins(5);

/// 2026 began then, and no release is older.
pub(crate) const EARLIEST: Timestamp = Timestamp::constant(1_767_225_600, 0);

/// Reads `disk`, `leases` and `node`; writes `time_tried`.
pub(super) async fn run(platform: Platform, context: Context) -> anyhow::Result<()> {
    platform.disk.wait().await;
    let saved = SavedTime::read(&platform.layout).inspect_err(|error| tracing::warn!("{error}"));
    let saved = saved.ok().flatten().unwrap_or_default();
    let (mut floor, restart) = (saved.confirmed, restart_from(saved, Timestamp::now()));
    let mut is_wrong = restart.is_some() || Timestamp::now() < EARLIEST;
    if let Some(time) = restart {
        set(time, "the last time that was saved")?;
    }
    context.healthy();
    let (mut saved_at, mut has_stepped) = (Timestamp::UNIX_EPOCH, restart.is_some());
    let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(64));
    loop {
        platform.addresses_until(|| platform.first_address().is_some()).await;
        let mut leases = platform.leases.subscribe();
        let mut settings = platform.network.subscribe();
        let listed = &settings.borrow().ntp.clone();
        let offered: Vec<_> =
            leases.borrow().values().flat_map(|lease| lease.ntp.clone()).collect();
        let (node, phase) = (platform.node.get(), platform.status.current().phase);
        let mut answer = from_ntp(if listed.is_empty() { &offered } else { listed }).await;
        // A node that is healthy agrees with its curator. That is a second source, unless it is its own.
        let mut is_confirmed = answer.is_some()
            && node
                .as_ref()
                .and_then(|node| node.cluster.roster())
                .is_none_or(|roster| !roster.is_sole());
        // Curators judge by their own clocks, and must not pull each other about.
        let follows = node.filter(|node| {
            is_wrong || node.curator.get().is_none_or(|own| own.clock_problem().is_some())
        });
        if let (None, Some(node)) = (&answer, follows) {
            // After a power cut, another member with a dead battery is behind by as long as that has lasted.
            let is_member = node.cluster.roster().is_some();
            let mut answers = from_cluster(node, platform.status.current()).await;
            let offsets: Vec<_> = answers.iter().map(|(offset, _)| *offset).collect();
            if let Some(choice) = choose(&offsets, is_member && !is_wrong)
                && (!is_member || may_step_member(offsets[choice.index], choice.is_confirmed))
            {
                answer = Some(answers.swap_remove(choice.index));
                is_confirmed = choice.is_confirmed;
            }
        }

        let mut is_settled =
            answer.is_none() && follows.is_none() && offered.len() + listed.len() == 0;
        let mut problem = None;
        if let Some((offset, source)) = answer {
            let time = Timestamp::now().checked_add(offset)?;
            if time < floor - TOLERANCE {
                problem = Some(format!(
                    "a time source is ignored: {source} is behind {}, which this node has saved; if the source is \
                     right, remove boot/clock from the state partition",
                    format_time(floor)
                ));
            } else if offset.abs() > TOLERANCE {
                set(time, &source)?;
                has_stepped = true;
            } else if is_healthy(&platform) {
                // One wrong source must not leave a floor that keeps the right time out for good.
                floor = if is_confirmed { time } else { floor };
                (is_wrong, is_settled) = (false, true);
                backoff.reset();
                if std::mem::take(&mut has_stepped) {
                    match tokio::task::spawn_blocking(|| rtc::set(Timestamp::now())).await? {
                        Ok(()) => tracing::info!("the hardware clock is set too"),
                        Err(error) => tracing::warn!("cannot set the hardware clock: {error}"),
                    }
                }
            }
        }
        let seen = Timestamp::now();
        let is_due = seen.duration_since(saved_at).unsigned_abs() >= INTERVAL || is_settled;
        if let Some(node) = node.filter(|_| is_due && seen >= EARLIEST && is_healthy(&platform)) {
            node.disk
                .with(move |layout| SavedTime { confirmed: floor, seen }.write(layout))
                .await?;
            saved_at = seen;
        }
        platform.status.note(Topic::Time, problem);
        let _ = platform.time_tried.set(());
        let news = async {
            tokio::select! {
                _ = leases.changed() => {}
                _ = settings.changed() => {}
                _ = platform.node.wait(), if node.is_none() => {}
                _ = platform.status.wait_for(|status| status.phase != phase) => {}
            }
        };
        // A handshake with each curator would be most of what an idle node sends.
        let heartbeat =
            node.and_then(|node| node.cluster.heartbeat.get()).unwrap_or(DEFAULT_HEARTBEAT);
        let interval =
            INTERVAL.mul_f64(heartbeat.div_duration_f64(DEFAULT_HEARTBEAT)).min(LONGEST_INTERVAL);
        let _ = timeout(if is_settled { interval } else { backoff.next_delay() }, news).await;
    }
}

/// What to set a clock to that says `now` at boot, if that cannot be right, as with a dead battery.
fn restart_from(saved: SavedTime, now: Timestamp) -> Option<Timestamp> {
    Some(saved.confirmed.max(saved.seen))
        .filter(|last| now < *last && now < saved.confirmed.max(EARLIEST))
}

/// Which curator's time to take.
#[derive(Debug, PartialEq)]
struct Choice {
    index: usize,
    /// Another curator agrees with it.
    is_confirmed: bool,
}

/// Takes the offset that most others agree with, and of those the smallest. A member that `has_a_vote`
/// takes no large step on the word of one curator, or that curator's clock would become a majority.
fn choose(offsets: &[SignedDuration], has_a_vote: bool) -> Option<Choice> {
    let support = |offset: SignedDuration| {
        offsets.iter().filter(|other| other.saturating_sub(offset).abs() <= AGREEMENT).count()
    };
    let ranked = offsets.iter().copied().enumerate();
    let (index, offset) = ranked.max_by_key(|(_, offset)| (support(*offset), -offset.abs()))?;
    let is_confirmed = support(offset) > 1;
    (is_confirmed || !has_a_vote || offset.abs() <= AGREEMENT)
        .then_some(Choice { index, is_confirmed })
}

/// A member whose clock is far ahead of two curators' would never serve again, so it goes back to their time.
fn may_step_member(offset: SignedDuration, is_confirmed: bool) -> bool {
    offset >= -TOLERANCE || is_confirmed && offset < -AGREEMENT
}

/// A time is saved only while the cluster agrees with it, so that one false answer does no lasting harm.
fn is_healthy(platform: &Platform) -> bool {
    let status = &platform.status;
    status.current().phase == Phase::Running
        && !status.has(Topic::Presence)
        && !status.has(Topic::Clock)
        && !status.has(Topic::MemberClock)
}

fn set(time: Timestamp, source: &str) -> anyhow::Result<()> {
    let spec = Timespec { tv_sec: time.as_second(), tv_nsec: time.subsec_nanosecond().into() };
    rustix::time::clock_settime(ClockId::Realtime, spec)?;
    tracing::info!("the clock is set to {}, by {source}", format_time(time));
    Ok(())
}

/// How far the clock is behind the first server that answers, and which that is.
async fn from_ntp(servers: &[Address]) -> Option<(SignedDuration, String)> {
    let mut addresses = Vec::new();
    for server in servers {
        let found = timeout(NTP_DEADLINE, hearth_client::resolve(server)).await;
        // A pool has servers that are dead, and a name may have a family that this machine has no route to.
        addresses
            .extend(found.into_iter().flatten().flatten().take(4).map(|address| (server, address)));
    }
    for (server, address) in addresses {
        let ask = async {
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

/// Likewise for each curator that answers, less this node's own.
async fn from_cluster(node: &StartedNode, status: Status) -> Vec<(SignedDuration, String)> {
    let Some(target) = cluster(node, status.phase == Phase::Locked) else { return Vec::new() };
    let (target, own) = (&target, status.node_id);
    let ask = |address: Address| async move {
        let answer = hearth_client::ask_time(target, &address).await;
        let answer =
            answer.inspect_err(|refusal| tracing::debug!("no time at {address}: {refusal}"));
        let (curator, time) = answer.ok().filter(|(curator, _)| Some(*curator) != own)?;
        Some((
            curator,
            (time.duration_since(Timestamp::now()), format!("the curator at {address}")),
        ))
    };
    let addresses: BTreeSet<_> = target.endpoints.iter().cloned().collect();
    let mut asking: FuturesUnordered<_> = addresses.into_iter().map(ask).collect();
    // By node, since a curator may have two addresses.
    let (mut answers, mut time_limit) = (BTreeMap::new(), Duration::MAX);
    while let Ok(Some(answer)) = timeout(time_limit, asking.next()).await {
        answers.extend(answer);
        if !answers.is_empty() {
            time_limit = LATE_ANSWER;
        }
    }
    answers.into_values().collect()
}

/// The cluster by what the node has: its configuration, a locked one's header, or the node file.
pub(super) fn cluster(node: &StartedNode, is_locked: bool) -> Option<Target> {
    let layout = node.disk.layout();
    let open = node.cluster.seal.get().map(|seal| seal.configuration());
    // A node that is still unsealing may be a member, and must not take the time as a worker would.
    let header = || {
        let file = is_locked.then(|| SealedFile::read(layout))?.ok()??;
        Some((file.header().0.clone(), Vec::new()))
    };
    let (trust, given) = match open.map(|open| (open.identity, open.endpoints)).or_else(header) {
        Some((identity, given)) => (identity.trust(), given),
        None => match node_file::load(layout)?.way {
            Way::Register(table) => (Trust::Pins(table.ca_pins), table.endpoints),
            Way::Bootstrap(_) => return None,
        },
    };
    // A stale curator's clock is as good as any.
    let directory = Directory { roster: Default::default(), ..Directory::peek(layout) };
    Some(directory.target(&node.options, trust, &[], &given))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_curator_neither_outvotes_two_nor_moves_a_member_nor_confirms_a_time() {
        let choice = |hours: &[i64], has_a_vote| {
            let offsets: Vec<_> = hours.iter().copied().map(SignedDuration::from_hours).collect();
            choose(&offsets, has_a_vote).map(|choice| (hours[choice.index], choice.is_confirmed))
        };
        assert_eq!(choice(&[9000, 2, 2], false), Some((2, true)));
        assert_eq!(choice(&[9000, 0], true), Some((0, false)));
        assert_eq!(choice(&[9000], true), None);
        assert_eq!(choice(&[9000], false), Some((9000, false)));
        assert_eq!(choice(&[2, 2], true), Some((2, true)));
        assert_eq!(choice(&[], false), None);
        let may = |minutes, is_confirmed| {
            may_step_member(SignedDuration::from_mins(minutes), is_confirmed)
        };
        assert_eq!(
            [may(-60, true), may(-60, false), may(-2, true), may(2, false)],
            [true, false, false, true]
        );
    }

    #[tokio::test]
    async fn a_node_that_is_still_unsealing_asks_no_curator() {
        let node = crate::state::testing::TestNode::new().await;
        let unsealing = StartedNode {
            options: node.options.clone(),
            disk: node.storage.disk().clone(),
            cluster: crate::state::KnownCluster {
                seal: Default::default(),
                ..node.cluster.clone()
            },
            curator: Default::default(),
        };
        assert!(cluster(&unsealing, false).is_none());
        assert!(cluster(&unsealing, true).is_some());
    }

    #[test]
    fn a_nodes_own_last_time_serves_a_dead_clock_and_never_overrules_a_corrected_one() {
        let year = |year: u32| format!("{year}-06-01T00:00:00Z").parse::<Timestamp>().unwrap();
        let alone = SavedTime { seen: year(2040), ..Default::default() };
        assert_eq!(restart_from(alone, year(2001)), Some(year(2040)));
        assert_eq!(restart_from(alone, year(2030)), None);
        let confirmed = SavedTime { confirmed: year(2031), seen: year(2032) };
        assert_eq!(restart_from(confirmed, year(2030)), Some(year(2032)));
        assert_eq!(restart_from(SavedTime::default(), year(2001)), None);
    }
}
