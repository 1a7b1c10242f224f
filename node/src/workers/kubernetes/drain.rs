//! A node drains itself, with its kubelet's certificate, and takes pods again once it is ready.
//!
//! The mark that it has cordoned itself is on its object in Kubernetes, so that outlasts a reboot. A node that a
//! user has cordoned stays so.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context as _, bail};
use hearth_model::{format_duration, one_line};
use hearth_supervisor::Context;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use super::api::Api;
use super::programs::pause;
use super::worker::KUBELET_HEALTH_PORT;
use super::{Kubernetes, Shared};

const MARK: &str = "hearth.internal/cordoned";
const READINESS_INTERVAL: Duration = Duration::from_secs(10);
const EVICTION_INTERVAL: Duration = Duration::from_secs(1);
/// A node that has not been ready for this long is failing. Until then it is starting.
const PATIENCE: Duration = Duration::from_mins(2);
/// With no API server, no budget can be honoured, so waiting longer gains nothing.
const API_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Drainer {
    shared: Box<Shared>,
    api: Box<Api>,
}

/// The node stays cordoned while this lives.
pub(crate) struct Drained(Kubernetes);

impl Drop for Drained {
    fn drop(&mut self) {
        self.0.note(|facts| facts.drains -= 1);
    }
}

/// Healthy while Kubernetes says that the node is ready. Writes `drainer`.
pub(super) async fn watch_readiness(
    (shared, api): (Shared, Api),
    context: Context,
) -> anyhow::Result<()> {
    let own = Drainer { shared: shared.clone().into(), api: api.into() };
    let (_published, mut facts) =
        (shared.worker.output.drainer.publish(own.clone()), shared.worker.output.facts());
    let mut last_ready = Instant::now();
    loop {
        let drains = facts.borrow_and_update().drains;
        match own.check(drains == 0).await {
            Ok(()) => {
                context.healthy();
                drop(
                    timeout(READINESS_INTERVAL, facts.wait_for(|facts| facts.drains != drains))
                        .await,
                );
                last_ready = Instant::now();
            }
            Err(error) if last_ready.elapsed() > PATIENCE => return Err(error),
            Err(_) => pause(last_ready).await,
        }
    }
}

impl Drainer {
    pub async fn drain(self) -> Drained {
        let output = &self.shared.worker.output;
        output.note(|facts| facts.drains += 1);
        let (drained, limit) = (Drained(output.clone()), self.shared.orders.borrow().drain_timeout);
        let (start, mut answered) = (Instant::now(), Instant::now());
        tracing::info!("draining the node");
        loop {
            let cause = match self.evict().await {
                Ok(0) => return drained,
                Ok(left) => {
                    answered = Instant::now();
                    format!("{left} pods are left after {}", format_duration(limit))
                }
                Err(error) => format!("{error:#}"),
            };
            if start.elapsed() >= limit || answered.elapsed() > API_PATIENCE {
                tracing::warn!("the drain is given up: {cause}");
                return drained;
            }
            sleep(EVICTION_INTERVAL).await;
        }
    }

    /// Cordons the node, and asks for each pod to go. Returns how many are still there.
    async fn evict(&self) -> anyhow::Result<usize> {
        if self.node().await?["spec"]["unschedulable"] != true {
            self.cordon(true).await?;
        }
        let pods = self
            .api
            .get(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", self.shared.place.name))
            .await?
            .success()?;
        let pods: Vec<_> = pods["items"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|pod| must_move(pod))
            .map(|pod| &pod["metadata"])
            .collect();
        for pod in pods.iter().filter(|pod| pod["deletionTimestamp"].is_null()) {
            let [namespace, name] =
                ["namespace", "name"].map(|key| pod[key].as_str().unwrap_or_default());
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name, "namespace": namespace}});
            let reply = self
                .api
                .create(&format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction"), &eviction)
                .await?;
            // A budget that allows no disruption now answers "too many requests".
            if let Err(error) = reply.success_or(StatusCode::TOO_MANY_REQUESTS) {
                tracing::debug!("cannot evict {namespace}/{name}: {error}");
            }
        }
        Ok(pods.len())
    }

    /// Fails unless the node is ready.
    async fn check(&self, may_uncordon: bool) -> anyhow::Result<()> {
        // For a while after an upgrade, the object has the word of the kubelet that was stopped.
        TcpStream::connect((Ipv4Addr::LOCALHOST, KUBELET_HEALTH_PORT))
            .await
            .context("the kubelet does not listen")?;
        let node = self.node().await?;
        let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        let ready = conditions
            .find(|condition| condition["type"] == "Ready")
            .context("the kubelet has not reported yet")?;
        if ready["status"] != "True" {
            bail!(
                "the node is not ready: {}",
                one_line(ready["message"].as_str().unwrap_or_default())
            );
        }
        // Soon after a reboot, the object still has the word of the kubelet from before.
        let boot = procfs::sys::kernel::random::boot_id()?;
        if node["status"]["nodeInfo"]["bootID"] != boot.trim() {
            bail!("the kubelet has not reported since the machine started");
        }
        if may_uncordon && !node["metadata"]["annotations"][MARK].is_null() {
            self.cordon(false).await?;
            tracing::info!("the node takes pods again");
        }
        Ok(())
    }

    async fn cordon(&self, is_on: bool) -> anyhow::Result<()> {
        let change = json!({"metadata": {"annotations": {MARK: is_on.then_some("true")}}, "spec": {"unschedulable": is_on}});
        self.api.merge(&self.path(), &change).await?.success().map(drop)
    }

    async fn node(&self) -> anyhow::Result<Value> {
        self.api.get(&self.path()).await?.success()
    }

    fn path(&self) -> String {
        format!("/api/v1/nodes/{}", self.shared.place.name)
    }
}

/// A DaemonSet would only make its pod again, and a pod that has ended runs nothing.
fn must_move(pod: &Value) -> bool {
    let mut owners = pod["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    !owners.any(|owner| owner["kind"] == "DaemonSet" || owner["kind"] == "Node")
        && !matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
}
