//! Uses the firmware's event log to keep a node from locking at its next boot, and to explain it if it does.

use std::sync::Arc;
use std::time::Duration;

use hearth_attest::boot::{self, LOADER_PCR};
use hearth_attest::{EventLog, PcrValues};
use hearth_supervisor::Context;

use crate::config::Options;
use crate::os::next_boot::{self, MeasuredFiles};
use crate::session::{Assignment, Inbox};
use crate::state::{EventLogs, Layout, Storage};
use crate::status::{StatusBoard, Topic};

const SECURE_BOOT_PCR: u8 = 7;
/// An upgrade and its reboot may be close together. A look costs a few calls of `stat`.
const LOOK_INTERVAL: Duration = Duration::from_secs(15);

pub(super) struct IsAccepted(bool);

impl From<&Assignment> for IsAccepted {
    fn from(assignment: &Assignment) -> Self {
        Self(assignment.message.attest.is_empty())
    }
}

#[derive(Clone)]
pub(super) struct BootState {
    pub inbox: Inbox<IsAccepted>,
    pub options: Arc<Options>,
    pub status: StatusBoard,
    pub storage: Storage,
}

pub(super) async fn run(worker: BootState, context: Context) -> anyhow::Result<()> {
    let BootState { mut inbox, options, status, storage } = worker;
    let EventLogs { current, mut saved } = EventLogs::read(&options).await;
    let Ok(log) = EventLog::parse(&current) else { return Ok(()) };
    context.healthy();
    let (mut files, mut seals) = (MeasuredFiles::of(&log), storage.seal().subscribe());
    loop {
        seals.mark_unchanged();
        let sealed = storage.seal().sealed();
        let values = sealed.pcr_values();
        let is_accepted = inbox.current().is_some_and(|(_, IsAccepted(accepted))| accepted);
        if is_worth_saving(&log, &saved, &values, is_accepted) {
            let copy = current.clone();
            let write = move |layout: &Layout| layout.files.replace(&layout.event_log(), &copy);
            // The reason for a disk that cannot be written is another worker's to give.
            if storage
                .disk()
                .with(write)
                .await
                .inspect_err(|error| tracing::debug!("{error}"))
                .is_ok()
            {
                saved.clone_from(&current);
            }
        }

        let attempts = boot::with_other_attempts(&log);
        if let Some(tpm) = options.tpm.find()
            && values.0.get(&LOADER_PCR).is_some_and(|value| attempts.contains(value))
            && let Some(wider) = sealed.for_any_of(tpm, attempts).await?
        {
            storage.change_seal(move |sealed| sealed.widen(wider)).await?;
            tracing::info!(
                "this node now also opens after failed attempts to boot from other devices"
            );
        }

        let must_look = !options.is_image && values.0.contains_key(&SECURE_BOOT_PCR);
        let mut changed = Vec::new();
        if must_look && sealed.configuration.permit.is_none() {
            (changed, files) =
                tokio::task::spawn_blocking(move || (files.changed(), files)).await?;
        }
        status.note(Topic::NextBoot, next_boot::warning(&changed));
        tokio::select! {
            () = tokio::time::sleep(LOOK_INTERVAL), if must_look => {}
            () = inbox.changed() => {}
            changed = seals.changed() => changed?,
        }
    }
}

/// The copy is that of the last boot that the cluster has accepted, unless this boot explains more of the seal.
fn is_worth_saving(log: &EventLog, saved: &[u8], sealed: &PcrValues, is_accepted: bool) -> bool {
    let Ok(saved) = EventLog::parse(saved) else { return true };
    let (now, before) = (log.explains(sealed).len(), saved.explains(sealed).len());
    now > before || now == before && is_accepted && !log.has_same_digests(&saved)
}
