//! `kill -9` at every crash point. One clean run lists the points, so a new one is covered at once.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::harness::*;

#[test]
fn bootstrap_finishes_after_a_crash_at_any_step() {
    let lab = Lab::new();
    let file = lab.init("");
    let host = lab.host();
    let points = trace(&host, |run| run.arg("--config").arg(&file), || {});
    let founding = "audit+authority+cluster+format+members+nodes+owner+status+successions";
    assert_passed(
        &points,
        &["write sealed: staged#2", "TPM: key sealed#1", &format!("store {founding}: after#1")],
    );
    for point in &points {
        let lab = Lab::new();
        let (host, file) = (lab.host(), lab.init(""));
        crash_at(point, &host, |run| run.arg("--config").arg(&file), || {});
        let before = host.stored("boot/sealed").map(|sealed| sealed["header"].clone());
        let pin = host
            .log()
            .split_whitespace()
            .find(|word| word.starts_with("sha256:"))
            .map(String::from);

        // Once there is an intent, the node file is not needed.
        if before.is_some() {
            host.start()
        } else {
            host.start_from(&file)
        }
        let cluster = lab.take_ownership(&host);
        let id = host.wait_phase("running")["node_id"].clone();
        assert_eq!(ids(&lab), std::slice::from_ref(&id), "{point}");
        assert!(
            before.is_none_or(
                |header| header["node_id"] == id && header["cluster_id"] == cluster["id"]
            ),
            "{point}"
        );
        assert!(pin.is_none_or(|pin| cluster["ca_pin"] == pin), "{point}");
        assert_whole(&host, point);
    }
}

#[test]
fn registration_finishes_after_a_crash_at_any_step() {
    let (lab, _first) = Lab::with_cluster("");
    let approve = || drop(lab.json("node approve -l pending"));
    let host = lab.host();
    let file = lab.token_file("--label pending=");
    let points = trace(&host, |run| run.arg("--config").arg(&file), approve);
    assert_passed(
        &points,
        &["reply Register#1", "awaiting approval#1", "reply Commit#1", "write vault: staged#1"],
    );
    for point in &points {
        let (host, file, others) =
            (lab.host(), lab.token_file("--uses 1 --label pending="), ids(&lab));
        crash_at(point, &host, |run| run.arg("--config").arg(&file), approve);
        let before = host.stored("boot/sealed").map(|sealed| sealed["header"]["node_id"].clone());

        if before.is_some() {
            host.start()
        } else {
            host.start_from(&file)
        }
        let id = drive(&host, approve).unwrap()["node_id"].clone();
        assert!(before.is_none_or(|before| before == id), "{point}");
        assert_eq!(
            ids(&lab).into_iter().filter(|id| !others.contains(id)).collect::<Vec<_>>(),
            [id],
            "{point}"
        );
        assert_whole(&host, point);
    }
}

#[test]
fn a_reboot_finishes_after_a_crash_at_any_step() {
    let (lab, first) = Lab::with_cluster("");
    let worker = lab.worker();
    let (known, pin) = (ids(&lab), lab.json("cluster status")["ca_pin"].clone());
    for (host, expected) in [(&worker, "reply Join#1"), (&first, "etcd: starting#1")] {
        host.kill();
        let points = trace(host, |run| run, || {});
        assert_passed(&points, &[expected, "TPM: about to unseal#1"]);
        for point in &points {
            crash_at(point, host, |run| run, || {});
            host.start();
            assert!(known.contains(&host.wait_phase("running")["node_id"]), "{point}");
            assert!(!host.log().contains("locked"), "{point}");
            host.kill();
        }
    }
    first.start();
    worker.start();
    assert_eq!(lab.json("cluster wait --nodes 2")["ca_pin"], pin);
    assert_eq!(ids(&lab), known);
}

#[test]
fn registration_finishes_after_the_curator_crashes_at_any_transaction() {
    let (lab, first) = Lab::with_cluster("");
    let (armed, trace) = (lab.path("armed"), lab.path("trace"));
    // Only what the curator does from the new node's start on counts.
    let begin = |variable: &str, value: &OsStr| {
        let (host, file) = (lab.host(), lab.token_file("--uses 1 --auto-approve"));
        first.kill();
        hearth_files::remove(&armed).unwrap();
        first.start_with(|run| run.env("HEARTH_TEST_ARM", &armed).env(variable, value));
        let id = first.wait_phase("running")["node_id"].clone();
        // A member runs before its own report is written. Until then its presence is the later of these.
        let revision = |kind| {
            let path = format!("/hearth/{kind}/{}", text(&id));
            first.etcdctl(&format!("get --prefix {path}"))["kvs"][0]["mod_revision"].as_i64()
        };
        eventually(
            || ["presence", "status"].map(revision),
            |[presence, status]| presence <= status,
        );
        std::fs::write(&armed, "").unwrap();
        host.start_from(&file);
        host
    };
    let model = begin("HEARTH_TEST_TRACE", trace.as_os_str());
    model.wait_phase("running");
    model.kill();
    lab.wait_health(&model, "unreachable");
    // Presence is written in batches, so only the first of each kind is certain to come again.
    let mut points = read_trace(&trace);
    points.retain(|point| point.starts_with("store") && point.ends_with("#1"));
    // Register, commit, and the node's presence, each before and after.
    assert!(points.len() >= 6, "{points:#?}");
    assert_passed(&points, &["store presence+status: after#1"]);
    for point in &points {
        let count = ids(&lab).len();
        let host = begin("HEARTH_TEST_CRASH", point.as_ref());
        first.wait_dead(point);
        first.kill();

        first.start();
        host.wait_phase("running");
        assert_eq!(ids(&lab).len(), count + 1, "{point}");
        assert_whole(&host, point);
        lab.wait_health(&host, "unreachable");
    }
}

