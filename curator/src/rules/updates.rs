//! Updates, as a resource and as a rollout, and which node is to have which.
//!
//! A node tries an update only while it is in the wave. So a node that was away, or is new, also waits for its turn.

use std::time::Duration;

use hearth_attest::boot::TABLE_PCR;
use hearth_model::artifact::{ArtifactKind, ArtifactName};
use hearth_model::service::MAX_BATCH;
use hearth_model::update::UpdateState;
use hearth_model::{Invalid, NodeId, NodeState, Reason, Refusal, Selector, UserRole};
use jiff::Timestamp;

use super::attestation::Requirements;
use super::members;
use super::resource::{self, Change, Diff, Request, Resource};
use super::rollout::{self, Position, Rollout, Turn};
use crate::records::*;
use crate::store::{State, Txn};

/// Each step of one reads all the others.
const MAX_UPDATES: usize = 32;
const LONGEST_TRIAL: Duration = Duration::from_hours(24);
const SHORTEST_START: Duration = Duration::from_secs(5);

impl Resource for UpdateRecord {
    type Name = ArtifactName;
    type Spec = UpdateSpec;
    const NOUN: &str = "update to";
    const COMMAND: &str = "ctl update";
    const MAY_DELETE_ABSENT: bool = true;

    fn id(name: &ArtifactName, _: &UpdateSpec) -> ArtifactName {
        name.clone()
    }

    fn id_by_name(_: &State, name: &ArtifactName) -> Option<ArtifactName> {
        Some(name.clone())
    }

    fn validate(_: &mut Txn, spec: &UpdateSpec, _: UserRole) -> Result<(), Refusal> {
        let fault = if spec.batch.is_some_and(|batch| batch > MAX_BATCH) {
            format!("a batch has at most {MAX_BATCH} nodes")
        } else if spec.healthy_after > LONGEST_TRIAL {
            "--healthy-after is at most 24h".into()
        } else if !(SHORTEST_START..=LONGEST_TRIAL).contains(&spec.fall_back_after) {
            "--fall-back-after is from 5s to 24h".into()
        } else {
            return Ok(());
        };
        Err(Invalid::new(fault).into())
    }

    fn matches(&self, spec: &UpdateSpec) -> bool {
        self.spec == *spec
    }

    fn change(
        txn: &mut Txn,
        name: &ArtifactName,
        spec: &UpdateSpec,
        diff: Diff<Self>,
        request: Request,
    ) -> Result<Change<Self>, Refusal> {
        let state = txn.unguarded();
        let artifact = resource::get::<ArtifactRecord>(txn, name, request.by)?;
        if artifact.system.is_none() && artifact.kind != ArtifactKind::Program {
            let message = format!("{name} is neither a Hearth image nor a hearthd program");
            return Err(Invalid::new(message).into());
        }
        let record = Self {
            id: txn.single::<ClusterRecord>()?.epoch << 40 | state.revision.unsigned_abs(),
            attempt: 1,
            started: request.now,
            digest: artifact.digest,
            system: artifact.system,
            spec: spec.clone(),
            wave: Default::default(),
            is_paused: false,
            is_complete: false,
            halted: None,
        };
        let selected: Vec<_> = state
            .all::<NodeRecord>()
            .filter(|(id, node)| record.selects(state, **id, node))
            .collect();
        if let Diff::Same(old) = diff
            && selected.iter().all(|(id, node)| old.is_current_for(state, **id, node))
        {
            return Ok(Change::Keep(old.clone()));
        }
        let kind = if record.system.is_some() { "an image" } else { "a daemon" };
        let conflict = |message| Err(Refusal::new(Reason::Conflict, message));
        if selected.is_empty() {
            return conflict(format!(
                "{name} is for nodes that run as {kind}, and none is selected"
            ));
        }
        let can_go_first = |(id, node): &(&NodeId, &NodeRecord)| {
            record.is_canary(node) && software(state, **id).is_some()
        };
        if spec.canary.is_some() && !selected.iter().any(can_go_first) {
            return conflict("--canary matches no selected node that can update itself".into());
        }
        // Its curator would give nodes no order, and so end their trials.
        if let Some((old, _)) =
            state.all::<MemberRecord>().find(|(id, _)| software(state, **id).is_none())
        {
            return conflict(format!(
                "the member {} runs a release that has no updates; update it by hand first",
                state.name(old)
            ));
        }
        if record.system.is_some() && Requirements::of(state)?.depends_on(TABLE_PCR) {
            return conflict("an update of an image changes PCR 5; take that out of the cluster's pcrs, and out of every policy".into());
        }
        let others = state.all::<Self>().filter(|(other, _)| *other != name);
        let (replaced, kept): (Vec<_>, Vec<_>) = others.partition(|(_, old)| record.replaces(old));
        if kept.len() >= MAX_UPDATES {
            return conflict(format!(
                "a cluster has at most {MAX_UPDATES} updates; cancel an old one"
            ));
        }
        replaced.iter().for_each(|(other, _)| txn.delete::<Self>(other));
        let description = format!("{}; selector: [{}]", record.digest, spec.selector);
        Ok(Change::Write(record, description))
    }
}

