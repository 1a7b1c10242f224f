//! Runs the services that the cluster has assigned, each as a child. With no curator, they stay as they are.

mod provision;
mod renewal;
mod runner;
mod shim;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hearth_model::service::ServiceState;
use hearth_model::{Address, Labels, ServiceName};
use hearth_pki::Validity;
use hearth_proto::v1;
use hearth_supervisor::{Context, runnable};
pub use shim::enable_services;
use tokio::sync::{Mutex, watch};

use crate::session::{Assignment, Inbox, ReportPart};
use crate::state::Storage;

/// What the cluster wants to be run here, and what that is told of the node.
#[derive(Clone, PartialEq)]
pub(crate) struct AssignedServices {
    /// The id of each one's revision.
    revisions: BTreeMap<ServiceName, u64>,
    name: String,
    address: Address,
    roles: Vec<String>,
    labels: Labels,
    pod_cidrs: Vec<String>,
}

/// How each service is doing. Each entry has one writer, its runner.
pub(crate) type ServiceStatuses = watch::Sender<BTreeMap<ServiceName, ServiceStatus>>;

#[derive(Clone, PartialEq)]
pub(crate) struct ServiceStatus {
    revision_id: u64,
    pub state: ServiceState,
    pub last_error: Option<String>,
    pub certificate: Option<Validity>,
}

impl From<&Assignment> for AssignedServices {
    fn from(Assignment { message, address, .. }: &Assignment) -> Self {
        let services = message.services.iter();
        Self {
            revisions: services.filter_map(|(name, id)| Some((name.parse().ok()?, *id))).collect(),
            name: message.name.clone(),
            address: address.clone(),
            roles: message.roles.clone(),
            labels: message.labels.clone().try_into().unwrap_or_default(),
            pod_cidrs: message.pod_cidrs.clone(),
        }
    }
}

impl ReportPart for BTreeMap<ServiceName, ServiceStatus> {
    fn write(&self, report: &mut v1::Report) {
        let to_wire = |status: &ServiceStatus| v1::ServiceReport {
            revision_id: status.revision_id,
            state: status.state.to_string(),
            last_error: status.last_error.clone().unwrap_or_default(),
        };
        report.services =
            self.iter().map(|(name, status)| (name.to_string(), to_wire(status))).collect();
    }
}

#[derive(Clone)]
pub(super) struct Services {
    pub inbox: Inbox<AssignedServices>,
    pub storage: Storage,
    pub may_be_root: bool,
    pub statuses: ServiceStatuses,
}

pub(super) async fn run(worker: Services, context: Context) -> anyhow::Result<()> {
    context.healthy();
    context.stop_children_together();
    let mut inbox = worker.inbox.clone();
    // The last assignment, which outlasts the connection.
    let news = watch::Sender::new(inbox.wait().await.1);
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
                let runner = runner::Runner::new(&worker, name, news.subscribe());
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
                tracing::info!("{name} is no longer assigned to this node, and has stopped");
                children.remove(&name);
            }
            () = inbox.changed() => if let Some((_, assigned)) = inbox.current() {
                news.send_if_modified(|old| std::mem::replace(old, assigned) != *old);
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::testing::{TestSession, run_worker, until};
    use crate::state::testing::TestNode;

    #[tokio::test]
    async fn a_service_is_reported_for_as_long_as_it_is_assigned() {
        let (node, mut session) = (TestNode::new().await, TestSession::default());
        let (storage, statuses) = (node.storage.clone(), ServiceStatuses::default());
        let worker = Services { inbox: session.inbox(), storage, may_be_root: false, statuses };
        let report = || {
            let mut report = v1::Report::default();
            ReportPart::write(&*worker.statuses.borrow(), &mut report);
            report.services
        };
        run_worker(runnable(&worker, run), async |tree| {
            let services = [("web".into(), 5)].into();
            session.assign(v1::Assignment { services, ..Default::default() });
            until(|| !report().is_empty()).await;
            assert!(tree.has("root.web") && report()["web"].state == "starting");
            session.assign(Default::default());
            until(|| report().is_empty() && !tree.has("root.web")).await;
        })
        .await;
    }
}
