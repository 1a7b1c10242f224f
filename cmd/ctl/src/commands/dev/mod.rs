//! `ctl dev`: a cluster of real daemons on loopback, or of virtual machines, each with a swtpm. Its context is always `dev`.

mod demo;
mod machines;
mod up;

use std::path::PathBuf;

use demo::{Demo, failed};
use hearth_launcher::{MAX_MACHINES, Machine, Stop};
use hearth_model::Reason;
use hearth_terminal::Failure;
use machines::{Kernel, Starter, local_status};
use serde_json::{Value, json};

use crate::client::Globals;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start the cluster, making it first if there is none
    Up {
        /// How many nodes to have [default: as before, or 3]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_MACHINES)))]
        nodes: Option<u8>,

        /// Make a new cluster of virtual machines that boot an image, under QEMU
        #[arg(long)]
        vm: bool,

        #[command(flatten)]
        kernel: Kernel,

        #[command(flatten)]
        place: Place,
    },
    /// Stop everything that `up` started, and keep the state
    Down {
        /// Also remove the state, and the context dev
        #[arg(long)]
        purge: bool,

        #[command(flatten)]
        place: Place,
    },
    /// Show each node's process, phase and log file
    Status {
        #[command(flatten)]
        place: Place,
    },
}

#[derive(clap::Args)]
pub struct Place {
    /// Where the nodes keep their state [default: as before, or ~/.local/state/hearth/dev]
    #[arg(long)]
    dir: Option<PathBuf>,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let (Self::Up { place, .. } | Self::Down { place, .. } | Self::Status { place }) = &self;
        let demo = Demo::find(place.dir.as_deref())?;
        match self {
            Self::Up { nodes, vm, kernel, .. } => {
                up::up(demo, nodes, vm, Starter::new(kernel)?, globals).await
            }
            Self::Down { purge, .. } => down(&demo, purge, globals),
            Self::Status { .. } => status(&demo, globals),
        }
    }
}

fn down(demo: &Demo, purge: bool, globals: &Globals) -> Result<(), Failure> {
    let machines = demo.plan()?.map(|plan| demo.machines(&plan)).unwrap_or_default();
    let _lock = machines.first().map(|_| demo.lock()).transpose()?;
    // One that will not stop does not keep the others running.
    let stops: Vec<_> = machines.iter().rev().map(|machine| machine.stop(Stop::Gently)).collect();
    let stopped = stops.into_iter().collect::<Result<Vec<_>, _>>().map_err(failed)?.contains(&true);
    let purged = purge && demo.purge()?;
    let text = match (stopped, purged) {
        (_, true) => "The demo cluster and its context are removed.",
        (true, _) => "The demo cluster is stopped. `ctl dev up` starts the cluster again.",
        _ => "No demo cluster is running.",
    };
    globals.terminal.result(json!({"changed": stopped || purged}), text);
    Ok(())
}

fn status(demo: &Demo, globals: &Globals) -> Result<(), Failure> {
    let plan = (demo.plan()?).ok_or_else(|| {
        Failure::new(Reason::NotFound, "there is no demo cluster; `ctl dev up` makes one")
    })?;
    let describe = |machine: &Machine| {
        let status = local_status(machine).unwrap_or_default();
        let is_daemon = machine.vm().is_none();
        json!({
            "name": machine.name(),
            "running": machine.daemon().is_running(),
            "pid": machine.daemon().pid().map(|pid| pid.as_raw_pid()),
            "phase": status["phase"],
            "node_id": status["node_id"],
            "reason": status["reason"],
            "address": machine.address(),
            "disk": machine.vm().map(|vm| vm.disk().display().to_string()),
            "tpm": is_daemon.then(|| machine.tcti()),
            "state_dir": is_daemon.then(|| machine.state_dir().display().to_string()),
            "log": machine.daemon().log_file().display().to_string(),
        })
    };
    let nodes: Vec<_> = demo.machines(&plan).iter().map(describe).collect();
    let rows = nodes.iter().map(|node| {
        ["name", "pid", "phase", "address", "log", "reason"].map(|key| match &node[key] {
            Value::Null if key == "phase" && node["running"] == false => "stopped".into(),
            Value::Null => String::new(),
            value => value.as_str().map_or_else(|| value.to_string(), String::from),
        })
    });
    let table = output::table(["NAME", "PID", "PHASE", "ADDRESS", "LOG", "REASON"], rows);
    globals.terminal.result(json!({"dir": demo.dir.display().to_string(), "nodes": nodes}), table);
    Ok(())
}
