//! Opens the node's storage after its configuration is unsealed. The configuration decides how the node gets its
//! unlock key.

use std::sync::Arc;

use anyhow::ensure;
use hearth_client::Client;
use hearth_model::{Address, Labels, Phase, Reason};
use hearth_nodefile::Register;
use hearth_pki::ClusterUnlockKey;
use hearth_pki::tls::{Credential, Trust};
use hearth_proto::v1::JoinResponse;

use super::evidence::{self, Attester};
use super::{Enrolment, EnrolmentError, Handles, HeldCertificate, Unlocked, site};
use crate::etcd;
use crate::state::{
    Configuration, Intent, Layout, Provisional, Seal, Storage, StoreAccess, Vault, Way,
};

/// A node that a curator has told this must not open later by cutting its uplink.
const TURNED_AWAY: [Reason; 3] =
    [Reason::Suspended, Reason::Decommissioned, Reason::AttestationFailed];

impl Enrolment {
    pub(super) async fn unlock(&mut self, seal: &Seal) -> Result<Unlocked, EnrolmentError> {
        let (node, configuration) = (self.node.clone(), &seal.configuration());
        node.port.bound.wait().await;
        if configuration.intent.is_none() {
            // A node with nothing to open does not ask for its key.
            Storage::check(&node.disk, configuration)
                .await
                .inspect_err(|_| node.peers.note_cannot_call())
                .map_err(locked)?;
        }
        let in_file = self.file_for(configuration).await.map(|(_, table)| table.endpoints);
        let fallback = [in_file.unwrap_or_default(), configuration.endpoints.clone()].concat();

        let own_key = configuration
            .roster
            .as_ref()
            .and_then(|roster| roster.key_of(configuration.identity.node_id));
        let (mut certificate, mut bootstrap, mut permit, mut is_offline) = (None, None, 0, false);
        let provisional = seal.sealed().provisional;
        let storage = match (&configuration.intent, own_key) {
            (Some(intent @ Intent { way: Way::Bootstrap(_), .. }), _) => {
                bootstrap = self.bootstrap.take().or_else(|| configuration.unfinished_bootstrap());
                open_to_bootstrap(seal, intent).await?
            }
            (Some(intent @ Intent { way: Way::Register { token }, .. }), _) => {
                let client = self.client(configuration, &fallback)?;
                let (storage, held) = self.register(&client, seal, intent, token.as_ref()).await?;
                certificate = Some(held);
                storage
            }
            (None, Some(key)) => self.open_alone(seal, key).await.map_err(locked)?,
            (None, None) => {
                let (keys, joined) = tokio::select! {
                    key = node.peers.unlock_key(configuration) => (vec![key], Some(JoinResponse::default())),
                    joined = self.join(configuration, &fallback, provisional) => joined?,
                };
                is_offline = joined.is_none();
                let joined = joined.unwrap_or_default();
                permit = joined.permit;
                let storage = Storage::open_with_any(seal, &keys).await.map_err(locked)?;
                certificate =
                    HeldCertificate::receive(joined.certificate, &storage.vault().node_key).ok();
                storage
            }
        };
        // On a volume, a restore's marker shows only now.
        node.disk.with(Layout::check_no_restore).await.map_err(locked)?;
        if provisional.is_some() {
            let spend = move |configuration: &mut Configuration| {
                configuration.spent_permit =
                    if permit == 0 { configuration.spent_permit } else { permit };
            };
            storage.reseal(spend).await.map_err(locked)?;
            tracing::warn!("this node is now sealed to its new boot state");
        }
        let epoch = self.client.as_ref().map_or(0, Client::epoch);
        node.cluster.directory.change(|directory| directory.learn(epoch, &[]));
        // A member is to attend its own curator.
        let client =
            self.client.take().filter(|_| certificate.is_some() && configuration.roster.is_none());
        let (client, dismissal) = (Arc::new(client.into()), Arc::default());
        Ok(Unlocked { storage, bootstrap, certificate, is_offline, client, fallback, dismissal })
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
        if configuration.identity.is_foreign(&file) {
            tracing::warn!(
                "ignoring the node file, which is for another cluster; `hearthd reset` frees this machine to use the file"
            );
            return None;
        }
        let hearth_nodefile::Way::Register(table) = file.way else { return None };
        Some((file.labels, table))
    }

