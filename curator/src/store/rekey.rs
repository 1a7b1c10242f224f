//! Replacing the store key, and writing the records again under the new one.

use hearth_model::Refusal;

use super::cipher::KEYS_PATH;
use super::{Plan, Put, Store, Txn};
use crate::records::{AuditRecord, MemberRecord, NodeRecord, Record, RefusalRecord, split_path};

/// Within etcd's limits for a transaction: 128 operations, and 1.5 MiB.
const BATCH_RECORDS: usize = 100;
const BATCH_BYTES: usize = 1 << 20;

/// They have no secret, and their revisions are their order.
const LEFT_AS_THEY_ARE: [&str; 2] = [AuditRecord::KIND, RefusalRecord::KIND];

impl Store {
    /// Makes a new key for the present members, if `check` allows that. It must guard the members' records. All that
    /// this curator writes afterwards is under the new key.
    pub async fn replace_key(
        &self,
        check: impl Fn(&mut Txn) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let replace = |txn: &mut Txn| {
            check(txn)?;
            let state = txn.unguarded();
            let members = state
                .all::<MemberRecord>()
                .filter_map(|(id, _)| Some(state.get::<NodeRecord>(id)?.node_key));
            txn.overwrite(KEYS_PATH, state.keys_revision, self.keys().next_for(members)?.into());
            Ok(())
        };
        self.transact(replace).await
    }

    /// Returns once no lasting record is under an earlier key, and etcd's history has none either.
    pub async fn encrypt_again(&self) -> Result<(), Refusal> {
        self.sync().await?;
        while self.encrypt_once().await? {}
        self.sync().await?;
        let revision = self.cached().revision;
        self.etcd().compact(revision).await
    }

    /// Returns whether a batch has lost a race, so that some of its records may be left.
    async fn encrypt_once(&self) -> Result<bool, Refusal> {
        let (mut scan, keys, mut has_lost) = (self.etcd().scan(0), self.keys(), false);
        while let Some(page) = scan.next_page().await? {
            let old =
                page.iter().filter(|entry| entry.lease() == 0 && !keys.is_current(entry.value()));
            let opened =
                old.filter_map(|entry| Some((entry.mod_revision(), keys.open(entry)?.ok()?)));
            let mut due =
                opened.filter(|(_, (path, _))| !LEFT_AS_THEY_ARE.contains(&split_path(path).0));
            let mut batches = Vec::new();
            while let Some(batch) = Plan::batch(due.by_ref().map(|(revision, (path, json))| {
                (path.into(), Some(revision), Put { json, lease: 0 })
            })) {
                batches.push(batch);
            }
            for batch in batches {
                has_lost |= !self.etcd().commit(batch, &keys).await?.0;
            }
        }
        Ok(has_lost)
    }
}

impl Plan {
    /// Takes as many writes as fit one transaction, each with the revision that it is to replace. `None` if there are none.
    pub fn batch(mut writes: impl Iterator<Item = (String, Option<i64>, Put)>) -> Option<Self> {
        let (mut batch, mut bytes) = (Self::default(), 0);
        while batch.writes.len() < BATCH_RECORDS
            && bytes < BATCH_BYTES
            && let Some((path, revision, put)) = writes.next()
        {
            bytes += put.json.len();
            batch.expected.extend(revision.map(|revision| (path.clone(), revision)));
            batch.writes.insert(path, Some(put));
        }
        (!batch.writes.is_empty()).then_some(batch)
    }
}
