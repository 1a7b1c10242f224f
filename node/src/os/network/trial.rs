//! Tries other settings on a running node. They are saved only when the cluster has confirmed them, over them. So the
//! node goes back by itself, also after a crash or a power cut.

use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use hearth_client::Client;
use hearth_model::format_duration;
use hearth_nodefile::Network;
use hearth_proto::v1::GetInfoRequest;
use hearth_supervisor::Context;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, sleep_until};

use crate::os::{Platform, time};
use crate::state::Layout;

/// For the answer to leave by the old settings.
const LAST_REPLY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Trials {
    last: Mutex<Option<Trial>>,
    begun: Notify,
}

struct Trial {
    id: u64,
    settings: Network,
    limit: Duration,
    state: State,
    /// Whether a confirmation has come since the settings were applied. That one may have been on its way before.
    was_asked: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    Saved,
    Undone,
}

/// Writes `network`, after `disk` has.
pub(crate) async fn run(platform: Platform, context: Context) -> anyhow::Result<()> {
    context.healthy();
    loop {
        platform.network_trials.begun.notified().await;
        sleep(LAST_REPLY).await;
        let last = &platform.network_trials.last;
        let Some((id, settings, limit)) =
            last.lock().await.as_ref().map(|trial| (trial.id, trial.settings.clone(), trial.limit))
        else {
            continue;
        };
        tracing::warn!("trying other network settings, for up to {}", format_duration(limit));
        let (former, end) = (platform.network.send_replace(settings), Instant::now() + limit);
        tokio::select! {
            () = sleep_until(end) => {}
            // Only after this one is saved. The notice is passed on.
            () = platform.network_trials.begun.notified() => platform.network_trials.begun.notify_one(),
        }
        if let Some(trial) = last
            .lock()
            .await
            .as_mut()
            .filter(|trial| trial.id == id && trial.state == State::Running)
        {
            tracing::warn!(
                "the cluster has not confirmed the new network settings, so the former ones are back"
            );
            platform.network.send_replace(former);
            trial.state = State::Undone;
        }
    }
}

impl Platform {
    /// It can be repeated. Returns whether the settings are others than the node has.
    pub async fn try_network(
        &self,
        id: u64,
        settings: Network,
        limit: Duration,
    ) -> anyhow::Result<bool> {
        let mut last = self.network_trials.last.lock().await;
        match &*last {
            Some(trial) if trial.id == id => return Ok(true),
            Some(Trial { state: State::Running, .. }) => bail!("is still trying other settings"),
            _ if *self.network.borrow() == settings => return Ok(false),
            _ => {}
        }
        // The system that it would fall back to may not be able to read them.
        ensure!(!crate::os::trial::is_uncommitted(), "is trying an update");
        *last = Some(Trial { id, settings, limit, state: State::Running, was_asked: false });
        self.network_trials.begun.notify_one();
        Ok(true)
    }

    /// Saves the settings on trial, if a new connection by them reaches a curator. Returns why it has not yet.
    pub async fn confirm_network(&self, id: u64) -> anyhow::Result<Option<String>> {
        const GONE: &str = "has gone back to its former settings";
        let (node, last) = (self.node.wait().await, &self.network_trials.last);
        {
            let mut last = last.lock().await;
            let trial = last
                .as_mut()
                .filter(|trial| trial.id == id && trial.state != State::Undone)
                .context(GONE)?;
            if trial.state == State::Saved {
                return Ok(None);
            }
            let is_applied = *self.applied_network.borrow() == trial.settings;
            if !std::mem::replace(&mut trial.was_asked, is_applied) {
                return Ok(Some("it has yet to apply the settings".into()));
            }
        }
        // The connection that has brought this question may be from before the change.
        if node.curator.get().is_none() {
            let client = Client::new(time::cluster(node, false).context("knows no curator")?);
            let call = client.call("GetInfo", async |curator| {
                curator.cluster().get_info(GetInfoRequest {}).await
            });
            if let Err(refusal) = call.await {
                return Ok(Some(refusal.message));
            }
        }
        let mut last = last.lock().await;
        let trial = last
            .as_mut()
            .filter(|trial| trial.id == id && trial.state != State::Undone)
            .context(GONE)?;
        let settings = trial.settings.clone();
        node.disk
            .with(move |layout: &Layout| layout.save_network(&settings))
            .await
            .context("cannot save the settings")?;
        trial.state = State::Saved;
        tracing::info!("the new network settings are saved");
        Ok(None)
    }
}
