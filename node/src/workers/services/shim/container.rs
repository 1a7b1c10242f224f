//! Runs an OCI image, with crun. The container has its own root and process ids, and shares the machine's network.
//!
//! Its root is an overlay, so it can write anywhere, and loses that when it stops. The daemon keeps the control groups.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context as _, ensure};
use hearth_artifact::container::{Config, ROOT};
use nix::unistd::Uid;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::identity::Identity;
use super::view::{ETC_HOSTS, mount_memory, path_of};
use super::{HOSTS, PATH, Plan};

pub(crate) const CONTAINER_DATA_DIR: &str = "/hearth/data";
pub(crate) const CONTAINER_RUN_DIR: &str = "/hearth/run";
pub(crate) const CONTAINER_ARTIFACT_DIR: &str = "/hearth/artifact";

const NAME: &str = "service";
const CGROUPS: &str = "/sys/fs/cgroup";
const LOW_PORTS: &str = "CAP_NET_BIND_SERVICE";
/// What an image's entry point needs to set its files up, and to change to a user of its own.
const ROOTS_RIGHTS: [&str; 7] = [
    LOW_PORTS,
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_KILL",
    "CAP_SETGID",
    "CAP_SETUID",
];
/// Through these, root could change or read the machine with no capability.
const MASKED: [&str; 7] = [
    "/proc/acpi",
    "/proc/kcore",
    "/proc/keys",
    "/proc/scsi",
    "/proc/timer_list",
    "/sys/firmware",
    "/sys/devices/virtual/powercap",
];
const READ_ONLY: [&str; 5] =
    ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

pub(super) struct Container {
    runtime: PathBuf,
    /// In memory, since the runtime's files have the service's variables.
    bundle: PathBuf,
    scratch: PathBuf,
    process: Value,
    stop_signal: Signal,
}

impl Container {
    /// The shim must have a mount namespace of its own.
    pub fn prepare(plan: &Plan, image: Config, identity: &Identity) -> anyhow::Result<Self> {
        let (Some((dir, scratch)), Some(user)) = (&plan.image, &identity.inner) else {
            anyhow::bail!("it has no image")
        };
        let own = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        ensure!(
            image.architecture == own,
            "the image is for {}, and this node is {own}; push it with --architecture {own}",
            image.architecture
        );
        let runtime =
            PATH.split(':').map(|dir| Path::new(dir).join("crun")).find(|path| path.is_file());
        let runtime = runtime.context("this node has no crun to run an image with; install it, or build the node's image where it is installed")?;
        let command = if plan.command.is_empty() { &image.command } else { &plan.command };
        ensure!(!command.is_empty(), "the image has no entry point; give the service a command");

        let mut environment =
            BTreeMap::from([("PATH", PATH), ("HOME", &user.home), ("USER", &identity.name)]);
        environment.extend(image.environment.iter().filter_map(|line| line.split_once('=')));
        environment.extend(
            plan.environment.iter().chain(&plan.facts).map(|(name, value)| (&**name, &**value)),
        );
        let rights = if user.uid == 0 { &ROOTS_RIGHTS[..] } else { &[LOW_PORTS] };
        let process = json!({
            "args": command,
            "env": environment.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>(),
            "cwd": Path::new("/").join(&image.working_dir),
            "user": {"uid": user.uid, "gid": user.gid, "additionalGids": identity.groups.iter().map(|gid| gid.as_raw()).collect::<Vec<_>>()},
            "noNewPrivileges": true,
            "capabilities": {"bounding": rights, "effective": rights, "permitted": rights, "inheritable": [LOW_PORTS], "ambient": [LOW_PORTS]},
        });
        let name = image.stop_signal.to_uppercase();
        let named = format!("SIG{}", name.trim_start_matches("SIG"))
            .parse::<nix::sys::signal::Signal>()
            .ok();
        let stop_signal = named
            .map(|signal| signal as i32)
            .or(name.parse().ok())
            .and_then(Signal::from_named_raw);
        let this = Self {
            runtime,
            bundle: scratch.join("bundle"),
            scratch: scratch.clone(),
            process,
            stop_signal: stop_signal.unwrap_or(Signal::TERM),
        };
        this.mount_root(&dir.join(ROOT)).context("cannot mount the image")?;
        // crun refuses a machine with controllers in both versions, even though it is to use none.
        if Path::new(CGROUPS).exists() {
            mount_memory(Path::new(CGROUPS), "size=4k")?;
        }
        fs::write(this.bundle.join("config.json"), this.specification(plan, identity).to_string())?;
        Ok(this)
    }

    pub fn run(&self) -> Command {
        let mut crun = self.crun();
        crun.args(["run", "--no-new-keyring", "--pid-file"])
            .arg(self.pid_file())
            .arg("--bundle")
            .arg(&self.bundle)
            .arg(NAME);
        crun
    }

    /// Another command in the running container.
    pub fn exec(&self, words: &[String]) -> anyhow::Result<Command> {
        let (mut process, file, mut crun) =
            (self.process.clone(), self.bundle.join("probe.json"), self.crun());
        process["args"] = json!(words);
        fs::write(&file, process.to_string())?;
        crun.args(["exec", "--process"]).arg(file).arg(NAME);
        Ok(crun)
    }

