//! Pushing artifacts, and keeping them on the members. `fetching` has how other nodes get them.

mod fetching;

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use hearth_artifact::Manifest;
use hearth_model::artifact::ArtifactKind;
use hearth_proto::v1::{PushArtifactRequest, PushChunksRequest};
use serde_json::{Value, json};

use crate::harness::*;

const MIB: usize = 1 << 20;

/// It passes for `hearthd`, so that an update can assign it, and does not halt.
fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    let start = b"#!/bin/sh\nexec echo hearthd 9\n";
    bytes[..start.len()].copy_from_slice(start);
    bytes
}

fn push(lab: &Lab, name: &str, bytes: &[u8]) -> Value {
    fs::write(lab.path("input"), bytes).unwrap();
    lab.json(&format!("artifact push {name} input"))
}

fn file_of(host: &Host, bytes: &[u8]) -> PathBuf {
    host.file("data/artifacts").join(hearth_pki::sha256_hex(bytes))
}

#[track_caller]
fn wait_stored(host: &Host, bytes: &[u8]) {
    eventually(|| fs::read(file_of(host, bytes)).is_ok_and(|found| found == bytes), |is| *is);
}

#[track_caller]
fn wait_listed(lab: &Lab, holds: impl Fn(&Value) -> bool) -> Value {
    eventually(|| lab.json("artifact list")[0].take(), holds)
}

fn damage(host: &Host, bytes: &[u8], at: usize) {
    let file = fs::File::options().write(true).open(file_of(host, bytes)).unwrap();
    file.write_all_at(&[!bytes[at]], at as u64).unwrap();
}

/// The bytes from the node's own disk, its neighbours and the members, in its last fetch of these bytes.
#[track_caller]
fn sources(host: &Host, bytes: &[u8]) -> [usize; 3] {
    let start = format!("fetched the artifact sha256:{}: ", hearth_pki::sha256_hex(bytes));
    let log = eventually(|| host.log(), |log| log.contains(&start));
    let line = log.rsplit(&start).next().unwrap().lines().next().unwrap();
    let numbers: Vec<_> = line.split(' ').filter_map(|word| word.parse().ok()).collect();
    numbers.try_into().unwrap()
}

fn mount(options: &str, at: &Path) {
    fs::create_dir_all(at).unwrap();
    run(Command::new("mount").args(["-t", "tmpfs", "-o", options, "tmpfs"]).arg(at)).succeeds();
}

#[test]
fn a_name_keeps_its_bytes_and_a_deleted_artifact_is_collected() {
    let (lab, first) = Lab::with_cluster("");
    let old = noise(1, 3 * MIB);
    let digest = format!("sha256:{}", hearth_pki::sha256_hex(&old));
    let result = |changed, name, uploaded| json!({"changed": changed, "name": name, "digest": digest, "size": 3 * MIB, "uploaded": uploaded});
    assert_eq!(push(&lab, "till:1.4", &old), result(true, "till:1.4", 3 * MIB));
    assert_eq!(push(&lab, "till:1.4", &old), result(false, "till:1.4", 0));
    assert_eq!(push(&lab, "alias", &old), result(true, "alias", 0));
    let listed = lab.json("artifact list")[1].take();
    let fields = ["name", "digest", "kind", "size", "members", "used_by", "problem"];
    assert_eq!(
        json!(fields.map(|key| &listed[key])),
        json!(["till:1.4", digest, "program", 3 * MIB, 1, [], null])
    );

    let new = [&old[..MIB], b"a small change", &old[MIB..]].concat();
    fs::write(lab.path("new"), &new).unwrap();
    let refused = lab.ctl("-o json artifact push till:1.4 new").fails(1, &["new name"]);
    assert_mentions(&refused.stdout, &["conflict"]);
    assert_eq!(files_under(&first.file("data/artifacts")).len(), 2);
    assert!(push(&lab, "till:1.5", &new)["uploaded"].as_u64().unwrap() < 256 << 10);
    wait_stored(&first, &new);

    lab.json("artifact delete till:1.4");
    lab.json("artifact delete till:1.5");
    lab.ctl("artifact delete till:1.5").fails(1, &["there is no artifact till:1.5"]);
    eventually(|| files_under(&first.file("data/artifacts")), |files| files.len() == 2);
    wait_stored(&first, &old);
    assert_mentions(&lab.ctl("audit").succeeds().stdout, &["artifact.push", "artifact.delete"]);
}

