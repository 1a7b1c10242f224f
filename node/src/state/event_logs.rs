//! This boot's event log, and the node's copy of the log of an earlier boot. Together they say what has changed.

use std::path::PathBuf;

use hearth_attest::EventLog;
use hearth_attest::event_log::MAX_BYTES;

use super::Layout;
use crate::config::Options;

pub(crate) const KERNELS_LOG: &str = "/sys/kernel/security/tpm0/binary_bios_measurements";

/// Either is empty if it is missing, too large or unreadable. A log only explains, so that stops nothing.
#[derive(Default)]
pub(crate) struct EventLogs {
    pub current: Vec<u8>,
    pub saved: Vec<u8>,
}

impl EventLogs {
    /// `None` if the machine has no log for this TPM.
    pub fn path(options: &Options) -> Option<PathBuf> {
        let kernels = || options.tpm.find()?.is_device().then(|| PathBuf::from(KERNELS_LOG));
        options.tpm_event_log.clone().or_else(kernels)
    }

    pub async fn read(options: &Options) -> Self {
        let Some(current) = Self::path(options) else { return Self::default() };
        let paths = [current, Layout::new(&options.state_dir).event_log()];
        let read = |path: PathBuf| {
            let log = hearth_files::read(&path).inspect_err(|error| tracing::debug!("{error}"));
            log.ok()
                .flatten()
                .filter(|log| log.len() <= MAX_BYTES)
                .map(|log| log.to_vec())
                .unwrap_or_default()
        };
        let [current, saved] =
            tokio::task::spawn_blocking(move || paths.map(read)).await.unwrap_or_default();
        Self { current, saved }
    }

    /// Whether both can be read, and have other measurements.
    pub fn differ(&self) -> bool {
        let logs = EventLog::parse(&self.current).ok().zip(EventLog::parse(&self.saved).ok());
        logs.is_some_and(|(current, saved)| !current.has_same_digests(&saved))
    }
}
