//! The bytes that an idle worker sends and receives in a month.

use std::time::Duration;

use hearth_model::{DEFAULT_HEARTBEAT, format_duration};

use crate::Bench;
use crate::fleet::Fleet;
use crate::report::Report;
use crate::uplink::Uplink;

const MONTH: Duration = Duration::from_hours(30 * 24);
/// A certificate of a day is renewed after this, at the earliest.
const RENEWAL_INTERVAL: Duration = Duration::from_mins(576);

pub async fn measure(bench: &Bench, report: &mut Report) -> anyhow::Result<()> {
    let (mut fleet, nodes) = (Fleet::new(bench).await?, usize::from(bench.nodes) / 10);
    fleet.register(nodes).await?;
    let (owner, member) = (&fleet.cluster.owner, fleet.cluster.machines[0].address());
    let megabytes_a_month = async |words: &str, span: Duration, interval: Duration| {
        let uplink = Uplink::count_both_ways(member)?;
        if !words.is_empty() {
            owner.text(words)?;
        }
        tokio::time::sleep(span).await;
        anyhow::Ok(uplink.bytes()? / nodes as f64 * MONTH.div_duration_f64(interval) / 1e6)
    };
    // Whole heartbeats, since the nodes are pinged at much the same moments.
    let span = DEFAULT_HEARTBEAT
        * (bench.idle.div_duration_f64(DEFAULT_HEARTBEAT).ceil().clamp(1.0, 150.0) as u32);
    bench.settle().await;
    let usual = megabytes_a_month("", span, span).await?;

    owner.text(&format!("link limit all -l !wired --heartbeat {}", format_duration(span)))?;
    tokio::time::sleep(DEFAULT_HEARTBEAT * 2).await;
    let slow = megabytes_a_month("", span, span).await?;
    // With another lifetime, each node renews at once.
    let renew = "cluster configure --set certificate_lifetime=25h";
    let renewals = megabytes_a_month(renew, DEFAULT_HEARTBEAT * 2, RENEWAL_INTERVAL).await?;
    report.add("renewals_mb_a_month", renewals);
    report.add("idle_mb_a_month", usual + renewals);
    report.add("thin_mb_a_month", slow + renewals);
    Ok(())
}