    pub fn pid_file(&self) -> PathBuf {
        self.bundle.join("pid")
    }

    pub fn stop_signal(&self) -> Signal {
        self.stop_signal
    }

    fn crun(&self) -> Command {
        let mut crun = Command::new(&self.runtime);
        crun.arg("--cgroup-manager=disabled")
            .arg("--root")
            .arg(self.bundle.join("state"))
            .stdin(Stdio::null());
        crun
    }

    fn mount_root(&self, image: &Path) -> anyhow::Result<()> {
        hearth_files::remove(&self.scratch)?;
        hearth_files::create_dir(&self.bundle)?;
        leave_initramfs(&self.bundle)?;
        mount_memory(&self.bundle, "size=16m,mode=700")?;
        let [upper, work, root] =
            [self.scratch.join("upper"), self.scratch.join("work"), self.bundle.join(ROOT)];
        [&upper, &work, &root].into_iter().try_for_each(fs::create_dir)?;
        let dirs = [File::open(image)?, File::open(upper)?, File::open(work)?];
        let [lower, upper, work] = dirs.each_ref().map(path_of);
        let more = if Uid::effective().is_root() { "" } else { ",userxattr" };
        let options =
            CString::new(format!("lowerdir={lower},upperdir={upper},workdir={work}{more}"))?;
        Ok(rustix::mount::mount(
            "hearth",
            &root,
            "overlay",
            MountFlags::NOSUID | MountFlags::NODEV,
            options.as_c_str(),
        )?)
    }

    fn specification(&self, plan: &Plan, identity: &Identity) -> Value {
        let fresh = |kind: &str, at: &str, options: &str| json!({"type": kind, "source": kind, "destination": at, "options": options.split(' ').collect::<Vec<_>>()});
        let bound = |source: &Path, at: &str, access: &str| json!({"type": "bind", "source": source, "destination": at, "options": ["rbind", "nosuid", "nodev", access]});
        let mut mounts = vec![
            fresh("proc", "/proc", "nosuid nodev noexec"),
            fresh("tmpfs", "/dev", "nosuid mode=755 size=1m"),
            fresh("devpts", "/dev/pts", "nosuid noexec newinstance ptmxmode=0666"),
            fresh("tmpfs", "/dev/shm", "nosuid nodev noexec mode=1777"),
            bound(&plan.data_dir, CONTAINER_DATA_DIR, "rw"),
            bound(&plan.run_dir, CONTAINER_RUN_DIR, "rw"),
        ];
        mounts.extend(
            plan.artifact.iter().map(|(_, seen_at)| bound(seen_at, CONTAINER_ARTIFACT_DIR, "ro")),
        );
        let hosts = if plan.has_hosts { plan.run_dir.join(HOSTS) } else { ETC_HOSTS.into() };
        let files =
            [(hosts.as_path(), ETC_HOSTS), (Path::new("/etc/resolv.conf"), "/etc/resolv.conf")];
        mounts.extend(
            files
                .into_iter()
                .filter(|(source, _)| source.exists())
                .map(|(source, at)| bound(source, at, "ro")),
        );
        let mut linux = json!({"maskedPaths": MASKED, "readonlyPaths": READ_ONLY});
        let mut namespaces = vec!["mount", "pid", "ipc"];
        if Uid::effective().is_root() {
            mounts.push(fresh("sysfs", "/sys", "nosuid nodev noexec ro"));
        } else if let Some(user) = &identity.inner {
            namespaces.push("user");
            linux["uidMappings"] =
                json!([{"containerID": user.uid, "hostID": identity.uid.as_raw(), "size": 1}]);
            linux["gidMappings"] =
                json!([{"containerID": user.gid, "hostID": identity.gid.as_raw(), "size": 1}]);
        }
        linux["namespaces"] = namespaces.into_iter().map(|kind| json!({"type": kind})).collect();
        json!({"ociVersion": "1.0.2", "root": {"path": ROOT}, "process": self.process, "mounts": mounts, "linux": linux})
    }
}

impl Drop for Container {
    /// What is left goes at the next start.
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.bundle, UnmountFlags::DETACH);
        let _ = hearth_files::remove(&self.scratch);
    }
}

/// The runtime cannot `pivot_root` from an initramfs, and its other way would let root out of the container. So the
/// shim's own namespace gets a mount of the same files as its root.
fn leave_initramfs(spare_dir: &Path) -> anyhow::Result<()> {
    let mounts = procfs::process::Process::myself()?.mountinfo()?;
    if mounts
        .iter()
        .rfind(|mount| mount.mount_point == Path::new("/"))
        .is_some_and(|root| root.fs_type == "rootfs")
    {
        rustix::mount::mount_bind_recursive("/", spare_dir)?;
        rustix::process::chdir(spare_dir)?;
        rustix::mount::mount_move(".", "/")?;
        rustix::process::chroot(".")?;
        rustix::process::chdir("/")?;
    }
    Ok(())
}
