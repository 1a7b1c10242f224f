//! Opening with no curator, under an offline grant: asking the site's other nodes, and answering them.
//!
//! A node gives a key only while its own calls to the curators get no answer. So whenever there is a curator, that
//! decides. Both ends prove their join keys, which they have only if their own configurations are unsealed.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use hearth_model::{Reason, Refusal, format_duration, one_line};
use hearth_pki::tls::Credential;
use hearth_pki::{Certificate, ClusterUnlockKey, PrivateKey};
use hearth_proto::v1::site_service_client::SiteServiceClient;
use hearth_proto::v1::site_service_server::{SiteService, SiteServiceServer};
use hearth_proto::v1::{AskNeighbourRequest, AskNeighbourResponse};
use hearth_proto::{to_refusal, to_status};
use hearth_supervisor::Backoff;
use jiff::Timestamp;
use tonic::{Request, Response, Status};
use tower::ServiceExt;

use crate::net::Peers;
use crate::net::listener::{Caller, NodeService};
use crate::state::{KnownCluster, Neighbour, Offline, OfflineFile};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub(crate) struct Site {
    pub offline: Offline,
    pub cluster: KnownCluster,
    pub peers: Arc<Peers>,
}

struct Service(Site, Caller);

/// The node's unlock key, if it has a grant. The error says why it stays shut.
///
/// `is_charged` lasts for a run of the daemon, so that storage that will not open does not use the time up.
pub(super) async fn unlock_key(
    offline: &Offline,
    configuration: &crate::state::Configuration,
    is_charged: &mut bool,
) -> Option<Result<ClusterUnlockKey, String>> {
    let join_key = &configuration.join_key;
    let OfflineFile { grant, position: (epoch, revision), .. } = offline.get();
    let (grant, request) = (grant?, AskNeighbourRequest { epoch, revision, needs_no_key: false });
    if grant.has_run_out(Timestamp::now()) {
        let why =
            format!("its time with no curator, {}, has run out", format_duration(grant.limit));
        return Some(Err(stay_shut(offline, why, false).await));
    }
    let answers =
        join_all(grant.neighbours.iter().map(|neighbour| ask(neighbour, join_key, request))).await;
    let answers: Vec<_> =
        grant.neighbours.iter().map(|neighbour| &neighbour.name).zip(answers).collect();
    if let Some((name, _)) =
        answers.iter().find(|(_, answer)| answer.as_ref().is_ok_and(|answer| answer.withdrawn))
    {
        return Some(Err(withdraw(offline, name).await));
    }
    let given = answers.iter().find_map(|(name, answer)| {
        let key = ClusterUnlockKey(answer.as_ref().ok()?.unlock_key.as_slice().try_into().ok()?);
        configuration.disk_key(&key)?;
        Some((key, format!("with the key that {name} has given")))
    });
    let Some((key, how)) = grant.own_key.map(|key| (key, "alone".into())).or(given) else {
        let reason = |(name, answer): &(_, Result<AskNeighbourResponse, Refusal>)| {
            format!(
                "{name}: {}",
                one_line(
                    answer
                        .as_ref()
                        .map_or_else(|refusal| &refusal.message, |answer| &answer.reason)
                )
            )
        };
        let reasons: Vec<_> = answers.iter().map(reason).collect();
        return Some(Err(format!(
            "it waits for a neighbour to give its key ({})",
            reasons.join("; ")
        )));
    };
    if *is_charged {
        return Some(Ok(key));
    }
    // The first interval is paid for in advance, or boots that are cut short would cost nothing.
    let detail = format!("opened {how}");
    let charge = offline.change(move |file| {
        file.grant.iter_mut().for_each(|grant| grant.spend(grant.interval(), Timestamp::now()));
        file.note("opened", detail);
    });
    let charged =
        charge.await.map_err(|error| format!("it cannot count its time with no curator: {error}"));
    *is_charged = charged.is_ok();
    Some(
        charged
            .inspect(|()| tracing::warn!("no curator answers, so this node opens {how}"))
            .map(|()| key),
    )
}

