//! What a machine says of itself: `hearthd check --machine`, and its inventory.

use std::net::TcpListener;

use hearth_proto::v1::{Inventory, InventoryDisk, RegisterRequest};
use serde_json::Value;

use crate::harness::*;

/// `NAME RESULT` for each check, and all that was said.
fn check(lab: &Lab, host: &Host, words: &str) -> (Vec<String>, Ran) {
    let words = format!(
        "check --machine -o json --tpm {} --listen {} {words}",
        host.tcti(),
        host.address()
    );
    let ran = run(lab.hearthd(host).args(words.split_whitespace()));
    let line = |check: &Value| format!("{} {}", text(&check["check"]), text(&check["result"]));
    (ran.json()["checks"].as_array().unwrap().iter().map(line).collect(), ran)
}

#[test]
fn a_check_says_what_will_not_work_and_changes_nothing() {
    let (lab, first) = Lab::with_cluster("");
    let host = lab.host_from("vendor");
    std::fs::rename(lab.token_file(""), lab.path("join.toml")).unwrap();
    host.update_firmware(7);
    let in_tpm = || {
        ["persistent", "nv-index", "transient"]
            .map(|kind| host.tpm2(&format!("getcap handles-{kind}")))
    };
    let (before, file) = (in_tpm(), "join.toml");
    let (found, ran) = check(&lab, &host, file);
    for line in [
        "tpm ok",
        "attestation ok",
        "event-log warning",
        "clock ok",
        "ports ok",
        "etcd ok",
        "curator ok",
    ] {
        assert!(found.iter().any(|one| one == line) && ran.code == Some(0), "{line}: {ran:?}");
    }
    assert!(!host.state_dir().exists() && in_tpm() == before && lab.nodes().len() == 1);

    first.kill();
    let _taken = TcpListener::bind(host.address()).unwrap();
    host.tpm2("changeauth -c o secret");
    let (found, ran) = check(&lab, &host, &format!("{file} --data-device /dev/null"));
    let failing: Vec<_> = found.iter().filter_map(|line| line.strip_suffix(" fails")).collect();
    assert_eq!((failing, ran.code), (vec!["tpm", "disk", "ports", "curator"], Some(1)));
    assert_mentions(&ran.stdout, &["owner password", "/dev/null", "--listen", "no curator at"]);
}

#[test]
fn a_machine_describes_itself_before_its_approval() {
    let (lab, first) = Lab::with_cluster("");
    let host = lab.host();
    host.start_from(&lab.token_file(""));
    host.wait_phase("awaiting-approval");
    let own = &lab.node(&host)["inventory"];
    assert!(
        own["cpu_count"].as_u64() > Some(0) && own["memory_bytes"].as_u64() > Some(1 << 20),
        "{own}"
    );
    assert!(text(&own["tpm"]).starts_with("IBM "), "{own}");
    eventually(|| lab.node(&first), |node| node["inventory"]["cpu"] == own["cpu"]);
    assert_mentions(&lab.ctl("node approve node-2").stdout, &["Memory:", "TPM chip:"]);
    lab.ctl("node network node-2").fails(1, &["as a daemon"]);

    let (stranger, disk) = (
        Simulated::new(&lab, &first),
        InventoryDisk { model: "\x1b[2J".repeat(99), ..Default::default() },
    );
    let inventory = Some(Inventory { disks: vec![disk; 100], ..Default::default() });
    let request = stranger.request(&Simulated::token_in(&lab.token_file("")));
    block_on(stranger.send(RegisterRequest { name: "stranger".into(), inventory, ..request }))
        .unwrap();
    let shown = lab.ctl("node describe stranger").stdout;
    assert!(
        shown.matches("Disk:").count() == 32 && !shown.contains('\x1b') && shown.len() < 8000,
        "{shown}"
    );
}
