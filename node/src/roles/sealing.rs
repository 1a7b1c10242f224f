//! Keeps the seal and the envelope as the cluster wants them: for its recovery key, to its PCRs, and with
//! or without a permit to reseal. Each change is one atomic write of each file.

use std::time::{Duration, Instant};

use hearth_model::Pcrs;
use hearth_pki::RecoveryPublicKey;
use hearth_proto::convert::time_from_wire;
use hearth_proto::v1::Assignment;
use hearth_supervisor::Context;
use jiff::Timestamp;

use super::Unlocked;
use crate::Daemon;
use crate::checks::LEAST_STEP;
use crate::disk::{Permit, Storage};
use crate::status::Topic;

const RETRY: Duration = Duration::from_secs(2);

/// What an assignment asks of the seal.
#[derive(Clone)]
pub(crate) struct Orders {
    recovery_key: Option<RecoveryPublicKey>,
    pcrs: Option<Pcrs>,
    /// Its id, and its end by the monotonic clock, which no step of the wall clock moves.
    permit: Option<(u64, Instant)>,
}

impl Orders {
    pub fn new(assignment: &Assignment, curator_time: Option<Timestamp>) -> Self {
        let left = time_from_wire(assignment.permit_expires)
            .zip(curator_time)
            .map(|(end, now)| end.duration_since(now));
        let expires = left.and_then(|left| Instant::now().checked_add(left.try_into().ok()?));
        Self {
            recovery_key: assignment.recovery_key.parse().ok(),
            pcrs: assignment.pcrs.clone().try_into().ok(),
            permit: expires.map(|expires| (assignment.permit, expires)),
        }
    }

    /// Dated by this machine's clock as it is now.
    fn permit(&self) -> Option<Permit> {
        let (id, end) = self.permit?;
        let left = end.checked_duration_since(Instant::now())?;
        Some(Permit { id, expires: Timestamp::now().checked_add(left).ok()? })
    }
}

/// Reads `link` and `clock_steps`.
pub(super) async fn run(
    (daemon, unlocked): (Daemon, Unlocked),
    context: Context,
) -> anyhow::Result<()> {
    context.healthy();
    let mut links = unlocked.link.subscribe();
    let mut clock_steps = daemon.clock_steps.subscribe();
    loop {
        let orders = links.borrow_and_update().as_ref().map(|link| link.orders.clone());
        let outcome = follow(&daemon, &unlocked.storage, orders).await;
        let left = |permit: Permit| {
            Duration::try_from(permit.expires.duration_since(Timestamp::now())).unwrap_or_default()
        };
        let pause = match &outcome {
            Ok(()) => unlocked.storage.configuration().permit.map_or(Duration::MAX, left),
            Err(_) => RETRY,
        };
        daemon.status.note(
            Topic::Seal,
            outcome.err().map(|error| format!("cannot seal as the cluster asks: {error:#}")),
        );
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            _ = links.changed() => {}
            _ = clock_steps.changed() => {}
        }
    }
}

/// With no orders, as while no curator answers, it only ends a permit whose time is up.
async fn follow(daemon: &Daemon, storage: &Storage, orders: Option<Orders>) -> anyhow::Result<()> {
    let sealed = storage.seal().sealed();
    let held = &sealed.configuration;
    let permit = orders.as_ref().map_or(held.permit, Orders::permit);
    let (recovery_key, pcrs) =
        orders.map_or((None, None), |orders| (orders.recovery_key, orders.pcrs));
    if recovery_key.is_some() && recovery_key != held.recovery_key {
        storage.reseal(|configuration| configuration.recovery_key = recovery_key).await?;
    }
    let (Some(tpm), Some(sealed_to)) = (daemon.options.tpm.find(), sealed.pcrs()) else {
        return Ok(());
    };
    // The one on disk is dated again if the clock has been stepped since it was written.
    let is_held = |permit: Option<Permit>| match (permit, held.permit) {
        (Some(one), Some(other)) => {
            one.id == other.id
                && one.expires.duration_since(other.expires).unsigned_abs() < LEAST_STEP
        }
        (one, other) => one.is_none() && other.is_none(),
    };
    let permit = if is_held(permit) { held.permit } else { permit };
    let permit =
        permit.filter(|permit| permit.id != held.spent_permit && permit.expires > Timestamp::now());
    let pcrs = daemon.options.pcrs(pcrs.as_ref().unwrap_or(&sealed_to));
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
