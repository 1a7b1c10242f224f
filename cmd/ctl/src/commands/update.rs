//! `ctl update`: giving images a new system, and daemons a new program.

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_model::artifact::ArtifactName;
use hearth_model::update::{UpdateState, Window};
use hearth_model::{Reason, Selector, parse_duration, printable, short_list};
use hearth_proto::convert::duration_to_wire;
use hearth_proto::v1::{Update, UpdateNode, UpdateSpec};
use hearth_terminal::{Failure, note, warn};
use serde_json::{Value, json};

use crate::client::{Globals, Session, Wait};
use crate::output::{self, or_null};

const NAMED: usize = 5;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Update the selected nodes to an image, or to a hearthd program
    Start(Box<Start>),
    /// Show each update, and where each node is in it
    Status,
    /// Let no further node restart; downloads go on
    Pause(Which),
    /// Continue a paused update; after a halt, the nodes that fell back try again
    Resume(Which),
    /// End an update; nodes that have committed it keep it
    Cancel(Which),
}

#[derive(clap::Args)]
pub struct Start {
    /// An artifact from `ctl artifact push`
    name: ArtifactName,
    /// The nodes to update [default: all]
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    /// The nodes that go first
    #[arg(long, value_name = "SELECTOR")]
    canary: Option<Selector>,
    /// How many nodes restart at once; members go one at a time [default: a tenth of the nodes]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    batch: Option<u32>,
    /// When nodes may restart, such as "Mon-Fri 02:00-04:00 Europe/Amsterdam" [default: at any time]
    #[arg(long)]
    window: Option<Window>,
    /// How long a node must stay healthy before it commits the update
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    healthy_after: Duration,
    /// How long a node has to become healthy before it falls back
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
    fall_back_after: Duration,
    /// Return when the update is complete, and fail if it halts; only an explicit --timeout limits the wait
    #[arg(long)]
    wait: bool,
}

#[derive(clap::Args)]
pub struct Which {
    /// The update's artifact [default: the only update, or the only unfinished one]
    name: Option<ArtifactName>,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let session = Session::open(globals).await?;
        let (artifact, changed, words) = match self {
            Self::Start(start) => return start.execute(&session, globals).await,
            Self::Status => {
                let updates = list(&session).await?;
                let text: Vec<_> = updates.iter().map(describe).collect();
                let text = if text.is_empty() {
                    "There are no updates.".into()
                } else {
                    text.join("\n\n")
                };
                globals.terminal.result(updates.iter().map(to_json).collect(), text);
                return Ok(());
            }
            Self::Pause(which) => {
                let artifact = which.find(&session).await?;
                let reply = call!(
                    session,
                    updates.pause_update,
                    PauseUpdateRequest { artifact: artifact.clone() }
                )?;
                (artifact, reply.changed, ["was already paused", "is paused"])
            }
            Self::Resume(which) => {
                let artifact = which.find(&session).await?;
                let reply = call!(
                    session,
                    updates.resume_update,
                    ResumeUpdateRequest { artifact: artifact.clone() }
                )?;
                (artifact, reply.changed, ["was not paused or halted", "continues"])
            }
            Self::Cancel(which) => {
                let artifact = which.find(&session).await?;
                let reply = call!(
                    session,
                    updates.cancel_update,
                    CancelUpdateRequest { artifact: artifact.clone() }
                )?;
                (artifact, reply.changed, ["does not exist", "is cancelled"])
            }
        };
        let text = printable(&format!("The update to {artifact} {}.", words[usize::from(changed)]));
        globals.terminal.result(json!({"changed": changed, "artifact": artifact}), text);
        Ok(())
    }
}

impl Start {
    async fn execute(self, session: &Session, globals: &Globals) -> Result<(), Failure> {
        let spec = Some(UpdateSpec {
            selector: self.selector.unwrap_or_default().to_string(),
            canary: self.canary.map(|canary| canary.to_string()),
            batch: self.batch.unwrap_or(0),
            window: self.window.map(|window| window.to_string()).unwrap_or_default(),
            healthy_after: Some(duration_to_wire(self.healthy_after)),
            fall_back_after: Some(duration_to_wire(self.fall_back_after)),
        });
        let name = self.name.as_str();
        let reply = call!(
            session,
            updates.start_update,
            StartUpdateRequest { artifact: name.into(), spec }
        )?;
        let nodes = format!("{} node{}", reply.nodes, if reply.nodes == 1 { "" } else { "s" });
        let text = if self.wait {
            wait(session, name, globals).await?;
            format!("The update to {name} is complete.")
        } else if reply.changed {
            format!(
                "The update to {name} has started, for {nodes}. Follow it with `ctl update status`."
            )
        } else {
            format!(
                "The update to {name} had already started, for {nodes}. See `ctl update status`."
            )
        };
        globals.terminal.result(
            json!({"changed": reply.changed, "artifact": name, "nodes": reply.nodes}),
            text,
        );
        Ok(())
    }
}

