//! Replacing the owner key and the recovery key.

use std::process::Stdio;

use hearth_pki::RecoveryKey;
use serde_json::json;

use crate::harness::*;

const OWNERS_FILES: &str = "owner.key ca.pem client.key client.pem context.json";

#[test]
fn a_lost_laptop_does_not_lose_the_cluster() {
    let (lab, first) = Lab::with_cluster("");
    lab.copy_context("default", "thief", OWNERS_FILES);
    let watch = Stream::start(lab.ctl_command("--context thief -o json node list --watch"));
    watch.until(|node| node["name"] == "node-1");
    lab.ctl("owner rotate").fails(2, &["--yes"]);
    lab.json("owner rotate --yes");
    watch.until(|line| line["error"]["code"] == "revoked");
    for words in ["node list", "takeownership", "owner rotate --yes"] {
        lab.ctl_as("thief", words).fails(1, &["replaced at"]);
    }
    assert_ne!(lab.credentials_of("default").0, lab.credentials_of("thief").0);
    let racers = [(); 4].map(|()| {
        lab.ctl_command("owner rotate --yes")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    });
    let raced =
        racers.map(|mut racer| racer.wait().unwrap().success()).iter().filter(|won| **won).count();
    lab.json("takeownership");

    // This time the thief is quicker, and the owner has only the recovery key and a new computer.
    lab.copy_context("default", "thief", OWNERS_FILES);
    lab.ctl_as("thief", "owner rotate --yes").succeeds();
    std::fs::write(lab.path("wrong.key"), RecoveryKey::generate().to_file()).unwrap();
    lab.ctl_as("thief", "recovery rotate --yes --recovery-key wrong.key")
        .fails(1, &["not the cluster's current recovery key"]);
    assert!(!lab.path("contexts/thief/recovery.key.next").exists());
    let rotate = |key: &str, pin: &str| {
        lab.ctl_as(
            "new",
            &format!(
                "owner rotate --yes --endpoint {} --recovery-key {key} {pin}",
                first.address()
            ),
        )
    };
    let pin = format!("--ca-pin {}", text(&first.status()["ca_pin"]));
    rotate("contexts/default/recovery.key", "").fails(2, &["--ca-pin"]);
    rotate("wrong.key", &pin).fails(1, &["not the cluster's current recovery key"]);
    rotate("contexts/default/recovery.key", &pin).succeeds();
    lab.ctl_as("thief", "node list").fails(1, &["replaced at"]);
    lab.json("context use new");
    let rotations: Vec<_> =
        lab.audit("").into_iter().filter(|line| line.contains("owner.rotate")).collect();
    let (done, refused) = ("owner owner.rotate owner ok", "key owner.rotate owner refused");
    assert_eq!(
        rotations,
        [vec![done, refused], vec![done; raced], vec![done, refused, done]].concat()
    );
}

#[test]
fn every_node_writes_an_envelope_for_a_new_recovery_key() {
    let (lab, first) = Lab::with_cluster("");
    let (worker, away) = (lab.worker(), lab.worker());
    away.kill();
    lab.wait_health(&away, "unreachable");
    std::fs::copy(lab.context_file("recovery.key"), lab.path("old.key")).unwrap();
    let rotated = lab.json("recovery rotate --yes --timeout 90s --recovery-key old.key");
    assert_eq!(rotated["nodes_behind"], json!([{"id": lab.node(&away)["id"], "name": "node-3"}]));
    let again = lab.json("recovery rotate --yes --recovery-key old.key");
    assert_eq!(
        (&again["changed"], &again["recovery_key"]),
        (&json!(false), &rotated["recovery_key"])
    );
    away.start();
    eventually(|| lab.node(&away), |node| node["envelope_current"] == true);
    for host in [&first, &worker, &away] {
        assert_eq!(lab.open_node(&first, host).0["recovery_key"], rotated["recovery_key"]);
    }
    lab.json("backup create --out backup.age");
    lab.json("backup verify backup.age");
    lab.ctl("backup verify backup.age --recovery-key old.key").fails(1, &["another recovery key"]);
    lab.ctl("owner rotate --yes --recovery-key old.key").fails(1, &["not the cluster's current"]);
    let kept = files_under(&lab.context_file("retired"));
    run(lab.ctl_command("token create --force --out").arg(&kept[0]))
        .fails(1, &["belongs to a context"]);
    assert_eq!(std::fs::read(&kept[0]).unwrap(), std::fs::read(lab.path("old.key")).unwrap());

    first.kill();
    std::fs::remove_file(first.file("boot/sealed")).unwrap();
    lab.recover(&first, "").succeeds();
    first.start();
    first.wait_phase("running");

    let own = RecoveryKey::generate().public();
    lab.json(&format!("recovery rotate --yes --recovery-key contexts/default/recovery.key --recovery-recipient {own}"));
    assert!(!lab.context_file("recovery.key").exists());
}

#[test]
fn a_rotation_that_is_cut_off_at_any_step_loses_no_key() {
    let (lab, first) = Lab::with_cluster("");
    for words in
        ["owner rotate --yes", "recovery rotate --yes --recovery-key contexts/default/recovery.key"]
    {
        let trace = lab.path(&words[..5]);
        run(lab.ctl_command(words).env("HEARTH_TEST_TRACE", &trace)).succeeds();
        let trace = std::fs::read_to_string(trace).unwrap();
        let points: Vec<_> = trace
            .lines()
            .filter(|point| point.contains(".key") || point.contains("Rotate"))
            .collect();
        assert!(points.len() >= 8, "{trace}");
        // A retired key's name is never the same twice.
        for point in points.into_iter().filter(|point| !point.contains("Z-")) {
            assert_eq!(
                run(lab.ctl_command(words).env("HEARTH_TEST_CRASH", point)).code,
                None,
                "{point}"
            );
            lab.json(words);
            assert_eq!(
                lab.envelope(&first)["configuration"]["node_id"],
                lab.node(&first)["id"],
                "{point}"
            );
        }
    }
}
