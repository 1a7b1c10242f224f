//! A rotation of the CA: beginning it, and going from one stage to the next.
//!
//! Each stage goes through the nodes on the one rollout ([`progress`]), and [`order`] is what a node is told of it.
//! The P-256 CA and Kubernetes' keys change in the same transactions as the CA. No stage waits for a node that is
//! away, since that node follows the successions when it is back.

pub(crate) mod order;
pub(crate) mod progress;
#[cfg(test)]
mod tests;

use hearth_model::service::MAX_BATCH;
use hearth_model::{Domain, Reason, Refusal, Stage, short_list};
use hearth_pki::{Authority, P256Authority};
use jiff::Timestamp;

use super::successions::{self, Draft};
use super::{conflict, members};
use crate::audit::{AuditEvent, Target};
use crate::records::*;
use crate::store::{State, Txn};

/// A stage takes the workers in this many waves. Nothing in it can fail as a new revision can.
const WAVES: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub id: u64,
    pub is_compromised: bool,
    pub force: bool,
}

/// What waits on a connection for the owner's signatures.
pub(crate) struct Proposal {
    pub draft: Draft,
    /// There if it begins a rotation, with the new CA.
    pub rotation: Option<(Request, Authority)>,
}

/// Every key that signs certificates or tokens.
struct Signers {
    authority: AuthorityRecord,
    services: Option<ServiceAuthorityRecord>,
    kubernetes: Option<KubernetesRecord>,
}

impl Proposal {
    /// One that changes no CA. `None` if the chain already names the owner's keys, unless it is forced.
    pub fn for_owner(txn: &mut Txn, force: bool) -> Result<Option<Self>, Refusal> {
        let is_needed = force || !successions::names_owner(txn.unguarded());
        Ok(Some(Self { draft: Draft::for_owner(txn)?, rotation: None }).filter(|_| is_needed))
    }

    /// `None` if the rotation that is under way will do.
    pub fn for_rotation(txn: &mut Txn, request: Request) -> Result<Option<Self>, Refusal> {
        let is_covered = |rotation: &RotationRecord| {
            rotation.request_id == request.id
                || rotation.stage != RotationStage::Complete && !request.is_compromised
        };
        if txn.get(&Only).is_some_and(is_covered) {
            return Ok(None);
        }
        check_nodes(txn, request)?;
        let ca = Authority::generate_successor(&txn.single::<ClusterRecord>()?.config.domain)?;
        let former = txn.single::<AuthorityRecord>()?.signer.certificate();
        let draft = Draft::new(txn, &ca, (!request.is_compromised).then(|| former.clone()))?;
        Ok(Some(Self { draft, rotation: Some((request, ca)) }))
    }

    pub fn accept(&self, txn: &mut Txn, now: Timestamp) -> Result<(), Refusal> {
        self.draft.add(txn)?;
        let Some((request, ca)) = &self.rotation else { return Ok(()) };
        check_nodes(txn, *request)?;
        let (old, mut signers) = (txn.get::<RotationRecord>(&Only), Signers::read(txn)?);
        let number = old.map_or(0, |old| old.number) + 1;
        let mut rotation = RotationRecord {
            number,
            request_id: request.id,
            started: now,
            last_compromise: old.map_or(0, |old| old.last_compromise),
            stage: RotationStage::Trusting,
            batch: txn.unguarded().all::<NodeRecord>().len().div_ceil(WAVES).min(MAX_BATCH as usize)
                as u32,
            reach: Reach::NoOne,
            wave: Default::default(),
        };
        signers.add_next(ca, &txn.single::<ClusterRecord>()?.config.domain)?;
        if request.is_compromised {
            (rotation.stage, rotation.last_compromise) = (RotationStage::Signing, number);
            signers.sign_with_next();
            signers.retire();
        }
        signers.write(txn);
        txn.put(&Only, &rotation);
        let how = if request.is_compromised { "; the old CA is refused at once" } else { "" };
        txn.describe(format_args!("rotation {number}, to the CA {}{how}", ca.certificate().pin()));
        Ok(())
    }
}

/// The rotation, if its stage has gone through the nodes, and there is more to do.
pub(crate) fn finished_stage(state: &State) -> Option<&RotationRecord> {
    state
        .get::<RotationRecord>(&Only)
        .filter(|one| one.reach == Reach::Everyone && one.stage != RotationStage::Complete)
}

/// Whether the old keys stay for a while after the `signing` stage. A pod reads its new token only within a minute.
pub(crate) fn waits_for_pods(state: &State) -> bool {
    let is_due =
        |one: &RotationRecord| one.stage == RotationStage::Signing && !one.is_compromised();
    finished_stage(state).is_some_and(is_due) && state.get::<KubernetesRecord>(&Only).is_some()
}