impl Rollout for UpdateRecord {
    const HALTED: &str = "update.halt";
    const FINISHED: &str = "update.rolled-out";
    const HOW_TO_RESUME: &str = "run `ctl update resume`";
    const REOPENS: bool = true;

    fn label(&self) -> String {
        self.digest.to_string()
    }

    fn position(&self) -> Position {
        let reach = if self.is_complete { Reach::Everyone } else { Reach::NoOne };
        Position { reach, wave: self.wave.clone(), halted: self.halted.clone() }
    }

    fn set_position(&mut self, Position { reach, wave, halted }: Position) {
        (self.is_complete, self.wave, self.halted) = (reach == Reach::Everyone, wave, halted);
    }

    fn batch(&self) -> Option<u32> {
        self.spec.batch
    }

    fn participants(&self, state: &State, _: &ArtifactName) -> impl Iterator<Item = NodeId> {
        state
            .table::<NodeRecord>()
            .keys()
            .copied()
            .filter(|id| self.software_of(state, *id).is_some())
    }

    fn is_pending(&self, state: &State, _: &ArtifactName, id: NodeId) -> bool {
        self.software_of(state, id).is_some_and(|software| !self.is_committed(software))
    }

    /// Canaries come first. Among them and among the rest, Kubernetes' controllers and then the members come
    /// last: a member is the worst node to lose.
    fn queue(&self, state: &State, _: &ArtifactName) -> impl Iterator<Item = Turn> {
        let nodes: Vec<_> = (self.nodes(state))
            .filter_map(|(id, node)| Some((id, self.is_canary(node), software(state, id)?)))
            .collect();
        let has_canary_passed =
            nodes.iter().any(|(_, is_canary, software)| *is_canary && self.is_committed(software));
        // The canaries may have been removed or relabelled before any of them has committed.
        let lacks_canary = self.spec.canary.is_some()
            && !nodes
                .iter()
                .any(|(_, is_canary, software)| *is_canary || self.is_committed(software));
        let turn = |(id, is_canary, software): (NodeId, bool, &SoftwareReport)| {
            let is_member = state.get::<MemberRecord>(&id).is_some();
            let can_be_spared = super::kubernetes::can_spare(state, id);
            let hold = if lacks_canary {
                Some("must follow a canary, and no node is one")
            } else if !state.is_present(id) {
                (is_member || is_canary && !has_canary_passed).then_some("is not connected")
            } else if self.progress(software).0 != UpdateState::Staged {
                Some("has not staged the update yet")
            } else if can_be_spared == Some(false) {
                Some("is a controller that Kubernetes' quorum needs now")
            } else {
                (is_member && !may_restart(state, id))
                    .then_some("is a member that the quorum needs now")
            };
            let group = u8::from(!is_canary) * 3
                + if is_member { 2 } else { u8::from(can_be_spared.is_some()) };
            Turn { id, group, goes_alone: is_member || can_be_spared.is_some(), hold }
        };
        let due = nodes.into_iter().filter(|(_, _, software)| !self.is_committed(software));
        let mut turns: Vec<_> = due.map(turn).collect();
        turns.sort_by_key(|one| (one.group, one.hold.is_some(), !state.is_present(one.id)));
        turns.into_iter()
    }

