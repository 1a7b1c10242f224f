use hearth_model::{Invalid, NodeState, Reason, Refusal};
use hearth_pki::{ClusterUnlockKey, PublicKey, Subject};
use hearth_proto::convert::duration_to_wire;
use hearth_proto::v1::enrolment_service_server::EnrolmentService;
use hearth_proto::v1::*;
use jiff::Timestamp;
use tonic::Request;

use super::{Handlers, Replies, Reply, reply};
use crate::audit::Target;
use crate::caller::not_allowed;
use crate::gate::Authorized;
use crate::records::{NodeRecord, OwnerRecord};
use crate::rules::certificates::Grant;
use crate::rules::enrolment::{self, Applicant};
use crate::rules::seals;
use crate::store::Txn;

#[tonic::async_trait]
impl EnrolmentService for Handlers {
    async fn register(&self, request: Request<RegisterRequest>) -> Reply<RegisterResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let applicant = applicant(&who, request.into_inner())?;
            let id = who.node()?;
            let (who, target) =
                (who.acting_as(format!("node:{id}")), Target::named(id, &applicant.name));
            let register = |txn: &mut Txn| enrolment::register(txn, &applicant, Timestamp::now());
            self.0.screen(who.peer(), register)?;
            let state = self.audited(&who, target, register).await?;
            tracing::info!(
                "node {id} ({}) registers from {}, and is {state}",
                applicant.name,
                who.peer().address
            );
            Ok(RegisterResponse { node_id: id.to_string(), state: state.to_string() })
        })
        .await
    }

    type WatchApprovalStream = Replies<WatchApprovalResponse>;

    async fn watch_approval(
        &self,
        request: Request<WatchApprovalRequest>,
    ) -> Reply<Self::WatchApprovalStream> {
        reply(async {
            let who = Authorized::of(&request)?;
            let id = who.node()?;
            Ok(self.stream(who, async move |curator, outbox| {
                let (mut subscription, mut sent) =
                    (curator.store().changes().subscribe(Some(id)), None);
                loop {
                    let state =
                        curator.store().cached().get::<NodeRecord>(&id).map(|node| node.state);
                    if let Some(state) = state.filter(|state| sent.replace(*state) != Some(*state))
                    {
                        outbox.send(WatchApprovalResponse { state: state.to_string() }).await?;
                    }
                    subscription.changed().await;
                }
            }))
        })
        .await
    }

    async fn commit(&self, request: Request<CommitRequest>) -> Reply<CommitResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let (id, asked) = (who.node()?, request.get_ref());
            let key = ClusterUnlockKey(asked.cluster_unlock_key.as_slice().try_into()?);
            let commit = |txn: &mut Txn| {
                let is_news = enrolment::known(txn, id)?.state != NodeState::Up;
                let grant = enrolment::commit(txn, id, &key, Timestamp::now())?;
                if is_news {
                    who.deed().record(txn, &Target::node(txn.unguarded(), id));
                }
                Ok(grant)
            };
            let grant = self.if_attested(&who, asked.evidence.as_ref(), commit).await?;
            tracing::info!("node {id} is up");
            let recovery_key =
                self.store().cached().single::<OwnerRecord>()?.recovery_key.to_string();
            Ok(CommitResponse { certificate: Some(self.certify(&grant)?), recovery_key })
        })
        .await
    }

    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let id = who.node()?;
            let (asked, now) = (request.get_ref(), Timestamp::now());
            let join = |txn: &mut Txn| {
                let permit =
                    if asked.uses_permit { seals::require_permit(txn, id, now)? } else { 0 };
                Ok((enrolment::join(txn, id, now)?, permit))
            };
            let ((key, grant), permit) =
                self.if_attested(&who, asked.evidence.as_ref(), join).await?;
            tracing::info!("node {id} joins from {}", who.peer().address);
            Ok(JoinResponse {
                cluster_unlock_key: key.0.expose().into(),
                permit,
                certificate: Some(self.certify(&grant)?),
            })
        })
        .await
    }

    async fn renew_certificate(
        &self,
        request: Request<RenewCertificateRequest>,
    ) -> Reply<RenewCertificateResponse> {
        reply(async {
            let id = Authorized::of(&request)?.node()?;
            let (_, grant) =
                self.store().transact(|txn| enrolment::join(txn, id, Timestamp::now())).await?;
            Ok(RenewCertificateResponse { certificate: Some(self.certify(&grant)?) })
        })
        .await
    }

    async fn prove_node_key(
        &self,
        request: Request<ProveNodeKeyRequest>,
    ) -> Reply<ProveNodeKeyResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let (id, proof) = (who.node()?, &request.get_ref().node_key_proof);
            if proof.is_empty() {
                return Err(Invalid::new("node_key_proof is empty").into());
            }
            let node = self
                .store()
                .cached()
                .get::<NodeRecord>(&id)
                .map(|node| (node.node_key, node.certificate));
            let Some((key, Some(validity))) = node else {
                return Err(Refusal::new(Reason::Conflict, "this node has no certificate yet"));
            };
            require_proof(&who, &key, proof)?;
            who.peer().promote(Grant { subject: Subject::Node(id), key, validity });
            Ok(ProveNodeKeyResponse {})
        })
        .await
    }
}

impl Handlers {
    pub(super) fn certify(&self, grant: &Grant) -> Result<NodeCertificate, Refusal> {
        Ok(NodeCertificate {
            der: grant.sign(&self.store().cached())?.der().into(),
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
        name: request.name.parse()?,
        address: request.address.parse()?,
        labels: request.labels.try_into()?,
        tpm_usage: request.tpm_usage.parse()?,
        storage: request.storage.parse()?,
        proof: who.peer().examine(request.evidence.as_ref()),
    })
}
