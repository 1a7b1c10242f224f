//! What must come about once the faults have stopped. The owner only puts back what was taken away on purpose.

use std::time::{Duration, Instant};

use anyhow::ensure;
use hearth_launcher::Stop;

use crate::history::{Event, lock};
use crate::work::Work;
use crate::world::{Host, MACHINES, MEMBERS, World};
use crate::{pause, rollout, update};

pub const PATIENCE: Duration = Duration::from_mins(4);

/// Waits until the cluster is whole and at rest, or records that it is not.
pub fn converge(world: &World, work: &Work) {
    let start = Instant::now();
    while let Err(lack) = look(world, work) {
        if start.elapsed() > PATIENCE {
            let status = |host: &Host| match host.hearthd("status") {
                Ok(status) => {
                    format!("\n  {}: {} {}", host.name(), status["phase"], status["reason"])
                }
                Err(error) => format!("\n  {error}"),
            };
            let statuses: String = world.hosts.iter().map(status).collect();
            world.history.record(Event::Unwell { why: format!("{lack:#}{statuses}") });
            // This shows which nodes are stranded, if the cluster still answers.
            return drop(observe(world));
        }
        pause(500);
    }
    for host in &world.hosts {
        let log = std::fs::read_to_string(host.machine.daemon().log_file()).unwrap_or_default();
        if let Some(line) = log.lines().find(|line| line.contains("panicked")) {
            world.history.record(Event::Unwell { why: format!("{}: {line}", host.name()) });
        }
    }
}

/// Whether a handover has suspended this node, and the owner has yet to resume it.
fn was_handed_over(world: &World, id: &str) -> anyhow::Result<bool> {
    let entries = world.runtime.block_on(world.callers[world.likely_curator()].audit())?;
    let mut own = entries.iter().filter(|entry| entry.target == id && entry.outcome == "ok");
    Ok(own.any(|entry| entry.detail.ends_with("was put back, and is suspended"))
        && own.all(|entry| entry.action != "node.resume"))
}

fn look(world: &World, work: &Work) -> anyhow::Result<()> {
    for host in &world.hosts {
        let status = host.hearthd("status")?;
        if status["phase"] == "decommissioned" {
            let _turn = lock(&host.processes);
            // They are of the node that it was, and would take the place of the next.
            host.snapshots.clear();
            world.stop(host, Stop::Gently)?;
            host.hearthd("reset")?;
            host.install(&world.owner.file("join.toml"))?;
        }
        // A blank machine may enrol at a stale member. The cluster then takes it in suspended, for the owner to judge.
        if let Some(id) = status["node_id"].as_str()
            && status["reason"].as_str().is_some_and(|reason| reason.contains("is suspended"))
            && was_handed_over(world, id)?
        {
            world.ctl(world.likely_curator(), &format!("node resume {id}"))?;
        }
        let is_well = status["phase"] == "running" && status["reason"].is_null();
        ensure!(is_well, "{} is not well", host.name());
    }
    world.minority.check_all_have_recovered(world)?;
    let (members, workers) = (world.with_role(true)?, world.with_role(false)?);
    if members.len() != MEMBERS {
        let (verb, from) =
            if members.len() < MEMBERS { ("add", &workers) } else { ("remove", &members) };
        if let Some(index) = fastrand::choice(from) {
            world.ctl(0, &format!("node role {verb} consensus {}", world.hosts[*index].name()))?;
        }
        anyhow::bail!("{} nodes have the role consensus", members.len());
    }
    world.ctl(0, &format!("cluster wait --voters {MEMBERS} --nodes {MACHINES}"))?;
    let rotation = world.ctl(0, "ca status")?;
    ensure!(
        rotation["stage"] == "none" || rotation["stage"] == "complete",
        "a rotation is {}: {}",
        rotation["stage"],
        rotation["reason"]
    );
    let behind = rotation["nodes_behind"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|node| node["name"] != "probe");
    ensure!(behind.is_none(), "a node has yet to follow the rotation: {behind:?}");
    if world.equipment.updates {
        update::check_is_over(world)?;
    }
    if world.equipment.rollouts {
        rollout::check_is_over(world, &members)?;
    }
    observe(world)?;
    work.do_one_of_each()?;
    members.into_iter().try_for_each(|member| work.examine(member))
}

/// Records what each machine runs, for the checker.
fn observe(world: &World) -> anyhow::Result<()> {
    if world.equipment.updates {
        update::observe(world);
    }
    if world.equipment.rollouts { rollout::observe(world) } else { Ok(()) }
}
