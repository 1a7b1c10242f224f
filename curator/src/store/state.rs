//! The cache: every record, decrypted, as of one revision.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::str::FromStr;
use std::sync::OnceLock;

use hearth_model::{
    Address, Health, Invalid, NodeId, NodeState, PolicyName, Reason, Refusal, RegistrationName,
    ServiceName, TokenId, UserName,
};
use hearth_pki::PublicKey;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::damage::{self, Damaged, DamagedEntry};
use crate::records::*;

/// A kind of record, kept at `/hearth/KIND/ID`, or at `/hearth/KIND` if there is only one.
pub(crate) trait Record: Clone + Serialize + DeserializeOwned + 'static {
    type Id: Ord + Clone + Display + FromStr<Err = Invalid>;
    const KIND: &str;

    fn table(state: &State) -> &Table<Self>;

    fn path(id: &Self::Id) -> String {
        format!("/hearth/{}/{id}", Self::KIND).trim_end_matches('/').into()
    }
}

/// Records by id, each with the revision that last changed it.
pub(crate) type Table<T> = BTreeMap<<T as Record>::Id, (i64, T)>;

/// Who must look again after a change.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Concern {
    Node(NodeId),
    Audit(AuditId),
    Everyone,
    NoOne,
}

macro_rules! tables {
    ($($field:ident: $record:ty [$id:ty] at $kind:literal concerns $concern:expr;)+) => {
        #[derive(Default)]
        pub(crate) struct State {
            pub revision: i64,
            /// Made when it is first needed after a change of users.
            user_keys: OnceLock<HashMap<PublicKey, UserName>>,
            /// None of these is in a table.
            pub damaged: Damaged,
            $($field: Table<$record>,)+
        }

        $(impl Record for $record {
            type Id = $id;
            const KIND: &str = $kind;

            fn table(state: &State) -> &Table<Self> {
                &state.$field
            }
        })+

        impl State {
            /// Takes in one put, or with `None` one deletion.
            pub fn apply(&mut self, path: &str, revision: i64, json: Option<&[u8]>) -> Result<Concern, Invalid> {
                let (kind, id) = split(path);
                if kind == UserRecord::KIND {
                    self.user_keys.take();
                }
                match kind {
                    $($kind => {
                        let id: $id = id.parse()?;
                        let concern: fn(&$id) -> Concern = $concern;
                        let concern = concern(&id);
                        match json {
                            Some(json) => self.$field.insert(id, (revision, decode(json)?)),
                            None => self.$field.remove(&id),
                        };
                        Ok(concern)
                    })+
                    // A later release may add kinds without raising the format level.
                    _ => Ok(Concern::NoOne),
                }
            }

            /// The revision that last changed the record at a path.
            pub fn revision_of(&self, path: &str) -> Option<i64> {
                let (kind, id) = split(path);
                match kind {
                    $($kind => Some(self.$field.get(&id.parse::<$id>().ok()?)?.0),)+
                    _ => None,
                }
            }

            pub fn json_of(&self, path: &str) -> Option<zeroize::Zeroizing<Vec<u8>>> {
                let (kind, id) = split(path);
                match kind {
                    $($kind => Some(super::txn::encode(self.get::<$record>(&id.parse().ok()?)?)),)+
                    _ => None,
                }
            }

            #[cfg(test)]
            pub fn dump(&self) -> serde_json::Map<String, serde_json::Value> {
                let mut all = serde_json::Map::new();
                $(for (id, record) in self.all::<$record>() {
                    all.insert(<$record>::path(id), serde_json::to_value(record).unwrap());
                })+
                all
            }
        }
    };
}

