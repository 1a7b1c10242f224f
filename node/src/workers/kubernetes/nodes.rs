//! Follows the curator's list of Kubernetes' nodes. The last list stays while there is no curator.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use hearth_client::Client;
use hearth_model::{Address, Invalid, NodeId, PodCidr, Refusal};
use hearth_pki::PublicKey;
use hearth_proto::convert::list_from_wire;
use hearth_proto::v1::{self, WatchKubernetesNodesRequest};
use hearth_supervisor::{Backoff, Context, Published};

use super::Shared;

#[derive(Clone, Default)]
pub(super) struct Nodes {
    pub all: BTreeMap<NodeId, Arc<Node>>,
    /// Whether a curator is sending the changes. Nothing is deleted by a list that is not.
    pub is_current: bool,
}

#[derive(PartialEq)]
pub(super) struct Node {
    pub name: String,
    pub is_controller: bool,
    pub has_pods: bool,
    pub is_suspended: bool,
    pub pod_cidr: PodCidr,
    pub address: Option<Ipv4Addr>,
    pub wireguard_key: Vec<u8>,
    /// Only controllers are told the rest.
    pub labels: BTreeMap<String, String>,
    /// There if it runs etcd.
    pub peer: Option<(PublicKey, Address)>,
    pub wants_etcd_data: bool,
    pub has_working_etcd: bool,
}

impl TryFrom<v1::KubernetesNode> for Node {
    type Error = Invalid;

    fn try_from(wire: v1::KubernetesNode) -> Result<Self, Invalid> {
        Ok(Self {
            name: wire.name,
            is_controller: wire.is_controller,
            has_pods: wire.has_pods,
            is_suspended: wire.is_suspended,
            pod_cidr: wire.pod_cidr.parse()?,
            address: wire.address.parse().ok(),
            wireguard_key: wire.wireguard_key,
            labels: wire.labels,
            peer: wire.join_key.as_slice().try_into().ok().zip(wire.endpoint.parse().ok()),
            wants_etcd_data: wire.wants_etcd_data,
            has_working_etcd: wire.has_working_etcd,
        })
    }
}

pub(super) async fn run(shared: Shared, context: Context) -> anyhow::Result<()> {
    let (mut inbox, mut published) = (shared.worker.inbox.clone(), None);
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
    loop {
        let (connection, _) = inbox.wait().await;
        let on_list = || {
            backoff.reset();
            context.healthy();
        };
        tokio::select! {
            Err(refusal) = follow(&connection.client, &shared, &mut published, on_list) => {
                tracing::debug!("the list of nodes has stopped: {refusal}");
            }
            () = connection.ended() => {}
        }
        if let Some(last) = shared.nodes.get() {
            shared.nodes.publish_in(
                &mut published,
                Arc::new(Nodes { all: last.all.clone(), is_current: false }),
            );
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
}

async fn follow(
    client: &Client,
    shared: &Shared,
    published: &mut Option<Published<Arc<Nodes>>>,
    mut on_list: impl FnMut(),
) -> Result<Infallible, Refusal> {
    let watch = async |curator: hearth_client::Connection| {
        curator.kubernetes().watch_kubernetes_nodes(WatchKubernetesNodesRequest {}).await
    };
    let (mut stream, mut nodes) = (
        client.call("WatchKubernetesNodes", watch).await?,
        Nodes { is_current: true, ..Default::default() },
    );
    loop {
        let message = client.next(&mut stream).await?;
        for node in message.nodes {
            nodes.all.insert(node.id.parse()?, Arc::new(node.try_into()?));
        }
        for id in list_from_wire::<NodeId>(&message.removed)? {
            nodes.all.remove(&id);
        }
        if !message.is_partial {
            shared.nodes.publish_in(published, Arc::new(nodes.clone()));
            on_list();
        }
    }
}
