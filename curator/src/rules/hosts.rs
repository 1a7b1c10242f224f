//! Hosts: join keys that are admitted by name, with ranges that no other has.

use std::collections::{BTreeMap, HashMap};

use hearth_model::{Invalid, NodeId, NodeName, Reason, Refusal, UserRole};

use super::{enrolment, policy};
use crate::records::{HostRecord, HostSerialRecord, Only};
use crate::store::{State, Txn};

const MAX_POD_CIDRS: usize = 16;

/// Checks that these Hosts can all be applied, beside those that there are. The transaction then
/// depends on no other's being applied meanwhile.
pub(crate) fn check(txn: &mut Txn, hosts: &[HostRecord], by: UserRole) -> Result<(), Refusal> {
    txn.get::<HostSerialRecord>(&Only);
    let (state, mut asked) = (txn.unguarded(), BTreeMap::new());
    for host in hosts {
        check_one(&mut Txn::new(state), host, by)?;
        if let Some(twin) = asked.insert(host.join_key.node_id(), host) {
            return Err(conflict(format!("{} and {} have the same key", twin.name, host.name)));
        }
    }
    let others = state.all::<HostRecord>().filter(|(id, _)| !asked.contains_key(id));
    let all: Vec<_> = others
        .map(|(_, host)| (host, false))
        .chain(hosts.iter().map(|host| (host, true)))
        .collect();
    let mut names = HashMap::new();
    for (host, _) in &all {
        if names.insert(&host.name, host).is_some() {
            return Err(conflict(format!(
                "another machine's key already has the Host name {}; choose another name, or first run `ctl host delete` on that one",
                host.name
            )));
        }
    }
    let mut ranges: Vec<_> = all
        .iter()
        .flat_map(|(host, is_asked)| {
            host.pod_cidrs.iter().map(move |range| (range, &host.name, is_asked))
        })
        .collect();
    ranges.sort();
    // In this order, a range is followed by all of those inside it.
    for (index, (outer, owner, is_asked)) in ranges.iter().enumerate() {
        let mut inside = ranges[index + 1..].iter().take_while(|(inner, ..)| outer.overlaps(inner));
        if let Some((inner, other, _)) =
            inside.find(|(.., is_other_asked)| **is_asked || **is_other_asked)
        {
            return Err(conflict(format!(
                "the pod CIDR {inner} of {other} overlaps {outer} of {owner}"
            )));
        }
    }
    Ok(())
}

/// Returns whether this is a change. [`check`] must have passed in the same transaction.
pub(crate) fn apply(txn: &mut Txn, host: &HostRecord, by: UserRole) -> Result<bool, Refusal> {
    check_one(txn, host, by)?;
    let changed = txn.put(&host.join_key.node_id(), host);
    if changed {
        let serial = txn.get::<HostSerialRecord>(&Only).map_or(0, |last| last.serial) + 1;
        txn.put(&Only, &HostSerialRecord { serial });
        let ranges: Vec<_> = host.pod_cidrs.iter().map(ToString::to_string).collect();
        txn.describe(format_args!(
            "key: {}; pod CIDRs: [{}]; {}",
            host.join_key,
            ranges.join(","),
            policy::describe(&host.policy)
        ));
    }
    Ok(changed)
}

pub(crate) fn delete(txn: &mut Txn, name: &NodeName, by: UserRole) -> Result<(), Refusal> {
    let missing =
        || Refusal::new(Reason::NotFound, format!("there is no Host {name}; see `ctl host list`"));
    let (id, host) = named(txn.unguarded(), name).ok_or_else(missing)?;
    policy::check_roles(&host.policy.roles, by)?;
    txn.delete::<HostRecord>(id);
    Ok(())
}

fn named<'a>(state: &'a State, name: &NodeName) -> Option<(&'a NodeId, &'a HostRecord)> {
    state.all::<HostRecord>().find(|(_, host)| host.name == *name)
}

fn check_one(txn: &mut Txn, host: &HostRecord, by: UserRole) -> Result<(), Refusal> {
    let (id, name) = (host.join_key.node_id(), &host.name);
    if host.pod_cidrs.len() > MAX_POD_CIDRS {
        return Err(Invalid::new(format!(
            "a Host has at most {MAX_POD_CIDRS} pod CIDRs, and {name} has more"
        ))
        .into());
    }
    policy::check(&host.policy, "", by)?;
    policy::check_node(txn, id, by)?;
    if enrolment::standing(txn.unguarded(), id)
        .is_err_and(|refusal| refusal.reason == Reason::Decommissioned)
    {
        return Err(conflict(format!(
            "the key of {name} is that of a decommissioned node; stop hearthd there, run `hearthd reset`, and enrol it anew"
        )));
    }
    match txn.get::<HostRecord>(&id) {
        Some(old) if old.name != *name => Err(conflict(format!(
            "the key of {name} is already that of the Host {}; to rename it, first run `ctl host delete` on that one",
            old.name
        ))),
        Some(old) => policy::check_roles(&old.policy.roles, by),
        None => Ok(()),
    }
}

fn conflict(message: String) -> Refusal {
    Refusal::new(Reason::Conflict, message)
}
