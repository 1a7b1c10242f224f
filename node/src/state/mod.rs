//! The state directory. `docs/formats.md` describes its files, and `golden/` pins them.

mod clock;
mod cluster;
mod configuration;
mod directory;
mod disk_key;
mod etcd_data;
mod event_logs;
mod files;
mod frame;
#[cfg(test)]
pub(crate) mod golden;
mod join_key;
mod log_files;
mod membership;
mod network;
mod offline;
pub(crate) mod private;
mod programs;
mod recovery_access;
mod reset;
mod roster;
mod seal;
mod sealed;
mod slots;
mod storage;
#[cfg(test)]
pub(crate) mod testing;
pub(crate) mod tools;
pub(crate) mod volume;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use clock::SavedTime;
pub(crate) use cluster::KnownCluster;
pub(crate) use configuration::{Configuration, Identity, Intent, Permit, Way};
pub(crate) use directory::{Directory, SharedDirectory};
pub(crate) use disk_key::KeyVersion;
pub(crate) use etcd_data::{EtcdNote, StoreFault};
pub(crate) use event_logs::{EventLogs, KERNELS_LOG};
pub(crate) use files::Files;
pub(crate) use frame::FileError;
use hearth_curator::Summary;
use hearth_model::{ClusterId, Invalid, ServiceName};
use hearth_nodefile::NodeFile;
pub(crate) use join_key::JoinKeyFile;
pub(crate) use log_files::{LogClass, LogFiles, LogPlace, OpenSegment};
pub(crate) use membership::OldData;
pub(crate) use network::use_proxy;
pub(crate) use offline::{Event, Grant, Neighbour, Offline, OfflineFile};
pub(crate) use private::Private;
pub use programs::{DueProgram, Programs};
pub(crate) use recovery_access::RecoveryAccess;
pub use reset::{Wiped, reset, reset_with_device, wipe, wipe_with_device};
pub(crate) use roster::{Roster, RosterEntry};
pub(crate) use seal::{Envelope, Seal};
pub(crate) use sealed::{Provisional, Sealed, SealedFile};
pub(crate) use slots::{Account, Attempt, Slots, Trial, UpdateFile};
pub(crate) use storage::{Storage, StoreAccess, Vault};
use tokio::sync::{Mutex, oneshot};
use volume::Device;

use crate::config::Options;

/// A daemon that was just killed, or a child that it had forked, may hold the lock a moment longer.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// Why a node ends by itself. For anything else it stays alive, keeps trying, and says why.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A blank machine has no usable node file, or that file's policy forbids the machine.
    #[error(transparent)]
    FirstBoot(Invalid),
    #[error("another hearthd is using {}; stop it, or choose another --state-dir", .0.display())]
    InUse(std::path::PathBuf),
    #[error("{0}")]
    Volume(String),
    #[error(transparent)]
    Disk(#[from] hearth_files::Error),
}

/// Where things are.
#[derive(Clone)]
pub(crate) struct Layout {
    root: PathBuf,
    /// For the files that every node has. Those of etcd and of services are always on the machine's disk.
    pub files: Arc<dyn Files>,
}

