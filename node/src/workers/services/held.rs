//! All that a node has of one service, and the copy of it that lets the service start with no curator.

use std::collections::BTreeMap;

use hearth_model::ServiceName;
use hearth_model::service::Service;
use hearth_pki::Certificate;
use hearth_proto::v1::{FindPeersResponse, ServicePeer};
use serde::{Deserialize, Serialize};

use super::NodeFacts;
use super::key::ServiceKey;
use super::unpack::{Source, Unpacked};
use crate::state::{Private, Storage};

/// Of each list of peers. The node's own site comes first, and no other is in reach while it is offline.
const PEERS_SAVED: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Held {
    pub revision: Revision,
    pub key: ServiceKey,
    pub certificate: Certificate,
    pub peers: Peers,
    /// Keeps the artifact and the image on disk.
    #[serde(skip)]
    pub unpacked: [Option<Unpacked>; 2],
}

/// A revision, as it is for this node.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Revision {
    pub id: u64,
    pub variant: u64,
    pub service: Service,
    /// Whether it is an order to restart the service, or to run the job.
    pub is_order: bool,
    pub artifact: Option<Source>,
    pub image: Option<Source>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Peers {
    pub version: u64,
    /// By the service that is used.
    pub lists: BTreeMap<ServiceName, Vec<Peer>>,
}

/// As in `peers/NAME.json`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Peer {
    id: String,
    name: String,
    pub address: String,
    labels: BTreeMap<String, String>,
}

/// A service's file in `data/offline/`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Saved {
    pub node: NodeFacts,
    pub held: Held,
}

impl Private for Saved {
    const KIND: &str = "offline-service";
}

impl From<FindPeersResponse> for Peers {
    fn from(wire: FindPeersResponse) -> Self {
        let peer = |ServicePeer { id, name, address, labels }| Peer { id, name, address, labels };
        let lists = wire.peers.into_iter().filter_map(|(name, list)| {
            Some((name.parse().ok()?, list.nodes.into_iter().map(peer).collect()))
        });
        Self { version: wire.version, lists: lists.collect() }
    }
}

impl Revision {
    /// Whether one's process will do for the other.
    pub fn runs_like(&self, other: &Self) -> bool {
        self.essence() == other.essence()
    }

    pub fn essence(&self) -> (Service, [&Option<Source>; 2]) {
        (self.service.essence(), [&self.artifact, &self.image])
    }
}

impl Saved {
    pub fn new(node: NodeFacts, held: &Held) -> Self {
        let mut held = held.clone();
        held.peers.lists.values_mut().for_each(|list| list.truncate(PEERS_SAVED));
        (held.peers.version, held.revision.is_order) = (0, false);
        Self { node, held }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let (one, two) = (&self.held, &other.held);
        (&self.node, &one.revision, &one.certificate, &one.peers)
            == (&other.node, &two.revision, &two.certificate, &two.peers)
    }

    /// A file that cannot be read keeps only its own service from starting.
    pub async fn read_all(storage: &Storage) -> BTreeMap<ServiceName, Self> {
        let mut all = BTreeMap::new();
        let files =
            storage.disk().with(|layout| layout.files.list(&layout.offline_services())).await;
        for name in files
            .iter()
            .flatten()
            .filter_map(|path| path.file_name()?.to_str()?.parse::<ServiceName>().ok())
        {
            match storage.read_private(storage.disk().layout().offline_service(&name)).await {
                Ok(saved) => all.extend(saved.map(|saved| (name, saved))),
                Err(error) => tracing::warn!("{name} waits for a curator: {error}"),
            }
        }
        all
    }
}
