//! `ctl node list --watch`.

use std::collections::{BTreeMap, BTreeSet};

use hearth_client::Connection;
use hearth_model::Selector;
use hearth_proto::v1::{Node, WatchNodesRequest, WatchNodesResponse};
use hearth_terminal::{Failure, Terminal, print};

use super::node_view;
use crate::session::Session;
use crate::show;

/// Prints the nodes and then their changes. After a break it prints what has changed meanwhile.
pub async fn watch(
    session: &Session,
    selector: &Selector,
    terminal: &Terminal,
) -> Result<(), Failure> {
    let mut shown = None;
    follow(session, selector, |page| show_changes(page, &mut shown, terminal)).await
}

/// Hands on all the nodes as one page, and then each change. After a break it hands on all of them again.
pub async fn follow(
    session: &Session,
    selector: &Selector,
    mut take: impl FnMut(WatchNodesResponse),
) -> Result<(), Failure> {
    let open = async |curator: Connection| {
        curator.nodes().watch_nodes(WatchNodesRequest { selector: selector.to_string() }).await
    };
    let (mut known, mut has_opened) = (BTreeSet::<String>::new(), false);
    loop {
        let mut stream = session.open_stream("WatchNodes", open, &mut has_opened).await?;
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
                page.removed = known.iter().filter(|id| !all.contains_key(*id)).cloned().collect();
                page.nodes = unsynced.take().into_iter().flat_map(BTreeMap::into_values).collect();
            }
            known.extend(page.nodes.iter().map(|node| node.id.clone()));
            page.removed.iter().for_each(|id| _ = known.remove(id));
            take(page);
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
    // Each line must have every column, so these are not made to fit.
    let (table, _) =
        show::table_within(None, node_view::HEADER, changed.iter().map(node_view::row), &[]);
    table.lines().take(count + 1).skip(usize::from(!is_first)).for_each(print);
}
