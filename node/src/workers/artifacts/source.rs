//! A machine that an artifact is read from. Each has a connection of its own, so that no ping, report or renewal
//! waits behind a transfer.

use std::ops::Range;
use std::time::Duration;

use hearth_artifact::Part;
use hearth_client::{Client, Target, dial_neighbour};
use hearth_model::artifact::Digest;
use hearth_model::{Address, Reason, Refusal};
use hearth_proto::to_refusal;
use hearth_proto::v1::neighbour_service_client::NeighbourServiceClient;
use hearth_proto::v1::{ArtifactRead, ArtifactSource, ReadArtifactRequest, ReadSharedRequest};
use tonic::Response;
use tonic::transport::Channel;

/// A member may be far away, and its link shared with many nodes.
const MEMBER_TIMEOUT: Duration = Duration::from_secs(30);
const NEIGHBOUR_TIMEOUT: Duration = Duration::from_secs(8);

pub(super) enum Source {
    Member(Box<hearth_client::Connection>),
    Neighbour { address: Address, client: Box<NeighbourServiceClient<Channel>>, is_upstream: bool },
}

impl Source {
    /// The first curator that answers and is not in `tried`, where it is then added. `None` if all are there.
    pub async fn member(
        mut target: Target,
        curators: &[Address],
        tried: &mut Vec<Address>,
    ) -> Option<Result<Self, Refusal>> {
        // The session's list is as old as its connection.
        target.endpoints.extend_from_slice(curators);
        target.endpoints.retain(|address| !tried.contains(address));
        target.endpoints.first()?;
        let client = Client::new(target);
        let connection =
            client.call("ReadArtifact", async |connection| Ok(Response::new(connection))).await;
        tried.extend(connection.iter().map(|connection| connection.address.clone()));
        Some(connection.map(|connection| Self::Member(Box::new(connection))))
    }

    /// `target` has the node's certificate.
    pub async fn neighbour(source: &ArtifactSource, target: &Target) -> Result<Self, Refusal> {
        let address: Address = source.address.parse()?;
        let client = Box::new(dial_neighbour(&address, target.credential.as_ref()).await?);
        Ok(Self::Neighbour { address, client, is_upstream: source.is_upstream })
    }

    pub fn address(&self) -> &Address {
        match self {
            Self::Member(connection) => &connection.address,
            Self::Neighbour { address, .. } => address,
        }
    }

    pub fn is_member(&self) -> bool {
        matches!(self, Self::Member(_))
    }

    pub fn is_upstream(&self) -> bool {
        matches!(self, Self::Neighbour { is_upstream: true, .. })
    }

    /// In bytes a second. Nothing can take a member's place, and an upstream neighbour is as slow as the uplink.
    pub fn least_rate(&self) -> Option<u32> {
        (!self.is_member()).then_some(if self.is_upstream() { 4 << 10 } else { 64 << 10 })
    }

    /// As much of the range's start as the source has. Nothing about it is verified.
    pub async fn read(
        &self,
        digest: &Digest,
        part: Part,
        range: Range<u64>,
    ) -> Result<Vec<u8>, Refusal> {
        let (digest, manifest) = (digest.to_string(), part == Part::Manifest);
        self.call(ArtifactRead { digest, manifest, range: Some(range.into()), suspect: false })
            .await
    }

    /// Tells the source that its copy is wrong. An honest one then repairs it.
    pub async fn complain(&self, digest: &Digest) {
        let read = ArtifactRead { digest: digest.to_string(), suspect: true, ..Default::default() };
        // The source is given up in any case.
        let _ = self.call(read).await;
    }

    async fn call(&self, read: ArtifactRead) -> Result<Vec<u8>, Refusal> {
        let (wait, read) = (self.is_upstream() && !read.suspect, Some(read));
        let call = async {
            Ok(match self {
                Self::Member(connection) => {
                    connection
                        .artifacts()
                        .read_artifact(ReadArtifactRequest { read })
                        .await?
                        .into_inner()
                        .data
                }
                Self::Neighbour { client, .. } => {
                    client
                        .clone()
                        .read_shared(ReadSharedRequest { read, wait })
                        .await?
                        .into_inner()
                        .data
                }
            })
        };
        let timeout = if self.is_member() { MEMBER_TIMEOUT } else { NEIGHBOUR_TIMEOUT };
        let answer = tokio::time::timeout(timeout, call).await;
        answer
            .map_err(|_| Refusal::new(Reason::TimedOut, "it does not answer"))?
            .map_err(to_refusal)
    }
}
