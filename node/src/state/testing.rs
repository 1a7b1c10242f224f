//! Open storage in a temporary directory, for the tests of the parts that need one.

use hearth_model::{Labels, StorageMode, TpmUsage};
use hearth_pki::RecoveryKey;
use hearth_supervisor::{Published, Supervisor};
use tempfile::TempDir;

use super::*;
use crate::config::BootstrapNode;
use crate::status::StatusBoard;
use crate::tpm::TpmSource;

/// A worker with no TPM that has finished its enrolment.
pub(crate) struct TestNode {
    pub options: Arc<Options>,
    pub status: StatusBoard,
    pub storage: Storage,
    pub cluster: KnownCluster,
    _keep: (TempDir, Published<Seal>),
}

impl TestNode {
    pub async fn new() -> Self {
        let keys = BootstrapNode::generate(TpmUsage::NotPresent, Labels::default());
        let node = Self::enrolling(keys, Way::Register { token: None }).await;
        let key = Some(RecoveryKey::generate().public());
        node.storage.finish_enrolment(|done| done.recovery_key = key).await.unwrap();
        node
    }

    /// One that has sealed its intent, and opened its storage.
    pub async fn enrolling(keys: BootstrapNode, way: Way) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let options = Options { tpm: TpmSource::none(), ..Options::new(dir.path()) };
        let identity = Identity {
            node_id: keys.join_key.public().node_id(),
            cluster_id: hearth_pki::generate_cluster_id(),
            domain: Default::default(),
            ca_bundle: Default::default(),
            anchor: None,
        };
        let (disk, key) = (Disk::open(&options).unwrap(), keys.cluster_unlock_key.clone());
        let mut vault =
            Vault { node_key: keys.private_key.clone(), certificate: None, store: None };
        let mut configuration =
            Configuration::with_intent(identity, keys, StorageMode::Secrets, way.clone());
        if let Way::Bootstrap(cluster) = way {
            configuration.recovery_key = Some(cluster.recovery_public_key);
            configuration.roster = Some(Roster::sole(configuration.join_key.public(), key.clone()));
            vault.store = Some(StoreAccess::generate());
        }
        let seal = Seal::new(&disk, Sealed::plain(configuration));
        let storage = Storage::open(&seal, &key, Some(vault)).await.unwrap();
        let status = StatusBoard::new(Supervisor::new().tree());
        let directory = SharedDirectory::new(disk, status.clone());
        let cluster = KnownCluster {
            seal: Default::default(),
            directory,
            heartbeat: Default::default(),
            doubts: Default::default(),
        };
        let _keep = (dir, cluster.seal.publish(seal));
        Self { options: Arc::new(options), status, storage, cluster, _keep }
    }
}
