//! Keeps the node's offline grant as the cluster gives it, counts the time with no curator, and reports what has
//! happened meanwhile. With no grant, no timer is set.

use std::time::Duration;

use hearth_client::Client;
use hearth_model::{Invalid, Refusal};
use hearth_pki::ClusterUnlockKey;
use hearth_proto::convert::{duration_from_wire, list_to_wire, time_to_wire};
use hearth_proto::v1;
use hearth_supervisor::{Backoff, Context};
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::ServiceStatuses;
use crate::session::{Assignment, Inbox, ReportPart};
use crate::state::{Event, Grant, Neighbour, Offline, OfflineFile};

pub(super) struct AssignedGrant {
    version: u64,
    services: usize,
}

/// The version of the grant, once that and every service are on disk; or else 0.
#[derive(Default, PartialEq)]
pub(super) struct SavedVersion(u64);

#[derive(Clone)]
pub(super) struct GrantKeeper {
    pub inbox: Inbox<AssignedGrant>,
    pub offline: Offline,
    pub services: ServiceStatuses,
    pub saved: watch::Sender<SavedVersion>,
}

impl From<&Assignment> for AssignedGrant {
    fn from(Assignment { message, .. }: &Assignment) -> Self {
        Self { version: message.offline_version, services: message.services.len() }
    }
}

impl ReportPart for SavedVersion {
    fn write(&self, report: &mut v1::Report) {
        report.offline_version = self.0;
    }
}

pub(super) async fn run(mut worker: GrantKeeper, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let (mut services, mut backoff) = (
        worker.services.subscribe(),
        Backoff::new(Duration::from_millis(200), Duration::from_secs(30)),
    );
    // When the time was last written down, and whether there was a curator then.
    let mut counted = (Instant::now(), false);
    loop {
        let (current, mut retry) = (worker.inbox.current(), None);
        if let Some((connection, assigned)) = &current {
            match worker.catch_up(&connection.client, assigned.version).await {
                Ok(true) => backoff.reset(),
                outcome => {
                    outcome.err().inspect(|error| {
                        tracing::debug!("cannot bring the offline grant up to date: {error:#}")
                    });
                    retry = Some(backoff.next_delay());
                }
            }
        }
        let grant = worker.offline.get().grant;
        // A curator counts as heard only while it stands by this very grant.
        let assigned = current.map(|(_, assigned)| assigned).filter(|assigned| {
            grant.as_ref().is_some_and(|grant| grant.version == assigned.version)
        });
        let (is_heard, elapsed) = (assigned.is_some(), counted.0.elapsed());
        if grant.as_ref().is_some_and(|grant| elapsed >= grant.interval() || is_heard != counted.1)
        {
            worker.count(is_heard || counted.1, elapsed).await?;
            counted = (Instant::now(), is_heard);
        }
        let are_saved = |assigned: &AssignedGrant| {
            let statuses = services.borrow();
            statuses.values().filter(|status| status.is_current && status.is_saved).count()
                == assigned.services
        };
        let saved = SavedVersion(assigned.filter(are_saved).map_or(0, |assigned| assigned.version));
        worker.saved.send_if_modified(|old| std::mem::replace(old, saved) != *old);

        let next_count =
            grant.as_ref().map(|grant| grant.interval().saturating_sub(counted.0.elapsed()));
        let pause = retry.into_iter().chain(next_count).min();
        tokio::select! {
            () = worker.inbox.changed() => {}
            _ = services.changed(), if grant.is_some() && retry.is_none() => {}
            () = sleep(pause.unwrap_or_default()), if pause.is_some() => {}
        }
    }
}

impl GrantKeeper {
    /// Returns whether the node now has the grant of this version.
    async fn catch_up(&self, client: &Client, version: u64) -> anyhow::Result<bool> {
        let (is_same, events) = (self.fetch(client, version).await, self.offline.get().events);
        if !events.is_empty() {
            self.report(client, events).await?;
        }
        is_same
    }

    async fn fetch(&self, client: &Client, version: u64) -> anyhow::Result<bool> {
        let file = self.offline.get();
        if file.grant.as_ref().map(|grant| grant.version)
            == Some(version).filter(|version| *version != 0)
        {
            return Ok(true);
        }
        let known = file.known();
        let request = v1::FetchOfflineGrantRequest {
            known: list_to_wire(known.iter().map(|key| key.node_id())),
        };
        let fetch = client.call("FetchOfflineGrant", async |curator| {
            curator.offline().fetch_offline_grant(request.clone()).await
        });
        let wire = fetch.await?;
        let withdrawn: Vec<_> = known
            .into_iter()
            .filter(|key| wire.withdrawn.contains(&key.node_id().to_string()))
            .collect();
        let (position, is_same) = ((wire.epoch, wire.revision), wire.version == version);
        let grant = (wire.version != 0).then(|| parse(wire)).transpose()?;
        match (&file.grant, &grant) {
            (None, Some(_)) => tracing::info!("this node may now open with no curator"),
            (Some(_), None) => tracing::info!("this node may no longer open with no curator"),
            _ => {}
        }
        let takes_keys =
            grant.is_none() || withdrawn.iter().any(|key| !file.withdrawn.contains(key));
        let replace = move |file: &mut OfflineFile| {
            (file.grant, file.withdrawn, file.position) = (grant, withdrawn, position)
        };
        match takes_keys {
            true => self.offline.take_back(replace).await,
            false => self.offline.change(replace).await?,
        }
        Ok(is_same)
    }

    async fn report(&self, client: &Client, events: Vec<Event>) -> anyhow::Result<()> {
        let to_wire = |event: &Event| v1::OfflineEvent {
            time: Some(time_to_wire(event.time)),
            kind: event.kind.clone(),
            detail: event.detail.clone(),
        };
        let request = v1::ReportOfflineRequest { events: events.iter().map(to_wire).collect() };
        let report = client.call("ReportOffline", async |curator| {
            curator.offline().report_offline(request.clone()).await
        });
        report.await?;
        Ok(self
            .offline
            .change(move |file| file.events.retain(|event| !events.contains(event)))
            .await?)
    }

    async fn count(&self, is_heard: bool, elapsed: Duration) -> anyhow::Result<()> {
        let count = move |grant: &mut Grant| match is_heard {
            true => (grant.heard, grant.spent) = (Timestamp::now(), Duration::ZERO),
            false => grant.spend(elapsed, Timestamp::now()),
        };
        Ok(self.offline.change(move |file| file.grant.iter_mut().for_each(count)).await?)
    }
}

fn parse(wire: v1::FetchOfflineGrantResponse) -> Result<Grant, Refusal> {
    let key = |bytes: &[u8]| {
        (!bytes.is_empty()).then(|| bytes.try_into().map(ClusterUnlockKey)).transpose()
    };
    let neighbour = |wire: v1::OfflineNeighbour| {
        Ok::<_, Invalid>(Neighbour {
            join_key: wire.join_key.as_slice().try_into()?,
            address: wire.address.parse()?,
            unlock_key: key(&wire.unlock_key)?,
            name: wire.name,
        })
    };
    Ok(Grant {
        version: wire.version,
        limit: duration_from_wire(wire.limit)?,
        own_key: key(&wire.own_key)?,
        neighbours: wire.neighbours.into_iter().map(neighbour).collect::<Result<_, _>>()?,
        heard: Timestamp::now(),
        spent: Duration::ZERO,
    })
}
