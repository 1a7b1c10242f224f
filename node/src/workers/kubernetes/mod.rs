//! Runs this node's parts of Kubernetes: the upstream programs, unchanged, as children.
//!
//! [`parts`] starts and stops them as the [`order`] says. With no curator they stay as they are. Pods belong to
//! containerd's shims and not to the tree, so they outlast the daemon.

mod api;
mod authorizer;
mod control_plane;
mod credentials;
mod data;
mod drain;
mod etcd;
mod images;
mod machine;
mod members;
mod netlink;
mod network;
mod nodes;
mod objects;
mod order;
mod parts;
mod pods;
mod preflight;
mod programs;
mod proxy;
mod report;
mod worker;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use hearth_model::NodeId;
use hearth_supervisor::{Context, Latest, Tree};
use order::{Assigned, Order, Place};
pub(crate) use report::Kubernetes;
use tokio::sync::watch;

use super::artifacts::ArtifactStatuses;
use crate::net::Peers;
use crate::session::Inbox;
use crate::state::Disk;
use crate::status::StatusBoard;

/// For ending the pods, beyond the usual time to stop.
const LAST_WORK: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub(super) struct Worker {
    pub inbox: Inbox<Assigned>,
    pub node_id: NodeId,
    pub disk: Disk,
    pub status: StatusBoard,
    pub tree: Tree,
    pub peers: Arc<Peers>,
    pub artifacts: ArtifactStatuses,
    pub may_be_root: bool,
    pub is_image: bool,
    pub etcd_quota: u64,
    /// Whether the pods must end when this worker does, because storage closes or the machine goes down.
    pub takes_pods_along: Arc<dyn Fn() -> bool + Send + Sync>,
    pub output: Kubernetes,
}

/// What the runnables of one cluster and one place share. Each channel has one writer.
#[derive(Clone)]
struct Shared {
    worker: Worker,
    cluster_id: u64,
    place: Place,
    address: Ipv4Addr,
    /// The last order, which outlasts the connection.
    orders: watch::Receiver<Order>,
    credentials: Latest<Arc<credentials::Credentials>>,
    nodes: Latest<Arc<nodes::Nodes>>,
    /// There while the local etcd leads.
    leads: Latest<()>,
}

pub(super) async fn run(worker: Worker, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let (stop, mut inbox) = (context.stop_signal_with(LAST_WORK), worker.inbox.clone());
    let work = async {
        let orders = watch::Sender::new(next_order(&mut inbox).await);
        let follow = async {
            loop {
                inbox.changed().await;
                let order = next_order(&mut inbox).await;
                orders.send_if_modified(|old| std::mem::replace(old, order) != *old);
            }
        };
        // Boxed, so that a node with no Kubernetes keeps no room for it.
        tokio::select! {
            ended = Box::pin(parts::run(&worker, orders.subscribe(), &context)) => ended,
            ended = Box::pin(report::run(&worker, context.path())) => ended,
            never = follow => never,
        }
    };
    tokio::select! {
        ended = work => return ended,
        () = stop.raised() => {}
    }
    if (worker.takes_pods_along)() && worker.output.is_present() {
        let (layout, unplugged) = (worker.disk.layout().clone(), Box::pin(network::remove()).await);
        tokio::task::spawn_blocking(move || machine::release(&layout)).await?.and(unplugged)?;
    }
    Ok(())
}

async fn next_order(inbox: &mut Inbox<Assigned>) -> Order {
    loop {
        if let (_, Assigned(Some(order))) = inbox.wait().await {
            return order;
        }
        inbox.changed().await;
    }
}
