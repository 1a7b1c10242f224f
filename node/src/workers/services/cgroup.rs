//! Control groups, of version 2 or 1. They hold a service to its limits, and find every process that it has left.
//!
//! Each service's group is in one for all of the node's services. That one gets no more CPU than `hearthd` and etcd
//! when both want it, and cannot take all of the machine's memory or process ids.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use hearth_model::ServiceName;
use hearth_model::service::Limits;
use procfs::Current;
use procfs::process::Process;
use rustix::process::{Pid, Signal};

use crate::state::locked;

const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
/// In version 2, a group that has limited groups in it can have no process of its own. So the daemon moves here.
const OWN_GROUP: &str = "hearthd";
const CPU_PERIOD_MICROS: u64 = 100_000;
const MIB: u64 = 1 << 20;
const KILL_PAUSE: Duration = Duration::from_millis(10);
const KILL_TRIES: usize = 200;

/// Held while the group of all services is made or removed.
static TURN: Mutex<()> = Mutex::new(());

/// One service's group, in each hierarchy. Dropping it removes it, if it is empty.
pub(super) struct Cgroup(Vec<Place>);

/// A group in one hierarchy.
#[derive(Clone)]
struct Place {
    dir: PathBuf,
    is_v2: bool,
    controllers: Vec<&'static str>,
}

impl Cgroup {
    /// Makes the group afresh. An error means that the node cannot enforce one of the limits, or has no groups at all.
    pub async fn make(
        state_dir: &Path,
        name: &ServiceName,
        limits: Limits,
    ) -> anyhow::Result<Self> {
        // Several nodes may run in one group, as in the demo.
        let node = state_dir.metadata().map(|dir| format!("hearth-{}-{}", dir.dev(), dir.ino()))?;
        let (name, own) = (format!("{name}.service"), own_places()?);
        let group = Self(own.iter().map(|place| place.child(&node).child(&name)).collect());
        group.kill().await;
        let _turn = locked(&TURN);
        for (own, place) in own.iter().zip(&group.0) {
            let _ = fs::remove_dir(&place.dir);
            let all = own.child(&node);
            own.add(&all, &limits_of_all()?)?;
            all.add(place, &limits)?;
        }
        let limited =
            [limits.memory.is_some(), limits.millicores.is_some(), limits.processes.is_some()];
        for (controller, _) in CONTROLLERS.iter().zip(limited).filter(|(_, is_limited)| *is_limited)
        {
            ensure!(
                group.0.iter().any(|place| place.has(controller)),
                "hearthd's control group has no {controller} controller"
            );
        }
        Ok(group)
    }

    /// A process joins the group by writing `0` to each of these.
    pub fn entrances(&self) -> Vec<PathBuf> {
        self.0.iter().map(|place| place.dir.join("cgroup.procs")).collect()
    }

    /// Whether the kernel has killed one of its processes for lack of memory.
    pub fn has_run_out_of_memory(&self) -> bool {
        self.0.iter().any(|place| {
            let events =
                place.read(if place.is_v2 { "memory.events" } else { "memory.oom_control" });
            events
                .lines()
                .filter_map(|line| line.strip_prefix("oom_kill "))
                .any(|count| count != "0")
        })
    }

    /// Kills every process in it, and waits a moment for them to go.
    pub async fn kill(&self) {
        for _ in 0..KILL_TRIES {
            let listed = self.0.first().map(|place| place.read("cgroup.procs")).unwrap_or_default();
            if listed.is_empty() {
                return;
            }
            for pid in listed.lines().filter_map(|number| Pid::from_raw(number.parse().ok()?)) {
                let _ = rustix::process::kill_process(pid, Signal::KILL);
            }
            tokio::time::sleep(KILL_PAUSE).await;
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _turn = locked(&TURN);
        // The kernel refuses to remove a group that is in use, as that of all services mostly is.
        self.0
            .iter()
            .flat_map(|place| place.dir.ancestors().take(2))
            .for_each(|dir| drop(fs::remove_dir(dir)));
    }
}

impl Place {
    fn child(&self, name: &str) -> Self {
        Self { dir: self.dir.join(name), ..self.clone() }
    }

    fn has(&self, controller: &str) -> bool {
        self.controllers.contains(&controller)
    }

    fn add(&self, child: &Self, limits: &Limits) -> anyhow::Result<()> {
        for controller in self.controllers.iter().filter(|_| self.is_v2) {
            self.write("cgroup.subtree_control", format_args!("+{controller}"))?;
        }
        fs::create_dir_all(&child.dir)
            .with_context(|| format!("cannot make {}", child.dir.display()))?;
        child.limit(limits)
    }