    /// The sole voter has both halves of its disk key.
    async fn open_alone(&self, seal: &Seal, key: &ClusterUnlockKey) -> anyhow::Result<Storage> {
        let (disk, storage) = (&self.node.disk, Storage::open(seal, key, None).await?);
        disk.with(Layout::check_no_restore).await?;
        if self.node.cluster.is_alone() {
            disk.with(Layout::check_etcd_disk).await?;
            ensure!(
                disk.with(Layout::has_etcd_log).await?,
                etcd::lost_store(disk.layout(), "is missing")
            );
        }
        Ok(storage)
    }

    /// Asks the curators for the unlock key. A member goes on asking, while it also asks the other members.
    /// There is no curator's answer if an offline grant has given the key.
    async fn join(
        &mut self,
        configuration: &Configuration,
        fallback: &[Address],
        provisional: Option<Provisional>,
    ) -> Result<(Vec<ClusterUnlockKey>, Option<JoinResponse>), EnrolmentError> {
        let uses_permit = provisional == Some(Provisional::OnPermit);
        loop {
            let client = self.client(configuration, fallback)?;
            let joined =
                Attester::of(configuration, &self.node.options).join(&client, uses_permit).await;
            self.node.peers.note_call(joined.as_ref().err());
            let mut refusal = match joined {
                Ok((keys, joined)) => return Ok((keys, Some(joined))),
                Err(refusal) => refusal,
            };
            if TURNED_AWAY.contains(&refusal.reason) {
                self.node.offline.withdraw().await;
            }
            // Only a curator can accept a new boot state.
            if self.node.peers.has_no_curator()
                && provisional.is_none()
                && configuration.roster.is_none()
            {
                match site::unlock_key(&self.node.offline, configuration, &mut self.is_charged)
                    .await
                {
                    Some(Ok(key)) => return Ok((vec![key], None)),
                    Some(Err(why)) => {
                        return Err(EnrolmentError::Stuck(
                            Phase::Joining,
                            format!("no curator answers, and {why}. The last try: {refusal}"),
                        ));
                    }
                    None => {}
                }
            }
            let is_silence = refusal.is_unanswered();
            let Some(roster) = self.node.cluster.roster().filter(|_| is_silence) else {
                if is_silence {
                    refusal.message += ". If the cluster was restored from a backup older than this node, the \
                        cluster does not call this node";
                }
                return Err(EnrolmentError::refused(Phase::Joining)(refusal));
            };
            let others: Vec<_> =
                roster.others(configuration.identity.node_id).map(ToString::to_string).collect();
            let reason = format!(
                "this member cannot open alone, and waits for {}; start one of those members, or give its new address with \
                 --endpoint. The last try: {refusal}",
                others.join(" or ")
            );
            self.wait(EnrolmentError::Stuck(Phase::Joining, reason)).await;
        }
    }

    fn client(
        &mut self,
        configuration: &Configuration,
        fallback: &[Address],
    ) -> Result<Client, EnrolmentError> {
        let Handles { options, cluster, peers, .. } = &self.node;
        let trust = configuration.identity.trust();
        let mut target =
            cluster.directory.get().target(options, trust, &peers.addresses(), fallback);
        target.may_be_queued = configuration.roster.is_none();
        if Attester::of(configuration, options).has_tpm() {
            target.timeout = evidence::CALL_TIMEOUT;
        }
        let Some(client) = &self.client else {
            let credential = Credential::self_signed(&configuration.join_key);
            target.credential = Some(credential.map_err(EnrolmentError::stuck(Phase::Locked))?);
            return Ok(self.client.insert(Client::new(target)).clone());
        };
        client.retarget(|old| {
            target.credential = old.credential.take();
            // It has begun from the same configuration, and may have followed successions since.
            target.trust = old.trust.anchor().cloned().map_or(target.trust.clone(), Trust::Anchor);
            (target.epoch, target.roster) =
                (target.epoch.max(old.epoch), target.roster.max(old.roster));
            *old = target;
        });
        Ok(client.clone())
    }
}

async fn open_to_bootstrap(seal: &Seal, intent: &Intent) -> Result<Storage, EnrolmentError> {
    let vault = Vault {
        node_key: intent.node_key.clone(),
        certificate: None,
        store: Some(StoreAccess::generate()),
    };
    let storage = Storage::open(seal, &intent.cluster_unlock_key, Some(vault));
    storage.await.map_err(EnrolmentError::stuck(Phase::Bootstrapping))
}

fn locked(error: anyhow::Error) -> EnrolmentError {
    EnrolmentError::stuck(Phase::Locked)(error)
}
