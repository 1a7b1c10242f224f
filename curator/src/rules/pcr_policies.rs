//! Attestation policies, as a resource: the boot states that the owner accepts.
//!
//! Unless it is forced, no change of them locks a node out.

use hearth_attest::{PcrValue, PcrValues, boot};
use hearth_model::artifact::ArtifactName;
use hearth_model::{Invalid, PolicyName, Reason, Refusal, Selector, UserRole};

use super::attestation::Requirements;
use super::resource::{self, Change, Diff, Request, Resource};
use crate::records::{ArtifactRecord, PolicyRecord};
use crate::store::{State, Txn};

/// Every node is judged by each of them, whenever nodes are listed.
const MAX_POLICIES: usize = 256;

impl PolicyRecord {
    /// PCRs 4 and 11 follow from the artifact, if there is one.
    pub fn new(
        txn: &mut Txn,
        selector: Selector,
        mut pcrs: PcrValues,
        artifact: Option<ArtifactName>,
    ) -> Result<Self, Refusal> {
        let Some(name) = artifact else { return Ok(Self { selector, pcrs, artifact: None }) };
        let system = resource::get::<ArtifactRecord>(txn, &name, UserRole::Admin)?.system;
        let system = system.ok_or_else(|| Invalid::new(format!("{name} is not a Hearth image")))?;
        pcrs.0.extend(boot::standard_boots(&system).next().map(|usual| (boot::LOADER_PCR, usual)));
        pcrs.0.insert(boot::SYSTEM_PCR, PcrValue(system.pcr11.0));
        Ok(Self { selector, pcrs, artifact: Some((name, system)) })
    }

    /// For the audit log.
    fn describe(&self) -> String {
        let values: Vec<_> =
            self.pcrs.0.iter().map(|(index, value)| format!("{index}={value}")).collect();
        format!("selector: [{}]; {}", self.selector, values.join(" "))
    }
}

/// Adds a policy, or puts it in the place of the one that has its name. Returns whether that is a change.
pub(crate) fn replace(
    txn: &mut Txn,
    name: &PolicyName,
    policy: &PolicyRecord,
    request: Request,
) -> Result<bool, Refusal> {
    if txn.get::<PolicyRecord>(name).is_none() {
        return Ok(resource::apply::<PolicyRecord>(txn, name, policy, request)?.changed);
    }
    let mut required = Requirements::of(txn.unguarded())?;
    required.policies.retain(|(own, _)| *own != name);
    required.policies.push((name, policy));
    if !request.force {
        required.check_lockouts(txn.unguarded())?;
    }
    txn.describe(policy.describe());
    Ok(txn.put(name, policy))
}

impl Resource for PolicyRecord {
    type Name = PolicyName;
    type Spec = Self;
    const NOUN: &str = "policy";
    const COMMAND: &str = "ctl attestation policy";

    fn id(name: &PolicyName, _: &Self::Spec) -> PolicyName {
        name.clone()
    }

    fn id_by_name(_: &State, name: &PolicyName) -> Option<PolicyName> {
        Some(name.clone())
    }

    fn matches(&self, spec: &Self) -> bool {
        self == spec
    }

    fn change(
        txn: &mut Txn,
        name: &PolicyName,
        policy: &Self,
        diff: Diff<Self>,
        request: Request,
    ) -> Result<Change<Self>, Refusal> {
        let mut required = Requirements::of(txn.unguarded())?;
        let conflict = |message| Err(Refusal::new(Reason::Conflict, message));
        match diff {
            Diff::Same(old) => return Ok(Change::Keep(old.clone())),
            Diff::Differs(_) => {
                return conflict(format!(
                    "there is already another policy {name}; choose a new name, or remove that policy first"
                ));
            }
            Diff::New if required.policies.len() >= MAX_POLICIES => {
                return conflict(format!(
                    "there can be at most {MAX_POLICIES} policies; remove some that no node needs"
                ));
            }
            Diff::New => required.policies.push((name, policy)),
        }
        if !request.force {
            required.check_lockouts(txn.unguarded())?;
        }
        Ok(Change::Write(policy.clone(), policy.describe()))
    }

    fn on_delete(
        &self,
        state: &State,
        name: &PolicyName,
        request: Request,
    ) -> Result<Option<Self>, Refusal> {
        let mut required = Requirements::of(state)?;
        required.policies.retain(|(own, _)| *own != name);
        if !request.force {
            required.check_lockouts(state)?;
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::{NodeRecord, Record};
    use crate::store::read_golden;

    #[test]
    fn a_damaged_policy_lets_no_node_pass_without_one() {
        let (mut state, _) = read_golden(include_str!("../../golden/store-1-attestation.json"));
        let passing = |state: &State| {
            let required = Requirements::of(state).unwrap();
            let nodes = state.all::<NodeRecord>();
            nodes.filter(|(id, node)| required.judge(node, state.get(*id)).is_ok()).count()
        };
        let paths: Vec<_> =
            state.all::<PolicyRecord>().map(|(name, _)| PolicyRecord::path(name)).collect();
        paths.iter().for_each(|path| _ = state.apply(path, 7, None).unwrap());
        assert!(passing(&state) > 0);
        state.note_damage(paths[0].as_bytes(), 8);
        assert_eq!(passing(&state), 0);
    }
}
