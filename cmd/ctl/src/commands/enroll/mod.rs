//! `ctl enroll`: making running machines into nodes, over SSH.

mod environment_file;
mod flags;
mod installation;
mod job;
mod machine;
mod program;
mod ssh;
mod unit;

pub use flags::Enroll;
use futures_util::StreamExt;
use hearth_model::{Labels, Reason};
use hearth_nodefile::Host;
use hearth_terminal::{Failure, note, warn};
use job::{Enrolled, Job};
use program::Program;
use serde_json::json;
use ssh::Destination;

use super::programs::find_hearthd;
use crate::client::{Globals, Session, services};
use crate::output;

/// Below sshd's usual limit of ten logins under way, which a jump host applies to all of them.
const AT_ONCE: usize = 8;

impl Enroll {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        self.check()?;
        let (labels, settings, new_cluster) =
            (Labels::from_arguments(&self.label)?, self.settings()?, self.cluster.parse()?);
        let program = Program::load(&self.hearthd.clone().map_or_else(find_hearthd, Ok)?)?;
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
                    let (session, enrolled) = made.map_err(|failure| failure.about(first))?;
                    (session, vec![enrolled], others)
                }
                None => (Session::open(globals).await?, Vec::new(), self.hosts.as_slice()),
            };
        services::warn_of_unused_roles(&session, &self.role).await;
        let cluster = job.survey(&session).await?;
        let (rest, failure) = each(others, async |host| job.enrol(host, &cluster).await).await;
        enrolled.extend(rest);

        let describe = |Enrolled { node, changed }: &Enrolled| {
            let mut json = output::node::json(node);
            json["changed"] = (*changed).into();
            json
        };
        let json = json!({"changed": enrolled.iter().any(|one| one.changed), "nodes": enrolled.iter().map(describe).collect::<Vec<_>>()});
        let nodes: Vec<_> = enrolled.into_iter().map(|one| one.node).collect();
        let table = if nodes.is_empty() { String::new() } else { output::node::table(&nodes) };
        conclude(globals, json, &table, failure)?;
        if self.bootstrap {
            let context = session.context();
            note(format_args!(
                "\nThe cluster is yours, as context {}. Its keys are in {}.",
                context.name,
                context.dir.display()
            ));
            if context.recovery_key()?.is_some() {
                note(
                    "recovery.key in that folder opens every node. Move the file to offline storage.",
                );
            }
        }
        Ok(())
    }
}

/// Works on several machines at once. One that fails holds up no other.
async fn each<T>(
    hosts: &[Destination],
    work: impl AsyncFn(&Destination) -> Result<T, Failure>,
) -> (Vec<T>, Option<Failure>) {
    let work = &work;
    let one = |(index, host)| async move {
        (index, Box::pin(work(host)).await.map_err(|failure| failure.about(host)))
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
            warn("some machines are done; repeat the command to list those machines")
        }
        _ => globals.terminal.result(json, text),
    }
    failure.map_or(Ok(()), Err)
}
