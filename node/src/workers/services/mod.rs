//! Runs the services that the cluster has assigned, each as a child. With no curator, they stay as they are.
//!
//! A [`runner`] keeps one service going. [`provision`] has [`fetch`] get what it needs, [`render`] makes its plan and its files,
//! and [`process`] runs that under a [`shim`], in a [`cgroup`].

mod cgroup;
mod fetch;
mod health;
mod held;
mod job;
mod key;
mod process;
mod provision;
mod render;
mod renewal;
mod runner;
mod shim;
mod unpack;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hearth_artifact::Reserve;
use hearth_model::service::{JobRun, LEVEL, ServiceState};
use hearth_model::{Address, Labels, ServiceName};
use hearth_pki::{Certificate, Validity};
use hearth_proto::v1;
use hearth_supervisor::{Context, runnable};
use held::Saved;
pub(crate) use process::Launcher;
use serde::{Deserialize, Serialize};
pub use shim::enable_services;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;
pub(super) use unpack::{Source, Unpacked, Unpacker};

use super::artifacts::ArtifactStatuses;
use crate::session::{Assignment, Inbox, ReportPart};
use crate::state::{Layout, Offline, Storage};

/// How long services that are saved on disk wait for a curator to name them.
const FIRST_ASSIGNMENT: Duration = Duration::from_secs(10);

/// What the cluster wants to be run here.
#[derive(Clone, PartialEq)]
pub(crate) struct AssignedServices {
    services: BTreeMap<ServiceName, Wanted>,
    node: NodeFacts,
    /// Unless it is empty, a certificate from any other CA is renewed at once.
    issuers: Vec<u64>,
    has_offline_grant: bool,
    reserve: Reserve,
}

#[derive(Clone, Copy, PartialEq)]
struct Wanted {
    revision_id: u64,
    variant: u64,
    peers_version: u64,
    /// The step of a rotation that the CAs and the issuers are for.
    rotation_step: u64,
}

/// What a service is told of the node.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct NodeFacts {
    name: String,
    address: Address,
    roles: Vec<String>,
    labels: Labels,
    pod_cidrs: Vec<String>,
    p256_ca: Option<Certificate>,
    /// Once the CA has been replaced, these take the place of the node's own CAs and of `p256_ca`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    cas: Vec<Certificate>,
}

/// How each service is doing. Each entry has one writer, its runner.
pub(crate) type ServiceStatuses = watch::Sender<BTreeMap<ServiceName, ServiceStatus>>;

#[derive(Clone, PartialEq)]
pub(crate) struct ServiceStatus {
    revision_id: u64,
    pub state: ServiceState,
    pub last_error: Option<String>,
    pub certificate: Option<Validity>,
    runs: Vec<JobRun>,
    /// The step of a rotation that it has its files for, or 0.
    rotation_step: u64,
    /// Whether the node holds what the cluster wants.
    pub is_current: bool,
    /// Whether it could start with no curator.
    pub is_saved: bool,
}

impl From<&Assignment> for AssignedServices {
    fn from(Assignment { message, address, .. }: &Assignment) -> Self {
        let trust = message.trust.clone().unwrap_or_default();
        let wanted = |(name, id): (&String, &u64)| {
            let [variant, peers_version] = [&message.service_variants, &message.peer_versions]
                .map(|all| all.get(name).copied().unwrap_or(0));
            Some((
                name.parse().ok()?,
                Wanted { revision_id: *id, variant, peers_version, rotation_step: trust.step },
            ))
        };
        let node = NodeFacts {
            name: message.name.clone(),
            address: address.clone(),
            roles: message.roles.clone(),
            labels: message.labels.clone().try_into().unwrap_or_default(),
            pod_cidrs: message.pod_cidrs.clone(),
            p256_ca: message.p256_ca.as_slice().try_into().ok(),
            cas: trust
                .service_cas
                .iter()
                .filter_map(|der| der.as_slice().try_into().ok())
                .collect(),
        };
        Self {
            services: message.services.iter().filter_map(wanted).collect(),
            node,
            issuers: trust.issuers,
            has_offline_grant: message.offline_version != 0,
            reserve: if message.roster_generation == 0 { Reserve::Worker } else { Reserve::Member },
        }
    }
}

impl AssignedServices {
    /// What was assigned when these were saved. `None` if there are none.
    fn of_saved(all: &BTreeMap<ServiceName, Saved>) -> Option<Self> {
        let wanted = |(name, Saved { held, .. }): (&ServiceName, &Saved)| {
            let (revision_id, variant) = (held.revision.id, held.revision.variant);
            (
                name.clone(),
                Wanted {
                    revision_id,
                    variant,
                    peers_version: held.peers.version,
                    rotation_step: 0,
                },
            )
        };
        let node = all.values().next()?.node.clone();
        Some(Self {
            services: all.iter().map(wanted).collect(),
            node,
            issuers: Vec::new(),
            has_offline_grant: true,
            reserve: Reserve::Worker,
        })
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
        let jobs = self.iter().filter(|(_, status)| !status.runs.is_empty());
        report.job_runs =
            jobs.map(|(name, status)| (name.to_string(), status.runs.as_slice().into())).collect();
        report.service_level = LEVEL;
        // One that is not running gets the latest files when it starts.
        let running = self.values().filter(|status| status.state == ServiceState::Running);
        let steps: std::collections::BTreeSet<_> =
            running.map(|status| status.rotation_step).collect();
        report.trust.get_or_insert_default().service_steps = steps.into_iter().collect();
    }
}

