//! `ctl support-bundle`: what the cluster and its nodes say of themselves, as one archive to give to someone else.
//!
//! Hearth's own answers have no secret. A service's command and output may, so those are left out unless asked for.

use std::fs::File;
use std::io::{self, Seek};
use std::path::PathBuf;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::{StreamExt, stream};
use hearth_model::{Health, InspectionTopic, NodeState, Reason, Selector, printable};
use hearth_proto::v1::{LogLine, Node, StoredLogFilter};
use hearth_terminal::{Failure, note, warn};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::doctor::{self, Survey};
use super::node::{inspect, logs};
use super::{audit, cluster, kubernetes, service, update};
use crate::client::{Globals, Session, nodes};
use crate::output::{self, OutFile, file_stem};

const NODES_AT_ONCE: usize = 8;
/// Unless nodes are named.
const MAX_NODES: usize = 50;
/// For each node.
const MAX_TIMEOUTS: usize = 2;
/// Of each boot.
const LOG_LINES: u32 = 5000;
const AUDIT_AGE: Duration = Duration::from_hours(7 * 24);
const LEFT_OUT: &str = "(left out)";

#[derive(clap::Args)]
pub struct SupportBundle {
    /// Ids, names, or unique prefixes of ids [default: every node; of more than 50, the members and those with problems first]
    #[arg(value_name = "NODE", conflicts_with = "selector")]
    nodes: Vec<String>,

    /// Every node that matches
    #[arg(short = 'l', long)]
    selector: Option<Selector>,

    /// A .tar.gz file
    #[arg(long, value_name = "FILE")]
    out: PathBuf,

    /// Also include services' commands and what they have printed, which may have secrets
    #[arg(long)]
    with_service_output: bool,

    /// Replace FILE if it exists
    #[arg(long)]
    force: bool,
}

/// One node's files, by name, and what it has not given.
#[derive(Default)]
struct Collected {
    files: Vec<(String, String)>,
    missing: Vec<(String, Failure)>,
}

struct Archive(tar::Builder<GzEncoder<File>>);

impl SupportBundle {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let out = OutFile::check(&self.out, self.force)?;
        let session = Session::open(globals).await?;
        let mut survey = doctor::survey(&session, doctor::BACKUP_AGE).await?;
        let chosen = self.choose(&session, &survey).await?;
        let mut entries =
            audit::read(&session, Timestamp::now().checked_sub(AUDIT_AGE).ok()).await?;
        if !self.with_service_output {
            strip_output(&mut survey);
            let may_quote = entries.iter_mut().filter(|entry| {
                ["service.", "update.", "kubernetes."]
                    .iter()
                    .any(|start| entry.action.starts_with(start))
            });
            may_quote.for_each(|entry| leave_out(&mut entry.detail));
        }
        let mut archive = Archive::new()?;
        for (name, json) in [
            ("status", output::cluster::status_json(&survey.status)),
            ("settings", cluster::show_config(Some(survey.config.clone()))?.0),
            ("doctor", doctor::json(&survey.findings())),
            ("nodes", survey.nodes.iter().map(output::node::json).collect()),
            ("services", survey.services.iter().map(service::json).collect()),
            ("updates", survey.updates.iter().map(update::to_json).collect()),
            ("kubernetes", kubernetes::status::json(&survey.kubernetes)),
        ] {
            archive.add(&format!("cluster/{name}.json"), &format!("{json:#}\n"))?;
        }
        let entries = entries.into_iter().map(|entry| audit::json(&entry));
        archive.add("cluster/audit.json", &(output::json_array(entries) + "\n"))?;

        let (mut listed, session, with_output) = (Vec::new(), &session, self.with_service_output);
        let all = stream::iter(&chosen)
            .map(async |node| (node, collect(session, node, with_output).await));
        let mut all = all.buffer_unordered(NODES_AT_ONCE);
        while let Some((node, collected)) = all.next().await {
            let dir = format!("nodes/{}-{}", file_stem(&node.name), file_stem(&node.id));
            archive.add(
                &format!("{dir}/node.json"),
                &format!("{:#}\n", output::node::full_json(node)),
            )?;
            let (Collected { files, missing }, error) = match collected {
                Ok(collected) => (collected, None),
                Err(failure) => (Collected::default(), Some(failure.to_string())),
            };
            error.iter().for_each(|error| {
                warn(format_args!("{} has not answered: {error}", printable(&node.name)))
            });
            files
                .iter()
                .try_for_each(|(name, text)| archive.add(&format!("{dir}/{name}"), text))?;
            let missing: Value =
                missing.iter().map(|(name, failure)| (name, failure.to_string())).collect();
            listed.push(json!({"id": node.id, "name": node.name, "answered": error.is_none(), "error": error, "missing": missing}));
        }
        listed.sort_by_cached_key(|node| {
            nodes::natural_order(node["name"].as_str().unwrap_or_default())
        });
        let index = json!({"version": 1, "taken": hearth_model::format_time(Timestamp::now()), "ctl": env!("CARGO_PKG_VERSION"), "nodes": listed});
        archive.add("index.json", &format!("{index:#}\n"))?;
        archive.save(&out)?;

