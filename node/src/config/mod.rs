//! What a node is told when it starts: its options, and on a first node the [`BootstrapData`].

mod bootstrap;
mod options;

pub use bootstrap::{BootstrapCluster, BootstrapData, BootstrapNode};
pub use options::Options;
