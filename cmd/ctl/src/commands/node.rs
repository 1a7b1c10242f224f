use std::collections::BTreeMap;
use std::time::Duration;

use hearth_client::Connection;
use hearth_model::{LabelChange, NodeId, NodeState, Reason, Selector, printable};
use hearth_proto::v1::*;
use hearth_terminal::{Failure, Terminal, note, print};
use serde_json::{Value, json};

use super::node_view;
use crate::session::{Session, pages};
use crate::{Globals, show};

/// Keeps a watch that breaks at once, again and again, from spinning.
const WATCH_PAUSE: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the nodes
    List {
        /// Only those that match, such as zone=a,tier!=edge
        #[arg(short = 'l', long)]
        selector: Option<Selector>,

        /// Then print each change, until interrupted
        #[arg(short, long)]
        watch: bool,
    },
    /// Show all that the cluster knows of a node
    Describe {
        /// An id, a name, or a unique prefix of an id
        node: String,
    },
    /// Let new nodes in
    Approve {
        /// Ids, names, or unique prefixes of ids
        #[arg(
            value_name = "NODE",
            required_unless_present = "selector",
            conflicts_with = "selector"
        )]
        nodes: Vec<String>,

        /// Every new node that matches
        #[arg(short = 'l', long)]
        selector: Option<Selector>,
    },
    /// Set and remove a node's labels
    Label {
        /// An id, a name, or a unique prefix of an id
        node: String,

        /// K=V sets a label, and K- removes it
        #[arg(value_name = "K=V|K-", required = true)]
        changes: Vec<String>,
    },
    /// Refuse nodes' calls and unlock keys; this destroys nothing
    Suspend(Nodes),
    /// Let suspended nodes run again
    Resume(Nodes),
    /// Destroy the cluster's half of nodes' disk keys, for good
    Decommission(Nodes),
    /// Remove the records of new or decommissioned nodes
    Delete(Nodes),
}

#[derive(clap::Args)]
pub struct Nodes {
    /// Ids, names, or unique prefixes of ids
    #[arg(value_name = "NODE", required = true)]
    nodes: Vec<String>,
}

/// Makes one of the calls that take `nodes` and give `changes`.
macro_rules! change {
    ($session:expr, $method:ident, $request:ident, $nodes:expr) => {{
        let request = $request { nodes: $nodes };
        let call = async |curator: Connection| curator.nodes().$method(request.clone()).await;
        $session.call(stringify!($request).trim_end_matches("Request"), call).await?.changes
    }};
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let terminal = &globals.terminal;
        let open = Session::open(globals);
        let (changes, done) = match self {
            Self::List { selector, watch: true } => {
                return watch(&open.await?, &selector.unwrap_or_default(), terminal).await;
            }
            Self::List { selector, watch: false } => {
                let nodes = list(&open.await?, &selector.unwrap_or_default()).await?;
                terminal
                    .result(nodes.iter().map(node_view::json).collect(), node_view::table(&nodes));
                return Ok(());
            }
            Self::Describe { node } => {
                for node in get(&open.await?, vec![node]).await? {
                    terminal.result(node_view::full_json(&node), node_view::description(&node));
                }
                return Ok(());
            }
            Self::Label { node, changes } => {
                let change = LabelChange::from_arguments(&changes)?;
                return label(&open.await?, node, &change, terminal).await;
            }
            Self::Approve { selector: Some(selector), .. } if selector.is_empty() => {
                return Err(Failure::invalid(
                    "an empty selector would approve every new node; name a label",
                ));
            }
            Self::Approve { mut nodes, selector } => {
                let session = open.await?;
                if let Some(selector) = selector {
                    let matching = list(&session, &selector).await?.into_iter();
                    let new = matching.filter(|node| node.state == NodeState::New.as_str());
                    nodes = new.map(|node| node.id).collect();
                }
                (change!(session, approve_nodes, ApproveNodesRequest, nodes), "approved")
            }
            Self::Suspend(Nodes { nodes }) => {
                (change!(open.await?, suspend_nodes, SuspendNodesRequest, nodes), "suspended")
            }
            Self::Resume(Nodes { nodes }) => {
                (change!(open.await?, resume_nodes, ResumeNodesRequest, nodes), "resumed")
            }
            Self::Decommission(Nodes { nodes }) => {
                let session = open.await?;
                let (ids, names) = pin_down(&session, nodes).await?;
                terminal.confirm(format_args!(
                    "This decommissions {names}, whose data will never open again."
                ))?;
                (
                    change!(session, decommission_nodes, DecommissionNodesRequest, ids),
                    "decommissioned",
                )
            }
            Self::Delete(Nodes { nodes }) => {
                let session = open.await?;
                let (ids, names) = pin_down(&session, nodes).await?;
                terminal.confirm(format_args!(
                    "This deletes {names}, and refuses the same keys for good."
                ))?;
                (change!(session, delete_nodes, DeleteNodesRequest, ids), "deleted")
            }
        };
        report(&changes, done, terminal);
        Ok(())
    }
}