impl Which {
    async fn find(self, session: &Session) -> Result<String, Failure> {
        if let Some(name) = self.name {
            return Ok(name.to_string());
        }
        let mut updates = list(session).await?;
        if updates.iter().any(|update| update.rollout != "complete") {
            updates.retain(|update| update.rollout != "complete");
        }
        match updates.as_slice() {
            [] => Err(Failure::new(Reason::NotFound, "there are no updates")),
            [only] => Ok(only.artifact.clone()),
            several => {
                let names = short_list(several.iter().map(|update| &update.artifact), NAMED);
                Err(Failure::new(
                    Reason::Ambiguous,
                    printable(&format!("name one of the updates: {names}")),
                ))
            }
        }
    }
}

/// None for a user who may not list them, or from a curator of an earlier release.
pub async fn list_if_any(session: &Session) -> Result<Vec<Update>, Failure> {
    match list(session).await {
        Err(failure) if failure.reason() == Reason::NotAllowed => Ok(Vec::new()),
        listed => listed,
    }
}

async fn list(session: &Session) -> Result<Vec<Update>, Failure> {
    let mut updates: Vec<Update> = Vec::new();
    for part in list!(session, updates.list_updates, ListUpdatesRequest {}, updates)? {
        match updates.last_mut().filter(|last| last.artifact == part.artifact) {
            Some(last) => last.nodes.extend(part.nodes),
            None => updates.push(part),
        }
    }
    updates
        .iter_mut()
        .for_each(|update| update.nodes.sort_by(|one, other| one.name.cmp(&other.name)));
    Ok(updates)
}

/// Says each change of a node's state as it comes.
async fn wait(session: &Session, name: &str, globals: &Globals) -> Result<(), Failure> {
    let mut wait = Wait::new(globals.given_timeout().unwrap_or(Duration::MAX)).quietly().paced();
    let (mut states, mut cause) = (BTreeMap::new(), String::from("no curator answers"));
    loop {
        let update = match wait.within(list(session)).await {
            // A cluster with one or two members has no curator while a member restarts.
            None => return Err(wait.timed_out(&cause).into()),
            Some(Err(failure)) if failure.reason() == Reason::TimedOut => continue,
            Some(updates) => updates?.into_iter().find(|update| update.artifact == name),
        };
        let update = update
            .ok_or_else(|| Failure::failed("the update was cancelled, or replaced by another"))?;
        for node in update.nodes.iter().filter(|node| node.state != UpdateState::Waiting.as_str()) {
            if states.insert(node.id.clone(), node.state.clone()).as_ref() != Some(&node.state) {
                note(printable(&format!("{}: {}", node.name, node.state)));
            }
        }
        match update.rollout.as_str() {
            "halted" => {
                let cause = printable(&update.reason);
                return Err(Failure::failed(format_args!(
                    "the update has halted: {cause}; see `ctl update status`"
                )));
            }
            "complete" => {
                let left = update
                    .nodes
                    .iter()
                    .filter(|node| node.state != UpdateState::Committed.as_str());
                let left: Vec<_> =
                    left.map(|node| format!("{} ({})", node.name, node.reason)).collect();
                if !left.is_empty() {
                    warn(printable(&format!(
                        "not updated yet: {}",
                        short_list(left.iter(), NAMED)
                    )));
                }
                return Ok(());
            }
            _ => cause = printable(&update.reason),
        }
        wait.pause_or_time_out(&cause).await?;
    }
}

pub fn to_json(update: &Update) -> Value {
    let spec = update.spec.clone().unwrap_or_default();
    let node = |node: &UpdateNode| json!({"id": node.id, "name": node.name, "state": node.state, "reason": or_null(&node.reason), "log": node.log});
    json!({
        "artifact": update.artifact,
        "digest": update.digest,
        "started": output::time(update.started),
        "selector": or_null(&spec.selector),
        "canary": spec.canary,
        "window": or_null(&spec.window),
        "rollout": update.rollout,
        "reason": or_null(&update.reason),
        "nodes": update.nodes.iter().map(node).collect::<Value>(),
    })
}

fn describe(update: &Update) -> String {
    let spec = update.spec.clone().unwrap_or_default();
    let fields = [
        ("Artifact", update.artifact.clone()),
        ("Started", output::time(update.started).unwrap_or_default()),
        ("Selector", spec.selector),
        ("Window", spec.window),
        ("Rollout", update.rollout.clone()),
        ("Reason", update.reason.clone()),
    ];
    let rows =
        update.nodes.iter().map(|node| [&node.name, &node.state, &node.reason].map(String::clone));
    let mut text = output::fields(fields.into_iter().filter(|(_, value)| !value.is_empty()));
    text = text + "\n\n" + &output::table(["NODE", "STATE", "REASON"], rows);
    for node in update.nodes.iter().filter(|node| !node.log.is_empty()).take(NAMED) {
        text += &format!("\n\nThe last lines of the new version on {}:", printable(&node.name));
        node.log.iter().for_each(|line| text += &format!("\n  {}", printable(line)));
    }
    text
}
