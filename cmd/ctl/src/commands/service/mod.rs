//! `ctl service`: applying, showing, restarting and deleting services. The curator does the rollout.

mod show;
mod wait;

use std::path::{Path, PathBuf};

use hearth_model::{NodeState, Reason, Selector, ServiceName};
use hearth_nodefile::ServiceFile;
use hearth_proto::v1::{ApplyServiceRequest, ApplyServiceResponse, Node, Placement, Service};
use hearth_terminal::{Failure, note, warn};
use serde_json::{Value, json};
pub use wait::for_rollout;

use crate::client::services::list;
use crate::client::{Globals, Session, nodes};
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Declare a service, or change it; apply the same file again to continue a halted rollout
    Apply {
        /// The service file; - is standard input
        file: PathBuf,

        /// Wait until every connected node that matches runs the service, and fail if the rollout halts; --timeout, if given, is for each batch
        #[arg(long)]
        wait: bool,
    },
    /// Show each service's state and last error on each node
    List {
        /// Only this service
        name: Option<ServiceName>,
    },
    /// Show one service's file, its history, and each node's state and last runs
    Show { name: ServiceName },
    /// Go back to the former revision: at once if a rollout has not finished, or else by a rollout
    Rollback {
        name: ServiceName,

        /// Wait until every connected node runs that revision
        #[arg(long)]
        wait: bool,
    },
    /// Restart a service, a batch of nodes at a time
    Restart(Order),
    /// Run a job now, a batch of nodes at a time
    Run(Order),
    /// Stop a service everywhere, and forget its secrets; its data stays on the nodes
    Delete { name: ServiceName },
}

#[derive(clap::Args)]
pub struct Order {
    name: ServiceName,

    /// Only on these nodes
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<Selector>,

    /// Wait until every connected node has done it, and fail if it fails on one
    #[arg(long)]
    wait: bool,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        match self {
            Self::Apply { file, wait } => apply(&file, wait, globals).await,
            Self::List { name } => {
                let services = list(&Session::open(globals).await?, name.as_ref(), false).await?;
                globals.terminal.result(services.iter().map(json).collect(), text(&services));
                Ok(())
            }
            Self::Show { name } => show::run(&name, globals).await,
            Self::Rollback { name, wait } => roll_back(&name, wait, globals).await,
            Self::Restart(order) => give(order, false, globals).await,
            Self::Run(order) => give(order, true, globals).await,
            Self::Delete { name } => delete(name, globals).await,
        }
    }
}

async fn apply(file: &Path, waits: bool, globals: &Globals) -> Result<(), Failure> {
    let source = if file.as_os_str() == "-" { Path::new("/dev/stdin") } else { file };
    let ServiceFile { name, service, .. } =
        ServiceFile::load(source, file.parent().unwrap_or(file)).map_err(Failure::invalid)?;
    let session = Session::open(globals).await?;
    if would_stop_everywhere(&session, &name, &service).await? {
        globals.terminal.ask(format_args!(
            "No node would match {name} any more, so the service would stop everywhere."
        ))?;
    }
    let spec = Some((&service).into());
    // A curator of release 0.1.0 would take the first call, and drop the keys that it does not know.
    let reply = match service.level() {
        0 => call!(
            session,
            services.apply_service,
            ApplyServiceRequest { name: name.to_string(), spec: spec.clone() }
        )?,
        _ => {
            let request = Some(ApplyServiceRequest { name: name.to_string(), spec });
            call!(
                session,
                deployments.declare_service,
                DeclareServiceRequest { request: request.clone() }
            )?
            .applied
            .unwrap_or_default()
        }
    };
    if reply.changed && service.user.as_ref().is_some_and(|user| user.is_root()) {
        warn("as root, the service can take each node's keys, and on a member the cluster's");
    }
    if reply.nodes == 0 {
        warn("no node matches yet; labels that a node gave itself do not count");
    }
    if !service.uses.is_empty() {
        let known = list(&session, None, true).await?;
        for used in
            service.uses.iter().filter(|used| known.iter().all(|other| other.name != used.as_str()))
        {
            warn(format_args!("{name} uses {used}, and there is no such service yet"));
        }
    }
    if waits {
        wait::for_rollout(&session, &name, &service, &reply, globals).await?;
    } else if let Some(reason) = halt(&session, &name).await {
        warn(format_args!("the rollout has halted: {reason}"));
    } else if reply.changed && reply.nodes > 0 {
        note("The rollout has started. `ctl service list` shows its progress.");
    }
    let verb = if reply.changed { "is" } else { "is already" };
    report(&name, &reply, &format!("{verb} at revision {}, for", reply.revision), globals);
    Ok(())
}

async fn roll_back(name: &ServiceName, waits: bool, globals: &Globals) -> Result<(), Failure> {
    let session = Session::open(globals).await?;
    let request_id = fastrand::u64(1..);
    let reply = call!(
        session,
        deployments.roll_back_service,
        RollBackServiceRequest { name: name.to_string(), request_id }
    )?;
    let reply = reply.applied.unwrap_or_default();
    if waits {
        wait::for_rollout(
            &session,
            name,
            &show::declaration(&session, name).await?,
            &reply,
            globals,
        )
        .await?;
    }
    let verb = if reply.changed { "goes" } else { "has already gone" };
    report(name, &reply, &format!("{verb} back, to revision {}, on", reply.revision), globals);
    Ok(())
}

