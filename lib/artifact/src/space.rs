//! The free space that artifacts leave for everything else.

use std::fs::File;
use std::path::Path;

use hearth_model::{Reason, Refusal};
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;

use crate::failed;

const MIB: u64 = 1 << 20;

/// Whose disk it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserve {
    /// A tenth of the disk, from 128 MiB to 2 GiB. etcd takes its log in files of 64 MB.
    Member,
    /// A twentieth, from 16 MiB to 1 GiB.
    Worker,
}

impl Reserve {
    /// Refuses unless the reserve is still free after `bytes` more are written.
    pub fn check(self, dir: &Path, bytes: u64) -> Result<(), Refusal> {
        let disk = statvfs(dir).map_err(|errno| failed("measure", dir)(errno.into()))?;
        let total = disk.f_blocks.saturating_mul(disk.f_frsize);
        let reserve = match self {
            Self::Member => (total / 10).clamp(128 * MIB, 2048 * MIB),
            Self::Worker => (total / 20).clamp(16 * MIB, 1024 * MIB),
        };
        if bytes == 0 || disk.f_bavail.saturating_mul(disk.f_frsize) >= bytes + reserve {
            return Ok(());
        }
        // The free space is left out: it changes all the time, and each new message is a write to etcd.
        let message = format!(
            "the disk is too full: the artifact needs {} MiB in {}, and {} MiB must stay free; delete an artifact, or free some space",
            bytes.div_ceil(MIB),
            dir.display(),
            reserve / MIB,
        );
        Err(Refusal::new(Reason::LimitReached, message))
    }
}

/// Takes a file's space at once, so that the next check counts it. Returns whether the file system can do that.
pub(crate) fn allocate(file: &File, size: u64) -> std::io::Result<bool> {
    let is_taken = match (size > 0).then(|| fallocate(file, FallocateFlags::empty(), 0, size)) {
        None | Some(Ok(())) => true,
        Some(Err(Errno::OPNOTSUPP)) => false,
        Some(Err(errno)) => return Err(errno.into()),
    };
    file.set_len(size).map(|()| is_taken)
}
