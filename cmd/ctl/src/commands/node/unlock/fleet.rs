//! `ctl node unlock -l`: finding the nodes that one change has locked.

use std::collections::BTreeMap;

use hearth_model::{Health, Reason, Selector, printable, short_list};
use hearth_proto::v1::Node;
use hearth_terminal::Failure;

use crate::client::{Globals, Session, nodes};

const NODES_NAMED: usize = 5;
const CHANGES_NAMED: usize = 20;

/// The nodes' ids, and the id of the change that the owner has agreed to. One tampered machine must not slip through
/// with a fleet that an update has locked.
pub async fn choose(
    session: &Session,
    selector: &Selector,
    wanted: Option<String>,
    globals: &Globals,
) -> Result<(Vec<String>, String), Failure> {
    let mut groups = BTreeMap::<_, Vec<Node>>::new();
    for node in nodes::list(session, selector).await? {
        if let Some(tpm) =
            node.tpm.as_ref().filter(|_| node.health == Health::Locked.as_str() && !node.suspended)
        {
            groups.entry(tpm.change_id.clone()).or_default().push(node);
        }
    }
    if wanted.is_none() && groups.contains_key("") {
        let message =
            "a curator of an earlier release cannot compare the nodes' changes; name each node";
        return Err(Failure::new(Reason::Conflict, message));
    }
    let is_unknown = wanted.as_ref().is_some_and(|id| id.is_empty() || !groups.contains_key(id))
        && !groups.is_empty();
    groups.retain(|id, _| is_unknown || wanted.as_ref().is_none_or(|wanted| wanted == id));
    if groups.len() > 1 || is_unknown {
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, nodes)| std::cmp::Reverse(nodes.len()));
        let line = |(id, nodes): &(String, Vec<Node>)| {
            format!("\n  --change {}  {}", printable(id), describe(nodes))
        };
        let lines: String = groups.iter().take(CHANGES_NAMED).map(line).collect();
        let (reason, why) = match is_unknown {
            true => (Reason::NotFound, "that change has locked no node that matches".into()),
            false => (
                Reason::Ambiguous,
                format!("{} different changes have locked these nodes", groups.len()),
            ),
        };
        return Err(Failure::new(
            reason,
            format!("{why}, so none is unlocked. Choose one:{lines}"),
        ));
    }
    let Some((id, nodes)) = groups.pop_first() else { return Ok(Default::default()) };
    if globals.terminal.is_attended() {
        globals.terminal.ask(format_args!(
            "One change has locked {}. This gives their secrets to whatever systems the machines have booted.",
            describe(&nodes)
        ))?;
    }
    Ok((nodes.into_iter().map(|node| node.id).collect(), id))
}

fn describe(nodes: &[Node]) -> String {
    let tpm = nodes.first().and_then(|node| node.tpm.clone()).unwrap_or_default();
    let moved: Vec<_> =
        tpm.moved_pcrs.iter().filter_map(|index| u8::try_from(*index).ok()).collect();
    let names = short_list(nodes.iter().map(|node| &node.name), NODES_NAMED);
    printable(&format!("{names} ({})", super::describe(&moved, &tpm.changes)))
}
