//! From an open configuration to open storage, by whichever way the configuration calls for.

use anyhow::ensure;
use hearth_client::{Client, Target};
use hearth_curator::StoreKeys;
use hearth_model::{Address, Labels, Phase};
use hearth_nodefile::Register;
use hearth_pki::ClusterUnlockKey;
use hearth_pki::tls::{Credential, Trust};
use hearth_proto::v1::JoinRequest;

use super::{Enrolment, Setback};
use crate::disk::{
    Configuration, Directory, Intent, Layout, Sealed, Storage, StoreAccess, Vault, Way,
};
use crate::roles::{HeldCertificate, Unlocked, Unlocking, lost_store};
use crate::{BootstrapCluster, BootstrapData, BootstrapNode};

impl Enrolment {
    pub(super) async fn unlock(&mut self, sealed: &Sealed) -> Result<Unlocked, Setback> {
        let (daemon, configuration) = (self.daemon.clone(), &sealed.configuration);
        daemon.bound.wait().await;
        if configuration.intent.is_none() {
            // A node with nothing to open does not ask for its key.
            daemon.disk.with(Storage::check).await.map_err(locked)?;
        }
        let mut directory =
            daemon.disk.with(Directory::read).await.map_err(Setback::stuck(Phase::Locked))?;
        let saved_directory = directory.clone();
        directory.add(&daemon.options.endpoints);
        let in_file = self
            .file_for(configuration)
            .await
            .map(|(_, table)| table.endpoints)
            .unwrap_or_default();
        let fallback = [in_file, configuration.endpoints.clone()].concat();

        let own_key = configuration
            .roster
            .as_ref()
            .and_then(|roster| roster.key_of(configuration.identity.node_id));
        let (storage, certificate, bootstrap) = match (&configuration.intent, own_key) {
            (Some(intent @ Intent { way: Way::Bootstrap(cluster), .. }), _) => {
                let storage = self.open_to_bootstrap(sealed, intent).await?;
                (storage, None, Some(bootstrap_data(configuration, intent, cluster)))
            }
            (Some(intent @ Intent { way: Way::Register { token }, .. }), _) => {
                let client = self.client(configuration, &directory, &fallback)?;
                let (storage, certificate) =
                    self.register(&client, sealed, intent, token.as_ref()).await?;
                (storage, Some(certificate), None)
            }
            (None, Some(key)) => (self.open_alone(sealed, key).await.map_err(locked)?, None, None),
            (None, None) => {
                let client = self.client(configuration, &directory, &fallback)?;
                let (storage, certificate) = self.join(&client, sealed).await?;
                (storage, Some(certificate), None)
            }
        };
        directory.epoch = directory.epoch.max(self.client.as_ref().map_or(0, Client::epoch));
        Ok(Unlocked::new(Unlocking {
            storage,
            bootstrap,
            certificate,
            directory,
            saved_directory,
            fallback,
        }))
    }

    /// The node file's labels and `[register]` table, if it has one for this node's cluster.
    pub(super) async fn file_for(
        &mut self,
        configuration: &Configuration,
    ) -> Option<(Labels, Register)> {
        let path = self.node_file_path();
        if self.file.is_none() && !path.is_file() {
            return None;
        }
        let file = self
            .node_file()
            .await
            .inspect_err(|error| tracing::warn!("ignoring the node file: {error}"))
            .ok()?;
        let hearth_nodefile::Way::Register(table) = file.way else { return None };
        if !configuration.identity.ca_bundle.pins().iter().any(|pin| table.ca_pins.contains(pin)) {
            tracing::warn!(
                "ignoring the node file, which is for another cluster; `hearthd reset` frees this machine to use it"
            );
            return None;
        }
        Some((file.labels, table))
    }

    async fn open_to_bootstrap(
        &self,
        sealed: &Sealed,
        intent: &Intent,
    ) -> Result<Storage, Setback> {
        let store = StoreAccess { keys: StoreKeys::generate(), created: false };
        let vault =
            Vault { node_key: intent.node_key.clone(), certificate: None, store: Some(store) };
        let storage =
            Storage::open(&self.daemon.disk, sealed, &intent.cluster_unlock_key, Some(vault));
        storage.await.map_err(Setback::stuck(Phase::Bootstrapping))
    }

    /// The sole member has both halves of its disk key.
    async fn open_alone(&self, sealed: &Sealed, key: &ClusterUnlockKey) -> anyhow::Result<Storage> {
        let disk = &self.daemon.disk;
        ensure!(disk.with(Layout::has_etcd_log).await?, lost_store(disk.layout()));
        Storage::open(disk, sealed, key, None).await
    }

    async fn join(
        &self,
        client: &Client,
        sealed: &Sealed,
    ) -> Result<(Storage, HeldCertificate), Setback> {
        let joined =
            client.call("Join", async |curator| curator.enrolment().join(JoinRequest {}).await);
        let joined = joined.await.map_err(Setback::refused(Phase::Joining))?;
        let open = async {
            let key = ClusterUnlockKey(joined.cluster_unlock_key.as_slice().try_into()?);
            let storage = Storage::open(&self.daemon.disk, sealed, &key, None).await?;
            let certificate =
                HeldCertificate::receive(joined.certificate, &storage.vault().node_key)?;
            Ok((storage, certificate))
        };
        open.await.map_err(locked)
    }

    fn client(
        &mut self,
        configuration: &Configuration,
        directory: &Directory,
        fallback: &[Address],
    ) -> Result<Client, Setback> {
        let trust = Trust::Bundle(configuration.identity.ca_bundle.clone());
        let credential = Credential::self_signed(&configuration.join_key)
            .map_err(Setback::stuck(Phase::Locked))?;
        let client =
            self.client.get_or_insert_with(|| Client::new(Target::new(Vec::new(), trust.clone())));
        client.retarget(|target| {
            target.endpoints = directory.endpoints(&self.daemon.options.endpoints, fallback);
            target.trust = trust;
            target.credential = Some(credential);
            target.epoch = target.epoch.max(directory.epoch);
            target.clock_leeway = self.daemon.options.clock_leeway;
        });
        Ok(client.clone())
    }
}

fn locked(error: anyhow::Error) -> Setback {
    Setback::stuck(Phase::Locked)(error)
}

fn bootstrap_data(
    configuration: &Configuration,
    intent: &Intent,
    cluster: &BootstrapCluster,
) -> BootstrapData {
    let node = BootstrapNode {
        private_key: intent.node_key.clone(),
        cluster_unlock_key: intent.cluster_unlock_key.clone(),
        node_unlock_key: configuration.node_unlock_key.clone(),
        join_key: configuration.join_key.clone(),
        tpm_usage: configuration.tpm_usage,
        labels: intent.labels.clone(),
    };
    BootstrapData::new(node, cluster.clone())
}