        let answered = listed.iter().filter(|node| node["answered"] == true).count();
        let path = self.out.display().to_string();
        let text = format!(
            "{path} has the cluster's state, and {answered} of {} nodes have answered.",
            listed.len()
        );
        globals.terminal.result(json!({"changed": true, "out": path, "nodes": listed}), text);
        Ok(())
    }

    async fn choose(&self, session: &Session, survey: &Survey) -> Result<Vec<Node>, Failure> {
        let mut found = match &self.selector {
            _ if !self.nodes.is_empty() => return nodes::get(session, self.nodes.clone()).await,
            Some(selector) => nodes::list(session, selector).await?,
            None => survey.nodes.clone(),
        };
        found.retain(|node| node.state == NodeState::Up.as_str());
        if self.selector.is_none() && found.len() > MAX_NODES {
            note(format_args!(
                "The bundle has {MAX_NODES} of the {} nodes; to choose, name them or use -l.",
                found.len()
            ));
            let is_member =
                |node: &Node| survey.status.members.iter().any(|one| one.node_id == node.id);
            found.sort_by_key(|node| {
                (!is_member(node), node.health != Health::Healthy.as_str(), node.reason.is_empty())
            });
            found.truncate(MAX_NODES);
        }
        nodes::get(session, found.into_iter().map(|node| node.id).collect()).await
    }
}

/// It fails if the node does not answer at all.
async fn collect(session: &Session, node: &Node, with_output: bool) -> Result<Collected, Failure> {
    if node.health != Health::Healthy.as_str() {
        return Err(Failure::failed(format_args!("it is {}", node.health)));
    }
    let mut tree = inspect::runnables(session, node.id.clone()).await?;
    let is_program = |path: &str| {
        path.starts_with("root.roles.services.") || path.starts_with("root.roles.kubernetes.")
    };
    tree.iter_mut()
        .filter(|one| !with_output && is_program(&one.path))
        .for_each(|one| leave_out(&mut one.last_error));
    let mut collected = Collected::default();
    collected.files.push(("tree.json".into(), format!("{:#}\n", inspect::tree_json(&tree))));
    let lines = |lines: &mut dyn Iterator<Item = &LogLine>| {
        lines
            .filter(|line| with_output || !is_program(&line.path))
            .map(|line| logs::text(line) + "\n")
            .collect()
    };
    // It has what a failing disk has not taken, and is all that an earlier release has.
    let recent = async {
        let pages = list!(
            session,
            inspection.read_logs,
            ReadLogsRequest { node: node.id.clone(), filter: None },
            page
        )?;
        Ok(lines(&mut pages.iter().flat_map(|page| &page.lines)))
    };
    collected.add("log-in-memory.txt".into(), recent).await;
    // What needs the disk comes last, since that may be what hangs.
    for topic in InspectionTopic::ALL.iter().copied().rev() {
        let text = inspect::ask(session, node.id.clone(), topic);
        match topic {
            InspectionTopic::Metrics => collected.add("metrics.txt".into(), text).await,
            _ => {
                collected
                    .add(format!("{topic}.json"), async {
                        Ok(format!("{:#}\n", inspect::parse(&text.await?)?))
                    })
                    .await
            }
        }
    }
    for (name, runs_ago) in [("log.txt", 0), ("previous-boot.txt", 1)] {
        let filter = StoredLogFilter {
            runs_ago: Some(runs_ago),
            tail: Some(LOG_LINES),
            without_services: !with_output,
            ..Default::default()
        };
        let stored = async {
            let pages = logs::read_stored(session, node.id.clone(), filter).await?;
            Ok(lines(&mut pages.iter().flat_map(|page| &page.lines)))
        };
        collected.add(name.into(), stored).await;
    }
    Ok(collected)
}

impl Collected {
    /// A node that has stopped answering would cost the whole timeout for each further question.
    async fn add(&mut self, name: String, ask: impl Future<Output = Result<String, Failure>>) {
        let timeouts =
            self.missing.iter().filter(|(_, failure)| failure.reason() == Reason::TimedOut);
        let outcome = match timeouts.count() {
            MAX_TIMEOUTS.. => Err(Failure::failed("the node has stopped answering")),
            _ => ask.await,
        };
        match outcome {
            Ok(text) => self.files.push((name, text)),
            Err(failure) => self.missing.push((name, failure)),
        }
    }
}

/// The error of a program that has ended quotes its last line, and a halted rollout quotes that error.
fn strip_output(survey: &mut Survey) {
    for service in &mut survey.services {
        service.command.clear();
        leave_out(&mut service.reason);
        service.nodes.iter_mut().for_each(|node| leave_out(&mut node.last_error));
    }
    for update in &mut survey.updates {
        leave_out(&mut update.reason);
        for node in &mut update.nodes {
            node.log.clear();
            leave_out(&mut node.reason);
        }
    }
}

fn leave_out(text: &mut String) {
    if !text.is_empty() {
        *text = LEFT_OUT.into();
    }
}

impl Archive {
    /// In a file with no name, until it is whole.
    fn new() -> Result<Self, Failure> {
        let file = tempfile::tempfile().map_err(unwritable)?;
        Ok(Self(tar::Builder::new(GzEncoder::new(file, Compression::default()))))
    }

    fn add(&mut self, name: &str, text: &str) -> Result<(), Failure> {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(Timestamp::now().as_second().unsigned_abs());
        self.0
            .append_data(&mut header, format!("hearth-support/{name}"), text.as_bytes())
            .map_err(unwritable)
    }

    fn save(self, out: &OutFile) -> Result<(), Failure> {
        let mut whole = self.0.into_inner().and_then(GzEncoder::finish).map_err(unwritable)?;
        out.write_with(|mut file| {
            whole.rewind().and_then(|()| io::copy(&mut whole, &mut file)).map(drop)
        })
    }
}

fn unwritable(error: io::Error) -> Failure {
    Failure::failed(format_args!("cannot write a temporary file: {error}"))
}
