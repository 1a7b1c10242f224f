//! Writing a backup to a fresh etcd, as a new epoch with one member.

use std::collections::BTreeMap;

use anyhow::ensure;
use hearth_model::{NodeId, NodeState, Refusal, Role, format_time};
use hearth_pki::{RecoveryKey, RestoreScope};
use jiff::Timestamp;
use zeroize::Zeroizing;

use super::Backup;
use crate::audit::{AuditEvent, Target};
use crate::controllers::bootstrap::FirstNode;
use crate::records::*;
use crate::rules::{nodes, successions, unlock_keys};
use crate::store::{self, Etcd, Plan, Put, StoreKeys, Txn};

/// The restored cluster's one member.
#[doc(hidden)]
pub enum SoleMember {
    New(Box<FirstNode>),
    Survivor(NodeId),
}

impl Backup {
    /// The roster generation with which a restore of this backup begins.
    #[doc(hidden)]
    pub fn next_generation(&self) -> Result<u64, Refusal> {
        Ok(self.state.single::<ClusterRecord>()?.roster_generation + 1)
    }

    /// With the recovery key, the nodes come back even if they have followed a rotation since the backup.
    #[doc(hidden)]
    pub async fn restore(
        &self,
        etcd: &Etcd,
        keys: &StoreKeys,
        epoch: u64,
        member: &SoleMember,
        recovery_key: Option<&RecoveryKey>,
    ) -> anyhow::Result<()> {
        let put = |json: &str| Some(Put { json: Zeroizing::new(json.into()), lease: 0 });
        let mut records: BTreeMap<_, _> = self
            .contents
            .records
            .iter()
            .map(|(path, json)| (path.clone(), put(json.get())))
            .collect();
        records.extend(self.changes(epoch, member, recovery_key)?.writes);
        let mut records = records.into_iter().filter_map(|(path, put)| Some((path, None, put?)));
        while let Some(batch) = Plan::batch(&mut records) {
            etcd.commit(batch, keys).await?;
        }
        let written = store::load(etcd, &mut keys.clone()).await?;
        ensure!(
            written.damaged.is_empty(),
            "the records in etcd differ from the records that were just written"
        );
        Ok(())
    }

    fn changes(
        &self,
        epoch: u64,
        member: &SoleMember,
        recovery_key: Option<&RecoveryKey>,
    ) -> anyhow::Result<Plan> {
        let (state, mut txn) = (&self.state, Txn::new(&self.state));
        let since = self.next_generation()?;
        let cluster = ClusterRecord {
            epoch,
            roster_generation: since,
            restored: Some(self.contents.taken),
            restored_epoch: Some(self.summary.epoch),
            ..state.single::<ClusterRecord>()?.clone()
        };
        txn.put(&Only, &cluster);
        let taken = format_time(self.contents.taken);
        txn.describe(format_args!("epoch {epoch}, from data of {taken}"));
        AuditEvent::by_cluster("cluster.restore").record(&mut txn, &Target::new(cluster.id));
        let origin = recovery_key.and_then(|key| {
            let vouched = successions::vouch_for_restore(&mut txn, epoch, key);
            vouched
                .inspect_err(|why| {
                    tracing::warn!("{why}, so nodes that have a later CA will not come back")
                })
                .ok()
        });
        let epochs = unlock_keys::restore_epochs(self.summary.epoch..epoch);
        // A lost member that returns does so as a worker, and no wish is left to hold the cluster up.
        for (id, node) in state.all::<NodeRecord>() {
            let (mut node, was_member) = (node.clone(), state.get::<MemberRecord>(id));
            if let Some((key, origin)) = recovery_key.zip(origin) {
                let scopes = epochs.iter().map(|epoch| RestoreScope { origin, epoch: *epoch });
                let keys: Vec<_> = scopes
                    .filter_map(|scope| scope.key_for_owner(key, &node.node_key).ok())
                    .collect();
                unlock_keys::add_others(&mut node, keys);
                txn.put(id, &node);
            }
            if node.roles.remove(&Role::consensus()) || was_member.is_some() {
                // No roster counts against it, and it may report all of a member's artifacts.
                node.left_roster = node.left_roster.or(was_member.map(|_| 0));
                let is_final = was_member.is_some_and(|member| member.decommission);
                txn.put(id, &if is_final { nodes::decommissioned(node) } else { node });
                txn.delete::<MemberRecord>(id);
                txn.delete::<EvictionRecord>(id);
            }
        }
        match member {
            SoleMember::New(node) => node.write(&mut txn, &cluster, Timestamp::now()),
            SoleMember::Survivor(id) => {
                let mut node = txn
                    .get::<NodeRecord>(id)
                    .cloned()
                    .ok_or_else(|| anyhow::anyhow!("the store has no record of this node"))?;
                ensure!(
                    node.state == NodeState::Up,
                    "this node is {}; recover another member, or a backup",
                    node.state
                );
                node.roles.insert(Role::consensus());
                txn.put_leased(id, &node, 0);
                let member = MemberRecord { since, roster_confirmed: since, ..Default::default() };
                txn.put_leased(id, &member, 0);
            }
        }
        Ok(txn.into_plan())
    }
}
