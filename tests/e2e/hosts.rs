use hearth_model::Reason;
use hearth_pki::PrivateKey;
use serde_json::json;

use crate::harness::*;

#[test]
fn a_host_admits_exactly_its_key_with_no_token() {
    let (lab, first) = Lab::with_cluster("");
    let host = lab.host();
    let introduce = || run(lab.hearthd(&host).args(["join-key", "-o", "json"])).succeeds().json();
    let made = introduce();
    assert!(host.stored("boot/join-key").unwrap()["sealed"].is_object());
    assert_eq!((&introduce()["join_key"], &made["state"]), (&made["join_key"], &json!("blank")));

    lab.ctl("host apply absent.toml").fails(2, &["absent.toml"]);
    apply(&lab, &record("other", "10.1.0.0/24"), "--out join.toml").succeeds();
    host.start_from(&lab.path("join.toml"));
    host.wait_reason(&["no Host has its key", text(&made["join_key"])]);
    let own = json!({"host": [{"name": "db 1", "public_key": made["join_key"], "roles": ["db"], "labels": {"a": "b"}, "pod_cidrs": ["10.2.0.0/24"]}]});
    assert_eq!(
        [(); 2].map(|()| apply(&lab, &own.to_string(), "").json()["changed"].clone()),
        [true, false]
    );
    assert_eq!(host.wait_phase("running")["node_id"], made["node_id"]);
    let node = lab.json(&format!("node describe {}", text(&made["node_id"])));
    assert_eq!(
        [
            &node["host"],
            &node["roles"],
            &node["labels"],
            &node["pod_cidrs"],
            &node["claimed_labels"]
        ],
        [&json!("db 1"), &json!(["db"]), &json!({"a": "b"}), &json!(["10.2.0.0/24"]), &json!([])]
    );
    assert!(!host.file("boot/join-key").exists());
    assert_eq!(
        (&introduce()["join_key"], &introduce()["state"]),
        (&made["join_key"], &json!("enrolled"))
    );
    assert_eq!(
        block_on(Simulated::new(&lab, &first).present("")).unwrap_err().reason,
        Reason::TokenInvalid
    );

    // A machine that is gone leaves its name and its ranges free, and its key refused.
    lab.json(&format!("node decommission --yes {}", text(&made["node_id"])));
    apply(&lab, &own.to_string(), "").fails(1, &["decommissioned"]);
    apply(&lab, &record("db 1", "10.2.0.0/24"), "").succeeds();
}

#[test]
fn names_keys_and_ranges_are_unique_also_in_a_race() {
    let (lab, _first) = Lab::with_cluster("");
    let first = record("a", "10.1.0.0/16");
    apply(&lab, &first, "").succeeds();
    for (file, words) in [
        (record("a", "10.2.0.0/24"), "already has the Host name a"),
        (first.replace("'a'", "'b'"), "is already that of the Host a"),
        (record("b", "10.1.7.0/24"), "10.1.7.0/24 of b overlaps 10.1.0.0/16 of a"),
        (record("b", "10.0.0.0/8"), "overlaps 10.0.0.0/8 of b"),
        (record("b", "fd00::/48") + &record("c", "fd00:0:0:1::/64"), "overlaps"),
    ] {
        apply(&lab, &(record("fine", "172.16.0.0/24") + &file), "").fails(1, &[words]);
    }
    apply(&lab, &record("b", "10.9.0.1/24"), "")
        .fails(2, &["hosts.toml:4", "did you mean 10.9.0.0/24?"]);
    assert_eq!(lab.json("host list").as_array().unwrap().len(), 1);

    let race = |index: usize| {
        std::fs::write(
            lab.path(&index.to_string()),
            record(&format!("racer-{index}"), "10.5.0.0/24"),
        )
        .unwrap();
        lab.ctl_command(&format!("host apply {index}"))
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap()
    };
    let racers: [_; 8] = std::array::from_fn(race);
    assert_eq!(
        racers.map(|mut racer| racer.wait().unwrap().success()).iter().filter(|won| **won).count(),
        1
    );

    apply(
        &lab,
        &(0..100)
            .map(|n| record(&format!("many-{n}"), &format!("10.100.{n}.0/24")))
            .collect::<String>(),
        "",
    )
    .succeeds();
    lab.ctl("host delete a").fails(2, &["--yes"]);
    lab.json("host delete a --yes");
    lab.ctl("host delete a --yes").fails(1, &["there is no Host a"]);
    assert_eq!(lab.json("host list").as_array().unwrap().len(), 101);
}

fn record(name: &str, range: &str) -> String {
    format!(
        "[[host]]\nname = '{name}'\npublic_key = '{}'\npod_cidrs = ['{range}']\n",
        PrivateKey::generate().public()
    )
}

fn apply(lab: &Lab, file: &str, flags: &str) -> Ran {
    std::fs::write(lab.path("hosts.toml"), file).unwrap();
    lab.ctl(&format!("-o json host apply hosts.toml {flags}"))
}

#[test]
fn a_store_of_many_pages_is_read_whole() {
    let (lab, first) = Lab::with_cluster("");
    let host = |number| {
        let key = PrivateKey::generate().public();
        format!("[[host]]\nname = 'h-{number}'\npublic_key = '{key}'\n")
    };
    std::fs::write(lab.path("hosts.toml"), (0..1100).map(host).collect::<String>()).unwrap();
    lab.json("host apply hosts.toml");
    first.kill();
    first.start();
    assert_eq!(lab.json("host list").as_array().unwrap().len(), 1100);
}
