//! The calls to an image's `RecoveryService`. A proof counts for one connection, so the order goes over the same one.

use std::time::Duration;

use futures_util::stream;
use hearth_attest::{AttestationKey, Credential, EndorsementKey, activation_answer};
use hearth_model::{Address, Reason, Refusal, printable};
use hearth_pki::{ChannelBinding, PublicKey, RecoveryChallenge, RecoveryKey, SecretKey};
use hearth_proto::recovery::{CALLER_PROOF, MACHINE_PROOF};
use hearth_proto::to_refusal;
use hearth_proto::v1::recovery_service_client::RecoveryServiceClient;
use hearth_proto::v1::{
    DescribeMachineRequest, DescribeMachineResponse, GetRecoveryOutcomeRequest,
    GetRecoveryQuestionRequest, KeyProof, ProveMachineTpmRequest, RecoveryOrder, RecoveryOutcome,
    StartRecoveryRequest,
};
use hearth_terminal::{Failure, note};
use tokio::time::Instant;
use tonic::transport::Channel;
use tonic::{Response, Status};
use zeroize::Zeroizing;

use super::trust::{Fingerprint, Proofs};
use crate::client::{Globals, retry};

const PIECE_BYTES: usize = 64 << 10;
/// A backup gets the time that it needs on a link this slow.
const SLOWEST_BYTES_A_SECOND: u64 = 16 << 10;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A machine that is at work still answers. One that is silent for this long has gone.
const LONGEST_SILENCE: Duration = Duration::from_mins(2);

/// A machine that has accepted the recovery key. Only `proofs` is more than its own word.
pub struct Machine<'a> {
    pub node_id: String,
    pub name: String,
    pub envelope: Vec<u8>,
    pub proofs: Proofs,
    address: &'a Address,
    globals: &'a Globals,
    connection: Connection,
    answer: Vec<u8>,
}

struct Connection {
    binding: ChannelBinding,
    service: RecoveryServiceClient<Channel>,
    timeout: Duration,
}

impl<'a> Machine<'a> {
    pub async fn dial(
        address: &'a Address,
        key: &RecoveryKey,
        globals: &'a Globals,
    ) -> Result<Self, Failure> {
        // A node that is starting drops its connections, so all of this may have to be repeated.
        let attempt = async || {
            let mut connection = Connection::open(address, globals.timeout).await?;
            let answer = connection.prove_recovery_key(key).await?;
            let request = DescribeMachineRequest { answer: answer.clone() };
            let described =
                within(globals.timeout, connection.service.describe_machine(request)).await?;
            let proofs = connection.check(&described, &answer).await?;
            let DescribeMachineResponse { node_id, name, envelope, .. } = described;
            Ok(Self { node_id, name, envelope, proofs, address, globals, connection, answer })
        };
        Ok(retry(globals.timeout, attempt).await?)
    }

    /// Sends the order, and waits until the machine has done the work.
    pub async fn carry_out(
        mut self,
        order: RecoveryOrder,
        backup: Zeroizing<Vec<u8>>,
    ) -> Result<RecoveryOutcome, Failure> {
        let (ticket, backup_size) = (SecretKey::generate(), backup.len() as u64);
        let order = RecoveryOrder {
            answer: self.answer.clone(),
            ticket: ticket.expose().into(),
            backup_size,
            ..order
        };
        let first = StartRecoveryRequest { order: Some(order), backup: Vec::new() };
        let pieces = (0..backup.len()).step_by(PIECE_BYTES).map(move |start| {
            let piece = &backup[start..backup.len().min(start + PIECE_BYTES)];
            StartRecoveryRequest { order: None, backup: piece.into() }
        });
        let messages = stream::iter([first].into_iter().chain(pieces));
        let upload = Duration::from_secs(backup_size / SLOWEST_BYTES_A_SECOND);
        let start = self.connection.service.start_recovery(messages);
        match within(self.globals.timeout.saturating_add(upload), start).await {
            Ok(_) => note("The machine stops its node, and does the work."),
            // The order may have arrived all the same.
            Err(refusal) if refusal.is_unanswered() => {}
            Err(refusal) => return Err(refusal.into()),
        }
        let outcome = self.await_outcome(&ticket).await.map_err(|refusal| {
            let message = format!(
                "the outcome is not known: {refusal}. See `ctl node list`, and repeat this command if it is needed"
            );
            Failure::new(refusal.reason, message)
        })?;
        if !outcome.failure.is_empty() {
            let failure = printable(&outcome.failure);
            return Err(Failure::failed(format_args!("{failure}. The machine restarts")));
        }
        Ok(outcome)
    }

