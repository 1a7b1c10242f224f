//! Keeps the seal and the envelope as the cluster wants them: for its recovery key, to its PCRs, and with
//! or without a permit to reseal. Each change is one atomic write of each file.

use std::sync::Arc;
use std::time::Duration;

use hearth_model::Pcrs;
use hearth_pki::RecoveryPublicKey;
use hearth_proto::convert::time_from_wire;
use hearth_proto::v1;
use hearth_supervisor::Context;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::Instant;

use super::LEAST_CLOCK_STEP;
use crate::config::Options;
use crate::os;
use crate::session::{Assignment, Inbox, ReportPart};
use crate::state::{Configuration, Permit, Sealed, Storage};
use crate::status::{StatusBoard, Topic};

const RETRY: Duration = Duration::from_secs(2);

/// What an assignment asks of the seal.
pub(super) struct Orders {
    recovery_key: Option<RecoveryPublicKey>,
    pcrs: Option<Pcrs>,
    /// Its id, and its end by the monotonic clock, which no step of the wall clock moves.
    permit: Option<(u64, Instant)>,
}

impl From<&Assignment> for Orders {
    fn from(Assignment { message, curator_time, .. }: &Assignment) -> Self {
        let end = |(end, (now, read)): (Timestamp, (_, Instant))| {
            read.checked_add(end.duration_since(now).try_into().ok()?)
        };
        let expires = time_from_wire(message.permit_expires).zip(*curator_time).and_then(end);
        Self {
            recovery_key: message.recovery_key.parse().ok(),
            pcrs: message.pcrs.clone().try_into().ok(),
            permit: expires.map(|expires| (message.permit, expires)),
        }
    }
}

impl ReportPart for Sealed {
    fn write(&self, report: &mut v1::Report) {
        let Configuration { recovery_key, permit, spent_permit, .. } = &self.configuration;
        report.recovery_key = recovery_key.as_ref().map(ToString::to_string).unwrap_or_default();
        report.sealed_pcrs = self.pcr_values().to_wire();
        report.permit = permit.map_or(0, |permit| permit.id);
        report.spent_permit = *spent_permit;
        if let Some(anchor) = &self.configuration.identity.anchor {
            let trust = report.trust.get_or_insert_default();
            (trust.version, trust.position) =
                (anchor.version(), Some(anchor.statement().position.into()));
        }
    }
}

impl Orders {
    /// Dated by this machine's clock as it is now.
    fn permit(&self) -> Option<Permit> {
        let (id, end) = self.permit?;
        let left = end.checked_duration_since(Instant::now())?;
        Some(Permit { id, expires: Timestamp::now().checked_add(left).ok()? })
    }
}

#[derive(Clone)]
pub(super) struct Sealing {
    pub inbox: Inbox<Orders>,
    pub options: Arc<Options>,
    pub status: StatusBoard,
    pub storage: Storage,
    pub clock_steps: watch::Receiver<()>,
}

pub(super) async fn run(worker: Sealing, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let Sealing { mut inbox, options, status, storage, mut clock_steps } = worker;
    let mut has_checked_key = false;
    loop {
        let mut outcome =
            follow(&options, &storage, inbox.current().map(|(_, orders)| orders)).await;
        if outcome.is_ok() && !has_checked_key {
            outcome = check_unlocking_key(&options, &storage).await;
            has_checked_key = outcome.is_ok();
        }
        let left = |permit: Permit| {
            Duration::try_from(permit.expires.duration_since(Timestamp::now())).unwrap_or_default()
        };
        let pause = match &outcome {
            Ok(()) => storage.configuration().permit.map_or(Duration::MAX, left),
            Err(_) => RETRY,
        };
        status.note(
            Topic::Seal,
            outcome.err().map(|error| format!("cannot seal as the cluster asks: {error:#}")),
        );
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = inbox.changed() => {}
            Ok(()) = clock_steps.changed() => {}
        }
    }
}

