//! A child process as a runnable.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Output, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use rustix::process::{Pid, Signal};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::sync::oneshot;
use tracing::Level;

use crate::log::QUIET;
use crate::output::{self, Piece};
use crate::{Context, inherit_only_stdio};

/// A program that is meant to run until it is stopped.
///
/// Its output joins the runnable's log, up to 1,000 lines and 256 KiB a second for each pipe, after a burst. It gets only
/// [its three standard descriptors](inherit_only_stdio). Stopping sends SIGTERM to its process group, and SIGKILL at
/// the deadline. The kernel kills it when this process ends, even by SIGKILL; that does not reach
/// processes that it has started itself.
pub struct Process {
    command: Command,
    name: String,
    input: Stdio,
    lines: Lines,
}

#[derive(Clone, Copy)]
struct Lines {
    parse: fn(&str) -> (Level, String),
    is_quiet: bool,
}

impl Process {
    pub fn new(command: std::process::Command) -> Self {
        Self {
            name: command.get_program().display().to_string(),
            command: command.into(),
            input: Stdio::null(),
            lines: Lines { parse: |line| (Level::INFO, line.into()), is_quiet: false },
        }
    }

    /// What errors call it, in place of its path.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Its standard input while it [runs](Self::run).
    pub fn reading(self, input: impl Into<Stdio>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// Marks its lines, errors aside, as [quiet](crate::LogLine::is_quiet): worth keeping, and not worth showing unasked.
    pub fn quiet(mut self) -> Self {
        self.lines.is_quiet = true;
        self
    }

    /// Gives each line of output its level and its text.
    pub fn parse_lines(mut self, parse: fn(&str) -> (Level, String)) -> Self {
        self.lines.parse = parse;
        self
    }

    /// Runs a program that ends by itself, with `input` on its standard input. It is killed at the
    /// deadline, or when this future is dropped. The first 64 KiB of each output are kept.
    pub async fn output(self, input: &[u8], deadline: Duration) -> io::Result<Output> {
        let (mut child, _group) = spawn(self.command, Stdio::piped()).await?;
        let (stdin, stdout, stderr) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let feed = async {
            // A program that reads nothing says why by its exit.
            if let Some(mut stdin) = stdin {
                let _ = stdin.write_all(input).await;
            }
        };
        let all = async { tokio::join!(feed, collect(stdout), collect(stderr), child.wait()) };
        let ((), stdout, stderr, status) = tokio::time::timeout(deadline, all).await?;
        Ok(Output { status: status?, stdout: stdout?, stderr: stderr? })
    }

    /// Runs until the runnable is stopped. Any exit before then is an error, which quotes the end
    /// of its output.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let stop = context.stop_signal();
        let stop = async {
            stop.raised().await;
            (Some(Signal::TERM), Duration::MAX)
        };
        self.run_and_stop(stop).await
    }

    /// Like [`Self::run`], for a program that is told to stop in another way. `stop` does that, and gives the
    /// time that it then has.
    pub async fn run_until(self, stop: impl Future<Output = Duration>) -> anyhow::Result<()> {
        self.run_and_stop(async { (None, stop.await) }).await
    }

    async fn run_and_stop(
        self,
        stop: impl Future<Output = (Option<Signal>, Duration)>,
    ) -> anyhow::Result<()> {
        let program = self.name;
        let (mut child, group) = spawn(self.command, self.input)
            .await
            .with_context(|| format!("cannot start {program}"))?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let exit = async {
            tokio::select! {
                _ = child.wait() => {}
                (signal, time_limit) = stop => {
                    signal.into_iter().for_each(|signal| group.signal(signal));
                    let _ = tokio::time::timeout(time_limit, child.wait()).await;
                    drop(group);
                    return None;
                }
            }
            drop(group);
            Some(child.wait().await)
        };
        let output = async { tokio::join!(relay(stdout, self.lines), relay(stderr, self.lines)) };
        tokio::pin!(exit, output);
        let (exit, (last_out, last_err)) = tokio::select! {
            last = &mut output => (exit.await, last),
            // A process that left the group may hold the pipes open for ever.
            exit = &mut exit => (exit, tokio::time::timeout(DRAIN, output).await.unwrap_or_default()),
        };
        let Some(status) = exit.transpose()? else { return Ok(()) };
        Err(match last_err.or(last_out) {
            Some(line) => anyhow!("{program} ended ({status}): {line}"),
            None => anyhow!("{program} ended ({status})"),
        })
    }
}

