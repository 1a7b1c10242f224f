//! Sends scheduled backups to `backup_url`. The curator on etcd's leader does it, so each interval gives one file.

use std::convert::Infallible;
use std::time::Duration;

use hearth_model::{ClusterConfig, one_line};
use hearth_remote::s3::{Bucket, WITHOUT_KUBERNETES};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::records::{ClusterRecord, Only, RemoteBackupRecord};
use crate::rules::services::version_of;
use crate::sessions::NodeSessions;
use crate::store::{State, Store};

/// The longest pause after a failure, and between two looks at who leads.
const RETRY: Duration = Duration::from_mins(1);

impl RemoteBackupRecord {
    /// Unless it is of another URL than the cluster has now.
    pub fn current(state: &State) -> Option<&Self> {
        let url = &state.get::<ClusterRecord>(&Only)?.config.remote.backup_url;
        state.get::<Self>(&Only).filter(|last| last.url == *url)
    }
}

pub(crate) async fn run(store: &Store, sessions: &NodeSessions) -> Infallible {
    let (mut changes, mut tried) =
        (store.changes().subscribe(None), None::<(u64, Instant, Duration)>);
    loop {
        let config =
            store.cached().get::<ClusterRecord>(&Only).map(|cluster| cluster.config.clone());
        let is_on = |config: &ClusterConfig| {
            !config.remote.backup_url.is_empty() && !config.backup_interval.is_zero()
        };
        let Some(config) = config.filter(is_on) else {
            changes.changed().await;
            continue;
        };
        let remote = &config.remote;
        let settings = version_of(&[
            &remote.backup_url,
            &remote.backup_access_key,
            &remote.backup_secret_key,
            &remote.backup_ca,
        ]);
        let last = RemoteBackupRecord::current(&store.cached()).cloned().unwrap_or_default();
        // One that is dated in the future shows that the clock has gone back, and counts as none.
        let age = last
            .taken
            .and_then(|taken| Duration::try_from(Timestamp::now().duration_since(taken)).ok());
        let due_in = age
            .filter(|_| last.settings == settings)
            .map(|age| config.backup_interval.saturating_sub(age));
        let pause = tried
            .filter(|(own, ..)| *own == settings)
            .map(|(_, at, pause)| pause.min(config.backup_interval).saturating_sub(at.elapsed()));
        let wait = due_in.max(pause).unwrap_or_default();
        if !wait.is_zero() {
            tokio::select! {
                () = sleep(wait) => {}
                () = changes.changed() => {}
            }
            continue;
        }
        let mut record = RemoteBackupRecord { url: remote.backup_url.clone(), ..last };
        let (start, mut has_uploaded) = (Instant::now(), false);
        if store.etcd().status().await.is_ok_and(|status| status.is_leader) {
            let before = record.problem.take();
            match Box::pin(send(store, sessions, &config)).await {
                Ok((taken, problem)) => {
                    has_uploaded = true;
                    (record.settings, record.taken, record.problem) =
                        (settings, taken.or(record.taken), problem);
                }
                Err(error) => record.problem = Some(error.to_string()),
            }
            record.problem = record.problem.as_deref().map(one_line);
            if let Some(problem) = record.problem.as_ref().filter(|_| record.problem != before) {
                tracing::warn!("backup_url: {problem}");
            }
            if let Err(refusal) = store.transact(|txn| Ok(txn.put(&Only, &record))).await {
                tracing::debug!("cannot record the backup: {refusal}");
            }
        }
        // Whatever else has failed, more uploads than one in an interval would push the older backups out.
        tried = Some(match has_uploaded {
            true => (settings, start, config.backup_interval),
            false => (settings, Instant::now(), RETRY),
        });
    }
}

/// It fails if nothing is uploaded. Otherwise it gives the time of a whole backup, and what else has gone wrong. A backup
/// that lacks something must not push out those that have it.
async fn send(
    store: &Store,
    sessions: &NodeSessions,
    config: &ClusterConfig,
) -> Result<(Option<Timestamp>, Option<String>), hearth_remote::Error> {
    let bucket = Bucket::new(&config.remote)?;
    let (summary, file) = super::finish(super::begin(store).await?, sessions).await?;
    if let Some(path) = summary.damaged_records.first() {
        return Err(format!("{path} is damaged, so the earlier backups are kept").into());
    }
    if let Some(problem) = summary.kubernetes_problem {
        bucket.put(summary.cluster_id, WITHOUT_KUBERNETES, file).await?;
        return Ok((
            None,
            Some(format!("{WITHOUT_KUBERNETES} has only Hearth's records: {problem}")),
        ));
    }
    bucket.put(summary.cluster_id, &summary.file_name(), file).await?;
    let count = Some(config.remote.backup_url_count)
        .filter(|count| *count > 0)
        .unwrap_or(config.backup_count);
    let pruned = bucket.prune(summary.cluster_id, &summary.file_name(), count as usize).await;
    Ok((
        Some(summary.taken),
        pruned
            .err()
            .map(|cause| format!("the last has arrived, but the others are not in order: {cause}")),
    ))
}
