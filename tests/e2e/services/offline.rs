//! A site with no uplink. The only member is switched off for that.

use std::fs;

use crate::clocks::{set_clock, with_clock};
use crate::harness::*;

const TILL: &str = r#"
name = "till"
selector = "shop"
healthy_after = "0s"
certificate_lifetime = "1h"
secrets = { pin = "correct-horse" }
command = ["sh", "-c", 'cd "$HEARTH_RUN_DIR"; openssl x509 -in cert.pem -checkend 259200 && echo "open: $(wc -c <secrets/pin)"; exec sleep 1d']
"#;

/// A member, and the workers of one site.
fn site<const N: usize>(policy: &str) -> (Lab, [Host; N]) {
    let (lab, hosts) = Lab::with_members::<N>(1, "");
    for host in &hosts[1..] {
        lab.json(&format!("node label {} shop=yes topology.kubernetes.io/zone=a", host.name()));
    }
    lab.apply(TILL);
    lab.wait_rollout("till", "complete");
    lab.json(&format!("offline allow shops -l shop {policy}"));
    wait_ready(&lab, N - 1);
    (lab, hosts)
}

#[track_caller]
fn wait_ready(lab: &Lab, count: usize) {
    let nodes = || lab.json("offline list")[0]["nodes"].as_array().unwrap().clone();
    eventually(nodes, |nodes| {
        nodes.len() == count && nodes.iter().all(|node| node["ready"] == true)
    });
}

#[track_caller]
fn wait_shut(host: &Host, words: &str) {
    assert_eq!(host.wait_reason(&[words])["phase"], "joining");
}

#[track_caller]
fn wait_open(host: &Host, times: usize) {
    eventually(|| host.log(), |log| log.matches("open: 13").count() == times);
    host.wait_phase("running");
}

#[test]
fn two_nodes_open_each_other_and_one_alone_stays_shut() {
    let (lab, [member, one, two]) = site("--for 72h");
    lab.add_user("operator", "operator");
    lab.ctl_as("operator", "node label node-2 topology.kubernetes.io/zone=b")
        .fails(1, &["offline policy shops"]);
    [&member, &one, &two].into_iter().for_each(Host::cut_power);
    let shows =
        |path| memchr::memmem::find(&fs::read(path).unwrap(), b"Y29ycmVjdC1ob3Jz").is_some();
    assert!(!files_under(&one.state_dir()).into_iter().filter(|path| path.is_file()).any(shows));
    one.start();
    wait_shut(&one, "waits for a neighbour");
    two.start();
    [&one, &two].into_iter().for_each(|host| wait_open(host, 1));

    // A changed boot state opens neither the node, nor its neighbour.
    one.kill();
    two.update_firmware(7);
    [&one, &two].into_iter().for_each(Host::start);
    two.wait_phase("locked");
    wait_shut(&one, "node-3: offline.ask is only for");
    two.cut_power();
    two.start();
    [&one, &two].into_iter().for_each(|host| wait_open(host, 2));

    member.start();
    let entries = |action| lab.audit("").iter().filter(|entry| entry.contains(action)).count();
    eventually(|| entries("offline.open"), |count| *count == 4);
    assert!(entries("offline.give-key") >= 2);
    lab.wait_placements("till", &["node-2 running 1", "node-3 running 1"]);
    assert_eq!(one.log().matches("open: 13").count(), 2);

    // Only the second hears that the policy has gone.
    one.kill();
    lab.json("offline remove shops");
    eventually(|| two.log(), |log| log.contains("may no longer open"));
    eventually(|| files_under(&two.file("data/offline")), Vec::is_empty);
    member.kill();
    one.start();
    eventually(
        || one.log(),
        |log| log.contains("node-3 has heard that this node may no longer open"),
    );
    two.kill();
    two.start();
    [&one, &two].into_iter().for_each(|host| wait_shut(host, "no curator"));
}

#[test]
fn a_node_opens_alone_until_its_time_is_out_or_it_is_decommissioned() {
    let (lab, [member, late, stolen, third]) = site("--for 72h --alone");
    stolen.cut_power();
    lab.json("node decommission --yes node-3");
    wait_ready(&lab, 2);
    [&member, &late, &third].into_iter().for_each(Host::cut_power);
    // The neighbour that has heard is the slower to boot.
    stolen.start();
    wait_open(&stolen, 1);
    third.start();
    eventually(|| stolen.log(), |log| log.contains("node-4 has heard"));
    wait_shut(&stolen, "no curator");
    assert_eq!(processes_in(&stolen.file("data/services/till")), [""; 0]);
    [&stolen, &third].into_iter().for_each(Host::kill);
    stolen.start();
    wait_shut(&stolen, "no curator");

    late.start();
    wait_open(&late, 1);
    let clock = lab.path("clock");
    for offset in ["+73h", "+0"] {
        late.kill();
        set_clock(&clock, offset);
        late.start_with(|run| with_clock(run, &clock));
        wait_shut(&late, "has run out");
    }
    member.start();
    third.start();
    wait_ready(&lab, 2);
    lab.wait_audited("offline.stay-shut", "ok", "has run out");
}

#[test]
fn a_node_that_has_opened_alone_is_shut_when_it_then_fails_attestation() {
    let (lab, [member, node]) = site("--for 72h --alone");
    node.cut_power();
    lab.json(&format!("attestation policy add other -l shop --pcr 7={} --yes", "ab".repeat(32)));
    lab.json("cluster configure --set attestation=enforce --yes");
    member.kill();
    node.start();
    wait_open(&node, 1);
    member.start();
    eventually(|| node.status(), |status| status["phase"] != "running");
    member.kill();
    node.kill();
    node.start();
    wait_shut(&node, "no curator");
}