#[test]
fn directories_and_archives_are_checked_before_they_are_sent() {
    let (lab, _first) = Lab::with_cluster("");
    let sh = |script: &str| {
        run(Command::new("sh").args(["-ec", script]).current_dir(lab.path(""))).succeeds()
    };
    sh(
        "mkdir -p app/bin; echo text > app/bin/till; ln -s bin/till app/link; tar czf app.tgz app; : > empty",
    );
    for (name, path) in [("a", "app"), ("b", "app.tgz"), ("c", "app/link"), ("d", "empty")] {
        lab.json(&format!("artifact push {name} {path}"));
    }
    sh("touch -d 2001-01-01 app/bin/till");
    assert_eq!(lab.json("artifact push a app")["changed"], false);

    sh("cd app; tar cPf ../dots.tar ../empty; cd ..; ln -s ../empty app/out; tar czf link.tgz -C app out
        mkdir special; mkfifo special/pipe; tar cf pipe.tar special
        truncate -s 17G huge; tar cSf bomb.tar huge; head -c -6 app.tgz > cut.tgz");
    for (path, words) in [
        ("dots.tar", "outside the directory"),
        ("link.tgz", "could lead outside"),
        ("app", "could lead outside"),
        ("pipe.tar", "a pipe"),
        ("special", "a pipe"),
        ("special/pipe", "not a file or a directory"),
        ("huge", "at most 16 GiB"),
        ("bomb.tar", "limit of 16 GiB"),
        ("cut.tgz", "damaged"),
        ("absent", "No such file"),
    ] {
        lab.ctl(&format!("artifact push bad {path}")).fails(2, &[path, words]);
    }
    let listed = lab.json("artifact list");
    let kinds: Vec<_> = listed.as_array().unwrap().iter().map(|one| text(&one["kind"])).collect();
    assert_eq!(kinds, ["archive", "archive", "file", "file"]);
}

#[test]
fn a_push_that_is_cut_off_resumes_after_a_restart() {
    let ((lab, first), bytes) = (Lab::with_cluster(""), noise(1, 3 * MIB));
    let (manifest, contents) = Manifest::build(&bytes[..], ArtifactKind::Program, drop).unwrap();
    let sent = manifest.piece(&(0..contents.size), MIB as u64).unwrap().end as usize;
    let client = lab.client(&first, Some(lab.user_credential()));
    let ask = PushArtifactRequest {
        name: "till".into(),
        contents: Some((&contents).into()),
        manifest: manifest.as_bytes().into(),
        ..Default::default()
    };
    let chunks = PushChunksRequest {
        digest: contents.digest.to_string(),
        offset: 0,
        data: bytes[..sent].into(),
    };
    let start = client.call("PushChunks", async |curator| {
        while curator.artifacts().push_artifact(ask.clone()).await?.get_ref().missing.is_empty() {}
        curator.artifacts().push_chunks(chunks.clone()).await
    });
    block_on(start).unwrap();
    first.kill();
    first.start();
    assert_eq!(lab.json("artifact list"), json!([]));
    assert_eq!(push(&lab, "till", &bytes)["uploaded"], bytes.len() - sent);
    wait_stored(&first, &bytes);
}

#[test]
fn the_bytes_survive_a_lost_member_and_damage_and_reach_a_new_member() {
    let (lab, [a, b, c, d]) = Lab::with_members(3, "");
    let (one, two) = (noise(1, 2 * MIB), noise(2, MIB));
    fs::write(lab.path("one"), &one).unwrap();
    lab.json(&format!("artifact push one one --endpoint {}", a.address()));
    a.kill();
    fs::remove_dir_all(a.file("data/artifacts")).unwrap();
    push(&lab, "two", &two);
    for host in [&b, &c] {
        wait_stored(host, &one);
        wait_stored(host, &two);
    }
    assert!(!d.file("data/artifacts").exists());

    // Neither copy is whole, and a reader finds that out.
    damage(&b, &one, 100);
    damage(&c, &one, MIB);
    a.start();
    lab.set_members("add", &[&d], 4);
    for host in [&a, &d] {
        wait_stored(host, &one);
        wait_stored(host, &two);
    }
    // A member checks its artifacts when it starts.
    for host in [&b, &c] {
        host.kill();
        host.start();
        wait_stored(host, &one);
    }
    wait_listed(&lab, |one| one["members"] == 4 && one["problem"].is_null());
}

#[test]
fn after_a_restore_an_artifact_is_pushed_again() {
    let ((lab, first), bytes) = (Lab::with_cluster(""), noise(1, MIB));
    push(&lab, "till", &bytes);
    lab.json("backup create --out all.age");
    first.kill();
    let again = lab.host();
    lab.recover(&again, "--name again --from all.age").succeeds();
    again.start_with(|run| run.args(["--name", "again"]));
    lab.json(&format!("cluster status --endpoint {}", again.address()));
    let listed = wait_listed(&lab, |till| text(&till["problem"]).contains("push it again"));
    assert_eq!(listed["members"], 0);
    assert_mentions(&lab.ctl("doctor").succeeds().stdout, &["ctl artifact push till"]);

    let pushed = push(&lab, "till", &bytes);
    assert_eq!((&pushed["changed"], &pushed["uploaded"]), (&json!(false), &json!(MIB)));
    wait_listed(&lab, |till| till["members"] == 1 && till["problem"].is_null());
}

#[test]
fn a_full_member_refuses_and_keeps_serving() {
    in_own_namespaces(|| {
        let (lab, [a, b]) = Lab::with_members(2, "");
        let bytes = noise(1, 3 * MIB);
        fs::write(lab.path("input"), &bytes).unwrap();
        // It has 2 MiB beside the reserve.
        mount("size=130m", &b.file("data/artifacts"));
        let push_to = |host: &Host| {
            lab.ctl(&format!("artifact push till input --endpoint {}", host.address()))
        };
        push_to(&b).fails(1, &["node-2", "disk is too full", "128 MiB must stay free"]);
        assert_eq!(
            (lab.json("artifact list"), files_under(&b.file("data/artifacts"))),
            (json!([]), vec![])
        );
        push_to(&a).fails(1, &["not on a majority", "node-2: the disk is too full"]);
        lab.json("node label node-2 still=writable");
        for command in ["node decommission --yes node-1", "node role remove consensus node-1"] {
            lab.ctl(command).fails(1, &["no other member has the artifacts till"]);
        }

        mount("remount,size=140m", &b.file("data/artifacts"));
        wait_listed(&lab, |till| till["members"] == 2);
        push_to(&a).succeeds();
    });
}
