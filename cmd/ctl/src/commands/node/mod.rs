//! `ctl node`. The commands that are one call are here, and each longer one has a module.

pub(super) mod inspect;
pub(super) mod logs;
mod network;
mod power;
mod recover;
mod reseal;
mod selection;
mod unlock;
mod watch;

use std::collections::HashSet;

use hearth_model::{
    InspectionTopic, LabelChange, NodeId, NodeState, Power, Reason, Role, Selector, printable,
};
use hearth_proto::v1::{Node, NodeChange};
use hearth_terminal::{Failure, Terminal, note, warn};
use selection::{Nodes, Selection};

use crate::client::nodes::{add_role, get, list};
use crate::client::{Globals, Session, kubernetes, services};
use crate::output;
use crate::output::node::{describe_changes, show_changes};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the nodes
    List {
        /// Only the nodes that match, such as zone=a,tier!=edge
        #[arg(short = 'l', long)]
        selector: Option<Selector>,

        /// Then print each change, until interrupted
        #[arg(short, long)]
        watch: bool,
    },
    /// Show everything that the cluster knows about a node
    Describe {
        /// An id, a name, or a unique prefix of an id
        node: String,
    },
    /// Print a node's log
    Logs(logs::Logs),
    /// Look at a node's disks, network, processes, hardware or kernel log; this changes nothing
    Inspect {
        /// An id, a name, or a unique prefix of an id
        node: String,

        /// disks, network, processes, hardware, kernel-log or metrics
        topic: InspectionTopic,
    },
    /// Draw a node's supervision tree
    Tree {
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
    /// Set and remove labels
    Label {
        /// An id, a name, or a unique prefix of an id; with -l, leave it out
        node: String,

        /// K=V sets a label, and K- removes it
        #[arg(value_name = "K=V|K-", required_unless_present = "selector")]
        changes: Vec<String>,

        /// Every node that matches
        #[arg(short = 'l', long)]
        selector: Option<Selector>,
    },
    /// Give and take roles; `consensus` makes a node a member of the control plane
    #[command(subcommand)]
    Role(RoleCommand),
    /// Refuse nodes' calls and unlock keys; this destroys nothing
    Suspend(Nodes),
    /// Let suspended nodes run again
    Resume(Nodes),
    /// Restart a node whose operating system is Hearth
    Reboot {
        /// An id, a name, or a unique prefix of an id
        node: String,
    },
    /// Switch off a node whose operating system is Hearth
    Poweroff {
        /// An id, a name, or a unique prefix of an id
        node: String,
    },
    /// Show or change the network of a node whose operating system is Hearth
    Network(network::Network),
    /// Let nodes come up once under changed PCRs, before a firmware update
    Reseal(reseal::Reseal),
    /// Unlock nodes whose PCRs have changed, with the recovery key
    Unlock(unlock::Unlock),
    /// Recover an image with the recovery key: after a new TPM, as the sole member, or from a backup
    Recover(recover::Recover),
    /// Wipe an image's node with the recovery key, so that the machine can enrol again
    Reset(recover::Reset),
    /// Forget nodes' TPMs after a replacement; the cluster records the next TPM that each node proves
    ForgetTpm(Nodes),
    /// Permanently destroy the cluster's half of nodes' disk keys
    Decommission {
        #[command(flatten)]
        nodes: Nodes,

        /// Cut Kubernetes' nodes off at once, and do not first move their pods away
        #[arg(long)]
        no_drain: bool,
    },
    /// Remove the records of new or decommissioned nodes
    Delete(Nodes),
}

#[derive(clap::Subcommand)]
pub enum RoleCommand {
    /// Give nodes a role
    Add(RoleChange),
    /// Take a role from nodes
    Remove(RoleChange),
}

#[derive(clap::Args)]
pub struct RoleChange {
    role: Role,

