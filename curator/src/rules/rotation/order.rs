//! What a node is told of the CAs. Until a stage has reached a node, the node is told of the stage before.

use hearth_model::NodeId;
use hearth_pki::Certificate;
use hearth_pki::succession::Succession;
use hearth_proto::v1::TrustOrder;

use super::progress;
use crate::records::RotationStage::{Complete, Retiring, Signing, Trusting};
use crate::records::*;
use crate::rules::{services, successions};
use crate::store::State;

/// One stage of one rotation. Before the first rotation, its number is 0.
#[derive(Clone, Copy)]
pub(super) struct Step {
    number: u64,
    stage: RotationStage,
}

impl Step {
    /// The one that every node is to reach now.
    pub(super) fn latest(rotation: &RotationRecord) -> Self {
        let is_last = rotation.is_compromised() || rotation.stage == Complete;
        Self { number: rotation.number, stage: if is_last { Retiring } else { rotation.stage } }
    }

    fn of_node(state: &State, id: NodeId) -> Self {
        let Some(rotation) = state.get::<RotationRecord>(&Only) else {
            return Self { number: 0, stage: Retiring };
        };
        let (latest, number) = (Self::latest(rotation), rotation.number);
        match rotation.stage {
            _ if progress::has_reached(state, rotation, id) => latest,
            Signing if !rotation.is_compromised() => Self { number, stage: Trusting },
            Retiring => Self { number, stage: Signing },
            _ => Self { number: number.saturating_sub(1), stage: Retiring },
        }
    }

    /// A restore can bring a number back, and so the epoch is in this too.
    pub(super) fn id(self, state: &State) -> u64 {
        let epoch = state.get::<ClusterRecord>(&Only).map_or(0, |cluster| cluster.epoch);
        if self.number == 0 { 0 } else { services::version_of(&(epoch, self.number, self.stage)) }
    }
}

pub(crate) fn of(state: &State, id: NodeId, has_services: bool) -> TrustOrder {
    let (rotation, last) = (state.get::<RotationRecord>(&Only), successions::last(state));
    let mut order =
        TrustOrder { version: last.map_or(0, Succession::version), ..Default::default() };
    // After a restore, a node may have certificates from a rotation that these records know nothing of.
    let is_restored =
        state.get::<ClusterRecord>(&Only).is_some_and(|cluster| cluster.restored.is_some());
    let Some(authority) =
        state.get::<AuthorityRecord>(&Only).filter(|_| rotation.is_some() || is_restored)
    else {
        return order;
    };
    // With the old CA refused, a node that waited for its turn would only be cut off for longer.
    let step = rotation
        .filter(|one| one.is_compromised())
        .map_or_else(|| Step::of_node(state, id), Step::latest);
    if rotation.is_some_and(|one| {
        matches!(one.stage, Trusting | Retiring) && !progress::has_reached(state, one, id)
    }) {
        order.version = 0;
    }
    let p256 = state.get::<ServiceAuthorityRecord>(&Only);
    let signers: Vec<_> = [authority.signer.certificate()]
        .into_iter()
        .chain(p256.map(|ca| ca.signer.certificate()))
        .collect();
    let others = [
        authority
            .next
            .as_ref()
            .map(|next| next.certificate())
            .or_else(|| last?.statement().former_ca.as_ref()),
        p256.and_then(|ca| ca.next.as_ref().map(|next| next.certificate()).or(ca.former.as_ref())),
    ];
    let with_others = |has_them: bool| {
        signers.iter().copied().chain(others.into_iter().flatten().filter(move |_| has_them))
    };
    order.issuers = with_others(step.stage == Trusting).map(Certificate::subject_id).collect();
    if has_services {
        order.service_cas = with_others(step.stage != Retiring).map(|ca| ca.der().into()).collect();
    }
    // Or a node would be sent the same again when the signer changes.
    order.issuers.sort_unstable();
    order.service_cas.sort();
    order.rotation = step.number - u64::from(step.stage == Trusting);
    order.step = step.id(state);
    let node = state.get::<NodeRecord>(&id);
    let held = node.map(|node| node.unlock_key_version).unwrap_or_default();
    (order.held_epoch, order.held_rotation) = (held.epoch, held.rotation);
    order.held_key_id =
        node.and_then(NodeRecord::replaced_key_id).map(Vec::from).unwrap_or_default();
    order
}

/// Kubernetes' nodes always take turns, since a kubelet must restart after the API servers to get new tokens.
pub(crate) fn kubernetes_step(state: &State, id: NodeId) -> u64 {
    Step::of_node(state, id).id(state)
}

/// Whether every API server has only just begun to sign with a new key, as this controller is to see it.
pub(crate) fn renews_tokens(state: &State, id: NodeId) -> bool {
    state.get::<RotationRecord>(&Only).is_some_and(|rotation| match rotation.stage {
        Signing => rotation.reach == Reach::Everyone,
        Retiring | Complete if rotation.is_compromised() => true,
        Retiring => !progress::has_reached(state, rotation, id),
        Trusting | Complete => false,
    })
}