/// For a node that has opened with no curator. A neighbour that knows better may have been slower to boot, so each is
/// asked until it has answered. Resolves if one says that the grant is withdrawn.
pub(super) async fn withdrawal(offline: &Offline, peers: &Peers, join_key: &PrivateKey) -> Refusal {
    let OfflineFile { grant, position: (epoch, revision), .. } = offline.get();
    let request = AskNeighbourRequest { epoch, revision, needs_no_key: true };
    let (mut silent, mut backoff) = (
        grant.map_or(Vec::new(), |grant| grant.neighbours),
        Backoff::new(Duration::from_millis(500), Duration::from_secs(15)),
    );
    while !silent.is_empty() && peers.has_no_curator() {
        for neighbour in std::mem::take(&mut silent) {
            match ask(&neighbour, join_key, request).await {
                Ok(answer) if answer.withdrawn && peers.has_no_curator() => {
                    return Refusal::new(
                        Reason::NotAllowed,
                        withdraw(offline, &neighbour.name).await,
                    );
                }
                Ok(_) => {}
                Err(_) => silent.push(neighbour),
            }
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
    std::future::pending().await
}

async fn withdraw(offline: &Offline, witness: &str) -> String {
    stay_shut(
        offline,
        format!("{witness} has heard that this node may no longer open with no curator"),
        true,
    )
    .await
}

async fn stay_shut(offline: &Offline, why: String, is_withdrawn: bool) -> String {
    let detail = why.clone();
    let written = offline.take_back(move |file| {
        file.grant.iter_mut().for_each(|grant| grant.spend(Duration::ZERO, Timestamp::now()));
        file.grant.take_if(|_| is_withdrawn);
        file.note("stayed-shut", detail);
    });
    written.await;
    why
}

async fn ask(
    neighbour: &Neighbour,
    join_key: &PrivateKey,
    request: AskNeighbourRequest,
) -> Result<AskNeighbourResponse, Refusal> {
    let call = async {
        let credential = Credential::self_signed(join_key)?;
        let (binding, channel) = hearth_client::dial_as(&neighbour.address, &credential).await?;
        let answer = SiteServiceClient::new(channel)
            .ask_neighbour(request)
            .await
            .map_err(to_refusal)?
            .into_inner();
        let is_proved = binding.verify_server_key(&neighbour.join_key, &answer.proof);
        is_proved
            .then_some(answer)
            .ok_or_else(|| Refusal::new(Reason::Untrusted, "another machine has its address"))
    };
    tokio::time::timeout(ANSWER_TIMEOUT, call)
        .await
        .map_err(|_| Refusal::new(Reason::TimedOut, "it does not answer"))?
}

impl Site {
    pub fn service(self) -> NodeService {
        let answer = move |caller, request| {
            SiteServiceServer::new(Service(self.clone(), caller)).oneshot(request).boxed()
        };
        NodeService { prefix: "/hearth.v1.SiteService/", answer: Arc::new(answer) }
    }

    async fn answer(
        &self,
        caller: &Caller,
        asked: AskNeighbourRequest,
    ) -> Result<AskNeighbourResponse, Refusal> {
        let file = self.offline.get();
        let key = caller
            .certificate
            .as_deref()
            .and_then(|der| Certificate::try_from(der).ok()?.self_issued_key());
        let stranger = || {
            Refusal::new(
                Reason::NotAllowed,
                "offline.ask is only for the neighbours that this node knows",
            )
        };
        let (key, seal) = key
            .filter(|key| file.known().contains(key))
            .zip(self.cluster.seal.get())
            .ok_or_else(stranger)?;
        let proof = caller.binding.prove_server_key(&seal.configuration().join_key);
        let refuse = |reason: &str| AskNeighbourResponse {
            proof: proof.clone(),
            reason: reason.into(),
            ..Default::default()
        };
        let held = file.grant.as_ref().and_then(|grant| {
            Some((grant, grant.neighbours.iter().find(|one| one.join_key == key)?))
        });
        let Some((grant, neighbour)) = held else {
            // The caller may have been given a grant again since.
            let withdrawn = file.position > (asked.epoch, asked.revision);
            return Ok(AskNeighbourResponse {
                withdrawn,
                ..refuse("it no longer has this node's key")
            });
        };
        if asked.needs_no_key {
            return Ok(refuse(""));
        }
        if seal.sealed().provisional.is_some() {
            return Ok(refuse("its boot state has changed, and no curator has accepted that"));
        }
        if !self.peers.has_no_curator() {
            self.cluster.doubts.send_replace(());
            return Ok(refuse("it has a curator, or is still looking for one"));
        }
        let Some(unlock_key) =
            neighbour.unlock_key.as_ref().filter(|_| !grant.has_run_out(Timestamp::now()))
        else {
            return Ok(refuse("its own time with no curator has run out"));
        };
        let detail = format!("gave {} ({}) its key", neighbour.name, key.node_id());
        tracing::warn!("no curator answers, so this node {detail}");
        // A neighbour is not kept shut by this node's disk.
        if let Err(error) = self.offline.change(move |file| file.note("gave-key", detail)).await {
            tracing::warn!("{error}");
        }
        Ok(AskNeighbourResponse { unlock_key: unlock_key.0.expose().into(), ..refuse("") })
    }
}

#[tonic::async_trait]
impl SiteService for Service {
    async fn ask_neighbour(
        &self,
        request: Request<AskNeighbourRequest>,
    ) -> Result<Response<AskNeighbourResponse>, Status> {
        self.0.answer(&self.1, request.into_inner()).await.map(Response::new).map_err(to_status)
    }
}
