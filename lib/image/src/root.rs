//! The root file system, which the kernel unpacks into memory.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use cpio::NewcBuilder;

/// The last line of `os-release` in a system that can commit a trial of itself.
pub(crate) const TAKES_UPDATES: &str = "HEARTH_UPDATES=1\n";
/// An installer has this line in its place.
pub(crate) const IS_INSTALLER: &str = "HEARTH_INSTALLER=1\n";
const LEVEL: i32 = 9;

const DIRECTORY: u32 = 0o040_755;
const FILE: u32 = 0o100_644;
const PROGRAM: u32 = 0o100_755;
const LINK: u32 = 0o120_777;

pub(crate) fn os_release() -> String {
    format!("ID=hearth\nNAME=Hearth\nVERSION_ID={}\n{TAKES_UPDATES}", env!("CARGO_PKG_VERSION"))
}

/// By path, without the leading slash. A directory sorts before what is in it.
#[derive(Default)]
pub(crate) struct Root(BTreeMap<String, (u32, Vec<u8>)>);

impl Root {
    pub fn skeleton() -> Self {
        let mut root = Self(BTreeMap::new());
        for dir in ["dev", "efi", "proc", "run", "sys", "tmp", "var/lib/hearth"] {
            root.add(dir, DIRECTORY, Vec::new());
        }
        root.link("init", "usr/bin/hearthd");
        root.file("etc/os-release", os_release().into());
        root.file("etc/hosts", "127.0.0.1 localhost\n::1 localhost\n".into());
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

    /// A cpio archive, with each entry compressed by itself. So a file that has not changed gives the same bytes,
    /// and an update need not fetch them. `progress` gets the bytes that are done, and all of them.
    pub fn pack(&self, progress: impl Fn(u64, u64)) -> anyhow::Result<Vec<u8>> {
        let all = self.0.values().map(|(_, contents)| contents.len() as u64).sum();
        let (mut packer, mut packed, mut done) =
            (zstd::bulk::Compressor::new(LEVEL)?, Vec::new(), 0);
        packer.include_checksum(true)?;
        // Kernels before 5.16 refuse the tiny window that a small entry would get with its size.
        packer.include_contentsize(false)?;
        for (path, (mode, contents)) in &self.0 {
            // With one link, the kernel ignores the inode's number.
            let header = NewcBuilder::new(path).nlink(1).mode(*mode);
            let mut entry = header.write(Vec::new(), contents.len().try_into()?);
            entry.write_all(contents)?;
            packed.extend(packer.compress(&entry.finish()?)?);
            done += contents.len() as u64;
            progress(done, all);
        }
        packed.extend(packer.compress(&cpio::newc::trailer(Vec::new())?)?);
        Ok(packed)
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