#[derive(Clone)]
pub(super) struct Services {
    pub inbox: Inbox<AssignedServices>,
    pub storage: Storage,
    pub may_be_root: bool,
    /// Whether storage has opened with no curator. The services then start as they were saved.
    pub is_offline: bool,
    pub offline: Offline,
    pub launcher: Launcher,
    pub artifacts: ArtifactStatuses,
    pub unpacker: Unpacker,
    pub statuses: ServiceStatuses,
}

pub(super) async fn run(worker: Services, context: Context) -> anyhow::Result<()> {
    context.healthy();
    context.stop_children_together();
    let (mut inbox, mut statuses) = (worker.inbox.clone(), worker.statuses.subscribe());
    let (mut saved, mut grant) =
        (Saved::read_all(&worker.storage).await, worker.offline.subscribe());
    // The uplink may also fail just after a curator has opened the node.
    let patience = if worker.is_offline { Duration::ZERO } else { FIRST_ASSIGNMENT };
    // A curator that cannot read a policy assigns none, and yet leaves the node its grant.
    let with_grant = |mut assigned: AssignedServices| {
        assigned.has_offline_grant |= worker.offline.has_grant();
        assigned
    };
    // The last assignment, which outlasts the connection.
    let news = watch::Sender::new(with_grant(match AssignedServices::of_saved(&saved) {
        Some(stored) => {
            timeout(patience, inbox.wait()).await.map_or(stored, |(_, assigned)| assigned)
        }
        None => inbox.wait().await.1,
    }));
    // Each child, with whether it is being stopped.
    let (mut children, mut stops) = (BTreeMap::<ServiceName, bool>::new(), FuturesUnordered::new());
    let stop = async |name: ServiceName| {
        context.stop_child(name.as_str()).await;
        name
    };
    let (mut is_new, mut is_swept) = (true, false);
    loop {
        let assigned = news.borrow().clone();
        for name in assigned.services.keys() {
            if let Entry::Vacant(place) = children.entry(name.clone()) {
                let runner =
                    runner::Runner::new(&worker, name, news.subscribe(), saved.remove(name));
                context
                    .spawn(name.as_str(), runnable(&Arc::new(Mutex::new(runner)), runner::run))?;
                place.insert(false);
            }
        }
        saved.clear();
        for (name, is_stopping) in &mut children {
            if !assigned.services.contains_key(name) && !std::mem::replace(is_stopping, true) {
                stops.push(stop(name.clone()));
            }
        }
        if std::mem::take(&mut is_new) && inbox.is_connected() {
            is_swept = false;
            worker.forget_others(&assigned).await;
        }
        // A service that is starting may go back, and so still claims the files that it had before.
        let is_settled = |(name, wanted): (_, &Wanted)| {
            statuses.borrow().get(name).is_some_and(|status| {
                status.revision_id == wanted.revision_id && status.state != ServiceState::Starting
            })
        };
        if !is_swept
            && inbox.is_connected()
            && stops.is_empty()
            && assigned.services.iter().all(is_settled)
        {
            is_swept = true;
            worker.sweep();
        }
        tokio::select! {
            Some(name) = stops.next() => {
                tracing::info!("{name} is no longer assigned to this node, and has stopped");
                children.remove(&name);
                is_new = true;
            }
            () = inbox.changed() => {}
            _ = grant.changed() => {}
            _ = statuses.changed(), if !is_swept => continue,
        }
        if let Some((_, assigned)) = inbox.current() {
            is_new |=
                news.send_if_modified(|old| std::mem::replace(old, with_grant(assigned)) != *old);
        }
    }
}

impl Services {
    /// Removes the saved copies and the jobs' records that the assignment gives no reason for.
    async fn forget_others(&self, assigned: &AssignedServices) {
        let assigned = assigned.clone();
        let forget = move |layout: &Layout| {
            for (dir, are_kept) in
                [(layout.offline_services(), assigned.has_offline_grant), (layout.jobs(), true)]
            {
                for path in layout.files.list(&dir)? {
                    let name = path
                        .file_name()
                        .and_then(|name| name.to_str()?.parse::<ServiceName>().ok());
                    if !name.is_some_and(|name| are_kept && assigned.services.contains_key(&name)) {
                        layout.files.remove(&path)?;
                    }
                }
            }
            Ok::<_, hearth_files::Error>(())
        };
        if let Err(error) = self.storage.disk().with(forget).await {
            tracing::warn!("{error}");
        }
    }

    /// Removing a large image takes long, and no service must wait for that.
    fn sweep(&self) {
        let unpacker = self.unpacker.clone();
        tokio::spawn(async move {
            if let Err(refusal) = unpacker.sweep().await {
                tracing::warn!("cannot remove an old version of a service: {refusal}");
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::testing::{TestSession, run_worker, until};
    use crate::state::testing::TestNode;

    #[test]
    fn a_saved_service_and_a_jobs_record_are_read_as_they_were() {
        crate::state::golden::assert_private_file_is_kept::<Saved>();
        crate::state::golden::assert_private_file_is_kept::<job::JobRecord>();
    }

    #[tokio::test]
    async fn a_service_is_reported_for_as_long_as_it_is_assigned() {
        let (node, mut session) = (TestNode::new().await, TestSession::default());
        let (storage, statuses) = (node.storage.clone(), ServiceStatuses::default());
        let worker = Services {
            inbox: session.inbox(),
            unpacker: Unpacker::new(storage.disk().layout().unpacked()),
            offline: Offline::new(storage.disk().clone()),
            storage,
            may_be_root: false,
            is_offline: false,
            launcher: Launcher::SIMULATED,
            artifacts: Default::default(),
            statuses,
        };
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
