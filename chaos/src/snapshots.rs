//! Copies of a machine's state directory, each of one instant, to be put back later. They are in memory.

use std::path::Path;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use hearth_launcher::shell;
use tempfile::TempDir;

use crate::disk::BALLAST;
use crate::history::{History, Moment, lock};
use crate::processes::Session;
use crate::programs;
use crate::world::Host;

/// For each machine. The first few are from while the cluster grew, and always stay.
const KEPT: usize = 8;
const ALWAYS_KEPT: usize = 3;

/// Most of etcd's log is room that it has set aside, which `cp` skips. The updates' programs would be most of the
/// rest. A file has a digest as its name only once it is whole, so it is linked to the campaign's own copy.
const TAKE: &str = r#"cd "$1"
    to=$2 ballast=$3 programs=$4
    copy() {
        for path; do
            [ -e "$path" ] || [ -L "$path" ] || continue
            case $path in
            run | lost+found | "$ballast") ;;
            data | data/artifacts | programs) mkdir -m 700 "$to/$path"; copy "$path"/* "$path"/.[!.]* ;;
            *)
                original=$programs/${path##*/}
                if [ -f "$original" ]; then ln "$original" "$to/$path"; else cp -a --sparse=always "$path" "$to/$path"; fi
            esac
        done
    }
    copy *"#;
/// A copy has no `run`, and a real disk would, so that stays.
const PUT_BACK: &str = r#"mkdir -p "$1/$3"
    find "$1/$3" -mindepth 1 -maxdepth 1 ! -name lost+found ! -name run -exec rm -rf {} +
    cp -a --no-preserve=links "$2/$3/." "$1/$3"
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
        let state = host.machine.state_dir();
        let Ok(_turn) = host.processes.try_lock() else { return Ok(()) };
        // Put back, such a disk would enrol as another node.
        if !is_alone && (host.machine.is_blank() || state.join("boot/node.toml").exists()) {
            return Ok(());
        }
        let dir = tempfile::tempdir_in("/run")?;
        Session::of(&host.machine).while_paused(|| {
            let (from, to) = (state.as_os_str(), dir.path().as_os_str());
            shell(TAKE, &[from, to, BALLAST.as_ref(), programs::DIR.as_ref()])
        })?;
        let mut all = lock(&self.0);
        if all.len() >= KEPT {
            all.remove(fastrand::usize(ALWAYS_KEPT..KEPT));
        }
        all.push(Arc::new(Snapshot { dir, taken: history.now(), is_alone }));
        Ok(())
    }

    /// One that has `part`, and is later than `too_old`. Half of the time it is from when the machine was alone, if there is such a one.
    pub fn choose(
        &self,
        part: &str,
        too_old: Option<Moment>,
        random: &mut Rng,
    ) -> Option<Arc<Snapshot>> {
        let mut all = lock(&self.0).clone();
        all.retain(|snapshot| {
            Some(snapshot.taken) > too_old && snapshot.dir.path().join(part).exists()
        });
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