#[test]
fn each_reply_can_be_lost_once() {
    let (lab, _first) = Lab::with_cluster("");
    let approve = || drop(lab.json("node approve -l pending"));
    for call in ["GetInfo", "Register", "WatchApproval", "Commit", "Attend", "Join"] {
        let (host, file, count) =
            (lab.host(), lab.token_file("--uses 1 --label pending="), ids(&lab).len());
        let trace = host.dir().join("trace");
        let boot = || {
            let lost = format!("reply {call}#1");
            host.start_with(|run| {
                run.arg("--config")
                    .arg(&file)
                    .env("HEARTH_TEST_LOSE", lost)
                    .env("HEARTH_TEST_TRACE", &trace)
            });
            let id = drive(&host, approve).unwrap()["node_id"].clone();
            host.kill();
            id
        };
        assert_eq!(boot(), boot(), "{call}");
        assert_passed(&read_trace(&trace), &[&format!("reply {call}#2")]);
        assert_eq!(ids(&lab).len(), count + 1, "{call}");
    }
}

#[test]
fn the_sole_node_survives_ten_power_cuts() {
    let (lab, host) = Lab::with_cluster("");
    let cluster = lab.json("cluster status");
    for cut in 1..=10 {
        lab.json(&format!("node label node-1 cut-{cut}=kept"));
        host.cut_power();
        host.start();
        host.wait_phase("running");
        assert_eq!(lab.node(&host)["labels"].as_object().unwrap().len(), cut);
    }
    assert_eq!(lab.json("cluster status"), cluster);
    assert_mentions(&host.tpm2("getcap properties-variable"), &["TPM2_PT_LOCKOUT_COUNTER: 0x0\n"]);
}

/// The points that a host passes on its way to running. It is stopped afterwards.
fn trace(
    host: &Host,
    adjust: impl FnOnce(&mut Command) -> &mut Command,
    approve: impl Fn(),
) -> Vec<String> {
    let trace = host.dir().join("trace");
    host.start_with(|run| adjust(run).env("HEARTH_TEST_TRACE", &trace));
    drive(host, approve).unwrap();
    host.kill();
    read_trace(&trace)
}

fn read_trace(path: &Path) -> Vec<String> {
    let trace =
        std::fs::read_to_string(path).expect("hearthd has no crash points; run `./dev test`");
    // A second report is written alone only if it comes too late for the first one's batch.
    trace.lines().filter(|point| !point.starts_with("store status:")).map(String::from).collect()
}

/// Starts a host that dies at a point, and checks that it leaves no process behind.
fn crash_at(
    point: &str,
    host: &Host,
    adjust: impl FnOnce(&mut Command) -> &mut Command,
    approve: impl Fn(),
) {
    eprintln!("crashing at {point}");
    host.start_with(|run| adjust(run).env("HEARTH_TEST_CRASH", point));
    drive(host, approve);
    // How often a call or a kind of transaction is repeated depends on how they fall together.
    if point.ends_with("#1") || point.starts_with("write") {
        host.wait_dead(point);
    }
    host.kill();
}

/// Takes a host to running, approving it when it asks. `None` means that it died on the way.
fn drive(host: &Host, approve: impl Fn()) -> Option<Value> {
    let look = || {
        let status = host.status();
        if status["phase"] == "awaiting-approval" {
            approve();
        }
        host.daemon().is_running().then_some(status)
    };
    eventually(look, |status| status.as_ref().is_none_or(|status| status["phase"] == "running"))
}

/// The node has exactly its lasting files, and comes back from a reboot.
fn assert_whole(host: &Host, point: &str) {
    let mut files = files_under(&host.state_dir());
    files.retain(|path| {
        !["data/etcd", "data/logs"].iter().any(|dir| path.starts_with(host.file(dir)))
    });
    files.sort();
    let expected = ["boot/directory", "boot/recovery.age", "boot/sealed", "data/vault"];
    assert_eq!(files, expected.map(|path| host.file(path)), "{point}");
    host.cut_power();
    host.start();
    host.wait_phase("running");
    host.kill();
}

fn ids(lab: &Lab) -> Vec<Value> {
    lab.nodes().iter().map(|node| node["id"].clone()).collect()
}

#[track_caller]
fn assert_passed(points: &[String], expected: &[&str]) {
    assert!(
        expected.iter().all(|point| points.iter().any(|passed| passed == point)),
        "{expected:?} in {points:#?}"
    );
}