async fn give(
    Order { name, selector, wait }: Order,
    is_job: bool,
    globals: &Globals,
) -> Result<(), Failure> {
    let (session, selector) =
        (Session::open(globals).await?, selector.unwrap_or_default().to_string());
    let request_id = fastrand::u64(1..);
    let reply = match is_job {
        true => {
            call!(
                session,
                deployments.run_job,
                RunJobRequest { name: name.to_string(), selector: selector.clone(), request_id }
            )?
            .applied
        }
        false => {
            call!(
                session,
                deployments.restart_service,
                RestartServiceRequest {
                    name: name.to_string(),
                    selector: selector.clone(),
                    request_id
                }
            )?
            .applied
        }
    };
    let reply = reply.unwrap_or_default();
    if wait {
        wait::for_rollout(
            &session,
            &name,
            &show::declaration(&session, &name).await?,
            &reply,
            globals,
        )
        .await?;
    }
    let verb = match (is_job, wait) {
        (true, true) => "has run on",
        (true, false) => "runs on",
        (false, true) => "has restarted on",
        (false, false) => "restarts on",
    };
    report(&name, &reply, verb, globals);
    Ok(())
}

/// The `words` stand between the service's name and the number of its nodes.
fn report(name: &ServiceName, reply: &ApplyServiceResponse, words: &str, globals: &Globals) {
    let json = json!({"changed": reply.changed, "name": name, "revision": reply.revision, "nodes": reply.nodes});
    let nodes = if reply.nodes == 1 { "node" } else { "nodes" };
    globals.terminal.result(json, format!("Service {name} {words} {} {nodes}.", reply.nodes));
}

/// Why a service's rollout has halted. The same file again does not lift a halt whose cause is still there.
async fn halt(session: &Session, name: &ServiceName) -> Option<String> {
    let service = list(session, Some(name), true).await.ok()?.pop()?;
    (service.rollout == "halted").then_some(service.reason)
}

/// A slip in a role or a selector is the one change that no failure halts.
async fn would_stop_everywhere(
    session: &Session,
    name: &ServiceName,
    new: &hearth_model::service::Service,
) -> Result<bool, Failure> {
    let old = match list(session, Some(name), false).await {
        Err(failure) if failure.reason() == Reason::NotFound => return Ok(false),
        old => old?.pop().unwrap_or_default(),
    };
    let matches = |mut node: Node| {
        node.labels.retain(|key, _| !node.claimed_labels.contains(key));
        let roles = node.roles.iter().filter_map(|role| role.parse().ok()).collect();
        node.state == NodeState::Up.as_str()
            && new.selects(&roles, &node.labels.try_into().unwrap_or_default())
    };
    Ok(!old.nodes.is_empty()
        && !nodes::list(session, &Default::default()).await?.into_iter().any(matches))
}

async fn delete(name: ServiceName, globals: &Globals) -> Result<(), Failure> {
    let session = Session::open(globals).await?;
    if list(&session, None, true).await?.iter().all(|service| service.name != name.as_str()) {
        let message = format!("there is no service {name}; see `ctl service list`");
        return Err(Failure::new(Reason::NotFound, message));
    }
    globals.terminal.confirm(format_args!(
        "This stops {name} on every node at once, and forgets its secrets."
    ))?;
    call!(session, services.delete_service, DeleteServiceRequest { name: name.to_string() })?;
    let text =
        format!("Service {name} is deleted. Each node keeps its data, in data/services/{name}.");
    globals.terminal.result(json!({"changed": true, "name": name}), text);
    Ok(())
}

pub fn json(service: &Service) -> Value {
    let nodes = service.nodes.iter().map(|node| {
        json!({
            "id": node.node_id,
            "name": node.node_name,
            "state": node.state,
            "revision": Some(node.revision).filter(|number| *number > 0),
            "last_error": output::or_null(&node.last_error),
        })
    });
    json!({
        "name": service.name,
        "revision": service.revision,
        "applied": output::time(service.applied),
        "command": service.command,
        "user": output::or_null(&service.user),
        "role": output::or_null(&service.role),
        "selector": service.selector,
        "secrets": service.secret_names,
        "rollout": service.rollout,
        "rolled_back": service.rolled_back,
        "reason": output::or_null(&service.reason),
        "nodes": nodes.collect::<Value>(),
    })
}

fn text(services: &[Service]) -> String {
    let rows = services.iter().flat_map(|service| {
        let row = |node: &Placement| {
            let revision = match node.revision {
                0 => String::new(),
                own if own == service.revision => own.to_string(),
                own => format!("{own} of {}", service.revision),
            };
            [
                service.name.clone(),
                node.node_name.clone(),
                node.state.clone(),
                revision,
                node.last_error.clone(),
            ]
        };
        let nowhere = Placement {
            state: "no node matches".into(),
            revision: service.revision,
            ..Default::default()
        };
        let rows: Vec<_> = service.nodes.iter().map(row).collect();
        if rows.is_empty() { vec![row(&nowhere)] } else { rows }
    });
    let mut text = output::table(["SERVICE", "NODE", "STATE", "REVISION", "LAST ERROR"], rows);
    for service in services.iter().filter(|service| service.rollout != "complete") {
        let state = if service.rolled_back { "rolled back" } else { &service.rollout };
        let words = format!("{} is {state}: {}", service.name, service.reason);
        text += &format!("\n\n{}", hearth_model::printable(words.trim_end_matches(": ")));
    }
    text
}
