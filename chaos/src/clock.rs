//! A wall clock for one `hearthd`, by libfaketime. The real machine's clock is never touched.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Context as _;
use hearth_launcher::shell;

pub const SHORTEST_JUMP: Duration = Duration::from_mins(2);
pub const LONGEST_JUMP: Duration = Duration::from_hours(10 * 365 * 24);

/// libfaketime reads the offset again in each new second. Reading it at every call would slow the daemon.
const DELAY: Duration = Duration::from_millis(1100);

pub struct Clock {
    library: PathBuf,
    offset_file: PathBuf,
}

impl Clock {
    pub fn find_library() -> anyhow::Result<PathBuf> {
        let architectures = std::fs::read_dir("/usr/lib")?.flatten().map(|entry| entry.path());
        let dirs =
            architectures.chain(["/usr/lib", "/usr/lib64", "/usr/local/lib"].map(PathBuf::from));
        let mut libraries = dirs.map(|dir| dir.join("faketime/libfaketimeMT.so.1"));
        libraries
            .find(|path| path.exists())
            .context("clock jumps need libfaketime, which is not installed")
    }

    /// libfaketime keeps files in `/dev/shm`, and a process that is killed leaves its own there.
    pub fn prepare(campaign_dir: &Path) -> anyhow::Result<()> {
        match campaign_dir.canonicalize()?.starts_with("/dev/shm") {
            true => Ok(()),
            false => shell("mount -t tmpfs tmpfs /dev/shm", &[]),
        }
    }

    pub fn new(machine: &str) -> anyhow::Result<Self> {
        let offset_file = Path::new("/run").join(format!("{machine}.clock"));
        std::fs::write(&offset_file, "+0")?;
        Ok(Self { library: Self::find_library()?, offset_file })
    }

    pub fn apply_to(&self, command: &mut Command) {
        command.env("LD_PRELOAD", &self.library).env("FAKETIME_TIMESTAMP_FILE", &self.offset_file);
        command.env("FAKETIME_CACHE_DURATION", "0");
        command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("NO_FAKE_STAT", "1");
    }

    /// Returns once the daemon's clock is so many seconds ahead.
    pub fn set(&self, seconds: i64) -> anyhow::Result<()> {
        let next = self.offset_file.with_extension("next");
        std::fs::write(&next, format!("{seconds:+}"))?;
        std::fs::rename(next, &self.offset_file)?;
        std::thread::sleep(DELAY);
        Ok(())
    }
}
