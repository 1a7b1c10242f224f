//! The calls about Kubernetes that several commands make.

use std::time::Duration;

use hearth_model::kubernetes::KubernetesState::{self, Ready, Unreachable};
use hearth_model::{Reason, Role, printable};
use hearth_proto::convert::duration_from_wire;
use hearth_proto::v1::{GetKubernetesRequest, KubernetesCluster, KubernetesNodeStatus};
use hearth_terminal::{Failure, note, warn};

use super::nodes::natural_order;
use super::{Globals, Session, Wait, pages};

/// With no `--timeout`, how long a wait goes on with no progress, beyond a drain. A node may have a bundle to fetch.
const PATIENCE: Duration = Duration::from_mins(10);
/// How long a node has to stop its programs after a drain.
const STOPPING: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Kubernetes {
    pub cluster: Option<KubernetesCluster>,
    pub nodes: Vec<KubernetesNodeStatus>,
}

pub enum Goal {
    AllReady,
    Workers(usize),
    Upgraded,
    /// Its etcd has a voter.
    Serving,
    /// From every node that is connected.
    Removed,
}

impl Kubernetes {
    pub fn enabled(&self) -> Result<&KubernetesCluster, Failure> {
        self.cluster.as_ref().ok_or_else(|| {
            Failure::new(
                Reason::NotFound,
                "Kubernetes is not enabled; see `ctl kubernetes enable --help`",
            )
        })
    }

    /// Whether no other node has Kubernetes' data.
    pub fn has_all_data_on(&self, ids: &[String]) -> bool {
        let voters = || self.nodes.iter().filter(|node| node.etcd == "voter");
        voters().next().is_some() && voters().all(|node| ids.contains(&node.id))
    }

    fn drain_timeout(&self) -> Duration {
        self.cluster
            .as_ref()
            .and_then(|cluster| duration_from_wire(cluster.drain_timeout).ok())
            .unwrap_or_default()
    }

    /// How much is left to wait for, and words for the first of it.
    fn left(&self, goal: &Goal) -> Result<Option<(usize, String)>, Failure> {
        let unready = |state: KubernetesState| {
            self.nodes.iter().filter(move |node| node.state != state.as_str())
        };
        let first = |state| {
            let node = unready(state).min_by_key(|node| {
                (node.state != KubernetesState::Failing.as_str(), !node.is_controller)
            });
            node.map(|node| (unready(state).count(), describe(node)))
        };
        let cause = first(Ready).map(|(_, words)| format!("; {words}")).unwrap_or_default();
        Ok(match goal {
            Goal::Removed => first(Unreachable),
            Goal::Upgraded => {
                let cluster = self.enabled()?;
                let old = self.nodes.iter().filter(|node| node.version != cluster.version).count();
                (!cluster.upgrade.is_empty()).then(|| (old, format!("{}{cause}", cluster.upgrade)))
            }
            Goal::Serving => {
                let is_serving = self.nodes.iter().any(|node| node.etcd == "voter");
                self.enabled().map(|_| first(Ready).filter(|_| !is_serving))?
            }
            Goal::AllReady => self.enabled().map(|_| first(Ready))?,
            Goal::Workers(count) => {
                self.enabled()?;
                let ready = self
                    .nodes
                    .iter()
                    .filter(|node| node.is_worker && node.state == Ready.as_str())
                    .count();
                (ready < *count).then(|| {
                    (count - ready, format!("{ready} of {count} workers are ready{cause}"))
                })
            }
        })
    }
}

pub fn describe(node: &KubernetesNodeStatus) -> String {
    let reason = if node.reason.is_empty() { String::new() } else { format!(": {}", node.reason) };
    printable(&format!("{} is {}{reason}", node.name, node.state))
}

pub async fn get(session: &Session) -> Result<Kubernetes, Failure> {
    let ask = async |curator: hearth_client::Connection| {
        pages(curator.kubernetes().get_kubernetes(GetKubernetesRequest {}).await?).await
    };
    let mut whole = Kubernetes::default();
    for page in session.call("GetKubernetes", ask).await? {
        whole.cluster = whole.cluster.or(page.cluster);
        whole.nodes.extend(page.nodes);
    }
    whole.nodes.sort_by_cached_key(|node| natural_order(&node.name));
    Ok(whole)
}

/// As [`get`], for a command that must also work with a curator of an earlier release, which has no Kubernetes.
pub async fn get_if_any(session: &Session) -> Result<Kubernetes, Failure> {
    match get(session).await {
        Err(failure) if failure.reason() == Reason::NotAllowed => Ok(Kubernetes::default()),
        found => found,
    }
}

pub async fn wait(session: &Session, goal: Goal, globals: &Globals) -> Result<Kubernetes, Failure> {
    let mut state = get(session).await?;
    let mut wait = Wait::for_progress(
        globals.given_timeout().unwrap_or(PATIENCE + state.drain_timeout()),
        globals,
    );
    while let Some((left, cause)) = state.left(&goal)? {
        wait.note_left(left);
        wait.pause_or_time_out(&cause).await?;
        state = get(session).await?;
    }
    Ok(state)
}

/// Takes these nodes' roles in Kubernetes, and waits until those that are connected have handed everything over.
/// Only a refusal fails it: a node that does not leave in time must not keep itself in the cluster by that.
pub async fn withdraw(
    session: &Session,
    state: &Kubernetes,
    ids: &[String],
) -> Result<(), Failure> {
    let is_awaited =
        |node: &&KubernetesNodeStatus| ids.contains(&node.id) && node.state != Unreachable.as_str();
    let nodes: Vec<_> = state.nodes.iter().filter(is_awaited).map(|node| node.id.clone()).collect();
    // The decommission itself then says why that is refused.
    if nodes.is_empty() || state.cluster.is_none() || state.has_all_data_on(&nodes) {
        return Ok(());
    }
    let all = super::nodes::get(session, nodes.clone()).await?;
    // The first is refused wherever a decommission would be, and before any pod has moved.
    for role in [Role::consensus(), Role::kubernetes_controller(), Role::kubernetes_worker()] {
        // An operator may not even name the first two.
        if all.iter().any(|node| node.roles.contains(&role.to_string())) {
            call!(
                session,
                nodes.remove_role,
                RemoveRoleRequest { nodes: nodes.clone(), role: role.to_string() }
            )?;
        }
    }
    note("Draining first. For a machine that is stolen, use --no-drain.");
    let mut wait = Wait::new(state.drain_timeout() + STOPPING);
    while let Some(node) = get(session).await?.nodes.iter().find(is_awaited) {
        if let Err(refusal) = wait.pause_or_time_out(&describe(node)).await {
            warn(refusal);
            break;
        }
    }
    Ok(())
}
