//! The two programs that updates go back and forth between. Each is this build's `hearthd`, with its name added.
//!
//! Two are enough for any number of updates, so the cluster stores no more, and nothing is pushed under faults.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use hearth_launcher::{Owner, sibling};
use rustix::process::Pid;

/// Also the names of their artifacts.
pub const NAMES: [&str; 2] = ["hearthd-a", "hearthd-b"];
/// Has each program under its digest, which is also its name on a node's disk.
pub const DIR: &str = "/run/programs";

/// A node stages a program only if this much of its disk stays free.
const RESERVE_MIB: u64 = 256;
/// A member has both artifacts, the committed program and the staged one.
const COPIES: u64 = 4;

/// The room that updates need on each disk, in MiB.
pub fn room() -> anyhow::Result<u64> {
    Ok(RESERVE_MIB + COPIES * sibling("hearthd")?.metadata()?.len().div_ceil(1 << 20))
}

pub fn push(owner: &Owner) -> anyhow::Result<()> {
    let installed = std::fs::read(sibling("hearthd")?)?;
    std::fs::create_dir(DIR)?;
    for name in NAMES {
        let program = [installed.as_slice(), name.as_bytes()].concat();
        let path = Path::new(DIR).join(hearth_pki::sha256_hex(&program));
        std::fs::write(&path, program)?;
        // A snapshot links to this file, and a node runs the copy that is put back.
        std::fs::set_permissions(&path, Permissions::from_mode(0o700))?;
        owner.text(&format!("artifact push {name} {} --timeout 3m", path.display()))?;
    }
    Ok(())
}

/// The name of the program that a process runs, by the kernel's word and not the node's.
pub fn run_by(pid: Pid) -> Option<&'static str> {
    let program = File::open(format!("/proc/{pid}/exe")).ok()?;
    let mut end = [0; 32];
    let offset = program.metadata().ok()?.len().checked_sub(end.len() as u64)?;
    program.read_exact_at(&mut end, offset).ok()?;
    let name = NAMES.into_iter().find(|name| end.ends_with(name.as_bytes()));
    Some(name.unwrap_or("the installed hearthd"))
}
