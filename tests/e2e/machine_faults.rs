//! What goes wrong on a machine gets a clear error, and nothing is lost.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::*;

#[test]
fn a_second_daemon_leaves_the_first_alone() {
    let (lab, host) = Lab::with_cluster("");
    let status = host.status();
    run(host.run().args(["--listen", "127.0.0.1:0"])).fails(1, &["another hearthd is using"]);
    assert_eq!((host.status(), lab.nodes().len()), (status, 1));
}

#[test]
fn a_port_in_use() {
    let lab = Lab::new();
    let host = lab.host();
    let squatter = TcpListener::bind(host.address()).unwrap();
    host.start_from(&lab.init(""));
    host.wait_reason(&["cannot listen on", &host.address().to_string(), "--listen"]);
    assert!(host.fingerprint().is_empty());
    drop(squatter);
    assert_eq!(lab.take_ownership(&host)["members"][0]["node_id"], host.status()["node_id"]);
}

#[test]
fn no_etcd_on_path() {
    let lab = Lab::new();
    let (host, file) = (lab.host(), lab.init(""));
    for _ in ["first boot", "reboot"] {
        host.start_with(|run| {
            run.arg("--config").arg(&file).env("PATH", lab.path("none")).env_remove("HEARTH_ETCD")
        });
        let id = host.wait_reason(&["no etcd on PATH", "etcd-server"])["node_id"].clone();
        host.kill();
        // These would break etcd if it inherited them.
        host.start_with(|run| {
            run.env("HTTPS_PROXY", "http://127.0.0.1:1").env("ETCD_NAME", "other")
        });
        assert_eq!(lab.take_ownership(&host)["members"][0]["node_id"], id);
        host.kill();
    }
}

#[test]
fn a_state_directory_too_long_for_a_socket_works() {
    let lab = Lab::new();
    let (host, dir) = (lab.host(), lab.path(&"é".repeat(100)));
    let mut daemon = Command::new(program("hearthd"));
    daemon
        .args(["run", "--tpm", "none", "--listen", &host.address().to_string(), "--config"])
        .arg(lab.init(""));
    daemon.env("HEARTH_STATE_DIR", &dir).env("HEARTH_NAME", "");
    drop(host.spawn(daemon));
    assert_eq!(lab.take_ownership(&host)["members"][0]["node_id"], wait_running(&dir)["node_id"]);
}

#[test]
fn a_full_disk_at_first_boot_and_later() {
    let lab = Lab::new();
    let (first, worker) = (lab.host(), lab.host());
    let no_space = |disk: &Path| {
        let full = |status: &serde_json::Value| {
            text(&status["reason"]).to_lowercase().contains("no space left")
        };
        eventually(|| status_of(disk, "status").json(), full)
    };

    // Room for Hearth's own files, and none for etcd's log.
    let disk = start_on_small_disk(&first, &lab.init(""), "200m", "199M");
    let id = no_space(&disk)["node_id"].clone();
    std::fs::remove_file(disk.join("filler")).unwrap();
    assert_eq!(lab.take_ownership(&first)["members"][0]["node_id"], id);

    let disk = start_on_small_disk(&worker, &lab.token_file("--auto-approve"), "1m", "1M");
    no_space(&disk);
    std::fs::remove_file(disk.join("filler")).unwrap();
    wait_running(&disk);

    // A renewal that cannot be saved stops nothing, and the old vault stays whole.
    let vault = std::fs::read(disk.join("data/vault")).unwrap();
    std::fs::write(disk.join("filler"), vec![1; 1 << 20]).unwrap_err();
    lab.json("cluster configure --set certificate_lifetime=1h");
    assert_eq!(no_space(&disk)["phase"], "running");
    let node =
        eventually(|| lab.node(&worker), |node| text(&node["reason"]).contains("No space left"));
    assert_eq!(node["health"], "healthy");
    assert_eq!(std::fs::read(disk.join("data/vault")).unwrap(), vault);
    std::fs::remove_file(disk.join("filler")).unwrap();
    eventually(|| lab.node(&worker), |node| node["reason"].is_null());
}

