//! Artifacts: which may be pushed and deleted, who is assigned each, and which members have each.

use std::collections::BTreeSet;

use hearth_model::artifact::{ArtifactKind, ArtifactName, Digest};
use hearth_model::{Invalid, NodeId, Reason, Refusal, Rights, Stage, UserRole, short_list};

use super::resource::{Change, Diff, Request, Resource};
use super::{kubernetes, members, services};
use crate::records::*;
use crate::store::{State, Txn, damage};

pub(crate) const MAX_ARTIFACTS: usize = 1024;
/// What a node that was never a member may report, so that a batch of reports fits one transaction.
const MAX_HELD_BY_WORKER: usize = 512;
const MAX_ERRORS_OF_WORKER: usize = 16;
/// For all of a node's errors together.
const ERROR_BYTES: usize = 2048;

/// The artifacts that a node must have, and may read, if it is to run these services. One may be there twice.
pub(crate) fn assigned<'a>(
    state: &'a State,
    id: NodeId,
    node: &NodeRecord,
    services: impl Iterator<Item = &'a Revision>,
) -> Vec<&'a ArtifactRecord> {
    if is_member(state, id) && !node.suspended {
        return state.all::<ArtifactRecord>().map(|(_, record)| record).collect();
    }
    let names = services
        .flat_map(|revision| revision.service.artifacts())
        .chain(super::updates::artifact(state, id, node))
        .chain(kubernetes::artifacts(state, id, node));
    names.filter_map(|name| state.get(name)).collect()
}

/// What keeps an artifact from being deleted, in words such as `update till:1.4`.
pub(crate) fn used_by(state: &State, name: &ArtifactName) -> Vec<String> {
    let uses = |record: &ServiceRecord| {
        record.revisions().flat_map(|one| one.service.artifacts()).any(|own| own == name)
    };
    let services = state.all::<ServiceRecord>().filter(|(_, record)| uses(record));
    let update = state.get::<UpdateRecord>(name).map(|_| format!("update {name}"));
    let kubernetes = kubernetes::uses(state, name).then(|| "kubernetes".into());
    services
        .map(|(service, _)| format!("service {service}"))
        .chain(update)
        .chain(kubernetes)
        .collect()
}

pub(crate) fn is_assigned(state: &State, id: NodeId, digest: &Digest) -> bool {
    let Some(node) = state.get::<NodeRecord>(&id) else { return false };
    let shipped = state.all::<ServiceRecord>().filter(|(_, record)| {
        record.revisions().any(|one| one.service.artifacts().next().is_some())
    });
    let services =
        shipped.filter_map(|(name, record)| services::assigned(state, name, record, id, node));
    assigned(state, id, node, services).iter().any(|record| record.digest == *digest)
}

pub(crate) fn is_member(state: &State, id: NodeId) -> bool {
    state.get::<MemberRecord>(&id).is_some()
}

/// Whether the node's last report says that it has the whole artifact.
pub(crate) fn holds(state: &State, id: NodeId, digest: &Digest) -> bool {
    state.get::<StatusRecord>(&id).is_some_and(|status| status.artifacts.contains(digest))
}

/// Why the node cannot fetch the artifact, by its last report.
pub(crate) fn failure<'a>(state: &'a State, id: NodeId, digest: &Digest) -> Option<&'a str> {
    let status = state.get::<StatusRecord>(&id)?;
    if status.version.is_some() && status.service_level == 0 {
        return Some("its release, or its curator's, has no artifacts; update the members by hand");
    }
    status.artifact_errors.get(digest).map(String::as_str)
}

/// Cuts what a node says of its artifacts to a size that the store can take from every node at once.
pub(crate) fn limit_report(state: &State, id: NodeId, status: &mut StatusRecord) {
    let was_member = state.get::<NodeRecord>(&id).is_some_and(|node| node.left_roster.is_some());
    let more = if was_member || is_member(state, id) { MAX_ARTIFACTS } else { 0 };
    while status.artifacts.len() > MAX_HELD_BY_WORKER + more {
        status.artifacts.pop_last();
    }
    while status.artifact_errors.len() > MAX_ERRORS_OF_WORKER + more {
        status.artifact_errors.pop_last();
    }
    let length = (ERROR_BYTES / status.artifact_errors.len().max(1)).clamp(40, 512);
    for error in status.artifact_errors.values_mut() {
        error.truncate(error.floor_char_boundary(length));
    }
}

/// Whether this is true of more than half of the voters.
pub(crate) fn is_majority(state: &State, is_counted: impl Fn(NodeId) -> bool) -> bool {
    let voters = state.all::<MemberRecord>().filter(|(_, member)| member.stage == Stage::Voter);
    let (counted, others): (Vec<_>, Vec<_>) = voters.partition(|(id, _)| is_counted(**id));
    counted.len() > others.len()
}

/// Refuses to let members go while they are up and have an artifact that no voter that stays has.
pub(crate) fn check_departure(state: &State, going: &[NodeId]) -> Result<(), Refusal> {
    let is_lost = |digest: &Digest| {
        let (leave, stay): (Vec<_>, Vec<_>) = members::voters(state)
            .filter(|id| state.is_present(*id) && holds(state, *id, digest))
            .partition(|id| going.contains(id));
        !leave.is_empty() && stay.is_empty()
    };
    let lost = state.all::<ArtifactRecord>().filter(|(_, record)| is_lost(&record.digest));
    let lost: Vec<_> = lost.map(|(name, _)| name).collect();
    if lost.is_empty() {
        return Ok(());
    }
    let message = format!(
        "no other member has the artifacts {} yet; wait until `ctl artifact list` shows one, or delete them",
        short_list(lost.into_iter(), 5)
    );
    Err(Refusal::new(Reason::Conflict, message))
}