const DRAIN: Duration = Duration::from_secs(1);
const OUTPUT_KEPT: u64 = 64 << 10;

async fn collect(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut kept = Vec::new();
    if let Some(mut pipe) = pipe {
        (&mut pipe).take(OUTPUT_KEPT).read_to_end(&mut kept).await?;
        tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
    }
    Ok(kept)
}

/// Logs a pipe's lines. Returns the last two errors among them, since a crash often follows the line
/// that has its cause; or else the last line.
async fn relay(
    pipe: Option<impl AsyncRead + Unpin>,
    Lines { parse, is_quiet }: Lines,
) -> Option<String> {
    let (mut last, mut errors) = (None, [None, None]);
    let log = |piece: Piece| {
        let (level, text) = match piece {
            Piece::Line(line) => parse(String::from_utf8_lossy(line).trim_end()),
            Piece::Dropped(bytes) => {
                return tracing::warn!(
                    "{bytes} bytes of output are missing here, because the program writes too fast"
                );
            }
        };
        match level {
            Level::ERROR => tracing::error!("{text}"),
            Level::WARN if is_quiet => tracing::warn!(target: QUIET, "{text}"),
            Level::INFO if is_quiet => tracing::info!(target: QUIET, "{text}"),
            Level::WARN => tracing::warn!("{text}"),
            Level::INFO => tracing::info!("{text}"),
            _ => tracing::debug!("{text}"),
        }
        if level == Level::ERROR {
            errors = [errors[1].take(), Some(text)];
        } else {
            last = Some(text);
        }
    };
    output::read(pipe?, log).await;
    errors.into_iter().flatten().reduce(|cause, crash| format!("{cause}; {crash}")).or(last)
}

/// Kills what is left of a process group when dropped.
struct ProcessGroup(Pid);

impl ProcessGroup {
    fn signal(&self, signal: Signal) {
        // It fails only when the group is already empty.
        let _ = rustix::process::kill_process_group(self.0, signal);
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

async fn spawn(mut command: Command, stdin: Stdio) -> io::Result<(Child, ProcessGroup)> {
    type Job = Box<dyn FnOnce() + Send>;
    // The parent-death signal comes when the *thread* that forked ends, and Tokio's threads may. This
    // one lasts as long as the process.
    static FORKER: LazyLock<mpsc::SyncSender<Job>> = LazyLock::new(|| {
        let (sender, jobs) = mpsc::sync_channel::<Job>(64);
        let _ = std::thread::Builder::new()
            .name("forker".into())
            .spawn(|| jobs.into_iter().for_each(|job| job()));
        sender
    });

    command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.process_group(0).kill_on_drop(true);
    die_with_parent(command.as_std_mut());
    inherit_only_stdio(command.as_std_mut());
    let (runtime, (reply, child)) = (tokio::runtime::Handle::current(), oneshot::channel());
    let job = Box::new(move || {
        let _entered = runtime.enter();
        let _ = reply.send(command.spawn());
    });
    let no_thread = || io::Error::other("no thread is available to start the process");
    FORKER.send(job).map_err(|_| no_thread())?;
    let child = child.await.map_err(|_| no_thread())??;
    let pid =
        child.id().and_then(|id| Pid::from_raw(id.cast_signed())).ok_or(io::ErrorKind::NotFound)?;
    Ok((child, ProcessGroup(pid)))
}

/// Has the kernel kill the program when the thread that starts it ends.
#[expect(unsafe_code, reason = "the parent-death signal can be set only between fork and exec")]
pub fn die_with_parent(command: &mut std::process::Command) {
    let parent = rustix::process::getpid();
    let arm = move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before the signal was armed.
        if rustix::process::getppid() == Some(parent) {
            Ok(())
        } else {
            Err(io::ErrorKind::Interrupted.into())
        }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(arm) };
}
