//! `ctl node logs`: the latest lines from the node's memory, or else from its disk.

use std::time::Duration;

use hearth_client::Connection;
use hearth_model::{Reason, printable};
use hearth_proto::convert::{time_from_wire, time_to_wire};
use hearth_proto::v1::{
    LogFilter, LogLine, LogPage, ReadLogsRequest, StoredLogFilter, StoredLogPage,
};
use hearth_terminal::{Failure, Terminal, note, warn};
use jiff::Timestamp;
use serde_json::json;

use crate::client::{Globals, Session, nodes};
use crate::commands::audit::parse_since;

/// How often a node that has gone is looked for.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// More than a node keeps. It ends the log of a node that never says that it is done.
const MAX_PAGES: usize = 1000;
/// Of each runnable.
const LINES_IN_MEMORY: u32 = 256;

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

    /// From this time on, across boots: 2030-01-31T12:00:00Z, a date (in UTC), or a duration ago, such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_since)]
    since: Option<Timestamp>,

    /// Only the boot before this one; for a daemon, the previous run of hearthd
    #[arg(long, conflicts_with_all = ["boot", "follow"])]
    previous_boot: bool,

    /// Only one boot: 0 is this one, and 2 the one before the previous
    #[arg(long, value_name = "N", conflicts_with = "follow")]
    boot: Option<u32>,

    /// Only lines that have this text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    grep: Option<String>,

    /// Then print each new line, until interrupted
    #[arg(short, long)]
    follow: bool,
}

impl Logs {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let (session, terminal) = (Session::open(globals).await?, &globals.terminal);
        let Self { node, path, level, tail, since, previous_boot, boot, grep, follow } = self;
        let (level, contains) = (level.unwrap_or_default(), grep.unwrap_or_default());
        let mut filter =
            LogFilter { path: path.clone(), level: level.clone(), after: None, tail, follow };
        let runs_ago = boot.or(previous_boot.then_some(1));
        // By its id, since a name can come to mean another node.
        let node = if follow { nodes::get_one(&session, node).await?.id } else { node };
        let needs_disk = since.is_some() || runs_ago.is_some();
        if needs_disk || !contains.is_empty() || tail > Some(LINES_IN_MEMORY) {
            let runs_ago = runs_ago.or(since.is_none().then_some(0));
            let (since, contains) = (since.map(time_to_wire), contains.clone());
            let stored = StoredLogFilter {
                path,
                level,
                since,
                runs_ago,
                contains,
                tail,
                ..Default::default()
            };
            match read_stored(&session, node.clone(), stored).await {
                // An earlier release has only its memory.
                Err(failure)
                    if !needs_disk
                        && matches!(failure.reason(), Reason::Conflict | Reason::NotAllowed) => {}
                Err(failure) => return Err(failure),
                Ok(pages) => {
                    pages.iter().for_each(|page| print(&page.lines, "", terminal));
                    if let Some(problem) =
                        pages.last().map(|page| &page.problem).filter(|text| !text.is_empty())
                    {
                        warn(format_args!(
                            "some lines are only in memory, where `ctl node logs` with no flag shows them: {problem}"
                        ));
                    }
                    if !follow {
                        return Ok(());
                    }
                    filter.after = pages.last().and_then(|page| page.end);
                }
            }
        }
        if follow {
            let id = node;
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
            return keep_reading(&session, id, filter, &contains, terminal).await;
        }
        let filter = Some(filter);
        let pages = list!(session, inspection.read_logs, ReadLogsRequest { node, filter }, page)?;
        pages.iter().for_each(|page| print_page(page, &contains, terminal));
        Ok(())
    }
}

pub async fn read_stored(
    session: &Session,
    node: String,
    mut filter: StoredLogFilter,
) -> Result<Vec<StoredLogPage>, Failure> {
    let mut pages = Vec::new();
    for _ in 0..MAX_PAGES {
        let reply = call!(
            session,
            diagnostics.read_stored_logs,
            ReadStoredLogsRequest { node: node.clone(), filter: Some(filter.clone()) }
        )?;
        let page = reply.page.unwrap_or_default();
        filter.start = page.next;
        pages.push(page);
        if filter.start.is_none() {
            break;
        }
    }
    Ok(pages)
}

/// After a break, also a reboot, it goes on where it was.
async fn keep_reading(
    session: &Session,
    id: String,
    mut filter: LogFilter,
    contains: &str,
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
                    print_page(&page, contains, terminal);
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

fn print_page(page: &LogPage, contains: &str, terminal: &Terminal) {
    if page.gap {
        note("Some lines are missing here: the node dropped them before they were read.");
    }
    print(&page.lines, contains, terminal);
}

fn print(lines: &[LogLine], contains: &str, terminal: &Terminal) {
    for line in lines.iter().filter(|line| line.message.contains(contains)) {
        let json = json!({"time": time(line), "level": line.level, "path": line.path, "message": line.message});
        terminal.item(json, text(line));
    }
}

pub fn text(line: &LogLine) -> String {
    printable(&format!(
        "{} {:5} {}: {}",
        time(line),
        line.level.to_uppercase(),
        line.path,
        line.message
    ))
}

fn time(line: &LogLine) -> String {
    format!("{:.3}", time_from_wire(line.time).unwrap_or_default())
}
