//! Keeps the bundle's images, and those that users have imported, in containerd.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context as _;
use hearth_artifact::{Reserve, blocking, container};
use hearth_model::artifact::Digest;
use hearth_model::kubernetes::{DNS_IMAGE, PAUSE_IMAGE, image_reference};
use hearth_model::{Reason, Refusal};
use hearth_supervisor::{Context, Latest};
use tokio::time::sleep;

use super::order::Part;
use super::programs::Programs;
use super::{Shared, machine, pods, worker};
use crate::workers::artifacts::ArtifactStatus;

/// On an image in containerd: the digest of the artifact that it has come from.
const SOURCE_LABEL: &str = "hearth.internal/artifact";
/// The kubelet then never collects the image. containerd before 1.6.22 does not tell it so, hence the recheck.
const PINNED: &str = "io.cri-containerd.pinned=pinned";
const RECHECK: Duration = Duration::from_mins(5);
const IMPORT_DEADLINE: Duration = Duration::from_hours(1);

/// Writes `has_pause`.
pub(super) async fn run(
    (shared, programs, has_pause): (Shared, Programs, Latest<()>),
    context: Context,
) -> anyhow::Result<()> {
    let (mut orders, mut artifacts, mut published) =
        (shared.orders.clone(), shared.worker.artifacts.subscribe(), None);
    // An import is much work, so one that has failed waits for the recheck.
    let (containerd, mut failed) = (Containerd(programs.clone()), BTreeMap::new());
    let bundle = shared
        .worker
        .output
        .facts()
        .wait_for(|facts| facts.started[Part::Worker as usize].is_some())
        .await?
        .started[Part::Worker as usize];
    let bundle = bundle.context("the worker is not started")?;
    loop {
        worker::containerd_answers().await;
        artifacts.mark_unchanged();
        let order = orders.borrow_and_update().clone();
        for (name, file) in [(PAUSE_IMAGE, "images/pause.tar"), (DNS_IMAGE, "images/coredns.tar")] {
            if !containerd.has(name, bundle).await? {
                containerd.import(&programs.path(file), name, bundle).await?;
            }
            has_pause.publish_in(&mut published, ());
        }
        let (mut imported, mut wanted) =
            (BTreeSet::new(), BTreeSet::from([PAUSE_IMAGE, DNS_IMAGE].map(String::from)));
        failed.retain(|digest, _| order.images.values().any(|wanted| wanted == digest));
        for (artifact, digest) in &order.images {
            let Some(name) = image_reference(artifact) else { continue };
            if !failed.contains_key(digest) {
                match import_artifact(&shared, &containerd, &name, *digest, order.reserve).await {
                    Ok(is_there) => imported.extend(is_there.then_some(*digest)),
                    Err(error) => {
                        drop(failed.insert(*digest, format!("cannot import {artifact}: {error:#}")))
                    }
                }
            }
            wanted.insert(name);
        }
        let is_fetching = order
            .images
            .values()
            .any(|digest| !imported.contains(digest) && !failed.contains_key(digest));
        shared.worker.output.note(|facts| {
            (facts.images, facts.image_problem) = (imported, failed.values().next().cloned())
        });
        for name in
            containerd.list(&format!("labels.\"{SOURCE_LABEL}\"")).await?.difference(&wanted)
        {
            containerd.images(&["remove", name]).await?;
        }
        context.healthy();
        tokio::select! {
            changed = async { orders.wait_for(|new| new.images != order.images).await.map(drop) } => changed?,
            _ = artifacts.changed(), if is_fetching => {}
            () = sleep(RECHECK) => failed.clear(),
        }
    }
}

/// Returns whether the image is there. If not, the node is still fetching the artifact.
async fn import_artifact(
    shared: &Shared,
    containerd: &Containerd,
    name: &str,
    digest: Digest,
    reserve: Reserve,
) -> anyhow::Result<bool> {
    if containerd.has(name, digest).await? {
        return Ok(true);
    }
    let status = shared.worker.artifacts.borrow().get(&digest).cloned();
    let source = match status {
        Some(ArtifactStatus::Ready(file)) => file,
        _ => return Ok(false),
    };
    let archive = machine::worker_dir(shared.worker.disk.layout()).join("import.tar");
    let (to, own_name) = (archive.clone(), name.to_owned());
    let outcome = async {
        blocking(move || export(&source, &own_name, to, reserve)).await?;
        containerd.import(&archive, name, digest).await
    };
    let outcome = outcome.await;
    hearth_files::remove(&archive)?;
    outcome.map(|()| true)
}

fn export(source: &Path, name: &str, to: PathBuf, reserve: Reserve) -> Result<(), Refusal> {
    let failed = |error: std::io::Error| Refusal::new(Reason::Failed, error.to_string());
    let source = File::open(source).map_err(failed)?;
    // The archive, containerd's copy of it, and the unpacked files.
    reserve.check(
        to.parent().unwrap_or(&to),
        source.metadata().map_err(failed)?.len().saturating_mul(3),
    )?;
    let spool = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(true)
        .open(&to)
        .map_err(failed)?;
    std::fs::remove_file(&to).map_err(failed)?;
    container::export(source, name, spool, BufWriter::new(File::create(&to).map_err(failed)?))
}

struct Containerd(Programs);

impl Containerd {
    async fn has(&self, name: &str, source: Digest) -> anyhow::Result<bool> {
        Ok(self.list(&format!("labels.\"{SOURCE_LABEL}\"==\"{source}\"")).await?.contains(name))
    }

    async fn import(&self, archive: &Path, name: &str, source: Digest) -> anyhow::Result<()> {
        self.images(&["import", &archive.to_string_lossy()]).await?;
        self.images(&["label", name, &format!("{SOURCE_LABEL}={source}"), PINNED]).await?;
        tracing::info!("imported the image {name}");
        Ok(())
    }

    async fn list(&self, filter: &str) -> anyhow::Result<BTreeSet<String>> {
        Ok(self.images(&["list", "--quiet", filter]).await?.lines().map(Into::into).collect())
    }

    async fn images(&self, arguments: &[&str]) -> anyhow::Result<String> {
        let socket = pods::containerd_socket();
        let arguments =
            [&["--address", &socket, "--namespace", "k8s.io", "images"], arguments].concat();
        self.0.output_within(IMPORT_DEADLINE, "ctr", &arguments).await
    }
}
