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
            .read_page(cursor.revision, &cursor.from_key, limit(&cursor) as i64)
            .await?;
        Ok(page_of(entries, KubernetesCursor { revision, ..cursor }))
    }
}

fn limit(cursor: &KubernetesCursor) -> usize {
    if cursor.limit == 0 { BATCH_ENTRIES } else { BATCH_ENTRIES.min(cursor.limit as usize) }
}

fn page_of(entries: Vec<(String, Vec<u8>, bool)>, cursor: KubernetesCursor) -> KubernetesPage {
    let (mut page, mut bytes) = (KubernetesPage::default(), 0);
    for (count, (key, value, is_leased)) in (1..).zip(entries) {
        if bytes > 0 && bytes + value.len() > BATCH_BYTES {
            break;
        }
        // etcd limits a read only by count, and what does not fit here is read again for the next page.
        page.next =
            Some(KubernetesCursor { from_key: format!("{key}\0"), limit: 2 * count, ..cursor });
        // Events and the API servers' own addresses are true only of this moment.
        if !is_leased {
            bytes += value.len();
            page.entries.insert(key, value);
        }
    }
    page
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_objects_are_not_read_over_and_over() {
        let size = |number: usize| if (150..200).contains(&number) { BATCH_BYTES } else { 10 };
        let (mut next, mut taken, mut read, mut pages) =
            (Some(KubernetesCursor::default()), 0, 0, 0);
        while let Some(cursor) = next {
            let numbers = (taken..1000).take(limit(&cursor));
            read += numbers.clone().map(size).sum::<usize>();
            let entries =
                numbers.map(|number| (format!("{number:04}"), vec![0; size(number)], false));
            let page = page_of(entries.collect(), cursor);
            (next, taken, pages) = (page.next, taken + page.entries.len(), pages + 1);
        }
        assert_eq!(taken, 1000);
        assert!(read / BATCH_BYTES <= 4 * 50 && pages < 70, "{read} bytes in {pages} pages");
    }
}
