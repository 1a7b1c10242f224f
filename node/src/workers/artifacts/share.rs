//! Serves artifacts to other nodes, whole or as far as they have come. A caller gets only what it is assigned.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use hearth_artifact::{Part, Store, blocking};
use hearth_client::DEFAULT_CLOCK_LEEWAY;
use hearth_model::{NodeId, Reason, Refusal};
use hearth_pki::{Certificate, PublicKey, Subject};
use hearth_proto::to_status;
use hearth_proto::v1::neighbour_service_server::{NeighbourService, NeighbourServiceServer};
use hearth_proto::v1::{CheckReaderRequest, ReadSharedRequest, ReadSharedResponse};
use hearth_supervisor::Latest;
use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};
use tower::ServiceExt;

use super::{ArtifactStatus, ArtifactStatuses, Artifacts, AssignedArtifacts};
use crate::net::listener::{Caller, NodeService};
use crate::session::Inbox;
use crate::state::{Storage, locked};

/// How long a curator's "yes" is used for. It is the longest that a revoked node can go on reading.
const PERMISSION_LIFETIME: Duration = Duration::from_secs(2);
/// How long a call waits for chunks that are on their way.
const WAIT: Duration = Duration::from_secs(2);

/// There while the worker runs.
#[derive(Clone)]
pub(crate) struct Sharing {
    inbox: Inbox<AssignedArtifacts>,
    store: Store,
    storage: Storage,
    statuses: ArtifactStatuses,
    permissions: Arc<Mutex<Permissions>>,
}

/// When a curator last allowed a node's key to read a digest.
type Permissions = HashMap<(PublicKey, String), Instant>;

struct Service {
    sharing: Option<Sharing>,
    caller: Caller,
}

pub(crate) fn service(sharing: Latest<Sharing>) -> NodeService {
    let answer = move |caller, request| {
        NeighbourServiceServer::new(Service { sharing: sharing.get(), caller })
            .oneshot(request)
            .boxed()
    };
    NodeService { prefix: "/hearth.v1.NeighbourService/", answer: Arc::new(answer) }
}

#[tonic::async_trait]
impl NeighbourService for Service {
    async fn read_shared(
        &self,
        request: Request<ReadSharedRequest>,
    ) -> Result<Response<ReadSharedResponse>, Status> {
        let not_running =
            || to_status(Refusal::new(Reason::Unavailable, "the node is not running"));
        let sharing = self.sharing.as_ref().ok_or_else(not_running)?;
        let data = sharing.read(&self.caller, request.into_inner()).await.map_err(to_status)?;
        Ok(Response::new(ReadSharedResponse { data }))
    }
}

impl Sharing {
    pub(super) fn new(worker: &Artifacts) -> Self {
        let Artifacts { inbox, store, storage, statuses, .. } = worker.clone();
        Self { inbox, store, storage, statuses, permissions: Arc::default() }
    }

    async fn read(&self, caller: &Caller, asked: ReadSharedRequest) -> Result<Vec<u8>, Refusal> {
        let (read, (id, key)) = (asked.read.unwrap_or_default(), self.identify(caller)?);
        self.authorize(id, key, &read.digest).await?;
        let digest = read.digest.parse()?;
        if read.suspect {
            self.store.suspect(&digest);
        }
        let part = if read.manifest { Part::Manifest } else { Part::Bytes };
        let (mut arrivals, deadline) = (self.store.arrivals(), Instant::now() + WAIT);
        loop {
            let (store, range) = (self.store.clone(), Range::from(read.range.unwrap_or_default()));
            let data = blocking(move || Ok(store.read(&digest, part, range))).await?;
            if !data.is_empty() || !asked.wait || Instant::now() > deadline {
                return Ok(data);
            }
            if matches!(self.statuses.borrow().get(&digest), Some(ArtifactStatus::Failing(_))) {
                return Err(Refusal::new(
                    Reason::Unavailable,
                    "it cannot fetch the artifact itself",
                ));
            }
            if timeout_at(deadline, arrivals.changed()).await.is_err() {
                return Ok(data);
            }
        }
    }

    fn identify(&self, caller: &Caller) -> Result<(NodeId, PublicKey), Refusal> {
        let cas = self.storage.configuration().identity.ca_bundle;
        let certificate =
            caller.certificate.as_deref().and_then(|der| Certificate::try_from(der).ok());
        let claims = certificate.and_then(|certificate| cas.verify_client(&certificate));
        let current =
            claims.filter(|claims| claims.validity.covers(Timestamp::now(), DEFAULT_CLOCK_LEEWAY));
        match current.map(|claims| (claims.subject, claims.key)) {
            Some((Subject::Node(id), key)) => Ok((id, key)),
            _ => Err(Refusal::new(
                Reason::NotAllowed,
                "artifact.fetch needs a node's current certificate",
            )),
        }
    }

    async fn authorize(&self, id: NodeId, key: PublicKey, digest: &str) -> Result<(), Refusal> {
        let (entry, asked) = ((key, digest.to_owned()), Instant::now());
        let is_fresh = |time: &Instant| time.elapsed() < PERMISSION_LIFETIME;
        if locked(&self.permissions).get(&entry).is_some_and(is_fresh) {
            return Ok(());
        }
        let no_curator =
            || Refusal::new(Reason::Unavailable, "it has no curator to ask about the caller");
        let (connection, _) = self.inbox.clone().current().ok_or_else(no_curator)?;
        let request = CheckReaderRequest {
            digest: digest.into(),
            node_id: id.to_string(),
            node_key: key.as_bytes().into(),
        };
        let check = connection.client.call("CheckReader", |curator| {
            let request = request.clone();
            async move { curator.artifacts().check_reader(request).await }
        });
        if !check.await?.allowed {
            return Err(Refusal::new(
                Reason::NotAllowed,
                "the caller is not assigned this artifact",
            ));
        }
        let mut permissions = locked(&self.permissions);
        permissions.retain(|_, time| is_fresh(time));
        permissions.insert(entry, asked);
        Ok(())
    }
}
