//! `ctl enroll`: making running machines into nodes, over SSH.

mod environment_file;
mod installation;
mod job;
mod machine;
mod program;
mod ssh;
mod unit;

use std::path::PathBuf;

use futures_util::StreamExt;
use hearth_model::{Address, Labels, NodeName, PodCidr, Reason, Role};
use hearth_nodefile::Host;
use hearth_terminal::{Failure, note, warn};
use job::{Enrolled, Job};
use program::Program;
use serde_json::json;
use ssh::Destination;

use super::init::NewCluster;
use super::{dev, node_view, service};
use crate::Globals;
use crate::session::Session;

/// Below sshd's usual limit of ten logins under way, which a jump host applies to all of them.
const AT_ONCE: usize = 8;

#[derive(clap::Args)]
#[command(mut_group("new_cluster", |group| group.requires("bootstrap")))]
pub struct Enroll {
    /// The machines. A user other than root needs sudo with no password
    #[arg(value_name = "[USER@]HOST", required = true)]
    hosts: Vec<Destination>,
    #[command(flatten)]
    ssh: ssh::Flags,
    /// The program to upload [default: the hearthd beside ctl, or on PATH]
    #[arg(long, value_name = "PATH")]
    hearthd: Option<PathBuf>,
    /// A role for the nodes, such as consensus
    #[arg(long)]
    role: Vec<Role>,
    /// A label for the nodes
    #[arg(long, value_name = "K=V")]
    label: Vec<String>,
    /// A range for one machine's workloads; it may overlap no other Host's
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pod_cidr: Vec<PodCidr>,
    /// One machine's name [default: its host name]
    #[arg(long)]
    name: Option<NodeName>,
    /// As for `hearthd run`
    #[arg(long, value_name = "auto|none|TCTI")]
    tpm: Option<String>,
    /// As for `hearthd run`
    #[arg(long, value_name = "ADDR")]
    listen: Option<Address>,
    /// As for `hearthd run`, for one machine
    #[arg(long, value_name = "ADDR")]
    advertise: Option<String>,
    /// Only have each machine make its key, and print its record for `ctl host apply`; this needs no cluster
    #[arg(long, conflicts_with = "bootstrap")]
    build_host: bool,
    /// Make a new cluster on the first machine, and take ownership
    #[arg(long)]
    bootstrap: bool,
    #[command(flatten, next_help_heading = "With --bootstrap")]
    cluster: NewCluster,
}

impl Enroll {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        self.check()?;
        let (labels, settings, new_cluster) =
            (Labels::from_arguments(&self.label)?, self.settings()?, self.cluster.parse()?);
        let program = Program::load(&self.hearthd.clone().map_or_else(dev::find_hearthd, Ok)?)?;
        let job = Job::new(&self, globals, labels, settings, program);
        if self.build_host {
            let (hosts, failure) = each(&self.hosts, async |host| job.build_host(host).await).await;
            let json =
                json!({"version": 1, "host": hosts.iter().map(Host::to_json).collect::<Vec<_>>()});
            let text = hosts.iter().map(Host::to_toml).collect::<Vec<_>>().join("\n");
            return conclude(globals, json, text.trim_end(), failure);
        }
        let (session, mut enrolled, others) =
            match self.hosts.split_first().filter(|_| self.bootstrap) {
                Some((first, others)) => {
                    let made = Box::pin(job.bootstrap(first, new_cluster)).await;
                    let (session, enrolled) = made.map_err(|failure| at(first, &failure))?;
                    (session, vec![enrolled], others)
                }
                None => (Session::open(globals).await?, Vec::new(), self.hosts.as_slice()),
            };
        service::warn_of_unused(&session, &self.role).await;
        let cluster = job.survey(&session).await?;
        let (rest, failure) = each(others, async |host| job.enrol(host, &cluster).await).await;
        enrolled.extend(rest);

