//! How a node gets in: register, commit, join, and the renewal of its certificate.

use hearth_model::{Invalid, NodeState, Reason, Refusal};
use hearth_pki::{ClusterUnlockKey, PublicKey, Subject};
use hearth_proto::convert::duration_to_wire;
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::auth::Authorized;
use crate::records::{NodeRecord, OwnerRecord};
use crate::rules::certificates::Grant;
use crate::rules::enrolment::{self, Applicant};
use crate::rules::{not_allowed, seals};
use crate::store::Txn;

serve! { enrolment_service_server::EnrolmentService:
    register(RegisterRequest) -> RegisterResponse;
    watch_approval(WatchApprovalRequest) -> WatchApprovalResponse as WatchApprovalStream;
    commit(CommitRequest) -> CommitResponse;
    join(JoinRequest) -> JoinResponse;
    renew_certificate(RenewCertificateRequest) -> RenewCertificateResponse;
    prove_node_key(ProveNodeKeyRequest) -> ProveNodeKeyResponse;
}

async fn register(mut call: Call, asked: RegisterRequest) -> Reply<RegisterResponse> {
    let applicant = applicant(&call.who, asked)?;
    let id = call.who.node()?;
    call.who.act_as(format!("node:{id}"));
    let target = Target::named(id, &applicant.name);
    let register = |txn: &mut Txn| enrolment::register(txn, &applicant, Timestamp::now());
    call.auth.screen(call.who.peer(), register)?;
    let state = call.audited(target, register).await?;
    let (name, address) = (&applicant.name, call.who.peer().address);
    tracing::info!("node {id} ({name}) registers from {address}, and is {state}");
    Ok(RegisterResponse { node_id: id.to_string(), state: state.to_string() })
}

async fn watch_approval(call: Call, _: WatchApprovalRequest) -> StreamReply<WatchApprovalResponse> {
    let (id, store) = (call.who.node()?, call.store.clone());
    call.stream(async move |outbox| {
        let (mut subscription, mut sent) = (store.changes().subscribe(Some(id)), None);
        loop {
            let state = store.cached().get::<NodeRecord>(&id).map(|node| node.state);
            if let Some(state) = state.filter(|state| sent.replace(*state) != Some(*state)) {
                outbox.send(WatchApprovalResponse { state: state.to_string() }).await?;
            }
            subscription.changed().await;
        }
    })
}

async fn commit(call: Call, asked: CommitRequest) -> Reply<CommitResponse> {
    let id = call.who.node()?;
    let key = ClusterUnlockKey(asked.cluster_unlock_key.as_slice().try_into()?);
    let commit = |txn: &mut Txn| {
        let is_news = enrolment::known(txn, id)?.state != NodeState::Up;
        let grant = enrolment::commit(txn, id, &key, Timestamp::now())?;
        if is_news {
            call.who.event().record(txn, &Target::node(txn.unguarded(), id));
        }
        Ok(grant)
    };
    let grant = call.if_attested(asked.evidence.as_ref(), commit).await?;
    tracing::info!("node {id} is up");
    let recovery_key = call.store.cached().single::<OwnerRecord>()?.recovery_key.to_string();
    Ok(CommitResponse { certificate: Some(call.certify(&grant)?), recovery_key })
}

async fn join(call: Call, asked: JoinRequest) -> Reply<JoinResponse> {
    let id = call.who.node()?;
    let now = Timestamp::now();
    let join = |txn: &mut Txn| {
        let permit = if asked.uses_permit { seals::require_permit(txn, id, now)? } else { 0 };
        let others = enrolment::known(txn, id)?
            .other_unlock_keys
            .iter()
            .map(|key| key.0.expose().into())
            .collect();
        Ok((enrolment::join(txn, id, now)?, permit, others))
    };
    let ((key, grant), permit, other_unlock_keys) =
        call.if_attested(asked.evidence.as_ref(), join).await?;
    tracing::info!("node {id} joins from {}", call.who.peer().address);
    Ok(JoinResponse {
        cluster_unlock_key: key.0.expose().into(),
        permit,
        other_unlock_keys,
        certificate: Some(call.certify(&grant)?),
    })
}

async fn renew_certificate(
    call: Call,
    _: RenewCertificateRequest,
) -> Reply<RenewCertificateResponse> {
    let id = call.who.node()?;
    let (_, grant) = call.store.transact(|txn| enrolment::join(txn, id, Timestamp::now())).await?;
    Ok(RenewCertificateResponse { certificate: Some(call.certify(&grant)?) })
}

async fn prove_node_key(call: Call, asked: ProveNodeKeyRequest) -> Reply<ProveNodeKeyResponse> {
    let (id, proof) = (call.who.node()?, &asked.node_key_proof);
    if proof.is_empty() {
        return Err(Invalid::new("node_key_proof is empty").into());
    }
    let node =
        call.store.cached().get::<NodeRecord>(&id).map(|node| (node.node_key, node.certificate));
    let Some((key, Some(validity))) = node else {
        return Err(Refusal::new(Reason::Conflict, "this node has no certificate yet"));
    };
    require_proof(&call.who, &key, proof)?;
    call.who.peer().promote(Grant { subject: Subject::Node(id), key, validity });
    Ok(ProveNodeKeyResponse {})
}

impl Call {
    pub(super) fn certify(&self, grant: &Grant) -> Result<NodeCertificate, Refusal> {
        Ok(NodeCertificate {
            der: grant.sign(&self.store.cached())?.der().into(),
            renew_after: Some(duration_to_wire(grant.until_half_life(Timestamp::now()))),
        })
    }
}

fn require_proof(who: &Authorized, node_key: &PublicKey, proof: &[u8]) -> Result<(), Refusal> {
    let is_proved = who.peer().binding.verify_key(node_key, proof);
    is_proved
        .then_some(())
        .ok_or_else(|| not_allowed("the caller has not proved its node key on this connection"))
}

fn applicant(who: &Authorized, request: RegisterRequest) -> Result<Applicant, Refusal> {
    let join_key = who.caller().key()?;
    let node_key = PublicKey::try_from(request.node_key.as_slice())?;
    require_proof(who, &node_key, &request.node_key_proof)?;
    Ok(Applicant {
        join_key,
        node_key,
        ticket: (!request.token.is_empty()).then(|| request.token.parse()),
        inventory: request.inventory.map(crate::records::InventoryRecord::new),
        name: request.name.parse()?,
        address: request.address.parse()?,
        labels: request.labels.try_into()?,
        tpm_usage: request.tpm_usage.parse()?,
        storage: request.storage.parse()?,
        proof: who.peer().examine(request.evidence.as_ref()),
    })
}
