//! `ctl node inspect` and `ctl node tree`.

use bytesize::ByteSize;
use hearth_model::{InspectionTopic, printable};
use hearth_proto::v1::Runnable;
use hearth_terminal::{Failure, Terminal};
use serde_json::{Map, Value, json};

use crate::client::Session;
use crate::output;

type Row = Map<String, Value>;

/// As text for `metrics`, and else as JSON.
pub async fn ask(
    session: &Session,
    node: String,
    topic: InspectionTopic,
) -> Result<String, Failure> {
    Ok(call!(
        session,
        diagnostics.inspect_node,
        InspectNodeRequest { node, topic: topic.to_string() }
    )?
    .text)
}

pub fn parse(text: &str) -> Result<Value, Failure> {
    serde_json::from_str(text).map_err(|_| Failure::failed("the node's answer is not JSON"))
}

pub async fn show(
    session: &Session,
    node: String,
    topic: InspectionTopic,
    terminal: &Terminal,
) -> Result<(), Failure> {
    let text = ask(session, node, topic).await?;
    if topic == InspectionTopic::Metrics {
        terminal.result(
            json!({"text": text}),
            text.lines().map(printable).collect::<Vec<_>>().join("\n"),
        );
        return Ok(());
    }
    let json = parse(&text)?;
    let tables = json.as_object().into_iter().flatten().filter_map(|(name, rows)| {
        let rows: Vec<_> = rows.as_array()?.iter().filter_map(Value::as_object).collect();
        Some(match name.as_str() {
            "machine" | "system" => output::fields(
                rows.first()?
                    .iter()
                    .map(|(key, value)| (heading(key).to_lowercase(), cell(key, value))),
            ),
            _ => table(&rows)?,
        })
    });
    let text = tables.collect::<Vec<_>>().join("\n\n");
    terminal.result(json, text);
    Ok(())
}

/// `None` if there is no row.
fn table(rows: &[&Row]) -> Option<String> {
    /// More than any of a node's tables has.
    const MAX_COLUMNS: usize = 16;
    let keys: Vec<_> = rows.first()?.keys().take(MAX_COLUMNS).collect();
    let cells = rows.iter().map(|row| {
        keys.iter().map(|key| cell(key, row.get(*key).unwrap_or(&Value::Null))).collect()
    });
    Some(output::table_of_any_width(
        [keys.iter().map(|key| heading(key)).collect()].into_iter().chain(cells),
    ))
}

fn heading(key: &str) -> String {
    let key = if key == "bytes" { "size" } else { key.trim_end_matches("_bytes") };
    key.replace('_', " ").to_uppercase()
}

fn cell(key: &str, value: &Value) -> String {
    match (value, value.as_u64()) {
        (_, Some(bytes)) if key.ends_with("bytes") => ByteSize(bytes).to_string(),
        (Value::String(text), _) => text.clone(),
        (Value::Bool(flag), _) => output::yes_or_no(*flag),
        (Value::Null, _) => String::new(),
        (other, _) => other.to_string(),
    }
}

pub async fn runnables(session: &Session, node: String) -> Result<Vec<Runnable>, Failure> {
    let mut all = call!(session, inspection.get_tree, GetTreeRequest { node })?
        .tree
        .unwrap_or_default()
        .runnables;
    // As plain text, `web-2` would come between `web` and its children.
    all.sort_by(|one, other| one.path.split('.').cmp(other.path.split('.')));
    Ok(all)
}

pub fn tree_json(all: &[Runnable]) -> Value {
    let one = |one: &Runnable| json!({"path": one.path, "state": one.state, "restarts": one.restarts, "last_error": output::or_null(&one.last_error)});
    all.iter().map(one).collect()
}

pub async fn tree(session: &Session, node: String, terminal: &Terminal) -> Result<(), Failure> {
    let all = runnables(session, node).await?;
    let rows = all.iter().enumerate().map(|(index, one)| {
        [
            branch(&one.path, &all[index + 1..]),
            one.state.clone(),
            one.restarts.to_string(),
            one.last_error.clone(),
        ]
    });
    terminal.result(
        tree_json(&all),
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
