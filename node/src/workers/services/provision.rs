//! Fetches what one service needs from the cluster: its revision, its artifacts, its certificate and its peers.

use std::time::Duration;

use hearth_client::Client;
use hearth_model::service::LEVEL;
use hearth_model::{Reason, Refusal, ServiceName};
use hearth_pki::Certificate;
use hearth_proto::convert::duration_from_wire;
use hearth_proto::v1::{CertifyServiceRequest, FetchServiceRequest, FindPeersRequest};
use hearth_supervisor::Backoff;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::held::{Held, Revision};
use super::key::ServiceKey;
use super::renewal::{Reading, Renewal};
use super::unpack::{Source, Unpacked};
use super::{AssignedServices, NodeFacts, Services, Wanted};
use crate::workers::artifacts::ArtifactStatus;

/// The service is about to be taken away, or the curators are.
const PASSING: [Reason; 4] =
    [Reason::NotFound, Reason::Unavailable, Reason::TimedOut, Reason::CertificateExpired];

/// It outlasts the curators, and with an offline grant the daemon too.
pub(super) struct Provision {
    worker: Services,
    name: ServiceName,
    wanted: watch::Receiver<AssignedServices>,
    held: Option<(Held, Renewal)>,
    /// A revision whose artifacts are on their way. The one that is held runs meanwhile.
    coming: Option<Revision>,
    /// Why those do not come.
    delay: Option<String>,
    /// The id of a revision that the node has gone back from by itself.
    rejected: Option<u64>,
    /// The id of the revision that was wanted at the last refusal.
    refused: Option<u64>,
    backoff: Backoff,
    next_try: Instant,
}

/// What a piece of work has brought.
enum Progress {
    Coming(Revision),
    Delayed(Option<String>),
    Held(Box<Held>, Renewal),
}

impl Provision {
    pub fn new(
        worker: &Services,
        name: &ServiceName,
        wanted: watch::Receiver<AssignedServices>,
    ) -> Self {
        Self {
            worker: worker.clone(),
            name: name.clone(),
            wanted,
            held: None,
            coming: None,
            delay: None,
            rejected: None,
            refused: None,
            backoff: Backoff::new(Duration::from_millis(100), Duration::from_secs(10)),
            next_try: Instant::now(),
        }
    }

    pub fn held(&self) -> Option<&Held> {
        self.held.as_ref().map(|(held, _)| held)
    }

    /// Takes what the node had earlier. Its certificate is renewed as soon as there is a curator.
    pub fn restore(&mut self, mut held: Held) {
        held.unpacked = self.claim(&held.revision);
        self.held = Renewal::new(&held.certificate, Duration::ZERO, Reading::now())
            .ok()
            .map(|renewal| (held, renewal));
    }

    /// Holds `former` in place of the present revision, for as long as the cluster wants that one.
    pub fn go_back(&mut self, former: Held) {
        self.rejected = self.held().map(|held| held.revision.id);
        self.restore(former);
    }

    pub fn rejected(&self) -> Option<u64> {
        self.rejected.filter(|id| Some(*id) == self.wanted_revision())
    }

    pub fn was_refused(&self, revision_id: u64) -> bool {
        self.refused == Some(revision_id)
    }

    pub fn delay(&self) -> Option<&String> {
        self.delay.as_ref()
    }

    pub fn node(&self) -> NodeFacts {
        self.wanted.borrow().node.clone()
    }

    pub fn has_offline_grant(&self) -> bool {
        self.wanted.borrow().has_offline_grant
    }

    /// Whether a curator is there, and has something newer.
    pub fn can_catch_up(&self) -> bool {
        let is_due = self.current().is_none_or(|(_, renewal)| renewal.is_past_half_life());
        is_due && self.wanted().is_some() && self.worker.inbox.is_connected()
    }

    pub fn wanted_revision(&self) -> Option<u64> {
        self.wanted().map(|wanted| wanted.revision_id)
    }

    /// Whether it holds the revision that the cluster wants, or has given that up.
    pub fn is_current(&self) -> bool {
        self.current().is_some()
    }

    fn wanted(&self) -> Option<Wanted> {
        self.wanted.borrow().services.get(&self.name).copied()
    }

    fn is_wanted(&self, revision: &Revision) -> bool {
        self.wanted().is_some_and(|wanted| {
            (wanted.revision_id, wanted.variant) == (revision.id, revision.variant)
        })
    }

    fn current(&self) -> Option<&(Held, Renewal)> {
        self.held
            .as_ref()
            .filter(|(held, _)| self.is_wanted(&held.revision) || self.rejected().is_some())
    }

