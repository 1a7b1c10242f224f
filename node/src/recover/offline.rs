//! Running etcd for a moment, on data that is not the node's own.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use hearth_curator::{Backup, Etcd};
use hearth_model::NodeId;
use hearth_supervisor::{Context, Supervisor, runnable};
use jiff::Timestamp;
use tokio::sync::mpsc;

use super::{Recovery, wal};
use crate::disk::Storage;
use crate::etcd::{self, Launch, Start};

const START_DEADLINE: Duration = Duration::from_mins(2);

/// Reads a member's records from a copy of its data. The data itself is not touched.
pub(super) async fn dump(
    recovery: &Recovery,
    program: &Path,
    storage: &Storage,
) -> anyhow::Result<Backup> {
    let layout = recovery.disk.layout();
    let store = storage.vault().store.filter(|store| store.created);
    let store = store.context("this member never got the cluster's records; recover another")?;
    ensure!(layout.has_etcd_log()?, etcd::lost_store(layout, "is missing"));
    let read = async {
        hearth_files::remove(&layout.staged_etcd())?;
        let mut written = Timestamp::UNIX_EPOCH;
        for part in ["member/snap", "member/wal"] {
            let to = layout.staged_etcd().join(part);
            hearth_files::create_dir(&to)?;
            for file in hearth_files::list(&layout.etcd().join(part))? {
                let copy = to.join(file.file_name().unwrap_or_default());
                std::fs::copy(&file, copy).map_err(hearth_files::Error::at("copy", &file))?;
                written = written.max(file.metadata()?.modified()?.try_into()?);
            }
        }
        wal::commit_all(&layout.staged_etcd().join("member/wal"))?;
        let take = async |etcd: Etcd| Ok(Backup::take(&etcd, &store.keys, written).await?);
        with_etcd(recovery, program, storage.configuration().identity.node_id, Start::Alone, take)
            .await
    };
    let backup = read
        .await
        .context("cannot read this member's records; recover another, or a backup with --from");
    hearth_files::remove(&layout.staged_etcd())?;
    backup
}

/// Does some work with an etcd on the staged data, and stops it.
pub(super) async fn with_etcd<T>(
    recovery: &Recovery,
    program: &Path,
    node_id: NodeId,
    start: Start,
    work: impl AsyncFnOnce(Etcd) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let layout = recovery.disk.layout().clone();
    let launch = Launch {
        program: program.into(),
        data: layout.staged_etcd(),
        layout,
        node_id,
        quota: recovery.options.etcd_quota,
        has_peers: false,
        start,
    };
    let socket = launch.prepare()?;
    let (failure, mut failures) = mpsc::channel(1);
    let once = async |(launch, failure): (Launch, mpsc::Sender<_>), context: Context| {
        if let Err(error) = launch.process().run(&context).await {
            failure.send(error).await?;
        }
        Ok(())
    };
    let work = async {
        let etcd = Etcd::at(&socket.path()).await?;
        tokio::time::timeout(START_DEADLINE, etcd.serving())
            .await
            .context("etcd does not come up")?;
        etcd::check_version(&etcd.status().await?.version)?;
        work(etcd).await
    };
    let outcome = async {
        tokio::select! {
            Some(error) = failures.recv() => Err(error),
            outcome = work => outcome,
        }
    };
    Supervisor::new().run(runnable(&(launch, failure), once), outcome).await
}
