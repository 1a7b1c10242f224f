//! Backups' signatures, and backups from before a rotation.

use std::fs;

use hearth_pki::{Authority, RecoveryKey};
use serde_json::json;

use crate::harness::*;

#[test]
fn a_backup_from_before_two_rotations_restores_and_the_nodes_come_back() {
    let (lab, [member, running, off]) = Lab::with_members(1, "");
    lab.apply(&super::service("web", "ed25519"));
    lab.add_user("ann", "viewer");
    lab.json("backup create --out backup.age");
    let old_pin = lab.json("ca status")["ca_pin"].clone();
    lab.rotate("");
    lab.rotate("--compromised");
    lab.wait_behind(&[]);
    lab.json("--context ann node list");
    let verified = lab.ctl("-o json backup verify backup.age").succeeds();
    assert_mentions(&verified.stderr, &["has since been replaced"]);
    assert_eq!([&verified.json()["signed"], &verified.json()["trusted"]], [true, false]);
    [&member, &off].into_iter().for_each(Host::cut_power);

    // The second restore finds nodes that have been in the first.
    let mut lost = member;
    for epoch in [2, 3] {
        let new = lab.host();
        lost.kill();
        eventually(|| running.status(), |status| status["reason"].is_string());
        lab.recover(&new, &format!("--from backup.age --ca-pin {}", text(&old_pin))).succeeds();
        new.start();
        off.start();
        for host in [&running, &off] {
            eventually(
                || host.status(),
                |status| status["ca_pin"] == old_pin && status["reason"].is_null(),
            );
        }
        let status =
            lab.json(&format!("--context ann cluster status --endpoint {}", new.address()));
        assert_eq!((&status["epoch"], lab.pins_of("ann")), (&json!(epoch), json!([old_pin])));
        eventually(
            || lab.envelope(&off)["configuration"]["wrapped_key"].clone(),
            |key| key["version"]["epoch"] == epoch,
        );
        off.cut_power();
        lost = new;
    }
    lab.json(&format!("cluster status --endpoint {}", lost.address()));
    let first = lab.wait_output(&running, "web", |output| output.contains("CAs;"));
    let first = first.lines().find(|line| line.contains("CAs;")).unwrap().to_owned();
    lab.wait_output(&running, "web", |output| output.lines().last() == Some(&first));
}

#[test]
fn the_nodes_know_a_later_recovery_key() {
    let (lab, [member, worker]) = Lab::with_members(1, "");
    lab.json("backup create --out backup.age");
    let old_pin = lab.json("backup verify backup.age")["ca_pin"].clone();
    fs::copy(lab.context_file("recovery.key"), lab.path("old.key")).unwrap();
    lab.json("recovery rotate --yes --recovery-key old.key");
    lab.rotate("");
    lab.wait_behind(&[]);
    [&member, &worker].into_iter().for_each(Host::cut_power);

    // Whoever has only the old key and an old backup gets no node.
    let new = lab.host();
    run(lab.hearthd(&new).args("recover --recovery-key old.key --from backup.age".split(' ')))
        .succeeds();
    new.start();
    worker.start_with(|run| run.args(["--endpoint", &new.address().to_string()]));
    worker.wait_reason(&["has been replaced", "runbook"]);

    let mut runbook = Runbook::open(&lab, "The nodes do not come back to a restored cluster")
        .with("PIN", text(&old_pin));
    runbook.next(&new);
    worker.wait_well();
    lab.wait_behind(&["node-1 away"]);
}

#[test]
fn an_altered_backup_and_a_strangers_are_refused() {
    let (lab, first) = Lab::with_cluster("");
    lab.json("backup create --out backup.age");
    let genuine = lab.json("backup verify backup.age");
    assert_eq!([&genuine["signed"], &genuine["trusted"]], [true, true]);
    first.kill();
    let key = RecoveryKey::from_file(&fs::read(lab.context_file("recovery.key")).unwrap()).unwrap();
    let plain = key.decrypt(&fs::read(lab.path("backup.age")).unwrap()).unwrap();
    let write = |name: &str, plain: &[u8]| {
        fs::write(lab.path(name), key.public().encrypt(plain).unwrap()).unwrap()
    };
    write("altered.age", String::from_utf8_lossy(&plain).replace("node-1", "node-7").as_bytes());

    // It has the cluster's id and successions, and the forger's own CA has signed it.
    let (mut contents, ca) = (
        hearth_backup::Contents::parse(&plain).unwrap(),
        Authority::generate(&Default::default()).unwrap(),
    );
    let authority =
        serde_json::value::to_raw_value(&json!({"signer": ca, "bundle": [ca.certificate()]}))
            .unwrap();
    contents.records.insert("/hearth/authority".into(), authority);
    write("forged.age", &contents.to_signed_plain(&ca));

    let (blank, pin) = (lab.host(), text(&genuine["ca_pin"]));
    for (file, words) in
        [("altered.age", "signature is wrong"), ("forged.age", "does not follow from")]
    {
        lab.ctl(&format!("backup verify {file}")).fails(1, &[words]);
        lab.recover(&blank, &format!("--from {file} --ca-pin {pin}")).fails(1, &[words]);
    }
    assert!(blank.fingerprint().is_empty());

    // Even if the owner restores it, the recovery key does not vouch for its CA.
    assert_mentions(
        &lab.recover(&blank, "--from forged.age").succeeds().stderr,
        &["do not lead to its CA", "check that this pin"],
    );
    blank.start();
    blank.wait_phase("running");
    lab.ctl(&format!("node list --endpoint {}", blank.address())).fails(1, &["another cluster"]);
}

#[test]
fn a_node_from_an_epoch_that_the_restore_skips_names_it_and_is_opened() {
    let (lab, [member, worker]) = Lab::with_members(1, "");
    lab.json("backup create --out backup.age");
    let old_pin = lab.json("ca status")["ca_pin"].clone();
    member.shut_down();
    lab.recover(&member, "--sole-member --epoch 10").succeeds();
    member.start();
    lab.rotate("");
    lab.wait_behind(&[]);
    [&member, &worker].into_iter().for_each(Host::cut_power);

    let new = lab.host();
    lab.recover(&new, "--from backup.age --epoch 20").succeeds();
    new.start();
    worker.start_with(|run| run.args(["--endpoint", &new.address().to_string()]));
    worker.wait_reason(&["in epoch 10", "runbook"]);
    let (key, pin) = ("contexts/default/recovery.key", text(&old_pin));
    let rotate = format!(
        "ca rotate --recovery-key {key} --ca-pin {pin} --endpoint {} --epoch",
        new.address()
    );
    lab.ctl(&format!("{rotate} 20")).fails(2, &["below the cluster's epoch, 20"]);
    lab.json(&format!("{rotate} 10"));
    worker.wait_well();
}

#[test]
fn a_running_node_gives_its_key_again_after_a_repair_from_an_older_backup() {
    let (lab, [member, worker]) = Lab::with_members(1, "");
    lab.json("backup create --out backup.age");
    let node = format!("/hearth/nodes/{}", text(&lab.node(&worker)["id"]));
    lab.rotate("");
    lab.wait_behind(&[]);
    member.shut_down();
    member.flip_bit(&node, Part::Value);
    member.start();
    member.wait_reason(&["damaged"]);
    lab.json("cluster repair --from backup.age --yes");
    lab.wait_behind(&[]);
    worker.cut_power();
    worker.start();
    worker.wait_well();
}
