//! How this node fares with Kubernetes, for the report and for the other workers.

use std::collections::BTreeSet;

use hearth_model::artifact::Digest;
use hearth_model::kubernetes::KubernetesState;
use hearth_proto::convert::list_to_wire;
use hearth_proto::v1;
use hearth_supervisor::{Latest, Snapshot, State};
use tokio::sync::watch;

use super::drain::{Drained, Drainer};
use super::order::Part;
use super::{Worker, machine};
use crate::session::ReportPart;
use crate::state::Layout;

/// What the rest of the daemon has of Kubernetes.
#[derive(Clone, Default)]
pub(crate) struct Kubernetes {
    facts: watch::Sender<Facts>,
    pub report: watch::Sender<Option<v1::KubernetesReport>>,
    /// There while the node runs pods.
    pub(super) drainer: Latest<Drainer>,
}

/// What the tree does not show.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Facts {
    /// The cluster of which the node has anything, or is to.
    pub cluster_id: Option<u64>,
    /// Why a part is not started, or not removed.
    pub obstacle: Option<(KubernetesState, String)>,
    /// For each [`Part`], the bundle that it has been started from.
    pub started: [Option<Digest>; 3],
    pub has_pods: bool,
    pub wants_etcd_data: bool,
    pub drains: usize,
    pub rotation_step: u64,
    pub images: BTreeSet<Digest>,
    /// These two are shown, and the node is ready all the same. A restart would mend neither.
    pub route_problem: Option<String>,
    pub image_problem: Option<String>,
}

impl ReportPart for Option<v1::KubernetesReport> {
    fn write(&self, report: &mut v1::Report) {
        report.kubernetes = self.clone();
    }
}

impl Kubernetes {
    /// It knows at once what is on the disk, so that the first report has that.
    pub fn new(layout: &Layout) -> Self {
        let own = Self::default();
        own.note(|facts| {
            (facts.cluster_id, facts.has_pods) =
                (machine::cluster_on_disk(layout), machine::has_pods(layout))
        });
        own.report.send_replace(summarise(&own.facts.borrow(), &[], ""));
        own
    }

    /// Moves the pods away, as far as that can be done in time. The node takes pods again once the result is dropped.
    pub async fn drain(&self) -> Option<Drained> {
        Some(Box::pin(self.drainer.get()?.drain()).await)
    }

    /// Why Kubernetes is not ready here, if the node has a part in it.
    pub fn why_not_ready(&self) -> Option<String> {
        let report = self.report.borrow();
        let report =
            report.as_ref().filter(|report| report.state != KubernetesState::Ready.as_str())?;
        Some(format!("Kubernetes is {}: {}", report.state, report.reason))
    }

    pub(super) fn is_present(&self) -> bool {
        self.facts.borrow().cluster_id.is_some()
    }

    pub(super) fn facts(&self) -> watch::Receiver<Facts> {
        self.facts.subscribe()
    }

    pub(super) fn note(&self, change: impl FnOnce(&mut Facts)) {
        self.facts.send_if_modified(|facts| {
            let before = facts.clone();
            change(facts);
            *facts != before
        });
    }
}

/// Keeps the report current. `path` is the worker's own.
pub(super) async fn run(Worker { tree, output, .. }: &Worker, path: &str) -> anyhow::Result<()> {
    let (mut facts, prefix) = (output.facts(), format!("{path}."));
    loop {
        let now = facts.borrow_and_update().clone();
        let report = summarise(&now, &tree.snapshot(), &prefix);
        output.report.send_if_modified(|old| std::mem::replace(old, report.clone()) != report);
        tokio::select! {
            changed = facts.changed() => changed?,
            () = tree.wait_for(|all| summarise(&now, all, &prefix) != report), if report.is_some() => {}
        }
    }
}

fn summarise(facts: &Facts, tree: &[Snapshot], prefix: &str) -> Option<v1::KubernetesReport> {
    let own = || {
        tree.iter()
            .filter(|one| one.state != State::Stopped)
            .filter_map(|one| Some((one.path.strip_prefix(prefix)?, one)))
    };
    let is_well = |one: &Snapshot| matches!(one.state, State::Healthy | State::Done);
    let [etcd_bundle, controller_bundle, worker_bundle] = Part::ALL.map(|part| {
        let mut within =
            own().filter(|(name, _)| name.split('.').next() == Some(part.name())).peekable();
        let works = within.peek().is_some() && within.all(|(_, one)| is_well(one));
        facts.started[part as usize]
            .filter(|_| works)
            .map(|digest| digest.to_string())
            .unwrap_or_default()
    });
    let failure = own().find_map(|(name, one)| {
        Some(format!("{name}: {}", one.last_error.as_ref().filter(|_| one.failing)?))
    });
    let awaited =
        own().find(|(_, one)| !is_well(one)).map(|(name, _)| format!("waiting for {name}"));
    let (state, reason) = (facts.obstacle.clone())
        .or((facts.drains > 0)
            .then(|| (KubernetesState::Draining, "its pods are moving away".into())))
        .or(failure.map(|reason| (KubernetesState::Failing, reason)))
        .or(awaited.map(|reason| (KubernetesState::Starting, reason)))
        .unwrap_or(match facts.started {
            [None, None, None] => (KubernetesState::Starting, "waiting for its order".into()),
            _ => (
                KubernetesState::Ready,
                facts.image_problem.clone().or(facts.route_problem.clone()).unwrap_or_default(),
            ),
        });
    Some(v1::KubernetesReport {
        cluster_id: facts.cluster_id?,
        state: state.to_string(),
        reason,
        wants_etcd_data: facts.wants_etcd_data,
        has_pods: facts.has_pods,
        rotation_step: facts.rotation_step,
        etcd_bundle,
        controller_bundle,
        worker_bundle,
        images: list_to_wire(&facts.images),
    })
}
