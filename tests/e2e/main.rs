//! End-to-end tests: real `hearthd`, `ctl`, etcd and swtpm processes, on loopback.
//!
//! They run the programs that `cargo test --workspace` builds, which have crash points.
#![cfg(test)]

mod harness;

mod access;
mod certificates;
mod clocks;
mod contexts;
mod crashes;
mod demo;
mod impostors;
mod lifecycle;
mod locked;
mod machine_faults;
mod released;
mod secrets;
mod story;
mod tokens;
mod tpm_modes;
