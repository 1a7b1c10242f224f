//! A node's life, as the cluster records it and as the node itself reports it.

use crate::text::named_enum;

named_enum! {
    /// Where a node is in the cluster's records. It only moves forward.
    NodeState, "a node state" {
        /// Registered, and waiting for approval.
        New = "new",
        /// Approved; it has yet to commit its cluster unlock key.
        Standby = "standby",
        Up = "up",
        /// Final: the cluster no longer has its cluster unlock key.
        Decommissioned = "decommissioned",
    }
}

named_enum! {
    /// Whether a curator hears from a node.
    Health, "a health" {
        Healthy = "healthy",
        Unreachable = "unreachable",
        Locked = "locked",
        /// The node is not expected to be present: it is not up.
        Unknown = "unknown",
    }
}

named_enum! {
    /// What a daemon is doing.
    Phase, "a phase" {
        Starting = "starting",
        Bootstrapping = "bootstrapping",
        Registering = "registering",
        AwaitingApproval = "awaiting-approval",
        /// Waiting for its cluster unlock key.
        Joining = "joining",
        /// It cannot open its own sealed configuration or storage.
        Locked = "locked",
        Running = "running",
        Decommissioned = "decommissioned",
    }
}

named_enum! {
    /// How far a consensus member has come. It only ever moves down this list.
    Stage, "a member's stage" {
        /// In the roster, and not yet in etcd.
        Joining = "joining",
        Learner = "learner",
        Voter = "voter",
        /// On its way out; it may still vote.
        Leaving = "leaving",
    }
}

impl NodeState {
    /// The state after approval, or `None` if the node can no longer be approved.
    pub fn approved(self) -> Option<Self> {
        (self != Self::Decommissioned).then_some(self.max(Self::Standby))
    }

    /// The state after the node commits, or `None` if it may not.
    pub fn committed(self) -> Option<Self> {
        matches!(self, Self::Standby | Self::Up).then_some(Self::Up)
    }

    /// A record can go only if the cluster holds no key for it and has promised it none.
    pub fn is_deletable(self) -> bool {
        matches!(self, Self::New | Self::Decommissioned)
    }
}

#[cfg(test)]
mod tests {
    use super::NodeState::*;

    #[test]
    fn every_transition() {
        for (state, approved, committed, deletable) in [
            (New, Some(Standby), None, true),
            (Standby, Some(Standby), Some(Up), false),
            (Up, Some(Up), Some(Up), false),
            (Decommissioned, None, None, true),
        ] {
            assert_eq!(state.approved(), approved);
            assert_eq!(state.committed(), committed);
            assert_eq!(state.is_deletable(), deletable);
        }
    }
}

named_enum! {
    /// How a machine whose operating system is Hearth goes down.
    Power, "a way to go down" {
        Reboot = "reboot",
        Off = "poweroff",
    }
}
