//! The cache: every record, decrypted, as of one revision.

use std::collections::{BTreeSet, HashMap};
use std::sync::OnceLock;

use hearth_model::{
    Address, Health, Invalid, NodeId, NodeState, Reason, Refusal, ServiceName, UserName,
};
use hearth_pki::PublicKey;

use super::Txn;
use super::damage::{self, Damaged, DamagedEntry};
use super::node_index::NodeIndex;
use crate::records::*;

#[derive(Default)]
pub(crate) struct State {
    pub revision: i64,
    /// Of the entry that has the store keys, or 0.
    pub keys_revision: i64,
    /// None of these is in a table.
    pub damaged: Damaged,
    tables: Tables,
    /// Each service, after the revision that last changed it.
    service_changes: BTreeSet<(i64, ServiceName)>,
    /// The nodes that report a failure, by the id of the revision or the update.
    failures: HashMap<u64, BTreeSet<NodeId>>,
    node_index: NodeIndex,
    /// Made when it is first needed after a change of users.
    user_keys: OnceLock<HashMap<PublicKey, UserName>>,
}

impl State {
    /// Takes in one put, or with `None` one deletion.
    pub fn apply(
        &mut self,
        path: &str,
        revision: i64,
        json: Option<&[u8]>,
    ) -> Result<Concern, Invalid> {
        if split_path(path).0 == UserRecord::KIND {
            self.user_keys.take();
        }
        match split_path(path) {
            (ServiceRecord::KIND, name) => self.apply_service(name.parse()?, path, revision, json),
            (ClusterRecord::KIND, _) => self.apply_cluster(path, revision, json),
            (TrustRecord::KIND, id) => self.apply_trust(id.parse()?, path, revision, json),
            (NodeRecord::KIND, id) => self.apply_node(id.parse()?, path, revision, json),
            (StatusRecord::KIND, id) => self.apply_status(id.parse()?, path, revision, json),
            (RotationRecord::KIND, _) => self.apply_rotation(path, revision, json),
            _ => self.tables.apply(path, revision, json),
        }
    }

    /// A copy to try changes on. It lacks the large tables that no rule reads.
    pub fn fork(&self) -> Self {
        Self {
            damaged: self.damaged.clone(),
            tables: self.tables.copy_without(&[
                AuditRecord::KIND,
                RefusalRecord::KIND,
                InventoryRecord::KIND,
            ]),
            service_changes: self.service_changes.clone(),
            failures: self.failures.clone(),
            node_index: self.node_index.clone(),
            user_keys: OnceLock::new(),
            ..*self
        }
    }

    /// Runs a rule on a [copy](Self::fork), and takes in what it writes, as if that were committed.
    pub fn pretend<T>(
        &mut self,
        rule: impl FnOnce(&mut Txn) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut txn = Txn::new(self);
        let outcome = rule(&mut txn);
        let outcome = txn.check_whole().and(outcome)?;
        let writes = txn.into_plan().writes;
        self.revision += 1;
        for (path, put) in writes {
            self.apply(&path, self.revision, put.as_ref().map(|put| put.json.as_slice()))?;
        }
        Ok(outcome)
    }

    /// A wave wakes only its own nodes.
    fn apply_rotation(
        &mut self,
        path: &str,
        revision: i64,
        json: Option<&[u8]>,
    ) -> Result<Concern, Invalid> {
        let stage = |record: &RotationRecord| (record.number, record.stage);
        let before = self.get(&Only).map(stage);
        let concern = self.tables.apply(path, revision, json)?;
        let same = self
            .get::<RotationRecord>(&Only)
            .filter(|new| Some(stage(new)) == before && new.reach != Reach::Everyone);
        Ok(same.map_or(concern, |new| Concern::Wave(new.wave.iter().copied().collect())))
    }

    fn apply_node(
        &mut self,
        id: NodeId,
        path: &str,
        revision: i64,
        json: Option<&[u8]>,
    ) -> Result<Concern, Invalid> {
        if let Some((_, old)) = NodeRecord::table(&self.tables).get(&id) {
            self.node_index.remove(id, old);
        }
        // If this fails, the old record stays, and goes back into the index.
        let outcome = self.tables.apply(path, revision, json);
        if let Some((_, node)) = NodeRecord::table(&self.tables).get(&id) {
            self.node_index.add(id, node);
        }
        outcome
    }

