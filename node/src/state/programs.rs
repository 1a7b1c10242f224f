//! A daemon's slots: `programs/` in the state directory. The installed `hearthd` reads it at each start, and runs
//! the program that is due.
//!
//! That `hearthd` may be years older than the program that writes here, so the layout never changes:
//!
//! ```text
//! HEX         a program, named by its SHA-256
//! committed   a link to the program that runs by default; with none, the installed program runs
//! trial       a link to the program that is to be tried; a commit renames this link
//! once        the seconds that the trial may take; the installed program removes this before it starts the trial
//! outcome     how a trial has ended, and then its last lines
//! installed   the digest of the installed program, when an update was last staged
//! ```

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use hearth_artifact::digest_of_stream;
use hearth_model::artifact::Digest;
use hearth_model::{Invalid, one_line};
use hearth_supervisor::Process;
use object::elf::FileHeader64;
use object::read::elf::FileHeader;
use object::{Endianness, ReadCache};
use tokio::sync::SetOnce;

use super::slots::{Account, Slots};
use super::{Layout, lock};

/// It is the running program even after its file has been replaced.
const RUNNING: &str = "/proc/self/exe";
/// As systemd's `CacheDirectory=` sets it.
const CACHE_VARIABLE: &str = "CACHE_DIRECTORY";
const VERSION_TIMEOUT: Duration = Duration::from_secs(20);
/// An update must not take the space that etcd and the node's own files need.
const RESERVE: u64 = 256 << 20;

/// The programs that updates have given a daemon.
#[derive(Clone)]
pub struct Programs {
    state_dir: PathBuf,
    installed: PathBuf,
    restart: Arc<SetOnce<()>>,
}

/// The program that the installed `hearthd` is to run.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub enum DueProgram {
    Installed,
    Committed(PathBuf),
    /// It must be stopped unless it has been committed within this time.
    Trial(PathBuf, Duration),
}

impl Programs {
    /// `installed` is the path of the `hearthd` that the system starts.
    pub fn new(state_dir: &Path, installed: &Path) -> Self {
        Self { state_dir: state_dir.into(), installed: installed.into(), restart: Arc::default() }
    }

    /// A trial is given only once.
    pub fn take_due(&self) -> anyhow::Result<DueProgram> {
        if !self.dir().exists() {
            return Ok(DueProgram::Installed);
        }
        let _lock = lock(&self.state_dir)?;
        if self.text("installed")? != Some(self.installed_digest()?.to_string()) {
            // Whoever has installed another program since wants that one.
            hearth_files::remove(&self.dir())?;
            return Ok(DueProgram::Installed);
        }
        if let Some(seconds) = self.text("once")? {
            hearth_files::remove(&self.path("once"))?;
            if let Ok((Some(program), seconds)) =
                self.verified("trial").and_then(|it| Ok((it, seconds.parse()?)))
            {
                return Ok(DueProgram::Trial(program, Duration::from_secs(seconds)));
            }
            self.note_outcome("its file was damaged before it could start", &[])?;
        }
        Ok(self.verified("committed")?.map_or(DueProgram::Installed, DueProgram::Committed))
    }

    /// Whether this program has been committed.
    pub fn is_committed(&self, program: &Path) -> bool {
        self.linked("committed").is_some_and(|linked| linked == program)
            && self.linked("trial").is_none()
    }

    /// Leaves word for the committed program of how a trial has ended.
    pub fn note_outcome(
        &self,
        how: &str,
        last_lines: &[String],
    ) -> Result<(), hearth_files::Error> {
        let text = format!("{}\n{}", one_line(how), last_lines.join("\n"));
        hearth_files::replace(&self.path("outcome"), text.as_bytes())
    }

    /// Resolves when the node wants to be stopped, and the installed program to be started again.
    pub async fn restart_wanted(&self) {
        self.restart.wait().await;
    }

