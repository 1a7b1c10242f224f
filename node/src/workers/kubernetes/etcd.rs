//! Kubernetes' own etcd. It is run as Hearth's is: on Unix sockets, with its peers' traffic carried by the daemon.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use hearth_curator::{Etcd, maintain_etcd};
use hearth_model::{Reason, Refusal};
use hearth_supervisor::{Context, Group, runnable};
use tokio::time::{Instant, sleep};

use super::order::Order;
use super::programs::{Programs, pause};
use super::{Shared, machine, members};
use crate::etcd::{CLEAN_EXIT, CLIENT_SOCKET, Launch, Start, check_version};
use crate::net::KubernetesPeers;

/// In its data directory, once it has answered. Until then the data may be of a first start that was cut off.
const HAS_SERVED: &str = "served";
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long it may be silent before it is started again.
const HUNG: Duration = Duration::from_mins(2);

pub(super) fn has_served(dir: &Path) -> bool {
    dir.join(HAS_SERVED).exists()
}

pub(super) fn client_socket() -> PathBuf {
    sockets().join(CLIENT_SOCKET)
}

pub(super) async fn client() -> Result<Etcd, Refusal> {
    Etcd::at(&client_socket()).await
}

fn sockets() -> PathBuf {
    machine::run_file("etcd")
}

pub(super) async fn run(state: (Shared, Programs), context: Context) -> anyhow::Result<()> {
    let (shared, mut published) = (&state.0, None);
    let (mut changes, mut had_peers) = (shared.nodes.subscribe(), None::<bool>);
    loop {
        changes.mark_unchanged();
        let nodes = shared.nodes.wait().await;
        let members = nodes
            .all
            .iter()
            .filter(|(_, node)| !node.is_suspended)
            .filter_map(|(id, node)| Some((*id, node.peer.clone()?)));
        let peers = KubernetesPeers {
            cluster_id: shared.cluster_id,
            sockets: sockets(),
            members: members.collect(),
        };
        let has_peers = peers.members.len() > 1 || shared.orders.borrow().members.all().count() > 1;
        if shared.worker.peers.kubernetes.get().as_deref() != Some(&peers) {
            shared.worker.peers.kubernetes.publish_in(&mut published, Arc::new(peers));
        }
        // The timing that suits a sole member is not safe with peers.
        if had_peers.is_none_or(|had| has_peers && !had) {
            context.stop_child("process").await;
            let process = runnable(&(state.clone(), has_peers), run_process);
            context.spawn_group(
                Group::new()
                    .with("process", process)
                    .with("members", runnable(shared, members::run)),
            )?;
            had_peers = Some(has_peers);
        }
        context.healthy();
        changes.changed().await?;
    }
}

async fn run_process(
    ((shared, programs), has_peers): ((Shared, Programs), bool),
    context: Context,
) -> anyhow::Result<()> {
    let (layout, id) = (shared.worker.disk.layout(), shared.worker.node_id);
    let (dir, output) = (machine::etcd_dir(layout), &shared.worker.output);
    let has_log = hearth_files::list(&dir.join("member/wal"))?
        .iter()
        .any(|file| file.extension().is_some_and(|end| end == "wal"));
    let start = if has_served(&dir) && has_log {
        Start::Resume
    } else {
        wait_for_first_start(&shared).await?
    };
    let launch = Launch {
        program: programs.path("bin/etcd"),
        data: dir.clone(),
        sockets: sockets(),
        node_id: id,
        quota: shared.worker.etcd_quota,
        has_peers,
        start,
    };
    launch.prepare()?;
    let error = tokio::select! {
        biased;
        ended = launch.process().run(&context) => match ended {
            Ok(()) => return Ok(()),
            Err(error) => error,
        },
        Err(error) = watch_over(&shared, &dir, &context) => error,
    };
    // The other members and the cluster's record must both say that this one is out.
    if error.to_string().contains(CLEAN_EXIT) && !is_listed(&shared, &shared.orders.borrow()) {
        machine::move_etcd_aside(layout)?;
        output.note(|facts| facts.wants_etcd_data = true);
    }
    Err(error)
}

fn is_listed(shared: &Shared, order: &Order) -> bool {
    order.is_founder || order.members.all().any(|id| id == shared.worker.node_id)
}

/// Waits until this node is to make the first data, or the members have made room for it.
async fn wait_for_first_start(shared: &Shared) -> anyhow::Result<Start> {
    let (mut orders, id) = (shared.orders.clone(), shared.worker.node_id);
    machine::move_etcd_aside(shared.worker.disk.layout())?;
    shared.worker.output.note(|facts| facts.wants_etcd_data = true);
    loop {
        let order = orders.borrow_and_update().clone();
        if order.is_founder {
            return Ok(Start::New(format!("kubernetes-{}", shared.cluster_id)));
        }
        if order.members.learners.contains(&id) {
            return Ok(Start::Join(order.members.all().collect()));
        }
        if order.members.voters.contains(&id) && order.members.voters.len() <= 2 {
            bail!(
                "its data is missing, and too few other controllers have it to form a quorum; a new cluster is never made in its place"
            );
        }
        orders.changed().await?;
    }
}

/// Notes that etcd has answered, says whether it leads, and keeps its database in shape.
async fn watch_over(shared: &Shared, dir: &Path, context: &Context) -> anyhow::Result<Infallible> {
    let etcd = client().await?.with_data_dir(dir);
    let (mut leads, mut served, mut answered) = (None, Instant::now(), None::<Instant>);
    loop {
        match etcd.status().await {
            Ok(status) => {
                check_version(&status.version)?;
                if !has_served(dir) {
                    hearth_files::replace(&dir.join(HAS_SERVED), &[])?;
                }
                shared.worker.output.note(|facts| facts.wants_etcd_data = false);
                context.healthy();
                if status.is_leader != leads.is_some() {
                    leads = status.is_leader.then(|| shared.leads.publish(()));
                }
                if let Err(refusal) =
                    maintain_etcd(&etcd, &status, shared.worker.etcd_quota, None).await
                {
                    tracing::warn!("{refusal}");
                    sleep(CHECK_INTERVAL * 10).await;
                }
                sleep(CHECK_INTERVAL).await;
                (served, answered) = (Instant::now(), Some(Instant::now()));
            }
            // Before it has a quorum, a starting etcd answers nothing, and is not to blame for that.
            Err(refusal)
                if refusal.reason == Reason::TimedOut
                    && answered.is_some_and(|time| time.elapsed() > HUNG) =>
            {
                bail!("etcd has stopped answering, and is started again")
            }
            Err(_) => {
                leads = None;
                pause(served).await;
            }
        }
    }
}