    fn apply_cluster(
        &mut self,
        path: &str,
        revision: i64,
        json: Option<&[u8]>,
    ) -> Result<Concern, Invalid> {
        let concern = self.tables.apply(path, revision, json)?;
        let label = self.get::<ClusterRecord>(&Only).map(|cluster| &cluster.config.site_label);
        if let Some(label) = label.filter(|label| **label != self.node_index.site_label) {
            self.node_index = NodeIndex::of(label, self.all());
        }
        Ok(concern)
    }

    /// That a listed EK has admitted its node changes no one's assignment.
    fn apply_trust(
        &mut self,
        id: TrustId,
        path: &str,
        revision: i64,
        json: Option<&[u8]>,
    ) -> Result<Concern, Invalid> {
        let ek = |state: &Self| match state.get::<TrustRecord>(&id)?.subject {
            Trusted::Ek { hash, admitted, .. } => Some((hash, admitted.is_some())),
            Trusted::Ca { .. } => None,
        };
        let before = ek(self);
        let concern = self.tables.apply(path, revision, json)?;
        Ok(match (before, ek(self)) {
            (Some((old, false)), Some((new, true))) if old == new => Concern::NoOne,
            _ => concern,
        })
    }

    /// How many nodes wait for approval.
    pub fn waiting_nodes(&self) -> usize {
        self.node_index.waiting.len()
    }

    /// The nodes whose site label has this value, whoever has set it, in the order of their ids.
    pub fn nodes_at(&self, site: &str) -> impl Iterator<Item = (&NodeId, &NodeRecord)> {
        let ids = self.node_index.sites.get(site).into_iter().flatten();
        ids.filter_map(|id| Some((id, self.get(id)?)))
    }

    fn apply_status(
        &mut self,
        id: NodeId,
        path: &str,
        revision: i64,
        json: Option<&[u8]>,
    ) -> Result<Concern, Invalid> {
        let failures = |state: &Self| -> Vec<_> {
            state.get(&id).into_iter().flat_map(StatusRecord::failures).collect()
        };
        let old = failures(self);
        let concern = self.tables.apply(path, revision, json)?;
        for failed in old {
            if self.failures.get_mut(&failed).is_some_and(|all| all.remove(&id) && all.is_empty()) {
                self.failures.remove(&failed);
            }
        }
        for failed in failures(self) {
            self.failures.entry(failed).or_default().insert(id);
        }
        Ok(concern)
    }

    /// The nodes that report a failure of the revision or the update with this id.
    pub fn failing(&self, id: u64) -> impl Iterator<Item = NodeId> {
        self.failures.get(&id).into_iter().flatten().copied()
    }

    /// A wave wakes only its own nodes, and a node looks only at the services that have changed.
    fn apply_service(
        &mut self,
        name: ServiceName,
        path: &str,
        revision: i64,
        json: Option<&[u8]>,
    ) -> Result<Concern, Invalid> {
        let rolling = |record: &ServiceRecord| {
            record.is_rolling().then_some((record.newest.id, record.earlier.len()))
        };
        let old = self
            .table::<ServiceRecord>()
            .get(&name)
            .map(|(revision, record)| (*revision, rolling(record)));
        let concern = self.tables.apply(path, revision, json)?;
        if let Some((revision, _)) = old {
            self.service_changes.remove(&(revision, name.clone()));
        }
        if json.is_some() {
            self.service_changes.insert((revision, name.clone()));
        }
        Ok(match (old, self.get::<ServiceRecord>(&name)) {
            (Some((_, Some(before))), Some(new)) if rolling(new) == Some(before) => {
                Concern::Wave(new.wave.iter().copied().collect())
            }
            _ => concern,
        })
    }

    /// The services that were written after a revision.
    pub fn services_since(&self, revision: i64) -> impl Iterator<Item = &ServiceName> {
        self.service_changes
            .iter()
            .rev()
            .take_while(move |(written, _)| *written > revision)
            .map(|(_, name)| name)
    }

    /// For the work that goes by paths, and not by kinds.
    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    pub fn table<T: Record>(&self) -> &Table<T> {
        T::table(&self.tables)
    }

    pub fn get<T: Record>(&self, id: &T::Id) -> Option<&T> {
        self.table::<T>().get(id).map(|(_, record)| record)
    }

    pub fn all<T: Record>(&self) -> impl ExactSizeIterator<Item = (&T::Id, &T)> {
        self.table::<T>().iter().map(|(id, (_, record))| (id, record))
    }

