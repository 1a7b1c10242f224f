use hearth_pki::PublicKey;
use hearth_proto::convert::bundle_to_wire;
use hearth_proto::v1::ownership_service_server::OwnershipService;
use hearth_proto::v1::*;
use jiff::Timestamp;
use tonic::Request;

use super::{Handlers, Reply, reply};
use crate::gate::Authorized;
use crate::records::{AuthorityRecord, OwnerRecord};
use crate::rules::certificates::grant_owner;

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
            let grant =
                self.store().transact(|txn| grant_owner(txn, key, Timestamp::now())).await?;
            tracing::info!(
                "issued the owner a certificate, at {}",
                Authorized::of(&request)?.peer().address
            );
            Ok(IssueOwnerCertificateResponse {
                certificate: grant.sign(&self.store().cached())?.der().into(),
            })
        })
        .await
    }
}
