//! Images and volumes, in virtual machines under QEMU. `./dev test-vm` runs these.
#![cfg(test)]

#[path = "../e2e/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the loopback tests use the rest")]
mod harness;
#[path = "../kubernetes/cluster.rs"]
#[allow(dead_code, reason = "the tests of Kubernetes use the rest")]
mod kubernetes_cluster;
mod rig;
mod shell;

mod boot_states;
mod building;
mod init;
mod installing;
mod kubernetes;
mod machines;
mod networks;
mod recovery;
mod rescue;
mod services;
mod story;
mod updates;
mod volumes;

/// No test depends on speed; this only keeps a broken one from hanging.
const PATIENCE: std::time::Duration = std::time::Duration::from_mins(6);
/// Between the writes that go on during a test. Each costs three emulated members much of a second.
const WRITE_PAUSE: std::time::Duration = std::time::Duration::from_secs(5);
