//! Records that are in etcd and cannot be read.
//!
//! A damaged record is not the same as an absent record. A rule that reads a damaged record is refused, unless the
//! cluster can work without that record. Everything else is served as usual.

use std::collections::BTreeMap;

use etcd_client::{Client, Compare, CompareOp, TxnOp};
use hearth_model::{Reason, Refusal};

use super::{State, Store, Txn};
use crate::records::*;

/// Their loss lets no one in and strands no node, and most are written again in time.
const DISPENSABLE: [&str; 15] = [
    ServiceHistoryRecord::KIND,
    AuditRecord::KIND,
    RefusalRecord::KIND,
    StatusRecord::KIND,
    PresenceRecord::KIND,
    LockRecord::KIND,
    PermitRecord::KIND,
    EvictionRecord::KIND,
    UpkeepRecord::KIND,
    LastBackupRecord::KIND,
    HostSerialRecord::KIND,
    RemoteBackupRecord::KIND,
    AuditCursorRecord::KIND,
    ApplyLockRecord::KIND,
    LastApplyRecord::KIND,
];

const MAX_LISTED: usize = 1000;

/// By path. The damage may be in the path itself, so that is escaped.
pub(crate) type Damaged = BTreeMap<String, DamagedEntry>;

#[derive(Clone)]
pub(crate) struct DamagedEntry {
    pub key: Vec<u8>,
    pub revision: i64,
}

pub(crate) fn is_dispensable(path: &str) -> bool {
    DISPENSABLE.contains(&path.split('/').nth(2).unwrap_or_default())
}

pub(crate) fn refusal(path: &str) -> Refusal {
    Refusal::new(Reason::Failed, format!("the record {path} is damaged; see `ctl cluster repair`"))
}

/// For a record without which no curator answers, so that `ctl` cannot repair it.
pub(crate) fn refusal_to_serve(path: &str) -> Refusal {
    let message = format!(
        "the record {path} is damaged, and no curator can serve without it; on a sole member, replace etcd's data \
         with a good copy, or restore a backup with `hearthd recover --from`"
    );
    Refusal::new(Reason::Failed, message)
}

impl State {
    pub fn is_damaged<T: Record>(&self, id: &T::Id) -> bool {
        !self.damaged.is_empty() && self.damaged.contains_key(&T::path(id))
    }

    pub fn require_whole<T: Record>(&self, id: &T::Id) -> Result<(), Refusal> {
        if self.is_damaged::<T>(id) { Err(refusal(&T::path(id))) } else { Ok(()) }
    }

    pub fn damaged_paths(&self) -> Vec<String> {
        self.damaged.keys().take(MAX_LISTED).cloned().collect()
    }

    /// The damaged records of one kind.
    pub fn damaged_ids<T: Record>(&self) -> impl Iterator<Item = T::Id> {
        self.damaged.keys().filter_map(|path| {
            path.strip_prefix("/hearth/")?.strip_prefix(T::KIND)?.strip_prefix('/')?.parse().ok()
        })
    }
}

impl Store {
    /// Deletes a record if it is still the damaged one. Its key need not be text, so no rule can do this.
    pub async fn drop_damaged(&self, path: &str) -> Result<(), Refusal> {
        let txn = self.cached().damaged.get(path).map(|DamagedEntry { key, revision }| {
            etcd_client::Txn::new()
                .when([Compare::mod_revision(key.clone(), CompareOp::Equal, *revision)])
                .and_then([TxnOp::delete(key.clone(), None)])
        });
        if let Some(txn) = txn {
            let send = |client: Client| {
                let txn = txn.clone();
                async move { client.kv_client().txn(txn).await }
            };
            self.etcd().through_elections(send).await?;
        }
        self.sync().await
    }

    /// Writes again each record that has gone bad in etcd since the cache read it. This is for a sole
    /// member: with others, the write would compare a revision that only this copy has.
    pub async fn repair_from_cache(&self) -> Result<(), Refusal> {
        self.sync().await?;
        let revision = self.cached().revision;
        let mut scan = self.etcd().scan(revision);
        while let Some(page) = scan.next_page().await? {
            for entry in page.iter().filter(|entry| entry.lease() == 0) {
                let Ok(path) = entry.key_str() else { continue };
                let plan = {
                    let state = self.cached();
                    let Some(cached) =
                        state.tables().revision_of(path).filter(|at| *at <= revision)
                    else {
                        continue;
                    };
                    if cached == entry.mod_revision()
                        && self.keys().decrypt(path, entry.value()).is_ok()
                    {
                        continue;
                    }
                    let mut txn = Txn::new(&state);
                    let json = state.tables().json_of(path).unwrap_or_default();
                    txn.overwrite(path, entry.mod_revision(), json);
                    txn.into_plan()
                };
                self.etcd().commit(plan, &self.keys()).await?;
                tracing::warn!("{path} was damaged on disk, and is written again from memory");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use hearth_model::NodeId;

    use super::*;
    use crate::store::golden;

    #[test]
    fn a_rule_is_refused_only_for_a_damaged_record_that_it_needs() {
        let (mut state, _) = golden();
        let id: NodeId = *state.all::<NodeRecord>().next().unwrap().0;
        for path in [NodeRecord::path(&id), StatusRecord::path(&id)] {
            state.note_damage(path.as_bytes(), 7);
        }
        assert_eq!(state.damaged_ids::<NodeRecord>().collect::<Vec<_>>(), [id]);

        let mut txn = Txn::new(&state);
        assert!(txn.get::<StatusRecord>(&id).is_none() && txn.check_whole().is_ok());
        assert!(txn.get::<NodeRecord>(&id).is_none());
        assert!(txn.check_whole().unwrap_err().message.contains(&NodeRecord::path(&id)));
        assert_eq!(txn.into_plan().expected[&StatusRecord::path(&id)], 7);
    }
}
