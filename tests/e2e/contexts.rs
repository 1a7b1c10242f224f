//! `ctl`'s contexts, with a cluster behind them.

use std::fs;

use crate::harness::*;

#[test]
fn the_owner_key_and_a_pin_suffice() {
    let (lab, first) = Lab::with_cluster("");
    let pin = text(&lab.json("cluster status")["ca_pin"]).to_owned();
    fs::create_dir(lab.path("contexts/laptop")).unwrap();
    fs::copy(lab.context_file("owner.key"), lab.path("contexts/laptop/owner.key")).unwrap();
    let claim = format!("--context laptop takeownership --endpoint {}", first.address());
    let wrong = format!("{claim} --ca-pin sha256:{}", "0".repeat(64));
    lab.ctl(&claim).fails(2, &["--ca-pin"]);
    lab.ctl(&wrong).fails(1, &["another cluster", &pin]);
    assert_eq!(lab.json(&format!("{claim} --ca-pin {}", pin.to_uppercase()))["ca_pin"], pin);
    lab.ctl(&wrong).fails(1, &["already has a cluster"]);

    lab.json("context use laptop");
    fs::remove_dir_all(lab.context_file("")).unwrap();
    assert_eq!(lab.nodes().len(), 1);
}

#[test]
fn init_never_replaces_keys_or_the_ca() {
    let (lab, _first) = Lab::with_cluster("");
    let file = fs::read(lab.path("first.toml")).unwrap();
    fs::rename(lab.context_file("recovery.key"), lab.path("offline")).unwrap();
    let contents = || {
        files_under(&lab.context_file(""))
            .iter()
            .map(|path| fs::read(path).unwrap())
            .collect::<Vec<_>>()
    };
    let before = contents();
    lab.ctl("init --out first.toml").fails(1, &["--force"]);
    for own in ["owner.key", "recovery.key"] {
        lab.ctl(&format!("init --force --out contexts/default/{own}"))
            .fails(1, &["never replaced"]);
    }
    assert_mentions(
        &lab.ctl("init --force --out first.toml").succeeds().stderr,
        &["already has a cluster"],
    );
    assert_eq!((contents(), fs::read(lab.path("first.toml")).unwrap()), (before, file));
}

#[test]
fn endpoints_count_before_and_after_the_command() {
    let (lab, first) = Lab::with_cluster("");
    let (live, dead) = (first.address(), lab.host_off().address());
    lab.json(&format!("--endpoint {live} node --endpoint {dead} list --endpoint {dead}"));
    lab.json(&format!("--endpoint {dead} node list --endpoint {live}"));
    let failed = lab
        .gives_up(&format!("-o json node list --timeout 1s --endpoint {dead}"), &dead.to_string());
    assert_eq!(failed.json()["error"]["code"], "timed-out");
}

#[test]
fn a_node_finds_a_curator_that_has_moved() {
    let (lab, first) = Lab::with_cluster("");
    let (worker, moved) = (lab.worker(), lab.host_off().address().to_string());
    [&first, &worker].into_iter().for_each(Host::kill);
    first.start_with(|run| run.args(["--listen", &moved]));
    worker.start_with(|run| run.args(["--endpoint", &moved]));
    worker.wait_phase("running");
    worker.kill();
    worker.start();
    worker.wait_phase("running");
    lab.json(&format!("cluster status --endpoint {moved}"));
    eventually(|| lab.node(&first), |node| node["address"] == moved);
}

#[test]
fn init_says_when_the_contexts_recovery_key_is_not_the_clusters() {
    let (lab, other) = (Lab::new(), hearth_pki::RecoveryKey::generate().public().to_string());
    assert_mentions(&lab.ctl("init --out a").succeeds().stderr, &["opens every node"]);
    for words in [format!("init --out b --recovery-recipient {other}"), "init --out c".into()] {
        let init = lab.ctl(&format!("{words} -o json")).succeeds();
        assert_mentions(&init.stderr, &["will not open this cluster"]);
        assert_eq!(init.json()["recovery_key"], other);
    }
}
