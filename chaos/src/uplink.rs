//! The fault of a site that loses its uplink, and then its power.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::faults::Fault;
use crate::history::{Event, lock};
use crate::pause;
use crate::settle::PATIENCE;
use crate::world::{Host, World};

/// For two workers to save their grants. With other faults under way they may not, and this one is then left out.
const SAVING: Duration = Duration::from_secs(10);
/// How long the first to boot is watched, in which it must stay shut.
const ALONE: Duration = Duration::from_secs(3);

impl Fault<'_> {
    /// Two workers get an offline policy for as long as this lasts.
    pub fn cut_uplink(&self, random: &mut Rng) -> anyhow::Result<bool> {
        let world = self.world;
        let mut workers = world.with_role(false).unwrap_or_default();
        random.shuffle(&mut workers);
        let Some(pair) = workers.first_chunk_mut::<2>() else { return Ok(false) };
        pair.sort();
        let site = pair.map(|index| &world.hosts[index]);
        // In the order in which every other fault takes them.
        let _turns =
            (site.map(|host| lock(&host.contents)), site.map(|host| lock(&host.processes)));
        let zone = format!("shop=yes topology.kubernetes.io/zone=z{}", random.u32(..));
        let label = |labels: &str| {
            site.iter()
                .all(|host| world.ctl(0, &format!("node label {} {labels}", host.name())).is_ok())
        };
        let is_ready = || {
            let policies = world.ctl(0, "offline list").unwrap_or_default();
            let nodes = policies[0]["nodes"].as_array().cloned().unwrap_or_default();
            site.iter().all(|host| {
                nodes.iter().any(|node| node["name"] == host.name() && node["ready"] == true)
            })
        };
        let mut is_caused = label(&zone)
            && world.ctl(0, "offline allow shops -l shop --for 1h").is_ok()
            && within(SAVING, is_ready);
        if is_caused {
            for (host, other) in [(site[0], site[1]), (site[1], site[0])] {
                let rule = format!("iifname eth0 ip saddr != {} drop", other.address.ip());
                host.nft(&format!("table inet uplink {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}"))?;
            }
            // One may have been made a member just now.
            is_caused = is_ready();
            if is_caused {
                self.note(&format!("{} and {}", site[0].name(), site[1].name()));
                power_cycle(world, site)?;
            }
            site.iter().try_for_each(|host| host.nft("delete table inet uplink"))?;
        }
        // With no grant, a decommissioned node must never open.
        within(PATIENCE, || label("shop-"));
        within(PATIENCE, || {
            site.iter().all(|host| {
                host.hearthd("status").is_ok_and(|status| {
                    status["reason"].is_null() || status["phase"] == "decommissioned"
                })
            })
        });
        Ok(is_caused)
    }
}

fn power_cycle(world: &World, site: [&Host; 2]) -> anyhow::Result<()> {
    let is_open =
        |host: &Host| host.hearthd("status").is_ok_and(|status| status["phase"] == "running");
    let record = |host: &Host, has_neighbour, is_open| {
        world.history.record(Event::OfflineBoot {
            machine: host.name().into(),
            has_neighbour,
            is_open,
        });
    };
    site.iter().try_for_each(|host| world.cut_power(std::slice::from_ref(host)))?;
    site[0].start()?;
    let has_tried = || {
        site[0].hearthd("status").is_ok_and(|status| {
            status["phase"] == "running" || status["reason"].to_string().contains("neighbour")
        })
    };
    within(PATIENCE, has_tried);
    record(site[0], false, within(ALONE, || is_open(site[0])));
    site[1].start()?;
    site.into_iter().for_each(|host| record(host, true, within(PATIENCE, || is_open(host))));
    Ok(())
}

/// Whether a condition comes to hold in time.
fn within(limit: Duration, holds: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > limit {
            return false;
        }
        pause(200);
    }
    true
}
