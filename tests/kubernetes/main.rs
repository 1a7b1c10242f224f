//! Kubernetes, with its real programs, on machines that are namespaces. `./dev test-kubernetes` runs these.
#![cfg(test)]

#[path = "../e2e/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the loopback tests use the rest")]
mod harness;

mod cluster;
mod controllers;
mod rotation;
mod story;
mod workers;

/// No test depends on speed; this only keeps a broken one from hanging.
const PATIENCE: std::time::Duration = std::time::Duration::from_mins(3);
/// Between the writes that go on during a test.
const WRITE_PAUSE: std::time::Duration = std::time::Duration::from_secs(1);
