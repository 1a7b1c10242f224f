//! Fetches what a service needs from the cluster, and turns it into the input for the service's shim.

use std::time::Duration;

use anyhow::ensure;
use hearth_model::service::{Fact, Secret, Service, expand, expanded_len};
use hearth_model::{Reason, Refusal, ServiceName};
use hearth_pki::PrivateKey;
use hearth_proto::v1::{CertifyServiceRequest, FetchServiceRequest};
use hearth_supervisor::Backoff;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::renewal::{Reading, Renewal};
use super::shim::{Files, Plan};
use super::{AssignedServices, Services};
use crate::enrolment::HeldCertificate;

/// The service is about to be taken away, or the curators are.
const PASSING: [Reason; 4] =
    [Reason::NotFound, Reason::Unavailable, Reason::TimedOut, Reason::CertificateExpired];

/// For a service's texts with the node's facts in them. Each file is twice in the run directory while it is replaced.
const MAX_EXPANDED_BYTES: usize = 8 << 20;

/// It is all in memory, and so outlasts the curators and not the daemon.
pub(super) struct Provision {
    worker: Services,
    name: ServiceName,
    wanted: watch::Receiver<AssignedServices>,
    /// The same for every certificate, so that a renewal replaces one file.
    key: PrivateKey,
    held: Option<Held>,
    backoff: Backoff,
    next_try: Instant,
}

