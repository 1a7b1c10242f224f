//! `ctl offline`: the policies that let workers boot while no curator answers.

use std::time::Duration;

use hearth_model::{PolicyName, Selector, format_duration, parse_duration, printable, short_list};
use hearth_proto::convert::{duration_from_wire, duration_to_wire};
use hearth_proto::v1::{OfflineNode, OfflinePolicy};
use hearth_terminal::{Failure, warn};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::client::nodes::natural_order;
use crate::client::{Globals, Session};
use crate::output;

/// How long `allow` waits for the nodes to save their grants.
const SAVING: Duration = Duration::from_secs(5);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Let workers boot and run their services with no curator; the nodes of one site open each other
    Allow {
        name: PolicyName,

        /// The workers; labels that a node gave itself do not count
        #[arg(short = 'l', long, value_name = "SELECTOR")]
        selector: Selector,

        /// How long after a node last heard a curator, such as 72h
        #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
        limit: Duration,

        /// Each node opens with no neighbour; so does one that is stolen, until its time has run out
        #[arg(long)]
        alone: bool,
    },
    /// Show each policy, and which of its nodes could open now
    List,
    /// Remove a policy; a node gives up its keys when it hears of that
    Remove { name: PolicyName },
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let session = Session::open(globals).await?;
        match self {
            Self::Allow { name, selector, limit, alone } => {
                let policy = OfflinePolicy {
                    name: name.to_string(),
                    selector: selector.to_string(),
                    limit: Some(duration_to_wire(limit)),
                    alone,
                    nodes: Vec::new(),
                };
                let changed = call!(
                    session,
                    offline.allow_offline,
                    AllowOfflineRequest { policy: Some(policy.clone()) }
                )?
                .changed;
                let nodes = settled_nodes(&session, &name).await?;
                let unready: Vec<_> = nodes
                    .iter()
                    .filter(|node| !node.problem.is_empty())
                    .map(|node| format!("{} ({})", node.name, node.problem))
                    .collect();
                if nodes.is_empty() {
                    warn("no node has this policy yet");
                } else if !unready.is_empty() {
                    warn(printable(&format!(
                        "these could not open with no curator now: {}",
                        short_list(unready.iter(), 5)
                    )));
                }
                let (way, ready) =
                    (if alone { "alone" } else { "with a neighbour" }, nodes.len() - unready.len());
                let text = format!(
                    "Under the policy {name}, {ready} of {} nodes can open {way} for {}.",
                    nodes.len(),
                    format_duration(limit)
                );
                globals.terminal.result(
                    json!({"changed": changed, "name": name, "nodes": nodes.len(), "ready": ready}),
                    text,
                );
            }
            Self::List => {
                let policies = list(&session).await?;
                globals.terminal.result(policies.iter().map(json).collect(), text(&policies));
            }
            Self::Remove { name } => {
                call!(
                    session,
                    offline.remove_offline,
                    RemoveOfflineRequest { name: name.to_string() }
                )?;
                let text = format!(
                    "The policy {name} is removed. A site that is offline now keeps it until its time runs out."
                );
                globals.terminal.result(json!({"changed": true, "name": name}), text);
            }
        }
        Ok(())
    }
}

/// A policy's nodes, once they are all ready or have had their time for that.
async fn settled_nodes(session: &Session, name: &PolicyName) -> Result<Vec<OfflineNode>, Failure> {
    let start = Instant::now();
    loop {
        let policy = list(session).await?.into_iter().find(|policy| policy.name == name.as_str());
        let nodes = policy.unwrap_or_default().nodes;
        if nodes.iter().all(|node| node.problem.is_empty()) || start.elapsed() > SAVING {
            return Ok(nodes);
        }
        sleep(Duration::from_millis(200)).await;
    }
}

async fn list(session: &Session) -> Result<Vec<OfflinePolicy>, Failure> {
    let mut policies = list!(session, offline.list_offline, ListOfflineRequest {}, policies)?;
    policies.dedup_by(|part, whole| {
        let is_part = part.name == whole.name;
        if is_part {
            whole.nodes.append(&mut part.nodes);
        }
        is_part
    });
    for policy in &mut policies {
        policy.nodes.sort_by_cached_key(|node| natural_order(&node.name));
    }
    Ok(policies)
}

fn limit(policy: &OfflinePolicy) -> String {
    format_duration(duration_from_wire(policy.limit).unwrap_or_default())
}

fn json(policy: &OfflinePolicy) -> Value {
    let node = |node: &OfflineNode| {
        json!({
            "id": node.id,
            "name": node.name,
            "site": output::or_null(&node.site),
            "ready": node.problem.is_empty(),
            "problem": output::or_null(&node.problem),
        })
    };
    json!({
        "name": policy.name,
        "selector": policy.selector,
        "for": limit(policy),
        "alone": policy.alone,
        "nodes": policy.nodes.iter().map(node).collect::<Value>(),
    })
}

fn text(policies: &[OfflinePolicy]) -> String {
    let row = |policy: &OfflinePolicy| {
        let ready = policy.nodes.iter().filter(|node| node.problem.is_empty()).count();
        let way = if policy.alone { "alone" } else { "with a neighbour" };
        [
            policy.name.clone(),
            policy.selector.clone(),
            limit(policy),
            way.into(),
            format!("{ready} of {}", policy.nodes.len()),
        ]
    };
    let table =
        output::table(["NAME", "SELECTOR", "FOR", "OPENS", "READY"], policies.iter().map(row));
    let unready =
        policies.iter().flat_map(|policy| &policy.nodes).filter(|node| !node.problem.is_empty());
    unready.fold(table, |text, node| {
        format!("{text}\n{}", printable(&format!("{} is not ready: {}", node.name, node.problem)))
    })
}
