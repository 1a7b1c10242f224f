//! `ctl host`: the records that each admit one machine's key. `ctl enroll` writes them through this module too.

use std::collections::HashSet;
use std::path::PathBuf;

use hearth_model::{NodeName, Reason};
use hearth_nodefile::Host;
use hearth_proto::convert::{list_from_wire, list_to_wire};
use hearth_proto::v1;
use hearth_terminal::{Failure, note};
use serde_json::{Value, json};

use super::admission::{self, NodeFileOut};
use crate::client::{Globals, Session};
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make or change the Hosts in a file, such as `ctl enroll --build-host` prints
    Apply {
        /// The host file; - is standard input
        file: PathBuf,
        #[command(flatten)]
        out: NodeFileOut,
    },
    /// List the Hosts
    List,
    /// Remove a Host; a node that it has admitted stays
    Delete { name: NodeName },
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        match self {
            Self::Apply { file, out } => apply_file(file, out, globals).await,
            Self::List => {
                let hosts = list(&Session::open(globals).await?).await?;
                let header = ["NAME", "NODE", "STATE", "ROLES", "LABELS", "POD CIDRS"];
                globals.terminal.result(
                    hosts.iter().map(json).collect(),
                    output::table(header, hosts.iter().map(row)),
                );
                Ok(())
            }
            Self::Delete { name } => delete(name, globals).await,
        }
    }
}

pub async fn list(session: &Session) -> Result<Vec<v1::Host>, Failure> {
    let mut hosts = list!(session, hosts.list_hosts, ListHostsRequest {}, hosts)?;
    hosts.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(hosts)
}

/// Returns whether each has changed.
pub async fn apply(session: &Session, hosts: &[Host]) -> Result<Vec<bool>, Failure> {
    let wire = |host: &Host| v1::Host {
        name: host.name.to_string(),
        public_key: host.public_key.to_string(),
        roles: list_to_wire(&host.roles),
        labels: host.labels.clone().into(),
        pod_cidrs: list_to_wire(&host.pod_cidrs),
        ..Default::default()
    };
    let hosts = hosts.iter().map(wire).collect();
    Ok(call!(session, hosts.apply_hosts, ApplyHostsRequest { hosts })?.changed)
}

pub fn from_wire(wire: v1::Host) -> Result<Host, Failure> {
    let mut host = Host::new(wire.name.parse()?, wire.public_key.parse()?);
    host.roles = list_from_wire(&wire.roles)?.into_iter().collect();
    host.pod_cidrs = list_from_wire(&wire.pod_cidrs)?.into_iter().collect();
    host.labels = wire.labels.try_into()?;
    Ok(host)
}

async fn apply_file(file: PathBuf, out: NodeFileOut, globals: &Globals) -> Result<(), Failure> {
    let file = if file.as_os_str() == "-" { "/dev/stdin".into() } else { file };
    let (hosts, node_file) = (Host::load_all(&file).map_err(Failure::invalid)?, out.check()?);
    let session = Session::open(globals).await?;
    let changes = apply(&session, &hosts).await?;
    admission::write_without_token(node_file, &session).await?;
    let each = || hosts.iter().zip(&changes);
    let json = each().map(|(host, changed)| json!({"name": host.name, "node_id": host.public_key.node_id(), "changed": changed}));
    let lines = each().map(|(host, changed)| {
        format!("Host {} is {}.", host.name, if *changed { "recorded" } else { "unchanged" })
    });
    let json = json!({"changed": changes.contains(&true), "hosts": json.collect::<Value>()});
    globals.terminal.result(json, lines.collect::<Vec<_>>().join("\n"));
    out.say_how_to_use();
    let registered: HashSet<_> = list(&session)
        .await?
        .into_iter()
        .filter(|host| !host.node_state.is_empty())
        .map(|host| host.name)
        .collect();
    for (host, _) in
        each().filter(|(host, changed)| **changed && registered.contains(host.name.as_str()))
    {
        note(format_args!(
            "{} has already registered, so its labels and roles change only by `ctl node label` and `ctl node role`.",
            host.name
        ));
    }
    Ok(())
}

async fn delete(name: NodeName, globals: &Globals) -> Result<(), Failure> {
    let session = Session::open(globals).await?;
    let host = list(&session).await?.into_iter().find(|host| host.name == name.as_str());
    let host = host.ok_or_else(|| {
        Failure::new(Reason::NotFound, format!("there is no Host {name}; see `ctl host list`"))
    })?;
    globals.terminal.confirm(format_args!(
        "This deletes the Host {name}, and frees its name and its pod CIDRs."
    ))?;
    match call!(session, hosts.delete_host, DeleteHostRequest { name: name.to_string() }) {
        // It was there a moment ago, so this is a repeat of a call whose reply was lost.
        Err(failure) if failure.reason() == Reason::NotFound => {}
        deleted => drop(deleted?),
    }
    globals
        .terminal
        .result(json!({"changed": true, "name": name}), format_args!("Host {name} is deleted."));
    if !host.node_state.is_empty() {
        note(format_args!(
            "The Host's node stays. To remove the node: ctl node decommission {}",
            host.node_id
        ));
    }
    Ok(())
}

fn json(host: &v1::Host) -> Value {
    json!({
        "name": host.name,
        "public_key": host.public_key,
        "roles": host.roles,
        "labels": host.labels,
        "pod_cidrs": host.pod_cidrs,
        "node_id": host.node_id,
        "node_state": output::or_null(&host.node_state),
    })
}

fn row(host: &v1::Host) -> [String; 6] {
    [
        host.name.clone(),
        host.node_id.clone(),
        host.node_state.clone(),
        host.roles.join(","),
        output::labels(&host.labels),
        host.pod_cidrs.join(","),
    ]
}
