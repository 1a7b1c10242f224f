//! Copies of a machine's state directory, each of one instant, to be put back later. They are in memory.

use std::path::Path;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use hearth_launcher::shell;
use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

use crate::disk::BALLAST;
use crate::history::{History, Moment, lock};
use crate::world::{Host, wait_for_state};

/// For each machine. The first few are from while the cluster grew, and always stay.
const KEPT: usize = 8;
const ALWAYS_KEPT: usize = 3;

/// Most of etcd's log is room that it has set aside, which `cp` skips.
const TAKE: &str = r#"cd "$1"
    for name in *; do
        case $name in run | lost+found | "$3") ;; *) cp -a --sparse=always "$name" "$2" ;; esac
    done"#;
/// A copy has no `run`, and a real disk would, so that stays.
const PUT_BACK: &str = r#"mkdir -p "$1/$3"
    find "$1/$3" -mindepth 1 -maxdepth 1 ! -name lost+found ! -name run -exec rm -rf {} +
    cp -a "$2/$3/." "$1/$3"
    sync -f "$1""#;

#[derive(Default)]
pub struct Snapshots(Mutex<Vec<Arc<Snapshot>>>);

pub struct Snapshot {
    dir: TempDir,
    pub taken: Moment,
    /// Whether the machine was the only member.
    pub is_alone: bool,
}

impl Snapshots {
    /// Takes none of a machine that a fault is at, or that has yet to enrol.
    pub fn take(&self, host: &Host, history: &History, is_alone: bool) -> anyhow::Result<()> {
        let (state, daemon) = (host.machine.state_dir(), host.machine.daemon());
        let Ok(_turn) = host.processes.try_lock() else { return Ok(()) };
        // Put back, such a disk would enrol as another node.
        if !is_alone && (host.machine.is_blank() || state.join("boot/node.toml").exists()) {
            return Ok(());
        }
        let dir = tempfile::tempdir_in("/run")?;
        let mut stopped = Vec::new();
        let mut copy = || {
            // The daemon first, so that it starts no other etcd.
            for find in [hearth_launcher::Service::pid, hearth_launcher::Service::child] {
                if let Some(pid) =
                    find(&daemon).filter(|pid| kill_process(*pid, Signal::STOP).is_ok())
                {
                    stopped.push(pid);
                    wait_for_state(pid, "TZX")?;
                }
            }
            shell(TAKE, &[state.as_os_str(), dir.path().as_os_str(), BALLAST.as_ref()])
        };
        let copied = copy();
        stopped.into_iter().for_each(|pid| _ = kill_process(pid, Signal::CONT));
        copied?;
        let mut all = lock(&self.0);
        if all.len() >= KEPT {
            all.remove(fastrand::usize(ALWAYS_KEPT..KEPT));
        }
        all.push(Arc::new(Snapshot { dir, taken: history.now(), is_alone }));
        Ok(())
    }

    /// One that has `part`. Half of the time it is from when the machine was alone, if there is such a one.
    pub fn choose(&self, part: &str, random: &mut Rng) -> Option<Arc<Snapshot>> {
        let mut all = lock(&self.0).clone();
        all.retain(|snapshot| snapshot.dir.path().join(part).exists());
        if random.bool() && all.iter().any(|snapshot| snapshot.is_alone) {
            all.retain(|snapshot| snapshot.is_alone);
        }
        random.choice(all)
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

impl Snapshot {
    /// Replaces a directory of a stopped machine's state; with an empty `part`, all of it.
    pub fn put_back(&self, state: &Path, part: &str) -> anyhow::Result<()> {
        shell(PUT_BACK, &[state.as_os_str(), self.dir.path().as_os_str(), part.as_ref()])
    }
}