    #[command(flatten)]
    nodes: Nodes,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let terminal = &globals.terminal;
        let open = Session::open(globals);
        let (changes, done) = match self {
            Self::List { selector, watch: true } => {
                return watch::watch(&open.await?, &selector.unwrap_or_default(), terminal).await;
            }
            Self::List { selector, watch: false } => {
                let nodes = list(&open.await?, &selector.unwrap_or_default()).await?;
                hearth_terminal::print(match terminal.is_json() {
                    true => output::json_array(nodes.iter().map(output::node::json)),
                    false => output::node::table(&nodes),
                });
                return Ok(());
            }
            Self::Describe { node } => {
                for node in get(&open.await?, vec![node]).await? {
                    terminal
                        .result(output::node::full_json(&node), output::node::description(&node));
                }
                return Ok(());
            }
            Self::Logs(logs) => return logs.execute(globals).await,
            Self::Tree { node } => return inspect::tree(&open.await?, node, terminal).await,
            Self::Inspect { node, topic } => {
                return inspect::show(&open.await?, node, topic, terminal).await;
            }
            Self::Label { node: first, changes, selector: selector @ Some(_) } => {
                let change = LabelChange::from_arguments(&[vec![first], changes].concat())?;
                return label_all(
                    &open.await?,
                    Nodes { nodes: Vec::new(), selector },
                    &change,
                    terminal,
                )
                .await;
            }
            Self::Label { node, changes, selector: None } => {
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
                // Read first, so that what is shown is what was approved.
                let shown = get(&session, nodes).await?;
                let nodes = shown.iter().map(|node| node.id.clone()).collect();
                let changes =
                    call!(session, nodes.approve_nodes, ApproveNodesRequest { nodes })?.changes;
                report_approval(&changes, &shown, terminal);
                return Ok(());
            }
            Self::Role(RoleCommand::Add(RoleChange { role, nodes })) => {
                let session = open.await?;
                let Selection { references, claims } = nodes.select(&session).await?;
                match claims {
                    Some(claims)
                        if [Role::consensus(), Role::kubernetes_controller()].contains(&role) =>
                    {
                        terminal.ask(format_args!(
                            "The role {role} holds keys of the cluster, and {claims}."
                        ))?;
                    }
                    claims => claims.into_iter().for_each(warn),
                }
                let changes = add_role(&session, &role, references).await?;
                report_role(&changes, &role, true, terminal);
                services::warn_of_unused_roles(&session, [&role]).await;
                return Ok(());
            }
            Self::Role(RoleCommand::Remove(RoleChange { role, nodes })) => {
                let session = open.await?;
                let nodes = nodes.references(&session).await?;
                let changes = call!(
                    session,
                    nodes.remove_role,
                    RemoveRoleRequest { nodes, role: role.to_string() }
                )?
                .changes;
                report_role(&changes, &role, false, terminal);
                return Ok(());
            }
            Self::Reboot { node } => return power::order(Power::Reboot, node, globals).await,
            Self::Poweroff { node } => return power::order(Power::Off, node, globals).await,
            Self::Network(network) => return network.execute(globals).await,
            Self::Reseal(reseal) => return reseal.execute(globals).await,
            Self::Unlock(unlock) => return Box::pin(unlock.execute(globals)).await,
            Self::Recover(recover) => return Box::pin(recover.execute(globals)).await,
            Self::Reset(reset) => return Box::pin(reset.execute(globals)).await,
            Self::ForgetTpm(nodes) => {
                let session = open.await?;
                let (nodes, names) = resolve(&session, nodes.references(&session).await?).await?;
                terminal.confirm(format_args!(
                    "This forgets the TPM of {names}. The cluster will record the next TPM that comes with the same node keys."
                ))?;
                let changes =
                    call!(session, attestation.forget_tpm, ForgetTpmRequest { nodes })?.changes;
                show_changes(&changes, terminal, |changed| {
                    format!("{} no TPM on record", if changed { "now has" } else { "has" })
                });
                return Ok(());
            }
            Self::Suspend(nodes) => {
                let session = open.await?;
                let nodes = nodes.references(&session).await?;
                (
                    call!(session, nodes.suspend_nodes, SuspendNodesRequest { nodes })?.changes,
                    "suspended",
                )
            }
            Self::Resume(nodes) => {
                let session = open.await?;
                let nodes = nodes.references(&session).await?;
                (
                    call!(session, nodes.resume_nodes, ResumeNodesRequest { nodes })?.changes,
                    "resumed",
                )
            }
            Self::Decommission { nodes, no_drain } => {
                let session = open.await?;
                let (ids, names) = resolve(&session, nodes.references(&session).await?).await?;
                let state = kubernetes::get_if_any(&session).await?;
                let more = if state.has_all_data_on(&ids) {
                    " No other node has Kubernetes' data."
                } else {
                    ""
                };
                terminal.confirm(format_args!(
                    "This decommissions {names}, whose data will never open again.{more}"
                ))?;
                if !no_drain {
                    kubernetes::withdraw(&session, &state, &ids).await?;
                }
                let is_out = |node: &Node| node.state == NodeState::Decommissioned.as_str();
                let before = get(&session, ids.clone()).await?.into_iter();
                let were_out: HashSet<_> = before.filter(is_out).map(|node| node.id).collect();
                let mut changes = call!(
                    session,
                    nodes.decommission_nodes,
                    DecommissionNodesRequest { nodes: ids }
                )?
                .changes;
                // The call is repeated while a member leaves, and only its first try made the change.
                for change in &mut changes {
                    change.changed = !were_out.contains(&change.id);
                }
                (changes, "decommissioned")
            }
            Self::Delete(nodes) => {
                let session = open.await?;
                let selection = nodes.select_if(&session, NodeState::is_deletable).await?;
                let (ids, names) = resolve(&session, selection.references).await?;
                terminal.confirm(format_args!(
                    "This deletes {names}, and refuses the same keys permanently."
                ))?;
                (
                    call!(session, nodes.delete_nodes, DeleteNodesRequest { nodes: ids })?.changes,
                    "deleted",
                )
            }
        };
        report(&changes, done, terminal);
        Ok(())
    }
}