#[derive(Clone)]
pub(super) struct Held {
    pub revision_id: u64,
    pub service: Service,
    pub certificate: HeldCertificate,
    renewal: Renewal,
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
            key: PrivateKey::generate(),
            held: None,
            backoff: Backoff::new(Duration::from_millis(100), Duration::from_secs(10)),
            next_try: Instant::now(),
        }
    }

    pub fn held(&self) -> Option<&Held> {
        self.held.as_ref()
    }

    /// Whether a curator is there, and has something newer.
    pub fn can_catch_up(&self) -> bool {
        let is_due = self.current().is_none_or(|held| held.certificate.renew_at <= Instant::now());
        is_due && self.wanted_revision().is_some() && self.worker.inbox.is_connected()
    }

    pub fn wanted_revision(&self) -> Option<u64> {
        self.wanted.borrow().revisions.get(&self.name).copied()
    }

    fn current(&self) -> Option<&Held> {
        self.held.as_ref().filter(|held| Some(held.revision_id) == self.wanted_revision())
    }

    /// Resolves when a revision, a certificate or the node's facts are new, or the cluster has refused.
    /// Dropping it loses nothing.
    pub async fn news(&mut self) -> Result<(), Refusal> {
        let (wanted, current) = (self.wanted_revision(), self.current());
        let mut facts = self.wanted.clone();
        let refresh = async {
            if let Some(held) = current {
                held.renewal.due().await;
            }
            sleep_until(self.next_try).await;
            self.fetch(current).await
        };
        let fetched = tokio::select! {
            fetched = refresh, if wanted.is_some() => fetched,
            Ok(()) = facts.changed() => {
                self.wanted = facts;
                return Ok(());
            }
            else => std::future::pending().await,
        };
        // Even after a success: this curator's assignment may lag behind what it has just answered.
        self.next_try = Instant::now() + self.backoff.next_delay();
        match fetched {
            Ok(held) => {
                // A stale assignment may name another revision for a long time.
                if Some(held.revision_id) == wanted {
                    self.backoff.reset();
                }
                self.held = Some(held);
                Ok(())
            }
            Err(refusal) if PASSING.contains(&refusal.reason) => Ok(()),
            Err(refusal) => Err(refusal),
        }
    }

    async fn fetch(&self, current: Option<&Held>) -> Result<Held, Refusal> {
        let client = self.worker.inbox.clone().wait().await.0.client;
        let name = self.name.to_string();
        let (revision_id, service) = match current {
            Some(held) => (held.revision_id, held.service.clone()),
            None => {
                let request = FetchServiceRequest { name: name.clone() };
                let fetch = client.call("FetchService", async |curator| {
                    curator.services().fetch_service(request.clone()).await
                });
                let fetched = fetch.await?;
                (fetched.revision_id, fetched.spec.unwrap_or_default().try_into()?)
            }
        };
        let request =
            CertifyServiceRequest { name, public_key: self.key.public().as_bytes().into() };
        let certify = client.call("CertifyService", async |curator| {
            curator.services().certify_service(request.clone()).await
        });
        let certificate = HeldCertificate::receive(certify.await?.certificate, &self.key)?;
        let mut renewal = Renewal::new(&certificate, Reading::now())?;
        if let Some(held) = current {
            if let Some(renewal) = held.renewal.in_place_of(&renewal) {
                return Ok(Held { renewal, ..held.clone() });
            }
            renewal.follow(&held.renewal);
        }
        Ok(Held { revision_id, service, certificate, renewal })
    }

    pub fn render(
        &self,
        Held { service, certificate, .. }: &Held,
    ) -> anyhow::Result<(Plan, Files)> {
        let (node, identity) =
            (self.wanted.borrow().clone(), self.worker.storage.configuration().identity);
        let layout = self.worker.storage.disk().layout().resolved();
        let (data_dir, run_dir) = (layout.service_data(&self.name), layout.service_run(&self.name));
        let fact = |fact| match fact {
            Fact::Service => self.name.to_string(),
            Fact::Domain => identity.domain.to_string(),
            Fact::NodeId => identity.node_id.to_string(),
            Fact::NodeName => node.name.clone(),
            Fact::NodeAddress => node.address.host().to_string(),
            Fact::NodeLabels => node.labels.to_string(),
            Fact::PodCidrs => node.pod_cidrs.join(","),
            Fact::DataDir => data_dir.display().to_string(),
            Fact::RunDir => run_dir.display().to_string(),
            _ => String::new(),
        };
        let texts = service
            .command
            .iter()
            .chain(service.environment.values())
            .chain(service.files.values());
        let lengths: Vec<_> = Fact::ALL.iter().map(|one| (*one, fact(*one).len())).collect();
        let length =
            |fact| lengths.iter().find(|(one, _)| *one == fact).map_or(0, |(_, length)| *length);
        ensure!(
            texts.map(|text| expanded_len(text, length)).sum::<usize>() <= MAX_EXPANDED_BYTES,
            "with this node's values in place of each $(HEARTH_…), the command, variables and files have over {} MiB",
            MAX_EXPANDED_BYTES >> 20
        );
        let facts = json!({
            "version": 1,
            "id": identity.node_id,
            "name": node.name,
            "address": node.address.host(),
            "roles": node.roles,
            "labels": node.labels,
            "pod_cidrs": node.pod_cidrs,
            "cluster_id": identity.cluster_id,
            "domain": identity.domain,
        });
        let own = [
            ("ca.pem".into(), identity.ca_bundle.to_pem()),
            ("cert.pem".into(), certificate.certificate.to_pem()),
            ("key.pem".into(), self.key.to_pem().to_string()),
            ("node.json".into(), format!("{facts:#}\n")),
        ];
        let files = service.files.iter().map(|(name, text)| (name.to_string(), expand(text, fact)));
        let files = files.chain(own).map(|(name, text)| (name, Secret::from(text.into_bytes())));
        let secrets = service
            .secrets
            .iter()
            .map(|(name, secret)| (format!("secrets/{name}"), secret.clone()));
        let files = files.chain(secrets).collect();
        let environment = service.environment.iter();
        let plan = Plan {
            command: service.command.iter().map(|word| expand(word, fact)).collect(),
            environment: environment
                .map(|(name, value)| (name.clone(), expand(value, fact)))
                .collect(),
            facts: Fact::ALL.iter().map(|one| (one.to_string(), fact(*one))).collect(),
            user: service.user.clone(),
            may_be_root: self.worker.may_be_root,
            state_dir: layout.root().into(),
            reload_signal: service.reload_signal,
            healthy_after: service.healthy_after,
            stop_timeout: service.stop_timeout,
            data_dir,
            run_dir,
        };
        Ok((plan, files))
    }
}
