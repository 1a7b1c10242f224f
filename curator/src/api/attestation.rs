//! Attestation: a node's challenge and quote, and the trust list and the policies that judge them.

use hearth_attest::{PcrValues, VendorCertificate};
use hearth_model::{Invalid, Pcrs, PolicyName, Reason, Refusal};
use hearth_pki::Bytes;
use hearth_proto::convert::{list_to_wire, policy_from_wire, time_to_wire};
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::auth::Authorized;
use crate::records::{
    AttestationRecord, ClusterRecord, PolicyRecord, TrustId, TrustRecord, Trusted,
};
use crate::rules::attestation::{self, Outcome, Requirements};
use crate::rules::nodes::Departure;
use crate::rules::{challenge, enrolment, policy, references, resource, trust};
use crate::store::{State, Txn, lock};

/// Each takes two of the 128 comparisons that etcd allows a transaction.
const ENTRIES_PER_TRANSACTION: usize = 32;

serve! { attestation_service_server::AttestationService:
    get_challenge(GetChallengeRequest) -> GetChallengeResponse;
    attest(AttestRequest) -> AttestResponse;
    add_trust(AddTrustRequest) -> AddTrustResponse;
    list_trust(ListTrustRequest) -> ListTrustResponse as ListTrustStream;
    remove_trust(RemoveTrustRequest) -> RemoveTrustResponse;
    add_policy(AddPolicyRequest) -> AddPolicyResponse;
    list_policies(ListPoliciesRequest) -> ListPoliciesResponse as ListPoliciesStream;
    remove_policy(RemovePolicyRequest) -> RemovePolicyResponse;
    forget_tpm(ForgetTpmRequest) -> ForgetTpmResponse;
}

async fn get_challenge(call: Call, asked: GetChallengeRequest) -> Reply<GetChallengeResponse> {
    let is_locked = !asked.locked_node.is_empty();
    let id = if is_locked { asked.locked_node.parse()? } else { call.who.node()? };
    // So that the call that follows is judged by the records that this goes by.
    call.store.sync().await?;
    let state = call.store.cached();
    let required = Requirements::of(&state)?;
    if !is_locked && let Some(reply) = challenge::not_yet(&state, required.config, id, &asked) {
        return Ok(reply);
    }
    if is_locked && challenge::has_new_key(&state, id, &asked) {
        return Ok(GetChallengeResponse { needs_endorsements: true, ..Default::default() });
    }
    let (challenge, wire) = challenge::Challenge::new(&state, &asked, required.pcrs_to_quote());
    *lock(&call.who.peer().tpm_challenge) = Some(Box::new(challenge));
    Ok(GetChallengeResponse { challenge: Some(wire), ..Default::default() })
}

async fn attest(call: Call, asked: AttestRequest) -> Reply<AttestResponse> {
    let shown = call.who.peer().examine(asked.evidence.as_ref());
    let outcome = call.store.transact(|txn| check(txn, &call.who, &shown)).await?;
    Ok(AttestResponse { failure: outcome.fault.map(|fault| fault.to_string()).unwrap_or_default() })
}

async fn add_trust(call: Call, asked: AddTrustRequest) -> Reply<AddTrustResponse> {
    let (subjects, mut changed) = (parse_trust(&call.store.cached(), asked, &call.who)?, false);
    for batch in subjects.chunks(ENTRIES_PER_TRANSACTION) {
        let add = |txn: &mut Txn| {
            call.who.confirm_as_author(txn)?;
            for subject in batch {
                if trust::add(txn, subject, Timestamp::now()) {
                    call.who.event().record(txn, &Target::new(subject.id()));
                }
            }
            Ok(txn.has_writes())
        };
        changed |= call.store.transact(add).await?;
    }
    let state = call.store.cached();
    let entries = subjects.iter().filter_map(|subject| state.get::<TrustRecord>(&subject.id()));
    Ok(AddTrustResponse { changed, entries: entries.map(view_trust).collect() })
}

async fn list_trust(call: Call, _: ListTrustRequest) -> StreamReply<ListTrustResponse> {
    let entries =
        call.store.cached().all::<TrustRecord>().map(|(_, entry)| view_trust(entry)).collect();
    call.pages(entries, |entries| ListTrustResponse { entries })
}

async fn remove_trust(call: Call, asked: RemoveTrustRequest) -> Reply<RemoveTrustResponse> {
    let id: TrustId = asked.id.parse()?;
    call.audited(Target::new(&id), |txn| trust::remove(txn, &id)).await?;
    Ok(RemoveTrustResponse {})
}

