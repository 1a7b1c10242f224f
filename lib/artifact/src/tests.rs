use std::os::unix::fs::FileExt;
use std::time::Duration;

use hearth_model::artifact::ArtifactKind;
use hearth_model::{ArtifactContents, Reason};

use crate::*;

/// The same bytes on every machine and in every release.
fn noise(seed: &str, size: usize) -> Vec<u8> {
    (0..).flat_map(|block| digest_of(format!("{seed} {block}").as_bytes()).0).take(size).collect()
}

fn describe(bytes: &[u8]) -> (Manifest, ArtifactContents) {
    Manifest::build(bytes, ArtifactKind::File, drop).unwrap()
}

/// Pushes until `most` bytes are sent. Returns how many were.
fn push(store: &Store, bytes: &[u8], most: u64) -> u64 {
    let ((manifest, contents), mut sent) = (describe(bytes), 0);
    let mut step = PushStep::Busy;
    loop {
        let (offset, piece) = match step {
            PushStep::Whole => return sent,
            PushStep::Busy => (0, &[][..]),
            PushStep::Manifest(offset) => {
                let rest = &manifest.as_bytes()[offset as usize..];
                (offset, &rest[..rest.len().min(500)])
            }
            PushStep::Chunks(_) if sent >= most => return sent,
            PushStep::Chunks(ranges) => {
                let range = manifest.piece(&ranges[0], 200_000).unwrap();
                let data = &bytes[range.start as usize..range.end as usize];
                store.partial(&contents.digest).unwrap().write(range.start, data).unwrap();
                sent += data.len() as u64;
                (0, &[][..])
            }
        };
        step = store.push(&contents, offset, piece).unwrap();
    }
}

fn stored(store: &Store, bytes: &[u8]) -> Vec<u8> {
    std::fs::read(store.path(&digest_of(bytes), Part::Bytes)).unwrap()
}

/// Corrects the checksums of a tar archive's headers. Without that, a fuzzer's damage gets no further than them.
pub(crate) fn with_checksums(archive: &[u8]) -> Vec<u8> {
    let mut archive = archive.to_vec();
    for block in archive.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    archive
}

fn new_store() -> (tempfile::TempDir, Store) {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::new(dir.path().into());
    (dir, store)
}

#[test]
fn the_manifest_and_the_cuts_never_change() {
    let golden = include_bytes!("../golden/manifest-1");
    let (manifest, contents) = describe(&noise("golden", 1_500_000));
    assert!(manifest.as_bytes() == golden);
    assert_eq!(Manifest::parse(golden.to_vec()).unwrap().size(), contents.size);
    contents.check().unwrap();
    let mut later = golden.to_vec();
    later[15] = 2;
    assert!(Manifest::parse(later).err().unwrap().to_string().contains("upgrade"));
}

#[test]
fn fuzz_manifests() {
    hearth_fuzz::fuzz(&[describe(&noise("a", 150_000)).0.as_bytes()], |bytes| {
        let manifest = Manifest::parse(bytes.into());
        manifest.inspect(|manifest| _ = manifest.piece(&(70_000..u64::MAX), u64::MAX)).is_ok()
    });
}

#[test]
fn a_change_costs_little_more_than_its_size() {
    let ((_dir, store), old) = (new_store(), noise("old", 8 << 20));
    assert_eq!(push(&store, &old, u64::MAX), 8 << 20);
    let new = [&old[..3 << 20], &noise("new", 1 << 20), &old[(4 << 20) + 777..]].concat();
    let cost = push(&store, &new, u64::MAX) + describe(&new).1.manifest_size;
    assert!((1 << 20..(1 << 20) * 12 / 10).contains(&cost), "{cost}");
    assert!(stored(&store, &new) == new);
}

#[test]
fn repeated_chunks_are_sent_once_and_nothing_is_an_artifact_too() {
    let ((_dir, store), ones) = (new_store(), vec![1; 4 << 20]);
    assert_eq!(push(&store, &ones, u64::MAX), 64 << 10);
    assert!(stored(&store, &ones) == ones);
    assert_eq!((push(&store, &[], u64::MAX), stored(&store, &[])), (0, vec![]));
}

#[test]
fn a_partial_file_serves_what_it_has_and_resumes_after_a_restart() {
    let ((dir, store), bytes) = (new_store(), noise("a", 1 << 20));
    let (first, digest) = (push(&store, &bytes, 300_000), digest_of(&bytes));
    assert!(store.read(&digest, Part::Bytes, 0..1 << 20) == bytes[..first as usize]);
    assert_eq!(store.read(&digest, Part::Bytes, first..u64::MAX), b"");
    assert_eq!(store.list().unwrap(), [(digest, false)].into());

    let store = Store::new(dir.path().into());
    assert_eq!(first + push(&store, &bytes, u64::MAX), 1 << 20);
    assert_eq!(store.list().unwrap(), [(digest, true)].into());
    assert!(!store.remove(&digest, Duration::from_hours(1)).unwrap());
    assert!(store.remove(&digest, Duration::ZERO).unwrap());
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn only_a_damaged_chunk_is_sent_again() {
    let ((_dir, store), bytes) = (new_store(), noise("a", 1 << 20));
    push(&store, &bytes, u64::MAX);
    let digest = digest_of(&bytes);
    let file = std::fs::File::options().write(true).open(store.path(&digest, Part::Bytes)).unwrap();
    file.write_all_at(&[!bytes[500_000]], 500_000).unwrap();
    store.mark_damaged(&digest).unwrap();
    assert!((1..=64 << 10).contains(&push(&store, &bytes, u64::MAX)));

    std::fs::write(store.path(&digest, Part::Manifest), "damaged").unwrap();
    assert_eq!(push(&store, &bytes, u64::MAX), 0);
    assert!(stored(&store, &bytes) == bytes);
}

#[test]
fn wrong_chunks_manifests_and_digests_are_refused() {
    let ((_dir, store), bytes) = (new_store(), noise("a", 10_000));
    let (manifest, true_contents) = describe(&bytes);
    let contents = ArtifactContents { digest: digest_of(b"other"), ..true_contents };
    let other = describe(&noise("b", 10_000)).0;
    assert_eq!(
        store.push(&contents, 0, other.as_bytes()).unwrap_err().reason,
        Reason::InvalidInput
    );

    let settle = |piece: &[u8]| loop {
        match store.push(&contents, 0, piece) {
            Ok(PushStep::Busy) => {}
            step => break step,
        }
    };
    assert!(matches!(settle(manifest.as_bytes()), Ok(PushStep::Chunks(_))));
    let partial = store.partial(&contents.digest).unwrap();
    for (offset, data) in
        [(0, &bytes[1..]), (1, &bytes[1..]), (u64::MAX, &bytes), (0, &[0; 10_000])]
    {
        assert_eq!(partial.write(offset, data).unwrap_err().reason, Reason::InvalidInput);
    }
    partial.write(0, &bytes).unwrap();
    assert!(settle(&[]).unwrap_err().message.contains("have the digest"));
    assert!(store.list().unwrap().is_empty());
}
