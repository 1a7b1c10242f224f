//! What users do to nodes. `node_view` shows a node, and `node_change` applies a rule to many.

use std::collections::{BTreeSet, HashSet};

use hearth_model::{LabelChange, NodeId, Power, Reason, Refusal, Selector};
use hearth_proto::v1::*;

use super::node_view::NodeViews;
use super::{Call, Outbox, PAGE, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::records::{NodeRecord, PowerOrder};
use crate::rules::nodes::Departure;
use crate::rules::{nodes, references};
use crate::store::{Store, Txn};

serve! { node_service_server::NodeService:
    list_nodes(ListNodesRequest) -> ListNodesResponse as ListNodesStream;
    watch_nodes(WatchNodesRequest) -> WatchNodesResponse as WatchNodesStream;
    get_nodes(GetNodesRequest) -> GetNodesResponse;
    label_node(LabelNodeRequest) -> LabelNodeResponse;
    approve_nodes(ApproveNodesRequest) -> ApproveNodesResponse;
    add_role(AddRoleRequest) -> AddRoleResponse;
    remove_role(RemoveRoleRequest) -> RemoveRoleResponse;
    suspend_nodes(SuspendNodesRequest) -> SuspendNodesResponse;
    resume_nodes(ResumeNodesRequest) -> ResumeNodesResponse;
    decommission_nodes(DecommissionNodesRequest) -> DecommissionNodesResponse;
    delete_nodes(DeleteNodesRequest) -> DeleteNodesResponse;
    reboot_node(RebootNodeRequest) -> RebootNodeResponse;
    power_off_node(PowerOffNodeRequest) -> PowerOffNodeResponse;
}

serve! { label_service_server::LabelService:
    label_nodes(LabelNodesRequest) -> LabelNodesResponse;
}

async fn list_nodes(call: Call, asked: ListNodesRequest) -> StreamReply<ListNodesResponse> {
    let selector = asked.selector.parse()?;
    let nodes = NodeViews::of(&call.store.cached(), call.who.scope()?)?.matching(&selector);
    call.pages(nodes, |nodes| ListNodesResponse { nodes })
}

async fn watch_nodes(call: Call, asked: WatchNodesRequest) -> StreamReply<WatchNodesResponse> {
    let selector = asked.selector.parse()?;
    let scope = call.who.scope()?.clone();
    call.stream(|outbox| watch(call.store.clone(), scope, selector, outbox))
}

async fn get_nodes(call: Call, asked: GetNodesRequest) -> Reply<GetNodesResponse> {
    let state = call.store.cached();
    let ids = references::resolve_all(&state, call.who.scope()?, &asked.nodes, |_| None)?;
    let views = NodeViews::of(&state, call.who.scope()?)?;
    Ok(GetNodesResponse { nodes: ids.into_iter().filter_map(|id| views.in_full(id)).collect() })
}

async fn label_node(call: Call, asked: LabelNodeRequest) -> Reply<LabelNodeResponse> {
    let LabelNodeRequest { node, set, remove } = asked;
    let change = LabelChange::new(set.try_into()?, remove)?;

    let id = references::resolve(&call.store.cached(), call.who.scope()?, &node)?;
    let target = Target::node(&call.store.cached(), id);
    let label = |txn: &mut Txn| nodes::label(txn, id, &change, call.who.rights()?);
    let changed = call.audited(target, label).await?;
    let node =
        NodeViews::of(&call.store.cached(), call.who.scope()?)?.view(id, &Selector::default());
    Ok(LabelNodeResponse { changed, node })
}

async fn label_nodes(call: Call, asked: LabelNodesRequest) -> Reply<LabelNodesResponse> {
    let (change, rights) =
        (LabelChange::new(asked.set.try_into()?, asked.remove)?, call.who.rights()?);
    let label = |txn: &mut Txn, id, _| nodes::label(txn, id, &change, rights);
    Ok(LabelNodesResponse {
        changes: call.change_any(&asked.nodes, "is labelled", Departure::No, label).await?,
    })
}

async fn approve_nodes(call: Call, asked: ApproveNodesRequest) -> Reply<ApproveNodesResponse> {
    let changes = call.change(&asked.nodes, "is approved", Departure::No, nodes::approve);
    Ok(ApproveNodesResponse { changes: changes.await? })
}

async fn add_role(call: Call, asked: AddRoleRequest) -> Reply<AddRoleResponse> {
    let changes = call.set_role(&asked.nodes, &asked.role, true);
    Ok(AddRoleResponse { changes: changes.await? })
}

async fn remove_role(call: Call, asked: RemoveRoleRequest) -> Reply<RemoveRoleResponse> {
    let changes = call.set_role(&asked.nodes, &asked.role, false);
    Ok(RemoveRoleResponse { changes: changes.await? })
}

async fn suspend_nodes(call: Call, asked: SuspendNodesRequest) -> Reply<SuspendNodesResponse> {
    let changes = call.change(&asked.nodes, "is suspended", Departure::No, nodes::suspend);
    Ok(SuspendNodesResponse { changes: changes.await? })
}

async fn resume_nodes(call: Call, asked: ResumeNodesRequest) -> Reply<ResumeNodesResponse> {
    let changes = call.change(&asked.nodes, "is resumed", Departure::No, nodes::resume);
    Ok(ResumeNodesResponse { changes: changes.await? })
}

async fn decommission_nodes(
    call: Call,
    asked: DecommissionNodesRequest,
) -> Reply<DecommissionNodesResponse> {
    let changes = call.decommission(&asked.nodes);
    Ok(DecommissionNodesResponse { changes: changes.await? })
}

async fn delete_nodes(call: Call, asked: DeleteNodesRequest) -> Reply<DeleteNodesResponse> {
    let changes = call.change(&asked.nodes, "is deleted", Departure::No, nodes::delete);
    Ok(DeleteNodesResponse { changes: changes.await? })
}

async fn reboot_node(call: Call, asked: RebootNodeRequest) -> Reply<RebootNodeResponse> {
    let order = PowerOrder { action: Power::Reboot, instance: asked.instance };
    Ok(RebootNodeResponse { changes: call.order_power(asked.node, order).await? })
}

async fn power_off_node(call: Call, asked: PowerOffNodeRequest) -> Reply<PowerOffNodeResponse> {
    let order = PowerOrder { action: Power::Off, instance: asked.instance };
    Ok(PowerOffNodeResponse { changes: call.order_power(asked.node, order).await? })
}

async fn watch(
    store: Store,
    scope: Selector,
    selector: Selector,
    outbox: Outbox<WatchNodesResponse>,
) -> Result<(), Refusal> {
    let mut feed = store.changes().node_feed();
    let mut due: BTreeSet<NodeId> = store.cached().all::<NodeRecord>().map(|(id, _)| *id).collect();
    let (mut shown, mut synced) = (HashSet::new(), false);
    loop {
        let mut page = WatchNodesResponse::default();
        {
            let state = store.cached();
            let views = NodeViews::of(&state, &scope)?;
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
