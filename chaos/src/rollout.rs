//! Rollouts of one service. They are work that the faults hit, and are not counted as faults.
//!
//! The service only sleeps. Each file has a version of its own in its command, so a process shows which one it runs.

use std::ffi::OsStr;
use std::sync::Mutex;

use anyhow::ensure;
use procfs::process::Process;
use serde_json::Value;

use crate::history::{Event, Subject, lock};
use crate::processes;
use crate::world::{Host, MACHINE_LABEL, World};

const FILE: &str = "service.toml";
/// One version in so many is only for the members, so that the other nodes must stop the service.
const FOR_MEMBERS: usize = 4;

#[derive(Default)]
pub struct Rollouts {
    /// The last that was asked for. It is locked during a call, so the history has the calls in order.
    version: Mutex<usize>,
}

impl Rollouts {
    /// Applies the next version. The cluster may be out of reach.
    pub fn start(&self, world: &World) -> anyhow::Result<()> {
        let mut version = lock(&self.version);
        *version += 1;
        apply(world, *version)
    }

    /// A service cannot start on a full disk, which halts its rollout. The same file again lets that go on.
    pub fn resume_if_halted(&self, world: &World) -> anyhow::Result<()> {
        if world.equipment.rollouts && listed(world)?["rollout"] == "halted" {
            let version = lock(&self.version);
            apply(world, *version)?;
        }
        Ok(())
    }
}

/// Fails while the revision that the cluster has on record is under way. The checker judges whether it is the right one.
pub fn check_is_over(world: &World, members: &[usize]) -> anyhow::Result<()> {
    let service = listed(world)?;
    let Some(version) = service["command"][2].as_str() else { return Ok(()) };
    let (rollout, reason) = (&service["rollout"], &service["reason"]);
    ensure!(service["rollout"] == "complete", "the service's rollout is {rollout}: {reason}");
    let mut nodes = service["nodes"].as_array().into_iter().flatten();
    if let Some(node) = nodes.find(|node| node["state"] != "running") {
        anyhow::bail!("a node does not run the service: {node}");
    }
    for (index, host) in world.hosts.iter().enumerate() {
        let found = versions_on(host);
        let is_right = match is_selected(&service, members, index) {
            true => found == [version],
            false => found.is_empty(),
        };
        ensure!(is_right, "the service is at {version}, and {} runs {found:?}", host.name());
    }
    Ok(())
}

/// Records the service's processes on each machine.
pub fn observe(world: &World) -> anyhow::Result<()> {
    let (service, members) = (listed(world)?, world.with_role(true)?);
    for (index, host) in world.hosts.iter().enumerate() {
        world.history.record(Event::Runs {
            subject: Subject::Service,
            machine: host.name().into(),
            is_selected: is_selected(&service, &members, index),
            versions: versions_on(host),
        });
    }
    Ok(())
}

fn apply(world: &World, version: usize) -> anyhow::Result<()> {
    let role = if version.is_multiple_of(FOR_MEMBERS) { "role = 'consensus'" } else { "" };
    // `sleep` adds its arguments up.
    let file = format!(
        "name = 'sleeper'\nselector = '{MACHINE_LABEL}'\ncommand = ['sleep', '365d', '{version}']\n\
         batch = 3\nhealthy_after = '1s'\n{role}\n"
    );
    std::fs::write(world.owner.file(FILE), file)?;
    world.ask_for(Subject::Service, &version.to_string(), &format!("service apply {FILE}"))
}

/// The service as the cluster shows it. Null if there is none.
fn listed(world: &World) -> anyhow::Result<Value> {
    Ok(world.ctl(world.likely_curator(), "service list")?[0].clone())
}

fn is_selected(service: &Value, members: &[usize], index: usize) -> bool {
    service["role"].is_null() || members.contains(&index)
}

/// One for each process, whichever run of the machine's daemon has started it.
fn versions_on(host: &Host) -> Vec<String> {
    let version = |process: Process| {
        let variables = process.environ().ok()?;
        variables.get(OsStr::new("HEARTH_NODE_NAME")).filter(|name| **name == *host.name())?;
        process.cmdline().ok()?.pop()
    };
    processes::all().filter_map(version).collect()
}
