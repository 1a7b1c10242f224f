//! `ctl ca rotate`: its stages, and whoever sleeps through them.

mod backups;
mod compromise;

use std::fs;

use hearth_pki::Certificate;
use serde_json::{Value, json};

use crate::harness::*;

/// It prints its CAs and whether they vouch for its certificate, at its start and at each reload.
fn service(name: &str, key_type: &str) -> String {
    format!(
        r#"name = "{name}"
selector = ""
healthy_after = "0s"
key_type = "{key_type}"
reload_signal = "HUP"
command = ["sh", "-c", '''cd "$HEARTH_RUN_DIR"; echo started
show() {{ echo "$(grep -c BEGIN ca.pem) CAs; $(openssl verify -CAfile ca.pem cert.pem); $(openssl x509 -in cert.pem -noout -issuer)"; }}
trap show HUP; show; while :; do sleep 1d & wait; done''']"#
    )
}

impl Lab {
    /// Waits for a whole rotation, and returns its result.
    #[track_caller]
    fn rotate(&self, flags: &str) -> Value {
        let result = self.json(&format!("ca rotate --wait --timeout 4m {flags}"));
        assert_eq!((&result["changed"], &result["stage"]), (&json!(true), &json!("complete")));
        result
    }

    /// Waits until the nodes that have yet to follow are these, each as `NAME STATE`.
    #[track_caller]
    fn wait_behind(&self, expected: &[&str]) {
        let line = |node: &Value| format!("{} {}", text(&node["name"]), text(&node["state"]));
        let look = || {
            self.json("ca status")["nodes_behind"]
                .as_array()
                .unwrap()
                .iter()
                .map(line)
                .collect::<Vec<_>>()
        };
        eventually(look, |behind| behind == expected);
    }

    fn pins_of(&self, context: &str) -> Value {
        let pem = fs::read(self.path(&format!("contexts/{context}/ca.pem"))).unwrap();
        Certificate::all_from_pem(&pem).unwrap().iter().map(|ca| ca.pin().to_string()).collect()
    }
}

#[test]
fn a_rotation_replaces_every_key_fails_no_call_and_restarts_no_service() {
    let (lab, [a, b, c, worker]) = Lab::with_members(3, "");
    let all = [&a, &b, &c, &worker];
    let kinds = [("ed", "ed25519"), ("ec", "p256")];
    for (name, key_type) in kinds {
        lab.apply(&service(name, key_type));
    }
    let last_line = |name, holds: &dyn Fn(&str) -> bool| {
        let is_it = |line: &str| line.starts_with("2 CAs; cert.pem: OK") && holds(line);
        let output =
            lab.wait_output(&worker, name, |output| output.lines().last().is_some_and(is_it));
        (
            output.lines().last().unwrap().to_owned(),
            output.lines().filter(|line| *line == "started").count(),
        )
    };
    kinds.iter().for_each(|(name, _)| drop(lab.wait_rollout(name, "complete")));
    let issuers = kinds.map(|(name, _)| last_line(name, &|_| true).0);
    let (before, old_store_key) = (lab.json("ca status"), lab.store_key(&a));
    assert_eq!((&before["stage"], &before["nodes_behind"]), (&json!("none"), &json!([])));
    let old_unlock_keys = all.map(|host| lab.open_node(&a, host).1);
    lab.add_user("admin", "admin");
    lab.ctl_as("admin", "ca rotate").fails(1, &["only the owner"]);
    let audit = Stream::start(lab.ctl_command("--context admin -o json audit --follow"));

    lab.while_writing(|writer| {
        writer.wait_for_more();
        lab.rotate("");
        writer.wait_for_more();
    });
    lab.wait_behind(&[]);
    let after = lab.json("ca status");
    assert_ne!(after["ca_pin"], before["ca_pin"]);
    assert_eq!([&after["ca_pins"], &lab.pins_of("default")], [&json!([after["ca_pin"]]); 2]);
    audit.until(|entry| entry["action"] == "ca.retire");
    for ((name, _), old) in kinds.iter().zip(issuers) {
        assert_eq!(last_line(name, &|line| line != old).1, 1, "{name} was restarted");
    }
    for (host, old) in all.iter().zip(old_unlock_keys) {
        assert_eq!(host.status()["ca_pin"], after["ca_pin"]);
        let (configuration, new, _) = lab.open_node(&a, host);
        assert!(
            disk_key(&configuration, &new).is_some() && disk_key(&configuration, &old).is_none()
        );
    }
    let new_store_key = eventually(|| lab.store_key(&a), |key| *key != old_store_key);
    for entry in a.etcdctl("get --prefix /hearth/")["kvs"].as_array().unwrap() {
        let path = String::from_utf8(bytes(&entry["key"])).unwrap();
        let is_left = ["/hearth/audit/", "/hearth/refusals/", "/hearth/presence/"]
            .iter()
            .any(|kind| path.starts_with(kind));
        assert!(is_left || bytes(&entry["value"])[1..9] == new_store_key.id(), "{path}");
    }

    all.into_iter().for_each(Host::cut_power);
    [&c, &b, &worker].into_iter().for_each(Host::start);
    worker.wait_phase("running");
}

