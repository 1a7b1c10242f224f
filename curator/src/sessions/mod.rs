//! The nodes that are connected to this curator, and questions to any connected node.
//!
//! A node holds one stream, its session. Its [`assignment`] and questions go down the stream, and its [`reports`]
//! and answers come up. [`presence`] tells the other curators, through the store, who is connected here.

pub(crate) mod arrival;
pub(crate) mod assignment;
mod caps;
pub(crate) mod clones;
pub(crate) mod key_holders;
pub(crate) mod kubernetes;
pub(crate) mod peers;
pub(crate) mod presence;
pub(crate) mod questions;
pub(crate) mod reports;
mod spread;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use hearth_client::Client;
use hearth_model::{Address, NodeId};
use hearth_pki::{PrivateKey, PublicKey};

use crate::records::{NodeRecord, StatusRecord};
use crate::store::{State, Store};

pub(crate) struct NodeSessions {
    pub lease: presence::Lease,
    pub peer_lists: peers::SharedPeerLists,
    pub downloads: caps::Caps,
    pub uploads: caps::Caps,
    store: Store,
    /// This member's node, as which it calls other curators.
    node_id: NodeId,
    node_key: PrivateKey,
    connections: presence::Connections,
    channels: Mutex<HashMap<NodeId, Arc<questions::Channel>>>,
    /// A client of each other curator that has been asked to relay a question.
    relays: Mutex<HashMap<NodeId, Client>>,
}

impl NodeSessions {
    pub fn new(publisher: &presence::Publisher, node_key: PrivateKey) -> Self {
        Self {
            lease: publisher.lease.clone(),
            peer_lists: peers::SharedPeerLists::new(peers::PeerLists::of(
                &publisher.store.cached(),
            )),
            downloads: Default::default(),
            uploads: Default::default(),
            store: publisher.store.clone(),
            node_id: publisher.curator,
            node_key,
            connections: publisher.connections.clone(),
            channels: Mutex::default(),
            relays: Mutex::default(),
        }
    }

    /// How many changes wait for the store.
    pub fn backlog(&self) -> usize {
        self.store.backlog() + self.connections.backlog()
    }
}

/// A node that has a record, and is connected to no curator.
#[non_exhaustive]
pub struct AbsentNode {
    pub join_key: PublicKey,
    /// Where it last was.
    pub address: Address,
    /// Of the last succession that it is known to have.
    pub position: hearth_pki::succession::Position,
}

impl AbsentNode {
    pub(crate) fn among(state: &State, is_absent: impl Fn(NodeId) -> bool) -> Vec<Self> {
        let absent = state.all::<NodeRecord>().filter(|(id, _)| is_absent(**id));
        let locate = |(id, node): (&NodeId, &NodeRecord)| {
            let status = state.get::<StatusRecord>(id)?;
            let position = status.trust.as_ref().map(|trust| trust.position).unwrap_or_default();
            Some(Self { join_key: node.join_key, address: status.address.clone(), position })
        };
        absent.filter_map(locate).collect()
    }
}
