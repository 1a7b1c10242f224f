use hearth_model::{Invalid, Refusal, UserName};
use hearth_pki::{PublicKey, RecoveryPublicKey};
use hearth_proto::convert::bundle_to_wire;
use hearth_proto::v1::ownership_service_server::OwnershipService;
use hearth_proto::v1::*;
use jiff::Timestamp;
use tonic::Request;

use super::{Handlers, Reply, reply};
use crate::audit::Target;
use crate::caller::not_allowed;
use crate::gate::Authorized;
use crate::records::{AuthorityRecord, OwnerRecord};
use crate::rules::certificates::grant_owner;
use crate::rules::users;
use crate::store::Txn;

#[tonic::async_trait]
impl OwnershipService for Handlers {
    async fn prove_claim(&self, request: Request<ProveClaimRequest>) -> Reply<ProveClaimResponse> {
        reply(async {
            let (who, state) = (Authorized::of(&request)?, self.store().cached());
            let cas = &state.single::<AuthorityRecord>()?.bundle;
            let proof = state.single::<OwnerRecord>()?.claim_secret.prove(&who.peer().binding, cas);
            Ok(ProveClaimResponse { ca_bundle: bundle_to_wire(cas), proof })
        })
        .await
    }

    async fn issue_owner_certificate(
        &self,
        request: Request<IssueOwnerCertificateRequest>,
    ) -> Reply<IssueOwnerCertificateResponse> {
        reply(async {
            let key = PublicKey::try_from(request.get_ref().public_key.as_slice())?;
            let who = Authorized::of(&request)?;
            let issue = |txn: &mut Txn| {
                who.confirm(txn)?;
                txn.describe(format_args!("key: {key}"));
                who.deed().record(txn, &Target::new(UserName::owner()));
                grant_owner(txn, key, Timestamp::now())
            };
            let grant = self.store().transact(issue).await?;
            tracing::info!("issued the owner a certificate, at {}", who.peer().address);
            Ok(IssueOwnerCertificateResponse {
                certificate: grant.sign(&self.store().cached())?.der().into(),
            })
        })
        .await
    }

    async fn get_recovery_challenge(
        &self,
        request: Request<GetRecoveryChallengeRequest>,
    ) -> Reply<GetRecoveryChallengeResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let key = self
                .store()
                .transact(|txn| Ok(txn.single::<OwnerRecord>()?.recovery_key.clone()))
                .await?;
            Ok(GetRecoveryChallengeResponse {
                challenge: who.peer().challenge.ask(&key, &who.peer().binding)?,
            })
        })
        .await
    }

    async fn rotate_owner_key(
        &self,
        request: Request<RotateOwnerKeyRequest>,
    ) -> Reply<RotateOwnerKeyResponse> {
        reply(async {
            let (who, proofs) =
                (Authorized::of(&request)?.acting_as(UserName::owner()), request.get_ref());
            let (peer, key) = (who.peer(), who.caller().key()?);
            let rotate = |txn: &mut Txn| -> Result<_, Refusal> {
                let owner = txn.single::<OwnerRecord>()?;
                let proof = if owner.key == key {
                    return Ok(false);
                } else if peer.binding.verify_key(&owner.key, &proofs.owner_key_proof) {
                    "the owner key"
                } else if peer.challenge.accepts(&proofs.recovery_answer, &owner.recovery_key) {
                    "the recovery key"
                } else if !proofs.recovery_answer.is_empty() {
                    return Err(not_the_recovery_key());
                } else if !proofs.owner_key_proof.is_empty() {
                    return Err(users::not_the_owner(txn.unguarded()));
                } else {
                    return Err(Invalid::new("prove the owner key or the recovery key").into());
                };
                txn.describe(format_args!("on {proof}; new key: {key}"));
                users::replace_owner_key(txn, key, Timestamp::now())
            };
            let changed = self.audited(&who, Target::new(UserName::owner()), rotate).await?;
            let ca_bundle =
                bundle_to_wire(&self.store().cached().single::<AuthorityRecord>()?.bundle);
            Ok(RotateOwnerKeyResponse { changed, ca_bundle })
        })
        .await
    }

    async fn rotate_recovery_key(
        &self,
        request: Request<RotateRecoveryKeyRequest>,
    ) -> Reply<RotateRecoveryKeyResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.get_ref());
            let key: RecoveryPublicKey = asked.recovery_key.parse()?;
            let rotate = |txn: &mut Txn| {
                let old = &txn.single::<OwnerRecord>()?.recovery_key;
                if *old != key && !who.peer().challenge.accepts(&asked.recovery_answer, old) {
                    return Err(not_the_recovery_key());
                }
                // Whoever has all of it can make a file that passes for a backup, and viewers read this.
                txn.describe(format_args!("the new key begins {:.12}", key.to_string()));
                users::replace_recovery_key(txn, &key)
            };
            Ok(RotateRecoveryKeyResponse {
                changed: self.audited(&who, Target::new("recovery-key"), rotate).await?,
            })
        })
        .await
    }
}

fn not_the_recovery_key() -> Refusal {
    not_allowed("this is not the cluster's current recovery key")
}
