//! `ctl service`: applying, listing and deleting services. The curator does the rollout.

mod wait;

use std::path::{Path, PathBuf};

use hearth_model::{NodeState, Reason, ServiceName};
use hearth_nodefile::ServiceFile;
use hearth_proto::v1::{Node, Placement, Service};
use hearth_terminal::{Failure, note, warn};
use serde_json::{Value, json};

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
    /// Stop a service everywhere, and forget its secrets; its data stays on the nodes
    Delete { name: ServiceName },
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
    let reply = call!(
        session,
        services.apply_service,
        ApplyServiceRequest { name: name.to_string(), spec: Some((&service).into()) }
    )?;
    if reply.changed && service.user.as_ref().is_some_and(|user| user.is_root()) {
        warn("as root, the service can take each node's keys, and on a member the cluster's");
    }
    if reply.nodes == 0 {
        warn("no node matches yet; labels that a node gave itself do not count");
    }
    if waits {
        wait::for_rollout(&session, &name, &service, &reply, globals).await?;
    } else if let Some(reason) = halt(&session, &name).await {
        warn(format_args!("the rollout has halted: {reason}"));
    } else if reply.changed && reply.nodes > 0 {
        note("The rollout has started. `ctl service list` shows its progress.");
    }
    let json = json!({"changed": reply.changed, "name": name, "revision": reply.revision, "nodes": reply.nodes});
    let verb = if reply.changed { "is" } else { "is already" };
    let nodes = if reply.nodes == 1 { "node" } else { "nodes" };
    let text = format!(
        "Service {name} {verb} at revision {}, for {} {nodes}.",
        reply.revision, reply.nodes
    );
    globals.terminal.result(json, text);
    Ok(())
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

fn json(service: &Service) -> Value {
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
        let words = format!("{} is {}: {}", service.name, service.rollout, service.reason);
        text += &format!("\n\n{}", hearth_model::printable(words.trim_end_matches(": ")));
    }
    text
}
