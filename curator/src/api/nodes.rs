use std::collections::{BTreeSet, HashSet};

use hearth_model::{LabelChange, NodeId, Power, Reason, Refusal, Selector};
use hearth_proto::v1::node_service_server::NodeService;
use hearth_proto::v1::*;
use tonic::Request;

use super::node_change::Departure;
use super::node_view::NodeViews;
use super::{Handlers, Outbox, PAGE, Replies, Reply, reply};
use crate::Curator;
use crate::audit::Target;
use crate::gate::Authorized;
use crate::records::{NodeRecord, PowerOrder};
use crate::rules::{nodes, references};
use crate::store::Txn;

#[tonic::async_trait]
impl NodeService for Handlers {
    type ListNodesStream = Replies<ListNodesResponse>;

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Reply<Self::ListNodesStream> {
        reply(async {
            let selector = request.get_ref().selector.parse()?;
            let nodes = NodeViews::of(&self.store().cached())?.matching(&selector);
            Ok(self.pages(Authorized::of(&request)?, nodes, |nodes| ListNodesResponse { nodes }))
        })
        .await
    }

    type WatchNodesStream = Replies<WatchNodesResponse>;

    async fn watch_nodes(
        &self,
        request: Request<WatchNodesRequest>,
    ) -> Reply<Self::WatchNodesStream> {
        reply(async {
            let selector = request.get_ref().selector.parse()?;

            Ok(self.stream(Authorized::of(&request)?, |curator, outbox| {
                watch(curator, selector, outbox)
            }))
        })
        .await
    }

    async fn get_nodes(&self, request: Request<GetNodesRequest>) -> Reply<GetNodesResponse> {
        reply(async {
            let state = self.store().cached();
            let ids = references::resolve_all(&state, &request.get_ref().nodes, |_| None)?;
            let views = NodeViews::of(&state)?;
            Ok(GetNodesResponse {
                nodes: ids.into_iter().filter_map(|id| views.in_full(id)).collect(),
            })
        })
        .await
    }

    async fn label_node(&self, request: Request<LabelNodeRequest>) -> Reply<LabelNodeResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let LabelNodeRequest { node, set, remove } = request.into_inner();
            let change = LabelChange::new(set.try_into()?, remove)?;

            let id = references::resolve(&self.store().cached(), &node)?;
            let target = Target::node(&self.store().cached(), id);
            let label = |txn: &mut Txn| nodes::label(txn, id, &change, who.role()?);
            let changed = self.audited(&who, target, label).await?;
            Ok(LabelNodeResponse {
                changed,
                node: NodeViews::of(&self.store().cached())?.view(id, &Selector::default()),
            })
        })
        .await
    }

    async fn approve_nodes(
        &self,
        request: Request<ApproveNodesRequest>,
    ) -> Reply<ApproveNodesResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.get_ref());
            let changes =
                self.change(&who, &asked.nodes, "is approved", Departure::No, nodes::approve);
            Ok(ApproveNodesResponse { changes: changes.await? })
        })
        .await
    }

    async fn add_role(&self, request: Request<AddRoleRequest>) -> Reply<AddRoleResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.get_ref());
            let changes = self.set_role(&who, &asked.nodes, &asked.role, true);
            Ok(AddRoleResponse { changes: changes.await? })
        })
        .await
    }

    async fn remove_role(&self, request: Request<RemoveRoleRequest>) -> Reply<RemoveRoleResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.get_ref());
            let changes = self.set_role(&who, &asked.nodes, &asked.role, false);
            Ok(RemoveRoleResponse { changes: changes.await? })
        })
        .await
    }

    async fn suspend_nodes(
        &self,
        request: Request<SuspendNodesRequest>,
    ) -> Reply<SuspendNodesResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.get_ref());
            let changes =
                self.change(&who, &asked.nodes, "is suspended", Departure::No, nodes::suspend);
            Ok(SuspendNodesResponse { changes: changes.await? })
        })
        .await
    }

    async fn resume_nodes(
        &self,
        request: Request<ResumeNodesRequest>,
    ) -> Reply<ResumeNodesResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.get_ref());
            let changes =
                self.change(&who, &asked.nodes, "is resumed", Departure::No, nodes::resume);
            Ok(ResumeNodesResponse { changes: changes.await? })
        })
        .await
    }

    async fn decommission_nodes(
        &self,
        request: Request<DecommissionNodesRequest>,
    ) -> Reply<DecommissionNodesResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.get_ref());
            let changes = self.decommission(&who, &asked.nodes);
            Ok(DecommissionNodesResponse { changes: changes.await? })
        })
        .await
    }

    async fn delete_nodes(
        &self,
        request: Request<DeleteNodesRequest>,
    ) -> Reply<DeleteNodesResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.get_ref());
            let changes =
                self.change(&who, &asked.nodes, "is deleted", Departure::No, nodes::delete);
            Ok(DeleteNodesResponse { changes: changes.await? })
        })
        .await
    }

    async fn reboot_node(&self, request: Request<RebootNodeRequest>) -> Reply<RebootNodeResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.into_inner());
            let order = PowerOrder { action: Power::Reboot, instance: asked.instance };
            Ok(RebootNodeResponse { changes: self.order_power(&who, asked.node, order).await? })
        })
        .await
    }

    async fn power_off_node(
        &self,
        request: Request<PowerOffNodeRequest>,
    ) -> Reply<PowerOffNodeResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.into_inner());
            let order = PowerOrder { action: Power::Off, instance: asked.instance };
            Ok(PowerOffNodeResponse { changes: self.order_power(&who, asked.node, order).await? })
        })
        .await
    }
}

async fn watch(
    curator: Curator,
    selector: Selector,
    outbox: Outbox<WatchNodesResponse>,
) -> Result<(), Refusal> {
    let mut feed = curator.store().changes().node_feed();
    let mut due: BTreeSet<NodeId> =
        curator.store().cached().all::<NodeRecord>().map(|(id, _)| *id).collect();
    let (mut shown, mut synced) = (HashSet::new(), false);
    loop {
        let mut page = WatchNodesResponse::default();
        {
            let state = curator.store().cached();
            let views = NodeViews::of(&state)?;
            for id in std::iter::from_fn(|| due.pop_first()).take(PAGE) {
                match views.view(id, &selector) {
                    Some(node) => {
                        shown.insert(id);
                        page.nodes.push(node);
                    }
                    None => page.removed.extend(shown.take(&id).map(|id| id.to_string())),
                }
            }
        }
        page.synced = synced || due.is_empty();
        if page.synced != synced || !page.nodes.is_empty() || !page.removed.is_empty() {
            synced = page.synced;
            outbox.send(page).await?;
        }
        if due.is_empty() {
            let behind = |_| {
                Refusal::new(Reason::Unavailable, "the reader fell too far behind; watch again")
            };
            due.insert(feed.recv().await.map_err(behind)?);
        }
    }
}
