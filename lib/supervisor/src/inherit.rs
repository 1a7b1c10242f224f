//! What a child process gets of this process's open files, and of its limit on them.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::FdFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The soft limit from before it was first raised. `None` inside means no limit.
static FIRST_SOFT_LIMIT: OnceLock<Option<u64>> = OnceLock::new();

/// Sets both limits on open files to `maximum`. Children still get the soft limit that this process was started
/// with: `select` fails on a descriptor above 1,023, and some programs close every number up to their limit.
pub fn raise_file_limit(maximum: Option<u64>) -> io::Result<()> {
    FIRST_SOFT_LIMIT.get_or_init(|| getrlimit(Resource::Nofile).current);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

/// Gives the program no descriptor but its standard three, and undoes [`raise_file_limit`] for it. It needs `/proc`.
///
/// A C library may open a file without `O_CLOEXEC` at any moment, as libtss2 does the TPM. So this is done in the
/// child, where no other thread runs.
#[expect(unsafe_code, reason = "it can be done only between fork and exec")]
pub fn inherit_only_stdio(command: &mut Command) {
    let soft_limit = FIRST_SOFT_LIMIT.get().copied();
    let prepare = move || {
        close_others_on_exec()?;
        if let Some(soft) = soft_limit {
            let maximum = getrlimit(Resource::Nofile).maximum;
            let current = soft.into_iter().chain(maximum).min();
            setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
        }
        Ok(())
    };
    // SAFETY: the closure makes system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
}

/// Closing them at once would also close the pipe on which the standard library reports a failed exec.
/// `close_range` can mark them only since Linux 5.11.
#[expect(unsafe_code, reason = "the descriptors are known only by their numbers")]
fn close_others_on_exec() -> io::Result<()> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let dir = rustix::fs::open(c"/proc/self/fd", flags, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&dir, &mut buffer);
    while let Some(entry) = entries.next() {
        let number = entry?.file_name().to_str().ok().and_then(|name| name.parse::<RawFd>().ok());
        if let Some(number @ 3..) = number {
            // SAFETY: the kernel has just listed it as open, and the child has no other thread to close it.
            rustix::io::fcntl_setfd(unsafe { BorrowedFd::borrow_raw(number) }, FdFlags::CLOEXEC)?;
        }
    }
    Ok(())
}

/// Gives the program the usual umask, whatever this process has.
#[expect(unsafe_code, reason = "it can be done only between fork and exec")]
pub fn use_usual_umask(command: &mut Command) {
    let set = || {
        rustix::process::umask(Mode::from_raw_mode(0o022));
        Ok(())
    };
    // SAFETY: the closure makes one system call, which neither allocates nor takes a lock.
    unsafe { command.pre_exec(set) };
}
