//! The disk key, and which cluster unlock keys give it.
//!
//! At first it is derived from the node's two unlock keys. A rotation replaces both, and the disk key stays: the
//! configuration then has a copy of it for each cluster unlock key that is to work. So one atomic write changes
//! which keys open the node, and no data is encrypted again.

use hearth_pki::{Bytes, ClusterUnlockKey, NodeUnlockKey, PrivateKey, RestoreScope, SecretKey};
use serde::{Deserialize, Serialize};

use super::Configuration;

const COPY: &[u8] = b"hearth disk key";
const LATEST: &[u8] = b"hearth latest unlock key";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WrappedKey {
    pub version: KeyVersion,
    /// The disk key under each cluster unlock key, the latest last.
    copies: Vec<Bytes>,
    /// Likewise, under the key that a restore works out from the recovery key.
    for_restore: Option<Bytes>,
    /// The latest cluster unlock key, under the disk key. It is here until the cluster surely has it, and for the envelope.
    latest: Bytes,
    /// It came from the first node unlock key.
    offline_key: SecretKey,
}

/// The rotation for which the latest cluster unlock key was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct KeyVersion {
    pub epoch: u64,
    pub rotation: u64,
}

/// What a node has only while its storage is open.
#[derive(Clone)]
pub(super) struct OpenKeys {
    pub disk_key: SecretKey,
    pub opened_with: ClusterUnlockKey,
    pub node_key: PrivateKey,
}

impl WrappedKey {
    /// Whether an earlier cluster unlock key still opens the node.
    pub fn keeps_old_keys(&self) -> bool {
        self.copies.len() > 1
    }

    pub fn drop_old_keys(&mut self) {
        self.copies.drain(..self.copies.len().saturating_sub(1));
    }
}

impl Configuration {
    /// `None` if the key is known not to open the node. Before any rotation, only the vault can show that.
    pub fn disk_key(&self, key: &ClusterUnlockKey) -> Option<SecretKey> {
        let derived = self.node_unlock_key.disk_key(key);
        let Some(wrapped) = &self.wrapped_key else { return Some(derived) };
        let mut copies = wrapped.copies.iter().chain(&wrapped.for_restore);
        copies.find_map(|copy| derived.decrypt(&copy.0, COPY).ok()?.as_slice().try_into().ok())
    }

    /// For `boot/offline`.
    pub fn offline_key(&self) -> SecretKey {
        let first = || self.node_unlock_key.0.derive("hearth offline");
        self.wrapped_key.as_ref().map_or_else(first, |wrapped| wrapped.offline_key.clone())
    }

    /// The cluster unlock key that opens the node for as long as this configuration lasts.
    pub(super) fn latest_unlock_key(&self, open: &OpenKeys) -> ClusterUnlockKey {
        let latest = self
            .wrapped_key
            .as_ref()
            .and_then(|wrapped| open.disk_key.decrypt(&wrapped.latest.0, LATEST).ok());
        latest
            .and_then(|key| key.as_slice().try_into().ok())
            .map_or_else(|| open.opened_with.clone(), ClusterUnlockKey)
    }

    /// Makes a new cluster unlock key. Every key that opens the node now still does.
    pub(super) fn add_unlock_key(&mut self, open: &OpenKeys, version: KeyVersion) {
        let (key, offline_key) = (ClusterUnlockKey(SecretKey::generate()), self.offline_key());
        let mut copies = match self.wrapped_key.take() {
            Some(old) => old.for_restore.into_iter().chain(old.copies).collect(),
            None => {
                // With the old one, the first cluster unlock key would give the disk key for ever.
                self.node_unlock_key = NodeUnlockKey(SecretKey::generate());
                vec![self.wrap(open, &open.opened_with)]
            }
        };
        copies.push(self.wrap(open, &key));
        let latest = Bytes(open.disk_key.encrypt(key.0.expose(), LATEST));
        self.wrapped_key =
            Some(WrappedKey { version, copies, for_restore: None, latest, offline_key });
        self.wrap_for_restore(open);
    }

    /// Makes the copy for a restore again, for the present recovery key.
    pub(super) fn wrap_for_restore(&mut self, open: &OpenKeys) {
        let key = || {
            let origin = self.identity.anchor.as_ref()?.statement().origin;
            let scope = RestoreScope { origin, epoch: self.wrapped_key.as_ref()?.version.epoch };
            scope.key_for_node(&open.node_key, self.recovery_key.as_ref()?).ok()
        };
        let copy = key().map(|key| self.wrap(open, &key));
        if let Some(wrapped) = &mut self.wrapped_key {
            wrapped.for_restore = copy;
        }
    }

    fn wrap(&self, open: &OpenKeys, key: &ClusterUnlockKey) -> Bytes {
        Bytes(self.node_unlock_key.disk_key(key).encrypt(open.disk_key.expose(), COPY))
    }
}
