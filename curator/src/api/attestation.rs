use hearth_attest::{PcrValues, VendorCertificate};
use hearth_model::{AttestationMode, Invalid, Pcrs, PolicyName, Reason, Refusal};
use hearth_pki::Bytes;
use hearth_proto::convert::{list_to_wire, policy_from_wire, time_to_wire};
use hearth_proto::v1::attestation_service_server::AttestationService;
use hearth_proto::v1::*;
use jiff::Timestamp;
use tonic::Request;

use super::node_change::Departure;
use super::{Handlers, Replies, Reply, confirm, reply};
use crate::audit::{Deed, Target};
use crate::gate::Authorized;
use crate::records::{
    AttestationRecord, ClusterRecord, PolicyRecord, TrustId, TrustRecord, Trusted,
};
use crate::rules::attestation::{self, Outcome, Standard};
use crate::rules::{enrolment, policy, references, trust};
use crate::store::{State, Txn};
use crate::{challenge, lock};

/// Each takes two of the 128 comparisons that etcd allows a transaction.
const ENTRIES_PER_TRANSACTION: usize = 32;

#[tonic::async_trait]
impl AttestationService for Handlers {
    async fn get_challenge(
        &self,
        request: Request<GetChallengeRequest>,
    ) -> Reply<GetChallengeResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.get_ref());
            let is_locked = !asked.locked_node.is_empty();
            let id = if is_locked { asked.locked_node.parse()? } else { who.node()? };
            // So that the call that follows is judged by the records that this goes by.
            self.store().sync().await?;
            let state = self.store().cached();
            let standard = Standard::of(&state)?;
            let known =
                state.get::<AttestationRecord>(&id).and_then(|record| record.hardware.as_ref());
            let is_known = known.is_some_and(|known| {
                known.is_accepted && known.attestation_key.0 == asked.attestation_key
            });
            let is_off = standard.config.attestation == AttestationMode::Off && known.is_some();
            if !is_locked && (is_off || !is_known && asked.endorsements.is_empty()) {
                let has_keys = state
                    .all::<TrustRecord>()
                    .any(|(_, entry)| matches!(entry.subject, Trusted::Ek { .. }));
                return Ok(GetChallengeResponse {
                    challenge: None,
                    needs_endorsements: !is_off,
                    needs_all_endorsements: has_keys,
                });
            }
            let (challenge, wire) =
                challenge::Challenge::new(&state, asked, standard.pcrs_to_quote());
            *lock(&who.peer().tpm_challenge) = Some(Box::new(challenge));
            Ok(GetChallengeResponse { challenge: Some(wire), ..Default::default() })
        })
        .await
    }

    async fn attest(&self, request: Request<AttestRequest>) -> Reply<AttestResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let shown = who.peer().examine(request.get_ref().evidence.as_ref());
            let outcome = self.store().transact(|txn| check(txn, &who, &shown)).await?;
            Ok(AttestResponse {
                failure: outcome.fault.map(|fault| fault.to_string()).unwrap_or_default(),
            })
        })
        .await
    }

    async fn add_trust(&self, request: Request<AddTrustRequest>) -> Reply<AddTrustResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let (subjects, mut changed) = (parse_trust(request.into_inner(), &who)?, false);
            for batch in subjects.chunks(ENTRIES_PER_TRANSACTION) {
                let add = |txn: &mut Txn| {
                    confirm(&who, txn)?;
                    for subject in batch {
                        if trust::add(txn, subject, Timestamp::now()) {
                            who.deed().record(txn, &Target::new(subject.id()));
                        }
                    }
                    Ok(txn.has_writes())
                };
                changed |= self.store().transact(add).await?;
            }
            let state = self.store().cached();
            let entries = subjects
                .iter()
                .filter_map(|subject| state.get::<TrustRecord>(&subject.id()))
                .map(view_trust)
                .collect();
            Ok(AddTrustResponse { changed, entries })
        })
        .await
    }

    type ListTrustStream = Replies<ListTrustResponse>;

    async fn list_trust(&self, request: Request<ListTrustRequest>) -> Reply<Self::ListTrustStream> {
        reply(async {
            let entries = self
                .store()
                .cached()
                .all::<TrustRecord>()
                .map(|(_, entry)| view_trust(entry))
                .collect();
            Ok(self
                .pages(Authorized::of(&request)?, entries, |entries| ListTrustResponse { entries }))
        })
        .await
    }

    async fn remove_trust(
        &self,
        request: Request<RemoveTrustRequest>,
    ) -> Reply<RemoveTrustResponse> {
        reply(async {
            let id: TrustId = request.get_ref().id.parse()?;
            self.audited(&Authorized::of(&request)?, Target::new(&id), |txn| {
                trust::remove(txn, &id)
            })
            .await?;
            Ok(RemoveTrustResponse {})
        })
        .await
    }

    async fn add_policy(&self, request: Request<AddPolicyRequest>) -> Reply<AddPolicyResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.get_ref());
            let source = references::resolve(&self.store().cached(), &asked.from_node);
            self.await_arrival(source.ok().as_slice(), |state, id| {
                state.get::<AttestationRecord>(&id).is_some_and(|record| record.pcrs.is_some())
            })
            .await;
            let (name, policy) = parse_policy(&self.store().cached(), asked)?;
            let changed = self
                .audited(&who, Target::new(&name), |txn| {
                    trust::add_policy(txn, &name, &policy, asked.force)
                })
                .await?;
            Ok(AddPolicyResponse { changed, policy: Some(view_policy((&name, &policy))) })
        })
        .await
    }

    type ListPoliciesStream = Replies<ListPoliciesResponse>;

    async fn list_policies(
        &self,
        request: Request<ListPoliciesRequest>,
    ) -> Reply<Self::ListPoliciesStream> {
        reply(async {
            let policies = self.store().cached().all::<PolicyRecord>().map(view_policy).collect();
            Ok(self.pages(Authorized::of(&request)?, policies, |policies| ListPoliciesResponse {
                policies,
            }))
        })
        .await
    }

    async fn remove_policy(
        &self,
        request: Request<RemovePolicyRequest>,
    ) -> Reply<RemovePolicyResponse> {
        reply(async {
            let (name, force) = (request.get_ref().name.parse()?, request.get_ref().force);
            self.audited(&Authorized::of(&request)?, Target::new(&name), |txn| {
                trust::remove_policy(txn, &name, force)
            })
            .await?;
            Ok(RemovePolicyResponse {})
        })
        .await
    }

    async fn forget_tpm(&self, request: Request<ForgetTpmRequest>) -> Reply<ForgetTpmResponse> {
        reply(async {
            let (who, nodes) = (Authorized::of(&request)?, &request.get_ref().nodes);
            Ok(ForgetTpmResponse {
                changes: self
                    .change(
                        &who,
                        nodes,
                        "has its TPM forgotten",
                        Departure::No,
                        attestation::forget,
                    )
                    .await?,
            })
        })
        .await
    }
}

