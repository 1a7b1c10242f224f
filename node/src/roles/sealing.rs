//! Keeps the seal and the envelope as the cluster wants them: for its recovery key, to its PCRs, and with
//! or without a permit to reseal. Each change is one atomic write of each file.

use std::time::Duration;

use hearth_model::Pcrs;
use hearth_pki::RecoveryPublicKey;
use hearth_proto::convert::time_from_wire;
use hearth_proto::v1::Assignment;
use hearth_supervisor::Context;
use jiff::Timestamp;

use super::Unlocked;
use crate::Daemon;
use crate::disk::{Permit, Storage};
use crate::status::Topic;

const RETRY: Duration = Duration::from_secs(2);
/// A permit ends by the wall clock, which may be stepped while this waits.
const CLOCK_CHECK: Duration = Duration::from_mins(1);

/// What an assignment asks of the seal.
#[derive(Clone)]
pub(crate) struct Orders {
    recovery_key: Option<RecoveryPublicKey>,
    pcrs: Option<Pcrs>,
    permit: Option<Permit>,
}

impl Orders {
    pub fn new(assignment: &Assignment, curator_time: Option<Timestamp>) -> Self {
        let left = time_from_wire(assignment.permit_expires)
            .zip(curator_time)
            .map(|(end, now)| end.duration_since(now));
        let expires = left.and_then(|left| Timestamp::now().checked_add(left).ok());
        Self {
            recovery_key: assignment.recovery_key.parse().ok(),
            pcrs: assignment.pcrs.clone().try_into().ok(),
            permit: expires.map(|expires| Permit { id: assignment.permit, expires }),
        }
    }
}

/// Reads `link`.
pub(super) async fn run(
    (daemon, unlocked): (Daemon, Unlocked),
    context: Context,
) -> anyhow::Result<()> {
    context.healthy();
    let mut links = unlocked.link.subscribe();
    loop {
        let orders = links.borrow_and_update().as_ref().map(|link| link.orders.clone());
        let outcome = follow(&daemon, &unlocked.storage, orders).await;
        let left = |permit: Permit| {
            Duration::try_from(permit.expires.duration_since(Timestamp::now())).unwrap_or_default()
        };
        let pause = match &outcome {
            Ok(()) => unlocked
                .storage
                .configuration()
                .permit
                .map_or(Duration::MAX, |permit| left(permit).min(CLOCK_CHECK)),
            Err(_) => RETRY,
        };
        daemon.status.note(
            Topic::Seal,
            outcome.err().map(|error| format!("cannot seal as the cluster asks: {error:#}")),
        );
        let _ = tokio::time::timeout(pause, links.changed()).await;
    }
}

/// With no orders, as while no curator answers, it only ends a permit whose time is up.
async fn follow(daemon: &Daemon, storage: &Storage, orders: Option<Orders>) -> anyhow::Result<()> {
    let sealed = storage.seal().sealed();
    let held = &sealed.configuration;
    let Orders { recovery_key, pcrs, permit } =
        orders.unwrap_or(Orders { recovery_key: None, pcrs: None, permit: held.permit });
    if recovery_key.is_some() && recovery_key != held.recovery_key {
        storage.reseal(|configuration| configuration.recovery_key = recovery_key).await?;
    }
    let (Some(tpm), Some(sealed_to)) = (daemon.options.tpm.find(), sealed.pcrs()) else {
        return Ok(());
    };
    let id = |permit: Option<Permit>| permit.map(|permit| permit.id);
    let permit = if id(permit) == id(held.permit) { held.permit } else { permit };
    let permit =
        permit.filter(|permit| permit.id != held.spent_permit && permit.expires > Timestamp::now());
    let pcrs = daemon.options.pcrs(pcrs.as_ref().unwrap_or(&sealed_to));
    if pcrs != sealed_to || id(permit) != id(held.permit) {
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
