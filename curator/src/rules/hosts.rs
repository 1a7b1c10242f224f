//! Hosts, as a resource: join keys that are admitted by name, with ranges that no other has.
//!
//! A file of Hosts takes several transactions, so [`HostSet`] checks what must hold between Hosts.

use std::collections::{BTreeMap, HashMap};

use hearth_model::{Invalid, NodeId, NodeName, PodCidr, Reason, Refusal, Rights, UserRole};

use super::resource::{self, Change, Diff, Request, Resource};
use super::{causes, conflict, enrolment, policy, scope};
use crate::records::{HostRecord, HostSerialRecord, NodeRecord, Only};
use crate::store::{State, Txn};

const MAX_POD_CIDRS: usize = 16;

impl Resource for HostRecord {
    type Name = NodeName;
    type Spec = Self;
    const NOUN: &str = "Host";
    const COMMAND: &str = "ctl host";

    fn id(_: &NodeName, host: &Self) -> NodeId {
        host.join_key.node_id()
    }

    fn id_by_name(state: &State, name: &NodeName) -> Option<NodeId> {
        state.all::<Self>().find(|(_, host)| host.name == *name).map(|(id, _)| *id)
    }

    fn check_scope(txn: &mut Txn, _: &NodeName, host: &Self, by: &Rights) -> Result<(), Refusal> {
        scope::check_host(txn, &by.selector, host)
    }

    fn is_seen(&self, state: &State, id: &NodeId, by: &Rights) -> bool {
        scope::has_host(state, &by.selector, id, self)
    }

    fn validate(txn: &mut Txn, host: &Self, by: UserRole) -> Result<(), Refusal> {
        let (id, name) = (host.join_key.node_id(), &host.name);
        if host.pod_cidrs.len() > MAX_POD_CIDRS {
            let message =
                format!("a Host has at most {MAX_POD_CIDRS} pod CIDRs, and {name} has more");
            return Err(Invalid::new(message).into());
        }
        policy::check(txn.unguarded(), &host.policy, "", by)?;
        policy::check_node(txn, id, by)?;
        super::kubernetes::places::check_host(txn.unguarded(), id, host, by)?;
        if enrolment::record_to_serve(txn.unguarded(), id)
            .is_err_and(|refusal| refusal.reason == Reason::Decommissioned)
        {
            return Err(conflict(format!(
                "the key of {name} belongs to a decommissioned node; stop hearthd on that machine, run \
                 `hearthd reset`, and enrol the machine again"
            )));
        }
        match txn.get::<Self>(&id) {
            Some(old) if old.name != *name => Err(conflict(format!(
                "the key of {name} is already that of the Host {}; to rename that Host, first run `ctl host delete` on it",
                old.name
            ))),
            _ => Ok(()),
        }
    }

    fn authorize(&self, txn: &mut Txn, by: UserRole) -> Result<(), Refusal> {
        policy::check_roles(txn.unguarded(), &self.policy.roles, by)?;
        // The Host gives its node pod CIDRs, and that node may be a member.
        policy::check_node(txn, self.join_key.node_id(), by)
    }

    /// The name and the key cannot have changed.
    fn matches(&self, host: &Self) -> bool {
        self.policy == host.policy && self.pod_cidrs == host.pod_cidrs
    }

    fn change(
        txn: &mut Txn,
        name: &NodeName,
        host: &Self,
        diff: Diff<Self>,
        request: Request,
    ) -> Result<Change<Self>, Refusal> {
        // A Host's labels go to its node only when that registers.
        if let Some(old) = diff.stored()
            && txn.get::<NodeRecord>(&host.join_key.node_id()).is_none()
        {
            let (old, new) = (&old.policy.labels, &host.policy.labels);
            causes::check_host_labels(txn.unguarded(), name.as_str(), old, new, request.by)?;
        }
        // The key is the credential, so the Host stays with whoever has brought the key.
        let made_by = match diff {
            Diff::Same(old) => return Ok(Change::Keep(old.clone())),
            Diff::Differs(old) => old.made_by.clone(),
            Diff::New => txn.author(),
        };
        let ranges: Vec<_> = host.pod_cidrs.iter().map(ToString::to_string).collect();
        let (key, ranges, policy) =
            (host.join_key, ranges.join(","), policy::describe(&host.policy));
        let description = format!("key: {key}; pod CIDRs: [{ranges}]; {policy}");
        Ok(Change::Write(Self { made_by, ..host.clone() }, description))
    }
}