pub async fn list(session: &Session, selector: &Selector) -> Result<Vec<Node>, Failure> {
    let list = async |curator: Connection| {
        pages(
            curator.nodes().list_nodes(ListNodesRequest { selector: selector.to_string() }).await?,
        )
        .await
    };
    let pages = session.call("ListNodes", list).await?;
    let mut nodes: Vec<_> = pages.into_iter().flat_map(|page| page.nodes).collect();
    node_view::sort(&mut nodes);
    Ok(nodes)
}

async fn get(session: &Session, nodes: Vec<String>) -> Result<Vec<Node>, Failure> {
    let get = async |curator: Connection| {
        curator.nodes().get_nodes(GetNodesRequest { nodes: nodes.clone() }).await
    };
    Ok(session.call("GetNodes", get).await?.nodes)
}

/// Ids for these references, and words for them, so that what is confirmed is what is changed.
async fn pin_down(
    session: &Session,
    references: Vec<String>,
) -> Result<(Vec<String>, String), Failure> {
    let (mut ids, mut names) = (Vec::new(), Vec::new());
    for reference in references {
        match get(session, vec![reference.clone()]).await.map(|mut nodes| nodes.pop()) {
            Ok(Some(node)) => {
                names.push(format!("{} ({})", node.name, node.id));
                ids.push(node.id);
            }
            Err(failure)
                if failure.reason() != Reason::NotFound || reference.parse::<NodeId>().is_err() =>
            {
                return Err(failure);
            }
            // A whole id may be that of a node that is already deleted. The curator knows.
            _ => {
                names.push(reference.clone());
                ids.push(reference);
            }
        }
    }
    Ok((ids, names.join(", ")))
}

async fn label(
    session: &Session,
    node: String,
    change: &LabelChange,
    terminal: &Terminal,
) -> Result<(), Failure> {
    let request =
        LabelNodeRequest { node, set: change.set().clone().into(), remove: change.remove().into() };
    let label = async |curator: Connection| curator.nodes().label_node(request.clone()).await;
    let reply = session.call("LabelNode", label).await?;
    let node = reply.node.unwrap_or_default();
    let mut json = node_view::json(&node);
    json["changed"] = reply.changed.into();
    let labels = show::labels(&node.labels);
    let text = format!("{} has {}", node.name, show::or_null(&labels).unwrap_or("no labels"));
    terminal.result(json, printable(&text));
    Ok(())
}

fn report(changes: &[NodeChange], done: &str, terminal: &Terminal) {
    let json =
        changes.iter().map(|one| json!({"id": one.id, "name": one.name, "changed": one.changed}));
    let json =
        json!({"changed": changes.iter().any(|one| one.changed), "nodes": json.collect::<Value>()});
    let lines = changes.iter().map(|one| {
        let already = if one.changed { "" } else { "already " };
        printable(&format!("{} ({}) is {already}{done}", one.name, one.id))
    });
    let text = lines.collect::<Vec<_>>().join("\n");
    terminal.result(json, show::or_null(&text).unwrap_or("No new node matches."));
}

/// Prints the nodes and then their changes. After a break it prints what has changed meanwhile.
async fn watch(session: &Session, selector: &Selector, terminal: &Terminal) -> Result<(), Failure> {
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
        match refusal.reason {
            Reason::CertificateExpired => {}
            Reason::Unavailable => note(format_args!("Connecting again: {refusal}")),
            _ => return Err(refusal.into()),
        }
        tokio::time::sleep(WATCH_PAUSE).await;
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
