//! Kubernetes: enabling and disabling it, and what each node is to run of it.
//!
//! [`places`] gives nodes their names and pod CIDRs, [`certificates`] their identities, and [`upgrade`] other versions.

pub(crate) mod certificates;
pub(crate) mod places;
#[cfg(test)]
mod tests;
pub(crate) mod upgrade;

use std::collections::BTreeSet;
use std::time::Duration;

use hearth_model::artifact::{ArtifactKind, ArtifactName};
use hearth_model::kubernetes::Networks;
use hearth_model::{Invalid, NodeId, NodeState, Reason, Refusal, Role, UserRole, short_list};
use hearth_pki::kubernetes::Keys;

use super::resource::{self, Request};
use super::{conflict, credentials, members, nodes, services};
use crate::records::*;
use crate::store::{State, Txn};

const MAX_IMAGES: usize = 64;
/// As for Hearth's own etcd.
const MAX_CONTROLLERS: usize = 9;
const LONGEST_DRAIN: Duration = Duration::from_hours(24);

/// What `ctl kubernetes enable` asks for.
pub(crate) struct Spec {
    pub artifact: ArtifactName,
    pub networks: Networks,
    pub drain_timeout: Duration,
}

/// Returns whether that is a change.
pub(crate) fn enable(
    txn: &mut Txn,
    spec: &Spec,
    keys: &Keys,
    request: Request,
) -> Result<bool, Refusal> {
    let Spec { networks, drain_timeout, .. } = *spec;
    if drain_timeout > LONGEST_DRAIN {
        return Err(Invalid::new("--drain-timeout is at most 24h").into());
    }
    services::require_level(txn.unguarded(), 1)?;
    let bundle = bundle(txn, &spec.artifact, request.by)?;
    if let Some(old) = txn.get::<KubernetesRecord>(&Only) {
        if old.bundle.digest != bundle.digest {
            let old = &old.bundle.artifact;
            return Err(conflict(format!(
                "Kubernetes is already enabled, with {old}; use `ctl kubernetes upgrade`"
            )));
        }
        if old.networks != networks {
            return Err(conflict(
                "Kubernetes is already enabled with other networks, which cannot change; see `ctl kubernetes status`",
            ));
        }
        return Ok(txn.put(&Only, &KubernetesRecord { drain_timeout, ..old.clone() }));
    }
    let id = begin(txn, |_| true, request)?;
    txn.describe(format_args!(
        "{}; pods: {}; services: {}; network: {}",
        bundle.artifact,
        networks.pod_cidr(),
        networks.service_cidr(),
        networks.pod_network
    ));
    let record = KubernetesRecord {
        id,
        bundle,
        networks,
        drain_timeout,
        keys: keys.clone(),
        images: BTreeSet::new(),
        voters: BTreeSet::new(),
        learners: BTreeSet::new(),
        founder: None,
        first_data: None,
        upgrade: None,
    };
    Ok(txn.put(&Only, &record))
}

/// Makes a new cluster from a backup's record. `data` is the artifact that has the backup's data.
pub(crate) fn restore(
    txn: &mut Txn,
    saved: &KubernetesRecord,
    data: Option<&ArtifactName>,
    request: Request,
) -> Result<(), Refusal> {
    let (state, old) = (txn.unguarded(), txn.get::<KubernetesRecord>(&Only));
    if old.is_some_and(|old| old.networks != saved.networks) {
        return Err(conflict(
            "Kubernetes has other networks now than in the backup; first run `ctl kubernetes disable`",
        ));
    }
    // The call has been repeated.
    if old.is_some_and(|old| data.is_some() && old.first_data.as_ref() == data) {
        return Ok(());
    }
    let Bundle { artifact, digest, .. } = &saved.bundle;
    if txn.get::<ArtifactRecord>(artifact).is_none_or(|found| found.digest != *digest) {
        return Err(conflict(format!(
            "the backup's Kubernetes ran from the artifact {artifact} ({digest}); push that bundle again"
        )));
    }
    data.map(|data| resource::get::<ArtifactRecord>(txn, data, request.by)).transpose()?;
    let record = KubernetesRecord {
        id: begin(txn, |id| state.is_present(id), request)?,
        images: saved
            .images
            .iter()
            .filter(|name| state.get::<ArtifactRecord>(name).is_some())
            .cloned()
            .collect(),
        voters: BTreeSet::new(),
        learners: BTreeSet::new(),
        founder: None,
        first_data: data.cloned(),
        upgrade: None,
        ..saved.clone()
    };
    txn.describe(artifact);
    txn.put(&Only, &record);
    Ok(())
}