    /// Resolves when something is new, or the cluster has refused. Dropping it loses nothing.
    pub async fn news(&mut self) -> Result<(), Refusal> {
        self.rejected = self.rejected();
        if !self.coming.as_ref().is_some_and(|coming| self.is_wanted(coming)) {
            (self.coming, self.delay) = (None, None);
        }
        let (wanted, mut facts) = (self.wanted(), self.wanted.clone());
        let progress = tokio::select! {
            progress = self.advance(wanted), if wanted.is_some() => progress,
            Ok(()) = facts.changed() => {
                self.wanted = facts;
                return Ok(());
            }
            else => std::future::pending().await,
        };
        let outcome = match progress {
            Ok(Progress::Coming(revision)) if self.is_wanted(&revision) => {
                self.coming = Some(revision);
                return Ok(());
            }
            Ok(Progress::Delayed(why)) => {
                self.delay = why;
                return Ok(());
            }
            Ok(Progress::Held(held, renewal)) => {
                // A stale assignment may name other peers for a long time.
                if wanted.is_some_and(|wanted| wanted.peers_version == held.peers.version) {
                    self.backoff.reset();
                }
                (self.held, self.coming, self.delay) = (Some((*held, renewal)), None, None);
                Ok(())
            }
            Err(refusal) if !PASSING.contains(&refusal.reason) => {
                self.refused = self.wanted_revision();
                Err(refusal)
            }
            // This curator's assignment may lag behind what it has just answered.
            Ok(Progress::Coming(_)) | Err(_) => Ok(()),
        };
        self.next_try = Instant::now() + self.backoff.next_delay();
        outcome
    }

    /// Does the next piece of work, when that is due.
    async fn advance(&self, wanted: Option<Wanted>) -> Result<Progress, Refusal> {
        let peers_version = wanted.map_or(0, |wanted| wanted.peers_version);
        if let Some((held, renewal)) = self.current() {
            let has_old_peers = held.peers.version != peers_version && self.rejected().is_none();
            if !has_old_peers {
                renewal.due().await;
            }
            let (client, mut held) = (self.client().await, held.clone());
            if has_old_peers {
                held.peers = self.find_peers(&client, &held.revision).await?;
                return Ok(Progress::Held(held.into(), renewal.clone()));
            }
            let (certificate, mut offered) = self.certify(&client, &held.key).await?;
            if let Some(renewal) = renewal.in_place_of(&offered) {
                return Ok(Progress::Held(held.into(), renewal));
            }
            offered.follow(renewal);
            return Ok(Progress::Held(Held { certificate, ..held }.into(), offered));
        }
        let Some(revision) = self.coming.clone() else {
            return self.fetch().await.map(Progress::Coming);
        };
        let unpacked = self.claim(&revision);
        for (source, dir) in [&revision.artifact, &revision.image].into_iter().zip(&unpacked) {
            if let Some((source, _)) =
                source.as_ref().zip(dir.as_ref()).filter(|(_, dir)| !dir.exists())
                && let Some(delay) = self.unpack(source).await?
            {
                return Ok(delay);
            }
        }
        let client = self.client().await;
        let key =
            ServiceKey::of_type(revision.service.key_type, self.held().map(|held| &held.key))?;
        let ((certificate, renewal), peers) =
            (self.certify(&client, &key).await?, self.find_peers(&client, &revision).await?);
        Ok(Progress::Held(Held { revision, key, certificate, peers, unpacked }.into(), renewal))
    }

    async fn client(&self) -> Client {
        sleep_until(self.next_try).await;
        self.worker.inbox.clone().wait().await.0.client
    }

    async fn fetch(&self) -> Result<Revision, Refusal> {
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

    fn claim(&self, revision: &Revision) -> [Option<Unpacked>; 2] {
        [&revision.artifact, &revision.image]
            .map(|source| Some(self.worker.unpacker.claim(source.as_ref()?)))
    }

    /// Waits for an artifact, and unpacks it. It returns early, with that news, if the reason for waiting changes.
    async fn unpack(&self, source: &Source) -> Result<Option<Progress>, Refusal> {
        let mut statuses = self.worker.artifacts.subscribe();
        loop {
            let status = statuses.borrow_and_update().get(&source.digest).cloned();
            let delay = match status {
                Some(ArtifactStatus::Ready(file)) => {
                    sleep_until(self.next_try).await;
                    let reserve = self.wanted.borrow().reserve;
                    let unpacked = self.worker.unpacker.unpack(source, file, reserve).await;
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
            if delay != self.delay {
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

    async fn find_peers(
        &self,
        client: &Client,
        revision: &Revision,
    ) -> Result<super::held::Peers, Refusal> {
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
