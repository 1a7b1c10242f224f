//! Makes a one-node cluster from the library, and has it prove that it is ours.
//!
//! `cargo run --example bootstrap` needs etcd on `PATH`. An argument names a TPM to seal to, such as
//! `swtpm:host=127.0.0.1,port=2321`.
#![allow(clippy::print_stdout)]

use std::time::Duration;

use anyhow::Context as _;
use hearth_client::{Client, Target};
use hearth_model::{ClusterConfig, Phase};
use hearth_node::{BootstrapCluster, BootstrapData, BootstrapNode, Node, Options, TpmSource};
use hearth_pki::tls::{Credential, Trust};
use hearth_pki::{ClaimSecret, PrivateKey, RecoveryKey};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (owner_key, claim_secret) = (PrivateKey::generate(), ClaimSecret::generate());
    let tpm: Option<TpmSource> = std::env::args().nth(1).map(|tcti| tcti.parse()).transpose()?;
    let config = ClusterConfig::default();
    let data = BootstrapData::new(
        BootstrapNode::generate(
            config.tpm.usage(tpm.is_some())?,
            "example.com/zone=ams-1".parse()?,
        ),
        BootstrapCluster::new(
            owner_key.public(),
            RecoveryKey::generate().public(),
            claim_secret.clone(),
            config,
        ),
    );

    let state_dir = tempfile::tempdir()?;
    let mut options = Options::new(state_dir.path());
    options.listen = "127.0.0.1:0".parse()?;
    options.tpm = tpm.unwrap_or_else(TpmSource::none);
    options.bootstrap = Some(data);
    let node = Node::new(options)?;
    let (status, address) = (node.status(), node.address());

    let visit = async {
        // A node tries each step until it works, so a reason to wait need not be a failure.
        let running = tokio::time::timeout(Duration::from_mins(1), status.reach(Phase::Running));
        running.await.with_context(|| status.current().reason.unwrap_or_default())?;
        let mut target = Target::new(vec![address.await.into()], Trust::Unproven);
        target.credential = Some(Credential::self_signed(&owner_key)?);
        let cas = Client::new(target).verify_claim(&claim_secret).await?;
        println!("our cluster is running, and its CA has the pin {}", cas.pins()[0]);
        Ok(())
    };
    let mut outcome = Ok(());
    node.run(async { outcome = visit.await }).await?;
    outcome
}
