//! The node's one port, the limits on it, and the traffic between members.

mod calls;
pub(crate) mod listener;
pub(crate) mod peers;
mod port;

pub(crate) use calls::Calls;
pub(crate) use peers::{KubernetesPeers, Peers};
pub(crate) use port::Port;
