//! Checks a node's TPM: whether it is the TPM that enrolled, and whether a policy accepts its boot state.

use std::collections::BTreeSet;

use hearth_attest::boot::{self, LOADER_PCR, SYSTEM_PCR};
use hearth_attest::{PcrValue, PcrValues};
use hearth_model::artifact::SystemHashes;
use hearth_model::{
    AttestationMode, ClusterConfig, Invalid, Labels, NodeId, NodeState, PolicyName, Reason,
    Refusal, Selector, TpmMode, TpmUsage,
};
use hearth_pki::Bytes;
use jiff::Timestamp;

use super::challenge::{Endorsement, Proof};
use super::trust;
use crate::records::*;
use crate::store::{State, Txn};

/// The kernel extends this one for as long as it runs.
const IMA_PCR: u8 = 10;
/// A node boots its committed system again after each trial that fails, so that one is always among the latest.
const SYSTEMS_KEPT: usize = 4;
const LOCKOUTS_NAMED: usize = 10;

/// What nodes are judged by, as it is or as it would be.
pub(crate) struct Requirements<'a> {
    pub config: &'a ClusterConfig,
    pub policies: Vec<(&'a PolicyName, &'a PolicyRecord)>,
    /// A policy that cannot be read, and so may select any node.
    pub damaged_policy: Option<PolicyName>,
    /// The systems that updates give to nodes.
    pub updates: Vec<(&'a Selector, SystemHashes)>,
}

/// Why a node is not attested.
#[derive(Debug, PartialEq)]
pub(crate) enum Fault {
    NoTpm,
    Unchecked,
    /// It has not shown that it has its own TPM, or one that is trusted.
    Identity(String),
    State(String),
}

pub(crate) struct Outcome {
    pub fault: Option<Fault>,
    pub refusal: Option<Refusal>,
    /// Whether the check has shown something that the audit log should have.
    pub is_news: bool,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::NoTpm => "it uses no TPM",
            Self::Unchecked => "its TPM has not been checked yet",
            Self::Identity(words) | Self::State(words) => words,
        })
    }
}

impl<'a> Requirements<'a> {
    pub fn of(state: &'a State) -> Result<Self, Refusal> {
        Ok(Self {
            config: &state.single::<ClusterRecord>()?.config,
            policies: state.all::<PolicyRecord>().collect(),
            damaged_policy: state.damaged_ids::<PolicyRecord>().next(),
            updates: (state.all::<UpdateRecord>())
                .filter_map(|(_, update)| Some((&update.spec.selector, update.system?)))
                .collect(),
        })
    }

    /// What a firmware and a boot loader measure, and whatever else the cluster goes by.
    pub fn pcrs_to_quote(&self) -> BTreeSet<u8> {
        let in_policies = self.policies.iter().flat_map(|(_, policy)| policy.pcrs.indices());
        (0..16)
            .filter(|index| *index != IMA_PCR)
            .chain(self.config.pcrs.iter())
            .chain(in_policies)
            .collect()
    }

    /// Whether nodes are sealed to a PCR, or any policy has it.
    pub fn depends_on(&self, pcr: u8) -> bool {
        self.config
            .pcrs
            .iter()
            .chain(self.policies.iter().flat_map(|(_, policy)| policy.pcrs.indices()))
            .any(|index| index == pcr)
    }

    pub fn judge(
        &self,
        node: &NodeRecord,
        record: Option<&AttestationRecord>,
    ) -> Result<(), Fault> {
        if node.tpm_usage != TpmUsage::PresentAndUsed {
            return Err(Fault::NoTpm);
        }
        let record = record.ok_or(Fault::Unchecked)?;
        if let Some(why) = &record.unverified {
            return Err(Fault::Identity(why.clone()));
        }
        let (hardware, pcrs) =
            record.hardware.as_ref().zip(record.pcrs.as_ref()).ok_or(Fault::Unchecked)?;
        if !hardware.is_accepted {
            let certificate =
                hardware.ek_issuer.as_ref().map_or("it has no certificate".into(), |name| {
                    format!("its certificate is from {name}")
                });
            return Err(Fault::Identity(format!(
                "its endorsement key {} is not trusted ({certificate}); see `ctl attestation trust add`",
                hardware.ek_hash
            )));
        }
        let granted = node.granted_labels();
        let selecting =
            self.policies.iter().filter(|(_, policy)| policy.selector.matches(&granted));
        match selecting
            .map(|(name, policy)| (unmet(policy, pcrs, self.updated(&granted, record, name)), name))
            .min_by_key(|(unmet, _)| unmet.len())
        {
            Some((unmet, name)) if !unmet.is_empty() => Err(Fault::State(format!(
                "its boot state matches no policy (the nearest, {name}, differs in {}{}); to accept this boot state, run \
                 `ctl attestation policy add NAME --from-node {}`",
                PcrValues::name(&unmet),
                record.changes.in_brackets(&unmet),
                node.join_key.node_id()
            ))),
            Some(_) => Ok(()),
            None => self.damaged_policy.as_ref().map_or(Ok(()), |name| {
                Err(Fault::State(format!(
                    "the policy {name} is damaged, and may apply to this node; see `ctl cluster repair`"
                )))
            }),
        }
    }

