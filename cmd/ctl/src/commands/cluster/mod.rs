//! `ctl cluster`: the cluster's status and settings, and waiting for nodes and voters.

mod repair;

use std::collections::BTreeMap;

use hearth_model::{ClusterConfig, format_duration};
use hearth_proto::convert::duration_from_wire;
use hearth_proto::v1::{self, GetStatusResponse};
use hearth_terminal::{Failure, note, warn};
use serde_json::{Value, json};

use super::attestation::ask_about_lockouts;
use crate::client::{Globals, Session, Wait};
use crate::output::cluster::{status_json, status_text};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the cluster and its consensus members
    Status,
    /// Show the cluster's settings
    Config,
    /// Change settings; if one value is refused, nothing changes
    Configure {
        /// A key that `ctl cluster config` shows, and its value; a list is a,b
        #[arg(long, value_name = "KEY=VALUE", required_unless_present = "set_file", num_args = 1..)]
        set: Vec<String>,

        /// Takes the value from a file, which keeps a secret out of the list of processes
        #[arg(long, value_name = "KEY=FILE", num_args = 1..)]
        set_file: Vec<String>,
    },
    /// Wait until the cluster answers, and has grown or shrunk as asked
    Wait(Goal),
    /// List the damaged records; replace them from a backup, or drop them
    Repair(repair::Repair),
}

#[derive(clap::Args)]
pub struct Goal {
    /// At least N nodes are up and healthy
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,

    /// Exactly N members vote, all are healthy, and no change is pending
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    voters: Option<u32>,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let (json, text) = match self {
            Self::Status => {
                let status = Session::open(globals).await?.status().await?;
                (status_json(&status), status_text(&status))
            }
            Self::Repair(repair) => return repair.execute(globals).await,
            Self::Wait(goal) => {
                let session = Session::open(globals).await?;
                let status =
                    goal.wait(&session, Wait::for_progress(globals.timeout, globals)).await?;
                (status_json(&status), status_text(&status))
            }
            Self::Config => {
                let session = Session::open(globals).await?;
                show_config(call!(session, cluster.get_config, GetConfigRequest {})?.config)?
            }
            Self::Configure { mut set, set_file } => {
                for argument in &set_file {
                    set.push(from_file(argument)?);
                }
                let (settings, session) = (settings(&set)?, Session::open(globals).await?);
                let mut chosen = ClusterConfig::default();
                settings.get("pcrs").map(|list| chosen.set("pcrs", list)).transpose()?;
                if chosen.pcrs.iter().any(|index| index == 10) {
                    globals.terminal.ask("Careful: with IMA, PCR 10 keeps changing while the kernel runs. Every node would lock at its next boot.")?;
                }
                if chosen.pcrs.iter().any(|index| index == 16 || index == 23) {
                    warn("any program can reset PCRs 16 and 23, so they protect nothing");
                }
                let configure = async |force| {
                    let settings = settings.clone();
                    call!(session, cluster.configure, ConfigureRequest { settings, force })
                };
                let reply = ask_about_lockouts(globals, configure).await?;
                if reply.changed && settings.contains_key("pcrs") {
                    note(
                        "Each node now seals to these PCRs as they are at this moment. `ctl node describe` shows when a node is done.",
                    );
                }
                let (mut json, text) = show_config(reply.config)?;
                json["changed"] = reply.changed.into();
                (json, text)
            }
        };
        globals.terminal.result(json, text);
        Ok(())
    }
}

impl Goal {
    pub fn voters(count: u32) -> Self {
        Self { nodes: None, voters: Some(count) }
    }

    pub async fn wait(
        &self,
        session: &Session,
        mut wait: Wait,
    ) -> Result<GetStatusResponse, Failure> {
        let mut status = session.status().await?;
        while let Some(missing) = self.missing(&status) {
            wait.note_left(self.steps_left(&status));
            wait.pause(&missing).await;
            status =
                wait.within(session.status()).await.ok_or_else(|| wait.timed_out(&missing))??;
        }
        Ok(status)
    }

    /// How many nodes have yet to come up, and voters to come or go.
    fn steps_left(&self, status: &GetStatusResponse) -> usize {
        let voters = status.members.iter().filter(|member| member.voter).count();
        self.nodes.map_or(0, |wanted| wanted.saturating_sub(status.healthy_nodes) as usize)
            + self.voters.map_or(0, |wanted| voters.abs_diff(wanted as usize))
    }

    /// What keeps the cluster from the goal, if anything does.
    fn missing(&self, status: &GetStatusResponse) -> Option<String> {
        if let Some(wanted) = self.nodes.filter(|wanted| status.healthy_nodes < *wanted) {
            return Some(format!("{} of {wanted} nodes are up and healthy", status.healthy_nodes));
        }
        let wanted = self.voters? as usize;
        let voters: Vec<_> = status.members.iter().filter(|member| member.voter).collect();
        if !status.settled {
            return Some(format!("{} of {wanted} voters; {}", voters.len(), status.pending));
        }
        if voters.len() != wanted {
            return Some(format!("the number of voters is {}, not {wanted}", voters.len()));
        }
        voters
            .iter()
            .find(|member| !member.healthy)
            .map(|member| format!("member {} is not healthy", member.name))
    }
}

/// As text, it is the body of a node file's `[bootstrap.cluster]`.
pub fn show_config(config: Option<v1::ClusterConfig>) -> Result<(Value, String), Failure> {
    let config = config.unwrap_or_default();
    let mut json = json!({
        "domain": config.domain,
        "tpm": config.tpm,
        "pcrs": config.pcrs,
        "storage": config.storage,
        "certificate_lifetime": format_duration(duration_from_wire(config.certificate_lifetime)?),
        "endpoints": config.endpoints,
        "backup_interval": format_duration(duration_from_wire(config.backup_interval)?),
        "backup_count": config.backup_count,
        "audit_retention": format_duration(duration_from_wire(config.audit_retention)?),
        "audit_count": config.audit_count,
        "attestation": config.attestation,
        "site_label": config.site_label,
    });
    for key in ClusterConfig::KEYS {
        if let Some(value) = config.oidc.get(*key).or(config.remote.get(*key)) {
            let count = value.parse::<u32>().ok().filter(|_| key.ends_with("_count"));
            json[key] = count.map_or(value.as_str().into(), Value::from);
        }
    }
    let lines =
        json.as_object().into_iter().flatten().map(|(key, value)| format!("{key} = {value}"));
    let text = lines.collect::<Vec<_>>().join("\n");
    Ok((json, text))
}

/// Turns `KEY=FILE` into `KEY=VALUE`.
fn from_file(argument: &str) -> Result<String, Failure> {
    let (key, file) =
        argument.split_once('=').ok_or_else(|| Failure::invalid("write --set-file KEY=FILE"))?;
    Ok(format!("{key}={}", *hearth_nodefile::load_text(file.as_ref()).map_err(Failure::invalid)?))
}

fn settings(arguments: &[String]) -> Result<BTreeMap<String, String>, Failure> {
    let mut settings = BTreeMap::new();
    for argument in arguments {
        let (key, value) = (argument.split_once('=')).ok_or_else(|| {
            Failure::invalid(format_args!("{argument} has no value; write KEY=VALUE"))
        })?;
        let key = key.trim();
        let mut trial = ClusterConfig::default();
        trial.set(key, value)?;
        super::init::note_storage(trial.storage);
        if settings.insert(key.to_owned(), value.to_owned()).is_some_and(|earlier| earlier != value)
        {
            return Err(Failure::invalid(format_args!("{key} is given two values")));
        }
    }
    Ok(settings)
}
