//! The role server: what a node runs while its storage is open.

mod answers;
pub(crate) mod backups;
mod certificate;
mod consensus;
mod files;
mod integrity;
mod member;
mod presence;
mod sealing;
pub(crate) mod services;
pub(crate) mod superseded;

use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

pub(crate) use certificate::HeldCertificate;
pub(crate) use consensus::{Remains, erase_membership, was_alone_earlier};
use hearth_client::Client;
use hearth_model::{Address, Refusal};
use hearth_nodefile::NodeFile;
use hearth_supervisor::{Context, Latest, runnable};
use tokio::sync::{Mutex, SetOnce};

use crate::disk::{Layout, Storage};
use crate::{BootstrapData, Daemon};

/// What enrolment hands to the role server.
pub(crate) struct Unlocking {
    pub storage: Storage,
    /// Given when the cluster has yet to be made, or its making was cut off.
    pub bootstrap: Option<BootstrapData>,
    /// Given if one came with the unlock key.
    pub certificate: Option<HeldCertificate>,
    /// What called with the join key, until `presence` takes it over.
    pub client: Mutex<Option<Client>>,
    /// The addresses to try when the directory's fail.
    pub fallback: Vec<Address>,
    /// Written by `presence`: there while the node attends a curator.
    pub link: Latest<Link>,
}

#[derive(Clone)]
pub(crate) struct Link {
    /// Calls with the node's certificate.
    client: Client,
    /// As in the assignment.
    roster_generation: u64,
    orders: sealing::Orders,
    services: services::Wanted,
}

/// One spell of open storage. It lasts until the cluster dismisses the node.
#[derive(Clone)]
pub(crate) struct Unlocked(Arc<(Unlocking, SetOnce<Refusal>)>);

impl Unlocked {
    pub fn new(unlocking: Unlocking) -> Self {
        Self(Arc::new((unlocking, SetOnce::new())))
    }

    /// Resolves when a curator has said that the node is suspended or decommissioned.
    pub async fn dismissal(&self) -> Refusal {
        self.0.1.wait().await.clone()
    }

    fn dismiss(&self, refusal: Refusal) {
        // The first dismissal is the one that counts.
        let _ = self.0.1.set(refusal);
    }
}

impl Deref for Unlocked {
    type Target = Unlocking;

    fn deref(&self) -> &Unlocking {
        &self.0.0
    }
}

/// Reads `unlocked`.
pub(crate) async fn run(daemon: Daemon, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let mut changes = daemon.unlocked.subscribe();
    loop {
        if let Some(unlocked) = changes.borrow_and_update().clone() {
            context.spawn(
                "consensus",
                runnable(&(daemon.clone(), unlocked.clone()), consensus::run),
            )?;
            context
                .spawn("sealing", runnable(&(daemon.clone(), unlocked.clone()), sealing::run))?;
            context.spawn(
                "presence",
                runnable(&presence::Presence::new(&daemon, unlocked.clone()), presence::run),
            )?;
            if !daemon.disk.is_simulated() {
                context
                    .spawn("files", runnable(&(daemon.clone(), unlocked.clone()), files::run))?;
            }
            context.spawn("services", runnable(&(daemon.clone(), unlocked), services::run))?;
        }
        changes.changed().await?;
        context.stop_child("services").await;
        context.stop_child("files").await;
        context.stop_child("presence").await;
        context.stop_child("sealing").await;
        context.stop_child("consensus").await;
        daemon.status.clear_notes();
    }
}

/// Clears up once the node is up: its own node file, a join key that was made ahead, and what crashes have left.
async fn tidy(daemon: &Daemon, storage: &Storage) -> anyhow::Result<()> {
    let (given, storage) = (daemon.options.node_file.clone(), storage.clone());
    let tidy = move |layout: &Layout| {
        let inode = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let identity = storage.configuration().identity;
        let is_unused =
            NodeFile::load(&layout.node_file()).is_ok_and(|file| identity.is_foreign(&file));
        if !is_unused && given.is_none_or(|given| inode(&given) != inode(&layout.node_file())) {
            hearth_files::remove(&layout.node_file())?;
        }
        hearth_files::remove(&layout.join_key())?;
        Ok(layout.sweep()?)
    };
    daemon.disk.with(tidy).await
}