    async fn await_outcome(&self, ticket: &SecretKey) -> Result<RecoveryOutcome, Refusal> {
        let (start, mut last_heard) = (Instant::now(), Instant::now());
        loop {
            let asked = async {
                Connection::open(self.address, self.globals.timeout).await?.outcome(ticket).await
            };
            match asked.await {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) => last_heard = Instant::now(),
                Err(refusal)
                    if refusal.is_unanswered() && last_heard.elapsed() < LONGEST_SILENCE => {}
                Err(refusal) => return Err(refusal),
            }
            if self.globals.given_timeout().is_some_and(|timeout| start.elapsed() > timeout) {
                return Err(Refusal::new(Reason::TimedOut, "--timeout has passed"));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl Connection {
    async fn open(address: &Address, timeout: Duration) -> Result<Self, Refusal> {
        let (binding, channel) = hearth_client::dial_unverified(address).await?;
        Ok(Self { binding, service: RecoveryServiceClient::new(channel), timeout })
    }

    async fn prove_recovery_key(&mut self, key: &RecoveryKey) -> Result<Vec<u8>, Refusal> {
        let ask = self.service.get_recovery_question(GetRecoveryQuestionRequest {});
        let question = within(self.timeout, ask).await?.question;
        RecoveryChallenge::answer(&question, key, &self.binding).ok_or_else(|| {
            let message = format!(
                "the machine has another recovery key than {}; check --node-address and --recovery-key. A node that \
                 was off or locked during `ctl recovery rotate` still has the old key",
                key.public()
            );
            Refusal::new(Reason::NotAllowed, message)
        })
    }

    /// A claim that fails is left out. The caller decides whether the rest is enough.
    async fn check(
        &mut self,
        described: &DescribeMachineResponse,
        answer: &[u8],
    ) -> Result<Proofs, Refusal> {
        let has_tpm = self.has_tpm(described, answer).await?;
        let proved = |proof: &Option<KeyProof>| {
            let proof = proof.as_ref()?;
            let key = PublicKey::try_from(proof.public_key.as_slice()).ok()?;
            self.binding.verify_server_key(&key, &proof.signature).then_some(key)
        };
        let fingerprint = if described.endorsement_key.is_empty() {
            proved(&described.machine_key).map(|key| Fingerprint::of(key.as_bytes()))
        } else {
            has_tpm.then(|| Fingerprint::of(&described.endorsement_key))
        };
        Ok(Proofs {
            endorsement_key: has_tpm.then(|| described.endorsement_key.clone()),
            join_key_of: proved(&described.join_key).map(|key| key.node_id()),
            fingerprint,
        })
    }

    /// Whether the machine can open a credential for the endorsement key that it has named.
    async fn has_tpm(
        &mut self,
        described: &DescribeMachineResponse,
        answer: &[u8],
    ) -> Result<bool, Refusal> {
        let secret = SecretKey::generate();
        let credential = EndorsementKey::parse(&described.endorsement_key).and_then(|key| {
            Credential::make(&key, &AttestationKey::parse(&described.attestation_key)?, &secret)
        });
        let Ok(credential) = credential else { return Ok(false) };
        let request =
            ProveMachineTpmRequest { answer: answer.into(), credential: Some(credential.into()) };
        match within(self.timeout, self.service.prove_machine_tpm(request)).await {
            Ok(reply) => Ok(SecretKey::try_from(reply.activation.as_slice()).ok()
                == Some(activation_answer(&secret, &self.binding))),
            Err(refusal) if refusal.reason == Reason::Failed => Ok(false),
            Err(refusal) => Err(refusal),
        }
    }

    async fn outcome(&mut self, ticket: &SecretKey) -> Result<Option<RecoveryOutcome>, Refusal> {
        let proof = self.binding.digest(CALLER_PROOF, ticket.expose()).into();
        let ask = self.service.get_recovery_outcome(GetRecoveryOutcomeRequest { proof });
        let reply = within(self.timeout, ask).await?;
        if reply.proof != self.binding.digest(MACHINE_PROOF, ticket.expose()) {
            return Err(Refusal::new(Reason::Untrusted, "another machine now has this address"));
        }
        Ok(reply.outcome)
    }
}

async fn within<T>(
    timeout: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Refusal> {
    let reply = tokio::time::timeout(timeout, call)
        .await
        .map_err(|_| Refusal::new(Reason::TimedOut, "the machine does not answer"))?;
    reply.map(Response::into_inner).map_err(|status| {
        let mut refusal = to_refusal(status);
        refusal.message = refusal.message.replace("the curator", "the machine");
        refusal
    })
}
