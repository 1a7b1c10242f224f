//! `hearthd` as an image's first process.
//!
//! PID 1 starts this program again, as `hearthd machine`. That child runs the supervision tree, and waits for the
//! tree's processes. So every other exit that PID 1 sees is an orphan's, and no fault in the tree can end PID 1.

use std::io::{self, Write};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use hearth_model::Power;
use hearth_supervisor::Backoff;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{Pid, Signal, WaitOptions};
use rustix::system::RebootCommand;

const PATH: &str = "/usr/bin:/usr/sbin";
/// A child that has lasted this long is started again at once.
const GOOD_RUN: Duration = Duration::from_mins(1);
const LAST_EXITS: Duration = Duration::from_secs(5);
const MOUNTS: [(&str, &str); 4] =
    [("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev"), ("tmpfs", "/run")];
const CGROUPS: &str = "/sys/fs/cgroup";

/// In a container, PID 1 is an ordinary `hearthd run`.
pub fn is_init() -> bool {
    rustix::process::getpid().is_init()
        && std::env::args_os().next().is_some_and(|name| name == "/init")
}

/// The exit code by which the child asks for this.
pub fn exit_code(power: Power) -> u8 {
    if power == Power::Reboot { 80 } else { 81 }
}

pub fn run() -> ! {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
    loop {
        let started = Instant::now();
        let cause = match std::panic::catch_unwind(keep_child) {
            Ok(Ok(power)) => go_down(power),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "init has panicked".into(),
        };
        say(format_args!("{cause}; starting again"));
        if started.elapsed() > GOOD_RUN {
            backoff.reset();
        }
        sleep(backoff.next_delay());
    }
}

/// Runs the child once, and reaps every process that ends meanwhile.
fn keep_child() -> io::Result<Power> {
    for (kind, at) in MOUNTS {
        if !mounted().iter().any(|(point, _)| point == at) {
            rustix::mount::mount(kind, at, kind, MountFlags::NOSUID, None)
                .map_err(|error| io::Error::other(format!("cannot mount {at}: {error}")))?;
        }
    }
    // It fails if it is done already, or if the kernel has none. A service that needs them then says so.
    let _ = rustix::mount::mount("cgroup2", CGROUPS, "cgroup2", MountFlags::NOSUID, None);
    // Likewise. It has the firmware's event log.
    let _ = rustix::mount::mount(
        "securityfs",
        "/sys/kernel/security",
        "securityfs",
        MountFlags::RDONLY,
        None,
    );
    std::fs::create_dir_all("/run/cryptsetup")?;
    static GUARD: std::sync::Once = std::sync::Once::new();
    GUARD.call_once(|| {
        if let Some(limit) = hearth_node::guard_trial() {
            say(format_args!(
                "this is the trial of an update, which has {}",
                hearth_model::format_duration(limit)
            ));
        }
    });
    say("init starts the node");
    let mut command = Command::new("/usr/bin/hearthd");
    // There is no udev for cryptsetup to wait for.
    command.arg("machine").env("PATH", PATH).env("DM_DISABLE_UDEV", "1");
    let child = Pid::from_child(&command.spawn()?);
    // Ctrl-Alt-Del then sends the child SIGINT, in place of resetting the machine.
    if std::fs::write("/proc/sys/kernel/cad_pid", child.to_string()).is_ok() {
        let _ = rustix::system::reboot(RebootCommand::CadOff);
    }
    let status = loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == child => break status,
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    };
    let is_asked = |power: &Power| status.exit_status() == Some(exit_code(*power).into());
    [Power::Reboot, Power::Off].into_iter().find(is_asked).ok_or_else(|| {
        io::Error::other(match status.terminating_signal() {
            Some(signal) => format!("hearthd was ended by signal {signal}"),
            None => format!("hearthd has exited with {}", status.exit_status().unwrap_or_default()),
        })
    })
}

/// Returns only if the kernel refuses, and then says why.
fn go_down(power: Power) -> String {
    // To the kernel, the process group of init means every process but init.
    let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
    let deadline = Instant::now() + LAST_EXITS;
    while rustix::process::wait(WaitOptions::NOHANG).is_ok() && Instant::now() < deadline {
        sleep(Duration::from_millis(1));
    }
    rustix::fs::sync();
    let is_kernels = |point: &str| {
        point == "/" || MOUNTS.iter().any(|(_, at)| std::path::Path::new(point).starts_with(at))
    };
    for (point, source) in mounted().iter().rev().filter(|(point, _)| !is_kernels(point)) {
        if let Err(error) = rustix::mount::unmount(point, UnmountFlags::empty()) {
            say(format_args!("cannot unmount {source}: {error}"));
        }
    }
    say(format_args!("ready for the {power}"));
    let command =
        if power == Power::Reboot { RebootCommand::Restart } else { RebootCommand::PowerOff };
    let refusal = rustix::system::reboot(command).err().unwrap_or(Errno::INVAL);
    format!("the kernel refuses the {power}: {refusal}")
}

/// Each mount point, with what is mounted there.
fn mounted() -> Vec<(String, String)> {
    let mounts = procfs::mounts().unwrap_or_default();
    mounts.into_iter().map(|mount| (mount.fs_file, mount.fs_spec)).collect()
}

/// Through the kernel's log, at a level that reaches every console.
fn say(words: impl std::fmt::Display) {
    if std::fs::File::options()
        .write(true)
        .open("/dev/kmsg")
        .and_then(|mut log| log.write_all(format!("<2>hearth: {words}\n").as_bytes()))
        .is_err()
    {
        hearth_terminal::note(format_args!("hearth: {words}"));
    }
}
