//! Keeps this node's part in the consensus as the cluster wants it: none, on most nodes.
//!
//! It saves a roster before it confirms it. It gives its data up only on the word of a curator that knows of
//! its leaving, and erases it only when it is to be a member no more.

use std::time::Duration;

use anyhow::ensure;
use hearth_client::Connection;
use hearth_curator::{FORMAT_LEVEL, StoreKeys};
use hearth_model::{Reason, Refusal, RosterVersion, Stage};
use hearth_proto::convert::list_from_wire;
use hearth_proto::v1::{ConfirmRosterRequest, FetchRosterRequest, FetchRosterResponse, Membership};
use hearth_supervisor::{Backoff, Context};
use tonic::{Response, Status};

use super::member::{Condition, LearnerCopy, Member};
use super::{Link, Unlocked, superseded};
use crate::disk::{EtcdNote, Layout, Roster, Seal, Storage, StoreAccess, StoreFault};
use crate::status::Topic;
use crate::{Daemon, peers};

/// What becomes of etcd's data when a spell as a member ends.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Remains {
    Erase,
    /// It may be all that shows what went wrong. It goes when the node loses the role.
    MoveAside,
    /// It is only a learner's, and must not take the place of what was moved aside before.
    Discard,
}

struct Keeper {
    member: Member,
    context: Context,
    /// While etcd runs: whether its timing is fit for peers.
    running: Option<bool>,
}

/// Reads `link` and `directory`.
pub(super) async fn run(
    (daemon, unlocked): (Daemon, Unlocked),
    context: Context,
) -> anyhow::Result<()> {
    let member = Member::new(daemon.clone(), unlocked.clone());
    if unlocked.storage.vault().store.is_some() {
        let note = daemon.disk.with(EtcdNote::read).await?;
        member.note(|condition| condition.fault = note.fault);
        daemon.peers.etcd_version.send_replace(note.etcd_version);
    }
    let (mut links, mut directory, mut conditions) =
        (unlocked.link.subscribe(), daemon.directory.subscribe(), member.condition.subscribe());
    let mut keeper = Keeper { member, context: context.clone(), running: None };
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(4));
    context.healthy();
    loop {
        conditions.mark_unchanged();
        keeper.adjust().await?;
        let link = links.borrow_and_update().clone();
        let outcome = match link {
            Some(link) => keeper.follow(&link).await,
            None => Ok(()),
        };
        // That there is no curator is for `presence` to say.
        let is_silence = |error: &anyhow::Error| {
            error.downcast_ref().is_some_and(|refusal: &Refusal| {
                matches!(refusal.reason, Reason::Unavailable | Reason::TimedOut)
            })
        };
        let problem = outcome.as_ref().err().filter(|error| !is_silence(error));
        daemon.status.note(Topic::Roster, problem.map(|error| format!("{error:#}")));
        if outcome.is_ok() {
            backoff.reset();
        }
        tokio::select! {
            _ = links.changed() => {}
            _ = directory.changed() => {}
            _ = conditions.changed() => {}
            () = tokio::time::sleep(backoff.next_delay()), if outcome.is_err() => {}
        }
    }
}

impl Keeper {
    /// Starts, restarts or stops etcd by what is on disk.
    async fn adjust(&mut self) -> anyhow::Result<()> {
        let (unlocked, joins) =
            (&self.member.unlocked, self.member.condition.borrow().joins.is_some());
        let can_start = |store: &StoreAccess| {
            store.created || joins || unlocked.bootstrap.is_some() && store.since == 1
        };
        let store = unlocked.storage.vault().store.filter(can_start);
        let roster = self
            .member
            .daemon
            .roster()
            .filter(|roster| store.is_some_and(|store| store.epoch == roster.epoch));
        let fault = self.member.condition.borrow().fault;
        if let Some(fault) = fault {
            self.member.daemon.status.note(Topic::Store, Some(fault.describe()));
        }
        // A stale etcd leads a cluster of its own, and would disturb the real one.
        let roster = roster.filter(|_| fault != Some(StoreFault::Stale));
        let wanted = roster.map(|roster| !roster.is_sole());
        // A member that is alone again gains nothing by a restart.
        if wanted == self.running || (wanted, self.running) == (Some(false), Some(true)) {
            return Ok(());
        }
        self.stop().await;
        if let Some(has_peers) = wanted {
            self.context.spawn_group(self.member.group(has_peers))?;
        }
        self.running = wanted;
        Ok(())
    }