/// The Hosts of one call, which take several transactions. No two of them share a name, a key or a range.
pub(crate) struct HostSet<'a> {
    hosts: &'a [HostRecord],
    /// Each of these gives a place in `hosts`.
    ids: HashMap<NodeId, usize>,
    names: HashMap<&'a NodeName, usize>,
    ranges: BTreeMap<&'a PodCidr, usize>,
}

/// How far a [`HostSet`] has been applied.
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    pub applied: usize,
    /// The set conflicts with no Host that was last changed at or before this revision.
    checked: i64,
    /// While the serial is still this, no one else has applied a Host.
    serial: Option<u64>,
}

impl<'a> HostSet<'a> {
    /// Checks each Host, so that nothing is applied unless all can be.
    pub fn new(state: &State, hosts: &'a [HostRecord], request: Request) -> Result<Self, Refusal> {
        let mut set = Self::empty(hosts);
        (0..hosts.len()).try_for_each(|place| set.insert(state, place, request)).map(|()| set)
    }

    /// Every reason why the set cannot be applied, each with the place of the Host that it is about.
    pub fn faults(
        state: &State,
        hosts: &'a [HostRecord],
        request: Request,
    ) -> Vec<(usize, Refusal)> {
        let mut set = Self::empty(hosts);
        let own = (0..hosts.len())
            .filter_map(|place| Some((place, set.insert(state, place, request).err()?)));
        let mut faults: Vec<_> = own.collect();
        if !hosts.is_empty() {
            faults.extend(set.clashes(state, Progress::default()));
        }
        faults
    }

    fn empty(hosts: &'a [HostRecord]) -> Self {
        Self { hosts, ids: HashMap::new(), names: HashMap::new(), ranges: BTreeMap::new() }
    }

    fn insert(&mut self, state: &State, place: usize, request: Request) -> Result<(), Refusal> {
        let host = &self.hosts[place];
        resource::apply::<HostRecord>(&mut Txn::new(state), &host.name, host, request)?;
        if let Some(twin) = self.ids.insert(host.join_key.node_id(), place) {
            let twin = &self.hosts[twin].name;
            return Err(conflict(format!("{twin} and {} have the same key", host.name)));
        }
        if self.names.insert(&host.name, place).is_some() {
            return Err(name_is_taken(&host.name));
        }
        for range in &host.pod_cidrs {
            if let Some((_, refusal)) = self.overlap(range, &host.name, None) {
                return Err(refusal);
            }
            self.ranges.insert(range, place);
        }
        Ok(())
    }

    /// Applies the next `count` Hosts, and calls `on_change` for each that is a change. The first
    /// transaction checks the whole set against the other Hosts, and a later one only against those that are new.
    pub fn apply(
        &self,
        txn: &mut Txn,
        progress: Progress,
        count: usize,
        request: Request,
        on_change: impl Fn(&mut Txn, &HostRecord),
    ) -> Result<(Vec<bool>, Progress), Refusal> {
        let state = txn.unguarded();
        let mut serial = txn.get::<HostSerialRecord>(&Only).map_or(0, |last| last.serial);
        if progress.serial != Some(serial)
            && let Some((_, refusal)) = self.clashes(state, progress).next()
        {
            return Err(refusal);
        }
        let mut changes = Vec::new();
        for host in self.hosts[progress.applied..].iter().take(count) {
            let is_change = resource::apply::<HostRecord>(txn, &host.name, host, request)?.changed;
            if is_change {
                on_change(txn, host);
            }
            changes.push(is_change);
        }
        if changes.contains(&true) {
            serial += 1;
            txn.put(&Only, &HostSerialRecord { serial });
        }
        let applied = progress.applied + changes.len();
        Ok((changes, Progress { applied, checked: state.revision, serial: Some(serial) }))
    }

    /// With Hosts that are not of the set.
    fn clashes(&self, state: &State, progress: Progress) -> impl Iterator<Item = (usize, Refusal)> {
        let is_new = move |revision: i64| progress.serial.is_none() || revision > progress.checked;
        let others = state.table::<HostRecord>().iter().filter(move |(_, (at, _))| is_new(*at));
        others.filter_map(move |(id, (_, other))| {
            let own = self.ids.get(id).copied();
            // One that is yet to be replaced gives up what it has.
            if own.is_some_and(|place| place >= progress.applied) {
                return None;
            }
            match self.names.get(&other.name).filter(|place| Some(**place) != own) {
                Some(place) => Some((*place, name_is_taken(&other.name))),
                None => {
                    other.pod_cidrs.iter().find_map(|range| self.overlap(range, &other.name, own))
                }
            }
        })
    }

