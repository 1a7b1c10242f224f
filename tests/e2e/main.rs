//! End-to-end tests: real `hearthd`, `ctl`, etcd and swtpm processes, on loopback.
//!
//! They run the programs that `cargo test --workspace` builds, which have crash points.
#![cfg(test)]

mod harness;

mod access;
mod artifacts;
mod attestation;
mod audit;
mod backups;
mod ca;
mod caps;
mod certificates;
mod clocks;
mod clones;
mod cold_start;
mod contexts;
mod crashes;
mod damage;
mod data_device;
mod demo;
mod diagnostics;
mod difficult_tpms;
mod doctor;
mod documents;
mod enroll;
mod event_logs;
mod evidence;
mod hosts;
mod impostors;
mod inspection;
mod installing;
mod layout;
mod lifecycle;
mod limits;
mod links;
mod locked;
mod machine_faults;
mod machines;
mod member_faults;
mod members;
mod metrics;
mod own_disks;
mod partition;
mod proxies;
mod recovery;
mod registrations;
mod released;
mod reseal;
mod rotation;
mod secrets;
mod services;
mod sso;
mod stale_disks;
mod story;
mod terminal;
mod tokens;
mod tpm_modes;
mod unlock;
mod updates;
mod upkeep;
mod users;

/// No test depends on speed; this only keeps a broken one from hanging.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(90);
/// Between the writes that go on during a test.
const WRITE_PAUSE: std::time::Duration = std::time::Duration::from_millis(100);
