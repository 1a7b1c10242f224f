//! What enrolment hands on to the session and the workers.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hearth_client::Client;
use hearth_model::{Address, Refusal};
use tokio::sync::{Mutex, SetOnce};

use super::HeldCertificate;
use crate::config::BootstrapData;
use crate::state::{Layout, Storage};

/// Open storage, from unlock until the cluster suspends or decommissions the node.
#[derive(Clone)]
pub(crate) struct Unlocked {
    pub storage: Storage,
    /// There if the cluster has yet to be made.
    pub bootstrap: Option<BootstrapData>,
    /// There if one came with the unlock key.
    pub certificate: Option<HeldCertificate>,
    /// Whether it has opened under an offline grant.
    pub is_offline: bool,
    /// The client that enrolment connected. `session` reuses it, to save a handshake.
    pub client: Arc<Mutex<Option<Client>>>,
    /// The addresses to try when the directory's fail.
    pub fallback: Vec<Address>,
    /// `session` sets it when a curator says that the node is suspended or decommissioned.
    pub dismissal: Arc<SetOnce<Refusal>>,
}

impl Unlocked {
    /// Clears up once the node is up: its own node file, a join key that was made ahead, and what crashes have left.
    /// A node file that was `given` in the options stays.
    pub async fn clean_up(&self, given: Option<PathBuf>) -> anyhow::Result<()> {
        let storage = self.storage.clone();
        let clean_up = move |layout: &Layout| {
            let inode = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
            let identity = storage.configuration().identity;
            let is_unused = layout
                .load_node_file(&layout.node_file())
                .is_ok_and(|file| identity.is_foreign(&file));
            if !is_unused && given.is_none_or(|given| inode(&given) != inode(&layout.node_file())) {
                layout.files.remove(&layout.node_file())?;
            }
            layout.files.remove(&layout.join_key())?;
            Ok(layout.sweep()?)
        };
        self.storage.disk().with(clean_up).await
    }
}
