//! When the TPM will not unseal, the node asks for its secrets: through a curator, and on its own port.
//!
//! The secrets come in a parcel that only this TPM opens. Nothing is written here. Enrolment seals the node again
//! after the secrets have opened its storage.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use futures_util::FutureExt;
use hearth_attest::{Boot, BootChanges, Parcel, PcrValues};
use hearth_client::Client;
use hearth_model::{Phase, Reason, Refusal};
use hearth_pki::tls::Credential;
use hearth_pki::{ChannelBinding, PrivateKey};
use hearth_proto::to_status;
use hearth_proto::v1::rescue_service_server::{RescueService, RescueServiceServer};
use hearth_proto::v1::*;
use hearth_supervisor::{Backoff, Context, Latest};
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};
use tower::ServiceExt;

use crate::config::Options;
use crate::enrolment::evidence::{self, Attester};
use crate::net::listener::{Caller, NodeService};
use crate::state::{
    Directory, Disk, Envelope, EventLogs, Identity, Provisional, Seal, Sealed, SealedFile,
};
use crate::status::StatusBoard;
use crate::tpm::{Tpm, TpmError};

const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(15);

/// What a locked node knows of itself. It is from the clear header.
#[derive(Clone)]
pub(crate) struct UnsealFailure {
    pub identity: Identity,
    pub sealed_pcrs: PcrValues,
    pub tpm: Tpm,
    /// Enrolment waits on the other end.
    pub rescued: mpsc::Sender<Sealed>,
}

#[derive(Clone)]
pub(crate) struct Rescue {
    pub options: Arc<Options>,
    pub disk: Disk,
    pub status: StatusBoard,
    pub seal: Latest<Seal>,
    pub failure: Latest<UnsealFailure>,
}

impl Rescue {
    /// `RescueService`, for the node's own port.
    pub fn service(self) -> NodeService {
        let answer = move |Caller { binding, .. }, request| {
            let service = Service { rescue: self.clone(), binding };
            RescueServiceServer::new(service).oneshot(request).boxed()
        };
        NodeService { prefix: "/hearth.v1.RescueService/", answer: Arc::new(answer) }
    }
}

/// Puts what the event logs show before the error of a node whose boot state has changed.
pub(super) async fn explain(
    error: anyhow::Error,
    file: &SealedFile,
    options: &Options,
) -> anyhow::Error {
    let causes = async {
        error.downcast_ref().filter(|error| matches!(error, TpmError::PcrsChanged(_)))?;
        let logs = Some(EventLogs::read(options).await).filter(EventLogs::differ)?;
        let (sealed, now) =
            (&file.header().1?.pcrs, options.tpm.find()?.read(&file.pcrs()?).await.ok()?);
        let changes = BootChanges::between(
            Boot { pcrs: sealed, log: &logs.saved },
            Boot { pcrs: &now, log: &logs.current },
        );
        Some(changes.causes(&changes.pcrs())).filter(|causes| !causes.is_empty())
    };
    match causes.await {
        Some(causes) => {
            error.context(format!("the event log shows a change ({})", causes.join(", ")))
        }
        None => error,
    }
}

pub(crate) async fn report(rescue: Rescue, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let mut failures = rescue.failure.subscribe();
    loop {
        let failure = rescue.failure.wait().await;
        failures.mark_unchanged();
        let keep_reporting = async {
            let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(4));
            loop {
                let Err(refusal) = failure.report(&rescue).await;
                let is_silence = refusal.is_unanswered();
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
            changed = failures.changed() => changed?,
        }
    }
}

impl UnsealFailure {
    /// Holds one stream until it breaks.
    async fn report(&self, rescue: &Rescue) -> Result<Infallible, Refusal> {
        let directory = rescue.disk.with(Directory::peek).await;
        let trust = self.identity.trust();
        let mut target = directory.target(&rescue.options, trust, &[], &[]);
        target.credential = Some(Credential::self_signed(&PrivateKey::generate())?);
        target.timeout = evidence::CALL_TIMEOUT;
        let (client, lock) = (Client::new(target), self.describe(rescue).await.map_err(failed)?);
        let report = client.call("ReportLock", |curator| {
            let lock = Some(lock.clone());
            async move {
                let evidence = Attester::locked(self.identity.node_id, &rescue.options)
                    .evidence(&curator)
                    .await?;
                curator.seals().report_lock(ReportLockRequest { lock, evidence }).await
            }
        });
        let mut messages = report.await?;
        loop {
            if let Some(parcel) = client.next(&mut messages).await?.parcel
                && let Err(error) = self.open(rescue, parcel.into()).await
            {
                tracing::warn!("cannot use what `ctl node unlock` has sent: {error:#}");
            }
        }
    }

    async fn describe(&self, rescue: &Rescue) -> anyhow::Result<Lock> {
        let envelope = rescue.disk.with(|layout| layout.files.read(&layout.envelope())).await?;
        Ok(Lock {
            node_id: self.identity.node_id.to_string(),
            envelope: envelope.map(|file| file.to_vec()).unwrap_or_default(),
            attestation_key: self.tpm.attestation_key().await?,
            sealed_pcrs: self.sealed_pcrs.to_wire(),
        })
    }

    async fn open(&self, rescue: &Rescue, parcel: Parcel) -> anyhow::Result<()> {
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
        let mut sealed = Sealed::protect(configuration, &rescue.options.tpm, &pcrs).await?;
        sealed.provisional = Some(Provisional::Rescued);
        hearth_faults::point(format_args!("rescue: parcel opened"));
        tracing::warn!(
            "the owner has unlocked this node. The node seals itself again once its storage opens"
        );
        // The first parcel is enough.
        drop(self.rescued.try_send(sealed));
        Ok(())
    }
}

/// Serves one connection.
#[derive(Clone)]
struct Service {
    rescue: Rescue,
    binding: ChannelBinding,
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl RescueService for Service {
    async fn describe_lock(&self, _: Request<DescribeLockRequest>) -> Reply<DescribeLockResponse> {
        reply(
            self.failure()?
                .describe(&self.rescue)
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
        let evidence = evidence::answer(&self.failure()?.tpm, challenge, &self.binding).await;
        let evidence = evidence.map_err(|error| to_status(failed(error)))?;
        let evidence = Some(evidence::with_logs(evidence, &self.rescue.options).await);
        Ok(Response::new(ProveTpmResponse { evidence }))
    }

    async fn deliver(&self, request: Request<DeliverRequest>) -> Reply<DeliverResponse> {
        let parcel = request.into_inner().parcel.unwrap_or_default().into();
        reply(self.failure()?.open(&self.rescue, parcel).await.map(|()| DeliverResponse {}))
    }
}

impl Service {
    fn failure(&self) -> Result<UnsealFailure, Status> {
        self.rescue.failure.get().ok_or_else(|| {
            to_status(match (self.rescue.seal.get(), self.rescue.status.current().phase) {
                (_, Phase::Locked) => Refusal::new(
                    Reason::Conflict,
                    "it is locked for a reason that unlocking does not fix; run `hearthd status` on the node",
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
