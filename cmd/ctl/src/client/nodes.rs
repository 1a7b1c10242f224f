//! The calls about nodes that several commands make, and the order in which nodes are listed.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use hearth_client::Connection;
use hearth_model::{Role, Selector};
use hearth_proto::v1::{Node, NodeChange, WatchNodesRequest, WatchNodesResponse};
use hearth_terminal::Failure;

use super::session::Session;

/// With their PCR values, this many nodes take less than half of gRPC's 4 MiB for a reply.
const NODES_PER_CALL: usize = 512;

pub async fn list(session: &Session, selector: &Selector) -> Result<Vec<Node>, Failure> {
    let selector = selector.to_string();
    let mut nodes = list!(session, nodes.list_nodes, ListNodesRequest { selector }, nodes)?;
    sort(&mut nodes);
    Ok(nodes)
}

pub async fn add_role(
    session: &Session,
    role: &Role,
    nodes: Vec<String>,
) -> Result<Vec<NodeChange>, Failure> {
    Ok(call!(session, nodes.add_role, AddRoleRequest { nodes, role: role.to_string() })?.changes)
}

/// The nodes that these references stand for, each once.
pub async fn get(session: &Session, references: Vec<String>) -> Result<Vec<Node>, Failure> {
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    for part in references.chunks(NODES_PER_CALL) {
        let nodes = call!(session, nodes.get_nodes, GetNodesRequest { nodes: part.into() })?.nodes;
        found.extend(nodes.into_iter().filter(|node| seen.insert(node.id.clone())));
    }
    Ok(found)
}

pub async fn get_one(session: &Session, reference: String) -> Result<Node, Failure> {
    Ok(get(session, vec![reference]).await?.pop().unwrap_or_default())
}

/// Waits for a node that is about to connect, as the curator does before it passes on a question.
pub async fn await_connection(session: &Session, id: &str) {
    // Whatever needs the node will say that it has not come.
    let _ = call!(session, inspection.get_tree, GetTreeRequest { node: id.into() });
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

/// By name, with `node-2` before `node-10`.
pub fn sort(nodes: &mut [Node]) {
    nodes.sort_by_cached_key(|node| (natural_order(&node.name), node.id.clone()));
}

/// A key that puts `node-2` before `node-10`.
pub fn natural_order(name: &str) -> (String, usize, String) {
    (name.trim_end_matches(|c: char| c.is_ascii_digit()).into(), name.len(), name.into())
}