#[test]
fn a_read_only_disk_is_named_until_it_is_mended() {
    let lab = Lab::new();
    let (first, worker) = (lab.host(), lab.host());
    let member_pid = start_with_own_mounts(&first, &lab.init(""));
    lab.take_ownership(&first);
    let worker_pid = start_with_own_mounts(&worker, &lab.token_file("--auto-approve"));
    worker.wait_well();
    // etcd's open files stay writable under the new mount, so the curator is there to be asked.
    for (host, pid, dir) in [(&worker, worker_pid, "data"), (&first, member_pid, "data/etcd")] {
        let (pid, dir) = (pid.to_string(), host.file(dir));
        let mount = |script: &str| {
            let words = ["--target", &pid, "--user", "--mount", "--preserve-credentials"];
            run(Command::new("nsenter").args(words).args(["sh", "-c", script]).arg(&dir)).succeeds()
        };
        mount(r#"mount --bind "$0" "$0" && mount -o remount,bind,ro "$0""#);
        assert_eq!(host.wait_reason(&["read-only", dir.to_str().unwrap()])["phase"], "running");
        eventually(|| lab.ctl("node list").stdout, |table| table.contains("read-only"));
        assert_mentions(&lab.ctl("doctor").stdout, &["read-only", host.name()]);
        mount(r#"mount -o remount,bind,rw "$0""#);
        eventually(|| lab.node(host), |node| node["reason"].is_null());
        host.wait_well();
    }
}

#[test]
fn what_is_kept_for_a_bad_day_is_checked_and_written_again() {
    let (lab, first) = Lab::with_cluster("");
    let worker = lab.worker();
    let wait_mended = |host: &Host, file: &str| {
        let words = format!("{file} was missing, damaged or out of date, and has been written");
        eventually(|| host.log(), |log| log.contains(&words));
    };
    first.kill();
    flip_a_bit(&first.file("boot/recovery.age"));
    lab.recover(&first, "").fails(1, &["damaged"]);
    first.start();
    wait_mended(&first, "boot/recovery.age");

    // Only a running node can mend these.
    worker.wait_well();
    let files = ["boot/sealed", "boot/recovery.age", "boot/directory", "data/vault"];
    files.iter().for_each(|file| flip_a_bit(&worker.file(file)));
    files.iter().for_each(|file| wait_mended(&worker, file));
    assert_eq!(lab.envelope(&worker)["configuration"]["node_id"], worker.status()["node_id"]);
    let envelope = std::fs::read(worker.file("boot/recovery.age")).unwrap();
    worker.cut_power();
    worker.start();
    worker.wait_well();

    first.kill();
    lab.recover(&first, "").succeeds();
    // Nothing that is whole is written again, or reported.
    assert_eq!(std::fs::read(worker.file("boot/recovery.age")).unwrap(), envelope);
    assert_eq!(first.log().matches("has been written again").count(), 1);
}

#[test]
fn a_blank_machine_with_no_usable_node_file_exits_2() {
    let lab = Lab::new();
    let host = lab.host();
    run(&mut host.run()).fails(2, &["is blank", "--config"]);
    std::fs::write(lab.path("bad.toml"), "[register]\ntokn = 'x'\n").unwrap();
    run(host.run().arg("--config").arg(lab.path("bad.toml")))
        .fails(2, &["bad.toml:2:", "did you mean token?"]);
    run(host.run().arg("--config").arg(lab.init("")).args(["--label", "-=x"])).fails(2, &[]);
    assert!(host.fingerprint().is_empty());
}

/// Starts a daemon in a mount namespace of its own, whose state directory is a tmpfs with a file
/// `filler` in it. Returns the way to that directory from outside.
fn start_on_small_disk(host: &Host, node_file: &Path, size: &str, filler: &str) -> PathBuf {
    std::fs::create_dir_all(host.state_dir()).unwrap();
    let script = r#"mount -t tmpfs -o "size=$1" tmpfs "$0" && fallocate -l "$2" "$0/filler" && shift 2 && exec "$@""#;
    let dir = host.state_dir().display().to_string();
    let unshare = wrapped(
        host.run().arg("--config").arg(node_file),
        &["unshare", "-Urm", "sh", "-c", script, &dir, size, filler],
    );
    format!("/proc/{}/root{}", host.spawn(unshare).id(), host.state_dir().display()).into()
}

/// Starts a daemon in a mount namespace of its own, and returns its process id.
fn start_with_own_mounts(host: &Host, node_file: &Path) -> u32 {
    host.spawn(wrapped(host.run().arg("--config").arg(node_file), &["unshare", "-Urm"])).id()
}

pub fn flip_a_bit(file: &Path) {
    let mut contents = std::fs::read(file).unwrap();
    let index = contents.len() - 20;
    contents[index] ^= 1;
    std::fs::write(file, contents).unwrap();
}

fn status_of(state_dir: &Path, words: &str) -> Ran {
    run(Command::new(program("hearthd"))
        .args(words.split(' '))
        .args(["-o", "json", "--state-dir"])
        .arg(state_dir))
}

fn wait_running(state_dir: &Path) -> serde_json::Value {
    status_of(state_dir, "status --wait running --timeout 90s").succeeds().json()
}
