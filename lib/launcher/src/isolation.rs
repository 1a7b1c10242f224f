//! Running a program in namespaces of its own: its traffic reaches nothing else, and its processes and
//! mounts end with it.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context as _, ensure};

const INSIDE: &str = "HEARTH_ISOLATED";

/// The first process reaps orphans, and takes everything along when it is interrupted.
const INIT: &str = r#"trap 'exit 130' INT TERM HUP; ip link set lo up || exit; "$@" & wait $!"#;

/// Runs this program again, with these variables, as root in new user, network, mount and process namespaces.
/// It returns `Ok` only there.
pub fn isolate(variables: &[(&str, &str)]) -> anyhow::Result<()> {
    run_again("-Urnmpf", variables)
}

/// Likewise with no user namespace, in which no block device could be mounted. Only root may do this.
pub fn isolate_as_root(variables: &[(&str, &str)]) -> anyhow::Result<()> {
    run_again("-nmpf", variables)
}

fn run_again(namespaces: &str, variables: &[(&str, &str)]) -> anyhow::Result<()> {
    if std::env::var_os(INSIDE).is_some()
        && rustix::process::getppid().is_some_and(|pid| pid.is_init())
    {
        return Ok(());
    }
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    let error = Command::new("unshare")
        .args([namespaces, "--mount-proc", "--kill-child", "sh", "-c", INIT, "sh"])
        .arg(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .envs(variables.iter().copied())
        .env(INSIDE, "1")
        .env("PATH", path)
        .exec();
    Err(error).context("cannot run unshare")
}

/// Runs a script that must succeed. It finds `arguments` as `$1` and so on.
pub fn shell(script: &str, arguments: &[&std::ffi::OsStr]) -> anyhow::Result<()> {
    let output = Command::new("sh").args(["-ec", script, "sh"]).args(arguments).output()?;
    ensure!(
        output.status.success(),
        "{script}: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