#[test]
fn whoever_sleeps_through_two_rotations_and_a_cold_start_comes_back() {
    let (lab, [a, b, member, worker]) = Lab::with_members(3, "");
    lab.add_user("ann", "viewer");
    lab.json("user invite bob --role viewer --out bob.toml");
    lab.json("registration create edge --auto-approve --out edge.toml");
    let (unused, waiting) = (lab.token_file("--auto-approve"), lab.host());
    waiting.start_from(&lab.token_file(""));
    waiting.wait_phase("awaiting-approval");
    [&member, &worker, &waiting].into_iter().for_each(Host::cut_power);
    let old_pin = lab.json("cluster status")["ca_pin"].clone();

    // They follow the owner's keys too.
    lab.rotate("");
    lab.json("owner rotate --yes");
    let pin = lab.rotate("")["ca_pin"].clone();
    lab.wait_behind(&[
        "node-1 keeps-old-key",
        "node-2 keeps-old-key",
        "node-3 away",
        "node-4 away",
    ]);

    // The member that has slept has only the first unlock key of the other, and no key for its records.
    [&a, &b].into_iter().for_each(Host::cut_power);
    [&member, &b, &worker, &waiting].into_iter().for_each(Host::start);
    let newcomers = [unused.clone(), lab.path("edge.toml")].map(|file| {
        let host = lab.host();
        host.start_with(|run| {
            run.arg("--config").arg(file).args(["--endpoint", &member.address().to_string()])
        });
        host
    });
    lab.json("node approve node-5");
    a.start();
    for host in [&a, &b, &member, &worker, &waiting].into_iter().chain(&newcomers) {
        eventually(
            || host.status(),
            |status| status["phase"] == "running" && status["ca_pin"] == pin,
        );
        assert!(!host.log().contains("another cluster"));
    }
    lab.wait_behind(&[]);

    // One context is given a pin that is newer than its own, and the other one that is older.
    lab.copy_context("ann", "old", "ca.pem context.json");
    lab.json("user invite cat --role viewer --out cat.toml");
    lab.json("--context old login cat.toml");
    lab.json("--context bob login bob.toml");
    for user in ["ann", "bob", "old"] {
        lab.json(&format!("--context {user} node list"));
        assert_eq!(lab.pins_of(user), json!([pin]));
    }
    assert_eq!(lab.json(&format!("takeownership --ca-pin {}", text(&old_pin)))["ca_pin"], pin);
    lab.json(&format!("token refresh {}", unused.file_name().unwrap().display()));
}

#[test]
fn a_crash_at_any_step_is_finished_and_leaves_every_node_able_to_open() {
    let (lab, [member, worker]) = Lab::with_members(1, "");
    let steps = [
        (&member, "store keys: after"),
        (&member, "store audit+authority+rotation+successions: after"),
        (&member, "store authority+rotation: after"),
        (&member, "store cluster+nodes: before"),
        (&member, "store cluster+nodes: after"),
        (&member, "store authority+rotation+successions: after"),
        (&member, "store audit+rotation: before"),
        (&worker, "trust: succession saved"),
        (&worker, "trust: unlock key made"),
        (&worker, "reply ReplaceUnlockKey"),
    ];
    for (host, point) in steps {
        host.kill();
        host.start_with(|run| run.env("HEARTH_TEST_CRASH", format!("{point}#1")));
        host.wait_phase("running");
        lab.json("cluster wait --nodes 2");
        std::thread::scope(|scope| {
            scope.spawn(|| lab.rotate(""));
            host.wait_dead(point);
            host.cut_power();
            host.start();
        });
        lab.wait_behind(&[]);
    }
    assert_eq!(lab.json("ca status")["rotation"], steps.len());
    for host in [&member, &worker] {
        host.cut_power();
        host.start();
        host.wait_well();
    }
}

#[test]
fn a_disk_from_before_a_rotation_opens_and_a_locked_node_is_unlocked_after_one() {
    let (lab, [_member, worker]) = Lab::with_members(1, "");
    let before = worker.snapshot_between_runs("");
    lab.rotate("");
    lab.wait_behind(&[]);
    worker.shut_down();
    before.put_back();
    worker.start();
    eventually(|| worker.log(), |log| log.matches("has replaced its unlock key").count() == 2);

    worker.update_firmware(7);
    worker.start();
    lab.wait_health(&worker, "locked");
    lab.json("node unlock node-2");
    worker.wait_phase("running");
    worker.kill();
    lab.recover(&worker, "").succeeds();
}

