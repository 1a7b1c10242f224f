//! Hearth with other people's programs: servers that take its backups and logs, and the tools that install it.
//! `./dev test-receivers` and `./dev test-packages` run these.
#![cfg(test)]

#[path = "../e2e/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the loopback tests use the rest")]
mod harness;

mod packages;
mod receivers;

/// No test depends on speed; this only keeps a broken one from hanging.
const PATIENCE: std::time::Duration = std::time::Duration::from_mins(2);
/// Between the writes that go on during a test.
const WRITE_PAUSE: std::time::Duration = std::time::Duration::from_secs(1);
