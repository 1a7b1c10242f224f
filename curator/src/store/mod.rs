//! The records in etcd, encrypted, behind a cache that one watch keeps current.
//!
//! A rule reads the cache through a [`Txn`]. [`Store::transact`] commits what the rule writes, if nothing that it
//! has read has changed since.

mod batcher;
mod blocking;
mod changes;
mod cipher;
pub(crate) mod damage;
mod digest;
mod etcd;
mod maintenance;
mod node_index;
mod rekey;
mod scan;
mod state;
mod txn;

use std::collections::BTreeSet;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use anyhow::{Context as _, bail};
use batcher::{BatchTask, WriteBatcher};
pub(crate) use blocking::{in_background, lock};
use changes::Changes;
pub use cipher::StoreKeys;
pub use digest::Digest;
pub(crate) use etcd::is_compacted;
pub use etcd::{Etcd, EtcdStatus};
use etcd_client::{EventType, KeyValue, WatchStream};
use hearth_backup::check_format_level;
use hearth_model::{Invalid, Reason, Refusal};
pub use maintenance::{EtcdMember, check_etcd_version, peer_url};
pub(crate) use state::State;
use tokio::sync::watch;
pub(crate) use txn::{Plan, Put, Txn};

use crate::records::{Concern, FormatRecord, MemberRecord, Only};

/// How often a rule may lose a race before its caller is told to come back.
const MAX_ATTEMPTS: usize = 64;

#[derive(Clone)]
pub(crate) struct Store(Arc<Inner>);

struct Inner {
    etcd: Etcd,
    /// It changes only while `state` is locked for writing.
    keys: watch::Sender<Arc<StoreKeys>>,
    batcher: WriteBatcher,
    state: RwLock<State>,
    /// Closed once the follower has gone.
    revision: watch::Receiver<i64>,
    changes: Arc<Changes>,
    /// Rules that have lost a race try again one at a time, or n callers would make n² tries.
    retry_turn: tokio::sync::Mutex<()>,
    /// Each rule that is under way holds a clone.
    under_way: Arc<()>,
}

/// The task that keeps a store's cache current, and sends its reads and writes.
pub(crate) struct Follower {
    store: Store,
    batch_task: BatchTask,
    watch: WatchStream,
    revision: watch::Sender<i64>,
}

impl Store {
    pub async fn open(etcd: Etcd, mut keys: StoreKeys) -> anyhow::Result<(Self, Follower)> {
        let state = load(&etcd, &mut keys).await?;
        let keys = watch::Sender::new(Arc::new(keys));
        state.single::<FormatRecord>()?;
        let watch = etcd.watch_after(state.revision).await?;
        let (sender, revision) = watch::channel(state.revision);
        let (state, changes, retry_turn) =
            (RwLock::new(state), Changes::new(), tokio::sync::Mutex::new(()));
        let (batcher, batch_task) = WriteBatcher::new();
        let under_way = Arc::default();
        let inner = Inner { etcd, keys, batcher, state, revision, changes, retry_turn, under_way };
        let store = Self(Arc::new(inner));
        Ok((store.clone(), Follower { store, batch_task, watch, revision: sender }))
    }

    /// The records, perhaps a moment old. Not to be held across an await.
    pub fn cached(&self) -> RwLockReadGuard<'_, State> {
        self.0.state.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until the cache has every change made, by any curator, before this call.
    pub async fn sync(&self) -> Result<(), Refusal> {
        self.reach(self.0.batcher.revision().await?).await
    }

    /// Runs a rule, as often as it takes, and commits what it writes.
    ///
    /// The answer never rests on a stale cache: a write is confirmed by its transaction, and an
    /// answer with no write, a refusal too, is worked out again after a linearizable read.
    pub async fn transact<T>(
        &self,
        rule: impl Fn(&mut Txn) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let (mut current, mut turn, _counted) = (false, None, self.0.under_way.clone());
        for _ in 0..MAX_ATTEMPTS {
            let (outcome, plan) = {
                let state = self.cached();
                let mut txn = Txn::new(&state);
                let outcome = rule(&mut txn);
                (txn.check_whole().and(outcome), txn.into_plan())
            };
            if outcome.is_err() || plan.writes.is_empty() {
                if current {
                    return outcome;
                }
                self.sync().await?;
            } else {
                let (committed, revision) =
                    if plan.writes.values().flatten().any(|put| put.lease != 0) {
                        // A lease that has run out would fail a whole batch.
                        Box::pin(self.0.etcd.commit(plan, &self.keys())).await?
                    } else {
                        self.0.batcher.commit(plan).await?
                    };
                self.reach(revision).await?;
                if committed {
                    return outcome;
                }
                if turn.is_none() {
                    turn = Some(self.0.retry_turn.lock().await);
                }
            }
            current = true;
        }
        let message = "too many other callers are changing the same records; try again";
        Err(Refusal::new(Reason::Unavailable, message))
    }