#[test]
fn the_cluster_has_the_key_of_whichever_copy_of_a_disk_is_in_use() {
    let (lab, [member, worker]) = Lab::with_members(1, "");
    let keys_made = |count| {
        eventually(
            || worker.log(),
            |log| log.matches("has replaced its unlock key").count() == count,
        );
        worker.shut_down();
    };
    let earlier = worker.snapshot_between_runs("");
    lab.rotate("");
    keys_made(1);
    let later = worker.snapshot("");
    let path = format!("/hearth/nodes/{}", text(&lab.node(&worker)["id"]));
    let held = || lab.open_records(&member, &path)[&path]["cluster_unlock_key"].clone();
    let key_of_later = held();

    earlier.put_back();
    worker.start();
    keys_made(2);
    assert_ne!(held(), key_of_later);
    // Only that key would be in a roster, or with a neighbour.
    later.put_back();
    worker.start();
    eventually(held, |key| *key == key_of_later);
}

#[test]
fn a_site_opens_with_no_uplink_although_one_of_its_nodes_has_missed_a_rotation() {
    let (lab, [member, one, two]) = Lab::with_members(1, "");
    for host in [&one, &two] {
        lab.json(&format!("node label {} topology.kubernetes.io/zone=a", host.name()));
    }
    lab.json("offline allow shops -l topology.kubernetes.io/zone=a --for 1h");
    eventually(|| lab.ctl("offline list").stdout, |list| list.contains("2 of 2"));
    two.cut_power();
    lab.rotate("");
    lab.wait_behind(&["node-2 keeps-old-key", "node-3 away"]);
    for _ in 0..2 {
        [&member, &one, &two].into_iter().for_each(Host::cut_power);
        [&one, &two].into_iter().for_each(Host::start);
        [&one, &two].into_iter().for_each(|host| drop(host.wait_phase("running")));
        member.start();
        lab.wait_behind(&[]);
    }
}

#[test]
fn a_node_of_the_last_release_holds_a_rotation_up_and_is_named() {
    let lab = Lab::new();
    lab.use_hearthd(Version::Released);
    lab.use_ctl(Version::Released);
    let member = lab.host();
    member.start_from(&lab.init(""));
    lab.take_ownership(&member);
    let (old, asleep) = (lab.worker(), lab.worker());
    lab.json("backup create --out released.age");
    lab.use_ctl(Version::Current);
    lab.ctl("ca rotate").fails(1, &["release"]);
    member.kill();
    member.install(Version::Current);
    member.start();
    member.wait_well();
    asleep.kill();

    lab.ctl("ca rotate --compromised").fails(1, &["node-2", "node-3", "--force"]);
    lab.gives_up("ca rotate --wait --timeout 3s", "which runs a release that cannot follow");
    assert_eq!(lab.json("ca rotate")["changed"], false);
    lab.wait_behind(&["node-2 too-old", "node-3 too-old"]);
    for (host, left) in [(&old, "waiting for node-3, which"), (&asleep, "")] {
        assert_eq!(lab.json("ca status")["stage"], "trusting");
        host.kill();
        host.install(Version::Current);
        host.start();
        eventually(|| lab.json("ca status"), |status| text(&status["reason"]).starts_with(left));
    }
    eventually(|| lab.json("ca status"), |status| status["stage"] == "complete");
    lab.wait_behind(&[]);

    // The released program says that it is too old, and changes nothing.
    old.kill();
    old.install(Version::Released);
    old.start();
    old.wait_reason(&["newer than this release"]);

    member.kill();
    lab.use_hearthd(Version::Current);
    let (new, verified) = (lab.host(), lab.ctl("-o json backup verify released.age").succeeds());
    assert_eq!(verified.json()["signed"], false);
    for ran in [verified, lab.recover(&new, "--from released.age --force").succeeds()] {
        assert_mentions(&ran.stderr, &["has no signature"]);
    }
    new.start();
    asleep.cut_power();
    asleep.start();
    asleep.wait_well();
}

#[test]
#[ignore = "long"]
fn a_copy_of_a_disk_opens_after_twelve_rotations_and_says_why_not_after_more() {
    let (lab, [_first, worker]) = Lab::with_members(1, "");
    let copy = worker.snapshot_between_runs("");
    let put_back_after = |rotations| {
        for _ in 0..rotations {
            lab.json("cluster wait --nodes 2");
            lab.rotate("");
        }
        worker.shut_down();
        copy.put_back();
        worker.start();
    };
    put_back_after(12);
    worker.wait_well();
    // That copy has now made a key of its own, which takes the place of the oldest.
    eventually(|| worker.log(), |log| log.matches("has replaced its unlock key").count() == 13);
    put_back_after(0);
    worker.wait_reason(&["an old copy, from before the 12 earlier unlock keys"]);
}
