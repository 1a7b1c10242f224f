//! What a member needs to compare its copy of the store with the other members' copies.
//!
//! The hash covers the live records. etcd's own `HashKV` covers history too, so it is comparable only between members
//! that have compacted to the same revision and run the same version of etcd.

use etcd_client::{Client, KeyValue};
use hearth_model::{NodeId, Reason, Refusal, RosterVersion};
use hearth_pki::sha256;

use super::{Etcd, State, StoreKeys, take_in};
use crate::records::{ClusterRecord, Only, Record};

/// One copy of the store, at one revision.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Digest {
    pub hash: [u8; 32],
    /// How many of its records do not decrypt.
    pub damaged: u64,
}

#[doc(hidden)]
impl Etcd {
    /// The latest revision of this copy, once it has caught up with the leader.
    pub async fn latest_revision(&self) -> Result<i64, Refusal> {
        self.revision().await
    }

    /// The revision that this copy has now. A learner answers this too.
    pub async fn local_revision(&self) -> Result<i64, Refusal> {
        Ok(self.status().await?.revision)
    }

    pub async fn digest(&self, keys: &StoreKeys, revision: i64) -> Result<Digest, Refusal> {
        self.scan(revision).fold(keys, Digest::default(), Digest::with).await
    }

    /// By a linearizable read. `None` if the record is not there yet, or is damaged.
    pub async fn roster_version(&self, keys: &StoreKeys) -> Result<Option<RosterVersion>, Refusal> {
        let get = |path: String| {
            self.through_elections(move |client: Client| {
                let path = path.clone();
                async move { client.kv_client().get(path, None).await }
            })
        };
        // The keys are read last, so that they are no older than the record.
        let (cluster, later) =
            (get(ClusterRecord::path(&Only)).await?, get(super::cipher::KEYS_PATH.into()).await?);
        let (mut state, mut keys) = (State::default(), keys.clone());
        later.kvs().iter().for_each(|entry| keys.learn(entry));
        for entry in cluster.kvs() {
            take_in(&mut state, &keys, entry, etcd_client::EventType::Put);
        }
        Ok(state.get(&Only).map(ClusterRecord::roster_version))
    }

    pub async fn voters(&self) -> Result<Vec<NodeId>, Refusal> {
        let members = self.members().await?;
        Ok(members.iter().filter(|member| member.voter).filter_map(|member| member.node).collect())
    }

    /// If this etcd leads, has the first of these voters lead that will.
    pub async fn step_down(&self, successors: &[NodeId]) -> Result<(), Refusal> {
        if !self.status().await?.is_leader {
            return Ok(());
        }
        for member in self.members().await? {
            let may_lead = member.voter && member.node.is_some_and(|id| successors.contains(&id));
            if may_lead && self.hand_over(member.id).await.is_ok() {
                return Ok(());
            }
        }
        Err(Refusal::new(Reason::Unavailable, "no other member takes over as leader"))
    }
}

impl Digest {
    fn with(self, entry: &KeyValue, keys: &StoreKeys) -> Self {
        let revisions = [entry.create_revision(), entry.mod_revision(), entry.version()];
        let numbers = [revisions.as_slice(), &[entry.lease(), entry.key().len() as i64]].concat();
        let numbers = numbers.into_iter().flat_map(i64::to_be_bytes).collect::<Vec<_>>();
        let hash = sha256(&[self.hash.as_slice(), &numbers, entry.key(), entry.value()].concat());
        let is_damaged = keys.open(entry).is_some_and(|opened| opened.is_err());
        Self { hash, damaged: self.damaged + u64::from(is_damaged) }
    }
}