/// Has the envelope name the key by which the node would be unlocked. A change of the TPM's endorsement password makes that
/// another, and release 0.1.0 went without one after any fault of the TPM.
async fn check_unlocking_key(options: &Options, storage: &Storage) -> anyhow::Result<()> {
    let Some(tpm) = options.tpm.find().filter(|_| storage.seal().sealed().pcrs().is_some()) else {
        return Ok(());
    };
    let key = Some(tpm.endorsement_key().await?);
    if storage.configuration().endorsement_key != key {
        storage.reseal(|configuration| configuration.endorsement_key = key).await?;
        tracing::info!("this node has recorded its TPM's key, and can now be unlocked remotely");
    }
    Ok(())
}

/// With no orders, as while no curator answers, it only ends a permit whose time is up.
async fn follow(
    options: &Options,
    storage: &Storage,
    orders: Option<Orders>,
) -> anyhow::Result<()> {
    let sealed = storage.seal().sealed();
    let held = &sealed.configuration;
    let permit = orders.as_ref().map_or(held.permit, Orders::permit);
    let (recovery_key, pcrs) =
        orders.map_or((None, None), |orders| (orders.recovery_key, orders.pcrs));
    if recovery_key.is_some() && recovery_key != held.recovery_key {
        storage.reseal(|configuration| configuration.recovery_key = recovery_key).await?;
    }
    let (Some(tpm), Some(sealed_to)) = (options.tpm.find(), sealed.pcrs()) else {
        return Ok(());
    };
    // The one on disk is dated again if the clock has been stepped since it was written.
    let is_held = |permit: Option<Permit>| match (permit, held.permit) {
        (Some(one), Some(other)) => {
            one.id == other.id
                && one.expires.duration_since(other.expires).unsigned_abs() < LEAST_CLOCK_STEP
        }
        (one, other) => one.is_none() && other.is_none(),
    };
    let permit = if is_held(permit) { held.permit } else { permit };
    let permit =
        permit.filter(|permit| permit.id != held.spent_permit && permit.expires > Timestamp::now());
    let pcrs = options.pcrs(pcrs.as_ref().unwrap_or(&sealed_to));
    let is_unusual = |pcr| {
        options.is_image && os::trial::is_unusual(pcr) && !sealed_to.iter().any(|own| own == pcr)
    };
    // The change then waits for the next boot.
    let pcrs = if pcrs.iter().any(is_unusual) { sealed_to.clone() } else { pcrs };
    if pcrs != sealed_to || !is_held(permit) {
        let binding = sealed.rebind(tpm, &pcrs, permit.is_some()).await?;
        storage
            .change_seal(move |sealed| {
                sealed.bind(binding);
                sealed.configuration.permit = permit;
            })
            .await?;
        let state = if permit.is_some() {
            "may come up once under other values"
        } else {
            "has no permit to reseal"
        };
        tracing::info!(
            "this node is sealed to {}, and {state}",
            hearth_attest::PcrValues::name(&pcrs.iter().collect::<Vec<_>>())
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use hearth_pki::RecoveryKey;
    use hearth_supervisor::runnable;

    use super::*;
    use crate::session::testing::{TestSession, run_worker};
    use crate::state::Envelope;
    use crate::state::testing::TestNode;

    #[tokio::test]
    async fn a_new_recovery_key_gets_an_envelope_and_is_reported() {
        let (node, mut session) = (TestNode::new().await, TestSession::default());
        let worker = Sealing {
            inbox: session.inbox(),
            options: node.options.clone(),
            status: node.status.clone(),
            storage: node.storage.clone(),
            clock_steps: watch::channel(()).1,
        };
        let (key, mut sealed) = (RecoveryKey::generate(), node.storage.seal().subscribe());
        let recovery_key = key.public().to_string();
        session.assign(v1::Assignment { recovery_key: recovery_key.clone(), ..Default::default() });
        run_worker(runnable(&worker, run), async |_| sealed.changed().await.unwrap()).await;
        let mut report = v1::Report::default();
        ReportPart::write(&*sealed.borrow(), &mut report);
        assert_eq!(report.recovery_key, recovery_key);
        assert!(Envelope::read(node.storage.disk().layout(), &key).is_ok());
    }
}
