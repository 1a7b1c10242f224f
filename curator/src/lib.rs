//! The control plane: API, authorization, rules and store.
//!
//! [`Api`] refuses a call unless its method names the caller. The handler parses the request and runs a rule: a
//! plain function of the records and the time, whose reads and writes become one etcd transaction. One watch
//! feeds the cache that rules read and streams follow.
//!
//! A module imports only from those before it, in this order: `records`, `store`, `audit`, `rules`, `auth`,
//! `sessions`, `controllers`, `backup`, `api`, and `curator`, which is the wiring.

mod api;
mod audit;
mod auth;
mod backup;
mod controllers;
mod curator;
mod records;
mod rules;
mod sessions;
mod store;

pub use api::{Api, ClusterMetrics, ScrapeTarget};
pub use auth::{CallerKind, Peer, network_of};
pub use backup::{Backup, SoleMember, Summary};
pub use controllers::bootstrap::{CreatedCluster, FirstNode, NewCluster};
pub use curator::{Curator, Settings, maintain_etcd};
pub use records::FORMAT_LEVEL;
pub use sessions::AbsentNode;
pub use store::{Digest, Etcd, EtcdMember, EtcdStatus, StoreKeys, check_etcd_version, peer_url};

#[deprecated(note = "use `AbsentNode`")]
pub use self::AbsentNode as Absentee;
#[deprecated(note = "use `CallerKind`")]
pub use self::CallerKind as Acquaintance;
#[deprecated(note = "use `ClusterMetrics`")]
pub use self::ClusterMetrics as Census;
#[deprecated(note = "use `CreatedCluster`")]
pub use self::CreatedCluster as Founded;
#[deprecated(note = "use `NewCluster`")]
pub use self::NewCluster as Founding;
#[deprecated(note = "use `maintain_etcd`")]
pub use self::maintain_etcd as tend;