    async fn stop(&mut self) {
        if self.running.take().is_some() {
            self.context.stop_child("etcd").await;
            for topic in [Topic::Etcd, Topic::Records, Topic::Backup] {
                self.member.daemon.status.note(topic, None);
            }
        }
    }

    async fn follow(&mut self, link: &Link) -> anyhow::Result<()> {
        let storage = self.member.unlocked.storage.clone();
        let layout = storage.seal().disk.layout();
        let has_remains = storage.configuration().roster.is_some()
            || storage.vault().store.is_some()
            || layout.has_etcd_data();
        if link.roster_generation == 0 && !has_remains {
            return Ok(());
        }
        let fetch = async |curator: Connection| {
            curator.membership().fetch_roster(FetchRosterRequest {}).await
        };
        let offer = self.call(link, "FetchRoster", fetch).await?;
        let Some(membership) = &offer.membership else {
            return self.end_spell(link, &offer).await;
        };
        let stage = self.accept(link, &offer, membership).await?;
        self.adjust().await?;

        let is_created = storage.vault().store.is_some_and(|store| store.created);
        let condition @ Condition { is_lost, fault, learner, .. } =
            &self.member.condition.borrow().clone();
        let has_no_vote = stage == Stage::Voter && (!is_created || condition.is_removed());
        let rejoin = *is_lost || fault.is_some() || has_no_vote;
        // A learner that confirms is promoted, and from then on its data must never be made anew.
        if stage == Stage::Learner && !rejoin && !(is_created && *learner == LearnerCopy::Matches) {
            return Ok(());
        }
        let Membership { epoch, since, generation, .. } = *membership;
        let request =
            ConfirmRosterRequest { epoch, since, generation, format_level: FORMAT_LEVEL, rejoin };
        let confirm =
            async |curator: Connection| curator.membership().confirm_roster(request).await;
        Ok(self.call(link, "ConfirmRoster", confirm).await.map(drop)?)
    }

    /// Saves the store key and then the roster, and returns this member's stage.
    async fn accept(
        &mut self,
        link: &Link,
        offer: &FetchRosterResponse,
        membership: &Membership,
    ) -> anyhow::Result<Stage> {
        let storage = self.member.unlocked.storage.clone();
        let (roster, stage) = (Roster::from_wire(membership)?, membership.stage.parse()?);
        let (epoch, since, keys) =
            (membership.epoch, membership.since, StoreKeys::from_wire(&membership.store_keys)?);
        if storage.vault().store.is_none_or(|store| (store.epoch, store.since) != (epoch, since)) {
            ensure!(
                membership.format_level <= FORMAT_LEVEL,
                "the store is at format level {}, and this release serves only up to {FORMAT_LEVEL}; upgrade hearthd",
                membership.format_level
            );
            self.end_spell(link, offer).await?;
            // A node that could not run etcd says so now, and takes no secrets.
            crate::etcd::find(self.member.daemon.options.etcd.as_deref())?;
            storage
                .change_vault(move |vault| {
                    vault.store = Some(StoreAccess { keys, created: false, epoch, since })
                })
                .await?;
        }
        let version @ RosterVersion { generation, .. } = roster.version();
        self.member.daemon.directory.change(|directory| directory.see_roster(version));
        if storage.configuration().roster.is_none_or(|saved| saved.version() < version) {
            storage.reseal(|configuration| configuration.roster = Some(roster)).await?;
            hearth_faults::point(format_args!("membership {generation}: roster saved"));
        }
        if stage == Stage::Learner {
            let joins = Some(list_from_wire(&membership.etcd_members)?);
            self.member.note(|condition| condition.joins = joins);
        }
        Ok(stage)
    }

