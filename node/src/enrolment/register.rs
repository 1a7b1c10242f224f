//! How a later node gets into the cluster: it registers, waits for approval, and commits its unlock key.

use hearth_client::Client;
use hearth_model::{NodeId, NodeState, Phase, Reason, Refusal, Ticket};
use hearth_pki::RecoveryPublicKey;
use hearth_proto::v1::{CommitRequest, RegisterRequest, WatchApprovalRequest};

use super::{Enrolment, EnrolmentError, HeldCertificate};
use crate::enrolment::evidence::Attester;
use crate::state::{Intent, Seal, Storage, Vault};

const PHASE: Phase = Phase::Registering;

impl Enrolment {
    pub(super) async fn register(
        &mut self,
        client: &Client,
        seal: &Seal,
        intent: &Intent,
        token: Option<&Ticket>,
    ) -> Result<(Storage, HeldCertificate), EnrolmentError> {
        let (node, configuration) = (self.node.clone(), &seal.configuration());
        // The file as it is now wins over the intent, so that a token that has ended can be replaced.
        let (labels, token) = match self.file_for(configuration).await {
            Some((labels, table)) => (labels, table.token),
            None => (intent.labels.clone(), token.cloned()),
        };
        let request = RegisterRequest {
            evidence: None,
            // A simulated machine has none.
            inventory: match node.disk.layout().root().is_dir() {
                true => Some(crate::os::hardware::inventory(&node.options.tpm).await),
                false => None,
            },
            token: token.as_ref().map(Ticket::expose).unwrap_or_default().into(),
            node_key: intent.node_key.public().as_bytes().into(),
            node_key_proof: Vec::new(),
            name: node.options.name_to_enrol().to_string(),
            labels: labels
                .overlaid(&node.options.labels)
                .map_err(EnrolmentError::stuck(PHASE))?
                .into(),
            tpm_usage: configuration.tpm_usage.to_string(),
            storage: configuration.storage.to_string(),
            address: node.port.address().await.to_string(),
        };
        let attester = Attester::of(configuration, &node.options);

        let registered = client.call("Register", |curator| {
            let request = RegisterRequest {
                node_key_proof: curator.binding.prove_key(&intent.node_key),
                ..request.clone()
            };
            async move {
                let evidence = attester.evidence(&curator).await?;
                curator.enrolment().register(RegisterRequest { evidence, ..request }).await
            }
        });
        let registered = registered.await.map_err(|mut refusal| {
            if refusal.reason == Reason::PolicyForbids {
                refusal.message +=
                    ". This node made its keys before that rule, so run `hearthd reset` first";
            }
            EnrolmentError::refused(PHASE)(refusal)
        });
        if registered?.state == NodeState::New.as_str() {
            self.backoff.reset();
            self.await_approval(client, configuration.identity.node_id)
                .await
                .map_err(EnrolmentError::refused(Phase::AwaitingApproval))?;
        }
        node.status.attempt(PHASE);

        let committed = client.call("Commit", |curator| {
            let cluster_unlock_key = intent.cluster_unlock_key.0.expose().into();
            async move {
                let evidence = attester.evidence(&curator).await?;
                curator.enrolment().commit(CommitRequest { cluster_unlock_key, evidence }).await
            }
        });
        let committed = committed.await.map_err(EnrolmentError::refused(PHASE))?;
        let save = async {
            let held = HeldCertificate::receive(committed.certificate, &intent.node_key)?;
            let recovery_key: RecoveryPublicKey = committed.recovery_key.parse()?;
            let vault = Vault {
                node_key: intent.node_key.clone(),
                certificate: Some(held.certificate.clone()),
                store: None,
            };
            let storage = Storage::open(seal, &intent.cluster_unlock_key, Some(vault)).await?;
            storage
                .finish_enrolment(|configuration| configuration.recovery_key = Some(recovery_key))
                .await?;
            anyhow::Ok((storage, held))
        };
        save.await.map_err(EnrolmentError::stuck(PHASE))
    }

    async fn await_approval(&self, client: &Client, id: NodeId) -> Result<(), Refusal> {
        let watch = client.call("WatchApproval", async |curator| {
            curator.enrolment().watch_approval(WatchApprovalRequest {}).await
        });
        let mut states = watch.await?;
        while client.next(&mut states).await?.state == NodeState::New.as_str() {
            self.node.status.enter(
                Phase::AwaitingApproval,
                Some(format!("waiting for `ctl node approve {id}`")),
            );
            hearth_faults::point(format_args!("awaiting approval"));
        }
        self.node.status.enter(PHASE, None);
        Ok(())
    }
}
