//! Running etcd for a moment, on data that is not the node's own.

use std::time::Duration;

use anyhow::{Context as _, ensure};
use hearth_curator::{Backup, Etcd};
use hearth_supervisor::{Context, Supervisor, runnable};
use tokio::sync::mpsc;

use super::{Launch, Start, check_version, wal};
use crate::config::Options;
use crate::state::{Layout, Storage};

const START_DEADLINE: Duration = Duration::from_mins(2);

/// Reads a member's records from a copy of its data. The data itself is not touched.
pub(crate) async fn dump(options: &Options, storage: &Storage) -> anyhow::Result<Backup> {
    let disk = &storage.seal().disk;
    let store = storage.store().filter(|store| store.created);
    let store = store.context("this member never got the cluster's records")?;
    let read = async {
        disk.with(copy_data).await?;
        with_etcd(options, storage, Start::Alone, async |etcd: Etcd| {
            Ok(Backup::take(&etcd, &store.keys, None).await?)
        })
        .await
    };
    let backup = Box::pin(read).await;
    disk.with(|layout| hearth_files::remove(&layout.staged_etcd())).await?;
    backup
}

/// Whether etcd runs on this machine when it has no data. If so, it is the data that it fails on.
pub(crate) async fn etcd_works(options: &Options, storage: &Storage) -> bool {
    let clear = || storage.seal().disk.with(|layout| hearth_files::remove(&layout.staged_etcd()));
    let works = clear().await.is_ok()
        && with_etcd(options, storage, Start::New("trial".into()), async |_| Ok(())).await.is_ok();
    clear().await.is_ok() && works
}

fn copy_data(layout: &Layout) -> anyhow::Result<()> {
    layout.check_etcd_disk()?;
    ensure!(layout.has_etcd_log()?, "etcd's data in {} is missing", layout.etcd().display());
    hearth_files::remove(&layout.staged_etcd())?;
    for part in ["member/snap", "member/wal"] {
        let to = layout.staged_etcd().join(part);
        hearth_files::create_dir(&to)?;
        for file in hearth_files::list(&layout.etcd().join(part))? {
            let copy = to.join(file.file_name().unwrap_or_default());
            std::fs::copy(&file, copy).map_err(hearth_files::Error::at("copy", &file))?;
        }
    }
    wal::commit_all(&layout.staged_etcd().join("member/wal"))
}

/// Does some work with an etcd on the staged data, and stops it. The node's own must not be running.
pub(crate) async fn with_etcd<T>(
    options: &Options,
    storage: &Storage,
    start: Start,
    work: impl AsyncFnOnce(Etcd) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let (layout, id) = (storage.disk().layout(), storage.configuration().identity.node_id);
    let launch = Launch { data: layout.staged_etcd(), ..Launch::new(options, layout, id, start)? };
    let socket = launch.prepare()?;
    let (failure, mut failures) = mpsc::channel(1);
    let once = async |(launch, failure): (Launch, mpsc::Sender<_>), context: Context| {
        if let Err(error) = launch.process().run(&context).await {
            failure.send(error).await?;
        }
        Ok(())
    };
    let work = Box::pin(async {
        let etcd = Etcd::at(&socket.path()).await?;
        tokio::time::timeout(START_DEADLINE, etcd.serving())
            .await
            .context("etcd does not start")?;
        check_version(&etcd.status().await?.version)?;
        Box::pin(work(etcd)).await
    });
    let outcome = async {
        tokio::select! {
            Some(error) = failures.recv() => Err(error),
            outcome = work => outcome,
        }
    };
    // Boxed, or an unoptimised build runs out of stack moving it.
    Supervisor::new().run(runnable(&(launch, failure), once), Box::pin(outcome)).await
}
