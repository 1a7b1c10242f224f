//! Disks and shares that an operator has mounted in a state directory.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::harness::*;

fn mount(words: &str, at: &Path) {
    run(Command::new("mount").args(words.split(' ')).arg(at)).succeeds();
}

fn mount_disk(size: &str, at: &Path) {
    fs::create_dir_all(at).unwrap();
    mount(&format!("-t tmpfs -o size={size},mode=700 tmpfs"), at);
}

fn names_in(dir: &Path) -> Vec<String> {
    let name = |path: std::path::PathBuf| path.file_name().unwrap().to_str().unwrap().to_owned();
    hearth_files::list(dir).unwrap().into_iter().map(name).collect()
}

#[test]
fn etcd_lives_on_a_mount_or_behind_a_link() {
    in_own_namespaces(|| {
        let (lab, _first) = Lab::with_cluster("");
        // One has its disk from before its first boot, and one gets it as a worker.
        let (mounted, linked, disk) = (lab.host(), lab.worker(), lab.path("disk"));
        mount_disk("400m", &mounted.file("data/etcd"));
        mounted.start_from(&lab.token_file("--auto-approve"));
        mounted.wait_well();
        mount_disk("400m", &disk);
        std::os::unix::fs::symlink(&disk, linked.file("data/etcd")).unwrap();
        let both = [&mounted, &linked];
        for host in both {
            fs::write(host.file("data/etcd/theirs"), "kept").unwrap();
        }
        let contents = || both.map(|host| names_in(&host.file("data/etcd")));

        lab.set_members("add", &both, 3);
        assert_eq!(contents(), [["member", "theirs"]; 2]);
        assert!(disk.join("member/wal").exists());

        // A disk that is away is not data that is lost.
        linked.kill();
        fs::remove_file(linked.file("data/etcd")).unwrap();
        std::os::unix::fs::symlink(lab.path("away"), linked.file("data/etcd")).unwrap();
        linked.start();
        linked.wait_reason(&["is a link to", "mount that disk"]);
        std::os::unix::fs::symlink(&disk, lab.path("away")).unwrap();
        linked.wait_well();
        lab.wait_voters(3);

        // What is moved aside stays on its disk.
        mounted.shut_down();
        mounted.flip_bit("/hearth/owner", Part::Value);
        mounted.start();
        eventually(contents, |[names, _]| *names == ["etcd.damaged", "member", "theirs"]);
        lab.wait_voters(3);

        lab.set_members("remove", &both, 1);
        eventually(contents, |contents| *contents == [["theirs"]; 2]);
        both.into_iter().for_each(Host::wait_well);
        assert!(linked.file("data/etcd").is_symlink());
    });
}

#[test]
fn a_restore_and_a_reset_keep_to_hearths_own_directories() {
    in_own_namespaces(|| {
        let lab = Lab::new();
        let (host, share) = (lab.host(), lab.path("share"));
        mount_disk("600m", &host.file("data/etcd"));
        host.start_from(&lab.init(""));
        lab.take_ownership(&host);
        lab.json("node label node-1 kept=yes");
        host.kill();
        lab.recover(&host, "--sole-member").succeeds();
        host.start();
        assert_eq!(lab.node(&host)["labels"]["kept"], "yes");
        host.kill();

        // The share is a directory of the same file system, so its device is no different.
        let (own_disk, below) = (host.file("data/services/db"), host.file("data/services/web/a/b"));
        mount_disk("1m", &own_disk);
        [&share, &below].into_iter().for_each(|dir| fs::create_dir_all(dir).unwrap());
        run(Command::new("mount").arg("--bind").args([&share, &below])).succeeds();
        for dir in [&share, &own_disk, &host.file("data/services/web/a")] {
            fs::write(dir.join("file"), "data").unwrap();
        }
        let reset = host.hearthd("reset --yes -o json").succeeds();
        assert_eq!(reset.json(), json!({"changed": true, "left": [below]}));
        assert_mentions(&reset.stderr, &["web/a/b", "left as it is"]);
        assert_eq!(files_under(&host.file("data")), [below.join("file")]);

        // What is left does not keep the machine from starting anew.
        host.start_from(&lab.path("first.toml"));
        host.wait_well();
    });
}

#[test]
fn etcd_is_not_defragmented_without_the_room() {
    in_own_namespaces(|| {
        let lab = Lab::new();
        let (host, file) = (lab.host(), lab.init(""));
        let disk = host.file("data/etcd");
        mount_disk("200m", &disk);
        host.start_with(|run| run.args(["--etcd-quota", "12", "--config"]).arg(&file));
        lab.take_ownership(&host);
        eventually(|| names_in(&disk.join("member/wal")), |files| files.len() == 2);
        let free = rustix::fs::statvfs(&disk).map(|it| it.f_bavail * it.f_frsize).unwrap();
        let filler = fs::File::create(disk.join("filler")).unwrap();
        rustix::fs::fallocate(filler, rustix::fs::FallocateFlags::empty(), 0, free - (15 << 20))
            .unwrap();

        // etcd copies a page whole at each write, so a few large values could reach the quota by chance.
        fs::write(lab.path("ballast"), "x".repeat(100_000)).unwrap();
        for _ in 0..30 {
            let put = || {
                let value = fs::File::open(lab.path("ballast")).unwrap();
                host.etcdctl_command("put ballast").stdin(value).output().unwrap()
            };
            eventually(put, |put| put.status.success());
        }
        let revision = host.etcdctl("del ballast")["header"]["revision"].clone();
        // It fails if the member has compacted first.
        run(&mut host.etcdctl_command(&format!("compact --physical {revision}")));
        // etcd counts what is free only at a write, and not always at the first.
        let mut counts = 0..;
        let write = || {
            lab.json(&format!("node label node-1 written={}", counts.next().unwrap()));
            host.status()
        };
        eventually(write, |status| text(&status["reason"]).contains("is not defragmented"));
        host.wait_reason(&["is not defragmented", "MiB free in", "make room"]);
        lab.json("node label node-1 written=yes");
        fs::remove_file(disk.join("filler")).unwrap();
        eventually(|| host.log(), |log| log.contains("defragmented etcd's database"));
    });
}