impl Handlers {
    /// Runs a rule for a node unless its evidence is refused. What that has shown is recorded either way.
    pub(super) async fn if_attested<T>(
        &self,
        who: &Authorized,
        evidence: Option<&Evidence>,
        rule: impl Fn(&mut Txn) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let shown = who.peer().examine(evidence);
        let gated =
            |txn: &mut Txn| Ok(check(txn, who, &shown)?.refusal.map_or_else(|| rule(txn), Err));
        self.store().transact(gated).await?
    }
}

fn check(
    txn: &mut Txn,
    who: &Authorized,
    shown: &Result<challenge::Proof, Invalid>,
) -> Result<Outcome, Refusal> {
    let id = who.node()?;
    let (deed, target) =
        (Deed { action: "node.attest", ..who.deed().clone() }, Target::node(txn.unguarded(), id));
    who.aim_at(&target);
    let node = enrolment::known(txn, id)?;
    let outcome = attestation::check(txn, id, node, shown, Timestamp::now())?;
    match &outcome {
        Outcome { is_news: false, .. } => drop(txn.take_description()),
        Outcome { fault: Some(_), .. } => deed.record_failure(txn, &target),
        Outcome { fault: None, .. } => deed.record(txn, &target),
    }
    Ok(outcome)
}

fn parse_trust(asked: AddTrustRequest, who: &Authorized) -> Result<Vec<Trusted>, Refusal> {
    if !asked.ek_hash.is_empty() && asked.ca_certificates.is_empty() {
        let policy = policy_from_wire(asked.labels, &asked.roles, true, Some(1))?;
        policy::check(&policy, "", who.role()?)?;
        return Ok(vec![Trusted::Ek {
            hash: asked.ek_hash.parse()?,
            policy: asked.admits.then_some(policy),
            admitted: None,
        }]);
    }
    let mut certificates = VendorCertificate::find_all(&asked.ca_certificates);
    if certificates.is_empty() || !asked.ek_hash.is_empty() {
        return Err(
            Invalid::new("give either a CA's certificate, in PEM or DER, or an EK's hash").into()
        );
    }
    certificates.iter().try_for_each(VendorCertificate::check_can_issue)?;
    certificates.sort_by(|one, other| one.der().cmp(other.der()));
    certificates.dedup_by(|one, other| one.der() == other.der());
    Ok(certificates
        .iter()
        .map(|one| Trusted::Ca { certificate: Bytes(one.der().into()), name: one.subject() })
        .collect())
}