    /// Finds one of the set's ranges that overlaps this, other than those of the Host at the place `own`.
    fn overlap(
        &self,
        range: &PodCidr,
        owner: &NodeName,
        own: Option<usize>,
    ) -> Option<(usize, Refusal)> {
        // A range sorts just before those inside it, and the set's ranges are all apart.
        let overlaps = |(other, _): &(&&PodCidr, &usize)| other.overlaps(range);
        let outer = self.ranges.range::<&PodCidr, _>(..range).next_back().filter(overlaps);
        let inner = self.ranges.range::<&PodCidr, _>(range..).take_while(overlaps);
        let (other, place) = outer.into_iter().chain(inner).find(|(_, at)| Some(**at) != own)?;
        let mut both = [(range, owner), (*other, &self.hosts[*place].name)];
        both.sort();
        let [(outer, outer_owner), (inner, inner_owner)] = both;
        let words =
            format!("the pod CIDR {inner} of {inner_owner} overlaps {outer} of {outer_owner}");
        Some((*place, conflict(words)))
    }
}

fn name_is_taken(name: &NodeName) -> Refusal {
    conflict(format!(
        "another machine's key already has the Host name {name}; choose another name, or first run `ctl host delete` on that Host"
    ))
}

#[cfg(test)]
mod tests {
    use hearth_pki::PrivateKey;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const RANGES: [&str; 6] =
        ["10.0.0.0/22", "10.0.0.0/24", "10.0.1.0/24", "10.0.4.0/24", "10.0.5.0/24", "fd00::/64"];

    fn host((key, name, range): (u8, u8, usize)) -> HostRecord {
        HostRecord {
            name: name.to_string().parse().unwrap(),
            join_key: PrivateKey::from_seed(&[key; 32]).public(),
            policy: Default::default(),
            pod_cidrs: RANGES.get(range).map(|range| range.parse().unwrap()).into_iter().collect(),
            made_by: None,
        }
    }

    /// Applies one more Host of a set, at the next revision.
    fn step(state: &mut State, set: &HostSet, progress: Progress) -> Result<Progress, Refusal> {
        Ok(state.pretend(|txn| set.apply(txn, progress, 1, Request::by_admin(), |_, _| ()))?.1)
    }

    fn apply_all(state: &mut State, hosts: &[HostRecord]) -> Result<Progress, Refusal> {
        let set = HostSet::new(state, hosts, Request::by_admin())?;
        hosts.iter().try_fold(Progress::default(), |progress, _| step(state, &set, progress))
    }

    fn clash(one: &HostRecord, other: &HostRecord) -> bool {
        let overlaps = |range| other.pod_cidrs.iter().any(|theirs| theirs.overlaps(range));
        one.name == other.name
            || one.join_key == other.join_key
            || one.pod_cidrs.iter().any(overlaps)
    }

    proptest! {
        #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_file_is_refused_whole_exactly_when_two_hosts_would_clash(
            files in prop::collection::vec(prop::collection::vec((0..8u8, 0..8u8, 0..9usize), 1..4), 1..6),
        ) {
            let mut state = State::default();
            for file in files {
                let (asked, before) = (Vec::from_iter(file.into_iter().map(host)), state.tables().dump());
                let is_replaced = |old: &HostRecord| asked.iter().any(|new| (new.join_key, &new.name) == (old.join_key, &old.name));
                let kept = state.all::<HostRecord>().map(|(_, old)| old).filter(|old| !is_replaced(old));
                let all: Vec<_> = kept.chain(&asked).collect();
                let clashes = (0..all.len()).any(|place| all[..place].iter().any(|other| clash(all[place], other)));
                prop_assert_eq!(apply_all(&mut state, &asked).is_err(), clashes);
                prop_assert!(!clashes || state.tables().dump() == before);
            }
        }
    }

    #[test]
    fn what_another_caller_takes_between_two_transactions_is_not_taken_again() {
        let asked = [(1, 1, 1), (2, 2, 3)].map(host);
        for (meanwhile, clashes) in
            [((3, 2, 9), true), ((3, 3, 3), true), ((1, 1, 3), true), ((3, 3, 4), false)]
        {
            let mut state = State::default();
            let set = HostSet::new(&state, &asked, Request::by_admin()).unwrap();
            let progress = step(&mut state, &set, Progress::default()).unwrap();
            apply_all(&mut state, &[host(meanwhile)]).unwrap();
            assert_eq!(step(&mut state, &set, progress).is_err(), clashes, "{meanwhile:?}");
        }
    }
}
