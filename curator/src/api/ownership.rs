//! Taking ownership of a cluster, and replacing the owner key and the recovery key.

use hearth_model::{Invalid, Refusal, UserName};
use hearth_pki::{PublicKey, RecoveryPublicKey};
use hearth_proto::convert::bundle_to_wire;
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Reply, serve};
use crate::audit::Target;
use crate::auth::Peer;
use crate::records::{AuthorityRecord, OwnerRecord};
use crate::rules::certificates::grant_owner;
use crate::rules::{not_allowed, users};
use crate::store::Txn;

serve! { ownership_service_server::OwnershipService:
    prove_claim(ProveClaimRequest) -> ProveClaimResponse;
    issue_owner_certificate(IssueOwnerCertificateRequest) -> IssueOwnerCertificateResponse;
    get_recovery_challenge(GetRecoveryChallengeRequest) -> GetRecoveryChallengeResponse;
    rotate_owner_key(RotateOwnerKeyRequest) -> RotateOwnerKeyResponse;
    rotate_recovery_key(RotateRecoveryKeyRequest) -> RotateRecoveryKeyResponse;
}

async fn prove_claim(call: Call, _: ProveClaimRequest) -> Reply<ProveClaimResponse> {
    let state = call.store.cached();
    let cas = &state.single::<AuthorityRecord>()?.bundle;
    let proof = state.single::<OwnerRecord>()?.claim_secret.prove(&call.who.peer().binding, cas);
    Ok(ProveClaimResponse { ca_bundle: bundle_to_wire(cas), proof })
}

async fn issue_owner_certificate(
    call: Call,
    asked: IssueOwnerCertificateRequest,
) -> Reply<IssueOwnerCertificateResponse> {
    let key = PublicKey::try_from(asked.public_key.as_slice())?;
    let issue = |txn: &mut Txn| {
        call.who.confirm(txn)?;
        txn.describe(format_args!("key: {key}"));
        call.who.event().record(txn, &Target::new(UserName::owner()));
        grant_owner(txn, key, Timestamp::now())
    };
    let grant = call.store.transact(issue).await?;
    tracing::info!("issued the owner a certificate, at {}", call.who.peer().address);
    Ok(IssueOwnerCertificateResponse {
        certificate: grant.sign(&call.store.cached())?.der().into(),
    })
}

async fn get_recovery_challenge(
    call: Call,
    _: GetRecoveryChallengeRequest,
) -> Reply<GetRecoveryChallengeResponse> {
    let key =
        call.store.transact(|txn| Ok(txn.single::<OwnerRecord>()?.recovery_key.clone())).await?;
    Ok(GetRecoveryChallengeResponse {
        challenge: call.who.peer().challenge.ask(&key, &call.who.peer().binding)?,
    })
}

async fn rotate_owner_key(
    mut call: Call,
    asked: RotateOwnerKeyRequest,
) -> Reply<RotateOwnerKeyResponse> {
    call.who.act_as(UserName::owner());
    let key = call.who.caller().key()?;
    let rotate = |txn: &mut Txn| {
        if txn.single::<OwnerRecord>()?.key == key {
            return Ok(false);
        }
        let proof = proved_key(txn, call.who.peer(), &asked)?;
        txn.describe(format_args!("on {proof}; new key: {key}"));
        users::replace_owner_key(txn, key, Timestamp::now())
    };
    let changed = call.audited(Target::new(UserName::owner()), rotate).await?;
    let ca_bundle = bundle_to_wire(&call.store.cached().single::<AuthorityRecord>()?.bundle);
    Ok(RotateOwnerKeyResponse { changed, ca_bundle })
}

async fn rotate_recovery_key(
    call: Call,
    asked: RotateRecoveryKeyRequest,
) -> Reply<RotateRecoveryKeyResponse> {
    let key: RecoveryPublicKey = asked.recovery_key.parse()?;
    let rotate = |txn: &mut Txn| {
        let old = &txn.single::<OwnerRecord>()?.recovery_key;
        if *old != key && !call.who.peer().challenge.accepts(&asked.recovery_answer, old) {
            return Err(not_the_recovery_key());
        }
        // Whoever has all of it can make a file that passes for a backup, and viewers read this.
        txn.describe(format_args!("the new key begins {:.12}", key.to_string()));
        users::replace_recovery_key(txn, &key)
    };
    Ok(RotateRecoveryKeyResponse {
        changed: call.audited(Target::new("recovery-key"), rotate).await?,
    })
}

/// Which of the owner's two keys the caller has proved, for the audit log.
fn proved_key(txn: &mut Txn, peer: &Peer, proofs: &RotateOwnerKeyRequest) -> Reply<&'static str> {
    let owner = txn.single::<OwnerRecord>()?;
    if peer.binding.verify_key(&owner.key, &proofs.owner_key_proof) {
        Ok("the owner key")
    } else if peer.challenge.accepts(&proofs.recovery_answer, &owner.recovery_key) {
        Ok("the recovery key")
    } else if !proofs.recovery_answer.is_empty() {
        Err(not_the_recovery_key())
    } else if !proofs.owner_key_proof.is_empty() {
        Err(users::not_the_owner(txn.unguarded()))
    } else {
        Err(Invalid::new("prove the owner key or the recovery key").into())
    }
}

fn not_the_recovery_key() -> Refusal {
    not_allowed("this is not the cluster's current recovery key")
}
