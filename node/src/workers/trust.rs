//! Follows the cluster's successions, and replaces the node's unlock key when a rotation asks for that.
//!
//! A new key is on disk before the cluster hears of it. The old key goes on working until the cluster says that
//! everyone who might give it has the new one. So the node opens after a power cut at any step.

use std::time::Duration;

use anyhow::ensure;
use hearth_client::Client;
use hearth_model::Refusal;
use hearth_proto::v1::{self, ReplaceUnlockKeyRequest};
use hearth_supervisor::{Backoff, Context};
use tokio::sync::watch;

use super::Updates;
use crate::session::{Assignment, Inbox, ReportPart};
use crate::state::{KeyVersion, Storage};
use crate::status::{StatusBoard, Topic};

/// A curator's answer can be newer than its last assignment, so one difference means nothing.
const TRIES_TO_FOLLOW: u32 = 3;

pub(super) struct Order {
    /// Of the last succession, or 0.
    version: u64,
    key: KeyVersion,
    /// The key that the cluster has.
    held: KeyVersion,
    held_id: Option<[u8; 8]>,
    has_rotated: bool,
}

#[derive(Default, PartialEq)]
pub(super) struct KeepsOldKey(bool);

#[derive(Clone)]
pub(super) struct Trust {
    pub inbox: Inbox<Option<Order>>,
    pub storage: Storage,
    pub status: StatusBoard,
    pub updates: Option<Updates>,
    pub report: watch::Sender<KeepsOldKey>,
    /// The last key of another copy of this disk that the node has replaced with its own. It does that once, or two
    /// clones would take turns for ever.
    pub displaced: Option<[u8; 8]>,
}

impl From<&Assignment> for Option<Order> {
    fn from(Assignment { message, .. }: &Assignment) -> Self {
        let order = message.trust.as_ref()?;
        let key = KeyVersion { epoch: message.epoch, rotation: order.rotation };
        let held = KeyVersion { epoch: order.held_epoch, rotation: order.held_rotation };
        let held_id = order.held_key_id.as_slice().try_into().ok();
        Some(Order { version: order.version, key, held, held_id, has_rotated: order.step != 0 })
    }
}

impl ReportPart for KeepsOldKey {
    fn write(&self, report: &mut v1::Report) {
        report.trust.get_or_insert_default().keeps_old_key = self.0;
    }
}

pub(super) async fn run(mut worker: Trust, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let (mut backoff, mut tries) =
        (Backoff::new(Duration::from_millis(100), Duration::from_secs(15)), 0);
    loop {
        let outcome = match worker.inbox.current() {
            Some((connection, Some(order))) => {
                Box::pin(worker.follow(&connection.client, &order, tries)).await
            }
            _ => Ok(true),
        };
        // That there is no curator is for the session to say.
        let is_silence =
            |error: &&anyhow::Error| error.downcast_ref().is_some_and(Refusal::is_unanswered);
        let problem = outcome.as_ref().err().filter(|error| !is_silence(error));
        worker.status.note(
            Topic::Trust,
            problem.map(|error| format!("cannot follow the cluster's keys: {error:#}")),
        );
        let is_done = matches!(outcome, Ok(true));
        tries = if is_done { 0 } else { tries + 1 };
        if is_done {
            backoff.reset();
        }
        tokio::select! {
            () = worker.inbox.changed() => {}
            () = tokio::time::sleep(backoff.next_delay()), if !is_done => {}
        }
    }
}

impl Trust {
    /// Returns whether nothing is left to do.
    async fn follow(&mut self, client: &Client, order: &Order, tries: u32) -> anyhow::Result<bool> {
        // A succession that changes no CA can be left out, and a restore by an earlier release may make one such.
        if !self.save_successions(client, order.version).await? && order.has_rotated {
            ensure!(
                tries < TRIES_TO_FOLLOW,
                "the last succession is not signed by a key that this node knows; run `ctl ca rotate --recovery-key FILE`"
            );
            return Ok(false);
        }
        self.replace_unlock_key(client, order).await
    }

    /// Returns whether the node has the one of this version.
    async fn save_successions(&self, client: &Client, version: u64) -> anyhow::Result<bool> {
        let saved = self.storage.configuration().identity.anchor;
        if version == 0 || saved.as_ref().is_some_and(|anchor| anchor.version() == version) {
            return Ok(true);
        }
        let Some(anchor) = client.follow_successions().await? else { return Ok(false) };
        if saved.as_ref() != Some(&anchor) {
            let (new, pin) = (anchor.clone(), anchor.statement().ca.pin());
            self.storage.reseal(|configuration| configuration.identity.trust_in(new)).await?;
            hearth_faults::point(format_args!("trust: succession saved"));
            if saved.is_some_and(|old| old.cas() != anchor.cas()) {
                tracing::info!(
                    "this node now trusts {}",
                    hearth_proto::convert::list_to_wire(anchor.cas().pins()).join(" and ")
                );
            }
            self.status.trust(Some(pin));
        }
        Ok(anchor.version() == version)
    }

    /// Returns whether only the latest key opens the node.
    async fn replace_unlock_key(&mut self, client: &Client, order: &Order) -> anyhow::Result<bool> {
        let (configuration, wanted) = (self.storage.configuration(), order.key);
        let own = configuration.wrapped_key.as_ref().map(|wrapped| wrapped.version);
        // A restored cluster has only an earlier key, so a node that has ever replaced its key does so again.
        if own.map_or(wanted.rotation > 0, |own| own < wanted) {
            // The system that the node would fall back to may not open with a replaced key.
            if configuration.identity.anchor.is_none()
                || self.updates.as_ref().is_some_and(Updates::is_on_trial)
            {
                return Ok(false);
            }
            self.storage.add_unlock_key(wanted).await?;
            hearth_faults::point(format_args!("trust: unlock key made"));
        }
        let Some(wrapped) = self.storage.configuration().wrapped_key else { return Ok(true) };
        let key = self.storage.unlock_key();
        // A copy of this disk may have made its own key for the same rotation.
        let of_a_copy = order.held_id.filter(|id| {
            order.held == wrapped.version && *id != key.0.id() && Some(*id) != self.displaced
        });
        if !wrapped.keeps_old_keys() && order.held >= wrapped.version && of_a_copy.is_none() {
            return Ok(true);
        }
        let KeyVersion { epoch, rotation } = wrapped.version;
        let replace = client.call("ReplaceUnlockKey", |curator| {
            let request = ReplaceUnlockKeyRequest {
                epoch,
                rotation,
                cluster_unlock_key: key.0.expose().into(),
            };
            async move { curator.authority().replace_unlock_key(request).await }
        });
        let is_everywhere = replace.await?.is_everywhere;
        self.displaced = of_a_copy.or(self.displaced);
        if is_everywhere && wrapped.keeps_old_keys() {
            let drop_old = |configuration: &mut crate::state::Configuration| {
                configuration.wrapped_key.iter_mut().for_each(|wrapped| wrapped.drop_old_keys())
            };
            self.storage.reseal(drop_old).await?;
            tracing::info!("this node has replaced its unlock key");
        }
        let keeps = KeepsOldKey(!is_everywhere && wrapped.keeps_old_keys());
        self.report.send_if_modified(|old| std::mem::replace(old, keeps) != *old);
        Ok(is_everywhere)
    }
}
