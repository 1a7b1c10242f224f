//! `ctl node logs` and `ctl node tree`.

use std::time::Duration;

use hearth_client::Connection;
use hearth_model::{Reason, printable};
use hearth_proto::convert::time_from_wire;
use hearth_proto::v1::{LogFilter, LogPage, ReadLogsRequest, Runnable};
use hearth_terminal::{Failure, Terminal, note};
use serde_json::json;

use crate::client::{Globals, Session, nodes};
use crate::output;

/// How often a node that has gone is looked for.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Logs {
    /// An id, a name, or a unique prefix of an id
    node: String,

    /// Only this runnable and those below it, as `ctl node tree` shows them
    #[arg(long, default_value = "root")]
    path: String,

    /// Only lines of this level or a more severe level
    #[arg(long, value_name = "L", ignore_case = true)]
    #[arg(value_parser = ["error", "warn", "info", "debug", "trace"])]
    level: Option<String>,

    /// Only the last N of the lines that are already there
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<u32>,

    /// Then print each new line, until interrupted
    #[arg(short, long)]
    follow: bool,
}

impl Logs {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let (session, terminal) = (Session::open(globals).await?, &globals.terminal);
        let Self { node, path, level, tail, follow } = self;
        let filter =
            LogFilter { path, level: level.unwrap_or_default(), after: None, tail, follow };
        if follow {
            // By its id, since a name can come to mean another node.
            let id = nodes::get_one(&session, node).await?.id;
            if let Ok(reply) =
                call!(session, inspection.get_tree, GetTreeRequest { node: id.clone() })
                && reply
                    .tree
                    .iter()
                    .flat_map(|tree| &tree.runnables)
                    .all(|one| one.path != filter.path)
            {
                note(format_args!(
                    "There is no runnable {} yet; see `ctl node tree`.",
                    filter.path
                ));
            }
            return keep_reading(&session, id, filter, terminal).await;
        }
        let filter = Some(filter);
        let pages = list!(session, inspection.read_logs, ReadLogsRequest { node, filter }, page)?;
        pages.iter().for_each(|page| print(page, terminal));
        Ok(())
    }
}

/// After a break, also a reboot, it goes on where it was.
async fn keep_reading(
    session: &Session,
    id: String,
    mut filter: LogFilter,
    terminal: &Terminal,
) -> Result<(), Failure> {
    let (mut has_opened, mut is_away) = (false, false);
    loop {
        let request = ReadLogsRequest { node: id.clone(), filter: Some(filter.clone()) };
        let open =
            async |curator: Connection| curator.inspection().read_logs(request.clone()).await;
        let mut stream = session.open_stream("ReadLogs", open, &mut has_opened).await?;
        let refusal = loop {
            match session.next(&mut stream).await {
                Ok(reply) => {
                    let page = reply.page.unwrap_or_default();
                    print(&page, terminal);
                    (filter.after, is_away) = (page.end, false);
                }
                Err(refusal) => break refusal,
            }
        };
        if !matches!(refusal.reason, Reason::Conflict | Reason::Unavailable) {
            session.resume_after(refusal).await?;
            continue;
        }
        if !std::mem::replace(&mut is_away, true) {
            note(format_args!("Waiting: {refusal}"));
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    }
}

fn print(page: &LogPage, terminal: &Terminal) {
    if page.gap {
        note("Some lines are missing here: the node dropped them before they were read.");
    }
    for line in &page.lines {
        let time = format!("{:.3}", time_from_wire(line.time).unwrap_or_default());
        let text =
            format!("{time} {:5} {}: {}", line.level.to_uppercase(), line.path, line.message);
        let json =
            json!({"time": time, "level": line.level, "path": line.path, "message": line.message});
        terminal.item(json, printable(&text));
    }
}

pub async fn tree(session: &Session, node: String, terminal: &Terminal) -> Result<(), Failure> {
    let mut all = call!(session, inspection.get_tree, GetTreeRequest { node })?
        .tree
        .unwrap_or_default()
        .runnables;
    // As plain text, `web-2` would come between `web` and its children.
    all.sort_by(|one, other| one.path.split('.').cmp(other.path.split('.')));
    let json = all.iter().map(|one| {
        json!({"path": one.path, "state": one.state, "restarts": one.restarts, "last_error": output::or_null(&one.last_error)})
    });
    let rows = all.iter().enumerate().map(|(index, one)| {
        [
            branch(&one.path, &all[index + 1..]),
            one.state.clone(),
            one.restarts.to_string(),
            one.last_error.clone(),
        ]
    });
    terminal.result(
        json.collect(),
        output::table(["RUNNABLE", "STATE", "RESTARTS", "LAST ERROR"], rows),
    );
    Ok(())
}

/// A runnable's name, with the lines that lead to it.
fn branch(path: &str, later: &[Runnable]) -> String {
    let names: Vec<_> = path.split('.').collect();
    let line = |depth: usize| {
        let is_sibling = |other: &Runnable| {
            let theirs: Vec<_> = other.path.split('.').collect();
            theirs.starts_with(&names[..depth])
                && theirs.get(depth).is_some_and(|name| *name != names[depth])
        };
        match (depth + 1 == names.len(), later.iter().any(is_sibling)) {
            (true, true) => "├─",
            (true, false) => "└─",
            (false, true) => "│ ",
            (false, false) => "  ",
        }
    };
    (1..names.len()).map(line).chain(names.last().copied()).collect()
}
