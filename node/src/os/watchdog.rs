//! Watchdogs, which reset a machine that hangs in the trial of an update. At other times none runs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::ioctl::{Updater, opcode};

use super::{attribute, bmc, entries};

/// `WDIOC_SETTIMEOUT`.
const SET_TIMEOUT: rustix::ioctl::Opcode = opcode::read_write::<i32>(b'W', 6);
/// In seconds, for a shutdown, the firmware and the kernel. Each chip has its own limit, and a watchdog that cannot
/// wait for the least of these would reset a good boot.
const REBOOT_TIMEOUTS: [i32; 3] = [600, 420, 250];
/// A watchdog stops if this is the last thing written before it is closed.
const STOP: &[u8] = b"V";

/// Every watchdog of the machine: softdog, and the hardware's once their drivers are loaded.
#[derive(Default)]
pub(super) struct Watchdogs {
    open: BTreeMap<PathBuf, File>,
    /// The management controller's is only for the time before init.
    has_stopped_bmc: bool,
}

impl Watchdogs {
    /// Opening one starts it.
    pub fn feed(&mut self) {
        if !self.has_stopped_bmc && bmc::stop_watchdog().is_ok() {
            self.has_stopped_bmc = true;
            // PID 1 has no log but the kernel's.
            let _ = std::fs::write("/dev/kmsg", "<2>hearth: the BMC's watchdog is stopped\n");
        }
        for device in devices() {
            if !self.open.contains_key(&device)
                && let Ok(file) = File::options().write(true).open(&device)
            {
                // It may keep running through a fall-back, and must then outlast the old system's boot.
                set_timeout(&file, REBOOT_TIMEOUTS[2]);
                self.open.insert(device, file);
            }
        }
        self.open.values_mut().for_each(|file| drop(file.write_all(b".")));
    }

    pub fn stop(self) {
        self.open.into_values().for_each(|mut file| drop(file.write_all(STOP)));
    }
}

/// Leaves the hardware's watchdogs running. One that outlasts a reboot then ends a hang before the new init.
pub(super) fn start_for_reboot() {
    match bmc::start_watchdog(REBOOT_TIMEOUTS[0] as u16) {
        Ok(()) => {
            tracing::info!("the BMC's watchdog is set to {} s for the reboot", REBOOT_TIMEOUTS[0])
        }
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
        Err(error) => tracing::warn!("cannot start the BMC's watchdog: {error}"),
    }
    for device in devices() {
        let Ok(mut file) = File::options().write(true).open(&device) else { continue };
        match REBOOT_TIMEOUTS.into_iter().find(|seconds| set_timeout(&file, *seconds)) {
            Some(seconds) => {
                tracing::info!("{} is set to {seconds} s for the reboot", device.display())
            }
            None => drop(file.write_all(STOP)),
        }
    }
}

/// For the committed system, after a trial that has failed.
pub(super) fn stop_all() {
    let mut all = Watchdogs::default();
    all.feed();
    all.stop();
}

/// Less those that could never be stopped again.
fn devices() -> impl Iterator<Item = PathBuf> {
    entries("/sys/class/watchdog")
        .into_iter()
        .filter(|entry| attribute(entry.join("nowayout")).as_deref() != Some("1"))
        .filter_map(|entry| Some(Path::new("/dev").join(entry.file_name()?)))
}

#[expect(unsafe_code, reason = "a watchdog's timeout is set only by an ioctl")]
fn set_timeout(watchdog: &File, mut seconds: i32) -> bool {
    // SAFETY: this request reads and writes one `int`, which `seconds` is.
    unsafe { rustix::ioctl::ioctl(watchdog, Updater::<SET_TIMEOUT, i32>::new(&mut seconds)) }
        .is_ok()
}
