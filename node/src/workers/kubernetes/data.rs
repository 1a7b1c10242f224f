//! Kubernetes' data, out of the local etcd for a backup, and into it for a restore.

use anyhow::{bail, ensure};
use hearth_backup::KubernetesData;
use hearth_curator::Etcd;
use hearth_model::artifact::Digest;
use hearth_proto::v1::{KubernetesCursor, KubernetesPage};

use super::{Kubernetes, Shared, etcd};
use crate::workers::artifacts::ArtifactStatus;

/// A page or a transaction has less than this, or a single entry. etcd takes none of over 1.5 MiB.
const BATCH_BYTES: usize = 1 << 20;
/// Within etcd's limit on the operations of a transaction.
const BATCH_ENTRIES: usize = 100;

impl Kubernetes {
    /// The first page fixes the revision, by a linearizable read.
    pub async fn read_page(&self, cursor: KubernetesCursor) -> anyhow::Result<KubernetesPage> {
        ensure!(
            self.facts().borrow().cluster_id == Some(cursor.cluster_id),
            "it does not run this cluster's etcd"
        );
        let (entries, revision) = etcd::client()
            .await?
            .read_page(cursor.revision, &cursor.from_key, BATCH_ENTRIES as i64)
            .await?;
        let (mut page, mut bytes) = (KubernetesPage::default(), 0);
        for (key, value, is_leased) in entries {
            if bytes > 0 && bytes + value.len() > BATCH_BYTES {
                break;
            }
            page.next =
                Some(KubernetesCursor { revision, from_key: format!("{key}\0"), ..cursor.clone() });
            // Events and the API servers' own addresses are true only of this moment.
            if !is_leased {
                bytes += value.len();
                page.entries.insert(key, value);
            }
        }
        Ok(page)
    }
}

/// Fills a new etcd from an artifact, once the node has fetched that.
pub(super) async fn load(shared: &Shared, etcd: &Etcd, artifact: Digest) -> anyhow::Result<()> {
    let mut statuses = shared.worker.artifacts.subscribe();
    let status = statuses
        .wait_for(|all| {
            all.get(&artifact).is_some_and(|status| *status != ArtifactStatus::Fetching)
        })
        .await?[&artifact]
        .clone();
    let file = match status {
        ArtifactStatus::Ready(file) => file,
        ArtifactStatus::Failing(why) => bail!("cannot fetch the backup's data: {why}"),
        ArtifactStatus::Fetching => bail!("the backup's data has not come"),
    };
    let mut data = tokio::task::spawn_blocking(move || {
        anyhow::Ok(KubernetesData::from_artifact(&std::fs::read(file)?)?)
    })
    .await??;
    // That key has the last revision that was compacted, which this etcd has yet to reach.
    data.entries.remove("compact_rev_key");
    let mut entries = data.entries.iter().peekable();
    while entries.peek().is_some() {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some((key, value)) = entries.next_if(|(_, value)| {
            batch.is_empty() || batch.len() < BATCH_ENTRIES && bytes + value.0.len() < BATCH_BYTES
        }) {
            bytes += value.0.len();
            batch.push((key.as_str(), value.0.as_slice()));
        }
        etcd.put_all(&batch).await?;
    }
    tracing::info!("restored {} entries of Kubernetes' data", data.entries.len());
    Ok(())
}
