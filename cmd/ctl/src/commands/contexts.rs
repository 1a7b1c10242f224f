//! `ctl context`: listing the contexts, and choosing the current one. It calls no cluster.

use hearth_proto::convert::list_to_wire;
use hearth_terminal::{Failure, warn};
use serde_json::json;

use crate::client::Globals;
use crate::client::context::{ContextName, Contexts};
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the contexts
    List,
    /// Choose the current context
    Use { name: ContextName },
}

impl Command {
    pub fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let contexts = Contexts::find()?;
        match self {
            Self::List => list(&contexts, globals),
            Self::Use { name } => {
                let context = contexts.get(name.clone());
                if !context.exists() {
                    return Err(context.not_ready());
                }
                let json =
                    json!({"changed": contexts.make_current(&name)?, "name": name.to_string()});
                globals.terminal.result(json, format_args!("The current context is {name}."));
                if let Some(other) = globals.context.as_ref().filter(|other| **other != name) {
                    warn(format_args!(
                        "HEARTH_CONTEXT or --context names {other}, which overrides the current context"
                    ));
                }
                Ok(())
            }
        }
    }
}

fn list(contexts: &Contexts, globals: &Globals) -> Result<(), Failure> {
    let current = contexts.chosen(globals.context.as_ref())?.name;
    let (mut json, mut rows) = (Vec::new(), Vec::new());
    for context in contexts.all()? {
        // One damaged context does not hide the others.
        let notes = context.notes().inspect_err(|failure| warn(failure)).unwrap_or_default();
        let (name, is_current) = (context.name.to_string(), context.name == current);
        json.push(json!({
            "name": name,
            "current": is_current,
            "cluster_id": notes.cluster_id,
            "endpoints": notes.endpoints,
            "dir": context.dir.display().to_string(),
        }));
        rows.push([
            name,
            output::yes_or_no(is_current),
            notes.cluster_id.map(|id| id.to_string()).unwrap_or_default(),
            list_to_wire(&notes.endpoints).join(","),
        ]);
    }
    let table = output::table(["NAME", "CURRENT", "CLUSTER", "ENDPOINTS"], rows);
    globals.terminal.result(json.into(), table);
    Ok(())
}
