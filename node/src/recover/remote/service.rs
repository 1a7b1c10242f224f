//! `RecoveryService`. A caller who has not proved the recovery key gets a question, and nothing else.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt};
use hearth_attest::activation_answer;
use hearth_model::{Reason, Refusal};
use hearth_pki::{ChannelBinding, PrivateKey, RecoveryChallenge, RecoveryPublicKey, SecretKey};
use hearth_proto::recovery::{CALLER_PROOF, MACHINE_PROOF, MAX_BACKUP_BYTES};
use hearth_proto::v1::recovery_service_server::{RecoveryService, RecoveryServiceServer};
use hearth_proto::v1::*;
use hearth_proto::{to_refusal, to_status};
use tonic::{Request, Response, Status, Streaming};
use tower::ServiceExt;
use zeroize::Zeroizing;

use super::{Order, RemoteRecovery};
use crate::net::listener::{Caller, NodeService};

const PREFIX: &str = "/hearth.v1.RecoveryService/";
/// For each message of an order.
const MESSAGE_TIMEOUT: Duration = Duration::from_mins(1);

/// Serves one connection.
#[derive(Clone)]
pub(super) struct Service {
    pub remote: RemoteRecovery,
    pub binding: ChannelBinding,
}

impl RemoteRecovery {
    pub fn service(self) -> NodeService {
        let answer = move |Caller { binding, .. }, request| {
            let service = Service { remote: self.clone(), binding };
            RecoveryServiceServer::new(service).oneshot(request).boxed()
        };
        NodeService { prefix: PREFIX, answer: Arc::new(answer) }
    }

    /// What a daemon has in its place. Otherwise a worker would say that it has no curator, and `ctl` would wait.
    pub fn absent() -> NodeService {
        let answer = |_, _| {
            let message = "this node is not an image; run `hearthd recover` or `hearthd reset` on its machine";
            std::future::ready(Ok(to_status(Refusal::new(Reason::Conflict, message)).into_http()))
                .boxed()
        };
        NodeService { prefix: PREFIX, answer: Arc::new(answer) }
    }
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl RecoveryService for Service {
    async fn get_recovery_question(
        &self,
        _: Request<GetRecoveryQuestionRequest>,
    ) -> Reply<GetRecoveryQuestionResponse> {
        reply(self.question().await.map(|question| GetRecoveryQuestionResponse { question }))
    }

    async fn describe_machine(
        &self,
        request: Request<DescribeMachineRequest>,
    ) -> Reply<DescribeMachineResponse> {
        reply(self.describe(&request.into_inner().answer).await)
    }

    async fn prove_machine_tpm(
        &self,
        request: Request<ProveMachineTpmRequest>,
    ) -> Reply<ProveMachineTpmResponse> {
        reply(self.prove_tpm(request.into_inner()).await)
    }

    async fn start_recovery(
        &self,
        request: Request<Streaming<StartRecoveryRequest>>,
    ) -> Reply<StartRecoveryResponse> {
        reply(self.start(request.into_inner()).await.map(|()| StartRecoveryResponse {}))
    }

    async fn get_recovery_outcome(
        &self,
        request: Request<GetRecoveryOutcomeRequest>,
    ) -> Reply<GetRecoveryOutcomeResponse> {
        reply(self.outcome(&request.into_inner().proof))
    }
}

impl Service {
    pub async fn question(&self) -> Result<Vec<u8>, Refusal> {
        Ok(self.challenge().ask(&self.recovery_key().await?, &self.binding)?)
    }

    pub async fn describe(&self, answer: &[u8]) -> Result<DescribeMachineResponse, Refusal> {
        self.check_caller(answer).await?;
        let remote = &self.remote;
        let keys = remote.identify().await;
        let mut attestation_key = Vec::new();
        if let Some(tpm) = remote.options.tpm.find() {
            attestation_key = tpm.attestation_key().await.unwrap_or_default();
        }
        // A reset must work with an envelope that cannot be read.
        let envelope = remote.disk.with(|layout| layout.files.read(&layout.envelope())).await;
        let prove = |key: PrivateKey| KeyProof {
            public_key: key.public().as_bytes().into(),
            signature: self.binding.prove_server_key(&key),
        };
        Ok(DescribeMachineResponse {
            node_id: remote.node_id().await.map(|id| id.to_string()).unwrap_or_default(),
            name: remote.name(),
            envelope: envelope.ok().flatten().map(|file| file.to_vec()).unwrap_or_default(),
            endorsement_key: keys.endorsement_key.map(|key| key.0).unwrap_or_default(),
            attestation_key,
            join_key: remote.seal.get().map(|seal| prove(seal.configuration().join_key)),
            machine_key: keys.own_key.map(prove),
        })
    }

