use serde_json::json;

use crate::harness::*;

#[test]
fn one_identity_on_two_machines_is_reported_and_does_not_flap() {
    let (lab, _first) = Lab::with_cluster("--tpm-mode disabled");
    let (original, clone) = (lab.worker(), lab.host());
    let id = original.status()["node_id"].clone();
    run(std::process::Command::new("cp").arg("-a").args([original.state_dir(), clone.state_dir()]))
        .succeeds();
    let watch = Stream::start(lab.ctl_command("-o json node list --watch"));
    watch.until(|node| node["id"] == id);

    clone.start();
    let mut seen = watch.until(|node| text(&node["reason"]).contains("a clone at"));
    assert_eq!(lab.node(&original)["clones"], json!([clone.address().to_string()]));
    lab.wait_audited("node.clone", "ok", &clone.address().to_string());
    clone.kill();
    seen.extend(watch.until(|node| node["reason"].is_null()));
    for node in seen {
        assert_eq!(
            [&node["name"], &node["health"], &node["address"]],
            ["node-2", "healthy", &original.address().to_string()]
        );
    }

    // A machine that has only moved is no clone.
    original.kill();
    clone.start();
    let node = watch.until(|node| node["address"] == clone.address().to_string()).pop().unwrap();
    assert!(node["reason"].is_null());
}
