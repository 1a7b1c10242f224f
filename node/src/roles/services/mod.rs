//! Runs the services that the cluster has assigned, each as a child. With no curator, they stay as they are.

mod provision;
mod renewal;
mod runner;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hearth_model::service::ServiceState;
use hearth_model::{Address, Labels, ServiceName};
use hearth_pki::Validity;
use hearth_proto::v1::{Assignment, ServiceReport};
use hearth_supervisor::{Context, runnable};
use tokio::sync::{Mutex, watch};

use super::Unlocked;
use crate::Daemon;

/// What the cluster wants to be run here, and what that is told of the node.
#[derive(Clone, PartialEq)]
pub(crate) struct Wanted {
    /// The id of each one's revision.
    revisions: BTreeMap<ServiceName, u64>,
    name: String,
    pub address: Address,
    roles: Vec<String>,
    labels: Labels,
    pod_cidrs: Vec<String>,
}

/// How each service is doing. Each entry has one writer, its runner.
pub(crate) type Board = watch::Sender<BTreeMap<ServiceName, Standing>>;

#[derive(Clone, PartialEq)]
pub(crate) struct Standing {
    revision_id: u64,
    pub state: ServiceState,
    last_error: Option<String>,
    pub certificate: Option<Validity>,
}

impl Wanted {
    pub fn new(assignment: &Assignment, address: &Address) -> Self {
        let services = assignment.services.iter();
        Self {
            revisions: services.filter_map(|(name, id)| Some((name.parse().ok()?, *id))).collect(),
            name: assignment.name.clone(),
            address: address.clone(),
            roles: assignment.roles.clone(),
            labels: assignment.labels.clone().try_into().unwrap_or_default(),
            pod_cidrs: assignment.pod_cidrs.clone(),
        }
    }
}

pub(super) fn reports(board: &Board) -> BTreeMap<String, ServiceReport> {
    let report = |standing: &Standing| ServiceReport {
        revision_id: standing.revision_id,
        state: standing.state.to_string(),
        last_error: standing.last_error.clone().unwrap_or_default(),
    };
    board.borrow().iter().map(|(name, standing)| (name.to_string(), report(standing))).collect()
}

/// Reads `link`; its children write `services`.
pub(super) async fn run(
    (daemon, unlocked): (Daemon, Unlocked),
    context: Context,
) -> anyhow::Result<()> {
    context.healthy();
    context.stop_children_together();
    let mut links = unlocked.link.subscribe();
    let news = watch::Sender::new(unlocked.link.wait().await.services);
    // Each child, with whether it is being stopped.
    let (mut children, mut stops) = (BTreeMap::<ServiceName, bool>::new(), FuturesUnordered::new());
    let stop = async |name: ServiceName| {
        context.stop_child(name.as_str()).await;
        name
    };
    loop {
        let wanted = news.borrow().revisions.clone();
        for name in wanted.keys() {
            if let Entry::Vacant(place) = children.entry(name.clone()) {
                let runner = runner::Runner::new(&daemon, &unlocked, name, news.subscribe());
                context
                    .spawn(name.as_str(), runnable(&Arc::new(Mutex::new(runner)), runner::run))?;
                place.insert(false);
            }
        }
        for (name, is_stopping) in &mut children {
            if !wanted.contains_key(name) && !std::mem::replace(is_stopping, true) {
                stops.push(stop(name.clone()));
            }
        }
        tokio::select! {
            Some(name) = stops.next() => {
                tracing::info!("{name} is no longer for this node, and has stopped");
                children.remove(&name);
            }
            _ = links.changed() => if let Some(link) = links.borrow_and_update().clone() {
                news.send_if_modified(|old| std::mem::replace(old, link.services) != *old);
            },
        }
    }
}