    async fn prove_tpm(
        &self,
        request: ProveMachineTpmRequest,
    ) -> Result<ProveMachineTpmResponse, Refusal> {
        self.check_caller(&request.answer).await?;
        let tpm =
            self.remote.options.tpm.find().ok_or_else(|| failed("this machine has no TPM"))?;
        let credential = request.credential.unwrap_or_default().into();
        let secret = tpm.activate(credential, None).await.map_err(failed)?;
        let activation = activation_answer(&secret, &self.binding).expose().into();
        Ok(ProveMachineTpmResponse { activation })
    }

    pub async fn start(
        &self,
        mut messages: impl Stream<Item = Result<StartRecoveryRequest, Status>> + Unpin,
    ) -> Result<(), Refusal> {
        let order = next(&mut messages).await?.order.unwrap_or_default();
        let recovery_key = self.check_caller(&order.answer).await?;
        let ticket = SecretKey::try_from(order.ticket.as_slice())?;
        let job = &self.remote.job;
        let slot = job.order.try_lock().ok().filter(|_| !job.ticket.initialized());
        let mut slot = slot.ok_or_else(|| {
            Refusal::new(
                Reason::Conflict,
                "another recovery is under way; try again when the machine has restarted",
            )
        })?;
        if order.backup_size > MAX_BACKUP_BYTES {
            let limit = MAX_BACKUP_BYTES >> 20;
            let message = format!("the backup is over {limit} MiB; restore from a rescue system");
            return Err(Refusal::new(Reason::LimitReached, message));
        }
        let size = order.backup_size as usize;
        let mut backup = Zeroizing::new(Vec::with_capacity(size));
        while backup.len() < size {
            let piece = Zeroizing::new(next(&mut messages).await?.backup);
            if piece.is_empty() || backup.len() + piece.len() > size {
                let message = "the backup does not have the size that the order gives";
                return Err(Refusal::new(Reason::InvalidInput, message));
            }
            backup.extend_from_slice(&piece);
        }
        *slot = Some(Order::check(&self.remote, recovery_key, order, backup).await?);
        let _ = job.ticket.set(ticket);
        Ok(())
    }

    pub fn outcome(&self, proof: &[u8]) -> Result<GetRecoveryOutcomeResponse, Refusal> {
        let job = &self.remote.job;
        let prove = |purpose, ticket: &SecretKey| self.binding.digest(purpose, ticket.expose());
        let is_callers = |ticket: &&SecretKey| {
            SecretKey::try_from(proof).ok() == Some(prove(CALLER_PROOF, ticket).into())
        };
        let ticket = job.ticket.get().filter(is_callers).ok_or_else(|| {
            Refusal::new(Reason::NotFound, "the machine has no such order, and may have restarted")
        })?;
        let outcome = job.outcome.get().cloned();
        if outcome.is_some() {
            job.outcome_fetched.notify_one();
        }
        Ok(GetRecoveryOutcomeResponse { proof: prove(MACHINE_PROOF, ticket).into(), outcome })
    }

    /// Returns the key that the caller has proved.
    async fn check_caller(&self, answer: &[u8]) -> Result<RecoveryPublicKey, Refusal> {
        let key = self.recovery_key().await?;
        if !self.challenge().accepts(answer, &key) {
            let message = "the caller has not proved this node's recovery key";
            return Err(Refusal::new(Reason::NotAllowed, message));
        }
        Ok(key)
    }

    async fn recovery_key(&self) -> Result<RecoveryPublicKey, Refusal> {
        self.remote.recovery_key().await.map_err(failed)?.ok_or_else(|| {
            Refusal::new(
                Reason::Conflict,
                "this machine knows no recovery key, so it takes no orders; it learns the key when it first runs \
                 in a cluster. Give it a node file, or try `ctl node unlock`, or use a rescue system",
            )
        })
    }

    fn challenge(&self) -> RecoveryChallenge {
        RecoveryChallenge::for_connection(&self.remote.job.challenge_secret, &self.binding)
    }
}

async fn next(
    messages: &mut (impl Stream<Item = Result<StartRecoveryRequest, Status>> + Unpin),
) -> Result<StartRecoveryRequest, Refusal> {
    match tokio::time::timeout(MESSAGE_TIMEOUT, messages.next()).await {
        Ok(Some(message)) => message.map_err(to_refusal),
        Ok(None) => Err(Refusal::new(Reason::InvalidInput, "the order is not complete")),
        Err(_) => Err(Refusal::new(Reason::TimedOut, "the rest of the order has not arrived")),
    }
}

fn reply<T>(outcome: Result<T, Refusal>) -> Reply<T> {
    outcome.map(Response::new).map_err(to_status)
}

fn failed(error: impl std::fmt::Display) -> Refusal {
    Refusal::new(Reason::Failed, error.to_string())
}
