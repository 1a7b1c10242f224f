//! Asks a curator what the documents would change, shows that, and has it done.

use futures_util::stream;
use hearth_client::Connection;
use hearth_model::{Reason, printable};
use hearth_proto::convert::pages_of;
use hearth_proto::v1::{
    ApplyDocumentsRequest, DocumentChange, DocumentFault, DocumentSet, PlanDocumentsRequest,
    PlanDocumentsResponse as Plan, ServiceEffect,
};
use hearth_terminal::{Failure, warn};
use serde_json::{Value, json};
use similar::TextDiff;

use super::counted;
use super::files::{Files, report};
use crate::client::{Session, pages};

/// Past this, a diff of two long texts is still right, and may not be the shortest.
const DIFF_DEADLINE: std::time::Duration = std::time::Duration::from_secs(1);

/// It fails with every fault that the curator has found.
pub async fn make(session: &Session, set: &DocumentSet, files: &Files) -> Result<Plan, Failure> {
    let call = async |curator: Connection| {
        let parts = parts(set).into_iter().map(|set| PlanDocumentsRequest { set: Some(set) });
        pages(curator.documents().plan_documents(stream::iter(Vec::from_iter(parts))).await?).await
    };
    let mut pages = session.call("PlanDocuments", call).await?.into_iter();
    let mut plan = pages.next().unwrap_or_default();
    for page in pages {
        plan.changes.extend(page.changes);
        plan.faults.extend(page.faults);
    }
    plan.warnings.iter().for_each(warn);
    plan.faults.sort_by_key(|fault| fault.document);
    let Some(first) = plan.faults.first() else { return Ok(plan) };
    let line = |fault: &DocumentFault| {
        let position = fault.document.and_then(|place| files.position(place as usize, &fault.key));
        let position = position.map(|position| format!("{position}: ")).unwrap_or_default();
        let hint = if fault.reason == Reason::WouldLockOut.as_str() {
            "; --force applies it anyway"
        } else {
            ""
        };
        format!("{position}{}{hint}", fault.message)
    };
    Err(report(
        first.reason.parse().unwrap_or(Reason::Failed),
        plan.faults.iter().map(line).collect(),
    ))
}

pub async fn carry_out(session: &Session, set: &DocumentSet) -> Result<(), Failure> {
    let call = async |curator: Connection| {
        let parts = parts(set).into_iter().map(|set| ApplyDocumentsRequest { set: Some(set) });
        curator.documents().apply_documents(stream::iter(Vec::from_iter(parts))).await
    };
    session.call("ApplyDocuments", call).await.map(drop).map_err(|failure| match failure.reason() {
        Reason::TimedOut => {
            failure.about("the curator may still be making the changes; see `ctl diff`")
        }
        _ => failure,
    })
}

fn parts(set: &DocumentSet) -> Vec<DocumentSet> {
    let mut first = set.clone();
    let pages = pages_of(std::mem::take(&mut first.documents)).into_iter();
    [first]
        .into_iter()
        .chain(pages.map(|documents| DocumentSet { documents, ..Default::default() }))
        .collect()
}

fn action(change: &DocumentChange) -> &'static str {
    match (change.old_text.is_empty(), change.new_text.is_empty()) {
        (true, _) => "create",
        (_, true) => "delete",
        _ => "update",
    }
}

fn unchanged(plan: &Plan, files: &Files) -> usize {
    files
        .documents()
        .len()
        .saturating_sub(plan.changes.iter().filter(|one| one.document.is_some()).count())
}

fn path(change: &DocumentChange, files: &Files) -> Option<String> {
    files.path(change.document? as usize)
}

pub fn json(plan: &Plan, files: &Files) -> Value {
    let changes = plan.changes.iter().map(|one| {
        json!({"kind": one.kind, "name": one.name, "action": action(one), "file": path(one, files)})
    });
    let services = plan.effects.iter().map(|one| {
        json!({"name": one.service, "starts": one.starts, "restarts": one.restarts, "reloads": one.reloads, "stops": one.stops})
    });
    json!({"changes": changes.collect::<Value>(), "unchanged": unchanged(plan, files), "services": services.collect::<Value>()})
}

pub fn summary(plan: &Plan, files: &Files, is_done: bool) -> String {
    let changes = plan.changes.iter().map(|one| match is_done {
        true => format!("{}d {} {}", action(one), one.kind, one.name),
        false => format!("would {} {} {}", action(one), one.kind, one.name),
    });
    let effects = plan.effects.iter().map(|one| {
        format!("{} {} {}", one.service, if is_done { "is to" } else { "would" }, effect(one))
    });
    let total = match plan.changes.len() {
        0 => format!(
            "No changes; {} as declared.",
            counted(unchanged(plan, files), "resource is", "resources are")
        ),
        count => format!(
            "{}, {} unchanged.",
            counted(count, "change", "changes"),
            unchanged(plan, files)
        ),
    };
    changes
        .chain(effects)
        .chain([total])
        .map(|line| printable(&line))
        .collect::<Vec<_>>()
        .join("\n")
}

fn effect(one: &ServiceEffect) -> String {
    let all = [
        ("start", one.starts),
        ("restart", one.restarts),
        ("reload", one.reloads),
        ("stop", one.stops),
    ];
    let words = all.into_iter().filter(|(_, count)| *count > 0);
    let words = words
        .map(|(verb, count)| format!("{verb} on {}", counted(count as usize, "node", "nodes")));
    words.collect::<Vec<_>>().join(", and ")
}

/// The cluster is the old side.
pub fn diff(change: &DocumentChange, files: &Files) -> String {
    let stored = printable(&format!("a/{}/{}", change.kind, change.name));
    let file =
        path(change, files).map(|path| printable(&format!("b/{}", path.trim_start_matches('/'))));
    let [old, new] = [Some(stored.clone()).filter(|_| !change.old_text.is_empty()), file.clone()];
    let [old, new] = [old, new].map(|side| side.unwrap_or("/dev/null".into()));
    let diff = TextDiff::configure()
        .timeout(DIFF_DEADLINE)
        .diff_lines(change.old_text.as_str(), change.new_text.as_str());
    let hunks = diff.unified_diff().header(&old, &new).to_string();
    let mut lines =
        vec![format!("diff --git {stored} {}", file.unwrap_or(stored.replacen('a', "b", 1)))];
    lines.extend(
        hunks.lines().map(|line| line.split('\t').map(printable).collect::<Vec<_>>().join("\t")),
    );
    if hunks.is_empty() {
        lines.push(
            "A variable, a file or a secret differs, and this user may not see which.".into(),
        );
    }
    lines.join("\n")
}