    /// The system that a node has booted, if it is one that an update has given it, and is so for this policy.
    fn updated(
        &self,
        granted: &Labels,
        record: &AttestationRecord,
        policy: &PolicyName,
    ) -> Option<SystemHashes> {
        let earlier =
            record.updated.iter().filter(|(name, _)| name == policy).map(|(_, system)| *system);
        let standing = self.updates.iter().filter(|(selector, _)| selector.matches(granted));
        let quoted = record.pcrs.as_ref()?.0.get(&SYSTEM_PCR)?;
        earlier.chain(standing.map(|(_, system)| *system)).find(|system| system.pcr11.0 == quoted.0)
    }

    /// Keeps a node's updated system accepted for when its update has been cancelled or replaced.
    fn note_update(&self, node: &NodeRecord, record: &mut AttestationRecord) {
        let granted = node.granted_labels();
        let passed = self.policies.iter().find_map(|(name, policy)| {
            let (system, pcrs) = self.updated(&granted, record, name).zip(record.pcrs.as_ref())?;
            (policy.selector.matches(&granted) && unmet(policy, pcrs, Some(system)).is_empty())
                .then(|| ((*name).clone(), system))
        });
        if let Some(passed) = passed {
            record.updated.retain(|earlier| *earlier != passed);
            record.updated.insert(0, passed);
            record.updated.truncate(SYSTEMS_KEPT);
        }
    }

    /// Whether a node with this fault gets no unlock key. `tpm = "required"` binds those that have ever
    /// proved a TPM, and new ones.
    pub fn refuses(&self, fault: &Fault, must_prove: bool) -> bool {
        self.config.attestation == AttestationMode::Enforce
            || self.config.tpm == TpmMode::Required
                && must_prove
                && matches!(fault, Fault::Identity(_))
    }

    /// Why this node would get no unlock key, going by its last check.
    pub fn lockout(&self, state: &State, id: &NodeId, node: &NodeRecord) -> Option<Fault> {
        let record = state.get::<AttestationRecord>(id);
        self.judge(node, record).err().filter(|fault| self.locks_out(record, fault))
    }

    /// Whether a fault that [`Self::judge`] has found in this record keeps the node from its unlock key.
    pub fn locks_out(&self, record: Option<&AttestationRecord>, fault: &Fault) -> bool {
        let must_prove = record.is_some_and(|record| {
            record.hardware.as_ref().is_some_and(|hardware| hardware.is_accepted)
        });
        self.config.attestation != AttestationMode::Off && self.refuses(fault, must_prove)
    }

    /// Refuses to make this the standard if that would lock out a node that the present one does not.
    pub fn check_lockouts(&self, state: &State) -> Result<(), Refusal> {
        let present = Requirements::of(state)?;
        let live = state
            .all::<NodeRecord>()
            .filter(|(_, node)| matches!(node.state, NodeState::Up | NodeState::Standby));
        let newly = live.filter(|(id, node)| present.lockout(state, id, node).is_none());
        let lockouts: Vec<_> = newly
            .filter_map(|(id, node)| Some((&node.name, self.lockout(state, id, node)?)))
            .collect();
        if lockouts.is_empty() {
            return Ok(());
        }
        let brief = |fault: &Fault| {
            fault.to_string().split([';', '(']).next().unwrap_or_default().trim().to_owned()
        };
        let named = lockouts.iter().map(|(name, fault)| format!("{name} ({})", brief(fault)));
        let named = hearth_model::short_list(named, LOCKOUTS_NAMED);
        let message = format!("this would lock out these nodes at their next boot: {named}");
        Err(Refusal::new(Reason::WouldLockOut, message))
    }
}

/// The PCRs in which a quote differs from a policy. An `updated` system takes the place of the policy's own.
fn unmet(policy: &PolicyRecord, quoted: &PcrValues, updated: Option<SystemHashes>) -> Vec<u8> {
    let mut unmet = policy.pcrs.unmet_by(quoted);
    let own = policy.artifact.as_ref().map(|(_, system)| *system);
    let has = |index, value: PcrValue| quoted.0.get(&index) == Some(&value);
    if let Some(system) = updated.or(own).filter(|system| has(SYSTEM_PCR, PcrValue(system.pcr11.0)))
    {
        unmet.retain(|index| match *index {
            LOADER_PCR => !boot::standard_boots(&system).any(|value| has(LOADER_PCR, value)),
            other => other != SYSTEM_PCR,
        });
    }
    unmet
}

