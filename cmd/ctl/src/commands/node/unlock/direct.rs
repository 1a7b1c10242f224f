//! Unlocking a node at its own address, with no curator between.

use std::time::Duration;

use hearth_attest::{Boot, BootChanges, Credential, Nonce, PcrValues, Quote, activation_answer};
use hearth_model::{Address, Reason, Refusal};
use hearth_pki::{ChannelBinding, SecretKey};
use hearth_proto::to_refusal;
use hearth_proto::v1::rescue_service_client::RescueServiceClient;
use hearth_proto::v1::{Challenge, DeliverRequest, DescribeLockRequest, Lock, ProveTpmRequest};
use hearth_terminal::Failure;
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::parcel::Secrets;

/// Something that says that it is a locked node.
pub struct UnverifiedNode {
    pub lock: Lock,
    binding: ChannelBinding,
    service: RescueServiceClient<Channel>,
    timeout: Duration,
}

/// One that has shown, on this connection, that it has the TPM that its envelope names.
pub struct VerifiedNode {
    locked: UnverifiedNode,
    pub secrets: Secrets,
    pub changes: BootChanges,
}

impl UnverifiedNode {
    /// The machine has `to_connect` to answer at all, and its TPM has `timeout` for each step.
    pub async fn dial(
        address: &Address,
        to_connect: Duration,
        timeout: Duration,
    ) -> Result<Self, Refusal> {
        let dialled = tokio::time::timeout(to_connect, hearth_client::dial_locked(address)).await;
        let (binding, mut service) =
            dialled.map_err(|_| Refusal::new(Reason::TimedOut, "it does not answer"))??;
        let lock = within(timeout, service.describe_lock(DescribeLockRequest {}))
            .await?
            .lock
            .unwrap_or_default();
        Ok(Self { lock, binding, service, timeout })
    }

    /// An impostor must not get even the parcel, which would open if it ever got the machine too.
    pub async fn prove(mut self, secrets: Secrets) -> Result<VerifiedNode, Failure> {
        let impostor = |why: &dyn std::fmt::Display| {
            let message = format!(
                "the machine does not have the TPM that node {} enrolled with, so nothing was sent: {why}",
                secrets.node_id
            );
            Failure::new(Reason::Untrusted, message)
        };
        let (secret, nonce) = (SecretKey::generate(), Nonce::generate());
        let sealed = PcrValues::from_wire(&self.lock.sealed_pcrs).map_err(|why| impostor(&why))?;
        let challenge = Challenge {
            nonce: nonce.0.into(),
            pcrs: sealed.indices().map(u32::from).collect(),
            credential: Some(
                Credential::make(&secrets.endorsement_key, &secrets.attestation_key, &secret)
                    .map_err(Failure::failed)?
                    .into(),
            ),
            endorsement_key: Vec::new(),
        };
        let proof = self.service.prove_tpm(ProveTpmRequest { challenge: Some(challenge) });
        let evidence = match within(self.timeout, proof).await {
            Err(refusal) if refusal.reason == Reason::Failed => return Err(impostor(&refusal)),
            reply => reply?.evidence.unwrap_or_default(),
        };
        let quote = Quote::try_from(&evidence).map_err(|why| impostor(&why))?;
        quote
            .verify(&secrets.attestation_key, &self.binding, Some(nonce))
            .map_err(|why| impostor(&why))?;
        if SecretKey::try_from(evidence.activation.as_slice()).ok()
            != Some(activation_answer(&secret, &self.binding))
        {
            return Err(impostor(&"the machine's TPM did not open the credential"));
        }
        let before = Boot { pcrs: &sealed, log: &evidence.earlier_event_log };
        let changes =
            BootChanges::between(before, Boot { pcrs: &quote.pcrs, log: &evidence.event_log });
        Ok(VerifiedNode { locked: self, changes, secrets })
    }
}

impl VerifiedNode {
    pub async fn deliver(&mut self) -> Result<(), Failure> {
        let request = DeliverRequest { parcel: Some(self.secrets.parcel()?.into()) };
        Ok(within(self.locked.timeout, self.locked.service.deliver(request)).await.map(drop)?)
    }
}

async fn within<T>(
    timeout: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Refusal> {
    let reply = tokio::time::timeout(timeout, call)
        .await
        .map_err(|_| Refusal::new(Reason::TimedOut, "it does not answer"))?;
    reply.map(Response::into_inner).map_err(|status| {
        let mut refusal = to_refusal(status);
        refusal.message = refusal.message.replace("the curator", "the node");
        refusal
    })
}
