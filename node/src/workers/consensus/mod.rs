//! Keeps this node's part in the consensus as the cluster wants it. Most nodes have no part.
//!
//! The node saves a roster before it confirms the roster. It gives up its data only when a curator knows that the
//! node has left. It erases the data only when it will no longer be a member.

mod backups;
mod bootstrap;
mod handover;
mod integrity;
mod member;
mod summons;

use std::time::Duration;

use anyhow::ensure;
pub(crate) use backups::latest as latest_backup;
use hearth_client::Client;
use hearth_curator::{FORMAT_LEVEL, StoreKeys};
use hearth_model::{Reason, Refusal, RosterVersion, Stage};
use hearth_proto::convert::list_from_wire;
use hearth_proto::v1::{ConfirmRosterRequest, FetchRosterRequest, FetchRosterResponse, Membership};
use hearth_supervisor::{Backoff, Context};
pub(super) use member::Member;
use member::{Condition, LearnerCopy};
use tonic::{Response, Status};

use crate::config::BootstrapData;
use crate::etcd::superseded;
use crate::net::Port;
use crate::session::{Assignment, Inbox};
use crate::state::{Configuration, EtcdNote, OldData, Roster, StoreAccess, StoreFault};
use crate::status::Topic;

/// The generation of the roster that this node is in, or 0. The roster itself has keys, and is fetched.
pub(super) struct Generation(u64);

impl From<&Assignment> for Generation {
    fn from(assignment: &Assignment) -> Self {
        Self(assignment.message.roster_generation)
    }
}

#[derive(Clone)]
pub(super) struct Consensus {
    pub inbox: Inbox<Generation>,
    pub member: Member,
    /// On a first node, what its cluster is made from.
    pub bootstrap: Option<BootstrapData>,
    pub port: Port,
}

/// Starts and stops the member's runnables.
struct Controller {
    member: Member,
    inbox: Inbox<Generation>,
    context: Context,
    /// While etcd runs: whether its timing is fit for peers.
    running: Option<bool>,
}

pub(super) async fn run(worker: Consensus, context: Context) -> anyhow::Result<()> {
    let Consensus { mut inbox, member, bootstrap, port } = worker;
    // What an earlier run of this runnable has known does not count.
    let member = Member { state: Default::default(), ..member };
    if member.storage.vault().store.is_some() {
        let note = member.storage.disk().with(EtcdNote::read).await?;
        member.note(|condition| condition.fault = note.fault);
        member.peers.etcd_version.send_replace(note.etcd_version);
    }
    let (status, mut directory) = (member.status.clone(), member.cluster.directory.subscribe());
    let mut conditions = member.state.condition.subscribe();
    let mut controller =
        Controller { member, inbox: inbox.clone(), context: context.clone(), running: None };
    context.healthy();
    if let Some(data) = bootstrap.filter(|_| controller.is_enrolling()) {
        Box::pin(controller.bootstrap(data, port.address().await)).await?;
    }
    controller.member.start_curator();
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(4));
    loop {
        conditions.mark_unchanged();
        controller.adjust().await?;
        let outcome = match inbox.current() {
            Some((connection, generation)) => {
                controller.follow(&connection.client, generation).await
            }
            None => Ok(()),
        };
        // That there is no curator is for the session to say.
        let is_silence =
            |error: &anyhow::Error| error.downcast_ref().is_some_and(Refusal::is_unanswered);
        let problem = outcome.as_ref().err().filter(|error| !is_silence(error));
        status.note(Topic::Roster, problem.map(|error| format!("{error:#}")));
        if outcome.is_ok() {
            backoff.reset();
        }
        tokio::select! {
            () = inbox.changed() => {}
            _ = directory.changed() => {}
            _ = conditions.changed() => {}
            () = tokio::time::sleep(backoff.next_delay()), if outcome.is_err() => {}
        }
    }
}

impl Controller {
    fn is_enrolling(&self) -> bool {
        self.member.storage.configuration().intent.is_some()
    }