/// Records what a node has shown, and judges it. The writes are to be made even if it is refused.
pub(crate) fn check(
    txn: &mut Txn,
    id: NodeId,
    node: &NodeRecord,
    shown: &Result<Proof, Invalid>,
    now: Timestamp,
) -> Result<Outcome, Refusal> {
    txn.single::<ClusterRecord>()?;
    let (state, is_new) = (txn.unguarded(), txn.get::<NodeRecord>(&id).is_none());
    let (required, old) =
        (Requirements::of(state)?, txn.get::<AttestationRecord>(&id).cloned().unwrap_or_default());
    let mut record = old.clone();
    match shown
        .as_ref()
        .map_err(Clone::clone)
        .and_then(|proof| Ok((identify(state, id, old.hardware.as_ref(), proof)?, proof)))
    {
        Ok((hardware, proof)) => {
            if old
                .hardware
                .as_ref()
                .is_none_or(|old| old.ek_hash != hardware.ek_hash || !old.is_accepted)
                && hardware.is_accepted
            {
                trust::note_admitted(txn, hardware.ek_hash, id);
            }
            (record.hardware, record.unverified) = (Some(hardware), None);
            record.note_pcrs(proof, now);
            required.note_update(node, &mut record);
        }
        Err(why) => record.unverified = Some(why.to_string()),
    }
    let mut fault = required.judge(node, Some(&record)).err();
    let must_prove = is_new || old.hardware.as_ref().is_some_and(|hardware| hardware.is_accepted);
    let mut is_refused = fault.as_ref().is_some_and(|fault| required.refuses(fault, must_prove));
    if is_new && matches!(fault, Some(Fault::State(_))) {
        // It is held at its commit, so that there is a record from which to accept its state.
        is_refused = false;
    }
    if required.config.attestation == AttestationMode::Off {
        is_refused &= is_new;
        // Values from an earlier boot must not pass for current ones when checks begin again.
        if record.unverified.take().is_some() {
            (record.pcrs, record.pcrs_since) = (None, None);
        }
        fault = fault.filter(|_| is_refused);
    }
    record.failure = fault.as_ref().map(ToString::to_string);
    // A stranger with the join key, who is refused, says nothing of a node that is running.
    let is_stranger = is_refused && record.unverified.is_some() && state.is_present(id);
    let is_news =
        node.tpm_usage == TpmUsage::PresentAndUsed && !is_stranger && txn.put(&id, &record);
    txn.describe(describe(&old, &record));
    let refusal = fault.as_ref().filter(|_| is_refused).map(|fault| {
        Refusal::new(Reason::AttestationFailed, format!("this node fails attestation: {fault}"))
    });
    Ok(Outcome { fault, refusal, is_news })
}

/// The hardware to have on record, if the proof is from the node's own TPM or is its first.
pub(crate) fn identify(
    state: &State,
    id: NodeId,
    known: Option<&Hardware>,
    proof: &Proof,
) -> Result<Hardware, Invalid> {
    let accepts_any = state.all::<TrustRecord>().len() == 0
        && state.damaged_ids::<TrustRecord>().next().is_none();
    let describe = |Endorsement { key, issuer, trusted_by }: &Endorsement| {
        let trusted_by =
            trusted_by.clone().filter(|entry| state.get::<TrustRecord>(entry).is_some());
        Hardware {
            ek_hash: key.hash(),
            ek_kind: key.kind(),
            ek_issuer: issuer.clone(),
            attestation_key: Bytes(proof.key.as_bytes().into()),
            is_accepted: trusted_by.is_some() || accepts_any,
            trusted_by,
        }
    };
    match (known, proof.endorsement.as_ref().map(describe)) {
        (None, shown) => shown.ok_or_else(|| Invalid::new("it has shown no endorsement key")),
        (Some(known), shown) if known.attestation_key.0 == proof.key.as_bytes() => {
            Ok(shown.filter(|_| !known.is_accepted).unwrap_or(known.clone()))
        }
        (Some(known), Some(shown)) if shown.ek_hash == known.ek_hash => {
            Ok(Hardware { attestation_key: shown.attestation_key, ..known.clone() })
        }
        (Some(known), _) => Err(Invalid::new(format!(
            "the quote is from another TPM than the one that enrolled, {}. So the node's keys have been copied to \
             another machine. If the node's TPM was replaced, run `ctl node forget-tpm {id}`",
            known.ek_hash
        ))),
    }
}

