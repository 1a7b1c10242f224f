//! `ctl dev up`. Each step is safe to repeat, so the same command makes, restarts or grows the demo cluster.

use std::path::{Path, PathBuf};
use std::time::Duration;

use hearth_launcher::{Machine, find_program};
use hearth_model::{ClusterConfig, Health, NodeState, Reason, Role, Selector, TokenTerms};
use hearth_nodefile::Way;
use hearth_proto::v1::Node;
use hearth_terminal::{Failure, note, shell_word, warn};
use serde_json::json;

use super::demo::Demo;
use super::machines::{Starter, local_status};
use crate::client::{Globals, Session, Wait, nodes};
use crate::commands::cluster::Goal;
use crate::commands::{init, ownership, token};
use crate::output;

const DEFAULT_MACHINES: u8 = 3;
const VOTERS: usize = 3;
/// Without KVM, a boot takes a minute.
const VM_TIMEOUT: Duration = Duration::from_mins(10);
const TOKEN_LIFE: Duration = Duration::from_mins(10);

pub async fn up(
    mut demo: Demo,
    wanted: Option<u8>,
    vm: bool,
    mut starter: Starter,
    globals: &Globals,
) -> Result<(), Failure> {
    let (mut plan, _lock) = demo.claim()?;
    if vm && !plan.vm && plan.machines > 0 {
        let message =
            "the demo cluster is not one of virtual machines; `ctl dev down --purge` starts over";
        return Err(Failure::new(Reason::Conflict, message));
    }
    plan.vm |= vm;
    if wanted.is_some_and(|wanted| wanted < plan.machines) {
        warn(format_args!(
            "the cluster keeps its {} nodes; `ctl dev down --purge` starts over",
            plan.machines
        ));
    }
    plan.machines =
        plan.machines.max(wanted.unwrap_or(if plan.machines == 0 { DEFAULT_MACHINES } else { 0 }));
    demo.save(&plan)?;
    let machines = demo.machines(&plan);
    let (old, new) = machines.split_at(usize::from(plan.enrolled).clamp(1, machines.len()));
    let is_made = demo.context.cas()?.is_some();
    let (reset, old): (Vec<_>, Vec<_>) =
        old.iter().cloned().partition(|one| is_made && one.is_blank());
    let (old, new) = (&old, &[&reset, new].concat());
    note(format_args!("Starting {} nodes in {}", machines.len(), demo.dir.display()));

    if !is_made {
        let table = init::bootstrap_table(&demo.context, ClusterConfig::default(), None)?;
        starter.give(&old[0], Way::Bootstrap(table)).await?;
    }
    let mut changed = starter.start(old)?;
    let mut globals = globals.clone();
    if plan.vm {
        globals.timeout = globals.timeout.max(VM_TIMEOUT);
    }
    globals.endpoint = old.iter().map(|machine| machine.address().into()).collect();
    let explain = |failure: Failure| explain(failure, &machines);
    let session = ownership::take(demo.context.clone(), None, &globals).await.map_err(explain)?;
    let status = session.status().await?;
    if !new.is_empty() {
        let mut terms = TokenTerms::new(
            TOKEN_LIFE.max(globals.timeout),
            Default::default(),
            "ctl dev up".into(),
        );
        (terms.policy.uses, terms.policy.auto_approve) = (new.len().try_into().ok(), true);
        let (token, info) = token::create(&session, &terms).await?;
        let table = token::table(&status, &token, &info)?;
        for machine in new {
            starter.give(machine, Way::Register(table.clone())).await?;
        }
        changed |= starter.start(new)?;
    }
    let mut nodes = wait_until_healthy(&session, old, new, &globals).await.map_err(explain)?;
    plan.enrolled = plan.machines;
    demo.save(&plan)?;
    demo.contexts.make_current(&demo.context.name)?;
    let first = machines.iter().take(VOTERS).filter_map(|machine| {
        nodes
            .iter()
            .find(|node| node.name == machine.name() && node.health == Health::Healthy.as_str())
    });
    let first: Vec<_> = first.map(|node| node.id.clone()).collect();
    if !plan.has_members && first.len() == VOTERS {
        note(format_args!("Making {VOTERS} of the nodes consensus members"));
        nodes::add_role(&session, &Role::consensus(), first).await?;
        plan.has_members = true;
        demo.save(&plan)?;
        Goal::voters(VOTERS as u32)
            .wait(&session, Wait::for_progress(globals.timeout * 2, &globals))
            .await
            .map_err(explain)?;
        nodes = wait_until_healthy(&session, old, new, &globals).await.map_err(explain)?;
    }

    let json = json!({
        "changed": changed,
        "context": demo.context.name.to_string(),
        "dir": demo.dir.display().to_string(),
        "nodes": nodes.iter().map(output::node::json).collect::<Vec<_>>(),
    });
    globals.terminal.result(json, output::node::table(&nodes));
    note(next_steps(&demo, &globals, machines.last().map_or("node-1", Machine::name)));
    Ok(())
}

