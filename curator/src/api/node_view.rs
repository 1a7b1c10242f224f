//! A node as users see it. The view combines the node's record, its own report and its presence.

use hearth_model::{AttestationMode, Health, NodeId, NodeState, Refusal, Selector, TpmUsage};
use hearth_proto::convert::{list_to_wire, time_to_wire};
use hearth_proto::v1::{Node, Tpm};
use jiff::Timestamp;

use crate::records::*;
use crate::rules::attestation::{Fault, Requirements};
use crate::rules::{scope, seals};
use crate::store::State;

/// What the views of all nodes share.
pub(super) struct NodeViews<'a> {
    state: &'a State,
    scope: &'a Selector,
    required: Requirements<'a>,
}

impl<'a> NodeViews<'a> {
    pub fn of(state: &'a State, scope: &'a Selector) -> Result<Self, Refusal> {
        Ok(Self { state, scope, required: Requirements::of(state)? })
    }

    pub fn matching(&self, selector: &Selector) -> Vec<Node> {
        self.state.all::<NodeRecord>().filter_map(|(id, _)| self.view(*id, selector)).collect()
    }

    /// As [`Self::view`], with the values of its PCRs and its inventory.
    pub fn in_full(&self, id: NodeId) -> Option<Node> {
        let (state, mut node) = (self.state, self.view(id, &Selector::default())?);
        if let Some((tpm, pcrs)) = node
            .tpm
            .as_mut()
            .zip(state.get::<AttestationRecord>(&id).and_then(|record| record.pcrs.as_ref()))
        {
            tpm.pcrs = pcrs.to_wire();
        }
        node.inventory = state.get::<InventoryRecord>(&id).and_then(InventoryRecord::decode);
        Some(node)
    }

    /// The node, if it exists, is in the scope, and matches.
    pub fn view(&self, id: NodeId, selector: &Selector) -> Option<Node> {
        scope::has_id(self.state, self.scope, id)
            .then(|| view(self.state, &self.required, id, selector))?
    }
}

fn view(state: &State, required: &Requirements, id: NodeId, selector: &Selector) -> Option<Node> {
    let node = state.get::<NodeRecord>(&id).filter(|node| selector.matches(&node.labels))?;
    let status = state.get::<StatusRecord>(&id);
    let health = state.health(id, node);
    let host = state.get::<HostRecord>(&id);
    let recovery_key = &state.single::<OwnerRecord>().ok()?.recovery_key;
    let record = state.get::<AttestationRecord>(&id);
    let verdict =
        (required.config.attestation != AttestationMode::Off).then(|| required.judge(node, record));
    let fault = verdict.as_ref().and_then(|verdict| verdict.as_ref().err());
    let clones = list_to_wire(state.instances(id).filter_map(|(_, address)| address.as_ref()));
    let lockout = || {
        let why = fault
            .filter(|fault| required.locks_out(record, fault))
            .map(ToString::to_string)
            .or_else(|| lapsed_permit(state, id, health));
        why.map(|why| format!("the node gets no unlock key: {why}"))
    };
    let reason = match (node.state, health) {
        _ if node.suspended => Some("suspended".into()),
        (NodeState::New, _) => Some("waiting for approval".into()),
        (NodeState::Standby, _) => lockout().or(Some("approved, but not up yet".into())),
        (_, Health::Locked) => Some(format!(
            "{}; if you expected this change, run `ctl node unlock`",
            seals::why_locked(
                &moved_pcrs(state, id),
                &record.map(|record| record.changes.clone()).unwrap_or_default()
            )
        )),
        (_, Health::Unreachable) => lockout().or(Some("not connected to any curator".into())),
        (_, Health::Healthy) if !clones.is_empty() => Some(format!(
            "a clone at {} has this identity too; decommission the node, and reset both machines",
            clones.join(" and ")
        )),
        (_, Health::Healthy) => status
            .and_then(|status| status.reason.clone())
            .or_else(lockout)
            .or_else(|| match fault? {
                Fault::Identity(why) | Fault::State(why) => Some(format!("not attested: {why}")),
                Fault::NoTpm | Fault::Unchecked => None,
            }),
        _ => None,
    };
    let last_seen = match health {
        Health::Healthy => Some(Timestamp::now()),
        // A curator that dies records no goings, and a renewal is a later sign of life.
        _ => status
            .map(|status| status.last_seen)
            .max(node.certificate.map(|validity| validity.issued)),
    };
    Some(Node {
        id: id.to_string(),
        name: node.name.to_string(),
        state: node.state.to_string(),
        suspended: node.suspended,
        health: health.to_string(),
        reason: reason.unwrap_or_default(),
        last_seen: last_seen.map(time_to_wire),
        address: status.map(|status| status.address.to_string()).unwrap_or_default(),
        roles: list_to_wire(node.roles.iter().filter(|_| node.state == NodeState::Up)),
        labels: node.labels.clone().into(),
        tpm_usage: node.tpm_usage.to_string(),
        storage: node.storage.to_string(),
        attested: verdict == Some(Ok(()))
            && node.state != NodeState::Decommissioned
            && health != Health::Locked,
        tpm: (node.tpm_usage == TpmUsage::PresentAndUsed)
            .then(|| Tpm { locked_out: lockout().is_some(), ..tpm(state, id, fault) }),
        clones,
        inventory: None,
        image: status.is_some_and(|status| status.image),
        secure_boot: status.is_some_and(|status| status.secure_boot),
        instance: status.map_or(0, |status| status.instance),
        certificate_expires: node.certificate.map(|validity| time_to_wire(validity.expires)),
        registered: Some(time_to_wire(node.registered)),
        token_id: node.token.as_ref().map(ToString::to_string).unwrap_or_default(),
        join_key: node.join_key.to_string(),
        registration: node.registration.as_ref().map(ToString::to_string).unwrap_or_default(),
        host: host.map(|host| host.name.to_string()).unwrap_or_default(),
        pod_cidrs: list_to_wire(host.into_iter().flat_map(|host| &host.pod_cidrs)),
        envelope_current: status
            .is_some_and(|status| status.recovery_key.as_ref() == Some(recovery_key)),
        digest: status
            .and_then(|status| Some(status.software.as_ref()?.digest.to_string()))
            .unwrap_or_default(),
        claimed_labels: list_to_wire(&node.claimed_labels),
        version: status.and_then(|status| status.version.clone()).unwrap_or_default(),
    })
}

