//! A background process that outlives whoever started it, and can be found and stopped later.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail};
use procfs::process::{Process, all_processes};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

/// How long a process has to end after each signal.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// SIGTERM, and SIGKILL if that does not do it.
    Gently,
    /// SIGKILL, as near to a power cut as a process can come.
    AtOnce,
}

/// A program with a pid file and a log file.
///
/// The pid file also has the boot's id and the process's start time, so a pid that has passed to
/// another process is never signalled.
#[derive(Clone, Debug)]
pub struct Service {
    pid_file: PathBuf,
    log_file: PathBuf,
}

impl Service {
    pub fn new(dir: &Path, name: &str) -> Self {
        Self {
            pid_file: dir.join(format!("{name}.pid")),
            log_file: dir.join(format!("{name}.log")),
        }
    }

    /// Starts it in a session of its own, out of reach of the terminal's Ctrl-C and hang-up.
    #[allow(unsafe_code)]
    pub fn start(&self, mut command: Command) -> anyhow::Result<Child> {
        hearth_files::create_dir(self.log_file.parent().unwrap_or(Path::new(".")))?;
        let log = (File::options().create(true).append(true).mode(0o600).open(&self.log_file))
            .map_err(hearth_files::Error::at("open", &self.log_file))?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        // SAFETY: `setsid` is one system call, which is all that may be done between fork and exec.
        unsafe {
            command.pre_exec(|| rustix::process::setsid().map(drop).map_err(io::Error::from))
        };
        let program = command.get_program().display().to_string();
        let mut child = command.spawn().with_context(|| format!("cannot start {program}"))?;
        let identity = identity(Pid::from_child(&child)).unwrap_or_default();
        if let Err(error) = std::fs::write(&self.pid_file, identity) {
            // Unrecorded, it could never be stopped.
            child.kill().and_then(|()| child.wait())?;
            return Err(hearth_files::Error::at("write", &self.pid_file)(error).into());
        }
        Ok(child)
    }

    pub fn is_running(&self) -> bool {
        self.pid().is_some()
    }

    /// Its pid, if it is running.
    pub fn pid(&self) -> Option<Pid> {
        let recorded = std::fs::read_to_string(&self.pid_file).ok()?;
        let pid = Pid::from_raw(recorded.split(' ').next()?.parse::<u32>().ok()?.try_into().ok()?)?;
        (identity(pid)? == recorded).then_some(pid)
    }

    /// A process that it has started, such as a member's etcd.
    pub fn child(&self) -> Option<Pid> {
        let parent = self.pid()?.as_raw_pid();
        let mut all = all_processes().ok()?.filter_map(|process| process.ok()?.stat().ok());
        Pid::from_raw(all.find(|stat| stat.ppid == parent)?.pid)
    }

    /// Returns once it has gone, with whether it was running.
    pub fn stop(&self, how: Stop) -> anyhow::Result<bool> {
        let Some(pid) = self.pid() else { return Ok(false) };
        let signals = [Signal::TERM, Signal::KILL];
        for signal in &signals[usize::from(how == Stop::AtOnce)..] {
            if let Err(error) = kill_process(pid, *signal)
                && self.is_running()
            {
                bail!("cannot stop process {pid}: {error}");
            }
            let deadline = Instant::now() + STOP_TIMEOUT;
            while Instant::now() < deadline {
                if !self.is_running() {
                    // It is not ours to reap if an earlier run of this program started it.
                    let _ = waitpid(Some(pid), WaitOptions::NOHANG);
                    return Ok(true);
                }
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        bail!("process {pid} does not end, even on SIGKILL")
    }

    pub fn log_file(&self) -> &Path {
        &self.log_file
    }

    /// The end of its log, which says why it ended.
    pub fn last_line(&self) -> String {
        let log = std::fs::read(&self.log_file).unwrap_or_default();
        String::from_utf8_lossy(&log).lines().last().unwrap_or_default().into()
    }
}

/// What tells a live process from every other that has had or will have its pid.
fn identity(pid: Pid) -> Option<String> {
    let stat = Process::new(pid.as_raw_pid()).ok()?.stat().ok()?;
    // A zombie with other threads left still has its files and ports.
    if matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1 {
        return None;
    }
    let boot = procfs::sys::kernel::random::boot_id().unwrap_or_default();
    Some(format!("{pid} {} {boot}\n", stat.starttime))
}