    pub fn single<T: Record<Id = Only>>(&self) -> Result<&T, Refusal> {
        self.get(&Only).ok_or_else(|| {
            if self.is_damaged::<T>(&Only) {
                return damage::refusal_to_serve(&T::path(&Only));
            }
            let message = format!(
                "the store has no {}: etcd's data is lost or damaged. A new cluster is never made in its place; restore the data",
                T::path(&Only)
            );
            Refusal::new(Reason::Failed, message)
        })
    }

    /// The user who has logged in with a key.
    pub fn user_with_key(&self, key: &PublicKey) -> Option<(&UserName, &UserRecord)> {
        let index = self.user_keys.get_or_init(|| {
            let users = self.all::<UserRecord>();
            users.flat_map(|(name, user)| user.keys().map(|key| (key, name.clone()))).collect()
        });
        let name = index.get(key)?;
        Some((name, self.get(name)?))
    }

    /// Takes in a put that cannot be read.
    pub fn note_damage(&mut self, key: &[u8], revision: i64) {
        let path = key.escape_ascii().to_string();
        // It fails only for a path that no record has.
        let _ = self.apply(&path, revision, None);
        self.damaged.insert(path, DamagedEntry { key: key.into(), revision });
    }

    /// Whether any curator has the node connected.
    pub fn is_present(&self, node: NodeId) -> bool {
        self.presences(node).next().is_some()
    }

    /// The curators that have it connected, the latest to say so first.
    pub fn curators_of(&self, node: NodeId) -> Vec<NodeId> {
        let since = |curator: &NodeId| {
            let (revision, presence) =
                self.table::<PresenceRecord>().get(&PresenceId { node, curator: *curator })?;
            (!presence.instances.is_empty()).then_some((*revision, *curator))
        };
        let mut curators: Vec<_> = self.table::<MemberRecord>().keys().filter_map(since).collect();
        curators.sort();
        curators.into_iter().rev().map(|(_, curator)| curator).collect()
    }

    /// Each run of a daemon that is connected as this node, with its address if it is a clone.
    pub fn instances(&self, node: NodeId) -> impl Iterator<Item = (&u64, &Option<Address>)> {
        self.presences(node).flat_map(|presence| &presence.instances)
    }

    /// A dead curator's records last as long as its lease, so the later word counts.
    fn is_locked(&self, node: NodeId) -> bool {
        let Some((locked, _)) = self.table::<LockRecord>().get(&node) else { return false };
        let came = self.table::<MemberRecord>().keys().filter_map(|curator| {
            Some(self.table::<PresenceRecord>().get(&PresenceId { node, curator: *curator })?.0)
        });
        Some(*locked) > came.max()
    }

    fn presences(&self, node: NodeId) -> impl Iterator<Item = &PresenceRecord> {
        self.table::<MemberRecord>()
            .keys()
            .filter_map(move |curator| self.get(&PresenceId { node, curator: *curator }))
    }

    pub fn health(&self, id: NodeId, node: &NodeRecord) -> Health {
        match node.state {
            NodeState::Up if self.is_locked(id) => Health::Locked,
            NodeState::Up if !node.suspended && self.is_present(id) => Health::Healthy,
            NodeState::Up => Health::Unreachable,
            _ => Health::Unknown,
        }
    }

    /// Every address at which a curator may be found.
    pub fn directory(&self) -> Vec<Address> {
        let configured = self.get::<ClusterRecord>(&Only).map(|cluster| &cluster.config.endpoints);
        configured.into_iter().flatten().chain(self.member_addresses()).cloned().collect()
    }

    /// The addresses to put in files: the configured ones, or else the members' own.
    pub fn endpoints(&self) -> Result<Vec<Address>, Refusal> {
        let mut own: Vec<_> = self.member_addresses().cloned().collect();
        own.sort();
        let configured = &self.single::<ClusterRecord>()?.config.endpoints;
        Ok(if configured.is_empty() { own } else { configured.clone() })
    }

    /// For messages.
    pub fn name(&self, id: &NodeId) -> String {
        let name = self.get::<NodeRecord>(id).map(|node| &node.name);
        let name = name.or(self.get::<TombstoneRecord>(id).map(|tombstone| &tombstone.name));
        name.map_or(id.to_string(), ToString::to_string)
    }

    pub fn member_addresses(&self) -> impl Iterator<Item = &Address> {
        self.table::<MemberRecord>()
            .keys()
            .filter_map(|id| self.get::<StatusRecord>(id))
            .map(|status| &status.address)
    }
}