    fn limit(&self, limits: &Limits) -> anyhow::Result<()> {
        if let Some(bytes) = limits.memory.filter(|_| self.has("memory")) {
            self.write(if self.is_v2 { "memory.max" } else { "memory.limit_in_bytes" }, bytes)?;
        }
        if let Some(cores) = limits.millicores.filter(|_| self.has("cpu")) {
            let quota = u64::from(cores) * CPU_PERIOD_MICROS / 1000;
            self.write(if self.is_v2 { "cpu.max" } else { "cpu.cfs_quota_us" }, quota)?;
        }
        if let Some(count) = limits.processes.filter(|_| self.has("pids")) {
            self.write("pids.max", count)?;
        }
        // Swap would get round a service's own limit. A kernel that counts no swap has no such file.
        if let Some(bytes) = limits.memory.filter(|_| self.dir.extension().is_some()) {
            let _ = if self.is_v2 {
                self.write("memory.swap.max", 0)
            } else {
                self.write("memory.memsw.limit_in_bytes", bytes)
            };
        }
        Ok(())
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.dir.join(file)).unwrap_or_default()
    }

    fn write(&self, file: &str, value: impl ToString) -> anyhow::Result<()> {
        let path = self.dir.join(file);
        let written = fs::File::options()
            .write(true)
            .open(&path)
            .and_then(|mut file| io::Write::write_all(&mut file, value.to_string().as_bytes()));
        written.with_context(|| format!("cannot write {}", path.display()))
    }
}

/// The daemon's own groups: those of version 1 that have the controllers, or else that of version 2.
fn own_places() -> anyhow::Result<Vec<Place>> {
    let own = Process::myself()?;
    let (groups, mounts) = (own.cgroups()?.0, own.mountinfo()?.0);
    let place = |group: &procfs::ProcessCGroup| {
        let is_v2 = group.hierarchy == 0;
        let controllers: Vec<_> = CONTROLLERS
            .into_iter()
            .filter(|name| group.controllers.iter().any(|own| own == name))
            .collect();
        let mount = mounts.iter().rev().find(|mount| match controllers.first() {
            Some(controller) => {
                mount.fs_type == "cgroup" && mount.super_options.contains_key(*controller)
            }
            None => is_v2 && mount.fs_type == "cgroup2",
        })?;
        let dir =
            mount.mount_point.join(Path::new(&group.pathname).strip_prefix(&mount.root).ok()?);
        Some((Place { dir, is_v2, controllers }, group.pathname == "/"))
    };
    let (v2, v1): (Vec<_>, Vec<_>) =
        groups.iter().filter_map(place).partition(|(place, _)| place.is_v2);
    if !v1.is_empty() {
        return Ok(v1.into_iter().map(|(place, _)| place).collect());
    }
    let (place, is_top) = v2.into_iter().next().context("no control groups are mounted")?;
    Ok(vec![take_over(place, is_top)?])
}

/// Makes room in the daemon's group of version 2, if that is the daemon's to arrange.
fn take_over(mut own: Place, is_top: bool) -> anyhow::Result<Place> {
    if own.dir.ends_with(OWN_GROUP) {
        own.dir.pop();
    } else if own.dir.join("cgroup.type").exists() {
        // Only the machine's root group lacks that file, and the root may have processes of its own.
        let is_marked = |name| rustix::fs::getxattr(&own.dir, name, &mut [0_u8; 8][..]).is_ok();
        ensure!(
            is_top || is_marked("user.delegate") || is_marked("trusted.delegate"),
            "the control group {} is not delegated to hearthd; under systemd, set Delegate=yes",
            own.dir.display()
        );
        let leaf = own.child(OWN_GROUP);
        fs::create_dir_all(&leaf.dir)
            .with_context(|| format!("cannot make {}", leaf.dir.display()))?;
        for pid in own.read("cgroup.procs").lines() {
            let has_ended = |error: &anyhow::Error| {
                error.downcast_ref::<io::Error>().is_some_and(|error| {
                    error.raw_os_error() == Some(rustix::io::Errno::SRCH.raw_os_error())
                        || error.kind() == ErrorKind::NotFound
                })
            };
            leaf.write("cgroup.procs", pid)
                .or_else(|error| if has_ended(&error) { Ok(()) } else { Err(error) })?;
        }
    }
    let available = own.read("cgroup.controllers");
    own.controllers = CONTROLLERS
        .into_iter()
        .filter(|name| available.split_whitespace().any(|own| own == *name))
        .collect();
    Ok(own)
}

/// What all services together may use.
fn limits_of_all() -> anyhow::Result<Limits> {
    let (memory, mut limits) = (procfs::Meminfo::current()?.mem_total, Limits::default());
    limits.memory = Some(memory - (memory / 16).clamp(128 * MIB, 1024 * MIB).min(memory / 2));
    let processes =
        procfs::sys::kernel::threads_max()?.min(procfs::sys::kernel::pid_max()?.cast_unsigned());
    limits.processes = Some(processes / 4 * 3);
    Ok(limits)
}
