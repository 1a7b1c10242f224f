//! The least that the same work could cost: etcd and TLS with nothing of Hearth's round them.

mod etcd;
mod tls;

pub use etcd::{BareEtcd, program as etcd_program, raft_index, transactions_per_second};
pub use tls::{copy_over_tls, handshakes_per_second};