    /// Starts, restarts or stops etcd by what is on disk.
    async fn adjust(&mut self) -> anyhow::Result<()> {
        let joins = self.member.state.condition.borrow().joins.is_some();
        let can_start = |store: &StoreAccess| store.created || joins || self.is_enrolling();
        let store = self.member.storage.vault().store.filter(can_start);
        let roster = self
            .member
            .cluster
            .roster()
            .filter(|roster| store.is_some_and(|store| store.epoch == roster.epoch));
        let fault = self.member.state.condition.borrow().fault;
        if let Some(fault) = fault {
            self.member.status.note(Topic::Store, Some(fault.describe()));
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
                self.member.status.note(topic, None);
            }
        }
    }

    async fn follow(
        &mut self,
        client: &Client,
        Generation(listed): Generation,
    ) -> anyhow::Result<()> {
        let storage = self.member.storage.clone();
        let layout = storage.seal().disk.layout();
        let has_remains = storage.configuration().roster.is_some()
            || storage.vault().store.is_some()
            || layout.has_etcd_data();
        if listed == 0 && !has_remains {
            return Ok(());
        }
        let fetch = async |curator: hearth_client::Connection| {
            curator.membership().fetch_roster(FetchRosterRequest {}).await
        };
        let offer = self.call(client, "FetchRoster", fetch).await?;
        let Some(membership) = &offer.membership else {
            return self.end_membership(client, &offer).await;
        };
        let stage = self.accept(client, &offer, membership).await?;
        self.adjust().await?;

        let is_created = storage.vault().store.is_some_and(|store| store.created);
        let condition @ Condition { is_lost, fault, learner, .. } =
            &self.member.state.condition.borrow().clone();
        let has_no_vote = stage == Stage::Voter && (!is_created || condition.is_removed());
        let rejoin = *is_lost || fault.is_some() || has_no_vote;
        // A learner that confirms is promoted, and from then on its data must never be made anew.
        if stage == Stage::Learner && !rejoin && !(is_created && *learner == LearnerCopy::Matches) {
            return Ok(());
        }
        let Membership { epoch, since, generation, .. } = *membership;
        let request =
            ConfirmRosterRequest { epoch, since, generation, format_level: FORMAT_LEVEL, rejoin };
        let confirm = async |curator: hearth_client::Connection| {
            curator.membership().confirm_roster(request).await
        };
        Ok(self.call(client, "ConfirmRoster", confirm).await.map(drop)?)
    }

    /// Saves the store key and then the roster, and returns this member's stage.
    async fn accept(
        &mut self,
        client: &Client,
        offer: &FetchRosterResponse,
        membership: &Membership,
    ) -> anyhow::Result<Stage> {
        let storage = self.member.storage.clone();
        let (roster, stage) = (Roster::from_wire(membership)?, membership.stage.parse()?);
        let (epoch, since, keys) =
            (membership.epoch, membership.since, StoreKeys::from_wire(&membership.store_keys)?);
        if storage.vault().store.is_none_or(|store| (store.epoch, store.since) != (epoch, since)) {
            ensure!(
                membership.format_level <= FORMAT_LEVEL,
                "the store is at format level {}, and this release serves only up to {FORMAT_LEVEL}; upgrade hearthd",
                membership.format_level
            );
            self.end_membership(client, offer).await?;
            // A node that could not run etcd says so now, and takes no secrets.
            crate::etcd::find(self.member.options.etcd.as_deref())?;
            storage
                .change_vault(move |vault| {
                    vault.store = Some(StoreAccess { keys, created: false, epoch, since })
                })
                .await?;
        }
        let version @ RosterVersion { generation, .. } = roster.version();
        self.member.cluster.directory.change(|directory| directory.see_roster(version));
        let Configuration { roster: saved, identity, .. } = storage.configuration();
        if saved.as_ref().is_none_or(|saved| saved.version() < version) {
            // No second voter comes before this member has saved a roster with it. So the disk has been put back, and
            // etcd may have gone on alone. That etcd might never answer again, so `integrity` cannot be waited for.
            let has_second_voter =
                roster.members.len() > 1 && roster.key_of(identity.node_id).is_none();
            if has_second_voter && saved.is_some_and(|saved| saved.is_sole()) {
                self.member.record_fault(StoreFault::Stale).await?;
            }
            storage.reseal(|configuration| configuration.roster = Some(roster)).await?;
            hearth_faults::point(format_args!("membership {generation}: roster saved"));
        }
        if stage == Stage::Learner {
            let joins = Some(list_from_wire(&membership.etcd_members)?);
            self.member.note(|condition| condition.joins = joins);
        }
        Ok(stage)
    }

    async fn end_membership(
        &mut self,
        client: &Client,
        offer: &FetchRosterResponse,
    ) -> anyhow::Result<()> {
        let Member { options, status, storage, cluster, peers, .. } = self.member.clone();
        let condition = self.member.state.condition.borrow().clone();
        let is_stale = condition.fault == Some(StoreFault::Stale) || cluster.was_alone_earlier();
        let store = storage.vault().store.filter(|store| store.created);
        let is_restored = |store: &StoreAccess| store.epoch < cluster.directory.get().epoch;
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
                    || peers.is_rejected_by_members().await,
                "a curator of an earlier release says that this node is not a member, and too few members \
                 confirm that; this member keeps its data. Upgrade the other members"
            );
        }
        self.stop().await;
        if let Some(store) = store.filter(|_| is_in_doubt)
            && let Some(backup) = superseded::save(&options, &storage).await?
            && is_stale
            && !is_restored(&store)
        {
            handover::hand_over_nodes(client, &backup, &store.keys).await?;
        }
        let stays = offer.wanted || offer.membership.is_some();
        let is_learner = condition.joins.is_some() && condition.learner != LearnerCopy::Matches;
        let remains = match stays {
            true if is_learner && !has_asked => OldData::Discard,
            true => OldData::MoveAside,
            false => OldData::Erase,
        };
        storage.seal().erase_membership(Some(&storage), remains).await?;
        self.member.note(|condition| *condition = Condition::default());
        status.note(Topic::Store, None);
        peers.etcd_version.send_replace(None);
        Ok(())
    }

    /// A call that is given up when a new assignment comes, or the connection ends.
    async fn call<T, Call>(
        &self,
        client: &Client,
        name: &str,
        call: impl Fn(hearth_client::Connection) -> Call,
    ) -> Result<T, Refusal>
    where
        Call: Future<Output = Result<Response<T>, Status>>,
    {
        let mut inbox = self.inbox.clone();
        inbox.current();
        tokio::select! {
            outcome = client.call(name, call) => outcome,
            () = inbox.changed() => Err(Refusal::new(Reason::Unavailable, "the assignment has changed")),
        }
    }
}