/// Ids for these references, and words for them, so that what is confirmed is what is changed.
async fn resolve(
    session: &Session,
    references: Vec<String>,
) -> Result<(Vec<String>, String), Failure> {
    let describe = |node: Node| (format!("{} ({})", node.name, node.id), node.id);
    let mut found = Vec::new();
    match get(session, references.clone()).await {
        Ok(nodes) => found.extend(nodes.into_iter().map(describe)),
        Err(failure) if failure.reason() != Reason::NotFound => return Err(failure),
        Err(_) => {
            for reference in references {
                let is_id = reference.parse::<NodeId>().is_ok();
                match get(session, vec![reference.clone()]).await {
                    // A whole id may be that of a node that is already deleted. The curator knows.
                    Err(failure) if is_id && failure.reason() == Reason::NotFound => {
                        found.push((reference.clone(), reference));
                    }
                    nodes => found.extend(nodes?.into_iter().map(describe)),
                }
            }
        }
    }
    let (names, ids): (Vec<_>, _) = found.into_iter().unzip();
    Ok((ids, names.join(", ")))
}

async fn label(
    session: &Session,
    node: String,
    change: &LabelChange,
    terminal: &Terminal,
) -> Result<(), Failure> {
    let (set, remove) = (change.set().clone().into(), change.remove().into());
    let reply = call!(session, nodes.label_node, LabelNodeRequest { node, set, remove })?;
    let node = reply.node.unwrap_or_default();
    if reply.changed && node.tpm.as_ref().is_some_and(|tpm| tpm.locked_out) {
        warn(format_args!(
            "with these labels {} would not come back from a reboot; see `ctl node describe`",
            node.name
        ));
    }
    for key in node.claimed_labels.iter().filter(|key| change.set().get(key).is_some()) {
        warn(format_args!(
            "your selector does not name {}, so that label chooses no service and no policy",
            printable(key)
        ));
    }
    let mut json = output::node::json(&node);
    json["changed"] = reply.changed.into();
    let labels = output::labels(&node.labels);
    let text = format!("{} has {}", node.name, output::or_null(&labels).unwrap_or("no labels"));
    terminal.result(json, printable(&text));
    Ok(())
}

async fn label_all(
    session: &Session,
    nodes: Nodes,
    change: &LabelChange,
    terminal: &Terminal,
) -> Result<(), Failure> {
    let Selection { references: nodes, claims } = nodes.select(session).await?;
    claims.into_iter().for_each(warn);
    let (set, remove) = (change.set().clone().into(), change.remove().into());
    let changes =
        call!(session, labels.label_nodes, LabelNodesRequest { nodes, set, remove })?.changes;
    report(&changes, "labelled", terminal);
    Ok(())
}

fn report(changes: &[NodeChange], done: &str, terminal: &Terminal) {
    show_changes(changes, terminal, |changed| {
        format!("is {}{done}", if changed { "" } else { "already " })
    });
    for change in changes.iter().filter(|change| !change.key_holders.is_empty()) {
        let holders: Vec<_> =
            change.key_holders.iter().map(|holder| holder.name.as_str()).collect();
        warn(format_args!(
            "the unlock key of {} has yet to be dropped by {}. Each member drops the key when the member is back. Repeat this \
             command to check",
            change.name,
            holders.join(", ")
        ));
    }
}

fn report_role(changes: &[NodeChange], role: &Role, has: bool, terminal: &Terminal) {
    show_changes(changes, terminal, |changed| match (has, changed) {
        (true, true) => format!("now has the role {role}"),
        (true, false) => format!("already has the role {role}"),
        (false, true) => format!("no longer has the role {role}"),
        (false, false) => format!("does not have the role {role}"),
    });
    if *role == Role::consensus() && changes.iter().any(|change| change.changed) {
        note(
            "The cluster now makes the change; to wait for the change, run `ctl cluster wait --voters N`.",
        );
    }
}

fn report_approval(changes: &[NodeChange], nodes: &[Node], terminal: &Terminal) {
    let (mut json, lines) = describe_changes(changes, |changed| {
        format!("is {}approved", if changed { "" } else { "already " })
    });
    let mut text = Vec::new();
    for ((index, line), node) in lines.into_iter().enumerate().zip(nodes) {
        json["nodes"][index]["attested"] = node.attested.into();
        json["nodes"][index]["tpm"] = output::node::tpm_json(node);
        text.push(line);
        text.extend(
            output::fields(output::node::hardware(node)).lines().map(|line| format!("  {line}")),
        );
    }
    terminal.result(json, output::or_null(&text.join("\n")).unwrap_or("No new node matches."));
}

/// What follows the first line of an open recovery envelope, if it is one that this release reads.
fn envelope_json(plain: &[u8]) -> Option<&[u8]> {
    let rest = [b"hearth recovery 1 ", b"hearth recovery 2 "]
        .iter()
        .find_map(|start| plain.strip_prefix(*start))?;
    rest.splitn(2, |byte| *byte == b'\n').nth(1)
}
