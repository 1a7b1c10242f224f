//! The daemon with `--data-device`. It runs in a guest, since that has the device mapper.

use std::os::unix::fs::FileExt;

use crate::harness::*;
use crate::rig::*;
use crate::shell::Shell;

const RUN: &str = "hearthd run --config /join.toml --name vm-1 --data-device /dev/vdb";
const MARKER: &str = "a marker in the volume";
const DEVICE_BYTES: u64 = 256 << 20;

/// A guest whose second disk is the lab's file `device`, and a cluster with this minimum for storage.
fn set_up(rig: &Rig, storage: &str) -> (Host, Guest, Shell) {
    let first = rig.cluster_at_gateway();
    rig.json(&format!("cluster configure --set storage={storage}"));
    std::fs::rename(rig.token_file("--auto-approve"), rig.path("join.toml")).unwrap();
    rig.build("--out hearth.img");
    std::fs::File::create(rig.path("device")).unwrap().set_len(DEVICE_BYTES).unwrap();
    let guest = rig.guest(1, "hearth.img");
    let shell = rig.boot_rescue(
        &guest,
        "join.toml",
        "-drive if=none,id=data,format=raw,file=../device -device virtio-blk-pci,drive=data,addr=9",
    );
    (first, guest, shell)
}

impl Shell {
    fn start(&mut self, command: &str) {
        self.ok(&format!("{command} >>/log 2>&1 & echo $! >/pid"));
    }

    #[track_caller]
    fn start_running(&mut self) {
        self.start(RUN);
        self.ok("hearthd status --wait running --timeout 5m || { cat /log; false; }");
    }

    fn stop(&mut self, signal: &str) {
        self.ok(&format!("kill -{signal} $(cat /pid); while grep -qs hearthd /proc/$(cat /pid)/cmdline; do sleep 0.1; done"));
    }

    #[track_caller]
    fn is_stuck(&mut self, command: &str, words: &str) {
        self.start(command);
        eventually(|| self.run("hearthd status").stdout, |status| status.contains(words));
        self.stop("TERM");
    }

    fn mappings(&mut self) -> String {
        self.ok("cat /sys/block/dm-*/dm/name 2>/dev/null || true")
    }
}

#[test]
fn a_volume_is_made_through_any_crash_and_opens_only_with_its_own_key() {
    with_rig(|rig| {
        let (_first, _guest, mut shell) = set_up(rig, "encrypted");
        let device = || std::fs::read(rig.path("device")).unwrap();
        shell.ok("/usr/sbin/mke2fs -q /dev/vdb; sync");
        let before = device();
        shell.is_stuck(RUN, "is never formatted");
        shell.run("hearthd reset --yes --data-device /dev/vdb").fails(1, &["nothing is wiped"]);
        assert!(device() == before);
        shell.ok("for at in 0 255; do dd if=/dev/zero of=/dev/vdb bs=1M count=1 seek=$at conv=fsync; done");

        for point in ["claimed", "formatted", "mapped", "file system made", "finished"] {
            let crashed = shell.run(&format!("HEARTH_TEST_CRASH='volume: {point}#1' {RUN}"));
            assert_eq!(crashed.code, Some(137), "{point}: {crashed:?}");
        }
        shell.start_running();
        assert_eq!(rig.json("node describe vm-1")["storage"], "encrypted");
        shell.ok(&format!("echo {MARKER} >/var/lib/hearth/data/marker; sync"));
        assert!(memchr::memmem::find(&device(), MARKER.as_bytes()).is_none());

        shell.stop("KILL");
        shell.start_running();
        rig.json("node suspend vm-1");
        // It shows as running until its volume is closed.
        shell.ok("hearthd status --wait joining --timeout 5m");
        eventually(|| shell.mappings(), String::is_empty);
        rig.json("node resume vm-1");
        shell.ok("hearthd status --wait running --timeout 5m");
        assert_eq!(shell.ok("cat /var/lib/hearth/data/marker"), MARKER);
        shell.stop("TERM");
        assert_eq!(shell.mappings(), "");

        // The same labels on a volume that has another key.
        let id = rig.json("node describe vm-1")["id"].clone();
        shell.ok(&format!(
            "dd if=/dev/vdb of=/header bs=1M count=16
             echo other | cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 \
                 --label hearth-volume-1 --subsystem {id} /dev/vdb"
        ));
        let before = device();
        shell.is_stuck(RUN, "does not open with this node's keys");
        shell.is_stuck("hearthd run", "name the device of its volume with --data-device");
        assert!(device() == before);
        shell.ok("dd if=/header of=/dev/vdb bs=1M conv=fsync");
        shell.start_running();
        assert_eq!(shell.ok("cat /var/lib/hearth/data/marker"), MARKER);

        shell.stop("KILL");
        shell.ok("hearthd reset --yes --data-device /dev/vdb");
        assert_eq!(shell.mappings(), "");
        assert!(device()[..16 << 20] == vec![0; 16 << 20]);
    });
}

#[test]
fn a_flipped_byte_in_an_authenticated_volume_is_an_error() {
    with_rig(|rig| {
        let (_first, _guest, mut shell) = set_up(rig, "authenticated");
        let device = || std::fs::read(rig.path("device")).unwrap();
        // Killed while cryptsetup writes every sector, which leaves its mappings behind.
        shell.start(RUN);
        shell.ok("until grep -qsx 'temporary-cryptsetup-[0-9a-f-]*' /sys/block/dm-1/dm/name; do sleep 0.1; done");
        shell.stop("KILL");
        shell.start_running();
        assert_eq!(rig.json("node describe vm-1")["storage"], "authenticated");

        shell.ok("sync");
        let (before, file) = (device(), "/var/lib/hearth/data/file");
        let hash = shell.ok(&format!(
            "dd if=/dev/urandom of={file} bs=1M count=8 2>/dev/null; sha256sum {file}"
        ));
        // The next opening empties dm-integrity's journal, which would mend the byte.
        shell.stop("TERM");
        shell.start_running();
        assert_eq!(shell.ok(&format!("sha256sum {file}")), hash);
        shell.stop("TERM");

        // The file is the longest stretch that has changed.
        let after = device();
        let changed: Vec<_> =
            before.chunks(4096).zip(after.chunks(4096)).map(|(old, new)| old != new).collect();
        let mut end = 0;
        let stretches = changed.chunk_by(|one, next| one == next).map(|stretch| {
            end += stretch.len();
            (stretch[0], stretch.len(), end)
        });
        let (_, length, end) = stretches.max().unwrap();
        let at = (end - length / 2) * 4096 + 100;
        let raw = std::fs::File::options().write(true).open(rig.path("device")).unwrap();
        raw.write_all_at(&[after[at] ^ 1], at as u64).unwrap();

        shell.start_running();
        shell.run(&format!("sha256sum {file}")).fails(1, &["Input/output error"]);
    });
}
