//! A blank machine makes its keys, and seals them with its intent before it does anything else.

use std::fmt::Display;

use hearth_client::Client;
use hearth_model::{CaPin, Invalid, Labels, Pcrs, Phase, StorageMode, TpmMode};
use hearth_nodefile::{Bootstrap, Register};
use hearth_pki::PrivateKey;
use hearth_pki::succession::Anchor;
use hearth_pki::tls::{Credential, Trust};
use hearth_proto::convert::{bundle_from_wire, successions_from_wire};
use hearth_proto::v1::{GetInfoRequest, GetInfoResponse};

use super::{Enrolment, EnrolmentError};
use crate::config::{BootstrapCluster, BootstrapData, BootstrapNode};
use crate::state::{Configuration, Directory, Identity, JoinKeyFile, Roster, Sealed, Way};

impl Enrolment {
    pub(super) async fn first_boot(&mut self) -> Result<Sealed, EnrolmentError> {
        if let Some(data) = self.node.options.bootstrap.clone() {
            return self.begin_bootstrap(data).await;
        }
        let file = self.node_file().await.map_err(|error| match self.node.options.node_file {
            _ if self.node.options.is_image && !self.node_file_path().exists() => unusable(
                "this machine is blank, and has no node file; put one on its EFI partition as node.toml, or write a \
                 new image with `ctl image build --config`. After `ctl node reset`, repeat that command with \
                 --config, or restore a backup with `ctl node recover --from`",
            ),
            None if !self.node.disk.layout().node_file().exists() => unusable(format_args!(
                "this machine is blank, and {error}; give a node file with --config. `ctl init --out` makes the file \
                 for a cluster's first node, and `ctl token create --out` for other nodes"
            )),
            _ => unusable(error),
        })?;
        if file.network.is_some() && !self.node.options.is_image {
            static WARNING: std::sync::Once = std::sync::Once::new();
            WARNING.call_once(|| {
                tracing::warn!("[network] is for images; on this machine the operating system sets up the network")
            });
        }
        let labels = file.labels.overlaid(&self.node.options.labels).map_err(unusable)?;
        let prepared = JoinKeyFile::open(self.node.disk.layout(), &self.node.options.tpm).await;
        let join_key = prepared
            .map_err(EnrolmentError::stuck(Phase::Locked))?
            .unwrap_or_else(PrivateKey::generate);
        match file.way {
            hearth_nodefile::Way::Bootstrap(Bootstrap {
                owner_key,
                recovery_key,
                claim_secret,
                cluster,
                roles,
                ..
            }) => {
                let usage = cluster.tpm.usage(self.has_tpm()).map_err(unusable)?;
                let cluster = BootstrapCluster::new(owner_key, recovery_key, claim_secret, cluster);
                let node = BootstrapNode { join_key, ..BootstrapNode::generate(usage, labels) };
                self.begin_bootstrap(BootstrapData::new(
                    node,
                    BootstrapCluster { first_roles: roles, ..cluster },
                ))
                .await
            }
            hearth_nodefile::Way::Register(table) => {
                self.begin_registration(table, labels, join_key).await
            }
        }
    }

    /// Checks the data against this machine, and seals it as the node's intent.
    async fn begin_bootstrap(&mut self, data: BootstrapData) -> Result<Sealed, EnrolmentError> {
        let BootstrapData { node, cluster } = &data;
        let config = cluster.configuration.clone();
        config.check_whole().map_err(unusable)?;
        let storage = config.storage.usage(self.has_device()).map_err(unusable)?;
        let usage = config.tpm.usage(self.has_tpm()).map_err(unusable)?;
        if usage != node.tpm_usage {
            let (mode, given) = (config.tpm, node.tpm_usage);
            return Err(unusable(format_args!(
                "with tpm = \"{mode}\" this machine's TPM usage is {usage}, not {given}"
            )));
        }
        if cluster.initial_owner_key == node.join_key.public() {
            return Err(unusable("the join key must not be the owner key"));
        }
        let identity = Identity {
            node_id: node.join_key.public().node_id(),
            cluster_id: hearth_pki::generate_cluster_id(),
            domain: config.domain,
            ca_bundle: Default::default(),
            anchor: None,
        };
        let way = Way::Bootstrap(Box::new(cluster.clone()));
        let configuration = Configuration {
            recovery_key: Some(cluster.recovery_public_key.clone()),
            roster: Some(Roster::sole(node.join_key.public(), node.cluster_unlock_key.clone())),
            ..Configuration::with_intent(identity, node.clone(), storage, way)
        };
        let sealed = self.seal_intent(configuration, &config.pcrs, Phase::Bootstrapping).await?;
        self.bootstrap = Some(data);
        Ok(sealed)
    }

