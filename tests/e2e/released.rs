//! What earlier releases stored still opens. `golden/` has a whole cluster for each set of formats,
//! with its TPMs' state; an archive never changes, and a new format gets one of its own.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::harness::*;

#[test]
fn a_cluster_stored_in_format_1_comes_back() {
    let lab = Lab::new();
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("golden/cluster-1.tar.gz");
    run(Command::new("tar")
        .arg("--no-same-owner")
        .arg("-xf")
        .arg(archive)
        .current_dir(lab.path("")))
    .succeeds();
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
}
