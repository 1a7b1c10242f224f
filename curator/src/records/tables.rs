//! What every kind of record has: a path, a JSON form, and a table in the cache.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use hearth_model::{Invalid, NodeId};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use super::{AuditId, Tables};

/// A kind of record, kept at `/hearth/KIND/ID`, or at `/hearth/KIND` if there is only one.
pub(crate) trait Record: Clone + Serialize + DeserializeOwned + 'static {
    type Id: Ord + Clone + Display + FromStr<Err = Invalid>;
    const KIND: &str;

    fn table(tables: &Tables) -> &Table<Self>;

    fn path(id: &Self::Id) -> String {
        format!("/hearth/{}/{id}", Self::KIND).trim_end_matches('/').into()
    }
}

/// Records by id, each with the revision that last changed it.
pub(crate) type Table<T> = BTreeMap<<T as Record>::Id, (i64, T)>;

/// Who must look again after a change.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Concern {
    /// These nodes have a new assignment, and their own records are as they were.
    Wave(Vec<NodeId>),
    Node(NodeId),
    Audit(AuditId),
    Everyone,
    NoOne,
}

/// Makes `Tables`, with a field for each kind, and makes each kind a [`Record`].
macro_rules! tables {
    ($($field:ident: $record:ty [$id:ty] at $kind:literal concerns $concern:expr;)+) => {
        #[derive(Default)]
        pub(crate) struct Tables {
            $($field: Table<$record>,)+
        }

        $(impl Record for $record {
            type Id = $id;
            const KIND: &str = $kind;

            fn table(tables: &Tables) -> &Table<Self> {
                &tables.$field
            }
        })+

        impl Tables {
            /// A copy, in which the tables of these kinds are empty.
            pub fn copy_without(&self, kinds: &[&str]) -> Self {
                Self { $($field: if kinds.contains(&$kind) { Default::default() } else { self.$field.clone() },)+ }
            }

            /// Takes in one put, or with `None` one deletion.
            pub fn apply(&mut self, path: &str, revision: i64, json: Option<&[u8]>) -> Result<Concern, Invalid> {
                match split_path(path) {
                    $(($kind, id) => {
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
                match split_path(path) {
                    $(($kind, id) => Some(self.$field.get(&id.parse::<$id>().ok()?)?.0),)+
                    _ => None,
                }
            }

            pub fn json_of(&self, path: &str) -> Option<zeroize::Zeroizing<Vec<u8>>> {
                match split_path(path) {
                    $(($kind, id) => Some(encode(&self.$field.get(&id.parse::<$id>().ok()?)?.1)),)+
                    _ => None,
                }
            }

            #[cfg(test)]
            pub fn dump(&self) -> serde_json::Map<String, serde_json::Value> {
                let mut all = serde_json::Map::new();
                $(for (id, (_, record)) in &self.$field {
                    all.insert(<$record>::path(id), serde_json::to_value(record).unwrap());
                })+
                all
            }
        }
    };
}
pub(super) use tables;

/// A path's kind and id.
pub(crate) fn split_path(path: &str) -> (&str, &str) {
    let rest = path.strip_prefix("/hearth/").unwrap_or_default();
    rest.split_once('/').unwrap_or((rest, ""))
}

/// Serde's message may quote the value, and records hold keys.
pub(super) fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, Invalid> {
    serde_json::from_slice(json).map_err(|error| {
        Invalid::new(format!("it is not a valid record, at byte {}", error.column()))
    })
}

pub(crate) fn encode(record: &impl Record) -> Zeroizing<Vec<u8>> {
    Zeroizing::new(serde_json::to_vec(record).expect("records have only string keys"))
}