/// Those of a node's artifacts that it may remove. It keeps one that the members may need from it. A damaged
/// record could be any artifact's, or could assign any.
pub(crate) fn unused(state: &State, id: NodeId, mut held: BTreeSet<Digest>) -> BTreeSet<Digest> {
    let is_whole = state.damaged.keys().all(|path| damage::is_dispensable(path))
        && !state.is_damaged::<StatusRecord>(&id);
    let Some(node) = state.get::<NodeRecord>(&id).filter(|_| is_whole) else {
        return BTreeSet::new();
    };
    let scarce = state
        .all::<ArtifactRecord>()
        .map(|(_, record)| record)
        .filter(|record| !is_majority(state, |member| holds(state, member, &record.digest)));
    // The former revision's too, so that going back needs no network.
    let revisions = state.all::<ServiceRecord>().flat_map(|(name, record)| {
        record.revisions().chain(
            services::history(state, name, record).and_then(|history| history.former.as_ref()),
        )
    });
    let services = revisions.filter(|revision| services::selects(revision, node));
    for record in scarce.chain(assigned(state, id, node, services)) {
        held.remove(&record.digest);
    }
    held
}

impl Resource for ArtifactRecord {
    type Name = ArtifactName;
    type Spec = Self;

    const NOUN: &str = "artifact";
    const COMMAND: &str = "ctl artifact";

    fn id(name: &ArtifactName, _: &Self) -> ArtifactName {
        name.clone()
    }

    fn id_by_name(_: &State, name: &ArtifactName) -> Option<ArtifactName> {
        Some(name.clone())
    }

    fn check_scope(
        txn: &mut Txn,
        name: &ArtifactName,
        new: &Self,
        by: &Rights,
    ) -> Result<(), Refusal> {
        super::scope::check_push(txn, by, name, new)
    }

    fn is_seen(&self, _: &State, _: &ArtifactName, by: &Rights) -> bool {
        super::scope::has_artifact(by, self)
    }

    fn validate(txn: &mut Txn, spec: &Self, _: UserRole) -> Result<(), Refusal> {
        if spec.system.is_some() != (spec.kind == ArtifactKind::Image) {
            return Err(
                Invalid::new("an image, and no other artifact, has a system's hashes").into()
            );
        }
        let is_plain = |name: &str| {
            (1..=255).contains(&name.len())
                && !name.contains(['/', '\0'])
                && name != "."
                && name != ".."
        };
        if !spec.file_name.as_deref().is_none_or(is_plain) {
            return Err(Invalid::new("the file's name must be a name, and not a path").into());
        }
        // A disk has one manifest for each digest.
        let mut same =
            txn.unguarded().all::<Self>().filter(|(_, other)| other.digest == spec.digest);
        match same.find(|(_, other)| other.contents() != spec.contents()) {
            Some((other, _)) => Err(Refusal::new(
                Reason::Conflict,
                format!(
                    "the artifact {other} has the same digest, with another kind or manifest; use {other}, or delete it first"
                ),
            )),
            None => Ok(()),
        }
    }

    fn matches(&self, spec: &Self) -> bool {
        self.digest == spec.digest
    }

    fn change(
        txn: &mut Txn,
        name: &ArtifactName,
        spec: &Self,
        diff: Diff<Self>,
        _: Request,
    ) -> Result<Change<Self>, Refusal> {
        match diff {
            // Or the deployer could replace what an admin means to use.
            Diff::Same(old) if old.deployer_scope.is_some() && spec.deployer_scope.is_none() => {
                Ok(Change::Write(spec.clone(), "an admin has pushed the same bytes".into()))
            }
            Diff::Same(old) => Ok(Change::Keep(old.clone())),
            Diff::Differs(old) => Err(Refusal::new(
                Reason::Conflict,
                format!(
                    "the artifact {name} has other bytes ({}), and an artifact never changes; push under a new name",
                    old.digest
                ),
            )),
            Diff::New if txn.unguarded().all::<Self>().len() >= MAX_ARTIFACTS => Err(Refusal::new(
                Reason::LimitReached,
                format!(
                    "a cluster has at most {MAX_ARTIFACTS} artifacts; delete one with `ctl artifact delete`"
                ),
            )),
            Diff::New => {
                let description = format!("{}, {} bytes, {}", spec.kind, spec.size, spec.digest);
                Ok(Change::Write(spec.clone(), description))
            }
        }
    }

    fn on_delete(
        &self,
        state: &State,
        name: &ArtifactName,
        _: Request,
    ) -> Result<Option<Self>, Refusal> {
        let users = used_by(state, name);
        if users.is_empty() {
            return Ok(None);
        }
        let message = format!(
            "the artifact {name} is in use by {}; end that use first",
            short_list(users.iter(), 5)
        );
        Err(Refusal::new(Reason::Conflict, message))
    }
}
