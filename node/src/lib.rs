//! A Hearth node: boot, enrolment, sealing, storage and roles, as one supervision tree.
//!
//! ```text
//! root.platform                 only where Hearth is the operating system; see `os`
//! root.status                   answers `hearthd status`
//! root.checks                   looks for a read-only disk and a stepped clock
//! root.listener                 the node's one port
//! root.metrics                  with an address for them, metrics and health checks
//! root.peers                    traffic between members, on a thread of its own
//! root.enrolment                bootstraps, registers or joins, and opens storage
//! root.rescue                   while the TPM will not unseal, tells a curator so
//! root.recovery                 on an image, carries out `ctl node recover` and `ctl node reset`
//! root.update                   commits the trial of an update, or falls back
//! root.roles                    runs the session and the workers while storage is open
//! root.roles.presence           the session: the node's one connection to a curator
//! root.roles.certificate        renews the node's certificate
//! root.roles.attestation        with a TPM, has it checked again while the node is not attested
//! root.roles.logs               answers a curator's questions about the log and the tree
//! root.roles.power              on an image, reboots or powers off when asked
//! root.roles.sealing            keeps the seal and the envelope as the cluster wants them
//! root.roles.files              checks the stored keys and the envelope, and writes them again
//! root.roles.update             stages an update, and restarts into it
//! root.roles.services           a child for each service that is assigned
//! root.roles.consensus          keeps the roster; on a member, runs those below
//! root.roles.consensus.etcd
//! root.roles.consensus.integrity  says whether this copy of the store may be served
//! root.roles.consensus.curator
//! root.roles.consensus.backups
//! root.roles.consensus.summons  calls the nodes that may not know where the curators are
//! ```
//!
//! `examples/bootstrap.rs` makes a cluster from a [`BootstrapData`].

// A module imports only from those above it. The blank lines keep rustfmt from sorting them.
mod tpm;

mod config;

mod status;

mod state;

mod etcd;

mod os;

mod net;

mod enrolment;

mod session;

mod workers;

mod observe;
mod preflight;
mod recover;

mod daemon;
mod simulated;

pub use config::{BootstrapCluster, BootstrapData, BootstrapNode, Options};
pub use daemon::{Node, run_machine};
pub use enrolment::{Introduction, introduce};
pub use observe::status::StatusStream;
pub use os::Console;
pub use os::trial::guard_trial;
pub use preflight::{MachineCheck, Verdict, check_machine};
pub use recover::{NewEpoch, Recovered, Recovery, Restored};
pub use simulated::SimulatedMachine;
pub use state::{
    DueProgram, Error, Programs, Wiped, reset, reset_with_device, wipe, wipe_with_device,
};
pub use status::{Status, StatusBoard};
pub use tpm::TpmSource;
pub use workers::enable_services;
