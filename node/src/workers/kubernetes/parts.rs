//! Starts, replaces and removes the node's parts of Kubernetes, as its order says.

use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use hearth_model::artifact::Digest;
use hearth_model::kubernetes::{KubernetesState, PodNetwork};
use hearth_supervisor::{Backoff, Context, Runnable, runnable};
use tokio::sync::watch;
use tokio::time::sleep;

use super::order::{Order, Part, Place};
use super::programs::Programs;
use super::{
    Shared, Worker, control_plane, credentials, etcd, machine, network, nodes, preflight, worker,
};
use crate::status::Topic;
use crate::workers::artifacts::ArtifactStatus;
use crate::workers::services::{Source, Unpacked, Unpacker};

struct Parts<'a> {
    worker: &'a Worker,
    orders: watch::Receiver<Order>,
    context: &'a Context,
    unpacker: Unpacker,
    /// There once the machine is prepared.
    shared: Option<Shared>,
    /// In the order of their starts.
    children: Vec<&'static str>,
    /// For each [`Part`] that is started.
    bundles: [Option<(Digest, Unpacked)>; 3],
    /// The bundle that was linked last. It outlasts its part, since it takes that to remove the network's rules.
    tools: Option<Unpacked>,
    /// The step of a rotation for which the parts were started.
    rotation_step: u64,
    /// As in the last order.
    renews_tokens: bool,
}

pub(super) async fn run(
    worker: &Worker,
    mut orders: watch::Receiver<Order>,
    context: &Context,
) -> anyhow::Result<()> {
    let unpacker = Unpacker::new(machine::bundles(worker.disk.layout()));
    let mut parts = Parts {
        worker,
        orders: orders.clone(),
        context,
        unpacker,
        shared: None,
        children: Vec::new(),
        bundles: Default::default(),
        tools: None,
        rotation_step: 0,
        renews_tokens: true,
    };
    let (mut artifacts, mut backoff) = (
        worker.artifacts.subscribe(),
        Backoff::new(Duration::from_secs(1), Duration::from_secs(10)),
    );
    parts.note();
    loop {
        artifacts.mark_unchanged();
        let order = orders.borrow_and_update().clone();
        let outcome = parts.apply(&order).await;
        let problem = outcome.as_ref().err().map(|error| format!("{error:#}"));
        worker.status.note(
            Topic::Kubernetes,
            problem.as_ref().map(|problem| format!("Kubernetes: {problem}")),
        );
        let obstacle = match &outcome {
            Ok(true) => None,
            Ok(false) => Some((KubernetesState::Starting, "fetching its bundle".into())),
            Err(_) => problem.map(|problem| (KubernetesState::Failing, problem)),
        };
        worker.output.note(|facts| facts.obstacle = obstacle);
        tokio::select! {
            changed = orders.changed() => changed?,
            _ = artifacts.changed(), if matches!(outcome, Ok(false)) => {}
            () = sleep(backoff.next_delay()), if outcome.is_err() => {}
        }
    }
}

