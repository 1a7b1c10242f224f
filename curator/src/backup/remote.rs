//! Sends scheduled backups to `backup_url`. The curator on etcd's leader does it, so each interval gives one file.

use std::convert::Infallible;
use std::time::Duration;

use hearth_model::{ClusterConfig, Refusal, one_line};
use hearth_remote::s3::Bucket;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::records::{ClusterRecord, Only, RemoteBackupRecord};
use crate::rules::services::version_of;
use crate::sessions::NodeSessions;
use crate::store::{State, Store};

/// The longest pause after a failure, and between two looks at who leads.
const RETRY: Duration = Duration::from_mins(1);
const WITHOUT_KUBERNETES: &str = "without-kubernetes.age";

impl RemoteBackupRecord {
    /// Unless it is of another URL than the cluster has now.
    pub fn current(state: &State) -> Option<&Self> {
        let url = &state.get::<ClusterRecord>(&Only)?.config.remote.backup_url;
        state.get::<Self>(&Only).filter(|last| last.url == *url)
    }
}

pub(crate) async fn run(store: &Store, sessions: &NodeSessions) -> Infallible {
    let (mut changes, mut tried) = (store.changes().subscribe(None), None::<(u64, Instant)>);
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
            .filter(|_| last.settings == settings && last.problem.is_none())
            .map(|age| config.backup_interval.saturating_sub(age));
        let pause = tried
            .filter(|(own, _)| *own == settings)
            .map(|(_, at)| RETRY.min(config.backup_interval).saturating_sub(at.elapsed()));
        let wait = due_in.max(pause).unwrap_or_default();
        if !wait.is_zero() {
            tokio::select! {
                () = sleep(wait) => {}
                () = changes.changed() => {}
            }
            continue;
        }
        let record = RemoteBackupRecord { url: remote.backup_url.clone(), settings, ..last };
        if let Err(refusal) = Box::pin(attempt(store, sessions, &config, record)).await {
            tracing::debug!("no backup is sent now: {refusal}");
        }
        tried = Some((settings, Instant::now()));
    }
}

async fn attempt(
    store: &Store,
    sessions: &NodeSessions,
    config: &ClusterConfig,
    mut record: RemoteBackupRecord,
) -> Result<(), Refusal> {
    if !store.etcd().status().await?.is_leader {
        return Ok(());
    }
    match send(store, sessions, config).await {
        Ok(taken) => (record.taken, record.problem) = (Some(taken), None),
        Err(error) => {
            let problem = Some(one_line(&error.to_string()));
            if problem != record.problem {
                tracing::warn!("no backup has arrived at backup_url: {error}");
            }
            record.problem = problem;
        }
    }
    store.transact(|txn| Ok(txn.put(&Only, &record))).await.map(drop)
}

/// A backup that lacks something must not push out those that have it.
async fn send(
    store: &Store,
    sessions: &NodeSessions,
    config: &ClusterConfig,
) -> Result<Timestamp, hearth_remote::Error> {
    let bucket = Bucket::new(&config.remote)?;
    let (summary, file) = super::finish(super::begin(store).await?, sessions).await?;
    if let Some(path) = summary.damaged_records.first() {
        return Err(format!("{path} is damaged, so the earlier backups are kept").into());
    }
    let count = Some(config.remote.backup_url_count)
        .filter(|count| *count > 0)
        .unwrap_or(config.backup_count);
    let name = if summary.kubernetes_problem.is_some() {
        WITHOUT_KUBERNETES.into()
    } else {
        summary.file_name()
    };
    bucket.add(summary.cluster_id, &name, file, count as usize).await?;
    match summary.kubernetes_problem {
        Some(problem) => {
            Err(format!("{WITHOUT_KUBERNETES} has only Hearth's records: {problem}").into())
        }
        None => Ok(summary.taken),
    }
}