    async fn end_spell(&mut self, link: &Link, offer: &FetchRosterResponse) -> anyhow::Result<()> {
        let (daemon, storage) = (self.member.daemon.clone(), self.member.unlocked.storage.clone());
        let condition = self.member.condition.borrow().clone();
        let is_stale = condition.fault == Some(StoreFault::Stale) || was_alone_earlier(&daemon);
        let store = storage.vault().store.filter(|store| store.created);
        let is_restored = |store: &StoreAccess| store.epoch < daemon.directory.get().epoch;
        // A curator of an earlier release cannot show what it knows.
        let is_in_doubt = is_stale || offer.epoch == 0 || store.as_ref().is_some_and(is_restored);
        if let Some(store) = store.as_ref().filter(|_| !is_in_doubt) {
            ensure!(
                offer.epoch > store.epoch || offer.left_roster > store.since,
                "a curator does not know that this node became a member, so its records are older than this \
                 member's; this member keeps its data"
            );
        }
        let has_asked = condition.is_lost || condition.fault.is_some();
        if let Some(store) = store.as_ref().filter(|store| !is_restored(store))
            && offer.epoch == 0
            && !is_stale
            && !has_asked
        {
            ensure!(
                offer.membership.as_ref().is_some_and(|new| new.since > store.since)
                    || peers::is_disowned(&daemon).await,
                "a curator of an earlier release says that this node is no member, and too few members \
                 confirm that; this member keeps its data. Upgrade the other members"
            );
        }
        self.stop().await;
        if let Some(store) = store.filter(|_| is_in_doubt)
            && let Some(backup) = superseded::save(&daemon, &storage).await?
            && is_stale
            && !is_restored(&store)
        {
            superseded::hand_over_nodes(&link.client, &backup, &store.keys).await?;
        }
        let stays = offer.wanted || offer.membership.is_some();
        let is_learner = condition.joins.is_some() && condition.learner != LearnerCopy::Matches;
        let remains = match stays {
            true if is_learner && !has_asked => Remains::Discard,
            true => Remains::MoveAside,
            false => Remains::Erase,
        };
        erase_membership(storage.seal(), Some(&storage), remains).await?;
        self.member.note(|condition| *condition = Condition::default());
        daemon.status.note(Topic::Store, None);
        daemon.peers.etcd_version.send_replace(None);
        Ok(())
    }

    /// A call that is given up when the link that it was made on changes.
    async fn call<T, Call>(
        &self,
        link: &Link,
        name: &str,
        call: impl Fn(Connection) -> Call,
    ) -> Result<T, Refusal>
    where
        Call: Future<Output = Result<Response<T>, Status>>,
    {
        let mut links = self.member.unlocked.link.subscribe();
        tokio::select! {
            outcome = link.client.call(name, call) => outcome,
            _ = links.changed() => Err(Refusal::new(Reason::Unavailable, "the link has changed")),
        }
    }
}

/// Whether this is a sole member that has heard of a later roster. A sole member makes every roster itself,
/// so its disk has been put back.
pub(crate) fn was_alone_earlier(daemon: &Daemon) -> bool {
    daemon.roster().is_some_and(|roster| roster.is_sole()) && !daemon.is_alone()
}

/// Erases the other members' keys, etcd's data, and the store key. etcd must have stopped. A vault that
/// is not open keeps its store key, and never opens again.
pub(crate) async fn erase_membership(
    seal: &Seal,
    storage: Option<&Storage>,
    remains: Remains,
) -> anyhow::Result<()> {
    if let Some(roster) = seal.configuration().roster {
        seal.change(None, |sealed| sealed.configuration.roster = None).await?;
        tracing::info!("this node is no longer a consensus member, and erases what it had as one");
        hearth_faults::point(format_args!("membership {}: roster erased", roster.generation));
    }
    let store = storage.and_then(|storage| storage.vault().store);
    let has_served = store.is_none_or(|store| store.created);
    let clear = move |layout: &Layout| match remains {
        Remains::Erase => layout.erase_etcd(),
        Remains::Discard => layout.remove_etcd(),
        Remains::MoveAside => layout.move_etcd_aside(has_served),
    };
    seal.disk.with(clear).await?;
    if let Some(storage) = storage.filter(|storage| storage.vault().store.is_some()) {
        storage.change_vault(|vault| vault.store = None).await?;
    }
    Ok(())
}
