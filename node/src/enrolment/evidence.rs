//! Answers a curator's attestation challenge with the TPM.

use std::time::Duration;

use hearth_attest::{Nonce, activation_answer};
use hearth_client::{Client, Connection, Target};
use hearth_model::{NodeId, Refusal, TpmUsage};
use hearth_pki::{ChannelBinding, ClusterUnlockKey};
use hearth_proto::v1::{
    AttestRequest, Challenge, Evidence, GetChallengeRequest, JoinRequest, JoinResponse,
};
use tonic::Status;

use crate::config::Options;
use crate::state::{Configuration, EventLogs};
use crate::tpm::{RSA_DEADLINE, Tpm};

/// For a call that gathers evidence on its way. A curator that is silent is found much sooner, by pings.
pub(crate) const CALL_TIMEOUT: Duration = RSA_DEADLINE.saturating_mul(2);

/// For both event logs. A locked node calls as a stranger, whose message has at most 256 KiB, with the envelope.
const MAX_LOG_BYTES: usize = 200 << 10;

/// A node's TPM, and what it is to show.
#[derive(Clone, Copy)]
pub(crate) struct Attester<'a> {
    tpm: Option<&'a Tpm>,
    options: &'a Options,
    locked_node: Option<NodeId>,
}

impl<'a> Attester<'a> {
    pub fn of(configuration: &Configuration, options: &'a Options) -> Self {
        let tpm =
            options.tpm.find().filter(|_| configuration.tpm_usage == TpmUsage::PresentAndUsed);
        Self { tpm, options, locked_node: None }
    }

    pub fn locked(id: NodeId, options: &'a Options) -> Self {
        Self { tpm: options.tpm.find(), options, locked_node: Some(id) }
    }

    pub fn has_tpm(&self) -> bool {
        self.tpm.is_some()
    }

    /// Makes the keys ahead of a first attestation, which reports any failure.
    pub async fn prepare(self) {
        if let Some(tpm) = self.tpm {
            let _ = (tpm.attestation_key().await, tpm.endorsements(false).await);
        }
    }

    /// Asks for the unlock key, which comes first, and any others that may open the node. The client must call with the join key.
    pub async fn join(
        self,
        client: &Client,
        uses_permit: bool,
    ) -> Result<(Vec<ClusterUnlockKey>, JoinResponse), Refusal> {
        let join = client.call("Join", |curator| async move {
            let evidence = self.evidence(&curator).await?;
            curator.enrolment().join(JoinRequest { evidence, uses_permit }).await
        });
        let joined = join.await?;
        let keys = [&joined.cluster_unlock_key].into_iter().chain(&joined.other_unlock_keys);
        let keys = keys
            .map(|key| key.as_slice().try_into().map(ClusterUnlockKey))
            .collect::<Result<_, _>>()?;
        Ok((keys, joined))
    }

    /// Has a node that is open checked. The target must have its certificate. The call gets a connection of
    /// its own, since it may take minutes.
    pub async fn attest(self, mut target: Target) -> Result<(), Refusal> {
        target.timeout = CALL_TIMEOUT;
        let client = Client::new(target);
        let attest = client.call("Attest", |curator| async move {
            let evidence = self.evidence(&curator).await?;
            curator.attestation().attest(AttestRequest { evidence }).await
        });
        match attest.await?.failure.as_str() {
            "" => {}
            failure => tracing::warn!("this node fails attestation: {failure}"),
        }
        Ok(())
    }

    /// For the next call on this connection. A TPM that fails is not an error here: the curator decides
    /// what comes of that.
    pub async fn evidence(self, curator: &Connection) -> Result<Option<Evidence>, Status> {
        let Some(tpm) = self.tpm else { return Ok(None) };
        let locked_node = self.locked_node.map(|id| id.to_string()).unwrap_or_default();
        let mut request = match tpm.attestation_key().await {
            Ok(attestation_key) => {
                GetChallengeRequest { attestation_key, locked_node, ..Default::default() }
            }
            Err(error) => return Ok(Some(failure(error))),
        };
        let mut reply = curator.attestation().get_challenge(request.clone()).await?.into_inner();
        if reply.needs_endorsements {
            match tpm.endorsements(reply.needs_all_endorsements).await {
                Ok(found) => {
                    (request.endorsements, request.intermediates) =
                        (found.keys, found.intermediates)
                }
                Err(error) => return Ok(Some(failure(error))),
            }
            reply = curator.attestation().get_challenge(request).await?.into_inner();
        }
        let Some(challenge) = reply.challenge else { return Ok(None) };
        let evidence = answer(tpm, challenge, &curator.binding).await;
        Ok(Some(with_logs(evidence.unwrap_or_else(failure), self.options).await))
    }
}

/// Adds the event logs, which are large, only if they have a change to explain.
pub(crate) async fn with_logs(evidence: Evidence, options: &Options) -> Evidence {
    let logs = Some(EventLogs::read(options).await)
        .filter(|logs| logs.current.len() + logs.saved.len() <= MAX_LOG_BYTES && logs.differ())
        .unwrap_or_default();
    Evidence { event_log: logs.current, earlier_event_log: logs.saved, ..evidence }
}

pub(crate) async fn answer(
    tpm: &Tpm,
    challenge: Challenge,
    binding: &ChannelBinding,
) -> anyhow::Result<Evidence> {
    let (nonce, pcrs) = (Nonce::try_from(challenge.nonce.as_slice())?, challenge.pcrs.try_into()?);
    let mut activation = Vec::new();
    if let Some(credential) = challenge.credential {
        let key = Some(challenge.endorsement_key.as_slice()).filter(|key| !key.is_empty());
        activation = activation_answer(&tpm.activate(credential.into(), key).await?, binding)
            .expose()
            .into();
    }
    let quote = tpm.quote(nonce.qualifying_data(binding), &pcrs).await?;
    Ok(Evidence {
        quote: quote.message,
        signature: quote.signature,
        pcrs: quote.pcrs.to_wire(),
        activation,
        ..Default::default()
    })
}

fn failure(error: impl std::fmt::Display) -> Evidence {
    Evidence { failure: format!("{error:#}"), ..Default::default() }
}