    async fn begin_registration(
        &mut self,
        table: Register,
        labels: Labels,
        join_key: PrivateKey,
    ) -> Result<Sealed, EnrolmentError> {
        const PHASE: Phase = Phase::Registering;
        self.node.status.attempt(PHASE);

        let trust = Trust::Pins(table.ca_pins.clone());
        let mut target =
            Directory::default().target(&self.node.options, trust, &[], &table.endpoints);
        target.credential =
            Some(Credential::self_signed(&join_key).map_err(EnrolmentError::stuck(PHASE))?);
        target.may_be_queued = true;
        let client = Client::new(target);
        let info = client
            .call("GetInfo", async |curator| curator.cluster().get_info(GetInfoRequest {}).await);
        let info = info.await.map_err(EnrolmentError::refused(PHASE))?;
        let (identity, policy) =
            parse(info, &join_key, &table.ca_pins).map_err(EnrolmentError::stuck(PHASE))?;

        let storage =
            policy.storage.usage(self.has_device()).map_err(EnrolmentError::refused(PHASE))?;
        let usage = policy.tpm.usage(self.has_tpm()).map_err(EnrolmentError::refused(PHASE))?;
        let node = BootstrapNode { join_key, ..BootstrapNode::generate(usage, labels) };
        let configuration = Configuration {
            endpoints: table.endpoints,
            ..Configuration::with_intent(
                identity,
                node,
                storage,
                Way::Register { token: table.token },
            )
        };
        let sealed = self.seal_intent(configuration, &policy.pcrs, PHASE).await?;
        self.client = Some(client);
        Ok(sealed)
    }

    async fn seal_intent(
        &self,
        configuration: Configuration,
        pcrs: &Pcrs,
        phase: Phase,
    ) -> Result<Sealed, EnrolmentError> {
        // A node that cannot have its port stays blank.
        self.node.port.bound.wait().await;
        self.node.status.attempt(phase);
        let (options, device) = (&self.node.options, &self.node.disk.device);
        if let Some(device) = device {
            device.check_fit().await.map_err(EnrolmentError::stuck(Phase::Locked))?;
        }
        let seal = async {
            let sealed = Sealed::protect(configuration, &options.tpm, &options.pcrs(pcrs)).await?;
            self.node
                .disk
                .with(move |layout| anyhow::Ok(sealed.write(layout).map(|()| sealed)?))
                .await
        };
        seal.await.map_err(EnrolmentError::stuck(phase))
    }

    fn has_device(&self) -> bool {
        self.node.disk.device.is_some()
    }

    fn has_tpm(&self) -> bool {
        self.node.options.tpm.find().is_some()
    }
}

/// What a cluster asks of new nodes.
struct Policy {
    tpm: TpmMode,
    pcrs: Pcrs,
    storage: StorageMode,
}

fn parse(
    info: GetInfoResponse,
    join_key: &PrivateKey,
    given: &[CaPin],
) -> Result<(Identity, Policy), Invalid> {
    let ca_bundle = bundle_from_wire(&info.ca_bundle)?;
    let mut anchor = Anchor::find(&ca_bundle.pins(), &successions_from_wire(&[info.succession]));
    // The node file may have the pin of a CA that has been replaced, and is for this cluster all the same.
    anchor.iter_mut().for_each(|anchor| given.iter().for_each(|pin| anchor.note_pin(*pin)));
    let identity = Identity {
        node_id: join_key.public().node_id(),
        cluster_id: info.cluster_id.parse()?,
        domain: info.domain.parse()?,
        ca_bundle,
        anchor: anchor.map(Into::into),
    };
    Ok((
        identity,
        Policy {
            tpm: info.tpm.parse()?,
            pcrs: info.pcrs.try_into()?,
            storage: info.storage.parse()?,
        },
    ))
}

fn unusable(cause: impl Display) -> EnrolmentError {
    EnrolmentError::Unusable(Invalid::new(cause.to_string()))
}