        let describe = |Enrolled { node, changed }: &Enrolled| {
            let mut json = node_view::json(node);
            json["changed"] = (*changed).into();
            json
        };
        let json = json!({"changed": enrolled.iter().any(|one| one.changed), "nodes": enrolled.iter().map(describe).collect::<Vec<_>>()});
        let nodes: Vec<_> = enrolled.into_iter().map(|one| one.node).collect();
        let table = if nodes.is_empty() { String::new() } else { node_view::table(&nodes) };
        conclude(globals, json, &table, failure)?;
        if self.bootstrap {
            let context = session.context();
            note(format_args!(
                "\nThe cluster is yours, as context {}. Its keys are in {}.",
                context.name,
                context.dir.display()
            ));
            if context.recovery_key()?.is_some() {
                note("recovery.key there opens every node; move it somewhere offline.");
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<(), Failure> {
        let own = [
            ("--name", self.name.is_some()),
            ("--pod-cidr", !self.pod_cidr.is_empty()),
            ("--advertise", self.advertise.is_some()),
        ];
        if let Some((flag, _)) = own.iter().find(|(_, is_given)| *is_given && self.hosts.len() > 1)
        {
            return Err(Failure::invalid(format_args!(
                "no two machines can share {flag}; enrol them one by one"
            )));
        }
        if let Some((_, twice)) =
            self.hosts.iter().enumerate().find(|(index, host)| self.hosts[..*index].contains(host))
        {
            return Err(Failure::invalid(format_args!("{twice} is given twice")));
        }
        Ok(())
    }

    /// The variables to keep in `/etc/default/hearthd`.
    fn settings(&self) -> Result<Vec<(&'static str, String)>, Failure> {
        self.advertise
            .as_deref()
            .map(|text| text.parse::<Address>()?.check_dialable())
            .transpose()?;
        if self.tpm.as_ref().is_some_and(|tpm| tpm.contains(char::is_control)) {
            return Err(Failure::invalid("--tpm is auto, none or a TCTI"));
        }
        let settings = [
            ("HEARTH_NAME", self.name.as_ref().map(ToString::to_string)),
            ("HEARTH_TPM", self.tpm.clone()),
            ("HEARTH_LISTEN", self.listen.as_ref().map(ToString::to_string)),
            ("HEARTH_ADVERTISE", self.advertise.as_deref().map(|text| text.trim().into())),
        ];
        Ok(settings.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
    }
}

/// Works on several machines at once. One that fails holds up no other.
async fn each<T>(
    hosts: &[Destination],
    work: impl AsyncFn(&Destination) -> Result<T, Failure>,
) -> (Vec<T>, Option<Failure>) {
    let work = &work;
    let one = |(index, host)| async move {
        (index, Box::pin(work(host)).await.map_err(|failure| at(host, &failure)))
    };
    let mut outcomes: Vec<_> = futures_util::stream::iter(hosts.iter().enumerate())
        .map(one)
        .buffer_unordered(AT_ONCE)
        .collect()
        .await;
    outcomes.sort_by_key(|(index, _)| *index);
    let (mut done, mut failures) = (Vec::new(), Vec::new());
    for (_, outcome) in outcomes {
        match outcome {
            Ok(value) => done.push(value),
            Err(failure) => failures.push(failure),
        }
    }
    if hosts.len() == 1 || failures.is_empty() {
        return (done, failures.pop());
    }
    let lines: Vec<_> = failures.iter().map(ToString::to_string).collect();
    let message = format!(
        "{} of {} machines failed; the same command can be repeated\n{}",
        lines.len(),
        hosts.len(),
        lines.join("\n")
    );
    (done, Some(Failure::new(Reason::Failed, message)))
}

/// In JSON there is one document, so a failure takes the place of what did work.
fn conclude(
    globals: &Globals,
    json: serde_json::Value,
    text: &str,
    failure: Option<Failure>,
) -> Result<(), Failure> {
    match &failure {
        Some(_) if text.is_empty() => {}
        Some(_) if globals.terminal.is_json() => {
            warn("some machines are done; repeat the command to list them")
        }
        _ => globals.terminal.result(json, text),
    }
    failure.map_or(Ok(()), Err)
}

fn at(host: &Destination, failure: &Failure) -> Failure {
    Failure::new(failure.reason(), format!("{host}: {failure}"))
}
