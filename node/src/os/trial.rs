//! PID 1's part in the trial of an update: it reboots the machine unless the trial is committed in time.
//!
//! This needs no disk and no supervision tree, since the new system may find the one or start the other no more.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::system::RebootCommand;

use super::efi;
use super::watchdog::Watchdogs;

const TRIAL: &str = "/run/hearth-trial";
const COMMITTED: &str = "/run/hearth-trial-committed";
const FEED_INTERVAL: Duration = Duration::from_secs(1);

/// If this boot is the trial of an update, starts a thread that guards it. PID 1 calls this once, when the kernel's
/// file systems are mounted and before it starts any process. Returns the time that the trial has.
pub fn guard_trial() -> Option<Duration> {
    // A module that is built in, or is missing, needs no loading.
    let load = |module| drop(Command::new("/usr/sbin/modprobe").args(["--quiet", module]).status());
    load("efivarfs");
    efi::mount();
    let limit = efi::running_trial()?;
    load("softdog");
    // Without this mark the node does not take the boot for a trial, and so never commits it.
    let _ = std::fs::write(TRIAL, "");
    let (start, mut watchdogs) = (Instant::now(), Watchdogs::default());
    std::thread::spawn(move || {
        while !Path::new(COMMITTED).exists() {
            watchdogs.feed();
            if start.elapsed() > limit {
                // If this hangs, the watchdogs get no more food.
                rustix::fs::sync();
                let _ = rustix::system::reboot(RebootCommand::Restart);
            }
            std::thread::sleep(FEED_INTERVAL);
        }
        watchdogs.stop();
    });
    Some(limit)
}

/// Whether this boot has begun as a trial, even if that is now committed.
pub(crate) fn is_this_boot() -> bool {
    Path::new(TRIAL).exists()
}

/// Whether the next boot would be of another system. The node must not then be sealed to this boot state alone.
pub(crate) fn is_uncommitted() -> bool {
    is_this_boot() && !Path::new(COMMITTED).exists()
}

/// Whether a PCR may have another value now than in the machine's next boot.
pub(crate) fn is_unusual(pcr: u8) -> bool {
    // The boot variables, the attempts to boot, and the partition table.
    is_uncommitted() || is_this_boot() && [1, 4, 5].contains(&pcr)
}

/// If this fails, the machine only reboots into the system that is now committed.
pub(super) fn note_commit() {
    if let Err(error) = std::fs::write(COMMITTED, "") {
        tracing::warn!("cannot tell init that the update is committed: {error}");
    }
}
