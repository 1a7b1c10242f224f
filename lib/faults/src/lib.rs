//! Crash points, for the tests that kill a daemon at every step.
//!
//! Without the `crash-points` feature, which only test builds have, both functions do nothing.
//! With it, the nth pass of a point is called `NAME#n`, and the environment decides:
//!
//! - `HEARTH_TEST_TRACE=FILE` appends each pass to the file, so a test can learn them all.
//! - `HEARTH_TEST_CRASH=NAME#n` ends the process there with SIGKILL.
//! - `HEARTH_TEST_CRASH_ONCE=DIR` does so at each point whose name starts with `membership`, in the first
//!   of the processes that share DIR to get there.
//! - `HEARTH_TEST_LOSE=NAME#n` makes [`lose_reply`] answer true there.
//! - `HEARTH_TEST_ARM=FILE` has no pass count until the file exists, so a test can leave out a boot.

use std::fmt::Arguments;

/// Marks an instant at which a crash must lose nothing.
#[inline]
pub fn point(name: Arguments<'_>) {
    pass(name);
}

/// Marks the arrival of a reply, and says whether to act as if it had not come.
#[inline]
pub fn lose_reply(name: Arguments<'_>) -> bool {
    pass(name)
}

#[cfg(not(feature = "crash-points"))]
#[inline]
fn pass(_: Arguments<'_>) -> bool {
    false
}

#[cfg(feature = "crash-points")]
fn pass(name: Arguments<'_>) -> bool {
    use std::collections::BTreeMap;
    use std::io::Write;
    use std::sync::{Mutex, PoisonError};

    use rustix::process::{Signal, getpid, kill_process};

    if std::env::var_os("HEARTH_TEST_ARM").is_some_and(|file| !std::path::Path::new(&file).exists())
    {
        return false;
    }
    static PASSES: Mutex<BTreeMap<String, u32>> = Mutex::new(BTreeMap::new());
    let mut passes = PASSES.lock().unwrap_or_else(PoisonError::into_inner);
    let count = passes.entry(name.to_string()).and_modify(|count| *count += 1).or_insert(1);
    let pass = format!("{name}#{count}");
    let chosen = |variable| std::env::var(variable).is_ok_and(|value| value == pass);

    if let Some(path) = std::env::var_os("HEARTH_TEST_TRACE") {
        let trace = std::fs::File::options().create(true).append(true).open(path);
        trace
            .and_then(|mut file| file.write_all(format!("{pass}\n").as_bytes()))
            .expect("the trace is writable");
    }
    let is_first =
        |dir| std::fs::File::create_new(std::path::Path::new(&dir).join(name.to_string())).is_ok();
    let is_step = pass.starts_with("membership")
        && std::env::var_os("HEARTH_TEST_CRASH_ONCE").is_some_and(is_first);
    if is_step || chosen("HEARTH_TEST_CRASH") {
        kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
    }
    chosen("HEARTH_TEST_LOSE")
}