/// Goes on from a stage that is `finished`, unless another curator has.
pub(crate) fn next_stage(txn: &mut Txn, finished: &RotationRecord) -> Result<(), Refusal> {
    let is_same = |one: &&RotationRecord| {
        (one.number, one.stage, one.reach) == (finished.number, finished.stage, Reach::Everyone)
    };
    let Some(mut rotation) = txn.get::<RotationRecord>(&Only).filter(is_same).cloned() else {
        return Ok(());
    };
    let mut signers = Signers::read(txn)?;
    (rotation.stage, rotation.reach) = match rotation.stage {
        RotationStage::Trusting => {
            signers.sign_with_next();
            (RotationStage::Signing, Reach::NoOne)
        }
        // The nodes have never trusted both.
        RotationStage::Signing if rotation.is_compromised() => {
            (RotationStage::Retiring, Reach::Everyone)
        }
        RotationStage::Signing => {
            signers.retire();
            let mut last = successions::guarded_last(txn)?.clone();
            last.retire_former(&signers.authority.signer);
            successions::put(txn, last);
            (RotationStage::Retiring, Reach::NoOne)
        }
        RotationStage::Retiring | RotationStage::Complete => {
            signers.services.iter_mut().for_each(|services| services.former = None);
            txn.describe(format_args!("rotation {}", rotation.number));
            AuditEvent::by_cluster("ca.retire")
                .record(txn, &Target::new(txn.unguarded().single::<ClusterRecord>()?.id));
            (RotationStage::Complete, Reach::Everyone)
        }
    };
    signers.write(txn);
    txn.put(&Only, &rotation);
    Ok(())
}

/// Whether a former member may know the key of a registration, and so can sign its JWTs.
pub(crate) fn is_exposed(state: &State, registration: &RegistrationRecord) -> bool {
    state
        .get::<RotationRecord>(&Only)
        .is_some_and(|rotation| registration.key_rotation < rotation.last_compromise)
}

/// How many rotations have begun.
pub(crate) fn count(txn: &mut Txn) -> u64 {
    txn.get::<RotationRecord>(&Only).map_or(0, |rotation| rotation.number)
}

/// Refuses a rotation that would lock a node out, or give the new keys to a member that is on its way out.
fn check_nodes(txn: &mut Txn, request: Request) -> Result<(), Refusal> {
    members::guard(txn)?;
    let state = txn.unguarded();
    for (id, member) in state.all::<MemberRecord>() {
        let name = state.name(id);
        if member.stage == Stage::Leaving {
            return Err(Refusal::new(
                Reason::Unavailable,
                format!("the member {name} has yet to leave"),
            ));
        }
        match state.get::<StatusRecord>(id) {
            Some(status) if status.trust.is_some() => {}
            _ if progress::is_too_old(state, *id) => {
                return Err(conflict(format!(
                    "the member {name} runs a release that cannot follow a rotation; update every member first"
                )));
            }
            _ => {
                return Err(Refusal::new(
                    Reason::Unavailable,
                    format!("the member {name} has yet to connect"),
                ));
            }
        }
    }
    let old: Vec<_> =
        progress::participants(state).filter(|id| progress::is_too_old(state, *id)).collect();
    if request.is_compromised && !request.force && !old.is_empty() {
        return Err(conflict(format!(
            "these nodes run a release that cannot follow, and would be locked out until it is replaced on the machine: {}. \
             Update them first, or add --force",
            short_list(old.iter().map(|id| state.name(id)), 20)
        )));
    }
    Ok(())
}

impl Signers {
    fn read(txn: &mut Txn) -> Result<Self, Refusal> {
        let authority = txn.single::<AuthorityRecord>()?.clone();
        Ok(Self {
            authority,
            services: txn.get(&Only).cloned(),
            kubernetes: txn.get(&Only).cloned(),
        })
    }

    fn add_next(&mut self, ca: &Authority, domain: &Domain) -> Result<(), Refusal> {
        let signer = self.authority.signer.certificate();
        self.authority.bundle = [signer, ca.certificate()].into_iter().cloned().collect();
        self.authority.next = Some(ca.clone());
        if let Some(services) = &mut self.services {
            (services.next, services.former) = (Some(P256Authority::generate(domain)?), None);
        }
        Ok(self.kubernetes.iter_mut().try_for_each(|record| record.keys.add_next(domain))?)
    }

    fn sign_with_next(&mut self) {
        if let Some(next) = self.authority.next.take() {
            let former = std::mem::replace(&mut self.authority.signer, next);
            self.authority.bundle = [&self.authority.signer, &former]
                .map(|ca| ca.certificate().clone())
                .into_iter()
                .collect();
        }
        if let Some(services) = &mut self.services
            && let Some(next) = services.next.take()
        {
            services.former =
                Some(std::mem::replace(&mut services.signer, next).certificate().clone());
        }
        self.kubernetes.iter_mut().for_each(|record| record.keys.sign_with_next());
    }

    /// The services' former CA stays in its record, since each node drops it in its turn.
    fn retire(&mut self) {
        self.authority = AuthorityRecord::new(self.authority.signer.clone());
        self.kubernetes.iter_mut().for_each(|record| record.keys.retire_others());
    }

    fn write(self, txn: &mut Txn) {
        txn.put(&Only, &self.authority);
        self.services.map(|record| txn.put(&Only, &record));
        self.kubernetes.map(|record| txn.put(&Only, &record));
    }
}