async fn add_policy(call: Call, asked: AddPolicyRequest) -> Reply<AddPolicyResponse> {
    let source = references::resolve(&call.store.cached(), call.who.scope()?, &asked.from_node);
    call.sessions
        .await_arrival(source.ok().as_slice(), |state, id| {
            state.get::<AttestationRecord>(&id).is_some_and(|record| record.pcrs.is_some())
        })
        .await;
    let (name, policy) = parse_policy(&call.store.cached(), &asked)?;
    let changed = call.apply::<PolicyRecord>(&name, &policy, asked.force).await?.changed;
    Ok(AddPolicyResponse { changed, policy: Some(view_policy((&name, &policy))) })
}

async fn list_policies(call: Call, _: ListPoliciesRequest) -> StreamReply<ListPoliciesResponse> {
    let policies = resource::list::<PolicyRecord>(&call.store.cached()).map(view_policy).collect();
    call.pages(policies, |policies| ListPoliciesResponse { policies })
}

async fn remove_policy(call: Call, asked: RemovePolicyRequest) -> Reply<RemovePolicyResponse> {
    call.delete::<PolicyRecord>(&asked.name.parse()?, asked.force).await?;
    Ok(RemovePolicyResponse {})
}

async fn forget_tpm(call: Call, asked: ForgetTpmRequest) -> Reply<ForgetTpmResponse> {
    let changes =
        call.change(&asked.nodes, "has its TPM forgotten", Departure::No, attestation::forget);
    Ok(ForgetTpmResponse { changes: changes.await? })
}

impl Call {
    /// Runs a rule for a node unless its evidence is refused. What that has shown is recorded either way.
    pub(super) async fn if_attested<T>(
        &self,
        evidence: Option<&Evidence>,
        rule: impl Fn(&mut Txn) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let shown = self.who.peer().examine(evidence);
        let checked = |txn: &mut Txn| {
            Ok(check(txn, &self.who, &shown)?.refusal.map_or_else(|| rule(txn), Err))
        };
        self.store.transact(checked).await?
    }
}

fn check(
    txn: &mut Txn,
    who: &Authorized,
    shown: &Result<challenge::Proof, Invalid>,
) -> Result<Outcome, Refusal> {
    let id = who.node()?;
    let (event, target) =
        (who.event().with_action("node.attest"), Target::node(txn.unguarded(), id));
    who.set_target(&target);
    let node = enrolment::known(txn, id)?;
    let outcome = attestation::check(txn, id, node, shown, Timestamp::now())?;
    match &outcome {
        Outcome { is_news: false, .. } => drop(txn.take_description()),
        Outcome { fault: Some(_), .. } => event.record_failure(txn, &target),
        Outcome { fault: None, .. } => event.record(txn, &target),
    }
    Ok(outcome)
}

fn parse_trust(
    state: &crate::store::State,
    asked: AddTrustRequest,
    who: &Authorized,
) -> Result<Vec<Trusted>, Refusal> {
    if !asked.ek_hash.is_empty() && asked.ca_certificates.is_empty() {
        let policy = policy_from_wire(asked.labels, &asked.roles, true, Some(1))?;
        policy::check(state, &policy, "", who.role()?)?;
        return Ok(vec![Trusted::Ek {
            hash: hearth_attest::EkHash::parse_new(&asked.ek_hash)?,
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
    let artifact = (!given.artifact.is_empty()).then(|| given.artifact.parse()).transpose()?;
    let is_doubled = !pcrs.0.is_empty() && !asked.from_node.is_empty();
    if is_doubled || pcrs.0.is_empty() && asked.from_node.is_empty() && artifact.is_none() {
        return Err(Invalid::new("give either PCR values, or a node to take them from").into());
    }
    if !asked.from_node.is_empty() {
        let id = references::resolve(state, &Default::default(), &asked.from_node)?;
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
            let value =
                quoted.0.get(&index).ok_or_else(|| lacks(format!("not quoted PCR {index}")));
            pcrs.0.insert(index, *value?);
        }
    }
    Ok((name, PolicyRecord::new(&mut Txn::new(state), given.selector.parse()?, pcrs, artifact)?))
}

fn view_policy((name, policy): (&PolicyName, &PolicyRecord)) -> Policy {
    Policy {
        name: name.to_string(),
        selector: policy.selector.to_string(),
        pcrs: policy.pcrs.to_wire(),
        artifact: policy.artifact.as_ref().map(|(name, _)| name.to_string()).unwrap_or_default(),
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
