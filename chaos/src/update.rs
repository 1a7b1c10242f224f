//! Updates of the daemons. They are work that the faults hit, and are not counted as faults.
//!
//! A fault in a node's trial makes the node fall back, which halts the update. The owner then resumes it.

use std::sync::Mutex;

use anyhow::ensure;
use serde_json::Value;

use crate::history::{Event, Subject, lock};
use crate::processes::Session;
use crate::programs;
use crate::world::{Host, MACHINE_LABEL, World};

/// A trial outlasts the longest fault, so that a node falls back mostly because it was stopped.
const FLAGS: &str = "--batch 3 --healthy-after 1s --fall-back-after 1m";
/// From the launcher's account of a daemon that has exited. No fault ends a daemon without its launcher.
const CRASHED: &str = "ended in its trial";

#[derive(Default)]
pub struct Updates {
    /// How many were asked for. It is locked during a call, so the history has the calls in order.
    count: Mutex<usize>,
}

impl Updates {
    /// Starts an update to the other program. The cluster may be out of reach.
    pub fn start(&self, world: &World) -> anyhow::Result<()> {
        let mut count = lock(&self.count);
        let name = programs::NAMES[*count % programs::NAMES.len()];
        *count += 1;
        let words = format!("update start {name} -l {MACHINE_LABEL} {FLAGS}");
        world.ask_for(Subject::Program, name, &words)
    }

    /// One thread alone calls this. A second `resume` would give up the nodes that are restarting.
    pub fn resume_if_halted(&self, world: &World) -> anyhow::Result<()> {
        if !world.equipment.updates {
            return Ok(());
        }
        let update = latest(world)?;
        if update["rollout"] != "halted" {
            return Ok(());
        }
        world.ctl(world.likely_curator(), "update resume")?;
        for node in nodes(&update).filter(|node| node["state"] == "fell-back") {
            let [machine, reason] =
                ["name", "reason"].map(|key| node[key].as_str().unwrap_or_default().to_owned());
            if reason.contains(CRASHED) {
                world.history.record(Event::Unwell { why: format!("{machine}: {reason}") });
            }
            world.history.record(Event::FellBack { machine, reason });
        }
        Ok(())
    }
}

/// Whether a machine is about to restart into an update, or has yet to commit it.
pub fn is_on_trial(host: &Host) -> bool {
    host.machine.state_dir().join("programs/trial").is_symlink()
}

/// Fails while the update that the cluster has on record is under way. The checker judges whether it is the right one.
pub fn check_is_over(world: &World) -> anyhow::Result<()> {
    let update = latest(world)?;
    let Some(name) = update["artifact"].as_str() else { return Ok(()) };
    let (rollout, reason) = (&update["rollout"], &update["reason"]);
    ensure!(update["rollout"] == "complete", "the update to {name} is {rollout}: {reason}");
    if let Some(node) = nodes(&update).find(|node| node["state"] != "committed") {
        anyhow::bail!("a node has yet to commit the update to {name}: {node}");
    }
    for host in &world.hosts {
        ensure!(program_of(host) == Some(name), "{} does not run {name}", host.name());
    }
    Ok(())
}

/// Records the program that each machine runs.
pub fn observe(world: &World) {
    for host in &world.hosts {
        world.history.record(Event::Runs {
            subject: Subject::Program,
            machine: host.name().into(),
            is_selected: true,
            versions: program_of(host).into_iter().map(String::from).collect(),
        });
    }
}

/// Null if there is none.
fn latest(world: &World) -> anyhow::Result<Value> {
    Ok(world.ctl(world.likely_curator(), "update status")?[0].clone())
}

fn nodes(update: &Value) -> impl Iterator<Item = &Value> {
    update["nodes"].as_array().into_iter().flatten()
}

fn program_of(host: &Host) -> Option<&'static str> {
    programs::run_by(Session::of(&host.machine).daemon()?)
}
