//! Reading the files of this machine that go into an image.

use std::path::Path;

use anyhow::{Context as _, ensure};
use hearth_model::image::SLOT_BYTES;

/// A regular file that could fit into a slot.
pub(crate) fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let attempt = || {
        let file = path.metadata()?;
        ensure!(file.is_file(), "it is not a regular file");
        ensure!(file.len() <= 4 * SLOT_BYTES, "it is too large");
        Ok(std::fs::read(path)?)
    };
    attempt().with_context(|| format!("cannot read {}", path.display()))
}
