//! A node that cannot open itself says why, changes nothing, and runs again when the cause has gone.

use std::fs;

use hearth_launcher::Stop;

use crate::harness::*;

#[test]
fn each_cause_is_told_apart_and_can_be_undone() {
    let (lab, first) = Lab::with_cluster("");
    let (worker, stranger) = (lab.worker(), lab.host());
    let cluster = lab.json("cluster status")["ca_pin"].clone();
    for host in [&worker, &first] {
        host.kill();
        let sealed = host.file("boot/sealed");
        let good = fs::read(&sealed).unwrap();
        // With a [bootstrap] file at hand, a locked node is as tempted as it can be to start afresh.
        let locks = |tpm: &str, words: &[&str]| {
            let before = host.fingerprint();
            host.start_with(|run| run.args(["--tpm", tpm, "--config"]).arg(lab.path("first.toml")));
            assert_eq!(host.wait_reason(words)["phase"], "locked");
            assert_eq!(host.fingerprint(), before);
        };
        let recovers = || {
            host.wait_phase("running");
            host.kill();
        };

        locks(&stranger.tcti(), &["another TPM"]);
        host.kill();
        locks("none", &["TPM is missing"]);
        host.kill();

        host.tpm2(&format!("pcrextend 7:sha256={}", "ab".repeat(32)));
        locks(&host.tcti(), &["boot state has changed", "PCR 7"]);
        host.kill();
        host.tpm().stop(Stop::AtOnce).unwrap();
        locks(&host.tcti(), &["TPM at", "is unavailable"]);
        host.start_tpm().unwrap();
        recovers();

        let newer = String::from_utf8_lossy(&good).replacen("sealed 1", "sealed 99", 1);
        let damage: [(&[u8], &str); 3] = [
            (&good[..good.len() / 2], "truncated"),
            (b"", "truncated"),
            (newer.as_bytes(), "upgrade hearthd"),
        ];
        for (contents, word) in damage {
            fs::write(&sealed, contents).unwrap();
            locks(&host.tcti(), &["boot/sealed", word]);
            fs::write(&sealed, &good).unwrap();
            recovers();
        }

        let losses = ["boot/sealed", "boot", "data/vault", "data", "data/etcd"];
        for lost in losses.into_iter().filter(|path| host.file(path).exists()) {
            fs::rename(host.file(lost), lab.path("aside")).unwrap();
            locks(&host.tcti(), &[lost, "is missing"]);
            fs::rename(lab.path("aside"), host.file(lost)).unwrap();
            recovers();
        }
    }
    first.start();
    worker.start();
    assert_eq!(lab.json("cluster wait --nodes 2")["ca_pin"], cluster);
}

#[test]
fn a_pcr_that_is_not_sealed_to_may_change() {
    let (_lab, host) = Lab::with_cluster("");
    host.kill();
    host.tpm2(&format!("pcrextend 8:sha256={}", "ab".repeat(32)));
    host.start();
    assert!(host.wait_phase("running")["reason"].is_null());
}

#[test]
fn a_bootstrap_file_never_makes_a_second_cluster_over_a_first() {
    let (lab, first) = Lab::with_cluster("");
    let cluster = lab.json("cluster status");
    lab.json("init --context other --out other.toml");
    for file in ["first.toml", "other.toml", "absent.toml"] {
        first.kill();
        first.start_from(&lab.path(file));
        first.wait_phase("running");
        assert_eq!(lab.json("cluster status"), cluster);
    }

    let blank = lab.host();
    blank.start_from(&lab.path("first.toml"));
    let ca = fs::read(lab.context_file("ca.pem")).unwrap();
    lab.ctl(&format!("takeownership --endpoint {}", blank.address()))
        .fails(1, &["used again", "second", "hearthd reset"]);
    assert_eq!(fs::read(lab.context_file("ca.pem")).unwrap(), ca);
    assert_eq!(lab.json("cluster status"), cluster);
}

#[test]
fn reset_wipes_only_a_stopped_node_and_only_when_told() {
    let (lab, _first) = Lab::with_cluster("");
    let host = lab.worker();
    let old = host.status()["node_id"].clone();
    host.hearthd("reset --yes").fails(1, &["another hearthd"]);
    host.kill();
    let before = host.fingerprint();
    host.hearthd("reset").fails(2, &["--yes"]);
    assert_eq!(host.fingerprint(), before);
    assert_eq!(host.hearthd("reset --yes -o json").json()["changed"], true);
    assert_eq!(host.hearthd("reset --yes -o json").json()["changed"], false);
    assert!(host.fingerprint().is_empty());
    host.start_from(&lab.token_file("--auto-approve"));
    assert_ne!(host.wait_phase("running")["node_id"], old);
}