/// Waits for every machine that is meant to run: not for one that has been suspended or removed.
async fn wait_until_healthy(
    session: &Session,
    old: &[Machine],
    new: &[Machine],
    globals: &Globals,
) -> Result<Vec<Node>, Failure> {
    let mut wait = Wait::for_progress(globals.timeout, globals);
    loop {
        let nodes = nodes::list(session, &Selector::default()).await?;
        let named = |machine: &Machine| {
            nodes.iter().any(|node| {
                node.name == machine.name() && node.state != NodeState::Decommissioned.as_str()
            })
        };
        let is_awaited = |machine: &&Machine| {
            nodes.iter().filter(|node| node.name == machine.name()).any(|node| {
                let is_out = node.suspended || node.state == NodeState::Decommissioned.as_str();
                !is_out && node.health != Health::Healthy.as_str()
            })
        };
        let healthy = nodes.iter().filter(|node| node.health == Health::Healthy.as_str());
        wait.note_left((old.len() + new.len()).saturating_sub(healthy.count()));
        let unknown = new.iter().filter(|machine| !named(machine));
        let Some(machine) = old.iter().chain(new).filter(is_awaited).chain(unknown).next() else {
            return Ok(nodes);
        };
        let cause = format!("{} is not up and healthy", machine.name());
        wait.pause(&cause).await;
        if !machine.daemon().is_running() {
            return Err(Failure::failed(cause));
        }
        if wait.is_over() {
            return Err(wait.timed_out(&cause).into());
        }
    }
}

/// Adds what the machines themselves say is wrong.
fn explain(failure: Failure, machines: &[Machine]) -> Failure {
    let mut message = failure.to_string();
    for machine in machines.iter().filter(|machine| machine.daemon().log_file().exists()) {
        let reason = match local_status(machine) {
            Some(status) => status["reason"].as_str().map(String::from),
            None => Some(machine.daemon().last_line()),
        };
        if let Some(reason) = reason {
            message += &format!(
                "\n{}: {reason} (log: {})",
                machine.name(),
                machine.daemon().log_file().display()
            );
        }
    }
    Failure::new(failure.reason(), message + "\n`ctl dev down` stops what has started")
}

fn next_steps(demo: &Demo, globals: &Globals, node: &str) -> String {
    let mut lines =
        vec![format!("\nThe cluster is yours, as context {}. Try:\n", demo.context.name)];
    let own = std::env::current_exe().ok();
    if find_program("ctl").and_then(|found| found.canonicalize().ok()) != own
        && let Some(dir) = own.as_deref().and_then(Path::parent).map(PathBuf::from)
    {
        lines.push(format!("  export PATH={}:\"$PATH\"", shell_word(dir.display())));
    }
    if globals.context.as_ref().is_some_and(|chosen| *chosen != demo.context.name) {
        lines.push(format!("  export HEARTH_CONTEXT={}", demo.context.name));
    }
    lines.extend([
        "  ctl cluster status".into(),
        format!("  ctl node label {node} zone=edge && ctl node list -l zone=edge"),
        format!("  ctl node describe {node}"),
        "  ctl dev down".into(),
    ]);
    lines.join("\n")
}
