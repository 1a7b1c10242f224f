//! `ctl node list --watch`.

use std::collections::BTreeMap;

use hearth_client::Connection;
use hearth_model::{Reason, Selector};
use hearth_proto::v1::{Node, WatchNodesRequest, WatchNodesResponse};
use hearth_terminal::{Failure, Terminal, print};

use super::node_view;
use crate::session::Session;

/// Prints the nodes and then their changes. After a break it prints what has changed meanwhile.
pub async fn watch(
    session: &Session,
    selector: &Selector,
    terminal: &Terminal,
) -> Result<(), Failure> {
    let open = async |curator: Connection| {
        curator.nodes().watch_nodes(WatchNodesRequest { selector: selector.to_string() }).await
    };
    let mut shown: Option<BTreeMap<String, Node>> = None;
    loop {
        let mut stream = match session.call("WatchNodes", open).await {
            // The timeout bounds the first call, and never the stream.
            Err(failure) if shown.is_some() && failure.reason() == Reason::TimedOut => continue,
            stream => stream?,
        };
        let mut unsynced = Some(BTreeMap::new());
        let refusal = loop {
            let mut page = match session.next(&mut stream).await {
                Ok(page) => page,
                Err(refusal) => break refusal,
            };
            if let Some(all) = &mut unsynced {
                all.extend(page.nodes.drain(..).map(|node| (node.id.clone(), node)));
                page.removed.iter().for_each(|id| drop(all.remove(id)));
                if !page.synced {
                    continue;
                }
                let earlier = shown.iter().flat_map(BTreeMap::keys);
                page.removed = earlier.filter(|id| !all.contains_key(*id)).cloned().collect();
                page.nodes = unsynced.take().into_iter().flat_map(BTreeMap::into_values).collect();
            }
            show_changes(page, &mut shown, terminal);
        };
        session.resume_after(refusal).await?;
    }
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
            false => node_view::row(&old) != node_view::row(node),
        })
    });
    node_view::sort(&mut changed);
    let removed: Vec<_> = page.removed.iter().filter_map(|id| shown.remove(id)).collect();
    if terminal.is_json() {
        for (nodes, is_removed) in [(&changed, false), (&removed, true)] {
            for mut json in nodes.iter().map(node_view::json) {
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
    let table = node_view::table(&changed);
    table.lines().take(count + 1).skip(usize::from(!is_first)).for_each(print);
}