tables! {
    format: FormatRecord [Only] at "format" concerns |_| Concern::NoOne;
    cluster: ClusterRecord [Only] at "cluster" concerns |_| Concern::Everyone;
    authority: AuthorityRecord [Only] at "authority" concerns |_| Concern::Everyone;
    owner: OwnerRecord [Only] at "owner" concerns |_| Concern::Everyone;
    members: MemberRecord [NodeId] at "members" concerns |_| Concern::Everyone;
    nodes: NodeRecord [NodeId] at "nodes" concerns |id| Concern::Node(*id);
    status: StatusRecord [NodeId] at "status" concerns |id| Concern::Node(*id);
    tombstones: TombstoneRecord [NodeId] at "tombstones" concerns |id| Concern::Node(*id);
    presence: PresenceRecord [Attendance] at "presence" concerns |id| Concern::Node(id.node);
    evictions: EvictionRecord [NodeId] at "evictions" concerns |id| Concern::Node(*id);
    upkeep: UpkeepRecord [Only] at "upkeep" concerns |_| Concern::NoOne;
    tokens: TokenRecord [TokenId] at "tokens" concerns |_| Concern::NoOne;
    registrations: RegistrationRecord [RegistrationName] at "registrations" concerns |_| Concern::NoOne;
    hosts: HostRecord [NodeId] at "hosts" concerns |id| Concern::Node(*id);
    host_serial: HostSerialRecord [Only] at "host-serial" concerns |_| Concern::NoOne;
    users: UserRecord [UserName] at "users" concerns |_| Concern::Everyone;
    audit: AuditRecord [AuditId] at "audit" concerns |id| Concern::Audit(*id);
    refusals: RefusalRecord [AuditId] at "refusals" concerns |id| Concern::Audit(*id);
    attestations: AttestationRecord [NodeId] at "attestations" concerns |id| Concern::Node(*id);
    trust: TrustRecord [TrustId] at "trust" concerns |_| Concern::Everyone;
    policies: PolicyRecord [PolicyName] at "policies" concerns |_| Concern::Everyone;
    permits: PermitRecord [NodeId] at "permits" concerns |id| Concern::Node(*id);
    locks: LockRecord [NodeId] at "locks" concerns |id| Concern::Node(*id);
    services: ServiceRecord [ServiceName] at "services" concerns |_| Concern::Everyone;
    last_backup: LastBackupRecord [Only] at "last-backup" concerns |_| Concern::NoOne;
}

impl State {
    pub fn get<T: Record>(&self, id: &T::Id) -> Option<&T> {
        T::table(self).get(id).map(|(_, record)| record)
    }

    pub fn all<T: Record>(&self) -> impl ExactSizeIterator<Item = (&T::Id, &T)> {
        T::table(self).iter().map(|(id, (_, record))| (id, record))
    }

    pub fn single<T: Record<Id = Only>>(&self) -> Result<&T, Refusal> {
        self.get(&Only).ok_or_else(|| {
            if self.is_damaged::<T>(&Only) {
                return damage::refusal_to_serve(&T::path(&Only));
            }
            let message = format!(
                "the store has no {}: etcd's data is lost or damaged, and a new cluster is never made in \
                 its place; put the data back",
                T::path(&Only)
            );
            Refusal::new(Reason::Failed, message)
        })
    }

    /// The user who has logged in with a key.
    pub fn user_with_key(&self, key: &PublicKey) -> Option<(&UserName, &UserRecord)> {
        let index = self.user_keys.get_or_init(|| {
            let users = self.all::<UserRecord>();
            users.filter_map(|(name, user)| Some((user.key?, name.clone()))).collect()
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
                self.presence.get(&Attendance { node, curator: *curator })?;
            (!presence.instances.is_empty()).then_some((*revision, *curator))
        };
        let mut curators: Vec<_> = self.members.keys().filter_map(since).collect();
        curators.sort();
        curators.into_iter().rev().map(|(_, curator)| curator).collect()
    }

    /// Each run of a daemon that is connected as this node, with its address if it is a clone.
    pub fn instances(&self, node: NodeId) -> impl Iterator<Item = (&u64, &Option<Address>)> {
        self.presences(node).flat_map(|presence| &presence.instances)
    }

    /// A dead curator's records last as long as its lease, so the later word counts.
    fn is_locked(&self, node: NodeId) -> bool {
        let came = self
            .members
            .keys()
            .filter_map(|curator| {
                Some(self.presence.get(&Attendance { node, curator: *curator })?.0)
            })
            .max();
        self.locks.get(&node).map(|(revision, _)| *revision) > came
    }

    fn presences(&self, node: NodeId) -> impl Iterator<Item = &PresenceRecord> {
        self.members
            .keys()
            .filter_map(move |curator| self.get(&Attendance { node, curator: *curator }))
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
        self.members
            .keys()
            .filter_map(|id| self.get::<StatusRecord>(id))
            .map(|status| &status.address)
    }
}

/// A path's kind and id.
fn split(path: &str) -> (&str, &str) {
    let rest = path.strip_prefix("/hearth/").unwrap_or_default();
    rest.split_once('/').unwrap_or((rest, ""))
}

/// Serde's message may quote the value, and records hold keys.
fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, Invalid> {
    serde_json::from_slice(json).map_err(|error| {
        Invalid::new(format!("it is not a valid record, at byte {}", error.column()))
    })
}
