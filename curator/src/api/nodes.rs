use std::collections::{BTreeSet, HashSet};

use hearth_model::{LabelChange, NodeId, Reason, Refusal, Selector};
use hearth_proto::v1::node_service_server::NodeService;
use hearth_proto::v1::*;
use jiff::Timestamp;
use tonic::Request;

use super::node_view::{matching, view};
use super::{Handlers, Outbox, PAGE, Replies, Reply, reply};
use crate::Curator;
use crate::gate::Authorized;
use crate::records::{NodeRecord, TombstoneRecord};
use crate::rules::nodes;
use crate::store::{State, Txn};

/// This many of the largest records fit etcd's limit of 1.5 MiB a request.
const NODES_PER_TRANSACTION: usize = 16;

type Rule = fn(&mut Txn, NodeId, Timestamp) -> Result<bool, Refusal>;

#[tonic::async_trait]
impl NodeService for Handlers {
    type ListNodesStream = Replies<ListNodesResponse>;

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Reply<Self::ListNodesStream> {
        reply(async {
            let selector = request.get_ref().selector.parse()?;
            self.store().sync().await?;
            let nodes = matching(&self.store().cached(), &selector);
            Ok(self.stream(Authorized::of(&request)?, async move |_, outbox| {
                for page in nodes.chunks(PAGE) {
                    outbox.send(ListNodesResponse { nodes: page.into() }).await?;
                }
                Ok(())
            }))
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
            self.store().sync().await?;
            Ok(self.stream(Authorized::of(&request)?, |curator, outbox| {
                watch(curator, selector, outbox)
            }))
        })
        .await
    }

    async fn get_nodes(&self, request: Request<GetNodesRequest>) -> Reply<GetNodesResponse> {
        reply(async {
            self.store().sync().await?;
            let state = self.store().cached();
            let ids =
                distinct(&request.get_ref().nodes, |reference| nodes::resolve(&state, reference))?;
            Ok(GetNodesResponse {
                nodes: ids
                    .into_iter()
                    .filter_map(|id| view(&state, id, &Selector::default()))
                    .collect(),
            })
        })
        .await
    }

    async fn label_node(&self, request: Request<LabelNodeRequest>) -> Reply<LabelNodeResponse> {
        reply(async {
            let LabelNodeRequest { node, set, remove } = request.into_inner();
            let change = LabelChange::new(set.try_into()?, remove)?;
            self.store().sync().await?;
            let id = nodes::resolve(&self.store().cached(), &node)?;
            let changed = self.store().transact(|txn| nodes::label(txn, id, &change)).await?;
            Ok(LabelNodeResponse {
                changed,
                node: view(&self.store().cached(), id, &Selector::default()),
            })
        })
        .await
    }

    async fn approve_nodes(
        &self,
        request: Request<ApproveNodesRequest>,
    ) -> Reply<ApproveNodesResponse> {
        let changes = self.change(&request.get_ref().nodes, "approved", nodes::approve);
        reply(async { Ok(ApproveNodesResponse { changes: changes.await? }) }).await
    }

    async fn suspend_nodes(
        &self,
        request: Request<SuspendNodesRequest>,
    ) -> Reply<SuspendNodesResponse> {
        let changes = self.change(&request.get_ref().nodes, "suspended", nodes::suspend);
        reply(async { Ok(SuspendNodesResponse { changes: changes.await? }) }).await
    }

    async fn resume_nodes(
        &self,
        request: Request<ResumeNodesRequest>,
    ) -> Reply<ResumeNodesResponse> {
        let changes = self.change(&request.get_ref().nodes, "resumed", nodes::resume);
        reply(async { Ok(ResumeNodesResponse { changes: changes.await? }) }).await
    }

    async fn decommission_nodes(
        &self,
        request: Request<DecommissionNodesRequest>,
    ) -> Reply<DecommissionNodesResponse> {
        reply(async {
            let changes = self
                .change(&request.get_ref().nodes, "decommissioned", nodes::decommission)
                .await?;
            // etcd's history still has the unlock keys. If this fails, its hourly compaction drops them.
            let revision = self.store().cached().revision;
            if let Err(refusal) = self.store().etcd().compact(revision).await {
                tracing::debug!("no compaction after decommissioning: {refusal}");
            }
            Ok(DecommissionNodesResponse { changes })
        })
        .await
    }

    async fn delete_nodes(
        &self,
        request: Request<DeleteNodesRequest>,
    ) -> Reply<DeleteNodesResponse> {
        let changes = self.change(&request.get_ref().nodes, "deleted", nodes::delete);
        reply(async { Ok(DeleteNodesResponse { changes: changes.await? }) }).await
    }
}

impl Handlers {
    /// Tries the rule on every node, and applies it only if it refuses none.
    async fn change(
        &self,
        references: &[String],
        done: &str,
        rule: Rule,
    ) -> Result<Vec<NodeChange>, Refusal> {
        self.store().sync().await?;
        let now = Timestamp::now();
        let ids = {
            let state = self.store().cached();
            // A deleted node's id gets as far as the rule, so that a deletion can be repeated.
            let deleted = |reference: &str| {
                reference.parse().ok().filter(|id| state.get::<TombstoneRecord>(id).is_some())
            };
            let ids = distinct(references, |reference| {
                deleted(reference).map_or_else(|| nodes::resolve(&state, reference), Ok)
            })?;
            ids.iter().try_for_each(|id| rule(&mut Txn::new(&state), *id, now).map(drop))?;
            ids
        };
        let mut changes = Vec::new();
        for batch in ids.chunks(NODES_PER_TRANSACTION) {
            let apply = |txn: &mut Txn| -> Result<Vec<_>, Refusal> {
                let one = |id: &NodeId| {
                    Ok(NodeChange {
                        id: id.to_string(),
                        name: name_of(txn.unguarded(), id),
                        changed: rule(txn, *id, now)?,
                    })
                };
                batch.iter().map(one).collect()
            };
            for change in self.store().transact(apply).await? {
                if change.changed {
                    tracing::info!("node {} ({}) is {done}", change.id, change.name);
                }
                changes.push(change);
            }
        }
        Ok(changes)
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
        for id in std::iter::from_fn(|| due.pop_first()).take(PAGE) {
            match view(&curator.store().cached(), id, &selector) {
                Some(node) => {
                    shown.insert(id);
                    page.nodes.push(node);
                }
                None => page.removed.extend(shown.take(&id).map(|id| id.to_string())),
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

fn distinct(
    references: &[String],
    resolve: impl Fn(&str) -> Result<NodeId, Refusal>,
) -> Result<Vec<NodeId>, Refusal> {
    let mut ids =
        references.iter().map(|reference| resolve(reference)).collect::<Result<Vec<_>, _>>()?;
    let mut seen = HashSet::new();
    ids.retain(|id| seen.insert(*id));
    Ok(ids)
}

fn name_of(state: &State, id: &NodeId) -> String {
    let name = state.get::<NodeRecord>(id).map(|node| &node.name);
    name.or(state.get::<TombstoneRecord>(id).map(|tombstone| &tombstone.name))
        .map(ToString::to_string)
        .unwrap_or_default()
}
