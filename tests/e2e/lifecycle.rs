//! Presence, labels, suspension, decommissioning and deletion.

use hearth_model::Reason;
use hearth_proto::v1::{AttendRequest, Report};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio_stream::StreamExt;

use crate::harness::*;

#[test]
fn a_decommissioned_node_is_cut_off_and_says_so() {
    let (lab, first) = Lab::with_cluster("");
    let worker = lab.worker();
    let id = worker.status()["node_id"].clone();
    lab.ctl("node decommission node-2").fails(2, &["--yes"]);
    lab.ctl("node delete --yes node-2").fails(1, &["only new and decommissioned"]);
    lab.ctl("node decommission --yes node-2 nobody").fails(1, &["there is no node nobody"]);
    lab.ctl("node decommission --yes node-2 node-1").fails(1, &["last consensus member"]);
    lab.ctl("node suspend node-1").fails(1, &["last consensus member"]);
    assert_eq!(lab.node(&worker)["health"], "healthy");

    assert_eq!(lab.json("node decommission --yes node-2")["changed"], true);
    assert_eq!(lab.json("node decommission --yes node-2")["changed"], false);
    worker.wait_phase("decommissioned");
    for command in ["approve", "resume"] {
        lab.ctl(&format!("node {command} node-2")).fails(1, &["final"]);
    }
    worker.cut_power();
    first.cut_power();
    first.start();
    worker.start();
    assert_mentions(
        text(&worker.wait_phase("decommissioned")["reason"]),
        &["destroyed its unlock key", "hearthd reset"],
    );

    let delete = format!("node delete --yes {}", text(&id));
    assert_eq!(
        [lab.json(&delete), lab.json(&delete)].map(|one| one["changed"].clone()),
        [true, false]
    );
    worker.kill();
    worker.start_from(&lab.token_file("--auto-approve"));
    worker.wait_phase("decommissioned");
    assert_eq!(lab.nodes().len(), 1);
}

#[test]
fn open_streams_end_with_the_reason() {
    let (lab, first) = Lab::with_cluster("");
    for (command, reason) in
        [("suspend", Reason::Suspended), ("decommission", Reason::Decommissioned)]
    {
        block_on(async {
            let node = Simulated::new(&lab, &first);
            let client = lab.client(&first, Some(node.enrol(&lab).await));
            let attend = || {
                client.call("Attend", async |curator| {
                    let report = Report { address: "127.0.0.1:1".into(), ..Default::default() };
                    let reports =
                        tokio_stream::once(AttendRequest { report: Some(report), answer: None });
                    curator.presence().attend(reports.chain(tokio_stream::pending())).await
                })
            };
            let mut stream = attend().await.unwrap();
            client.next(&mut stream).await.unwrap();
            lab.json(&format!("node {command} --yes {}", node.id()));
            assert_eq!(client.next(&mut stream).await.unwrap_err().reason, reason);
            assert_eq!(attend().await.unwrap_err().reason, reason);
        });
    }
}

#[test]
fn a_suspended_node_runs_again_when_resumed() {
    let (lab, _first) = Lab::with_cluster("");
    let worker = lab.worker();
    for reboots in [false, true] {
        assert_eq!(lab.json("node suspend node-2")["changed"], true);
        if reboots {
            worker.cut_power();
            worker.start();
        }
        assert_eq!(worker.wait_reason(&["suspended", "ctl node resume"])["phase"], "joining");
        let node = lab.node(&worker);
        assert!(
            node["suspended"] == true && node["state"] == "up" && node["health"] != "healthy",
            "{node}"
        );
        assert_eq!(lab.json("node resume node-2")["changed"], true);
        assert!(worker.wait_phase("running")["reason"].is_null());
    }
}

#[test]
fn a_closed_or_silent_connection_shows_as_unreachable() {
    let (lab, first) = Lab::with_cluster("");
    let worker = lab.worker();
    worker.kill();
    assert!(lab.wait_health(&worker, "unreachable")["last_seen"].is_string());
    worker.start();
    lab.wait_health(&worker, "healthy");

    let revision = || first.etcdctl("get /")["header"]["revision"].as_i64().unwrap();
    let before = revision();
    worker.signal(Signal::STOP);
    lab.wait_health(&worker, "unreachable");
    // All that while, the first node's own heartbeats wrote nothing.
    assert_eq!(revision(), before + 1);
    worker.signal(Signal::CONT);
    lab.wait_health(&worker, "healthy");
}

#[test]
fn labels_selectors_and_names() {
    let (lab, _first) = Lab::with_cluster("");
    let file = lab.token_file("--label batch=1");
    let twins = [lab.host(), lab.host()];
    let ids = twins.each_ref().map(|host| {
        host.start_with(|run| run.args(["--name", "twin", "--config"]).arg(&file));
        text(&host.wait_phase("awaiting-approval")["node_id"]).to_owned()
    });
    lab.ctl("node approve twin").fails(1, &[&ids[0], &ids[1]]);
    assert_eq!(
        lab.json(&format!("node label {} tier=edge batch-", &ids[0][..12]))["labels"],
        json!({"tier": "edge"})
    );
    assert_eq!(lab.json(&format!("node label {} tier=edge", ids[0]))["changed"], false);
    lab.ctl("node label node-1 good=1 b@d=2").fails(2, &["b@d"]);
    lab.ctl("node list -l a=b=c").fails(2, &[]);
    lab.ctl("node approve --selector=").fails(2, &["every new node"]);

    let matching = |selector: &str| {
        let nodes = run(lab.ctl_command("-o json node list -l").arg(selector)).succeeds().json();
        nodes.as_array().unwrap().len()
    };
    assert_eq!(
        ["tier=edge", "tier!=edge", "tier in (a, edge),!batch", "good", ""].map(matching),
        [1, 2, 1, 0, 3]
    );
    let approved = &lab.json("node approve -l batch=1")["nodes"];
    assert_eq!(
        (&approved[0]["id"], &approved[0]["changed"], &approved[1]),
        (&json!(ids[1]), &json!(true), &json!(null))
    );
    assert_eq!(lab.json("node approve -l batch=1")["changed"], false);

    lab.json(&format!("node decommission --yes {}", ids[0]));
    assert_eq!(lab.json("node describe twin")["id"], ids[1]);
}

#[test]
fn a_watch_follows_changes_across_a_restart() {
    let (lab, first) = Lab::with_cluster("");
    let watch = Stream::start(lab.ctl_command("node list --watch -o json --timeout 5s -l !hidden"));
    let is = |name: &'static str, key: &'static str, value: Value| {
        move |node: &Value| node["name"] == name && node[key] == value
    };
    assert_eq!(watch.until(|_| true)[0]["name"], "node-1");
    let _worker = lab.worker();
    watch.until(is("node-2", "health", json!("healthy")));
    first.kill();
    first.start();
    lab.json("node label node-2 a=b");
    watch.until(is("node-2", "labels", json!({"a": "b"})));
    lab.json("node label node-2 hidden=yes");
    watch.until(is("node-2", "removed", json!(true)));
}
