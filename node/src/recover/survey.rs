//! Checks whether a cluster is still serving, before a restore replaces it.
//!
//! The members may all have changed since the backup. So every node in the backup is asked whether it is a curator
//! now, and whether it is connected to a curator.

use std::time::Duration;

use anyhow::{bail, ensure};
use futures_util::StreamExt;
use hearth_client::{Client, Target};
use hearth_curator::{AbsentNode, Backup};
use hearth_model::Address;
use hearth_pki::PrivateKey;
use hearth_pki::tls::{Credential, Trust};
use hearth_proto::v1::GetInfoRequest;

use super::NewEpoch;
use crate::net::peers::ask_for_curators;

/// One that has not answered by then is taken for lost.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// Within the usual limit of 1,024 open files.
const AT_ONCE: usize = 256;

/// What one address has shown.
#[derive(Default)]
struct Finding {
    epoch: u64,
    /// Why the cluster is taken to be alive.
    sign_of_life: Option<String>,
}

struct Survey<'a> {
    backup: &'a Backup,
    /// A cluster of an earlier epoch is one that has been given up already.
    least_epoch: u64,
    credential: Credential,
}

/// `seen` is the highest epoch that this machine knows of.
pub(super) async fn choose_epoch(
    backup: &Backup,
    seen: u64,
    wish: NewEpoch,
) -> anyhow::Result<u64> {
    let credential = Credential::self_signed(&PrivateKey::generate())?;
    let mut seen = seen.max(backup.summary().epoch);
    let survey = Survey { backup, least_epoch: seen, credential };
    let (curators, nodes) = backup.addresses();
    let of_nodes = futures_util::stream::iter(nodes).map(|node| survey.ask_node(node));
    let of_curators = futures_util::stream::once(survey.ask_curators(curators));
    let mut findings =
        Box::pin(futures_util::stream::select(of_curators, of_nodes.buffer_unordered(AT_ONCE)));
    while let Some(finding) = findings.next().await {
        if let Some(sign) = finding.sign_of_life.filter(|_| !wish.force) {
            bail!(
                "the cluster is still serving: {sign}. A restore would take over all of its nodes, and undo every \
                 change that is newer than this data; to restore anyway, add --force"
            );
        }
        seen = seen.max(finding.epoch);
    }
    let epoch = wish.number.unwrap_or(seen.saturating_add(1));
    ensure!(
        epoch > seen,
        "the cluster has already had epoch {seen}; give a higher --epoch, or leave out --epoch"
    );
    Ok(epoch)
}

impl Survey<'_> {
    async fn ask_curators(&self, addresses: Vec<Address>) -> Finding {
        let trust = Trust::Bundle(self.backup.summary().ca_bundle.clone());
        let mut target = Target::new(addresses, trust);
        (target.timeout, target.epoch) = (ANSWER_TIMEOUT, self.least_epoch);
        let client = Client::new(target);
        let serving = client.call("GetInfo", async |curator| {
            Ok(curator
                .cluster()
                .get_info(GetInfoRequest {})
                .await?
                .map(|_| curator.address.clone()))
        });
        let sign_of_life = match serving.await {
            Ok(address) => Some(format!("a curator answers at {address}")),
            Err(refusal) if refusal.reason == hearth_model::Reason::ClockSkew => {
                Some(refusal.message)
            }
            Err(_) => None,
        };
        Finding { epoch: client.epoch(), sign_of_life }
    }

    async fn ask_node(&self, node: AbsentNode) -> Finding {
        let Some(first) = ask_for_curators(&node, &self.credential).await else {
            return Finding::default();
        };
        // A node of an earlier release names no curator, but may be one.
        let mut finding = self.ask_curators(vec![node.address.clone()]).await;
        // A worker is not trusted, and must not be able to use the numbers up.
        if first.epoch < self.least_epoch.saturating_add(1 << 16) {
            finding.epoch = finding.epoch.max(first.epoch);
        }
        if finding.sign_of_life.is_none()
            && first.epoch >= self.least_epoch
            && !first.curators.is_empty()
        {
            // Its curator may have died just now. It may also be one that this machine cannot reach.
            tokio::time::sleep(Duration::from_secs(1)).await;
            let again = ask_for_curators(&node, &self.credential).await.unwrap_or_default();
            finding.sign_of_life = (!again.curators.is_empty()).then(|| {
                format!(
                    "the node at {} is connected to a curator, and knows these curators: {}",
                    node.address,
                    hearth_model::one_line(&again.curators.join(", "))
                )
            });
        }
        finding
    }
}
