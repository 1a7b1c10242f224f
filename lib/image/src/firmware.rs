//! The firmware files that an image's modules ask the kernel for.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use anyhow::ensure;

use crate::input::read;
use crate::programs;
use crate::root::Root;

/// A distribution that compresses them has a kernel that unpacks them.
const ENDINGS: [&str; 3] = ["", ".zst", ".xz"];

/// Adds those that `dir` has, and returns their names. Most are for cards that a machine lacks, so none is required.
pub(crate) async fn add(
    root: &mut Root,
    dir: &Path,
    modules: &[PathBuf],
) -> anyhow::Result<Vec<String>> {
    ensure!(
        dir.is_dir(),
        "{} is not a directory; firmware is usually in /lib/firmware",
        dir.display()
    );
    if modules.is_empty() {
        return Ok(Vec::new());
    }
    let arguments = ["--field=firmware", "--"]
        .map(OsStr::new)
        .into_iter()
        .chain(modules.iter().map(|path| path.as_os_str()));
    let (wanted, mut added) = (programs::run("modinfo", "kmod", arguments).await?, Vec::new());
    let is_inside =
        |name: &&str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    for name in wanted.lines().filter(is_inside).collect::<BTreeSet<_>>() {
        if let Some(file) = ENDINGS
            .iter()
            .map(|ending| format!("{name}{ending}"))
            .find(|file| dir.join(file).is_file())
        {
            root.file(&format!("lib/firmware/{file}"), read(&dir.join(&file))?);
            added.push(file);
        }
    }
    Ok(added)
}
