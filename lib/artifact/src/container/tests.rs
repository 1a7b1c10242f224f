use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};
use tar::{EntryType, Header};
use tempfile::TempDir;

use super::*;
use crate::digest_of;
use crate::tests::with_checksums;

/// Each entry is `path/`, `path=contents`, `path->symbolic link` or `path=>hard link`.
fn layer(entries: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for entry in entries.split_whitespace() {
        let forms =
            [("->", EntryType::Symlink), ("=>", EntryType::Link), ("=", EntryType::Regular)];
        let form = forms.iter().find_map(|(sign, kind)| Some((entry.split_once(sign)?, *kind)));
        let ((path, rest), kind) = form.unwrap_or(((entry, ""), EntryType::Directory));
        let (mut header, data) =
            (Header::new_gnu(), if kind == EntryType::Regular { rest } else { "" });
        // The builder's own way would refuse `..`.
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(if data.is_empty() { rest } else { "" }).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o4755);
        header.set_size(data.len() as u64);
        header.set_cksum();
        archive.append(&header, data.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn blob(dir: &Path, bytes: &[u8]) -> Value {
    let digest = digest_of(bytes).to_string();
    std::fs::create_dir_all(dir.join("blobs/sha256")).unwrap();
    std::fs::write(dir.join("blobs").join(digest.replace(':', "/")), bytes).unwrap();
    json!({"digest": digest})
}

fn image(dir: &Path, architecture: &str, layers: &[Vec<u8>]) -> Value {
    let process = json!({"Entrypoint": ["/app"], "Cmd": ["-v"], "Env": null, "User": "till"});
    let config = json!({"os": "linux", "architecture": architecture, "config": process});
    let layers: Vec<_> = layers.iter().map(|bytes| blob(dir, bytes)).collect();
    blob(
        dir,
        json!({"config": blob(dir, config.to_string().as_bytes()), "layers": layers})
            .to_string()
            .as_bytes(),
    )
}

fn flatten(dir: &Path, manifests: &[Value], choice: &Choice) -> Result<Vec<u8>, Refusal> {
    std::fs::write(dir.join("oci-layout"), "{}").unwrap();
    std::fs::write(dir.join("index.json"), json!({"manifests": manifests}).to_string()).unwrap();
    let (layout, mut packed) = (Layout::open(dir, tempfile::tempfile)?.unwrap(), Vec::new());
    pack(&layout, choice, tempfile::tempfile().unwrap(), &mut packed, Limits::default())
        .map(|()| packed)
}

fn unpacked(packed: &[u8]) -> (TempDir, std::path::PathBuf) {
    let dir = tempfile::tempdir().unwrap();
    let to = dir.path().join("image");
    unpack(packed, &to, Limits::default()).unwrap();
    (dir, to)
}

fn listing(dir: &Path, prefix: &str) -> Vec<String> {
    let describe = |path: std::path::PathBuf| {
        let name = format!("{prefix}{}", path.file_name().unwrap().display());
        match path.read_link() {
            Ok(target) => vec![format!("{name}->{}", target.display())],
            Err(_) if path.is_dir() => {
                [vec![format!("{name}/")], listing(&path, &format!("{name}/"))].concat()
            }
            Err(_) => vec![format!("{name}={}", std::fs::read_to_string(path).unwrap())],
        }
    };
    let mut all: Vec<_> = hearth_files::list(dir).unwrap().into_iter().flat_map(describe).collect();
    all.sort();
    all
}

fn result(layers: &[&str]) -> Result<String, Refusal> {
    let dir = tempfile::tempdir().unwrap();
    let manifest =
        image(dir.path(), "amd64", &layers.iter().map(|one| layer(one)).collect::<Vec<_>>());
    let (_dir, root) = unpacked(&flatten(dir.path(), &[manifest], &Choice::default())?);
    Ok(listing(&root.join(ROOT), "").join(" "))
}

#[test]
fn layers_give_the_files_that_a_runtime_would_see() {
    for (layers, expected) in [
        (&["a=1 b=2 d/x=3", ".wh.a= .wh.d= b=4"][..], "b=4"),
        (&["d/x=1 d/e/y=2", "d/e/z=3 d/.wh..wh..opq="], "d/ d/e/ d/e/z=3"),
        (&["a=1", "a=2 .wh.a= .wh.= .wh..="], "a=2"),
        (&["a=1 b=>a", "a=2"], "a=2 b=1"),
        (&["a=1", "b=>/a .wh.a="], "b=1"),
        (&["d/x=1", "d=2", "d/ d/y=3"], "d/ d/y=3"),
        (&["usr/lib/ lib->usr/lib", "lib/x=1"], "lib->usr/lib usr/ usr/lib/ usr/lib/x=1"),
        (
            &["out->/etc up->../..", "out/x=1 up/y=2 ../../z=3"],
            "etc/ etc/x=1 out->/etc up->../.. y=2 z=3",
        ),
        (&["a= b= c=1"], "a= b= c=1"),
    ] {
        assert_eq!(result(layers).unwrap(), expected, "{layers:?}");
    }
    for (layer, words) in [
        ("a->b b->a a/x=1", "loop"),
        ("a=>b", "hard link to no file"),
        ("a=1 a/x=1", "through a file"),
    ] {
        assert!(result(&[layer]).unwrap_err().message.contains(words), "{layer}");
    }
}

#[test]
fn the_stored_form_never_changes() {
    let (dir, golden) =
        (tempfile::tempdir().unwrap(), include_bytes!("../../golden/container-1.tar"));
    let manifest = image(
        dir.path(),
        "amd64",
        &[layer("app=1 same=>app passwd=till:x:7:7 etc/passwd->../passwd")],
    );
    let packed = flatten(dir.path(), &[manifest], &Choice::default()).unwrap();
    assert!(packed == include_bytes!("../../golden/container-1-entry-point.tar"));
    let (_dir, root) = unpacked(golden);
    let config = Config::read(&root).unwrap();
    assert_eq!(
        (config.command.join(" "), &*config.user, &*config.passwd),
        ("/app -v".into(), "till", "till:x:7:7")
    );
    let app = root.join("rootfs/app").metadata().unwrap();
    assert_eq!((app.nlink(), app.mode() & 0o7777), (2, 0o755));
}

#[test]
fn one_image_is_chosen_of_several() {
    let dir = tempfile::tempdir().unwrap();
    let of = |architecture: &str| {
        image(dir.path(), architecture, &[layer(&format!("is={architecture}"))])
    };
    let tagged = |mut one: Value, tag| {
        one["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
        one
    };
    let absent = json!({"digest": digest_of(b"left out").to_string(), "platform": {"os": "linux", "architecture": "s390x"}});
    let index = blob(
        dir.path(),
        json!({"manifests": [of("arm64"), absent, of("amd64")]}).to_string().as_bytes(),
    );
    let chosen = |manifests: &[Value], tag: Option<&str>, architecture: Option<&str>| {
        let choice =
            Choice { tag: tag.map(Into::into), architecture: architecture.map(Into::into) };
        let packed = flatten(dir.path(), manifests, &choice);
        packed.map_or_else(
            |refusal| refusal.message,
            |packed| Config::read(&unpacked(&packed).1).unwrap().architecture,
        )
    };
    let both = [tagged(index.clone(), "1"), tagged(image(dir.path(), "amd64", &[]), "2")];
    assert_eq!(chosen(&both[..1], None, None), "amd64");
    assert_eq!(chosen(&both, Some("1"), Some("arm64")), "arm64");
    assert_eq!(chosen(&[of("arm64")], None, None), "arm64");
    assert!(chosen(&both, None, None).contains("--tag with one of: 1, 2"));
    assert!(chosen(&both, None, Some("riscv64")).contains("amd64, arm64, s390x"));
    assert!(chosen(&both, None, Some("s390x")).contains("missing"));
    std::fs::write(
        dir.path().join("blobs").join(index["digest"].as_str().unwrap().replace(':', "/")),
        "{}",
    )
    .unwrap();
    assert!(chosen(&both, None, None).contains("does not match its digest"));
}

#[test]
fn fuzz_layers() {
    hearth_fuzz::fuzz(&[layer("d/x=1 l->d l/y=>d/x d/.wh.x= .wh..wh..opq=")], |bytes| {
        let mut tree = flatten::Tree::new(
            tempfile::tempfile().unwrap(),
            Limits { bytes: 1 << 20, entries: 100 },
        );
        let source = Box::new(io::Cursor::new(with_checksums(bytes)));
        tree.add_layer(source).and_then(|()| tree.write(b"", io::sink())).is_ok()
    });
}

/// Each line is a blob, in which `@` stands for the digest of the line before. The last line is also the index.
#[test]
fn fuzz_layouts() {
    let sample = r#"{"os":"linux","architecture":"amd64","config":{"Entrypoint":["a"],"Cmd":["b"]}}
        {"config":{"digest":"@"},"layers":[{"digest":"@"}]}
        {"manifests":[{"digest":"@"},{"digest":"","platform":{"os":"linux","architecture":"arm64"}}]}
        {"manifests":[{"digest":"@","annotations":{"org.opencontainers.image.ref.name":"1"}}]}"#;
    hearth_fuzz::fuzz(&[sample], |bytes| {
        let (dir, mut last) = (tempfile::tempdir().unwrap(), String::new());
        for line in String::from_utf8_lossy(bytes).lines().take(8) {
            last = line.replacen('@', &digest_of(last.as_bytes()).to_string(), 16);
            blob(dir.path(), last.as_bytes());
        }
        std::fs::write(dir.path().join("oci-layout"), "{}").unwrap();
        std::fs::write(dir.path().join("index.json"), last).unwrap();
        let layout = Layout::open(dir.path(), tempfile::tempfile).unwrap().unwrap();
        layout
            .image(&Choice::default())
            .inspect(|(config, _)| assert!(config.entry_point_length <= config.command.len()))
            .inspect_err(|error| assert!(!error.to_string().contains(char::is_control)))
            .is_ok()
    });
}

#[test]
fn fuzz_exports() {
    hearth_fuzz::fuzz(&[include_bytes!("../../golden/container-1-entry-point.tar")], |bytes| {
        let (bytes, limits) = (with_checksums(bytes), Limits { bytes: 1 << 20, entries: 100 });
        // The limits keep a sparse file from filling the disk.
        archive::unpacked_size(&bytes[..], limits).is_ok()
            && export(&bytes[..], "till:1", tempfile::tempfile().unwrap(), io::sink()).is_ok()
    });
}

#[test]
fn an_exported_image_is_the_same_when_it_is_pushed_again() {
    let (dir, golden) =
        (tempfile::tempdir().unwrap(), include_bytes!("../../golden/container-1-entry-point.tar"));
    let (path, spool) = (dir.path().join("image.tar"), || tempfile::tempfile().unwrap());
    export(&golden[..], "till:1", spool(), File::create(&path).unwrap()).unwrap();
    let (layout, mut packed) =
        (Layout::open(&path, tempfile::tempfile).unwrap().unwrap(), Vec::new());
    pack(&layout, &Choice::default(), spool(), &mut packed, Limits::default()).unwrap();
    assert!(packed == golden);
}

#[test]
fn a_layer_may_end_with_its_last_byte_of_data_and_no_earlier() {
    let flatten_start = |length: usize| {
        let dir = tempfile::tempdir().unwrap();
        let manifest = image(dir.path(), "amd64", &[layer("app=three")[..length].into()]);
        flatten(dir.path(), &[manifest], &Choice::default())
    };
    assert_eq!(flatten_start(512 + 5).unwrap(), flatten_start(2048).unwrap());
    assert!([500, 512, 512 + 4].into_iter().all(|length| flatten_start(length).is_err()));
}
