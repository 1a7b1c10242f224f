//! Changing an image's network. Each step is a question over the node's session, and only the node keeps the settings.

use std::time::Duration;

use hearth_model::{Invalid, Reason, Refusal};
use hearth_proto::convert::duration_from_wire;
use hearth_proto::v1::*;

use super::{Call, Reply, serve};
use crate::audit::Target;
use crate::records::StatusRecord;
use crate::rules::references;
use crate::store::Txn;

const MAX_SETTINGS_BYTES: usize = 64 << 10;
const LIMITS: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(10)..=Duration::from_hours(1);

serve! { machine_service_server::MachineService:
    configure_network(ConfigureNetworkRequest) -> ConfigureNetworkResponse;
}

async fn configure_network(
    call: Call,
    asked: ConfigureNetworkRequest,
) -> Reply<ConfigureNetworkResponse> {
    let id = references::resolve(&call.store.cached(), call.who.scope()?, &asked.node)?;
    let (step, name) = (asked.step.unwrap_or_default(), call.store.cached().name(&id));
    let conflict = |why: &str| Refusal::new(Reason::Conflict, format!("{name} {why}"));
    if !call.store.cached().get::<StatusRecord>(&id).is_some_and(|status| status.image) {
        return Err(conflict("runs hearthd as a daemon, so its network is its operating system's"));
    }
    call.sessions.await_connection(id).await;
    if step.settings.is_empty() {
        // A member that its new settings have cut off from the others must not confirm them.
        call.store.sync().await?;
    } else {
        if step.settings.len() > MAX_SETTINGS_BYTES
            || !LIMITS.contains(&duration_from_wire(step.limit)?)
        {
            return Err(Invalid::new(
                "the settings have at most 64 KiB, and a trial lasts from 10s to 1h",
            )
            .into());
        }
        let note = |txn: &mut Txn| {
            txn.describe("it is to try other settings");
            call.who.confirm(txn)?;
            call.who.event().record(txn, &Target::node(txn.unguarded(), id));
            Ok(())
        };
        call.store.transact(note).await?;
    }
    let answer =
        call.sessions.ask(id, Question { network: Some(step), ..Default::default() }).await?;
    let state = answer
        .network
        .ok_or_else(|| conflict("runs a release that cannot change its network; update it"))?;
    Ok(ConfigureNetworkResponse { state: Some(state) })
}
