//! Answers a curator's questions about this node: its log, its tree, its time, its machine, and Kubernetes' data.
//!
//! [`stored`] keeps the log on disk, [`sender`] sends it out, and [`kernel`] adds the kernel's lines.

pub(super) mod kernel;
mod queue;
pub(super) mod sender;
pub(super) mod stored;
mod wear;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use hearth_model::InspectionTopic;
use hearth_nodefile::Network;
use hearth_proto::convert::{duration_from_wire, list_to_wire, time_to_wire};
use hearth_proto::v1::{self, Answer, LogFilter, LogPage, LogPosition, Question, answer, question};
use hearth_supervisor::{Context, Latest, LogLine, Tree};
use jiff::Timestamp;
pub(crate) use queue::LineQueue;
pub(crate) use stored::StoredLog;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::Level;

use super::kubernetes::Kubernetes;
use crate::os::{Platform, inspect};
use crate::session;
use crate::state::Storage;
use crate::tpm::TpmSource;

/// A page is then at most half a megabyte.
const LINES_PER_PAGE: usize = 128;
/// How long a follower's question waits for a line.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// For a service that has only just been applied.
const START_WAIT: Duration = Duration::from_secs(5);
/// Lets a burst of lines go as one page.
const GATHER: Duration = Duration::from_millis(20);
/// Questions past this many go unanswered. A curator has fewer open, but some of these may be abandoned.
const MAX_ANSWERS: usize = 256;
const MAX_INSPECTION_BYTES: usize = 3 << 20;

#[derive(Clone)]
pub(super) struct Logs {
    /// Published here, for the session to send to.
    pub questions: Latest<mpsc::Sender<session::Question>>,
    pub tree: Tree,
    pub instance: u64,
    pub kubernetes: Kubernetes,
    pub platform: Option<Platform>,
    /// A simulated node has none.
    pub machine: Option<Arc<Machine>>,
}

/// It blocks.
pub(crate) type ReadMetrics = Arc<dyn Fn() -> anyhow::Result<String> + Send + Sync>;

pub(super) struct Machine {
    pub log: Arc<StoredLog>,
    pub storage: Storage,
    pub tpm: TpmSource,
    pub metrics: ReadMetrics,
}

pub(super) async fn run(logs: Logs, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let ((sender, mut questions), mut answering) = (mpsc::channel(MAX_ANSWERS), JoinSet::new());
    let _published = logs.questions.publish(sender);
    loop {
        tokio::select! {
            Some((question, outbox)) = questions.recv() => if answering.len() < MAX_ANSWERS {
                let answer = Box::pin(answer(logs.clone(), *question));
                answering.spawn(async move {
                    tokio::select! {
                        answer = answer => drop(outbox.send(answer.into()).await),
                        () = outbox.closed() => {}
                    }
                });
            },
            Some(_) = answering.join_next() => {}
            else => return Ok(()),
        }
    }
}

async fn answer(
    Logs { tree, instance, kubernetes, platform, machine, .. }: Logs,
    question: Question,
) -> Answer {
    let mut answer = Answer { id: question.id, ..Default::default() };
    match (question.topic, question.kubernetes) {
        (Some(question::Topic::Logs(filter)), _) => {
            answer.content = Some(logs(&tree, instance, filter).await)
        }
        (Some(question::Topic::Tree(_)), _) => {
            answer.content = Some(answer::Content::Tree(runnables(&tree)))
        }
        (None, Some(cursor)) => match kubernetes.read_page(cursor).await {
            Ok(page) => answer.kubernetes = Some(page),
            Err(error) => {
                answer.content =
                    Some(answer::Content::Failure(format!("cannot read it: {error:#}")))
            }
        },
        (None, None) => {}
    }
    if let Some((step, platform)) = question.network.zip(platform) {
        match network(&platform, step).await {
            Ok(state) => answer.network = Some(state),
            Err(error) => answer.content = Some(answer::Content::Failure(format!("{error:#}"))),
        }
    }
    if let Some((filter, machine)) = question.stored_logs.zip(machine.as_ref()) {
        match machine.log.read(&machine.storage, filter).await {
            Ok((page, sequence)) => {
                answer.stored_logs = Some(v1::StoredLogPage {
                    end: Some(LogPosition { instance, sequence }),
                    ..page
                })
            }
            Err(error) => answer.content = Some(answer::Content::Failure(format!("{error:#}"))),
        }
    }
    if let Some((topic, machine)) = question.inspect.parse().ok().zip(machine) {
        match Box::pin(machine.inspect(topic)).await {
            Ok(text) => answer.inspection = Some(text),
            Err(error) => {
                answer.content = Some(answer::Content::Failure(format!("cannot answer: {error:#}")))
            }
        }
    }
    Answer { time: Some(time_to_wire(Timestamp::now())), ..answer }
}

