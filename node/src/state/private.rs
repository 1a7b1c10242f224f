//! Small files whose contents are encrypted, beside the vault and the sealed configuration.

use std::path::Path;

use hearth_pki::{Bytes, SecretKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::frame::{self, Format};
use super::{FileError, Layout};

/// What such a file holds, as JSON.
pub(crate) trait Private: Serialize + DeserializeOwned + Send + 'static {
    /// The ciphertext is bound to this, so that no file passes for one of another kind.
    const KIND: &str;
}

#[derive(Serialize, Deserialize)]
pub(super) struct PrivateFile {
    ciphertext: Bytes,
}

impl Format for PrivateFile {
    const KIND: &str = "private";
    const VERSION: u32 = 1;
}

pub(crate) fn read<T: Private>(
    layout: &Layout,
    path: &Path,
    key: &SecretKey,
) -> Result<Option<T>, FileError> {
    let Some(file) = frame::read::<PrivateFile>(layout, path)? else { return Ok(None) };
    let json = key.decrypt(&file.ciphertext.0, T::KIND.as_bytes());
    let json = json.map_err(|_| FileError::Damaged {
        path: path.into(),
        why: "it does not open with this node's keys",
    })?;
    frame::from_json(path, &json).map(Some)
}

pub(crate) fn write<T: Private>(
    layout: &Layout,
    path: &Path,
    key: &SecretKey,
    value: &T,
) -> Result<(), FileError> {
    path.parent().map(|dir| layout.files.create_dir(dir)).transpose()?;
    let ciphertext = Bytes(key.encrypt(&frame::to_json(value), T::KIND.as_bytes()));
    Ok(frame::write(layout, path, &PrivateFile { ciphertext })?)
}
