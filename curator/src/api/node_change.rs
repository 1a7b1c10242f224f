//! Applying one rule to many nodes.

use std::time::Duration;

use hearth_model::{NodeId, Reason, Refusal, Role};
use hearth_proto::v1::{KeyHolder, NodeChange};
use jiff::Timestamp;

use super::{Call, Reply};
use crate::audit::Target;
use crate::records::{MemberRecord, PowerOrder, TombstoneRecord};
use crate::rules::nodes::Departure;
use crate::rules::{members, nodes, plan, policy, references, scope};
use crate::store::{State, Txn};

/// This many of the largest records fit etcd's limits for a request: 1.5 MiB, and 128 comparisons.
pub(super) const NODES_PER_TRANSACTION: usize = 8;
/// How long a call waits for members to leave, and then for the others to drop their keys.
const MEMBERS_WAIT: Duration = Duration::from_secs(3);

impl Call {
    /// As [`Self::change_any`], and leaves members to admins.
    pub(super) async fn change(
        &self,
        references: &[String],
        done: &str,
        departure: Departure,
        rule: impl Fn(&mut Txn, NodeId, Timestamp) -> Reply<bool>,
    ) -> Reply<Vec<NodeChange>> {
        let rule = |txn: &mut Txn, id, now| {
            policy::check_node(txn, id, self.who.role()?).and_then(|()| rule(txn, id, now))
        };
        self.change_any(references, done, departure, rule).await
    }

    /// Tries the rule on every node, and applies it only if it refuses none.
    pub(super) async fn change_any(
        &self,
        references: &[String],
        done: &str,
        departure: Departure,
        rule: impl Fn(&mut Txn, NodeId, Timestamp) -> Reply<bool>,
    ) -> Reply<Vec<NodeChange>> {
        let now = Timestamp::now();
        let rule = |txn: &mut Txn, id, now| {
            self.who.set_target(&Target::node(txn.unguarded(), id));
            scope::check_node(txn, self.who.scope()?, id)?;
            rule(txn, id, now)
        };
        let ids = {
            let state = self.store.cached();
            // A deleted node's id gets as far as the rule, so that a deletion can be repeated.
            let deleted = |reference: &str| {
                reference.parse().ok().filter(|id| state.get::<TombstoneRecord>(id).is_some())
            };
            let ids = references::resolve_all(&state, self.who.scope()?, references, deleted)?;
            ids.iter().try_for_each(|id| rule(&mut Txn::new(&state), *id, now).map(drop))?;
            ids
        };
        let mut changes = Vec::new();
        for batch in ids.chunks(NODES_PER_TRANSACTION) {
            let apply = |txn: &mut Txn| -> Reply<Vec<_>> {
                self.who.confirm(txn)?;
                departure.check(txn, &ids, &self.members.alive(txn.unguarded()))?;
                let one = |id: &NodeId| {
                    let (name, changed) = (txn.unguarded().name(id), rule(txn, *id, now)?);
                    if changed {
                        self.who.event().record(txn, &Target::named(*id, &name));
                    }
                    Ok(NodeChange { id: id.to_string(), name, changed, key_holders: Vec::new() })
                };
                batch.iter().map(one).collect()
            };
            for change in self.store.transact(apply).await? {
                if change.changed {
                    tracing::info!("node {} ({}) {done}", change.id, change.name);
                }
                changes.push(change);
            }
        }
        Ok(changes)
    }

    pub(super) async fn set_role(
        &self,
        references: &[String],
        role: &str,
        has: bool,
    ) -> Reply<Vec<NodeChange>> {
        let role: Role = role.parse()?;
        let departure = Departure::by_role(&role, has);
        let done = format!("{} the role {role}", if has { "gets" } else { "loses" });
        self.change(references, &done, departure, |txn, id, now| {
            policy::check_roles(txn.unguarded(), &[role.clone()].into(), self.who.role()?)?;
            nodes::set_role(txn, id, &role, has, now)
        })
        .await
    }

    pub(super) async fn order_power(
        &self,
        node: String,
        order: PowerOrder,
    ) -> Reply<Vec<NodeChange>> {
        let done = format!("is told to {}", order.action);
        let rule = |txn: &mut Txn, id, _| nodes::order_power(txn, id, order);
        self.change(&[node], &done, Departure::No, rule).await
    }

    pub(super) async fn decommission(&self, references: &[String]) -> Reply<Vec<NodeChange>> {
        let mut changes = self
            .change(references, "is decommissioned", Departure::Cluster, nodes::decommission)
            .await?;
        let ids =
            changes.iter().map(|change| change.id.parse()).collect::<Result<Vec<NodeId>, _>>()?;
        if !self.soon(|state| ids.iter().all(|id| state.get::<MemberRecord>(id).is_none())).await {
            let view = self.members.view().await?;
            let doing =
                plan::next(&self.store.cached(), &view).map(|(_, words)| words).unwrap_or_default();
            let message = format!(
                "a member is decommissioned once it is out of etcd. The removal continues by itself: {doing}"
            );
            return Err(Refusal::new(Reason::Unavailable, message));
        }
        self.soon(|state| {
            let alive = self.members.alive(state);
            let mut holders = ids.iter().flat_map(|id| members::key_holders(state, *id));
            !holders.any(|holder| alive.contains(&holder))
        })
        .await;
        // etcd's history still has the unlock keys. If this fails, its hourly compaction drops them.
        let revision = self.store.cached().revision;
        let compacted =
            tokio::time::timeout(MEMBERS_WAIT, self.store.etcd().compact(revision)).await;
        if !matches!(compacted, Ok(Ok(()))) {
            tracing::debug!("no compaction after decommissioning: {compacted:?}");
        }
        let state = self.store.cached();
        for (change, id) in changes.iter_mut().zip(ids) {
            let holder = |id: NodeId| KeyHolder { id: id.to_string(), name: state.name(&id) };
            change.key_holders = members::key_holders(&state, id).into_iter().map(holder).collect();
        }
        Ok(changes)
    }

    /// Whether the members' records meet a condition within a moment.
    async fn soon(&self, holds: impl Fn(&State) -> bool) -> bool {
        let mut subscription = self.store.changes().subscribe(None);
        let wait = async {
            while !holds(&self.store.cached()) {
                subscription.changed().await;
            }
        };
        tokio::time::timeout(MEMBERS_WAIT, wait).await.is_ok()
    }
}
