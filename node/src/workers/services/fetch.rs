//! The calls that bring what one service needs: its revision, its artifacts, its certificate and its peers.

use hearth_artifact::Reserve;
use hearth_client::Client;
use hearth_model::service::LEVEL;
use hearth_model::{Reason, Refusal, ServiceName};
use hearth_pki::Certificate;
use hearth_proto::convert::duration_from_wire;
use hearth_proto::v1::{CertifyServiceRequest, FetchServiceRequest, FindPeersRequest};
use tokio::time::{Instant, sleep_until};

use super::Services;
use super::held::{Held, Peers, Revision};
use super::key::ServiceKey;
use super::renewal::{Reading, Renewal};
use super::unpack::Source;
use crate::workers::artifacts::ArtifactStatus;

/// Does one piece of work.
pub(super) struct Fetch {
    pub worker: Services,
    pub name: ServiceName,
    pub reserve: Reserve,
    pub next_try: Instant,
}

/// What a piece of work has brought.
pub(super) enum Progress {
    Coming(Box<Revision>),
    Delayed(Option<String>),
    Held(Box<Held>, Renewal),
}

impl Fetch {
    pub async fn wanted_revision(self) -> Result<Progress, Refusal> {
        Ok(Progress::Coming(self.revision().await?.into()))
    }

    /// Gets all that a revision needs to start. `delay` is the known reason why its artifacts do not come.
    pub async fn prepare(
        self,
        revision: Revision,
        key: Option<ServiceKey>,
        delay: Option<String>,
    ) -> Result<Progress, Refusal> {
        let unpacked = self.worker.unpacker.claim_for(&revision);
        for (source, dir) in [&revision.artifact, &revision.image].into_iter().zip(&unpacked) {
            if let Some((source, _)) =
                source.as_ref().zip(dir.as_ref()).filter(|(_, dir)| !dir.exists())
                && let Some(delay) = self.unpack(source, &delay).await?
            {
                return Ok(delay);
            }
        }
        let client = self.client().await;
        let key = ServiceKey::of_type(revision.service.key_type, key.as_ref())?;
        let (certificate, renewal) = self.certify(&client, &key).await?;
        let peers = self.find_peers(&client, &revision).await?;
        Ok(Progress::Held(Held { revision, key, certificate, peers, unpacked }.into(), renewal))
    }

    pub async fn refresh_peers(
        self,
        mut held: Held,
        renewal: Renewal,
    ) -> Result<Progress, Refusal> {
        let peers = self.find_peers(&self.client().await, &held.revision).await?;
        // The answer is for the wanted revision, which may not use all that this one does.
        held.peers.lists.extend(peers.lists);
        held.peers.version = peers.version;
        Ok(Progress::Held(held.into(), renewal))
    }

    /// Waits until that is due.
    pub async fn renew(self, held: Held, renewal: Renewal) -> Result<Progress, Refusal> {
        renewal.due().await;
        let (certificate, mut offered) = self.certify(&self.client().await, &held.key).await?;
        if let Some(renewal) = renewal.in_place_of(&offered) {
            return Ok(Progress::Held(held.into(), renewal));
        }
        offered.follow(&renewal);
        Ok(Progress::Held(Held { certificate, ..held }.into(), offered))
    }

    async fn client(&self) -> Client {
        sleep_until(self.next_try).await;
        self.worker.inbox.clone().wait().await.0.client
    }

    async fn revision(&self) -> Result<Revision, Refusal> {
        let (client, request) = (
            self.client().await,
            FetchServiceRequest { name: self.name.to_string(), service_level: LEVEL },
        );
        let fetch = client.call("FetchService", async |curator| {
            curator.services().fetch_service(request.clone()).await
        });
        let fetched = fetch.await?;
        Ok(Revision {
            id: fetched.revision_id,
            variant: fetched.variant,
            service: fetched.spec.unwrap_or_default().try_into()?,
            is_order: fetched.restart,
            artifact: fetched.artifact.map(TryInto::try_into).transpose()?,
            image: fetched.image.map(TryInto::try_into).transpose()?,
        })
    }

    /// Waits for an artifact, and unpacks it. It returns early, with that news, if the reason for waiting changes.
    async fn unpack(
        &self,
        source: &Source,
        known: &Option<String>,
    ) -> Result<Option<Progress>, Refusal> {
        let mut statuses = self.worker.artifacts.subscribe();
        loop {
            let status = statuses.borrow_and_update().get(&source.digest).cloned();
            let delay = match status {
                Some(ArtifactStatus::Ready(file)) => {
                    sleep_until(self.next_try).await;
                    let unpacked = self.worker.unpacker.unpack(source, file, self.reserve).await;
                    return unpacked.map(|()| None).map_err(|refusal| {
                        Refusal::new(
                            Reason::Failed,
                            format!("cannot unpack its artifact: {refusal}"),
                        )
                    });
                }
                Some(ArtifactStatus::Failing(why)) => {
                    Some(format!("cannot fetch its artifact yet: {why}"))
                }
                _ => None,
            };
            if delay != *known {
                return Ok(Some(Progress::Delayed(delay)));
            }
            // The sender is in `self`, so the channel is open.
            let _ = statuses.changed().await;
        }
    }

    async fn certify(
        &self,
        client: &Client,
        key: &ServiceKey,
    ) -> Result<(Certificate, Renewal), Refusal> {
        let request =
            CertifyServiceRequest { name: self.name.to_string(), public_key: key.public()? };
        let certify = client.call("CertifyService", async |curator| {
            curator.services().certify_service(request.clone()).await
        });
        let wire = certify.await?.certificate.unwrap_or_default();
        let certificate = Certificate::try_from(wire.der.as_slice())?;
        let renewal =
            Renewal::new(&certificate, duration_from_wire(wire.renew_after)?, Reading::now())?;
        Ok((certificate, renewal))
    }

    async fn find_peers(&self, client: &Client, revision: &Revision) -> Result<Peers, Refusal> {
        if revision.service.uses.is_empty() {
            return Ok(Default::default());
        }
        let request = FindPeersRequest { name: self.name.to_string() };
        let find = client.call("FindPeers", async |curator| {
            curator.deployments().find_peers(request.clone()).await
        });
        find.await.map(Into::into)
    }
}