    fn dir(&self) -> PathBuf {
        Layout::new(&self.state_dir).programs()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    fn text(&self, name: &str) -> Result<Option<String>, hearth_files::Error> {
        Ok(hearth_files::read(&self.path(name))?
            .map(|text| String::from_utf8_lossy(&text).trim().into()))
    }

    fn linked(&self, link: &str) -> Option<PathBuf> {
        Some(self.dir().join(self.path(link).read_link().ok()?))
    }

    fn verified(&self, link: &str) -> anyhow::Result<Option<PathBuf>> {
        let Some(program) = self.linked(link) else { return Ok(None) };
        let digest = File::open(&program).and_then(digest_of_stream);
        ensure!(
            digest.is_ok_and(|digest| program == self.program(digest)),
            "{} is damaged",
            program.display()
        );
        Ok(Some(program))
    }

    fn program(&self, digest: Digest) -> PathBuf {
        self.path(&data_encoding::HEXLOWER.encode(&digest.0))
    }

    fn installed_digest(&self) -> Result<Digest, hearth_files::Error> {
        File::open(&self.installed)
            .and_then(digest_of_stream)
            .map_err(hearth_files::Error::at("read", &self.installed))
    }

    /// Removes all but the committed program.
    fn clear(&self) -> Result<(), hearth_files::Error> {
        let kept =
            [Some(self.path("committed")), Some(self.path("installed")), self.linked("committed")];
        let mut all = hearth_files::list(&self.dir())?
            .into_iter()
            .map(Some)
            .filter(|path| !kept.contains(path))
            .flatten();
        all.try_for_each(|path| hearth_files::remove(&path).map(drop))
    }
}

impl Slots for Programs {
    fn open_running(&self) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(File::open(RUNNING)?))
    }

    /// The node's first report waits for this, and hashing can take longer than all the rest of a start.
    fn running_digest(&self) -> io::Result<Digest> {
        let program = File::open(RUNNING)?;
        let Some(cache) = std::env::var_os(CACHE_VARIABLE) else {
            return digest_of_stream(program);
        };
        // Any write to a file changes its ctime, and no program can set that.
        let facts = program.metadata()?;
        let name = format!(
            "digest-{}-{}-{}.{}",
            facts.ino(),
            facts.len(),
            facts.ctime(),
            facts.ctime_nsec()
        );
        let entry = Path::new(&cache).join(name);
        if let Some(digest) =
            std::fs::read_to_string(&entry).ok().and_then(|text| text.parse().ok())
        {
            return Ok(digest);
        }
        digest_of_stream(program).inspect(|digest| drop(std::fs::write(entry, digest.to_string())))
    }

    fn is_trial(&self) -> anyhow::Result<bool> {
        let tried = self.linked("trial").and_then(|program| program.canonicalize().ok());
        Ok(tried.is_some() && tried == Path::new(RUNNING).read_link().ok())
    }

    fn stage(&self, file: &Path, digest: Digest) -> anyhow::Result<()> {
        check_format(file)?;
        hearth_files::create_dir(&self.dir())?;
        self.clear()?;
        let (disk, program) = (rustix::fs::statvfs(self.dir())?, self.program(digest));
        let needed = file.metadata()?.len() + RESERVE;
        ensure!(
            disk.f_bavail.saturating_mul(disk.f_frsize) >= needed,
            "the disk is too full for the new program; make {} MiB free in {}",
            needed >> 20,
            self.dir().display()
        );
        let installed = self.installed_digest()?.to_string();
        if self.text("installed")?.as_ref() != Some(&installed) {
            hearth_files::remove(&self.path("committed"))?;
            hearth_files::replace(&self.path("installed"), installed.as_bytes())?;
        }
        hearth_files::replace_with(&program, |mut copy| {
            io::copy(&mut File::open(file)?, &mut copy)?;
            copy.set_permissions(Permissions::from_mode(0o700))
        })?;
        ensure!(
            digest_of_stream(File::open(&program)?)? == digest,
            "{} is not as it was written",
            program.display()
        );
        check_version(&program)
    }

    fn arm(&self, digest: Digest, limit: Duration) -> anyhow::Result<()> {
        hearth_files::remove(&self.path("trial"))?;
        let name = self.program(digest).file_name().map(PathBuf::from).unwrap_or_default();
        std::os::unix::fs::symlink(name, self.path("trial"))
            .context("cannot link the new program")?;
        Ok(hearth_files::replace(&self.path("once"), limit.as_secs().to_string().as_bytes())?)
    }

    fn commit(&self) -> anyhow::Result<()> {
        if self.is_trial()? {
            hearth_files::rename(&self.path("trial"), &self.path("committed"))?;
        }
        hearth_faults::point(format_args!("update: slots switched"));
        self.clear().inspect_err(|error| tracing::warn!("{error}")).or(Ok(()))
    }

    fn discard(&self) -> anyhow::Result<Option<Account>> {
        let account = self.text("outcome")?.map(|text| {
            let mut lines = text.lines().map(String::from);
            Account { reason: lines.next().unwrap_or_default(), log: lines.collect() }
        });
        self.clear()?;
        Ok(account)
    }

    fn restart(&self, because: &str) {
        if self.restart.set(()).is_ok() {
            tracing::info!("restarting, because {because}");
        }
    }
}

/// The C library would give a program for another machine to a shell, as a script.
fn check_format(file: &Path) -> anyhow::Result<()> {
    let machine = |path: &Path| {
        let contents = ReadCache::new(File::open(path)?);
        let read = FileHeader64::<Endianness>::parse(&contents).and_then(|header| {
            header.sections(header.endian()?, &contents)?;
            Ok(header.e_machine(header.endian()?))
        });
        io::Result::Ok(read.ok())
    };
    let mut start = [0; 2];
    File::open(file)?.read_exact(&mut start)?;
    match machine(file)? {
        None if start == *b"#!" => Ok(()),
        None => {
            Err(Invalid::new("the program is truncated, or is not for a 64-bit machine").into())
        }
        theirs if theirs == machine(RUNNING.as_ref())? => Ok(()),
        _ => {
            let own = std::env::consts::ARCH;
            Err(Invalid::new(format!(
                "the program is for another architecture than this node's {own}"
            ))
            .into())
        }
    }
}

/// Finds a missing library, or a program that is no `hearthd`, while the node still runs.
fn check_version(program: &Path) -> anyhow::Result<()> {
    let mut command = Command::new(program);
    command.arg("--version");
    let output = tokio::runtime::Handle::current()
        .block_on(Process::new(command).output(&[], VERSION_TIMEOUT));
    let fault = match output {
        Ok(output) if output.status.success() && output.stdout.starts_with(b"hearthd ") => {
            return Ok(());
        }
        Ok(output) if output.status.success() => "is not hearthd".into(),
        Ok(output) => format!(
            "fails ({}): {}",
            output.status,
            one_line(String::from_utf8_lossy(&output.stderr).trim())
        ),
        // Another thread's child may still have the file open for writing.
        Err(error) if error.kind() == ErrorKind::ExecutableFileBusy => return Err(error.into()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            "cannot be run from the state directory; mount that without noexec".into()
        }
        Err(error) => format!("does not answer --version: {error}"),
    };
    Err(Invalid::new(format!("the program {fault}")).into())
}
