//! `ctl link`: the policies for workers on slow or metered links.

use std::time::Duration;

use hearth_model::{
    BitRate, LinkLimits, PolicyName, Selector, format_duration, parse_duration, time_to_notice_loss,
};
use hearth_proto::convert::{duration_from_wire, duration_to_wire};
use hearth_proto::v1::LinkPolicy;
use hearth_terminal::{Failure, warn};
use serde_json::{Value, json};

use crate::client::{Globals, Session};
use crate::output::{self, or_null};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make or replace a policy that has workers use less of their link
    Limit {
        name: PolicyName,

        /// The workers; labels that a node gave itself do not count
        #[arg(short = 'l', long, value_name = "SELECTOR")]
        selector: Selector,

        /// How often each is pinged, from 4s to 10m; its loss is seen after three times as long
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        heartbeat: Option<Duration>,

        /// The most that each site fetches of artifacts, such as 500kbit or 2Mbit
        #[arg(long, value_name = "RATE")]
        download: Option<BitRate>,

        /// The most that each site sends of logs
        #[arg(long, value_name = "RATE")]
        upload: Option<BitRate>,
    },
    /// Show each policy, and how many workers it selects
    List,
    /// Remove a policy
    Remove { name: PolicyName },
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        match self {
            Self::Limit { name, selector, heartbeat, download, upload } => {
                limit(globals, name, selector, LinkLimits::new(heartbeat, download, upload)?)
                    .await?
            }
            Self::List => {
                let session = Session::open(globals).await?;
                let policies = call!(session, links.list_links, ListLinksRequest {})?.policies;
                let heads = ["NAME", "SELECTOR", "HEARTBEAT", "DOWNLOAD", "UPLOAD", "NODES"];
                let table = output::table(heads, policies.iter().cloned().map(row));
                globals.terminal.result(policies.iter().map(json).collect(), table);
            }
            Self::Remove { name } => {
                let session = Session::open(globals).await?;
                call!(session, links.remove_link, RemoveLinkRequest { name: name.to_string() })?;
                let text = format!("The policy {name} is removed.");
                globals.terminal.result(json!({"changed": true, "name": name}), text);
            }
        }
        Ok(())
    }
}

async fn limit(
    globals: &Globals,
    name: PolicyName,
    selector: Selector,
    limits: LinkLimits,
) -> Result<(), Failure> {
    let rate = |rate: Option<BitRate>| rate.map_or(String::new(), |rate| rate.to_string());
    let policy = Some(LinkPolicy {
        name: name.to_string(),
        selector: selector.to_string(),
        heartbeat: limits.heartbeat.map(duration_to_wire),
        download: rate(limits.download),
        upload: rate(limits.upload),
        nodes: 0,
    });
    let session = Session::open(globals).await?;
    let reply = call!(session, links.limit_link, LimitLinkRequest { policy: policy.clone() })?;
    let nodes = reply.policy.unwrap_or_default().nodes;
    if nodes == 0 {
        warn("no worker has this policy yet");
    }
    let cost = limits.heartbeat.map_or(String::new(), |heartbeat| {
        format!(
            " One that is lost counts as healthy for up to {}.",
            format_duration(time_to_notice_loss(heartbeat))
        )
    });
    let text = format!("The policy {name} selects {nodes} of the workers.{cost}");
    globals.terminal.result(json!({"changed": reply.changed, "name": name, "nodes": nodes}), text);
    Ok(())
}

fn heartbeat(policy: &LinkPolicy) -> Option<String> {
    policy.heartbeat.and_then(|wire| duration_from_wire(Some(wire)).ok()).map(format_duration)
}

fn json(policy: &LinkPolicy) -> Value {
    json!({
        "name": policy.name,
        "selector": policy.selector,
        "heartbeat": heartbeat(policy),
        "download": or_null(&policy.download),
        "upload": or_null(&policy.upload),
        "nodes": policy.nodes,
    })
}

fn row(policy: LinkPolicy) -> [String; 6] {
    let heartbeat = heartbeat(&policy).unwrap_or_default();
    [
        policy.name,
        policy.selector,
        heartbeat,
        policy.download,
        policy.upload,
        policy.nodes.to_string(),
    ]
}
