//! Kubernetes' own etcd. It is run as Hearth's is: on Unix sockets, with its peers' traffic carried by the daemon.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{anyhow, bail};
use hearth_curator::{Etcd, maintain_etcd};
use hearth_model::{NodeId, Reason, Refusal};
use hearth_supervisor::{Context, Group, runnable};
use tokio::time::{Instant, sleep};

use super::order::Order;
use super::programs::{Programs, pause};
use super::{Shared, data, machine, members};
use crate::etcd::{CLEAN_EXIT, CLIENT_SOCKET, Launch, Start, check_version, may_be_damage};
use crate::net::KubernetesPeers;

/// In its data directory, once it has answered. Until then the data may be of a first start that was cut off.
const HAS_SERVED: &str = "served";
/// Likewise for a founder, until that is on record as a voter. Another controller may yet take its place.
const HAS_FOUNDED: &str = "founded";
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long it may be silent before it is started again.
const HUNG: Duration = Duration::from_mins(2);
/// This many failures, with no run this long between them, put its data under suspicion.
const DAMAGE_FAILURES: u32 = 3;
const GOOD_RUN: Duration = Duration::from_mins(1);

#[derive(Clone)]
struct Process {
    shared: Shared,
    programs: Programs,
    has_peers: bool,
    /// In a row, of the kind that damaged data would cause.
    failures: Arc<AtomicU32>,
}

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
            let process = runnable(
                &Process {
                    shared: shared.clone(),
                    programs: state.1.clone(),
                    has_peers,
                    failures: Arc::default(),
                },
                run_process,
            );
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
    Process { shared, programs, has_peers, failures }: Process,
    context: Context,
) -> anyhow::Result<()> {
    let (layout, id) = (shared.worker.disk.layout(), shared.worker.node_id);
    let (dir, output) = (machine::etcd_dir(layout), &shared.worker.output);
    let has_log = hearth_files::list(&dir.join("member/wal"))?
        .iter()
        .any(|file| file.extension().is_some_and(|end| end == "wal"));
    let is_whole = has_served(&dir)
        || dir.join(HAS_FOUNDED).exists() && is_founding(&shared, &shared.orders.borrow());
    let start =
        if is_whole && has_log { Start::Resume } else { wait_for_first_start(&shared).await? };
    let (is_new, is_own) =
        (matches!(start, Start::New(_)), !has_served(&dir) && !matches!(start, Start::Join(_)));
    let started = Instant::now();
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
        () = replaced(&shared, &dir), if is_own => anyhow!("another controller makes the first data"),
        ended = launch.process().run(&context) => match ended {
            Ok(()) => return Ok(()),
            Err(error) => error,
        },
        Err(error) = watch_over(&shared, &dir, is_new, &context) => error,
    };
    let words = format!("{error:#}");
    let is_suspect = may_be_damage(&words) && started.elapsed() < GOOD_RUN;
    let in_a_row = if is_suspect { failures.load(Ordering::Relaxed) + 1 } else { 0 };
    failures.store(in_a_row % DAMAGE_FAILURES, Ordering::Relaxed);
    // The other members and the cluster's record must both say that this one is out.
    let is_out = words.contains(CLEAN_EXIT) && !is_listed(&shared, &shared.orders.borrow());
    if is_out || in_a_row >= DAMAGE_FAILURES && others_have_quorum(&shared) {
        machine::move_etcd_aside(layout)?;
        output.note(|facts| facts.wants_etcd_data = true);
    }
    Err(error)
}

/// Whether data that this node has made itself is the cluster's. A learner's place is in another controller's etcd.
fn is_founding(shared: &Shared, order: &Order) -> bool {
    order.is_founder || order.members.voters.contains(&shared.worker.node_id)
}

/// Resolves if another controller takes this one's place as the founder.
async fn replaced(shared: &Shared, dir: &Path) {
    let mut orders = shared.orders.clone();
    if orders.wait_for(|order| !is_founding(shared, order)).await.is_err() || has_served(dir) {
        std::future::pending().await
    }
}

/// Whether the other voters have a quorum by themselves, and so can give this one their data.
fn others_have_quorum(shared: &Shared) -> bool {
    let (voters, nodes) =
        (shared.orders.borrow().members.voters.clone(), shared.nodes.get().unwrap_or_default());
    let works = |id: &&NodeId| {
        **id != shared.worker.node_id && nodes.all.get(id).is_some_and(|node| node.has_working_etcd)
    };
    nodes.is_current && voters.iter().filter(works).count() * 2 > voters.len()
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
                "its data is missing, and too few other controllers have it to form a quorum; see `ctl kubernetes restore`"
            );
        }
        orders.changed().await?;
    }
}

/// Notes that etcd has answered, says whether it leads, and keeps its database in shape.
async fn watch_over(
    shared: &Shared,
    dir: &Path,
    is_new: bool,
    context: &Context,
) -> anyhow::Result<Infallible> {
    let etcd = client().await?.with_data_dir(dir);
    if is_new {
        etcd.serving().await;
        let first_data = shared.orders.borrow().first_data;
        if let Some(artifact) = first_data {
            data::load(shared, &etcd, artifact).await?;
        }
        hearth_files::replace(&dir.join(HAS_FOUNDED), &[])?;
    }
    let (mut leads, mut served, mut answered) = (None, Instant::now(), None::<Instant>);
    loop {
        match etcd.status().await {
            Ok(status) => {
                check_version(&status.version)?;
                if !has_served(dir) {
                    let order = shared.orders.borrow().clone();
                    if !order.is_founder
                        && (is_founding(shared, &order) || !dir.join(HAS_FOUNDED).exists())
                    {
                        hearth_files::replace(&dir.join(HAS_SERVED), &[])?;
                    }
                }
                shared.worker.output.note(|facts| facts.wants_etcd_data = false);
                context.healthy();
                if status.is_leader != leads.is_some() {
                    leads = status.is_leader.then(|| shared.leads.publish(()));
                }
                // The API servers compact it, and a backup needs the history that they leave.
                if status.is_full
                    && let Err(refusal) =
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
