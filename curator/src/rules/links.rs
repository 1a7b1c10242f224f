//! Link policies: how often a worker is pinged, and how fast its site may fetch and send.

use hearth_model::{BitRate, LinkLimits, NodeId, PolicyName, Reason, Refusal, UserRole};

use super::resource::{Change, Diff, Request, Resource};
use super::{offline, services};
use crate::records::*;
use crate::store::{State, Txn};

const MAX_POLICIES: usize = 64;

impl Resource for LinkRecord {
    type Name = PolicyName;
    type Spec = Self;
    const NOUN: &str = "link policy";
    const COMMAND: &str = "ctl link";

    fn id(name: &PolicyName, _: &Self) -> PolicyName {
        name.clone()
    }

    fn id_by_name(_: &State, name: &PolicyName) -> Option<PolicyName> {
        Some(name.clone())
    }

    fn validate(txn: &mut Txn, _: &Self, _: UserRole) -> Result<(), Refusal> {
        services::require_level(txn.unguarded(), 1)
    }

    fn matches(&self, policy: &Self) -> bool {
        self == policy
    }

    fn change(
        txn: &mut Txn,
        _: &PolicyName,
        policy: &Self,
        diff: Diff<Self>,
        _: Request,
    ) -> Result<Change<Self>, Refusal> {
        if matches!(diff, Diff::New) && txn.unguarded().all::<Self>().len() >= MAX_POLICIES {
            let message = format!("a cluster has at most {MAX_POLICIES} link policies; remove one");
            return Err(Refusal::new(Reason::LimitReached, message));
        }
        let limits: Vec<_> =
            policy.limits.entries().map(|(key, value)| format!("{key} {value}")).collect();
        Ok(Change::Write(
            policy.clone(),
            format!("{}; selector: [{}]", limits.join(", "), policy.selector),
        ))
    }
}

/// No policy selects a member: the others must see its loss at once, and it must get its copy of each artifact.
pub(crate) fn selects(state: &State, policy: &LinkRecord, id: NodeId) -> bool {
    state.get::<MemberRecord>(&id).is_none()
        && state
            .get::<NodeRecord>(&id)
            .is_some_and(|node| policy.selector.matches(&node.granted_labels()))
}

pub(crate) fn limits(state: &State, id: NodeId) -> LinkLimits {
    let own = state.all::<LinkRecord>().filter(|(_, policy)| selects(state, policy, id));
    own.map(|(_, policy)| policy.limits).fold(LinkLimits::default(), LinkLimits::and)
}

/// What the nodes that share a cap have in common.
#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Uplink {
    Site(String),
    /// It has no site.
    Node(NodeId),
}

pub(crate) fn uplink(state: &State, id: NodeId) -> Uplink {
    let site = state.get::<NodeRecord>(&id).and_then(|node| offline::site(state, node));
    site.map_or(Uplink::Node(id), |site| Uplink::Site(site.into()))
}

/// The node's cap in one direction, if it has one, and the uplink that the cap is for.
pub(crate) fn cap(
    state: &State,
    id: NodeId,
    direction: fn(LinkLimits) -> Option<BitRate>,
) -> Option<(BitRate, Uplink)> {
    direction(limits(state, id)).map(|rate| (rate, uplink(state, id)))
}
