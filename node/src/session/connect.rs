//! Makes a client that calls the curators as this node, after storage has opened.

use hearth_client::{Client, Target};
use hearth_model::{Address, Refusal};
use hearth_pki::tls::{Credential, Trust};
use hearth_proto::v1::ProveNodeKeyRequest;
use tokio::time::Instant;

use super::Session;
use crate::enrolment::evidence::{Attester, CALL_TIMEOUT};

/// What is done once, however often the connection breaks.
pub(super) struct Progress {
    /// Whether a curator has checked the TPM since storage opened.
    pub is_attested: bool,
    pub is_cleaned_up: bool,
}

impl Session {
    /// The node's own curator, if it has one.
    pub(super) async fn own_curator(&self) -> Option<Address> {
        let (address, mut directory) =
            (self.port.local_address().await, self.cluster.directory.subscribe());
        // A sole member has no one else to call, until it hears of a later roster or epoch.
        while self.cluster.is_alone() && self.curator.get().is_none() {
            tokio::select! {
                _ = self.curator.wait() => {}
                _ = directory.changed() => {}
            }
        }
        self.curator.get().map(|_| address)
    }

    /// A first node has the keys for its first attestation made while its etcd starts.
    pub(super) async fn prepare_tpm(&self, progress: &Progress) {
        if self.unlocked.bootstrap.is_some() && !progress.is_attested {
            Attester::of(&self.unlocked.storage.configuration(), &self.options).prepare().await;
        }
    }

    pub(super) async fn connect(
        &self,
        own: Option<Address>,
        moved: Option<Client>,
        progress: &mut Progress,
    ) -> Result<Client, Refusal> {
        if !progress.is_cleaned_up {
            let cleaned = self.unlocked.clean_up(self.options.node_file.clone()).await;
            progress.is_cleaned_up =
                cleaned.inspect_err(|error| tracing::warn!("{error:#}")).is_ok();
        }
        let configuration = self.unlocked.storage.configuration();
        self.status.trust(configuration.identity.ca_bundle.pins().first().copied());
        let target = |credential| {
            let trust = configuration.identity.trust();
            let mut target = self.target(own.as_ref(), trust);
            target.credential = Some(credential);
            target
        };
        let attester = Attester::of(&configuration, &self.options);
        // A node that has opened with no curator must still pass all that a join checks.
        if self.unlocked.is_offline && !progress.is_attested {
            let mut target = target(Credential::self_signed(&configuration.join_key)?);
            target.timeout = if attester.has_tpm() { CALL_TIMEOUT } else { target.timeout };
            Box::pin(attester.join(&Client::new(target), false)).await?;
            progress.is_attested = true;
        }
        let held = match self.certificate.get().filter(|held| held.renew_at > Instant::now()) {
            Some(held) => held,
            // The old one may have expired, and the join key never does.
            None => {
                let join_key = Credential::self_signed(&configuration.join_key)?;
                self.certificate.renew(&Client::new(target(join_key))).await?
            }
        };
        if !progress.is_attested && attester.has_tpm() {
            attester.attest(target(held.credential.clone())).await?;
        }
        progress.is_attested = true;
        let target = target(held.credential);
        let Some(client) = moved else { return Ok(self.client_as_node(target).await) };
        client.retarget(|old| *old = target);
        Ok(client)
    }

    /// By the directory as it is now, and with no credential.
    pub(super) fn target(&self, own: Option<&Address>, trust: Trust) -> Target {
        let (directory, last) = (self.cluster.directory.get(), &self.unlocked.fallback);
        let mut target = directory.target(&self.options, trust, &self.peers.addresses(), last);
        target.endpoints.splice(..0, own.cloned());
        target.direct.extend(own.cloned());
        target.may_be_queued = self.cluster.roster().is_none();
        target
    }

    /// The first is enrolment's, if the curator takes the node key on that connection. An earlier release does not.
    async fn client_as_node(&self, target: Target) -> Client {
        let Some(client) = self.unlocked.client.lock().await.take() else {
            return Client::new(target);
        };
        client.retarget(|old| *old = target);
        let node_key = self.unlocked.storage.vault().node_key;
        let prove = client.call("ProveNodeKey", |curator| {
            let request =
                ProveNodeKeyRequest { node_key_proof: curator.binding.prove_key(&node_key) };
            async move { curator.enrolment().prove_node_key(request).await }
        });
        if Box::pin(prove).await.is_err() {
            client.disconnect();
        }
        client
    }
}
