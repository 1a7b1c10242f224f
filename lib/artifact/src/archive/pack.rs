//! Packs a directory. The same files always give the same bytes, whoever packs them and whenever.

use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use hearth_model::{Invalid, Refusal};
use tar::{EntryType, Header};

use super::Limits;
use super::rules::check_limits;
use crate::failed;

/// Links are packed as links. [`check`](super::check) judges where they lead.
pub fn pack(dir: &Path, to: impl Write, limits: Limits) -> Result<(), Refusal> {
    let (mut bytes, mut entries) = (0, 0);
    walk(dir, |path, file| {
        if !(file.is_file() || file.is_dir() || file.is_symlink()) {
            let message = format!("{} is a device, a pipe or a socket; remove it", path.display());
            return Err(Invalid::new(message).into());
        }
        (bytes, entries) = (bytes + if file.is_file() { file.len() } else { 0 }, entries + 1);
        Ok(check_limits(limits, bytes, entries)?)
    })?;
    let mut archive = tar::Builder::new(to);
    walk(dir, |path, file| {
        append(&mut archive, path, path.strip_prefix(dir).unwrap_or(path), file)
            .map_err(failed("pack", path))
    })?;
    archive.into_inner().and_then(|mut to| to.flush()).map_err(failed("pack", dir))
}

/// Visits each directory before its entries, and the entries in the order of their names.
fn walk(
    dir: &Path,
    mut visit: impl FnMut(&Path, &Metadata) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let entries = |dir: &Path| {
        let paths = dir.read_dir().and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<PathBuf> = paths.map_err(failed("list", dir))?;
        paths.sort_by(|one, other| other.cmp(one));
        Ok::<_, Refusal>(paths)
    };
    let mut waiting = entries(dir)?;
    while let Some(path) = waiting.pop() {
        let file = path.symlink_metadata().map_err(failed("read", &path))?;
        visit(&path, &file)?;
        if file.is_dir() {
            waiting.extend(entries(&path)?);
        }
    }
    Ok(())
}

fn append(
    archive: &mut tar::Builder<impl Write>,
    path: &Path,
    name: &Path,
    file: &Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    let is_plain = file.is_file() && file.permissions().mode() & 0o111 == 0;
    header.set_mode(if is_plain { 0o644 } else { 0o755 });
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header.set_size(0);
    if file.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        return archive.append_link(&mut header, name, path.read_link()?);
    }
    if file.is_dir() {
        header.set_entry_type(EntryType::Directory);
        return archive.append_data(&mut header, name, io::empty());
    }
    header.set_entry_type(EntryType::Regular);
    header.set_size(file.len());
    let mut data = File::open(path)?.take(file.len());
    archive.append_data(&mut header, name, &mut data)?;
    if data.limit() > 0 { Err(io::Error::other("it changed while it was read")) } else { Ok(()) }
}