fn parse_policy(
    state: &State,
    asked: &AddPolicyRequest,
) -> Result<(PolicyName, PolicyRecord), Refusal> {
    let given = asked.policy.clone().unwrap_or_default();
    let (name, mut pcrs) = (given.name.parse()?, PcrValues::from_wire(&given.pcrs)?);
    if pcrs.0.is_empty() == asked.from_node.is_empty() {
        return Err(Invalid::new("give either PCR values, or a node to take them from").into());
    }
    if !asked.from_node.is_empty() {
        let id = references::resolve(state, &asked.from_node)?;
        let lacks = |what: String| {
            Refusal::new(Reason::Conflict, format!("{} has {what}", state.name(&id)))
        };
        let quoted = state.get::<AttestationRecord>(&id).and_then(|record| record.pcrs.as_ref());
        let quoted = quoted.ok_or_else(|| lacks("no verified quote".into()))?;
        let indices = match asked.from_pcrs.as_slice() {
            [] => state.single::<ClusterRecord>()?.config.pcrs.clone(),
            indices => Pcrs::try_from(indices.to_vec())?,
        };
        for index in indices.iter() {
            pcrs.0.insert(
                index,
                *quoted.0.get(&index).ok_or_else(|| lacks(format!("not quoted PCR {index}")))?,
            );
        }
    }
    Ok((name, PolicyRecord { selector: given.selector.parse()?, pcrs }))
}

fn view_policy((name, policy): (&PolicyName, &PolicyRecord)) -> Policy {
    Policy {
        name: name.to_string(),
        selector: policy.selector.to_string(),
        pcrs: policy.pcrs.to_wire(),
    }
}

fn view_trust(entry: &TrustRecord) -> Trust {
    let common = Trust {
        id: entry.subject.id().to_string(),
        added: Some(time_to_wire(entry.added)),
        ..Default::default()
    };
    match &entry.subject {
        Trusted::Ca { name, .. } => Trust { kind: "ca".into(), subject: name.clone(), ..common },
        Trusted::Ek { hash, policy, admitted } => Trust {
            kind: "ek".into(),
            subject: hash.to_string(),
            admits: policy.is_some() && admitted.is_none(),
            labels: policy.as_ref().map(|policy| policy.labels.clone().into()).unwrap_or_default(),
            roles: list_to_wire(policy.iter().flat_map(|policy| &policy.roles)),
            node_id: admitted.map(|id| id.to_string()).unwrap_or_default(),
            ..common
        },
    }
}
