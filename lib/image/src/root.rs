//! The root file system, which the kernel unpacks into memory.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use cpio::NewcBuilder;

pub(crate) const OS_RELEASE: &str =
    concat!("ID=hearth\nNAME=Hearth\nVERSION_ID=", env!("CARGO_PKG_VERSION"), "\n");
const LEVEL: i32 = 9;
const CHUNK: usize = 1 << 20;

const DIRECTORY: u32 = 0o040_755;
const FILE: u32 = 0o100_644;
const PROGRAM: u32 = 0o100_755;
const LINK: u32 = 0o120_777;

/// By path, without the leading slash. A directory sorts before what is in it.
pub(crate) struct Root(BTreeMap<String, (u32, Vec<u8>)>);

impl Root {
    pub fn skeleton() -> Self {
        let mut root = Self(BTreeMap::new());
        for dir in ["dev", "efi", "proc", "run", "sys", "tmp", "var/lib/hearth"] {
            root.add(dir, DIRECTORY, Vec::new());
        }
        root.link("init", "usr/bin/hearthd");
        root.file("etc/os-release", OS_RELEASE.into());
        root.file("etc/nsswitch.conf", "hosts: files dns\n".into());
        root
    }

    pub fn file(&mut self, path: &str, contents: Vec<u8>) {
        self.add(path, FILE, contents);
    }

    pub fn program(&mut self, path: &str, contents: Vec<u8>) {
        self.add(path, PROGRAM, contents);
    }

    pub fn link(&mut self, path: &str, target: &str) {
        self.add(path, LINK, target.into());
    }

    /// A cpio archive in zstd. `progress` gets the bytes that are done, and all of them.
    pub fn pack(&self, progress: impl Fn(u64, u64)) -> anyhow::Result<Vec<u8>> {
        let all = self.0.values().map(|(_, contents)| contents.len() as u64).sum();
        let (mut packer, mut done) = (zstd::Encoder::new(Vec::new(), LEVEL)?, 0);
        packer.include_checksum(true)?;
        for ((path, (mode, contents)), inode) in self.0.iter().zip(1..) {
            let header = NewcBuilder::new(path).ino(inode).mode(*mode);
            let mut entry = header.write(&mut packer, contents.len().try_into()?);
            for chunk in contents.chunks(CHUNK) {
                entry.write_all(chunk)?;
                done += chunk.len() as u64;
                progress(done, all);
            }
            entry.finish()?;
        }
        Ok(cpio::newc::trailer(packer)?.finish()?)
    }

    fn add(&mut self, path: &str, mode: u32, contents: Vec<u8>) {
        let path = path.trim_start_matches('/');
        let parents = Path::new(path).ancestors().skip(1).filter_map(Path::to_str);
        for parent in parents.filter(|parent| !parent.is_empty()) {
            self.0.entry(parent.into()).or_insert((DIRECTORY, Vec::new()));
        }
        self.0.insert(path.into(), (mode, contents));
    }
}
