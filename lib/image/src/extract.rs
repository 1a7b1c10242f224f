//! Finding the system in a disk image, to push it as an artifact.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::Context as _;
use hearth_model::artifact::SystemHashes;
use hearth_model::image::SLOT_BYTES;

use crate::slot::{self, Slot};
use crate::{check_image, measure};

/// The system of a disk image, or a system by itself. `None` if the file is neither. A node file is left out.
pub fn read_system(path: &Path) -> anyhow::Result<Option<(Vec<u8>, SystemHashes)>> {
    let read = || {
        let (file, mut bytes) = (File::open(path)?, Vec::new());
        if check_image(&file).is_ok() {
            bytes = Slot::first(&file)?.read_system()?;
        } else if slot::starts_as_program(&file) && file.metadata()?.len() <= SLOT_BYTES {
            File::open(path)?.read_to_end(&mut bytes)?;
        }
        anyhow::Ok(measure(&bytes)?.map(|hashes| (bytes, hashes)))
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}
