//! Making a cluster from a [`BootstrapData`]. Every step can be repeated after a crash.

use hearth_curator::{FirstNode, NewCluster};
use hearth_model::Address;

use super::Controller;
use crate::config::BootstrapData;

impl Controller {
    /// Starts consensus, writes the first records, seals the CA and starts the curator.
    pub(super) async fn bootstrap(
        &mut self,
        data: BootstrapData,
        address: Address,
    ) -> anyhow::Result<()> {
        self.adjust().await?;
        let (member, storage) = (&self.member, &self.member.storage);
        let (etcd, _socket) = member.state.etcd.wait().await;

        let sealed = storage.configuration();
        let cluster = NewCluster {
            id: sealed.identity.cluster_id,
            config: data.cluster.configuration,
            owner_key: data.cluster.initial_owner_key,
            recovery_key: data.cluster.recovery_public_key,
            claim_secret: data.cluster.claim_secret,
            node: FirstNode {
                roles: data.cluster.first_roles,
                ..data.node.to_first_node(member.options.name_to_enrol(), address, sealed.storage)
            },
        };
        let created = cluster.create(&etcd, &member.store()?.keys).await?;
        for pin in created.ca_bundle.pins() {
            tracing::info!("made cluster {}, whose CA has the pin {pin}", cluster.id);
        }

        // The CA takes the place of the intent. Only then may anyone be told of the cluster.
        storage.save_certificate(created.certificate).await?;
        let (cas, anchor) = (created.ca_bundle, created.anchor.map(Into::into));
        storage
            .finish_enrolment(|sealed| {
                (sealed.identity.ca_bundle, sealed.identity.anchor) = (cas, anchor)
            })
            .await?;
        member.start_curator();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use hearth_model::TpmUsage;
    use hearth_pki::{ClaimSecret, PrivateKey, RecoveryKey};
    use hearth_supervisor::runnable;

    use super::*;
    use crate::config::{BootstrapCluster, BootstrapNode};
    use crate::net::{Peers, Port};
    use crate::session::testing::{TestSession, run_worker};
    use crate::state::Way;
    use crate::state::testing::TestNode;
    use crate::workers::consensus::{Consensus, Member, run};

    #[tokio::test(flavor = "multi_thread")]
    async fn a_curator_serves_only_once_the_ca_is_sealed() {
        let (owner, recovery) = (PrivateKey::generate().public(), RecoveryKey::generate().public());
        let data = BootstrapData::new(
            BootstrapNode::generate(TpmUsage::NotPresent, Default::default()),
            BootstrapCluster::new(owner, recovery, ClaimSecret::generate(), Default::default()),
        );
        let way = Way::Bootstrap(Box::new(data.cluster.clone()));
        let node = TestNode::enrolling(data.node.clone(), way).await;
        let port = Port::new(&node.options, None);
        let _bound = port.bound.publish(([127, 0, 0, 1], 1).into());
        let member = Member {
            artifacts: hearth_artifact::Store::new(node.storage.disk().layout().artifacts()),
            options: node.options.clone(),
            status: node.status.clone(),
            storage: node.storage.clone(),
            cluster: node.cluster.clone(),
            peers: Peers::new(node.cluster.clone(), port.clone()),
            connected: Default::default(),
            curator: Default::default(),
            state: Default::default(),
        };
        let inbox = TestSession::default().inbox();
        let worker = Consensus { inbox, member, bootstrap: Some(data), port };
        run_worker(runnable(&worker, run), async |_| {
            let (id, _) = worker.member.curator.wait().await.cluster().unwrap();
            let sealed = node.storage.configuration();
            assert_eq!(
                (id, sealed.identity.ca_bundle.pins().len()),
                (sealed.identity.cluster_id, 1)
            );
            assert!(sealed.intent.is_none());
        })
        .await;
    }
}
