//! One run of a rule: what it reads and what it writes. Together they make a plan for one etcd transaction.

use std::collections::BTreeMap;

use hearth_model::Refusal;
use zeroize::Zeroizing;

use super::{State, damage};
use crate::records::{Author, Only, Record, encode};

/// A rule's view of the records. It notes what is read and what is to be written; the writes happen
/// only if nothing that was read or written has changed meanwhile. Reads do not see its own writes.
pub(crate) struct Txn<'a> {
    state: &'a State,
    plan: Plan,
    description: String,
    author: Option<Author>,
    /// The path of a damaged record that the rule has taken for absent.
    misread: Option<String>,
}

#[derive(Default)]
pub(crate) struct Plan {
    /// The revision that each path must still have; 0 for absent.
    pub expected: BTreeMap<String, i64>,
    /// `None` deletes.
    pub writes: BTreeMap<String, Option<Put>>,
}

pub(crate) struct Put {
    pub json: Zeroizing<Vec<u8>>,
    /// 0 for none.
    pub lease: i64,
}

impl<'a> Txn<'a> {
    pub fn new(state: &'a State) -> Self {
        Self {
            state,
            plan: Plan::default(),
            description: String::new(),
            author: None,
            misread: None,
        }
    }

    /// For searching. What is found here is not guarded until it is read with [`Self::get`].
    pub fn unguarded(&self) -> &'a State {
        self.state
    }

    pub fn get<T: Record>(&mut self, id: &T::Id) -> Option<&'a T> {
        let entry = self.state.table::<T>().get(id);
        let path = T::path(id);
        let damaged = self.state.damaged.get(&path).map(|damaged| damaged.revision);
        if damaged.is_some() && !damage::is_dispensable(&path) {
            self.misread = Some(path.clone());
        }
        let revision = entry.map(|(revision, _)| *revision).or(damaged);
        self.plan.expected.insert(path, revision.unwrap_or(0));
        entry.map(|(_, record)| record)
    }

    pub fn single<T: Record<Id = Only>>(&mut self) -> Result<&'a T, Refusal> {
        self.get::<T>(&Only);
        self.state.single()
    }

    /// Writes a record unless it is already so. Returns whether that is a change.
    pub fn put<T: Record>(&mut self, id: &T::Id, record: &T) -> bool {
        let changed = self.get::<T>(id).is_none_or(|old| encode(old) != encode(record));
        if changed {
            self.put_leased(id, record, 0);
        }
        changed
    }

    pub fn put_leased<T: Record>(&mut self, id: &T::Id, record: &T, lease: i64) {
        self.get::<T>(id);
        self.plan.writes.insert(T::path(id), Some(Put { json: encode(record), lease }));
    }

    /// Writes over whatever has this revision, which need not be a record.
    pub fn overwrite(&mut self, path: &str, revision: i64, json: Zeroizing<Vec<u8>>) {
        self.plan.expected.insert(path.into(), revision);
        self.plan.writes.insert(path.into(), Some(Put { json, lease: 0 }));
    }

    /// Refuses if what the rule has worked out rests on a damaged record.
    pub fn check_whole(&self) -> Result<(), Refusal> {
        self.misread.as_deref().map_or(Ok(()), |path| Err(damage::refusal(path)))
    }

    pub fn delete<T: Record>(&mut self, id: &T::Id) {
        if self.get::<T>(id).is_some() {
            self.plan.writes.insert(T::path(id), None);
        }
    }

    /// Says what the rule changes, for the audit log. No secret may be in it.
    pub fn describe(&mut self, change: impl ToString) {
        self.description = change.to_string();
    }

    pub fn take_description(&mut self) -> String {
        std::mem::take(&mut self.description)
    }

    /// The user for whom the rule runs, to be kept with a credential that it makes.
    pub fn author(&self) -> Option<Author> {
        self.author.clone()
    }

    pub fn set_author(&mut self, author: Author) {
        self.author = Some(author);
    }

    pub fn has_writes(&self) -> bool {
        !self.plan.writes.is_empty()
    }

    pub fn into_plan(self) -> Plan {
        self.plan
    }
}