    fn failure(&self, state: &State, _: &ArtifactName) -> Option<String> {
        state.failing(self.id).find_map(|id| {
            let (progress, report) = self.progress(self.software_of(state, id)?);
            let reason = report.filter(|_| progress == UpdateState::FellBack)?.reason.as_deref();
            Some(format!("{} fell back: {}", state.name(&id), reason.unwrap_or_default()))
        })
    }

    fn hold(&self, now: Timestamp) -> Option<String> {
        if self.is_paused {
            return Some("paused; run `ctl update resume`".into());
        }
        let closed = self.spec.window.as_ref().filter(|window| !window.is_open(now));
        closed.map(|window| format!("waiting for the window {window}"))
    }

    /// Two curators must not give two members a turn at once, in two updates.
    fn guard(txn: &mut Txn) {
        txn.unguarded().all::<Self>().for_each(|(name, _)| _ = txn.get::<Self>(name));
    }
}

impl UpdateRecord {
    /// The nodes for which this is the latest update.
    pub fn nodes<'a>(&'a self, state: &'a State) -> impl Iterator<Item = (NodeId, &'a NodeRecord)> {
        let all = state.all::<NodeRecord>().map(|(id, node)| (*id, node));
        all.filter(move |(id, node)| self.is_in_force(state, *id, node))
    }

    /// Where a node is in this update, and what it has said of it.
    pub fn progress<'a>(
        &self,
        software: &'a SoftwareReport,
    ) -> (UpdateState, Option<&'a UpdateReport>) {
        let report = (software.update.as_ref())
            .filter(|report| (report.id, report.attempt) == (self.id, self.attempt));
        match report {
            _ if self.is_committed(software) => (UpdateState::Committed, None),
            Some(report) => (report.state, Some(report)),
            None => (UpdateState::Waiting, None),
        }
    }

    /// Whether a node may restart into it, as far as the cluster knows.
    pub fn is_turn_of(&self, state: &State, id: NodeId) -> bool {
        self.wave.contains(&id)
            && self.halted.is_none()
            && !self.is_paused
            && (state.get::<MemberRecord>(&id).is_none() || may_restart(state, id))
    }

    /// Whether this is the latest update for a node.
    fn is_in_force(&self, state: &State, id: NodeId, node: &NodeRecord) -> bool {
        in_force(state, id, node).is_some_and(|(_, update)| update.id == self.id)
    }

    /// What a node runs, if this is the latest update for it.
    fn software_of<'a>(&self, state: &'a State, id: NodeId) -> Option<&'a SoftwareReport> {
        let node = state.get(&id)?;
        software(state, id).filter(|_| self.is_in_force(state, id, node))
    }

    /// A node that has committed a later update must not go back to this one when that is cancelled.
    fn is_committed(&self, software: &SoftwareReport) -> bool {
        software.committed >= self.id
    }

    fn selects(&self, state: &State, id: NodeId, node: &NodeRecord) -> bool {
        let is_kind = |status: &StatusRecord| {
            status.version.is_some() && status.image == self.system.is_some()
        };
        node.state == NodeState::Up
            && !node.suspended
            && state.get::<StatusRecord>(&id).is_some_and(is_kind)
            && self.spec.selector.matches(&node.granted_labels())
    }

    fn is_canary(&self, node: &NodeRecord) -> bool {
        self.spec.canary.as_ref().is_some_and(|canary| canary.matches(&node.granted_labels()))
    }

    /// Whether a node is on its way to this update, or has it and still runs it.
    fn is_current_for(&self, state: &State, id: NodeId, node: &NodeRecord) -> bool {
        self.is_in_force(state, id, node)
            && software(state, id).is_none_or(|software| {
                !self.is_committed(software) || software.digest == self.digest
            })
    }

    fn replaces(&self, old: &Self) -> bool {
        self.system.is_some() == old.system.is_some()
            && [&Selector::default(), &old.spec.selector].contains(&&self.spec.selector)
    }
}

