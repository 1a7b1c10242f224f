//! Where Kubernetes is on the machine, and how it is taken off again. All of this blocks.
//!
//! Keys, settings and sockets are in memory, under [`RUN`]. What lasts is in the state directory. The kubelet's and
//! containerd's parts of that are mounted at short, usual paths, which drivers and log collectors expect.

use std::path::{Path, PathBuf};

use anyhow::Context as _;
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};

use super::pods;
use crate::state::Layout;

pub(super) const RUN: &str = "/run/hearth-kubernetes";
pub(super) const KUBELET_DIR: &str = "/var/lib/kubelet";
pub(super) const CONTAINERD_DIR: &str = "/var/lib/hearth-containerd";
const WORKER_MOUNTS: [(&str, &str); 4] = [
    ("kubelet", KUBELET_DIR),
    ("containerd", CONTAINERD_DIR),
    ("logs", "/var/log/pods"),
    ("log-links", "/var/log/containers"),
];
/// The data of a cluster is in a directory that has this prefix, and then the cluster's id.
const CLUSTER_PREFIX: &str = "cluster-";

pub(super) fn run_file(name: &str) -> PathBuf {
    Path::new(RUN).join(name)
}

/// Writes a file under [`RUN`], and returns its path.
pub(super) fn write(name: &str, contents: impl AsRef<[u8]>) -> Result<String, hearth_files::Error> {
    let path = run_file(name);
    hearth_files::create_dir(path.parent().unwrap_or(&path))?;
    hearth_files::replace(&path, contents.as_ref()).map(|()| path.display().to_string())
}

pub(super) fn cluster_on_disk(layout: &Layout) -> Option<u64> {
    let id =
        |path: &PathBuf| path.file_name()?.to_str()?.strip_prefix(CLUSTER_PREFIX)?.parse().ok();
    hearth_files::list(&layout.kubernetes()).ok()?.iter().find_map(id)
}

pub(super) fn bundles(layout: &Layout) -> PathBuf {
    layout.kubernetes().join("bundles")
}

pub(super) fn etcd_dir(layout: &Layout) -> PathBuf {
    cluster_dir(layout).join("etcd")
}

/// Where the worker keeps all that it has.
pub(super) fn worker_dir(layout: &Layout) -> PathBuf {
    cluster_dir(layout).join("worker")
}

pub(super) fn has_pods(layout: &Layout) -> bool {
    worker_dir(layout).exists()
}

pub(super) fn prepare(layout: &Layout, cluster_id: u64) -> anyhow::Result<()> {
    hearth_files::create_dir(&layout.kubernetes().join(format!("{CLUSTER_PREFIX}{cluster_id}")))?;
    Ok(hearth_files::create_dir(Path::new(RUN))?)
}

pub(super) fn mount_worker_dirs(layout: &Layout) -> anyhow::Result<()> {
    for (name, at) in WORKER_MOUNTS {
        let own = worker_dir(layout).join(name);
        hearth_files::create_dir(&own)?;
        if !is_same_dir(&own, at.as_ref()) {
            // Pods must see what the kubelet mounts later, and the state directory must not get a copy of that.
            let mount = || {
                std::fs::create_dir_all(at)?;
                mount_bind(&own, at)?;
                [MountPropagationFlags::PRIVATE, MountPropagationFlags::SHARED]
                    .into_iter()
                    .try_for_each(|kind| mount_change(at, kind))?;
                std::io::Result::Ok(())
            };
            mount().with_context(|| format!("cannot mount {} at {at}", own.display()))?;
        }
    }
    Ok(())
}

/// Whether the kubelet's directory has files that are not this node's.
pub(super) fn has_other_kubelet(layout: &Layout) -> bool {
    let is_own = is_same_dir(&worker_dir(layout).join("kubelet"), KUBELET_DIR.as_ref());
    !is_own && hearth_files::list(KUBELET_DIR.as_ref()).is_ok_and(|files| !files.is_empty())
}

/// Ends the pods, and leaves nothing that keeps the node's storage in use, and no key. The data stays.
pub(super) fn release(layout: &Layout) -> anyhow::Result<()> {
    stop_pods(layout)?;
    Ok(hearth_files::remove(RUN.as_ref()).map(drop)?)
}

pub(super) fn remove_pods(layout: &Layout) -> anyhow::Result<()> {
    stop_pods(layout)?;
    Ok(hearth_files::remove(&worker_dir(layout)).map(drop)?)
}

/// Data that has served is kept by its cluster's id. That of the cluster before stays too, since a restore that has
/// replaced it may be tried again.
pub(super) fn move_etcd_aside(layout: &Layout) -> anyhow::Result<()> {
    let (dir, former) = (etcd_dir(layout), layout.former_kubernetes_etcd());
    if super::etcd::has_served(&dir) {
        let aside = former.join(format!("{:020}", cluster_on_disk(layout).unwrap_or(0)));
        hearth_files::create_dir(&former)?;
        hearth_files::remove(&aside)?;
        hearth_files::rename(&dir, &aside)?;
        tracing::warn!("the former data of Kubernetes' etcd is kept in {}", aside.display());
        for old in hearth_files::list(&former)?.iter().rev().skip(2) {
            hearth_files::remove(old)?;
        }
    }
    Ok(hearth_files::remove(&dir).map(drop)?)
}

/// Only a user's `disable` destroys etcd's data.
pub(super) fn remove(layout: &Layout, is_disabled: bool) -> anyhow::Result<()> {
    remove_pods(layout)?;
    if is_disabled {
        hearth_files::remove(&layout.former_kubernetes_etcd())?;
    } else {
        move_etcd_aside(layout)?;
    }
    // The cluster's directory goes last, since it shows that there is something left to do.
    for path in [RUN.into(), bundles(layout), layout.kubernetes()] {
        hearth_files::remove(&path)?;
    }
    Ok(())
}

fn stop_pods(layout: &Layout) -> anyhow::Result<()> {
    if !has_pods(layout) {
        return Ok(());
    }
    let is_own =
        |(name, at): &(&str, &str)| is_same_dir(&worker_dir(layout).join(name), at.as_ref());
    let own = WORKER_MOUNTS.into_iter().filter(is_own).map(|(_, at)| PathBuf::from(at));
    pods::end(&own.chain([run_file(pods::STATE)]).collect::<Vec<_>>())?;
    Ok(hearth_files::remove(&run_file(pods::STATE)).map(drop)?)
}

fn cluster_dir(layout: &Layout) -> PathBuf {
    layout.kubernetes().join(format!("{CLUSTER_PREFIX}{}", cluster_on_disk(layout).unwrap_or(0)))
}

fn is_same_dir(one: &Path, other: &Path) -> bool {
    let identity = |path| rustix::fs::stat(path).map(|file| (file.st_dev, file.st_ino));
    identity(one).is_ok() && identity(one) == identity(other)
}
