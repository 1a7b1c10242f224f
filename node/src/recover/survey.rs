//! Asking what is left of a cluster, before a restore takes its place.

use std::time::Duration;

use anyhow::ensure;
use futures_util::StreamExt;
use hearth_client::{Client, Target};
use hearth_curator::{Absentee, Backup};
use hearth_pki::PrivateKey;
use hearth_pki::tls::{Credential, Trust};
use hearth_proto::v1::GetInfoRequest;

use super::NewEpoch;
use crate::peers::epoch_seen_by;

/// Those that have not answered by then are taken for lost.
const PATIENCE: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 128;

/// `seen` is the highest epoch that this machine knows of.
pub(super) async fn choose_epoch(
    backup: &Backup,
    seen: u64,
    wish: NewEpoch,
) -> anyhow::Result<u64> {
    let (summary, (curators, nodes)) = (backup.summary(), backup.whereabouts());
    let mut target = Target::new(curators, Trust::Bundle(summary.ca_bundle.clone()));
    (target.timeout, target.epoch) = (PATIENCE, seen.max(summary.epoch));
    let (client, credential) =
        (Client::new(target), Credential::self_signed(&PrivateKey::generate())?);
    let serving = client.call("GetInfo", async |curator| {
        Ok(curator.cluster().get_info(GetInfoRequest {}).await?.map(|_| curator.address.clone()))
    });
    let ask = async |node: Absentee| epoch_seen_by(&node, &credential).await;
    let epochs = futures_util::stream::iter(nodes)
        .map(ask)
        .buffer_unordered(AT_ONCE)
        .take_until(tokio::time::sleep(PATIENCE));
    let (serving, epochs) = tokio::join!(serving, epochs.collect::<Vec<_>>());
    if let Ok(address) = serving {
        ensure!(
            wish.force,
            "the cluster is still serving, at {address}. A restore would take all of its nodes over, and \
             undo every change since this data; if that is what you want, add --force"
        );
    }
    // A worker is not trusted, and must not be able to use the numbers up.
    let reported =
        epochs.into_iter().flatten().filter(|epoch| *epoch < summary.epoch.saturating_add(1 << 16));
    let seen = reported.fold(client.epoch(), u64::max);
    let epoch = wish.number.unwrap_or(seen.saturating_add(1));
    ensure!(
        epoch > seen,
        "the cluster has already had epoch {seen}; give a higher --epoch, or none"
    );
    Ok(epoch)
}