/// The latest update that selects a node.
pub(crate) fn in_force<'a>(
    state: &'a State,
    id: NodeId,
    node: &NodeRecord,
) -> Option<(&'a ArtifactName, &'a UpdateRecord)> {
    // The one that cannot be read may be the latest.
    if state.damaged_ids::<UpdateRecord>().next().is_some() {
        return None;
    }
    let selecting =
        state.all::<UpdateRecord>().filter(|(_, update)| update.selects(state, id, node));
    selecting.max_by_key(|(_, update)| update.id)
}

/// The artifact that a node needs for its update. A halted update goes to no further node.
pub(crate) fn artifact<'a>(
    state: &'a State,
    id: NodeId,
    node: &NodeRecord,
) -> Option<&'a ArtifactName> {
    let ((name, update), software) = in_force(state, id, node).zip(software(state, id))?;
    let has_begun = update.progress(software).0 != UpdateState::Waiting;
    (!update.is_committed(software) && (update.halted.is_none() || has_begun)).then_some(name)
}

pub(crate) fn software(state: &State, id: NodeId) -> Option<&SoftwareReport> {
    state.get::<StatusRecord>(&id)?.software.as_ref()
}

/// Returns whether that is a change.
pub(crate) fn pause(txn: &mut Txn, name: &ArtifactName) -> Result<bool, Refusal> {
    let old = txn.get::<UpdateRecord>(name).ok_or_else(|| missing(name))?;
    Ok(txn.put(name, &UpdateRecord { is_paused: true, ..old.clone() }))
}

/// Returns whether that is a change. Nodes that were lost in their trials are no longer waited for.
pub(crate) fn resume(txn: &mut Txn, name: &ArtifactName) -> Result<bool, Refusal> {
    let mut record = txn.get::<UpdateRecord>(name).ok_or_else(|| missing(name))?.clone();
    if record.halted.is_some() {
        record.attempt = record.attempt.saturating_add(1);
        txn.describe(format_args!("attempt {}", record.attempt));
    }
    // The end of a pause must not give up a node that is only rebooting.
    if !std::mem::take(&mut record.is_paused) || record.halted.is_some() {
        record = rollout::resume(txn.unguarded(), name, &record);
    }
    Ok(txn.put(name, &record))
}

fn missing(name: &ArtifactName) -> Refusal {
    Refusal::new(Reason::NotFound, format!("there is no update to {name}; see `ctl update status`"))
}

/// Whether the cluster can do without a member for a while. With one or two voters it cannot, and yet they must be
/// updated, so there all the others must be serving.
fn may_restart(state: &State, id: NodeId) -> bool {
    let is_in_trial = |other: NodeId| {
        software(state, other).is_some_and(|software| {
            software.update.as_ref().is_some_and(|report| report.state == UpdateState::Trying)
                || state.all::<UpdateRecord>().any(|(_, update)| {
                    update.wave.contains(&other)
                        && !matches!(
                            update.progress(software).0,
                            UpdateState::Committed | UpdateState::FellBack
                        )
                })
        })
    };
    let is_serving = |other: &NodeId| {
        state.get::<PresenceRecord>(&PresenceId { node: *other, curator: *other }).is_some()
    };
    let voters = members::voters(state).count();
    let others: Vec<_> = members::voters(state).filter(|other| *other != id).collect();
    !state.all::<MemberRecord>().any(|(other, _)| *other != id && is_in_trial(*other))
        && others.iter().copied().filter(is_serving).count() >= (voters / 2 + 1).min(others.len())
}

#[cfg(test)]
mod tests;