    /// Runs a rule on the cache, and throws away what it writes. The answer may be a moment old.
    pub fn dry_run<T>(&self, rule: impl FnOnce(&mut Txn) -> T) -> T {
        rule(&mut Txn::new(&self.cached()))
    }

    /// As [`Self::transact`], for a rule that returns whether it has work, and mostly has none. The rule is
    /// tried on the cache first, so that having no work costs etcd nothing.
    pub async fn transact_if_needed(
        &self,
        rule: impl Fn(&mut Txn) -> Result<bool, Refusal>,
    ) -> Result<bool, Refusal> {
        // Boxed, or every node's session would keep room for a transaction.
        Ok(self.dry_run(&rule)? && Box::pin(self.transact(&rule)).await?)
    }

    /// How many calls of [`Self::transact`] have yet to return.
    pub fn backlog(&self) -> usize {
        Arc::strong_count(&self.0.under_way) - 1
    }

    pub fn changes(&self) -> &Arc<Changes> {
        &self.0.changes
    }

    pub fn keys(&self) -> Arc<StoreKeys> {
        self.0.keys.borrow().clone()
    }

    pub fn etcd(&self) -> &Etcd {
        &self.0.etcd
    }

    async fn reach(&self, revision: i64) -> Result<(), Refusal> {
        let mut cached = self.0.revision.clone();
        let reached = etcd::in_time(cached.wait_for(|cached| *cached >= revision)).await?;
        reached.map(drop).map_err(|_| batcher::stopping())
    }
}

impl Follower {
    pub async fn run(self) -> anyhow::Result<()> {
        let inner = &self.store.0;
        tokio::select! {
            never = self.batch_task.run(&inner.etcd, || self.store.keys()) => match never {},
            ended = inner.follow(self.watch, self.revision) => ended,
        }
    }
}

impl Inner {
    async fn follow(
        &self,
        mut watch: WatchStream,
        reached: watch::Sender<i64>,
    ) -> anyhow::Result<()> {
        loop {
            let batch =
                watch.message().await.map_err(etcd::describe)?.context("etcd ended the watch")?;
            if batch.canceled() {
                bail!("etcd cancelled the watch: {}", batch.cancel_reason());
            }
            let mut state = self.state.write().unwrap_or_else(PoisonError::into_inner);
            let mut concerns = BTreeSet::new();
            for event in batch.events() {
                let entry = event.kv().context("etcd sent an event with no key")?;
                if entry.key() == cipher::KEYS_PATH.as_bytes() {
                    self.keys.send_modify(|keys| Arc::make_mut(keys).learn(entry));
                }
                let concern = take_in(&mut state, &self.keys.borrow(), entry, event.event_type());
                check_level(&state)?;
                // A member's address is in everyone's directory.
                if matches!(concern, Concern::Node(id) if state.get::<MemberRecord>(&id).is_some())
                {
                    concerns.insert(Concern::Everyone);
                }
                concerns.insert(concern);
                state.revision = entry.mod_revision();
            }
            let revision = state.revision;
            drop(state);
            reached.send_replace(revision);
            concerns.into_iter().for_each(|concern| self.changes.announce(concern));
        }
    }
}

/// Reads the whole store once, and any later key with it.
pub(crate) async fn load(etcd: &Etcd, keys: &mut StoreKeys) -> anyhow::Result<State> {
    let (mut scan, mut state) = (etcd.scan(0), State::default());
    while let Some(page) = scan.next_page().await? {
        for entry in &page {
            keys.learn(entry);
            take_in(&mut state, keys, entry, EventType::Put);
        }
    }
    state.revision = scan.revision;
    // Records of a higher level would only look damaged.
    check_level(&state)?;
    Ok(state)
}

fn take_in(state: &mut State, keys: &StoreKeys, entry: &KeyValue, event: EventType) -> Concern {
    if entry.key() == cipher::KEYS_PATH.as_bytes() {
        state.keys_revision = if event == EventType::Put { entry.mod_revision() } else { 0 };
        return Concern::Everyone;
    }
    let was_damaged = !state.damaged.is_empty()
        && state.damaged.remove(&entry.key().escape_ascii().to_string()).is_some();
    let revision = entry.mod_revision();
    let taken = match event {
        EventType::Put => keys
            .open(entry)
            .map(|opened| opened.and_then(|(path, json)| state.apply(path, revision, Some(&json)))),
        EventType::Delete => {
            entry.key_str().ok().and_then(|path| state.apply(path, revision, None).ok()).map(Ok)
        }
    };
    match taken {
        Some(Err(_)) => {
            state.note_damage(entry.key(), revision);
            Concern::Everyone
        }
        _ if was_damaged => Concern::Everyone,
        Some(Ok(concern)) => concern,
        None => Concern::NoOne,
    }
}