/// Returns the id for a new cluster. If no controller `counts`, the members become the controllers.
fn begin(txn: &mut Txn, counts: impl Fn(NodeId) -> bool, request: Request) -> Result<u64, Refusal> {
    let (state, role) = (txn.unguarded(), Role::kubernetes_controller());
    if state.get::<KubernetesRecord>(&Only).is_none() {
        if !state.table::<KubernetesNodeRecord>().is_empty() {
            return Err(Refusal::new(
                Reason::Unavailable,
                "the last Kubernetes cluster is still being removed",
            ));
        }
        if let Some(one) = credentials::lesser_grant_of(state, &role, request.now) {
            let (kind, id, user) = (one.kind.as_str(), one.id, one.author.user);
            return Err(conflict(format!(
                "{user}, who is no admin, could make a controller with the {kind} {id}; end that {kind} first"
            )));
        }
    }
    if !state.all::<NodeRecord>().any(|(id, node)| has_role(node, Part::Controller) && counts(*id))
    {
        for id in members::voters(state) {
            nodes::set_role(txn, id, &role, true, request.now)?;
        }
    }
    next_id(txn)
}

fn next_id(txn: &mut Txn) -> Result<u64, Refusal> {
    Ok(txn.single::<ClusterRecord>()?.epoch << 40 | txn.unguarded().revision.unsigned_abs())
}

/// Returns whether that is a change. The nodes keep their roles, which then mean nothing again.
pub(crate) fn disable(txn: &mut Txn) -> Result<bool, Refusal> {
    let has_remains =
        txn.unguarded().all::<StatusRecord>().filter_map(|(_, status)| status.kubernetes.as_ref());
    let ended = txn.get::<KubernetesEndRecord>(&Only).map_or(0, |end| end.id);
    // After Hearth is restored from an older backup, nodes can have a cluster of which there is no record.
    if txn.get::<KubernetesRecord>(&Only).is_none()
        && has_remains.map(|report| report.cluster_id).all(|id| id <= ended)
    {
        return Ok(false);
    }
    txn.delete::<KubernetesRecord>(&Only);
    let id = next_id(txn)?;
    Ok(txn.put(&Only, &KubernetesEndRecord { id }))
}

/// Returns whether that is a change.
pub(crate) fn set_image(
    txn: &mut Txn,
    name: &ArtifactName,
    is_wanted: bool,
    by: UserRole,
) -> Result<bool, Refusal> {
    let mut record = enabled(txn)?.clone();
    if !is_wanted {
        record.images.remove(name);
    } else if resource::get::<ArtifactRecord>(txn, name, by)?.kind != ArtifactKind::Container {
        return Err(Invalid::new(format!("{name} is not an OCI image")).into());
    } else if hearth_model::kubernetes::image_reference(name).is_none() {
        let message = format!(
            "{name} cannot be an image's name; push it as NAME:TAG, with NAME in lower case and no '+'"
        );
        return Err(Invalid::new(message).into());
    } else if record.images.insert(name.clone()) && record.images.len() > MAX_IMAGES {
        let message = format!(
            "at most {MAX_IMAGES} images are imported; end one with `ctl kubernetes import-image --remove`"
        );
        return Err(Refusal::new(Reason::LimitReached, message));
    }
    txn.describe(if is_wanted { "import" } else { "remove" });
    Ok(txn.put(&Only, &record))
}

/// Takes a leader's word for the members of Kubernetes' etcd.
pub(crate) fn record_members(
    txn: &mut Txn,
    (cluster_id, leader): (u64, NodeId),
    voters: &BTreeSet<NodeId>,
    learners: &BTreeSet<NodeId>,
) -> Result<bool, Refusal> {
    let old = enabled(txn)?;
    // A learner can have been promoted, and elected, since the last record.
    let is_promoted = old.learners.contains(&leader) && !old.voters.is_disjoint(voters);
    if old.id != cluster_id
        || !(old.voters.contains(&leader) || is_promoted || old.founder == Some(leader))
    {
        return Err(super::not_allowed(
            "this node is not on record as a member of Kubernetes' etcd",
        ));
    }
    if !voters.contains(&leader) || voters.len() + learners.len() > 2 * MAX_CONTROLLERS {
        return Err(
            Invalid::new("those are not the members of an etcd that this node leads").into()
        );
    }
    let names = |ids: &BTreeSet<NodeId>| {
        short_list(ids.iter().map(|id| txn.unguarded().name(id)), ids.len())
    };
    txn.describe(format!("voters: [{}]; learners: [{}]", names(voters), names(learners)));
    let (voters, learners) = (voters.clone(), learners.clone());
    Ok(txn.put(
        &Only,
        &KubernetesRecord { voters, learners, founder: None, first_data: None, ..old.clone() },
    ))
}

