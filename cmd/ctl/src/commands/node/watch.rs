//! `ctl node list --watch`: follows the curator's stream of nodes, and prints each change.

use std::collections::BTreeMap;

use hearth_model::Selector;
use hearth_proto::v1::{Node, WatchNodesResponse};
use hearth_terminal::{Failure, Terminal, print};

use crate::client::{Session, nodes};
use crate::output;

/// Prints the nodes and then their changes. After a break it prints what has changed meanwhile.
pub async fn watch(
    session: &Session,
    selector: &Selector,
    terminal: &Terminal,
) -> Result<(), Failure> {
    let mut shown = None;
    nodes::follow(session, selector, |page| show_changes(page, &mut shown, terminal)).await
}

fn show_changes(
    page: WatchNodesResponse,
    shown: &mut Option<BTreeMap<String, Node>>,
    terminal: &Terminal,
) {
    let is_first = shown.is_none();
    let shown = shown.get_or_insert_default();
    let timeless = |node: &Node| Node { last_seen: None, ..node.clone() };
    let mut changed = page.nodes;
    changed.retain(|node| {
        let old = shown.insert(node.id.clone(), node.clone());
        old.is_none_or(|old| match terminal.is_json() {
            true => timeless(&old) != timeless(node),
            false => output::node::row(&old) != output::node::row(node),
        })
    });
    nodes::sort(&mut changed);
    let removed: Vec<_> = page.removed.iter().filter_map(|id| shown.remove(id)).collect();
    if terminal.is_json() {
        for (nodes, is_removed) in [(&changed, false), (&removed, true)] {
            for mut json in nodes.iter().map(output::node::json) {
                json["removed"] = is_removed.into();
                print(json);
            }
        }
        return;
    }
    changed.extend(removed.into_iter().map(|node| Node { state: "removed".into(), ..node }));
    // The table of all nodes gives the columns their widths.
    let count = changed.len();
    changed.extend(shown.values().take(100).cloned());
    // Each line must have every column, so these are not made to fit.
    let (table, _) = output::table_within(
        None,
        output::node::HEADER,
        changed.iter().map(output::node::row),
        &[],
    );
    table.lines().take(count + 1).skip(usize::from(!is_first)).for_each(print);
}