impl Machine {
    async fn inspect(&self, topic: InspectionTopic) -> anyhow::Result<String> {
        let metrics = self.metrics.clone();
        let text = match topic {
            InspectionTopic::Disks => {
                inspect::disks(self.storage.disk().layout().data()).await?.to_string()
            }
            InspectionTopic::Network => inspect::network().await?.to_string(),
            InspectionTopic::Processes => inspect::processes().await?.to_string(),
            InspectionTopic::Hardware => inspect::machine(&self.tpm).await?.to_string(),
            InspectionTopic::KernelLog => inspect::kernel_lines().await?.to_string(),
            _ => tokio::task::spawn_blocking(move || metrics()).await??,
        };
        // A message past gRPC's limit would end the session.
        anyhow::ensure!(text.len() <= MAX_INSPECTION_BYTES, "the answer is too large");
        Ok(text)
    }
}

async fn network(platform: &Platform, step: v1::NetworkStep) -> anyhow::Result<v1::NetworkState> {
    let mut state = v1::NetworkState::default();
    if !step.settings.is_empty() {
        let settings =
            Network::parse(step.settings.as_bytes()).context("cannot read the settings")?;
        state.is_trying =
            platform.try_network(step.trial, settings, duration_from_wire(step.limit)?).await?;
    } else if step.trial != 0 {
        state.pending = platform.confirm_network(step.trial).await?.unwrap_or_default();
    }
    let (settings, addresses) = platform.network();
    Ok(v1::NetworkState {
        settings: settings.to_redacted_toml(),
        addresses: list_to_wire(addresses),
        ..state
    })
}

fn runnables(tree: &Tree) -> v1::Tree {
    let runnables = tree.snapshot().into_iter().map(|one| v1::Runnable {
        state: one.state.as_str().into(),
        restarts: one.restarts,
        last_error: hearth_model::one_line(&one.last_error.unwrap_or_default()),
        path: one.path,
    });
    v1::Tree { runnables: runnables.collect() }
}

async fn logs(tree: &Tree, instance: u64, filter: LogFilter) -> answer::Content {
    let path = if filter.path.is_empty() { "root" } else { &filter.path };
    // One that is being followed may be yet to start, or between two runs.
    if !filter.follow && path.starts_with("root.roles.services.") {
        let _ = tokio::time::timeout(
            START_WAIT,
            tree.wait_for(|all| all.iter().any(|one| one.path == path)),
        )
        .await;
    }
    if !filter.follow && !tree.has(path) {
        return answer::Content::Failure(format!("has no runnable {path}; see `ctl node tree`"));
    }
    let least = filter.level.parse().unwrap_or(Level::TRACE);
    let resumed = filter.after.filter(|position| position.instance == instance);
    let mut start = resumed.map_or(0, |position| position.sequence);
    let deadline = Instant::now() + LONGEST_SILENCE;
    loop {
        let excerpt = tree.logs_from(path, start);
        let (gap, mut lines) = (excerpt.has_gap && filter.after.is_some(), excerpt.lines);
        lines.retain(|line| line.level <= least);
        if let Some(tail) = filter.tail.filter(|_| filter.after.is_none()) {
            lines.drain(..lines.len().saturating_sub(tail as usize));
        }
        start = excerpt.next;
        let may_wait = filter.follow && filter.after.is_some() && lines.is_empty() && !gap;
        if may_wait
            && Instant::now() < deadline
            && timeout_at(deadline, tree.logged(start)).await.is_ok()
        {
            sleep(GATHER).await;
            continue;
        }
        let rest = lines.get(LINES_PER_PAGE).map(|line| line.sequence);
        return answer::Content::Logs(LogPage {
            lines: lines.into_iter().take(LINES_PER_PAGE).map(to_wire).collect(),
            end: Some(LogPosition { instance, sequence: rest.unwrap_or(start) }),
            latest: start,
            gap,
        });
    }
}

fn to_wire(line: LogLine) -> v1::LogLine {
    v1::LogLine {
        time: Timestamp::try_from(line.time).ok().map(time_to_wire),
        level: line.level.as_str().to_lowercase(),
        path: line.path,
        message: line.message,
        sequence: line.sequence,
    }
}

#[cfg(test)]
mod tests {
    use hearth_supervisor::{Supervisor, runnable};

    use super::*;
    use crate::session::testing::run_worker;

    #[tokio::test]
    async fn a_question_gets_its_own_answer() {
        let logs = Logs {
            platform: None,
            machine: None,
            questions: Latest::default(),
            tree: Supervisor::new().tree(),
            instance: 1,
            kubernetes: Default::default(),
        };
        run_worker(runnable(&logs, run), async |_| {
            let (outbox, mut answers) = mpsc::channel(1);
            let filter = LogFilter { path: "root.absent".into(), ..Default::default() };
            let question = Question {
                id: 9,
                topic: Some(question::Topic::Logs(filter)),
                ..Default::default()
            };
            logs.questions.wait().await.send((question.into(), outbox)).await.unwrap();
            let Answer { id, content, .. } = *answers.recv().await.unwrap();
            let Some(answer::Content::Failure(words)) = content else { panic!("{content:?}") };
            assert!(id == 9 && words.contains("has no runnable root.absent"));
        })
        .await;
    }
}