/// Refuses to take the nodes in `going` from Kubernetes if its etcd could not do without them. A node that loses
/// only its role votes until it is out of etcd; one that is cut off does not.
pub(crate) fn check_departure(
    txn: &mut Txn,
    going: &[NodeId],
    is_cut_off: bool,
) -> Result<(), Refusal> {
    let state = txn.unguarded();
    let Some(record) = txn.get::<KubernetesRecord>(&Only) else { return Ok(()) };
    let (leave, stay): (Vec<NodeId>, Vec<_>) =
        record.voters.iter().partition(|id| going.contains(id));
    let is_controller =
        |id: &NodeId| state.get(id).is_some_and(|node| has_role(node, Part::Controller));
    let present = |ids: &[NodeId]| ids.iter().filter(|id| state.is_present(**id)).count();
    let names = short_list(leave.iter().map(|id| state.name(id)), 5);
    // A node that is away, or stolen, gives no vote anyway, and must never be impossible to shut out.
    if leave.is_empty() || is_cut_off && present(&leave) == 0 {
        Ok(())
    } else if !stay.iter().any(is_controller) {
        Err(conflict(format!(
            "no other controller than {names} has Kubernetes' data; first add one and run `ctl kubernetes wait`, or run `ctl kubernetes disable`"
        )))
    } else if is_cut_off && present(&stay) * 2 <= record.voters.len() {
        Err(conflict(format!(
            "Kubernetes' etcd would have no quorum without {names}; first remove the role kubernetes-controller, and run `ctl kubernetes wait`"
        )))
    } else {
        Ok(())
    }
}

/// The parts that a node is to run. It keeps a part for which it has lost the role until it has handed that over.
pub(crate) fn parts(
    state: &State,
    record: &KubernetesRecord,
    id: NodeId,
    node: &NodeRecord,
) -> impl Iterator<Item = Part> + use<> {
    // A node's word keeps a place that it has, and gets it none.
    let has_pods = state.get::<KubernetesNodeRecord>(&id).is_some()
        && report(state, record, id).is_some_and(|report| report.has_pods);
    let kept = [record.is_etcd_member(id), false, has_pods];
    let runs = Part::ALL
        .map(|part| has_role(node, part) || node.state == NodeState::Up && kept[part as usize]);
    Part::ALL.into_iter().filter(move |part| runs[*part as usize])
}

pub(crate) fn has_role(node: &NodeRecord, part: Part) -> bool {
    let role = if part == Part::Worker {
        Role::kubernetes_worker()
    } else {
        Role::kubernetes_controller()
    };
    node.state == NodeState::Up && node.roles.contains(&role)
}

pub(crate) fn has_working_etcd(state: &State, record: &KubernetesRecord, id: NodeId) -> bool {
    state.is_present(id)
        && report(state, record, id)
            .is_some_and(|report| report.working[Part::Etcd as usize].is_some())
}

/// Whether Kubernetes' etcd can do without a node for a while, or `None` if the node has no vote in it. With one or
/// two voters it cannot, and yet they must be updated, so there all the others must be working.
pub(crate) fn can_spare(state: &State, id: NodeId) -> Option<bool> {
    let record =
        state.get::<KubernetesRecord>(&Only).filter(|record| record.voters.contains(&id))?;
    let working = record
        .voters
        .iter()
        .filter(|other| **other != id && has_working_etcd(state, record, **other))
        .count();
    Some(working >= (record.voters.len() / 2 + 1).min(record.voters.len() - 1))
}

/// What a node has last said of this cluster.
pub(crate) fn report<'a>(
    state: &'a State,
    record: &KubernetesRecord,
    id: NodeId,
) -> Option<&'a KubernetesReport> {
    state
        .get::<StatusRecord>(&id)?
        .kubernetes
        .as_ref()
        .filter(|report| report.cluster_id == record.id)
}

/// The artifacts that a node needs. In an upgrade it fetches the new bundle before its turn.
pub(crate) fn artifacts<'a>(
    state: &'a State,
    id: NodeId,
    node: &NodeRecord,
) -> Vec<&'a ArtifactName> {
    let Some(record) = state.get::<KubernetesRecord>(&Only) else { return Vec::new() };
    let Some(last) = parts(state, record, id, node).last() else { return Vec::new() };
    let images = record.images.iter().filter(|_| last == Part::Worker);
    record
        .bundles()
        .map(|bundle| &bundle.artifact)
        .chain(images)
        .chain(record.first_data.iter().filter(|_| record.founder == Some(id)))
        .collect()
}

pub(crate) fn uses(state: &State, name: &ArtifactName) -> bool {
    state.get::<KubernetesRecord>(&Only).is_some_and(|record| {
        record.images.contains(name)
            || record.first_data.as_ref() == Some(name)
            || record.bundles().any(|bundle| bundle.artifact == *name)
    })
}

pub(crate) fn enabled<'a>(txn: &mut Txn<'a>) -> Result<&'a KubernetesRecord, Refusal> {
    let message = "Kubernetes is not enabled; see `ctl kubernetes enable --help`";
    txn.get(&Only).ok_or_else(|| Refusal::new(Reason::NotFound, message))
}

fn bundle(txn: &mut Txn, name: &ArtifactName, by: UserRole) -> Result<Bundle, Refusal> {
    let artifact = resource::get::<ArtifactRecord>(txn, name, by)?;
    let versions = artifact.bundle.ok_or_else(|| {
        Invalid::new(format!(
            "{name} is not a bundle; push the directory that `ctl kubernetes bundle` makes"
        ))
    })?;
    Ok(Bundle { artifact: name.clone(), digest: artifact.digest, versions })
}
