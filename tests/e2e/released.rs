//! What earlier releases stored still opens. `golden/` has a whole cluster for each set of formats,
//! with its TPMs' state; an archive never changes, and a new format gets one of its own.
//!
//! The submodules run the last release's own programs beside the current ones.

mod commands;
mod interface;
mod shapes;
mod tour;
mod upgrade;

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::harness::*;

#[test]
fn a_cluster_stored_in_format_1_comes_back() {
    let lab = unpack("cluster-1.tar.gz");
    let (first, sealed, plain, pending) = (lab.host(), lab.host(), lab.host(), lab.host());
    let address = first.address().to_string();
    first.start();
    first.wait_phase("running");
    lab.take_ownership(&first);
    for host in [&sealed, &plain, &pending] {
        host.start_with(|run| run.args(["--endpoint", &address]));
    }
    pending.wait_phase("awaiting-approval");
    lab.json("node approve node-4");
    lab.json("cluster wait --nodes 4");
    assert_eq!(lab.node(&sealed)["labels"], json!({"batch": "golden"}));
    assert_eq!(lab.node(&plain)["tpm_usage"], "not-present");
    assert_eq!(lab.json("token list")[0]["uses_left"], 7);
    // Their TPMs are recorded at their next join.
    for host in [&first, &sealed] {
        eventually(|| lab.node(host), |node| node["attested"] == true);
    }
    lab.set_members("add", &[&sealed], 2);
}

#[test]
fn three_members_stored_in_format_1_come_back() {
    let lab = unpack("members-1.tar.gz");
    let hosts = [lab.host(), lab.host(), lab.host()];
    for host in &hosts {
        host.start_with(|run| run.args(["--endpoint", &hosts[0].address().to_string()]));
    }
    lab.take_ownership(&hosts[0]);
    lab.wait_voters(3);
    assert_eq!(lab.nodes().len(), 4);
}

/// It enforces attestation, so this also pins the attestation key's template.
#[test]
fn a_cluster_stored_with_policies_users_and_a_permit_comes_back() {
    let lab = unpack("attested-1.tar.gz");
    let (first, worker) = (lab.host(), lab.host());
    first.start();
    lab.take_ownership(&first);
    worker.update_firmware(7);
    worker.start_with(|run| run.args(["--endpoint", &first.address().to_string()]));
    worker.wait_phase("running");
    let node =
        lab.json(&format!("--context alice --endpoint {} node describe node-2", first.address()));
    assert_eq!((&node["attested"], &node["tpm"]["ek_kind"]), (&json!(true), &json!("rsa-2048")));
}

/// After two rotations. The third node and the user's context have missed the second, and so has the backup.
#[test]
fn a_cluster_stored_after_rotations_comes_back_and_so_does_its_backup() {
    let lab = unpack("rotated-1.tar.gz");
    let [first, worker, asleep] = [lab.host(), lab.host(), lab.host()];
    let workers_join = |member: &Host| {
        for host in [&worker, &asleep] {
            host.start_with(|run| run.args(["--endpoint", &member.address().to_string()]));
        }
        [&worker, &asleep].into_iter().for_each(Host::wait_well);
    };
    first.start();
    lab.take_ownership(&first);
    workers_join(&first);
    let status = format!("--context ann --endpoint {} ca status", first.address());
    assert_eq!(lab.json(&status)["rotation"], 2);
    eventually(|| lab.json("ca status"), |status| status["nodes_behind"] == json!([]));
    assert_eq!(lab.json("backup verify backup.age")["signed"], true);

    [&first, &worker, &asleep].into_iter().for_each(Host::cut_power);
    let new = lab.host();
    lab.recover(&new, "--from backup.age").succeeds();
    new.start();
    workers_join(&new);
}

fn unpack(archive: &str) -> Lab {
    let (lab, archive) =
        (Lab::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("golden").join(archive));
    run(Command::new("tar")
        .arg("--no-same-owner")
        .arg("-xf")
        .arg(archive)
        .current_dir(lab.path("")))
    .succeeds();
    lab
}
