use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};

use tar::EntryType::{self, *};

use super::*;
use crate::tests::with_checksums;

/// Each entry's type, name, and contents or target. The names are written as they are.
fn tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (kind, name, text) in entries {
        let mut header = tar::Header::new_gnu();
        let (data, target) = if matches!(kind, Symlink | Link) { ("", *text) } else { (*text, "") };
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(*kind);
        header.set_mode(0o4777);
        header.set_size(data.len() as u64);
        header.set_cksum();
        archive.append(&header, data.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn good() -> Vec<u8> {
    tar(&[
        (Directory, "./", ""),
        (Regular, "./a/b/file", "old"),
        (Regular, "a/b/file", "new"),
        (Directory, "a", ""),
        (Symlink, "c/link", "../a/b/file"),
        (Link, "hard", "./a/b/file"),
    ])
}

#[test]
fn an_archive_is_unpacked_plain_or_compressed() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(&good()).unwrap();
    for bytes in [good(), gzip.finish().unwrap(), zstd::encode_all(&good()[..], 1).unwrap()] {
        let dir = tempfile::tempdir().unwrap();
        let to = dir.path().join("to");
        assert!(is_archive(&bytes[..]));
        unpack(&bytes[..], &to, Limits::default()).unwrap();
        for name in ["a/b/file", "c/link", "hard"] {
            assert_eq!(std::fs::read_to_string(to.join(name)).unwrap(), "new");
        }
        assert_eq!(to.join("hard").metadata().unwrap().permissions().mode() & 0o7122, 0o100);
    }
    assert!(!is_archive(&zstd::encode_all(&[7; 4096][..], 1).unwrap()[..]));
}

#[test]
fn nothing_is_written_or_linked_outside() {
    let cases: [(&[_], _); 11] = [
        (&[(Regular, "../out", "x")], "outside"),
        (&[(Regular, "a/../../out", "x")], "outside"),
        (&[(Symlink, "link", "..")], "could lead outside"),
        (&[(Symlink, "a/link", "../../out")], "could lead outside"),
        (&[(Symlink, "here", "."), (Symlink, "up", "here/..")], "could lead outside"),
        (&[(Symlink, "here", "."), (Symlink, "here/up", "..")], "through a link"),
        (&[(Symlink, "link", "file"), (Regular, "link", "x")], "earlier entry"),
        (&[(Link, "hard", "../out")], "hard link"),
        (&[(Symlink, "a/link", "../b"), (Link, "moved", "a/link")], "hard link"),
        (&[(Char, "device", "")], "device"),
        (&[(Fifo, "pipe", "")], "pipe"),
    ];
    let refused = |dir: &Path, entries: &[_], words: &str| {
        let message = check(&tar(entries)[..], Limits::default()).unwrap_err().message;
        assert!(message.contains(words), "{message}");
        let unpacked = unpack(&tar(entries)[..], &dir.join("to"), Limits::default());
        assert_eq!((unpacked.unwrap_err().message, dir.read_dir().unwrap().count()), (message, 1));
        std::fs::remove_dir_all(dir.join("to")).unwrap();
    };
    let dir = tempfile::tempdir().unwrap();
    cases.into_iter().for_each(|(entries, words)| refused(dir.path(), entries, words));
    let absolute = format!("{}/out", dir.path().display());
    refused(dir.path(), &[(Regular, &absolute, "x")], "absolute");
    refused(dir.path(), &[(Symlink, "link", &absolute)], "could lead outside");
}

#[test]
fn limits_hold_and_a_cut_archive_is_refused() {
    let refusal = |bytes: &[u8], limits| check(bytes, limits).unwrap_err().message;
    let usual = Limits::default();
    assert!(refusal(&good(), Limits { bytes: 5, ..usual }).contains("over the limit"));
    assert!(refusal(&good(), Limits { entries: 4, ..usual }).contains("4 entries"));
    let long = "x".repeat(2 << 20);
    assert!(
        refusal(&tar(&[(GNULongName, "n", &long), (Regular, "a", "")]), usual).contains("1 MiB")
    );
    assert!(refusal(&tar(&[(Regular, "a", &long)])[..5000], usual).contains("damaged"));
}

#[test]
fn the_same_files_pack_to_the_same_bytes() {
    let long = "n".repeat(200);
    let packed = |names: [&str; 2], mode| {
        let (dir, mut bytes) = (tempfile::tempdir().unwrap(), Vec::new());
        std::fs::create_dir(dir.path().join("sub")).unwrap();
        symlink(format!("../{long}"), dir.path().join("sub/link")).unwrap();
        for name in names {
            std::fs::write(dir.path().join(name), name).unwrap();
            std::fs::set_permissions(dir.path().join(name), PermissionsExt::from_mode(mode))
                .unwrap();
        }
        pack(dir.path(), &mut bytes, Limits::default()).unwrap();
        bytes
    };
    let bytes = packed([&long, "z"], 0o600);
    assert!(bytes == packed(["z", &long], 0o664) && bytes != packed(["z", &long], 0o700));
    let dir = tempfile::tempdir().unwrap();
    unpack(&bytes[..], &dir.path().join("to"), Limits::default()).unwrap();
    assert_eq!(std::fs::read_to_string(dir.path().join("to/sub/link")).unwrap(), long);
}

#[test]
fn fuzz_archives() {
    hearth_fuzz::fuzz(&[good()], |bytes| {
        check(&with_checksums(bytes)[..], Limits { bytes: 1 << 20, entries: 100 }).is_ok()
    });
}
