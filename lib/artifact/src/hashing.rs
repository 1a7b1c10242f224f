//! SHA-256 of bytes in memory, and of a large file in steps.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Instant;

use aws_lc_rs::digest::{self, Context, SHA256};
use hearth_model::Refusal;
use hearth_model::artifact::Digest;

use crate::{STEP, failed};

const BUFFER_BYTES: usize = 256 << 10;

pub fn digest_of(bytes: &[u8]) -> Digest {
    to_digest(digest::digest(&SHA256, bytes))
}

pub fn digest_of_stream(mut stream: impl Read) -> std::io::Result<Digest> {
    let (mut context, mut buffer) = (Context::new(&SHA256), vec![0; BUFFER_BYTES]);
    while let count @ 1.. = stream.read(&mut buffer)? {
        context.update(&buffer[..count]);
    }
    Ok(to_digest(context.finish()))
}

pub(crate) fn to_digest(hash: digest::Digest) -> Digest {
    Digest(hash.as_ref().try_into().expect("SHA-256 has 32 bytes"))
}

/// A file that is being hashed.
pub struct Hashing {
    path: PathBuf,
    file: File,
    context: Context,
}

impl Hashing {
    pub fn open(path: &Path) -> Result<Self, Refusal> {
        let file = File::open(path).map_err(failed("open", path))?;
        Ok(Self { path: path.into(), file, context: Context::new(&SHA256) })
    }

    /// Reads for a moment. Returns the digest at the file's end.
    pub fn step(&mut self) -> Result<Option<Digest>, Refusal> {
        let (start, mut buffer) = (Instant::now(), vec![0; BUFFER_BYTES]);
        while start.elapsed() < STEP {
            match self.file.read(&mut buffer).map_err(failed("read", &self.path))? {
                0 => return Ok(Some(to_digest(self.context.clone().finish()))),
                count => self.context.update(&buffer[..count]),
            }
        }
        Ok(None)
    }
}