impl Parts<'_> {
    /// Returns whether it had every bundle that it needs.
    async fn apply(&mut self, order: &Order) -> anyhow::Result<bool> {
        let layout = self.worker.disk.layout();
        // Hearth has been restored from a backup that is older than this node's Kubernetes.
        ensure!(
            order.cluster_id == 0
                || machine::cluster_on_disk(layout).is_none_or(|id| id <= order.cluster_id),
            "the cluster's records are of an earlier Kubernetes than this node's, which it keeps; see `ctl kubernetes restore`"
        );
        if self.shared.as_ref().is_some_and(|own| {
            (own.cluster_id, Some(&own.place)) != (order.cluster_id, order.place.as_ref())
        }) {
            while let Some(name) = self.children.last() {
                self.stop(name).await;
            }
            (self.shared, self.bundles) = Default::default();
            self.note();
        }
        if machine::cluster_on_disk(layout)
            .is_some_and(|id| id != order.cluster_id || order.place.is_none())
        {
            network::remove().await?;
            let is_disabled = order.cluster_id == 0;
            self.on_disk(move |layout| machine::remove(layout, is_disabled)).await?;
            tracing::info!("Kubernetes is removed from this node");
        }
        self.worker
            .output
            .note(|facts| facts.cluster_id = order.place.as_ref().map(|_| order.cluster_id));
        self.note();
        let Some(place) = &order.place else { return Ok(true) };
        let shared = match self.shared.clone() {
            Some(shared) => shared,
            None => {
                self.rotation_step = order.rotation_step;
                self.worker.output.note(|facts| facts.rotation_step = order.rotation_step);
                self.prepare(order.cluster_id, place).await?
            }
        };
        let mut outcome = self.apply_parts(order, &shared).await;
        if self.rotation_step != order.rotation_step && self.stop_for_rotation(order, &shared).await
        {
            outcome = self.apply_parts(order, &shared).await;
            self.worker.output.note(|facts| facts.rotation_step = order.rotation_step);
        }
        if !std::mem::replace(&mut self.renews_tokens, order.renews_tokens) && order.renews_tokens {
            self.stop_part(Part::Worker).await;
            outcome = self.apply_parts(order, &shared).await;
        }
        outcome
    }

    /// Stops the programs that read their CAs only at a start, once the new files are there. The pods go on, and a
    /// kubelet that starts gives each a new token. It does nothing if the order changes first.
    async fn stop_for_rotation(&mut self, order: &Order, shared: &Shared) -> bool {
        let mut orders = self.orders.clone();
        tokio::select! {
            () = shared.certified_for(order.rotation_step) => {}
            _ = orders.wait_for(|new| new != order) => return false,
        }
        tracing::info!("Kubernetes' programs start again, for a rotation of the CA");
        self.stop_part(Part::Worker).await;
        self.stop_part(Part::Controller).await;
        self.rotation_step = order.rotation_step;
        true
    }

    async fn stop_part(&mut self, part: Part) {
        if self.bundles[part as usize].is_some() {
            self.stop(part.name()).await;
            self.bundles[part as usize] = None;
            self.note();
        }
    }

    async fn apply_parts(&mut self, order: &Order, shared: &Shared) -> anyhow::Result<bool> {
        // A part that cannot start keeps no other from starting.
        let mut outcome = Ok(true);
        for part in Part::ALL {
            let own = self.apply_part(part, order, shared).await;
            outcome = outcome.and_then(|had_all| Ok(had_all & own?));
            self.note();
        }
        if matches!(outcome, Ok(true)) && self.tools.is_some() {
            self.unpacker.sweep().await?;
        }
        outcome
    }

    async fn prepare(&mut self, cluster_id: u64, place: &Place) -> anyhow::Result<Shared> {
        let address = preflight::check_machine(self.worker, place).await?;
        self.on_disk(move |layout| machine::prepare(layout, cluster_id)).await?;
        let shared = Shared {
            worker: self.worker.clone(),
            cluster_id,
            place: place.clone(),
            address,
            orders: self.orders.clone(),
            credentials: Default::default(),
            nodes: Default::default(),
            leads: Default::default(),
        };
        self.start("credentials", runnable(&shared, credentials::run))?;
        self.start("nodes", runnable(&shared, nodes::run))?;
        Ok(self.shared.insert(shared).clone())
    }

    async fn apply_part(
        &mut self,
        part: Part,
        order: &Order,
        shared: &Shared,
    ) -> anyhow::Result<bool> {
        let assigned = order.bundles[part as usize];
        if part != Part::Worker || order.is_worker {
            return self.replace(part, assigned, order, shared).await;
        }
        // Only a kubelet can end its pods in good order, so one that is to leave is started first.
        let has_pods = machine::has_pods(self.worker.disk.layout());
        if has_pods && self.bundles[part as usize].is_none() && assigned.is_some() {
            match self.replace(part, assigned, order, shared).await {
                Ok(false) => return Ok(false),
                Ok(true) => drop(
                    tokio::time::timeout(order.drain_timeout, self.worker.output.drainer.wait())
                        .await,
                ),
                Err(error) => tracing::warn!("the node leaves Kubernetes with no drain: {error:#}"),
            }
        }
        self.replace(part, None, order, shared).await
    }

    /// Returns whether it has the bundle.
    async fn replace(
        &mut self,
        part: Part,
        wanted: Option<Digest>,
        order: &Order,
        shared: &Shared,
    ) -> anyhow::Result<bool> {
        let started = self.bundles[part as usize].as_ref().map(|(digest, _)| *digest);
        if started.is_some() && started == wanted {
            return Ok(true);
        }
        let bundle = match wanted {
            Some(digest) => match self.unpack(digest, order).await? {
                None => return Ok(false),
                Some(dir) => Some((digest, dir)),
            },
            None => None,
        };
        if started.is_some() {
            let _drained = if part == Part::Worker { self.drain(order).await? } else { None };
            self.stop_part(part).await;
        }
        let Some((digest, dir)) = bundle else {
            return self.remove(part).await.map(|()| true);
        };
        let programs = Programs::link(part, &dir)?;
        self.tools = Some(dir.clone());
        preflight::check_part(part, &programs).await?;
        let pod_network = shared.place.networks.pod_network;
        if pod_network != PodNetwork::None && !self.children.contains(&"network") {
            if pod_network == PodNetwork::WireGuard {
                preflight::check_wireguard(&programs).await?;
            }
            self.start("network", runnable(shared, network::run))?;
        }
        let state = (shared.clone(), programs);
        match part {
            Part::Etcd => self.start(part.name(), runnable(&state, etcd::run))?,
            Part::Controller => self.start(part.name(), runnable(&state, control_plane::run))?,
            Part::Worker => {
                self.on_disk(machine::mount_worker_dirs).await?;
                self.start(part.name(), runnable(&state, worker::run))?
            }
        }
        self.bundles[part as usize] = Some((digest, dir));
        Ok(true)
    }

    /// It is given up if the order for the worker changes meanwhile.
    async fn drain(&self, order: &Order) -> anyhow::Result<Option<super::drain::Drained>> {
        let (mut orders, wish) = (self.orders.clone(), |order: &Order| {
            (order.is_worker, order.bundles[Part::Worker as usize])
        });
        self.worker.output.note(|facts| facts.obstacle = None);
        tokio::select! {
            drained = self.worker.output.drain() => Ok(drained),
            _ = orders.wait_for(|new| wish(new) != wish(order)) => bail!("its order has changed during a drain"),
        }
    }

    async fn remove(&self, part: Part) -> anyhow::Result<()> {
        match part {
            Part::Etcd => self.on_disk(machine::move_etcd_aside).await,
            Part::Controller => Ok(()),
            Part::Worker if machine::has_pods(self.worker.disk.layout()) => {
                network::remove_worker().await?;
                self.on_disk(machine::remove_pods).await
            }
            Part::Worker => Ok(()),
        }
    }

    /// `None` while it is being fetched.
    async fn unpack(&self, digest: Digest, order: &Order) -> anyhow::Result<Option<Unpacked>> {
        let source = Source::archive(digest);
        let dir = self.unpacker.claim(&source);
        if !dir.exists() {
            let status = self.worker.artifacts.borrow().get(&digest).cloned();
            match status {
                Some(ArtifactStatus::Ready(file)) => {
                    self.worker.output.note(|facts| {
                        facts.obstacle =
                            Some((KubernetesState::Starting, "unpacking its bundle".into()))
                    });
                    self.unpacker
                        .unpack(&source, file, order.reserve)
                        .await
                        .context("cannot unpack its bundle")?
                }
                Some(ArtifactStatus::Failing(why)) => bail!("cannot fetch its bundle: {why}"),
                _ => return Ok(None),
            }
        }
        Ok(Some(dir))
    }

    fn start(&mut self, name: &'static str, child: impl Runnable) -> anyhow::Result<()> {
        self.context.spawn(name, child)?;
        self.children.push(name);
        Ok(())
    }

    async fn stop(&mut self, name: &'static str) {
        self.context.stop_child(name).await;
        self.children.retain(|child| *child != name);
    }

    fn note(&self) {
        let started =
            self.bundles.each_ref().map(|bundle| bundle.as_ref().map(|(digest, _)| *digest));
        let has_pods = machine::has_pods(self.worker.disk.layout());
        self.worker.output.note(|facts| (facts.started, facts.has_pods) = (started, has_pods));
    }

    /// Not in the disk's turn: removing the images can take minutes, and must not hold up a renewal.
    async fn on_disk(
        &self,
        work: impl FnOnce(&crate::state::Layout) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let layout = self.worker.disk.layout().clone();
        tokio::task::spawn_blocking(move || work(&layout)).await?
    }
}
