//! OCI images. A push flattens an image's layers into one plain tar archive, so a node needs to know nothing of
//! layers, and two versions of an image share the chunks of every file that has not changed.
//!
//! The archive has a [`Config`] as `config.json`, and then the files under `rootfs/`.

mod export;
mod flatten;
mod layout;
#[cfg(test)]
mod tests;

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::Path;
use std::time::{Duration, SystemTime};

pub use export::{export, export_directory};
use hearth_model::{Invalid, Refusal, printable};
pub use layout::{Choice, Layout};
use serde::{Deserialize, Serialize};

use crate::archive::{self, Item, Limits, Links};
use crate::failed;

const CONFIG: &str = "config.json";
pub const ROOT: &str = "rootfs";
const VERSION: u32 = 1;

/// How an image is run.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Config {
    version: u32,
    /// As OCI names it, such as `amd64`.
    pub architecture: String,
    /// The entry point, with its default arguments.
    pub command: Vec<String>,
    /// How many of those words are the entry point. A pod's `args` replace the rest.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub entry_point_length: usize,
    /// Each is `NAME=value`.
    pub environment: Vec<String>,
    pub user: String,
    pub working_dir: String,
    pub stop_signal: String,
    /// The image's `/etc/passwd` and `/etc/group`. They are here so that a node follows no link of the image's.
    pub passwd: String,
    pub group: String,
}

fn is_zero(number: &usize) -> bool {
    *number == 0
}

impl Config {
    /// Of an image that [`unpack`] has put into a directory.
    pub fn read(dir: &Path) -> Result<Self, Refusal> {
        let json = hearth_files::read(&dir.join(CONFIG)).map_err(crate::from_files)?;
        let config = json.and_then(|json| serde_json::from_slice::<Self>(&json).ok());
        let unknown = || {
            Invalid::new("the image is not in a form that this release knows; update the node")
                .into()
        };
        config.filter(|config| config.version == VERSION).ok_or_else(unknown)
    }
}

/// Writes one image of a layout as an artifact. `spool` is an empty file, which gets the layers' files meanwhile.
pub fn pack(
    layout: &Layout,
    choice: &Choice,
    spool: File,
    to: impl Write,
    limits: Limits,
) -> Result<(), Refusal> {
    let (mut config, layers) = layout.image(choice)?;
    let mut tree = flatten::Tree::new(spool, limits);
    for layer in &layers {
        let added =
            archive::decompress(layout.blob(layer)?).and_then(|plain| tree.add_layer(plain));
        added.map_err(|error| {
            invalid(format_args!("cannot use the layer {}", layer.digest), &error)
        })?;
    }
    let write = || {
        (config.passwd, config.group) = (tree.text("etc/passwd")?, tree.text("etc/group")?);
        tree.write(&serde_json::to_vec(&config)?, to)
    };
    Ok({ write }().map_err(|error| invalid("cannot flatten the image", &error))?)
}

/// Makes the directory `to`, and fills it. Owners are kept only by root. No file keeps a set-id bit, since a service
/// gains no privileges. Nothing is flushed. After an error, the caller removes the directory.
pub fn unpack(source: impl Read, to: &Path, limits: Limits) -> Result<(), Refusal> {
    let is_root = rustix::process::geteuid().is_root();
    archive::make_dir(to).map_err(failed("create", to))?;
    archive::read(source, limits, Links::Anywhere, |path, item, header, data| {
        let path = to.join(path);
        let mut make = || {
            let file = archive::make(to, &path, item, data)?;
            if let Some(file) = file {
                file.set_modified(
                    SystemTime::UNIX_EPOCH
                        + Duration::from_secs(header.mtime()?.min(u32::MAX.into())),
                )?;
            }
            if is_root {
                let id = |number: u64| u32::try_from(number).map(Some).map_err(io::Error::other);
                lchown(&path, id(header.uid()?)?, id(header.gid()?)?)?;
            }
            // Another user owns all the files, and must be able to read and remove them.
            let least = match item {
                Item::Symlink(_) | Item::HardLink(_) => return Ok(()),
                _ if is_root => 0,
                Item::Directory => 0o700,
                Item::File { .. } => 0o400,
            };
            std::fs::set_permissions(&path, Permissions::from_mode(header.mode()? & 0o1777 | least))
        };
        make().map_err(failed("unpack", &path))
    })
}

fn invalid(what: impl std::fmt::Display, error: &impl ToString) -> Invalid {
    Invalid::new(printable(&format!("{what}: {}", error.to_string())))
}
