//! An upgrade of Kubernetes: one rollout for etcd, one for the control plane, and one for the workers.
//!
//! It waits at a node that fails, and so goes no further. It does not halt, because the node keeps trying.

use std::collections::BTreeSet;

use hearth_model::artifact::ArtifactName;
use hearth_model::kubernetes::Version;
use hearth_model::service::MAX_BATCH;
use hearth_model::{Invalid, NodeId, Refusal, UserRole};

use super::{bundle, conflict, enabled, has_role, report};
use crate::records::*;
use crate::rules::rollout::{Position, Rollout, Turn};
use crate::store::{State, Txn};

/// Each keeps a bundle on every node.
const MAX_REPLACED: usize = 4;

/// Returns whether that is a change. It may replace an upgrade that is unfinished, also by going back.
pub(crate) fn start(
    txn: &mut Txn,
    artifact: &ArtifactName,
    batch: Option<u32>,
    by: UserRole,
) -> Result<bool, Refusal> {
    if batch.is_some_and(|batch| batch > MAX_BATCH) {
        return Err(Invalid::new(format!("a batch has at most {MAX_BATCH} nodes")).into());
    }
    let (old, new) = (enabled(txn)?, bundle(txn, artifact, by)?);
    if new.digest == old.bundle.digest {
        return Ok(false);
    }
    let (from, mut replaced) = match old.upgrade.clone() {
        None => (old.bundle.clone(), Vec::new()),
        Some(Upgrade { from, mut replaced, progress, .. }) => {
            replaced.push((old.bundle.clone(), progress));
            (from, replaced)
        }
    };
    replaced.retain(|(_, progress)| (progress.part, progress.reach) > (Part::Etcd, Reach::NoOne));
    if replaced.len() > MAX_REPLACED {
        return Err(conflict(format!(
            "{MAX_REPLACED} upgrades in a row are unfinished; let this one finish, or restore a backup"
        )));
    }
    // A program that no node has run yet has written nothing in its own formats.
    let begun = replaced.iter().map(|(bundle, progress)| (bundle, progress.part > Part::Etcd));
    for (earlier, has_served) in begun.chain([(&from, true)]) {
        if has_served {
            check_step("Kubernetes", earlier.versions.kubernetes, new.versions.kubernetes)?;
        }
        check_step("etcd", earlier.versions.etcd, new.versions.etcd)?;
    }
    txn.describe(format_args!("from {} to {artifact}", old.bundle.artifact));
    let progress = Progress { part: Part::Etcd, reach: Reach::NoOne, wave: BTreeSet::new() };
    let upgrade = Some(Upgrade { from, batch, progress, replaced });
    Ok(txn.put(&Only, &KubernetesRecord { bundle: new, upgrade, ..old.clone() }))
}

fn check_step(program: &str, from: Version, to: Version) -> Result<(), Refusal> {
    let [old, next, new] = [
        (from.major, from.minor),
        (from.major, from.minor.saturating_add(1)),
        (to.major, to.minor),
    ];
    if new < old {
        Err(conflict(format!(
            "{program} cannot go back from {from} to {to}, since it has rewritten its data"
        )))
    } else if new > next {
        Err(conflict(format!(
            "{program} cannot skip a minor version, from {from} to {to}; upgrade to {}.{} first",
            next.0, next.1
        )))
    } else {
        Ok(())
    }
}

impl Rollout for KubernetesRecord {
    const HALTED: &str = "kubernetes.halt";
    const FINISHED: &str = "kubernetes.upgraded";
    const HOW_TO_RESUME: &str = "take its roles in Kubernetes away";

    fn label(&self) -> String {
        format!("{} to {}", self.part().map_or("", Part::noun), self.bundle.artifact)
    }

    fn position(&self) -> Position {
        match &self.upgrade {
            Some(Upgrade { progress, .. }) => {
                Position { reach: progress.reach, wave: progress.wave.clone(), halted: None }
            }
            None => Position { reach: Reach::Everyone, wave: BTreeSet::new(), halted: None },
        }
    }

    fn set_position(&mut self, Position { reach, wave, .. }: Position) {
        let Some(Upgrade { progress, .. }) = &mut self.upgrade else { return };
        match (reach, Part::ALL.into_iter().find(|part| *part > progress.part)) {
            (Reach::Everyone, None) => self.upgrade = None,
            (Reach::Everyone, Some(part)) => {
                *progress = Progress { part, reach: Reach::NoOne, wave }
            }
            _ => (progress.reach, progress.wave) = (reach, wave),
        }
    }

    fn batch(&self) -> Option<u32> {
        self.upgrade.as_ref()?.batch
    }

    fn participants(&self, state: &State, _: &Only) -> impl Iterator<Item = NodeId> {
        state
            .table::<KubernetesNodeRecord>()
            .keys()
            .copied()
            .filter(|id| self.takes_part(state, *id))
    }

    fn is_pending(&self, state: &State, _: &Only, id: NodeId) -> bool {
        self.takes_part(state, id) && !self.works_on(state, id)
    }

    fn queue(&self, state: &State, only: &Only) -> impl Iterator<Item = Turn> {
        let (goes_alone, reach) = (self.part() != Some(Part::Worker), self.position().reach);
        // Each controller counts for the quorum, so none restarts while another is down.
        let is_down = |id: &NodeId| !state.is_present(*id) || !self.works_on(state, *id);
        let down: Vec<_> = if goes_alone {
            self.participants(state, only).filter(is_down).collect()
        } else {
            Vec::new()
        };
        let turn = move |id: NodeId| {
            let is_held =
                down.iter().any(|other| *other != id) || goes_alone && !state.is_present(id);
            Turn {
                id,
                group: 0,
                goes_alone,
                hold: is_held.then_some("may restart only while every controller is ready"),
            }
        };
        self.participants(state, only).filter(move |id| Reach::UpTo(*id) > reach).map(turn)
    }

    fn failure(&self, _: &State, _: &Only) -> Option<String> {
        None
    }
}

impl KubernetesRecord {
    /// The one that is being upgraded.
    pub fn part(&self) -> Option<Part> {
        Some(self.upgrade.as_ref()?.progress.part)
    }

    fn takes_part(&self, state: &State, id: NodeId) -> bool {
        let node = state.get::<NodeRecord>(&id).filter(|node| !node.suspended);
        node.zip(self.part()).is_some_and(|(node, part)| has_role(node, part))
    }

    /// Whether the part that is being upgraded works on a node, from the bundle that it is to have there now.
    fn works_on(&self, state: &State, id: NodeId) -> bool {
        report(state, self, id).zip(self.part()).is_some_and(|(report, part)| {
            report.working[part as usize] == Some(self.bundle_for(part, id).digest)
        })
    }
}

impl Part {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Controller => "the control plane",
            Self::Worker => "the workers",
        }
    }
}