/// Changes when another check might pass where the last did not. It is empty for a node that needs none.
pub(crate) fn reason_to_recheck(
    state: &State,
    id: NodeId,
    node: &NodeRecord,
) -> Result<String, Refusal> {
    let (required, record) = (Requirements::of(state)?, state.get::<AttestationRecord>(&id));
    let has_hardware = record.is_some_and(|record| record.hardware.is_some());
    let is_off = required.config.attestation == AttestationMode::Off;
    if matches!(required.judge(node, record), Ok(()) | Err(Fault::NoTpm)) || is_off && has_hardware
    {
        return Ok(String::new());
    }
    let cluster = state.table::<ClusterRecord>().values().map(|(revision, _)| *revision);
    let policies = state.table::<PolicyRecord>().values().map(|(revision, _)| *revision);
    let trust = state.table::<TrustRecord>().values().map(|(revision, _)| *revision);
    Ok(format!(
        "{has_hardware} {} {}",
        trust.len(),
        cluster.chain(policies).chain(trust).max().unwrap_or_default()
    ))
}

pub(crate) fn forget(txn: &mut Txn, id: NodeId, _: Timestamp) -> Result<bool, Refusal> {
    let known = txn.get::<AttestationRecord>(&id).and_then(|record| record.hardware.as_ref());
    if let Some(hardware) = known {
        txn.describe(format_args!("it was {}", hardware.ek_hash));
        txn.delete::<AttestationRecord>(&id);
    }
    Ok(known.is_some())
}

impl AttestationRecord {
    pub fn note_pcrs(&mut self, proof: &Proof, now: Timestamp) {
        if self.pcrs.as_ref() != Some(&proof.pcrs) {
            self.changes =
                self.pcrs.as_ref().map(|old| proof.changes_since(old)).unwrap_or_default();
            (self.pcrs, self.pcrs_since) = (Some(proof.pcrs.clone()), Some(now));
        }
    }
}

fn describe(old: &AttestationRecord, new: &AttestationRecord) -> String {
    let hash =
        |record: &AttestationRecord| record.hardware.as_ref().map(|hardware| hardware.ek_hash);
    let recorded = hash(new)
        .filter(|hash_now| hash(old) != Some(*hash_now))
        .map(|hash| format!("endorsement key: {hash}"));
    let moved = old
        .pcrs
        .as_ref()
        .zip(new.pcrs.as_ref())
        .map(|(old, new)| old.unmet_by(new))
        .filter(|moved| !moved.is_empty());
    let moved = moved.map(|moved| {
        format!("{} changed{}", PcrValues::name(&moved), new.changes.in_brackets(&moved))
    });
    recorded.into_iter().chain(moved).chain(new.failure.clone()).collect::<Vec<_>>().join("; ")
}

#[cfg(test)]
mod tests {
    use hearth_model::artifact::Digest;

    use super::*;

    #[test]
    fn an_update_replaces_only_a_policys_system_and_outlasts_its_record() {
        let (state, _) =
            crate::store::read_golden(include_str!("../../golden/store-1-attestation.json"));
        let mut required = Requirements::of(&state).unwrap();
        let passing = state
            .all::<NodeRecord>()
            .find(|(id, node)| required.judge(node, state.get(*id)).is_ok());
        let (id, node) = passing.unwrap();
        let [old, new] = [1, 2].map(|n| Digest([n; 32])).map(|it| SystemHashes {
            image: it,
            kernel: it,
            pcr11: it,
        });
        let booted = |system: &SystemHashes, attempts: usize, pcr7: u8| {
            let loader =
                boot::standard_boots(system).nth(2 * attempts).unwrap_or(PcrValue([9; 32]));
            PcrValues(
                [(4, loader), (7, PcrValue([pcr7; 32])), (11, PcrValue(system.pcr11.0))].into(),
            )
        };
        let (name, other, all) =
            ("shop".parse().unwrap(), "other".parse().unwrap(), Selector::default());
        let policy =
            PolicyRecord { selector: all.clone(), pcrs: booted(&old, 0, 7), artifact: None };
        let mut record = state.get::<AttestationRecord>(id).unwrap().clone();
        let mut passes = |required: &Requirements, pcrs| {
            record.pcrs = Some(pcrs);
            required.note_update(node, &mut record);
            required.judge(node, Some(&record)).is_ok()
        };
        required.policies = vec![(&name, &policy)];
        assert!(passes(&required, booted(&old, 0, 7)) && !passes(&required, booted(&new, 0, 7)));

        required.updates = vec![(&all, new)];
        assert!(passes(&required, booted(&new, 1, 7)) && passes(&required, booted(&old, 0, 7)));
        // Another boot loader could give any PCR 11, and Secure Boot's state is not the update's to change.
        assert!(!passes(&required, booted(&new, 99, 7)) && !passes(&required, booted(&new, 0, 8)));

        required.updates.clear();
        assert!(passes(&required, booted(&new, 0, 7)));
        required.policies = vec![(&other, &policy)];
        assert!(!passes(&required, booted(&new, 0, 7)));
    }
}