fn tpm(state: &State, id: NodeId, fault: Option<&Fault>) -> Tpm {
    let (record, status) = (state.get::<AttestationRecord>(&id), state.get::<StatusRecord>(&id));
    let permit = seals::current_permit(state, id, Timestamp::now());
    let mut tpm = Tpm {
        failure: fault.map(ToString::to_string).unwrap_or_default(),
        pcrs_since: record.and_then(|record| record.pcrs_since).map(time_to_wire),
        sealed_pcrs: status
            .into_iter()
            .flat_map(|status| status.sealed_pcrs.indices())
            .map(u32::from)
            .collect(),
        moved_pcrs: moved_pcrs(state, id).into_iter().map(u32::from).collect(),
        lock_report: state.get::<LockRecord>(&id).map_or(0, |lock| lock.stream),
        reseal_expires: permit.map(|permit| time_to_wire(permit.expires)),
        reseal_armed: status.is_some_and(|status| {
            status.permit != 0 && permit.is_none_or(|permit| permit.id == status.permit)
        }),
        ..Default::default()
    };
    if let Some(AttestationRecord { changes, .. }) = record {
        tpm.changes = changes.causes(&changes.pcrs());
        if let Some(lock) = state.get::<LockRecord>(&id) {
            // A locked node says itself what it is sealed to. That counts only if it said the same while it was open.
            let is_vouched = status.is_some_and(|status| status.sealed_pcrs == lock.sealed_pcrs)
                && changes.pcrs() == moved_pcrs(state, id);
            tpm.change_id = if is_vouched { changes.id() } else { id.to_string() };
        }
    }
    if let Some(hardware) = record.and_then(|record| record.hardware.as_ref()) {
        (tpm.ek_hash, tpm.ek_kind) = (hardware.ek_hash.to_string(), hardware.ek_kind.clone());
        tpm.ek_issuer = hardware.ek_issuer.clone().unwrap_or_default();
        tpm.trusted_by = hardware.trusted_by.as_ref().map(ToString::to_string).unwrap_or_default();
    }
    tpm
}

/// For a node that has come up under changed PCRs, on a permit that no longer stands.
fn lapsed_permit(state: &State, id: NodeId, health: Health) -> Option<String> {
    let (status, quoted) =
        (state.get::<StatusRecord>(&id)?, state.get::<AttestationRecord>(&id)?.pcrs.as_ref()?);
    let has_lapsed =
        status.permit != 0 && seals::current_permit(state, id, Timestamp::now()).is_none();
    (health == Health::Unreachable && has_lapsed && !status.sealed_pcrs.unmet_by(quoted).is_empty())
        .then(|| seals::no_permit(id).message)
}

fn moved_pcrs(state: &State, id: NodeId) -> Vec<u8> {
    let quoted = state.get::<AttestationRecord>(&id).and_then(|record| record.pcrs.as_ref());
    state
        .get::<LockRecord>(&id)
        .zip(quoted)
        .map(|(lock, quoted)| lock.sealed_pcrs.unmet_by(quoted))
        .unwrap_or_default()
}
