//! A node that its TPM will not unseal asks for its secrets back: through a curator, and on its own port.
//!
//! They come as a parcel that only this TPM opens. Nothing is written here; enrolment seals the node again
//! once the secrets have opened its storage.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use hearth_attest::{Parcel, PcrValues};
use hearth_client::{Client, Target};
use hearth_model::{Phase, Reason, Refusal};
use hearth_pki::tls::{Credential, Trust};
use hearth_pki::{ChannelBinding, PrivateKey};
use hearth_proto::to_status;
use hearth_proto::v1::rescue_service_server::RescueService;
use hearth_proto::v1::*;
use hearth_supervisor::{Backoff, Context};
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};

use crate::Daemon;
use crate::disk::{Directory, Envelope, Identity, Provisional, Sealed};
use crate::evidence::{self, Witness};
use crate::tpm::Tpm;

pub(crate) const PATH: &str = "/hearth.v1.RescueService/";
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(15);

/// What a locked node knows of itself. It is from the clear header.
#[derive(Clone)]
pub(crate) struct Plight {
    pub identity: Identity,
    pub sealed_pcrs: PcrValues,
    pub tpm: Tpm,
    /// Enrolment waits on the other end.
    pub rescued: mpsc::Sender<Sealed>,
}

/// Reads `plight`.
pub(crate) async fn report(daemon: Daemon, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let mut plights = daemon.plight.subscribe();
    loop {
        let plight = daemon.plight.wait().await;
        plights.mark_unchanged();
        let keep_reporting = async {
            let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(4));
            loop {
                let Err(refusal) = plight.report(&daemon).await;
                let is_silence = matches!(refusal.reason, Reason::Unavailable | Reason::TimedOut);
                if is_silence {
                    tracing::debug!("cannot tell the cluster that this node is locked: {refusal}");
                } else {
                    tracing::warn!("cannot tell the cluster that this node is locked: {refusal}");
                }
                tokio::time::sleep(if is_silence {
                    backoff.next_delay()
                } else {
                    PAUSE_AFTER_REFUSAL
                })
                .await;
            }
        };
        tokio::select! {
            () = keep_reporting => {}
            changed = plights.changed() => changed?,
        }
    }
}

impl Plight {
    /// Holds one stream until it breaks.
    async fn report(&self, daemon: &Daemon) -> Result<Infallible, Refusal> {
        let directory = daemon.disk.with(Directory::peek).await;
        let endpoints = directory.endpoints(&daemon.options.endpoints, &[]);
        let mut target = Target::new(endpoints, Trust::Bundle(self.identity.ca_bundle.clone()));
        target.credential = Some(Credential::self_signed(&PrivateKey::generate())?);
        (target.epoch, target.clock_leeway, target.timeout) =
            (directory.epoch, daemon.options.clock_leeway, evidence::CALL_TIMEOUT);
        target.roster = directory.roster;
        let (client, lock) = (Client::new(target), self.describe(daemon).await.map_err(failed)?);
        let report = client.call("ReportLock", |curator| {
            let lock = Some(lock.clone());
            async move {
                let evidence =
                    Witness::locked(self.identity.node_id, &self.tpm).testify(&curator).await?;
                curator.seals().report_lock(ReportLockRequest { lock, evidence }).await
            }
        });
        let mut messages = report.await?;
        loop {
            if let Some(parcel) = client.next(&mut messages).await?.parcel
                && let Err(error) = self.open(daemon, parcel.into()).await
            {
                tracing::warn!("cannot use what `ctl node unlock` has sent: {error:#}");
            }
        }
    }

    async fn describe(&self, daemon: &Daemon) -> anyhow::Result<Lock> {
        let envelope = daemon.disk.with(|layout| hearth_files::read(&layout.envelope())).await?;
        Ok(Lock {
            node_id: self.identity.node_id.to_string(),
            envelope: envelope.map(|file| file.to_vec()).unwrap_or_default(),
            attestation_key: self.tpm.attestation_key().await?,
            sealed_pcrs: self.sealed_pcrs.to_wire(),
        })
    }

    async fn open(&self, daemon: &Daemon, parcel: Parcel) -> anyhow::Result<()> {
        let json =
            parcel.unwrap_with(&self.tpm.activate(parcel.credential.clone(), None).await?)?;
        // Serde's message may quote a key.
        let Envelope { configuration, pcrs, .. } =
            serde_json::from_slice(&json).ok().context("the parcel holds no envelope")?;
        // Anyone can make a parcel for this TPM, but only the envelope has the key that the id comes from.
        ensure!(
            configuration.join_key.public().node_id() == self.identity.node_id,
            "the parcel holds another node's secrets"
        );
        let pcrs = pcrs.map_or_else(
            || self.sealed_pcrs.indices().map(u32::from).collect::<Vec<_>>().try_into(),
            Ok,
        )?;
        let mut sealed = Sealed::protect(configuration, &daemon.options.tpm, &pcrs).await?;
        sealed.provisional = Some(Provisional::Rescued);
        hearth_faults::point(format_args!("rescue: parcel opened"));
        tracing::warn!(
            "the owner has unlocked this node, which seals itself again once its storage opens"
        );
        // The first parcel is enough.
        drop(self.rescued.try_send(sealed));
        Ok(())
    }
}

/// Serves one connection.
#[derive(Clone)]
pub(crate) struct Service(pub Daemon, pub ChannelBinding);

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl RescueService for Service {
    async fn describe_lock(&self, _: Request<DescribeLockRequest>) -> Reply<DescribeLockResponse> {
        reply(
            self.plight()?
                .describe(&self.0)
                .await
                .map(|lock| DescribeLockResponse { lock: Some(lock) }),
        )
    }

    async fn prove_tpm(&self, request: Request<ProveTpmRequest>) -> Reply<ProveTpmResponse> {
        // Anyone may ask, so no one gets to have a slow key made.
        let challenge = Challenge {
            endorsement_key: Vec::new(),
            ..request.into_inner().challenge.unwrap_or_default()
        };
        let evidence = evidence::answer(&self.plight()?.tpm, challenge, &self.1).await;
        reply(evidence.map(|evidence| ProveTpmResponse { evidence: Some(evidence) }))
    }

    async fn deliver(&self, request: Request<DeliverRequest>) -> Reply<DeliverResponse> {
        let parcel = request.into_inner().parcel.unwrap_or_default().into();
        reply(self.plight()?.open(&self.0, parcel).await.map(|()| DeliverResponse {}))
    }
}

impl Service {
    fn plight(&self) -> Result<Plight, Status> {
        self.0.plight.get().ok_or_else(|| {
            to_status(match (self.0.seal.get(), self.0.status.current().phase) {
                (_, Phase::Locked) => Refusal::new(
                    Reason::Conflict,
                    "it is locked for a reason that this does not mend; see `hearthd status` there",
                ),
                (None, Phase::Starting) => {
                    Refusal::new(Reason::Unavailable, "it is still starting")
                }
                _ => Refusal::new(Reason::NotFound, "it is not locked"),
            })
        })
    }
}

fn reply<T>(outcome: anyhow::Result<T>) -> Reply<T> {
    outcome.map(Response::new).map_err(|error| to_status(failed(error)))
}

fn failed(error: anyhow::Error) -> Refusal {
    Refusal::new(Reason::Failed, format!("{error:#}"))
}
