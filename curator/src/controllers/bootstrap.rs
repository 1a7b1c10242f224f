//! The one transaction that makes a cluster. The first node runs it before it starts its curator.

use anyhow::ensure;
use hearth_model::{
    Address, ClusterConfig, ClusterId, Labels, NodeName, NodeState, Refusal, Role, StorageMode,
    TpmUsage,
};
use hearth_pki::succession::Anchor;
use hearth_pki::{
    Authority, CaBundle, Certificate, ClaimSecret, ClusterUnlockKey, PublicKey, RecoveryPublicKey,
    Subject, Validity,
};
use jiff::Timestamp;

use crate::audit::{AuditEvent, Target};
use crate::records::*;
use crate::rules::{certificates, successions};
use crate::store::{self, Etcd, StoreKeys, Txn};

/// A cluster that is to be made. This is `hearth-node`'s way in; programs use its `BootstrapData`.
#[doc(hidden)]
pub struct NewCluster {
    pub id: ClusterId,
    pub config: ClusterConfig,
    pub owner_key: PublicKey,
    pub recovery_key: RecoveryPublicKey,
    pub claim_secret: ClaimSecret,
    pub node: FirstNode,
}

#[doc(hidden)]
pub struct FirstNode {
    pub name: NodeName,
    pub address: Address,
    pub join_key: PublicKey,
    pub node_key: PublicKey,
    pub cluster_unlock_key: ClusterUnlockKey,
    pub labels: Labels,
    /// Besides `consensus`.
    pub roles: std::collections::BTreeSet<Role>,
    pub tpm_usage: TpmUsage,
    pub storage: StorageMode,
}

/// What the first node takes from the new cluster.
#[doc(hidden)]
pub struct CreatedCluster {
    pub ca_bundle: CaBundle,
    pub anchor: Option<Anchor>,
    pub certificate: Certificate,
}

impl NewCluster {
    /// Writes the cluster's first records, unless an earlier try has. The answer is the same either way.
    pub async fn create(&self, etcd: &Etcd, keys: &StoreKeys) -> anyhow::Result<CreatedCluster> {
        let mut state = store::load(etcd, &mut keys.clone()).await?;
        if state.get::<ClusterRecord>(&Only).is_none() && state.damaged.is_empty() {
            let mut txn = Txn::new(&state);
            self.write(&mut txn, Timestamp::now())?;
            etcd.commit(txn.into_plan(), keys).await?;
            state = store::load(etcd, &mut keys.clone()).await?;
        }
        let (found, id) = (state.single::<ClusterRecord>()?.id, self.node.join_key.node_id());
        ensure!(
            found == self.id,
            "etcd's data belongs to another cluster, {found}, and was not changed"
        );
        let node =
            state.get::<NodeRecord>(&id).and_then(|node| Some((node.node_key, node.certificate?)));
        let (key, validity) =
            node.ok_or_else(|| anyhow::anyhow!("the store has lost the first node's record"))?;
        let ca_bundle = state.single::<AuthorityRecord>()?.bundle.clone();
        let certificate = certificates::sign(&state, &Subject::Node(id), &key, validity)?;
        let anchor =
            Anchor::find(&ca_bundle.pins(), &Vec::from_iter(successions::last(&state).cloned()));
        Ok(CreatedCluster { ca_bundle, anchor, certificate })
    }

    #[deprecated(note = "use `create`")]
    pub async fn found(&self, etcd: &Etcd, keys: &StoreKeys) -> anyhow::Result<CreatedCluster> {
        self.create(etcd, keys).await
    }

    fn write(&self, txn: &mut Txn, now: Timestamp) -> Result<(), Refusal> {
        let signer = Authority::generate(&self.config.domain)?;
        let cluster = ClusterRecord {
            id: self.id,
            epoch: 1,
            roster_generation: 1,
            created: now,
            config: self.config.clone(),
            restored: None,
            restored_epoch: None,
        };
        let owner = OwnerRecord {
            key: self.owner_key,
            generation: 1,
            claim_secret: self.claim_secret.clone(),
            recovery_key: self.recovery_key.clone(),
            rotated: None,
        };
        txn.put(&Only, &FormatRecord { level: FORMAT_LEVEL });
        txn.put(&Only, &cluster);
        successions::put(txn, successions::first(cluster.epoch, &signer, &owner));
        txn.put(&Only, &AuthorityRecord::new(signer));
        txn.put(&Only, &owner);
        self.node.write(txn, &cluster, now);
        txn.describe(format_args!("first node: {}; owner key: {}", self.node.name, self.owner_key));
        AuditEvent::by_cluster("cluster.create").record(txn, &Target::new(self.id));
        Ok(())
    }
}

impl FirstNode {
    /// Makes it the cluster's sole member.
    pub(crate) fn write(&self, txn: &mut Txn, cluster: &ClusterRecord, now: Timestamp) {
        let node = NodeRecord {
            name: self.name.clone(),
            state: NodeState::Up,
            suspended: false,
            join_key: self.join_key,
            node_key: self.node_key,
            cluster_unlock_key: Some(self.cluster_unlock_key.clone()),
            unlock_key_version: Default::default(),
            other_unlock_keys: Vec::new(),
            labels: self.labels.clone(),
            // They come from the owner's own file.
            claimed_labels: Default::default(),
            roles: self.roles.iter().cloned().chain([Role::consensus()]).collect(),
            tpm_usage: self.tpm_usage,
            storage: self.storage,
            token: None,
            registration: None,
            registered: now,
            certificate: Some(Validity::starting(now, cluster.config.certificate_lifetime)),
            left_roster: None,
            power: None,
        };
        let (id, since) = (self.join_key.node_id(), cluster.roster_generation);
        txn.put(&id, &node);
        txn.put(&id, &StatusRecord::new(self.address.clone(), now));
        txn.put(&id, &MemberRecord { since, roster_confirmed: since, ..Default::default() });
    }
}