pub(crate) fn check_level(state: &State) -> Result<(), Invalid> {
    state.get::<FormatRecord>(&Only).map_or(Ok(()), |format| check_format_level(format.level))
}

/// A store as level 1 wrote it, and its records in the clear. The file never changes: a later level
/// gets one of its own.
#[cfg(test)]
pub(crate) fn golden() -> (State, serde_json::Map<String, serde_json::Value>) {
    read_golden(include_str!("../../golden/store-1.json"))
}

#[cfg(test)]
pub(crate) fn read_golden(file: &str) -> (State, serde_json::Map<String, serde_json::Value>) {
    #[derive(serde::Deserialize)]
    struct Golden {
        keys: StoreKeys,
        values: std::collections::BTreeMap<String, hearth_pki::Bytes>,
        records: serde_json::Map<String, serde_json::Value>,
    }
    let golden: Golden = serde_json::from_str(file).unwrap();
    let mut state = State::default();
    for (path, value) in &golden.values {
        state.apply(path, 1, Some(&golden.keys.decrypt(path, &value.0).unwrap())).unwrap();
    }
    (state, golden.records)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LATER: [&str; 5] = [
        include_str!("../../golden/store-1-admission.json"),
        include_str!("../../golden/store-1-artifacts.json"),
        include_str!("../../golden/store-1-attestation.json"),
        include_str!("../../golden/store-1-images.json"),
        include_str!("../../golden/store-1-services.json"),
    ];

    #[test]
    fn a_level_one_store_opens_whole() {
        for (state, records) in LATER.map(read_golden).into_iter().chain([golden()]) {
            let read = state.tables().dump();
            assert_eq!(read.len(), records.len());
            for (path, record) in &records {
                assert_kept(record, &read[path]);
            }
            check_level(&state).unwrap();
        }
    }

    #[test]
    fn later_records_are_stored_as_they_were() {
        for golden in [
            include_str!("../../golden/records-1-documents.json"),
            include_str!("../../golden/records-1-kubernetes.json"),
            include_str!("../../golden/records-1-links.json"),
            include_str!("../../golden/records-1-machines.json"),
            include_str!("../../golden/records-1-rights.json"),
            include_str!("../../golden/records-1-rotation.json"),
            include_str!("../../golden/records-1-shipping.json"),
            include_str!("../../golden/records-1-sso.json"),
            include_str!("../../golden/records-1-updates.json"),
        ] {
            let mut state = State::default();
            for (path, record) in &serde_json::from_str::<serde_json::Map<_, _>>(golden).unwrap() {
                state.apply(path, 1, Some(record.to_string().as_bytes())).unwrap();
                assert_kept(record, &state.tables().dump()[path]);
            }
        }
    }

    #[test]
    fn fuzz_records() {
        let records =
            LATER.map(read_golden).into_iter().chain([golden()]).flat_map(|(_, records)| records);
        let samples: Vec<_> = records.map(|(path, record)| format!("{path}\n{record}")).collect();
        hearth_fuzz::fuzz(&samples, |bytes| {
            let (text, mut state) = (String::from_utf8_lossy(bytes), State::default());
            let (path, json) = text.split_once('\n').unwrap_or_default();
            let is_accepted = state.apply(path, 1, Some(json.as_bytes())).is_ok();
            let written = state.tables().dump();
            for (path, record) in &written {
                state.apply(path, 2, Some(record.to_string().as_bytes())).unwrap();
            }
            assert_eq!(state.tables().dump(), written);
            is_accepted && !written.is_empty()
        });
    }

    /// Records may gain fields.
    fn assert_kept(old: &serde_json::Value, new: &serde_json::Value) {
        match old.as_object() {
            Some(fields) => fields.iter().for_each(|(name, field)| assert_kept(field, &new[name])),
            None => assert_eq!(old, new),
        }
    }

    #[test]
    fn a_higher_level_is_refused() {
        let mut state = State::default();
        state.apply("/hearth/format", 1, Some(br#"{"level":2}"#)).unwrap();
        assert!(check_level(&state).unwrap_err().to_string().contains("upgrade hearthd"));
    }
}