impl Layout {
    pub fn new(state_dir: &Path) -> Self {
        Self { root: state_dir.into(), files: Arc::new(files::LocalFiles) }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The same, with no link and no `..` in its path.
    pub fn resolved(&self) -> Self {
        Self { root: self.root.canonicalize().unwrap_or(self.root.clone()), ..self.clone() }
    }

    /// Readable before unlock.
    pub fn boot(&self) -> PathBuf {
        self.root.join("boot")
    }

    pub fn data(&self) -> PathBuf {
        self.root.join("data")
    }

    /// Sockets; nothing that must be kept.
    pub fn run(&self) -> PathBuf {
        self.root.join("run")
    }

    pub fn node_file(&self) -> PathBuf {
        self.boot().join("node.toml")
    }

    /// Reads a node file, which need not be at [`Self::node_file`].
    pub fn load_node_file(&self, path: &Path) -> Result<NodeFile, hearth_nodefile::Error> {
        NodeFile::load_with(path, |path| self.files.read(path))
    }

    pub fn join_key(&self) -> PathBuf {
        self.boot().join("join-key")
    }

    pub fn sealed(&self) -> PathBuf {
        self.boot().join("sealed")
    }

    pub fn envelope(&self) -> PathBuf {
        self.boot().join("recovery.age")
    }

    /// On an image: who may recover the machine.
    pub fn recovery_access(&self) -> PathBuf {
        self.boot().join("recovery-access")
    }

    pub fn directory(&self) -> PathBuf {
        self.boot().join("directory")
    }

    pub fn damaged_directory(&self) -> PathBuf {
        self.boot().join("directory.damaged")
    }

    /// On an image: the `[network]` table, once the node file is erased.
    pub fn network(&self) -> PathBuf {
        self.boot().join("network.toml")
    }

    pub fn event_log(&self) -> PathBuf {
        self.boot().join("event-log")
    }

    pub fn clock(&self) -> PathBuf {
        self.boot().join("clock")
    }

    pub fn update(&self) -> PathBuf {
        self.boot().join("update")
    }

    pub fn offline(&self) -> PathBuf {
        self.boot().join("offline")
    }

    /// Outside `data/`: a daemon's program must start before that is open.
    pub fn programs(&self) -> PathBuf {
        self.root.join("programs")
    }

    /// There if this is an image's state partition.
    pub fn image_mark(&self) -> PathBuf {
        self.root.join("image")
    }

    pub fn vault(&self) -> PathBuf {
        self.data().join("vault")
    }

    pub fn logs(&self) -> PathBuf {
        self.data().join("logs")
    }

    pub fn artifacts(&self) -> PathBuf {
        self.data().join("artifacts")
    }

    pub fn service_data(&self, name: &ServiceName) -> PathBuf {
        self.data().join("services").join(name.as_str())
    }

    /// The artifacts that services run from.
    pub fn unpacked(&self) -> PathBuf {
        self.data().join("unpacked")
    }

    /// What a container has written outside its data directory.
    pub fn service_scratch(&self, name: &ServiceName) -> PathBuf {
        self.data().join("scratch").join(name.as_str())
    }

    /// There only while the node has a part in Kubernetes.
    pub fn kubernetes(&self) -> PathBuf {
        self.data().join("kubernetes")
    }

    /// Where the data of Kubernetes' etcd goes when the node stops using it.
    pub fn former_kubernetes_etcd(&self) -> PathBuf {
        self.data().join("kubernetes-etcd.former")
    }

    pub fn jobs(&self) -> PathBuf {
        self.data().join("jobs")
    }

    pub fn job(&self, name: &ServiceName) -> PathBuf {
        self.jobs().join(name.as_str())
    }

    /// What the services start from with no curator.
    pub fn offline_services(&self) -> PathBuf {
        self.data().join("offline")
    }

    pub fn offline_service(&self, name: &ServiceName) -> PathBuf {
        self.offline_services().join(name.as_str())
    }

    /// Where a service's files are mounted, in memory.
    pub fn service_run(&self, name: &ServiceName) -> PathBuf {
        self.run().join("services").join(name.as_str())
    }

    /// While one of these backups is there, a restore of it is unfinished. With each, the flag that finishes it.
    pub fn restore_markers(&self) -> [(PathBuf, &'static str); 2] {
        [("restore.age", "--from BACKUP"), ("sole-member.age", "--sole-member")]
            .map(|(name, flag)| (self.data().join(name), flag))
    }

    pub fn check_no_restore(&self) -> anyhow::Result<()> {
        match self.restore_markers().iter().find(|(marker, _)| marker.exists()) {
            Some((_, flag)) => anyhow::bail!(
                "a restore was cut off; stop hearthd, and run `hearthd recover {flag}` again. For an image, run \
                 `ctl node recover {flag}`"
            ),
            None => Ok(()),
        }
    }

    /// Outside `data/`: they are for when that cannot be opened.
    pub fn backups(&self, cluster: ClusterId) -> PathBuf {
        self.root.join("backups").join(cluster.to_string())
    }

    pub fn backup(&self, of: &Summary) -> PathBuf {
        self.backups(of.cluster_id).join(of.file_name())
    }

    /// Something that shows that this is not a blank machine, if there is anything.
    pub fn sign_of_life(&self) -> Result<Option<PathBuf>, hearth_files::Error> {
        let envelope =
            self.files.list(&self.boot())?.into_iter().find(|path| *path == self.envelope());
        Ok(self.data_entries()?.into_iter().next().or(envelope))
    }

    /// Removes what cut-off writes have left.
    pub fn sweep(&self) -> Result<(), hearth_files::Error> {
        let entries = [self.files.list(&self.boot())?, self.files.list(&self.data())?].concat();
        entries
            .iter()
            .filter(|path| hearth_files::is_temporary(path))
            .try_for_each(|path| self.files.remove(path).map(drop))
    }
}

/// A state directory that this process has locked.
#[derive(Clone)]
pub(crate) struct Disk {
    layout: Layout,
    /// Held by whoever works on the files. It has the directory's lock.
    turn: Arc<Mutex<Option<File>>>,
    pub device: Option<Device>,
}

impl Disk {
    pub fn open(Options { state_dir, data_device, .. }: &Options) -> Result<Self, Error> {
        // etcd runs in another directory.
        let root =
            std::path::absolute(state_dir).map_err(hearth_files::Error::at("find", state_dir))?;
        hearth_files::create_dir(&root)?;
        let (lock, layout) = (lock(&root)?, Layout::new(&root));
        hearth_files::create_dir(&layout.run())?;
        let device = data_device.as_ref().map(|path| {
            std::path::absolute(path).map(Device).map_err(hearth_files::Error::at("find", path))
        });
        Ok(Self { layout, turn: Arc::new(Mutex::new(Some(lock))), device: device.transpose()? })
    }

    /// One that no other process can reach, and so needs no lock.
    pub fn private(root: PathBuf, files: Arc<dyn Files>) -> Self {
        Self { layout: Layout { root, files }, turn: Arc::default(), device: None }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Does blocking work on the files, one piece at a time. Work that has begun is finished even if
    /// its runnable is stopped, and before the next begins, so an old write never lands on a newer one.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Layout) -> T + Send + 'static,
    ) -> T {
        let (turn, layout) = (self.turn.clone().lock_owned().await, self.layout.clone());
        let (done, outcome) = oneshot::channel();
        self.layout.files.spawn(Box::new(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(&layout)));
            drop(turn);
            drop(done.send(outcome));
        }));
        match outcome.await {
            Ok(outcome) => outcome.unwrap_or_else(|panic| resume_unwind(panic)),
            // The runtime is shutting down, and is about to drop this task.
            Err(_) => std::future::pending().await,
        }
    }
}

fn lock(state_dir: &Path) -> Result<File, Error> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match hearth_files::try_lock(state_dir)? {
            Some(lock) => return Ok(lock),
            None if Instant::now() > deadline => return Err(Error::InUse(state_dir.into())),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// Locks a mutex whose value no panic can leave half changed.
pub(crate) fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A short name for a Unix socket, whose own path may be over the limit of 107 bytes. It is good for as
/// long as this value lives.
pub(crate) struct SocketPath {
    dir: File,
    name: String,
}

impl SocketPath {
    pub fn new(dir: &Path, name: &str) -> io::Result<Self> {
        Ok(Self { dir: File::open(dir)?, name: name.into() })
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{}", self.dir.as_raw_fd(), self.name).into()
    }
}
